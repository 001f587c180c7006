"""`/filter` and `/bind`, called directly, on a control plane with no scheduler."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.cluster import hami
from tests.cluster.extender import Extender
from tests.cluster.hami import LOCK, annotation, cards_of, container, gpu_pod, rows_of
from tests.cluster.harness import Plane, stays, wait_until
from tests.cluster.kube import manifests_in
from tests.cluster.plane.training import told

FLAGS = "--node-lock-retry-timeout=3s", "--reservation-timeout=4s"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("plane"), components=()) as plane:
        yield plane


@pytest.fixture(scope="module")
def running(crds, module_operator):
    return module_operator(*FLAGS)


class Site(Extender):
    """Nodes are named after the test's namespace, so that nothing is left over for the next."""

    def __init__(self, kube, kubelet, operator):
        super().__init__(operator.http_port)
        self.kube, self.kubelet, self.operator, self.nodes = kube, kubelet, operator, []

    def add(self, cards=1, **options):
        name = f"{self.kube.namespace}-{len(self.nodes)}"
        self.nodes.append(name)
        hami.add_gpu_node(self.kubelet, name, cards_of("x", cards) if isinstance(cards, int) else cards, **options)
        wait_until(lambda: self.refusal(name, gpu=999) != "node unregistered", "the operator to see the node")
        return name

    def refusal(self, node, **limits):
        """Of a pod that does not exist. None if it has room, which is then reserved."""
        pod = gpu_pod("probe", **limits)
        pod["metadata"] |= {"uid": f"probe-{self.kube.namespace}", "namespace": self.kube.namespace}
        return (self.filter(pod, node)["FailedNodes"] or {}).get(node)

    def place(self, pod):
        """Through both verbs and the plugin. Returns it as it then is."""
        pod = self.kube.create(pod)
        answer = self.filter(pod, *self.nodes)
        assert answer["NodeNames"], answer
        (node,) = answer["NodeNames"]
        assert self.bind(pod, node) == ""
        while not hami.allocate(self.kube, node)[1]:
            pass
        return self.kube.get("Pod", pod)

    def lock(self, node, holder, age=0):
        at = f"{datetime.now(UTC) - timedelta(seconds=age):%Y-%m-%dT%H:%M:%SZ}"
        value = f"{at},{self.kube.namespace},{holder}" if holder else at
        self.kube.patch("Node", node, {"metadata": {"annotations": {LOCK: value}}})
        return value


@pytest.fixture
def site(kube, kubelet, running):
    return Site(kube, kubelet, running)


def hamis_pod(name, node, rows, **options):
    pod = gpu_pod(name, annotations={hami.NODE: node, hami.ALLOCATED: rows}, **options)
    return pod | {"spec": pod["spec"] | {"nodeName": node}}


def test_a_pod_gets_one_node_and_what_the_plugin_needs(site, kube):
    node = site.add()
    pod = kube.create(gpu_pod("p", gpumem=3000, gpucores=30))
    nothing_else = {"Nodes": None, "FailedNodes": None, "FailedAndUnresolvableNodes": None, "Error": ""}
    assert site.filter(pod, "no-such-node", node) == {"NodeNames": [node], **nothing_else}
    assert site.bind(pod, node) == ""
    bound = kube.get("Pod", "p")
    written = bound["metadata"]["annotations"]
    assert written[hami.ALLOCATED] == written[hami.TO_ALLOCATE] == "GPU-x-0,NVIDIA,3000,30:;"
    assert bound["spec"]["nodeName"] == written[hami.NODE] == bound["metadata"]["labels"][hami.NODE] == node
    assert written[hami.PHASE] == "allocating"
    assert abs(int(written["hami.io/bind-time"]) - datetime.now(UTC).timestamp()) < 60
    assert annotation(kube.get("Node", node), LOCK).endswith(f"Z,{kube.namespace},p")
    assert site.bind(pod, node) == ""
    assert "has been given its node already" in site.bind(pod, site.add())


