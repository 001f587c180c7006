"""The guide for a lab, as its reader would type it, and what doctor says when one of its steps is missing.

The nodes are simulated. The operator runs beside the tests, since the pods of its Deployment only seem to run.
"""

import contextlib
import re

import pytest

from tests.cluster.harness import Kube, KubeError, Plane, name_of, wait_until
from tests.cluster.plane.installing import SYSTEM, Installed, findings, refusal
from tests.cluster.plane.training import pytorch_job
from tests.manual.blocks import block, filled

CHECKS = ("nodes", "gpus", "image", "storage", "isolation", "accounts")
SERVERS = ("gpu1", "gpu2", "gpu3")
BUILD, _, INSTALL, ROLLOUT = block("docs/guides/lab.md", "docker build").commands
IMAGE = re.search(r"docker save -o \S+ (\S+)", BUILD)[1]
POLICY = block("docs/guides/lab.md", "kind: ValidatingAdmissionPolicy").text
LEVEL = "pod-security.kubernetes.io/enforce"
HOST_PATH = {"volumes": [{"name": "v", "hostPath": {"path": "/data"}}]}
OTHERS_FOLDER = {"volumes": [{"name": "v", "nfs": {"server": "gpu1", "path": "/srv/lab/user2"}}]}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    volumes = ("persistentvolume-binder", "pv-protection", "pvc-protection")
    with Plane(tmp_path_factory.mktemp("plane"), more_controllers=volumes) as plane:
        yield plane


def pod(**spec):
    spec = {"containers": [{"name": "c", "image": "none"}]} | spec
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}


def service(**spec):
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}, "spec": {"ports": [{"port": 80}]} | spec}


