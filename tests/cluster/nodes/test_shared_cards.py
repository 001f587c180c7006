"""Real pods get their shares from real kubelets, through the kube-scheduler that `shunter install` adds."""

import pytest

from shunter.kube.record import read_record
from tests.cluster import hami
from tests.cluster.harness import name_of, wait_until
from tests.cluster.nodes import images
from tests.cluster.nodes.device_plugin import on_every_node

SHOW = ["sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES $CUDA_DEVICE_MEMORY_LIMIT_0 $CUDA_DEVICE_SM_LIMIT"]


@pytest.fixture(scope="module", autouse=True)
def plugins(cluster):
    with on_every_node(cluster):
        yield


def showing(name="main", **limits):
    return hami.container(name, **limits) | {"image": images.PYTHON, "command": SHOW}


def run(kube, pod):
    pod["spec"]["restartPolicy"] = "Never"
    kube.create(pod)
    ended = kube.wait("Pod", pod, lambda now: now["status"]["phase"] in ("Succeeded", "Failed"))
    assert ended["status"]["phase"] == "Succeeded", ended["status"]
    return ended


def test_each_container_of_a_bare_pod_sees_its_own_limit(kube):
    first = [showing("plain"), showing("init", gpumem_percentage=50)]
    main = showing("a", gpumem="16Gi", gpucores=30), showing("b"), showing("c", gpumem=2500)
    pod = run(kube, hami.gpu_pod("p", *main, spec={"initContainers": first}))
    card = f"GPU-{pod['spec']['nodeName']}-0"
    seen = [kube.logs(pod, name).split() for name in ("plain", "init", "a", "b", "c")]
    assert seen == [[], [card, "12000m", "0"], [card, "16384m", "30"], [], [card, "2500m", "0"]]


def test_a_gang_shares_the_planned_cards_of_both_nodes(kube):
    template = {"spec": {"containers": [showing("pytorch", gpumem=10000, gpucores=40)]}}
    specs = {role: {"replicas": count, "template": template} for role, count in (("Master", 1), ("Worker", 3))}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "j"}}
    (main,) = template["spec"]["containers"]
    main |= {"command": [*SHOW[:2], SHOW[2] + "; sleep 600"]}
    template["spec"]["terminationGracePeriodSeconds"] = 0
    kube.create(job | {"spec": {"pytorchReplicaSpecs": specs}})
    plan = read_record(kube.wait("PyTorchJob", "j", "Running")).status().plan
    assert len({place.node for place in plan}) == 2
    for place in plan:
        kube.wait("Pod", f"j-{place.step}", lambda pod: pod["status"]["phase"] == "Running")
        seen = wait_until(lambda step=place.step: kube.logs(f"j-{step}").split(), "its first line")
        assert seen == [*place.cards, "10000m", "40"]


def test_only_the_scheduler_in_its_pod_reaches_the_extender(kube, installed):
    ask = (
        "import sys, http.client\n"
        "for address in sys.argv[1:]:\n"
        "    for path in ('/filter', '/bind'):\n"
        "        connection = http.client.HTTPConnection(address, 8081)\n"
        "        connection.request('POST', path, '{}')\n"
        "        print(connection.getresponse().status)"
    )
    addresses = [pod["status"]["podIP"] for pod in installed.pods()]
    main = {"name": "main", "image": images.PYTHON, "command": ["python", "-c", ask, *addresses]}
    assert kube.logs(run(kube, hami.gpu_pod("p", main))).split() == ["403"] * 4


def test_the_scheduler_follows_the_leader(kube, installed):
    def scheduling():
        """The pods whose own kube-scheduler holds its Lease."""
        leases = {name_of(each): each["spec"].get("holderIdentity") or "" for each in installed.kube.list("Lease")}
        return [name for name in map(name_of, installed.pods()) if leases.get(f"{name}-scheduler", "").startswith(name)]

    def leader():
        return installed.kube.get("Lease", "shunter")["spec"]["holderIdentity"].partition("_")[0]

    first = leader()
    wait_until(lambda: scheduling() == [first], "the leader's scheduler alone")
    installed.kube.delete("Pod", first)
    installed.kube.wait_gone("Pod", first)
    wait_until(lambda: scheduling() == [leader()], "the new leader's scheduler alone")
    assert kube.logs(run(kube, hami.gpu_pod("p", showing(gpumem=1000)))).split()[1] == "1000m"
    installed.wait_until_ready()