def test_without_the_node_cache_the_answer_has_the_nodes_object(site, kube):
    full, free = site.add(cards_of("x", memory=1000)), site.add()
    items = [kube.get("Node", each) for each in (full, free)]
    first, second = (kube.create(gpu_pod(name, gpumem=10000)) for name in "ab")
    answer = site.post("filter", {"pod": first, "NODES": {"Items": items}, "nodenames": None})[1]
    assert (answer["Nodes"], answer["NodeNames"]) == ({"items": items[1:]}, None)
    answer = site.post("filter", {"pod": second, "nodes": {"items": items}})[1]
    assert answer["FailedNodes"] == dict.fromkeys((full, free), "1/1 CardInsufficientMemory")
    request = {"podname": "a", "podNamespace": kube.namespace, "podUID": first["metadata"]["uid"], "node": free}
    assert site.post("bind", request)[1] == {"Error": ""}


def test_nodes_that_an_autoscaler_might_make_count_as_empty_each_time(site, kube):
    node = {"metadata": {"name": "template", "annotations": {hami.REGISTER: json.dumps(cards_of("t"))}}}
    for name in "ab":
        answer = site.post("filter", {"Pod": kube.create(gpu_pod(name)), "Nodes": {"items": [node]}})[1]
        assert answer["Nodes"] == {"items": [node]}


def test_another_vendors_pod_passes_through_untouched(site, kube):
    node, main = site.add(), {"name": "main", "image": "none", "resources": {"limits": {"amd.com/gpu": "1"}}}
    pod = kube.create(gpu_pod("p", main))
    assert site.filter(pod, "other", node)["NodeNames"] == ["other", node]
    assert site.bind(pod, node) == ""
    assert not kube.get("Pod", "p")["metadata"].get("annotations")
    assert annotation(kube.get("Node", node), LOCK) is None


def test_of_two_concurrent_requests_for_most_of_a_card_one_is_placed(site, kube):
    node, pods = site.add(), [kube.create(gpu_pod(name, gpumem=10000)) for name in "ab"]
    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda pod: site.filter(pod, node), pods))
    assert sorted(bool(each["NodeNames"]) for each in answers) == [False, True]
    winner = next(pod for pod, answer in zip(pods, answers, strict=True) if answer["NodeNames"])
    assert site.filter(winner, node)["NodeNames"] == [node]


def test_a_plain_init_container_has_an_empty_row_and_both_containers_stay_counted(site, operator):
    node, two = site.add(), [container(name, gpu=1, gpumem=2500) for name in "ab"]
    pod = site.place(gpu_pod("p", *two, spec={"initContainers": [container("first")]}))
    assert annotation(pod, hami.ALLOCATED) == ";GPU-x-0,NVIDIA,2500,0:;GPU-x-0,NVIDIA,2500,0:;"
    for each in (site, Site(site.kube, None, operator())):
        assert each.refusal(node, gpumem=11001) == "1/1 CardInsufficientMemory"
        assert each.refusal(node, gpumem=11000) is None


def test_an_init_containers_share_is_given_back_and_a_sidecars_is_not(site, kubelet):
    node = site.add()
    first = [container("side", gpu=1, gpumem=1000) | {"restartPolicy": "Always"}, container("init", gpu=1, gpumem=8000)]
    pod = site.place(gpu_pod("p", gpumem=3000, spec={"initContainers": first}))
    assert rows_of(pod) == [[("GPU-x-0", size, 0)] for size in (1000, 8000, 3000)]
    assert site.refusal(node, gpumem=7001)
    kubelet.run(pod)
    wait_until(lambda: site.refusal(node, gpumem=12000) is None, "the init container's memory")
    assert site.refusal(node, gpumem=12001)


def test_a_share_without_a_count_takes_no_lock(site, kube):
    node, pod = site.add(), kube.create(gpu_pod("p", container(gpumem=1000)))
    for error in (site.filter(pod, node)["Error"], site.bind(pod, node)):
        assert "container main asks for a share but has no nvidia.com/gpu" in error