def claim(name, mode="ReadWriteMany", labels=None, **spec):
    spec |= {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def set_status(cluster, node, **status):
    cluster.patch("Node", node, {"status": status}, subresource="status")


def add_person(cluster, name, changes=None):
    """Returns the cluster as that person sees it, through the file that the script wrote."""
    script = block("docs/guides/lab.md", "kind: RoleBinding").text
    script = filled(script, {"https://gpu1:6443": cluster.server} | (changes or {}))
    (cluster.folder / "add-person.sh").write_text(script)
    _, add = block("docs/guides/lab.md", "sh add-person.sh").commands
    cluster.typed(filled(add, {"user1": name}), cwd=cluster.folder)
    person = Kube(cluster.folder / f"{name}.kubeconfig", cluster.folder, name)
    wait_until(lambda: not refusal(lambda: person.create(pod(), dry_run=True)), "the account to work")
    person.wait("PersistentVolumeClaim", "home", lambda it: it["status"]["phase"] == "Bound")
    return person


def remove_person(cluster, name):
    cluster.kubectl("delete", "namespace", name)
    cluster.kubectl("delete", "pv", f"lab-{name}")


def apply_policy(cluster, person):
    cluster.kubectl("apply", "--filename=-", input=POLICY)
    wait_until(lambda: refusal(lambda: person.create(pod(**OTHERS_FOLDER), dry_run=True)), "the policy to hold")


def said(kube, check, words):
    """The check's lines, once they have the words. The API server takes a moment to notice new rights and rules."""
    seen = {}
    wait_until(lambda: seen.update(findings(kube)) or words in seen.get(check, ""), lambda: f"{words}: {seen}")
    return seen[check]


@pytest.fixture(scope="module")
def before(cluster):
    """What doctor says before the first step."""
    return findings(cluster)


@pytest.fixture(scope="module")
def servers(before, plane, cluster, module_kubelet, module_operator):
    """Steps 1 to 4."""
    for name in SERVERS:
        module_kubelet.add_node(name, gpus=4, labels={"feature.node.kubernetes.io/pci-10de.present": "true"})
        set_status(cluster, name, images=[{"names": [IMAGE]}])
    module_kubelet.automate()
    cluster.typed(INSTALL, ROLLOUT)
    installed = Installed(plane, module_operator)
    installed.start()
    installed.wait_until_called()
    cluster.wait("ClusterTrainingRuntime", "python")


@pytest.fixture(scope="module")
def user1(cluster, servers):
    """Steps 6 and 7, for user1 and user2."""
    add_person(cluster, "user2")
    person = add_person(cluster, "user1")
    apply_policy(cluster, person)
    return person


def test_on_a_cluster_that_is_no_lab_doctor_only_advises(kube, before, servers):
    """This comes first, before anyone is added."""
    assert before["nodes"].startswith("ok: the cluster has no nodes; see step 2")
    assert before["gpus"].startswith("ok: no node offers nvidia.com/gpu; for NVIDIA's")
    seen = findings(kube)
    assert {seen[check][:3] for check in CHECKS} == {"ok:"}
    assert "has no default claim" in seen["storage"]
    assert "may mount a host path and run a privileged container" in seen["isolation"]
    assert "no namespace that you may see has the label shunter/lab=true" in seen["accounts"]
    kube.kubectl("label", "namespace", kube.namespace, f"{LEVEL}=restricted")
    said(kube, "isolation", f"ok: pods cannot get root on a node from {kube.namespace}")
    assert kube.list("Pod") == []


def test_doctor_is_content_with_the_finished_lab(cluster, user1):
    lines = cluster.typed(*block("docs/guides/lab.md", "shunter doctor").commands, code=1).stdout.splitlines()
    # Only an operator in a real pod can serve the Service that trials report to. The tests on nodes cover that.
    assert [line.split()[1] for line in lines if not line.startswith("ok")] == ["tuning"]
    messages = {check: message for _, check, message in (line.split(None, 2) for line in lines)}
    assert [messages[check] for check in CHECKS] == [
        "3 nodes ready: gpu1, gpu2, gpu3",
        "GPUs are offered on 3 nodes: gpu1, gpu2, gpu3",
        f"{IMAGE} is on every node",
        "checkpoints have a shared claim in user1, user2",
        "pods cannot get root on a node from user1, user2",
        "user1, user2 may run jobs, and may not lift their limits",
    ]


def test_doctor_tells_a_person_what_it_may_not_see(user1):
    seen = findings(user1, code=0)
    assert {check for check in CHECKS if seen[check].startswith("ok")} == {"storage", "isolation"}
    for check, kind in {"nodes": "nodes", "gpus": "nodes", "image": "deployments", "accounts": "rolebindings"}.items():
        assert re.match(f"unknown: not checked: .*{kind}", seen[check])
    assert findings(user1, "--namespace=user2", code=0)["isolation"].startswith("unknown: not checked")


def test_a_person_runs_a_job_on_two_servers_with_their_folder(cluster, user1, module_kubelet):
    assert (cluster.folder / "user1.kubeconfig").stat().st_mode & 0o777 == 0o600
    run = "shunter run --backend kubernetes --detach --name first --image mine --nodes 2 --gpus 4"
    user1.typed(f"KUBECONFIG=user1.kubeconfig {run} --volume claim:home:/data -- python -V", cwd=cluster.folder)
    pods = user1.pods(2, "jobset.sigs.k8s.io/jobset-name=first")
    assert len({each["spec"]["nodeName"] for each in pods}) == 2
    for each in pods:
        assert {"claimName": "home"} in [volume.get("persistentVolumeClaim") for volume in each["spec"]["volumes"]]
        module_kubelet.exit(user1.wait("Pod", each, lambda now: now["status"]["phase"] == "Running"))
    user1.wait("TrainJob", "first", "Complete")


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (pod(**HOST_PATH), "violates PodSecurity"),
        (pod(hostNetwork=True), "violates PodSecurity"),
        (pod(**OTHERS_FOLDER), "through a claim"),
        (pod(volumes=[{"name": "v", "csi": {"driver": "nfs.csi.k8s.io"}}]), "through a claim"),
        (pod(priorityClassName="system-cluster-critical"), "system priorities"),
        (service(externalIPs=["192.0.2.1"]), "inside the cluster"),
        (service(type="LoadBalancer"), "inside the cluster"),
    ],
    ids=["host path", "host network", "nfs", "csi", "priority", "external address", "load balancer"],
)
def test_a_person_cannot_reach_beyond_their_pods(user1, manifest, words):
    assert words in refusal(lambda: user1.create(manifest))