def test_on_a_node_without_the_plugin_cards_are_whole_whatever_a_pod_says(site, kube, kubelet):
    kubelet.add_node(node := f"{kube.namespace}-plain", gpus=2)
    kube.create(hamis_pod("stale", node, "GPU-elsewhere,NVIDIA,1,0:;"))
    wait_until(lambda: "ExclusiveDeviceAllocateConflict" in (site.refusal(node, gpu=2) or ""), "its card to count")
    assert site.refusal(node, gpumem=1) == "node unregistered"
    assert site.bind(kube.create(gpu_pod("p")), node) == ""
    assert annotation(kube.get("Node", node), LOCK) is annotation(kube.get("Pod", "p"), hami.ALLOCATED) is None
    assert site.refusal(node) == "2/2 ExclusiveDeviceAllocateConflict"


def test_a_size_with_a_unit_is_that_many_mebibytes(site):
    site.add(cards_of("x", memory=40000))
    assert rows_of(site.place(gpu_pod("p", gpumem="16Gi"))) == [[("GPU-x-0", 16384, 0)]]


def test_pods_that_hami_placed_are_counted_until_they_end(site, kube, kubelet):
    node = site.add(2)
    kube.create(hamis_pod("old", node, ",,0,0:;GPU-x-1,NVIDIA,9000,0:;", gpumem=9000))
    short = {"gpumem": 9000, "spec": {"initContainers": [container("first")]}}
    kube.create(hamis_pod("short", node, "GPU-x-0,NVIDIA,9000,0:;", **short))
    wait_until(lambda: site.refusal(node, gpumem=8000) == "2/2 CardInsufficientMemory", "both to be counted")
    assert site.operator.metric("shunter_gpu_memory_allocated_bytes", node=node) == 18000 * 2**20
    (shown,) = (
        each
        for each in json.loads(kube.shunter("nodes", "--backend=kubernetes", "--output=json").stdout)
        if each["name"] == node
    )
    assert [card["jobs"] for card in shown["gpus"]] == [[f"pod {kube.namespace}/{name}"] for name in ("short", "old")]
    kubelet.exit("old")
    wait_until(lambda: site.refusal(node, gpumem=16000) is None, "the card to be free")


def test_a_reservation_that_is_never_bound_expires(site, kube):
    node, pod = site.add(), kube.create(gpu_pod("p", gpumem=10000))
    assert site.filter(pod, node)["NodeNames"]
    assert site.refusal(node, gpumem=10000)
    wait_until(lambda: site.refusal(node, gpumem=10000) is None, "the reservation to expire")
    assert site.bind(pod, node) == f"node {node} has no room for it: 1/1 CardInsufficientMemory"
    assert site.operator.metric("shunter_scheduler_bind_total", result="unschedulable") == 1


def test_cards_that_hami_chose_for_a_pod_it_never_bound_are_kept_for_a_while(site, kube):
    node = site.add()
    kube.create(gpu_pod("p", annotations={hami.NODE: node, hami.ALLOCATED: "GPU-x-0,NVIDIA,16000,100:;"}))
    wait_until(lambda: site.operator.metric("shunter_gpu_memory_allocated_bytes", node=node), "it to be counted")
    wait_until(lambda: site.refusal(node) is None, "the reservation to expire")


def test_a_bind_waits_for_the_lock_while_other_nodes_bind(site, kube):
    held, other = site.add(), site.add()
    _, waiting, free = (kube.create(gpu_pod(name, gpumem=1000)) for name in ("holder", "waiting", "free"))
    value = site.lock(held, "holder")
    with ThreadPoolExecutor(1) as threads:
        error = threads.submit(site.bind, waiting, held)
        assert site.bind(free, other) == ""
        assert not error.done()
        hami.unlock(kube, held, value)
        assert error.result() == ""


def test_a_bind_gives_up_on_the_lock_in_time_and_frees_its_cards(site, kube):
    node, (_, pod) = site.add(), (kube.create(gpu_pod(name)) for name in ("holder", "p"))
    value = site.lock(node, "holder")
    assert f"after 3s {node} is still held by pod {kube.namespace}/holder" in site.bind(pod, node)
    assert annotation(kube.get("Node", node), LOCK) == value
    assert site.refusal(node) is None