def test_a_service_cannot_be_opened_later(user1):
    user1.create(service())
    assert "inside the cluster" in refusal(lambda: user1.patch("Service", "s", {"spec": {"type": "NodePort"}}))


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [("host", HOST_PATH, "violates PodSecurity"), ("nfs", OTHERS_FOLDER, "through a claim")],
)
def test_the_operator_makes_no_pod_that_the_person_could_not(user1, name, fields, words):
    job = pytorch_job(name, 0)
    job["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"] |= fields
    user1.create(job)
    wait_until(lambda: any(words in each["message"] for each in user1.events(job)), lambda: user1.events(job))
    assert user1.list("Pod", f"training.kubeflow.org/job-name={name_of(job)}") == []
    user1.delete("PyTorchJob", job)


def test_a_person_can_neither_lift_their_limits_nor_touch_another_namespace(user1):
    for forbidden in (
        lambda: user1.patch("Namespace", "user1", {"metadata": {"labels": {LEVEL: "privileged"}}}),
        lambda: user1.patch("Namespace", "user1", {"metadata": {"labels": {"shunter/lab": None}}}),
        lambda: user1.delete("ValidatingAdmissionPolicyBinding", "lab"),
        lambda: user1.patch("PersistentVolume", "lab-user1", {"spec": {"claimRef": None}}),
        lambda: user1.patch("RoleBinding", "user1", {"subjects": []}),
        lambda: user1.within("user2").list("Secret"),
        lambda: user1.within("user2").create(pytorch_job("j")),
        lambda: user1.within("default").create(pod()),
        lambda: user1.within(SYSTEM).create(pod()),
    ):
        with pytest.raises(KubeError, match=r'403: .*User "system:serviceaccount:user1:user1" cannot'):
            forbidden()


def test_a_folder_whose_claim_was_deleted_goes_to_nobody_else_and_can_be_given_back(cluster, user1):
    cluster.kubectl("--namespace=user2", "delete", "pvc", "home")
    cluster.wait("PersistentVolume", "lab-user2", lambda it: it["status"]["phase"] == "Released")
    said(cluster, "storage", "warning: user2 has no default claim")
    user1.create(claim("theirs", volumeName="lab-user2"))
    wait_until(lambda: any("already bound" in each["message"] for each in user1.events("theirs")), "a refusal")
    user1.kubectl("delete", "pvc", "theirs")
    cluster.kubectl("delete", "pv", "lab-user2")
    add_person(cluster, "user2")
    said(cluster, "storage", "ok: checkpoints have a shared claim in user1, user2")


def test_the_script_renews_a_login_and_removing_a_person_ends_it_for_good(cluster, user1):
    old, renewed = add_person(cluster, "user3"), add_person(cluster, "user3")
    assert old.kubeconfig.read_text() != renewed.kubeconfig.read_text()
    remove_person(cluster, "user3")
    add_person(cluster, "user3")
    for person in (old, renewed):
        wait_until(lambda person=person: "Unauthorized" in refusal(lambda: person.list("Pod")), "the token to end")
    remove_person(cluster, "user3")


@contextlib.contextmanager
def node_with(cluster, **status):
    before = cluster.get("Node", "gpu2")["status"]
    set_status(cluster, "gpu2", **status)
    try:
        yield
    finally:
        set_status(cluster, "gpu2", **{key: before[key] for key in status})


def test_doctor_names_a_server_that_lacks_a_step(cluster, user1):
    down = [{"type": "Ready", "status": "Unknown"}]
    with node_with(cluster, conditions=down, allocatable={"nvidia.com/gpu": "0"}, images=[{"names": None}]):
        seen = findings(cluster)
    assert seen["nodes"].startswith("warning: 1 of 3 nodes not ready: gpu2;")
    assert seen["gpus"].startswith("warning: NVIDIA's hardware is in gpu2, but no nvidia.com/gpu is offered")
    assert seen["image"].startswith(f"warning: {IMAGE} is not on gpu2; see step 4")
    with node_with(cluster, images=[{"names": [f"localhost/other:{tag}"]} for tag in range(50)]):
        assert findings(cluster)["image"].startswith("unknown: not checked: only the largest images of gpu2")


def test_doctor_names_an_image_that_would_be_pulled(cluster, user1):
    def set_policy(policy):
        change = {"op": "replace", "path": "/spec/template/spec/containers/0/imagePullPolicy", "value": policy}
        cluster.patch("Deployment", "shunter", [change], style="json", namespace=SYSTEM)

    set_policy("Always")
    seen = findings(cluster)
    set_policy("IfNotPresent")
    assert seen["image"].startswith(f"warning: nodes try to pull {IMAGE} even if they have it")


def test_doctor_names_a_claim_that_will_not_do(kube, user1):
    default = {"shunter/checkpoints": "true"}
    kube.create(claim("one-node", "ReadWriteOnce", default))
    assert f"warning: the claim {kube.namespace}/one-node is not ReadWriteMany" in findings(kube)["storage"]
    kube.create(claim("unbound", labels=default))
    assert f"broken: {kube.namespace} has 2 default claims: one-node, unbound" in findings(kube, code=1)["storage"]
    kube.kubectl("delete", "pvc", "one-node")
    assert f"warning: the claim {kube.namespace}/unbound has no volume" in findings(kube)["storage"]


def test_doctor_names_a_folder_that_holds_other_peoples(cluster, user1):
    add_person(cluster, "user4", {"/srv/lab/$NAME": "/srv/lab"})
    seen = findings(cluster)["storage"]
    remove_person(cluster, "user4")
    pairs = re.findall(r"warning: (\w+) can read and change the files of (\w+)", seen)
    assert pairs == [("user4", "user1"), ("user4", "user2")]


def test_doctor_names_a_missing_level_with_the_command_that_sets_it(cluster, user1):
    cluster.kubectl("label", "namespace", "user2", f"{LEVEL}-")
    lines = said(cluster, "isolation", "warning: users of user2 may run a privileged container, and so get root")
    cluster.typed(re.search("`(.*)`", lines)[1])
    said(cluster, "isolation", "ok: pods cannot get root on a node from user1, user2")


def test_doctor_names_all_that_baseline_allows_without_the_policy(cluster, user1):
    cluster.kubectl("delete", "--filename=-", input=POLICY)
    actions = "mount any NFS folder, take a system priority, take over an IP address, open a port on the nodes"
    said(user1, "isolation", f"warning: users of user1 may {actions}; apply the policy in step 6")
    apply_policy(cluster, user1)


def test_doctor_does_not_take_a_namespace_that_refuses_every_pod_for_a_safe_one(kube, user1):
    kube.kubectl("create", "quota", "none", "--hard=pods=0")
    kube.wait("ResourceQuota", "none", lambda quota: quota["status"].get("hard"))
    assert "exceeded quota" in said(kube, "isolation", "unknown: not checked")


def test_doctor_names_an_account_with_too_few_rights_or_too_many(cluster, user1):
    user2 = cluster.within("user2")
    user2.delete("RoleBinding", "user2")
    said(cluster, "accounts", "warning: nobody may run jobs in user2")
    user2.kubectl("create", "rolebinding", "much", "--clusterrole=cluster-admin", "--user=user2", "--group=team")
    cluster.kubectl("create", "clusterrolebinding", "much", "--clusterrole=edit", "--serviceaccount=user2:default")
    lines = said(cluster, "accounts", f"user2/default may run pods in kube-system, run pods in {SYSTEM};")
    for who in ("the user user2", "the group team"):
        assert f"warning: in user2, {who} may change its Pod Security level;" in lines
    assert "user1" not in lines
    user2.kubectl("delete", "rolebinding/much", "clusterrolebinding/much")
    add_person(cluster, "user2")