def test_a_bind_that_kube_scheduler_has_given_up_is_not_made(site, kube):
    node, (_, pod) = site.add(), (kube.create(gpu_pod(name)) for name in ("holder", "p"))
    value, errors = site.lock(node, "holder"), site.operator.metric("shunter_scheduler_bind_total", result="error")
    with pytest.raises(TimeoutError):
        site.bind(pod, node, seconds=0.5)
    hami.unlock(kube, node, value)
    wait_until(lambda: site.operator.metric("shunter_scheduler_bind_total", result="error") > errors, "it to end")
    assert "nodeName" not in kube.get("Pod", "p")["spec"]


def test_a_pod_that_is_replaced_during_the_wait_is_not_bound(site, kube):
    node, (_, pod) = site.add(), (kube.create(gpu_pod(name)) for name in ("holder", "p"))
    value = site.lock(node, "holder")
    with ThreadPoolExecutor(1) as threads:
        error = threads.submit(site.bind, pod, node)
        wait_until(lambda: site.operator.metric("shunter_gpu_memory_allocated_bytes", node=node), "the bind to begin")
        kube.delete("Pod", "p")
        kube.create(gpu_pod("p"))
        hami.unlock(kube, node, value)
        assert "another has taken its name" in error.result()
    namesake = kube.get("Pod", "p")
    assert ("nodeName" in namesake["spec"], namesake["metadata"].get("annotations")) == (False, None)
    assert annotation(kube.get("Node", node), LOCK) is None


@pytest.mark.parametrize(("holder", "age"), [("gone", 0), ("p", 0), ("unbound", 70), ("", 301)])
def test_a_lock_that_nobody_will_release_is_taken_over(site, kube, holder, age):
    node, (_, pod) = site.add(), (kube.create(gpu_pod(name)) for name in ("unbound", "p"))
    site.lock(node, holder, age)
    assert site.bind(pod, node) == ""


@pytest.mark.parametrize(
    ("verb", "body", "error"),
    [
        ("filter", b"{", "the request cannot be read"),
        ("filter", b"\xff\xfe", "the request cannot be read"),
        ("filter", b"[" * 100_000, "the request cannot be read"),
        ("filter", b'{"NodeNames": ["a"]}', "the request has no Pod"),
        ("filter", b'{"Pod": {"metadata": {"annotations": 1}, "spec": {}}}', "$.metadata.annotations"),
        ("filter", b'{"Pod": {"metadata": {"name": "a", "uid": "b"}, "spec": {}}, "NodeNames": 1}', "NodeNames cannot"),
        ("filter", b"{}".ljust(32 * 2**20), "the request has no Pod"),
        ("filter", b" " * (32 * 2**20 + 1), "larger than 33,554,432 bytes"),
        ("bind", b"null", "the request cannot be read"),
        ("bind", b'{"PodName": "p"}', "the request has no Node"),
        ("bind", b'{"PodName": "../x", "Node": "n"}', "name"),
        ("bind", b'{"PodName": "p", "Node": "n"}', "pod default/p was deleted"),
        ("bind", b'{"PodName": "p"}'.ljust(2**16), "the request has no Node"),
        ("bind", b" " * (2**16 + 1), "larger than 65,536 bytes"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_gets_an_error_in_the_protocols_form(running, verb, body, error):
    counted = running.metric(f"shunter_scheduler_{verb}_total", result="error")
    status, answer = Extender(running.http_port).post(verb, body)
    assert status == 200
    assert error in answer["Error"]
    assert running.metric(f"shunter_scheduler_{verb}_total", result="error") == counted + 1
    assert '"exception"' not in running.log


def test_a_request_that_breaks_off_or_comes_from_a_web_page_spoils_nothing(site):
    with socket.create_connection(("127.0.0.1", site.port)) as connection:
        connection.sendall(b"POST /filter HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    assert site.post("bind", {}, {"Origin": "https://example.com"})[0] == 403
    assert site.refusal(site.add()) is None
    assert '"exception"' not in site.operator.log


def test_a_broken_annotation_spoils_only_its_pod_or_its_node(site, kube):
    broken, garbled, sound = site.add('[{"id": 1}]'), site.add(2), site.add()
    assert site.refusal(broken).startswith("node unregistered: hami.io/node-nvidia-register cannot be read")
    assert "its cards are not used" in told(kube.within("default"), broken, "InvalidRegistration")
    kube.create(hamis_pod("garbled", garbled, "GPU-x-0,NVIDIA,-5,0:;", gpumem=5))
    assert "no card of" in told(kube, "garbled", "InvalidAllocation")
    weighed = kube.create(gpu_pod("weighed", annotations={"hami.io/device-scoring-weights": "slot=x"}))
    assert "hami.io/device-scoring-weights" in site.filter(weighed, sound)["Error"]
    assert site.refusal(garbled, gpumem=1) == "2/2 CardInsufficientMemory"
    assert site.place(gpu_pod("p"))["spec"]["nodeName"] == sound


def test_the_handshake_is_asked_again_after_each_answer_and_health_is_followed(site, kube):
    node = site.add("GPU-old,10,16000,100,NVIDIA-NVIDIA A10,0,true:")
    for _ in range(2):
        kube.wait("Node", node, lambda now: (annotation(now, hami.HANDSHAKE) or "").startswith("Requesting_20"))
        kube.patch("Node", node, {"metadata": {"annotations": {hami.HANDSHAKE: "Reported just now"}}})
    kube.patch("Node", node, {"metadata": {"annotations": {"hami.io/device-cordon": "GPU-old"}}})
    wait_until(lambda: site.refusal(node) == "1/1 CardCordoned", "the cordon")
    kube.patch("Node", node, {"status": {"allocatable": {hami.GPU: "0"}}}, subresource="status")
    wait_until(lambda: site.refusal(node) == "1/1 CardNotHealth", "the plugin's death")


def test_every_resource_quota_of_the_namespace_holds(site, kube):
    large, small = site.add(cards_of("x", memory=80000)), site.add()
    for name, most in (("tight", "12000"), ("loose", "64Gi"), ("round", "2000000")):
        hard = {"limits.nvidia.com/gpumem": most}
        kube.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard}})
    wait_until(lambda: site.refusal(large, gpumem=12001) == "ResourceQuotaNotFit", "the quota")
    assert site.place(gpu_pod("half", gpumem_percentage=50))["spec"]["nodeName"] == small
    over = kube.create(gpu_pod("over", gpumem=4001))
    assert site.filter(over, large)["FailedNodes"] == {large: "ResourceQuotaNotFit"}
    assert "ResourceQuota tight has 3.91Gi of GPU memory free" in told(kube, "over", "FilteringFailed")
    stays(lambda: not annotation(kube.get("Pod", "over"), "shunter/room-at"))
    kube.delete("ResourceQuota", "tight")
    kube.wait("Pod", "over", lambda now: annotation(now, "shunter/room-at"))


def test_the_device_config_and_the_flags_change_names_and_defaults(kube, kubelet, crds, operator, tmp_path):
    config = tmp_path / "device-config.yaml"
    config.write_text("nvidia:\n  resourceMemoryName: example.com/mem\n  memoryFactor: 1000\n  defaultCores: 5\n")
    flags = "--device-config-file", config, "--gpu-scheduler-policy=spread", "--node-label-selector=gpu=on"
    site = Site(kube, kubelet, operator(*flags))
    hami.add_gpu_node(kubelet, unlabelled := f"{kube.namespace}-off")
    site.add(2, labels={"gpu": "on"})
    main = {"name": "main", "image": "none", "resources": {"limits": {"example.com/mem": "3", hami.GPU: "1"}}}
    rows = [rows_of(site.place(gpu_pod(name, main))) for name in "ab"]
    assert rows == [[[("GPU-x-1", 3000, 5)]], [[("GPU-x-0", 3000, 5)]]]
    assert site.refusal(unlabelled) == "node unregistered"


def test_a_pod_that_is_deleted_while_the_watch_is_down_frees_its_cards(site, kube, plane):
    node = site.add(8)
    site.place(gpu_pod("p", gpu=8))
    assert site.refusal(node) == "8/8 ExclusiveDeviceAllocateConflict"
    with site.operator.paused():
        plane.restart_api_server()
        kube.delete("Pod", "p", grace=0)
        plane.force_410()
    wait_until(lambda: site.refusal(node, gpu=8) is None, "the relist")


def test_a_replica_that_stands_by_places_nothing(kube, crds, operator):
    flags = "--leader-elect", f"--system-namespace={kube.namespace}"
    operator(*flags).see("scheduling, with")
    assert "standing by" in Extender(operator(*flags).http_port).filter(kube.create(gpu_pod("p")), "a")["Error"]


def test_a_fault_in_scoring_a_node_is_counted_as_an_error(kube, kubelet, crds, operator, tmp_path):
    fault = "import shunter.core.placement.scores as s\ns.node_score = lambda room: 1 / 0\n"
    (tmp_path / "sitecustomize.py").write_text(fault)
    site = Site(kube, kubelet, operator(env={"PYTHONPATH": str(tmp_path)}))
    nodes = site.add(), site.add()
    pod = kube.create(gpu_pod("p", annotations={"hami.io/node-scheduler-policy": "spread"}))
    assert "ZeroDivisionError" in site.filter(pod, *nodes)["Error"]
    for stage in ("score", "filter"):
        counts = [
            site.operator.metric(f"shunter_scheduler_{stage}_total", result=each) for each in ("error", "success")
        ]
        assert counts == [1, 0]
    assert site.refusal(nodes[0]) is None


T4S, NAMED = cards_of("t4", 2), "GPU-03f69c50-207a-2038-9b45-23cac89cb67d"
EXAMPLES = {
    "default_use": [[("GPU-t4-0", 3000, 30)]],
    "use_exclusive_card": [[("GPU-t4-0", 16000, 100), ("GPU-t4-1", 16000, 100)]],
    "use_memory_fraction": [[("GPU-t4-0", 8000, 30), ("GPU-t4-1", 8000, 30)]],
    "use_sharing_card": [[("GPU-t4-0", 6400, 60)], [("GPU-t4-0", 9600, 40)]],
    "specify_card_type_to_use": [[("GPU-t4-0", 16000, 100), ("GPU-t4-1", 16000, 100)]],
    "specify_card_type_not_use": [[("GPU-t4-0", 16000, 100), ("GPU-t4-1", 16000, 100)]],
    "specify_uuid_to_use": [[(NAMED, 16000, 100)]],
    "specify_uuid_not_use": [[("GPU-t4-0", 16000, 100), ("GPU-t4-1", 16000, 100)]],
    "specify_scheduling_policy": [[("GPU-t4-1", 16000, 100)]],
}
CARDS_FOR = {
    "specify_card_type_to_use": cards_of("other", 2) + [each | {"type": "NVIDIA A100-SXM4"} for each in T4S],
    "specify_card_type_not_use": cards_of("other", 2, model="NVIDIA GeForce RTX 2080") + T4S,
    "specify_uuid_to_use": [*T4S, T4S[0] | {"id": NAMED, "index": 2}],
    "specify_uuid_not_use": [T4S[0] | {"id": NAMED}, *T4S],
}


def test_hamis_examples_are_all_known(corpus):
    assert {path.stem for path in corpus.glob("hami/examples/*.yaml")} == {*EXAMPLES, "dynamic_mig_example"}


@pytest.mark.parametrize("example", EXAMPLES)
def test_hamis_example_is_placed_as_it_intends(site, corpus, example):
    if example == "specify_scheduling_policy":
        site.add(cards_of("busy", 2))
        site.place(gpu_pod("earlier", gpumem=1000))
    site.add(CARDS_FOR.get(example, T4S))
    placed = [site.place(each) for each in manifests_in(corpus / f"hami/examples/{example}.yaml")]
    assert [rows_of(each)[0] for each in placed] == EXAMPLES[example]


def test_hamis_mig_example_is_refused_by_name(site, kube, corpus):
    pod = kube.create(corpus / "hami/examples/dynamic_mig_example.yaml")
    assert "nvidia.com/vgpu-mode: HAMi's dynamic MIG is not supported" in site.filter(pod, site.add(2))["Error"]
