"""Kinds that serve and never end. Kubernetes' own controllers are real, and the tests stand in for the others."""

from contextlib import ExitStack, contextmanager

import pytest

from shunter.kube.record import read_record
from tests.cluster.harness import condition, name_of, stays, wait_until
from tests.cluster.plane.installing import SYSTEM, installed_operator, refusal, refused
from tests.cluster.plane.test_frameworks import make_pods, set_status
from tests.cluster.plane.training import pytorch_job
from tests.cluster.queueing import HIGH, furnish, make_queue, open_crd, reaches, told, workload_of
from tests.manifests.queued_samples import QUEUE, job, owned, ray_job, template

LWS = "leaderworkerset.sigs.k8s.io/"
VERSIONS = {
    "RayCluster": "ray.io/v1",
    "RayService": "ray.io/v1",
    "AppWrapper": "workload.codeflare.dev/v1beta2",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
}


@pytest.fixture(scope="module", autouse=True)
def running(plane, crds, cluster, module_kubelet, module_operator):
    plane.install_crds(*(open_crd(kind, f"{kind.lower()}s", version) for kind, version in VERSIONS.items()))
    furnish(cluster, module_kubelet)
    module_kubelet.automate()
    yield from installed_operator(plane, module_operator)


def queued(kind, **spec):
    metadata = {"name": "web", "labels": {QUEUE: "main"}}
    return {"apiVersion": VERSIONS.get(kind, "apps/v1"), "kind": kind, "metadata": metadata, "spec": spec}


def server(kind, replicas, cpu="1", **spec):
    pods = template(cpu, restartPolicy="Always") | {"metadata": {"labels": {"app": "web"}}}
    return queued(kind, replicas=replicas, selector={"matchLabels": {"app": "web"}}, template=pods, **spec)


def wait_for_pods(kube, running, gated=0, selector="app=web"):
    def counted():
        pods = kube.list("Pod", selector)
        up = [pod for pod in pods if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]]
        return len(up), sum(bool(pod["spec"].get("schedulingGates")) for pod in pods)

    wait_until(lambda: counted() == (running, gated), f"{running} pods to run and {gated} to wait", 45)
    return counted


def assert_cannot_be_deactivated(kube, pod, kind):
    workload = workload_of(kube, name_of(pod), "Admitted")
    kube.patch("Workload", workload, {"spec": {"active": False}})
    warning = f"part of a {kind}, which would start it again; use `kubectl scale`"
    wait_until(lambda: told(kube, "", warning), "the warning")
    kube.wait("Workload", workload, lambda now: now["spec"]["active"])
    metadata = kube.get("Pod", pod)["metadata"]
    assert "deletionTimestamp" not in metadata and "shunter/suspend" not in metadata["annotations"]


def test_a_deployments_pods_are_queued_one_by_one(kube):
    make_queue(kube, {"spot": 2})
    kube.create(server("Deployment", 3))
    counted = wait_for_pods(kube, 2, gated=1)
    stays(lambda: counted() == (2, 1), "the third pod waiting")
    assert {pod["spec"].get("nodeName") for pod in kube.pods()} == {"spot", None}
    make_queue(kube, {"spot": 3})
    wait_for_pods(kube, 3)
    pod = reaches(kube, "Pod", kube.pods()[0], "Running")
    for command in ("suspend", "cancel"):
        assert "use `kubectl scale`" in kube.shunter(command, "--backend=kubernetes", name_of(pod), code=2).stderr
    assert_cannot_be_deactivated(kube, pod, "Deployment")


@pytest.mark.parametrize("policy", ["OrderedReady", "Parallel"])
def test_a_stateful_set_starts_whole_and_is_counted_again_when_it_is_scaled(kube, policy):
    make_queue(kube, {"steady": 2})
    kube.create(server("StatefulSet", 3, podManagementPolicy=policy))
    waiting = workload_of(kube, "web", lambda now: now.get("status"))
    assert [each["count"] for each in waiting["spec"]["podSets"]] == [3]
    counted = wait_for_pods(kube, 0, gated=3 if policy == "Parallel" else 1)
    make_queue(kube, {"steady": 3})
    wait_for_pods(kube, 3)

    kube.create(job("other"))
    reaches(kube, "Job", "other", "Queued")
    kube.kubectl("scale", "statefulset/web", "--replicas=2")
    reaches(kube, "Job", "other", "Running")
    kube.kubectl("scale", "statefulset/web", "--replicas=3")
    wait_for_pods(kube, 0, gated=3 if policy == "Parallel" else 1)
    stays(lambda: counted()[0] == 0, "the set waiting for its third pod's quota")
    kube.delete("Job", "other")
    wait_for_pods(kube, 3)


def test_a_stateful_set_keeps_its_quota_through_a_rollout_and_comes_back_after_preemption(kube):
    make_queue(kube, {"steady": 2})
    kube.create(server("StatefulSet", 2))
    wait_for_pods(kube, 2)
    kube.create(job("other"))
    reaches(kube, "Job", "other", "Queued")
    kube.kubectl("set", "image", "statefulset/web", "main=newer")
    kube.kubectl("rollout", "status", "statefulset/web", "--timeout=40s")
    assert [pod["spec"]["containers"][0]["image"] for pod in kube.pods(2)] == ["newer"] * 2
    assert kube.get("Job", "other")["spec"]["suspend"]
    kube.delete("Job", "other")

    kube.create(job("urgent", labels=HIGH))
    reaches(kube, "Job", "urgent", "Running")
    wait_for_pods(kube, 0, gated=1)
    kube.delete("Job", "urgent")
    wait_for_pods(kube, 2)


def test_a_rollout_to_larger_pods_is_charged(kube):
    make_queue(kube, {"steady": 2})
    kube.create(server("StatefulSet", 2))
    counted = wait_for_pods(kube, 2)
    kube.kubectl("set", "resources", "statefulset/web", "--requests=cpu=2")
    wait_for_pods(kube, 0, gated=2)
    stays(lambda: counted() == (0, 2), "the larger pods waiting")
    make_queue(kube, {"steady": 4})
    wait_for_pods(kube, 2)
    assert [pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] for pod in kube.pods(2)] == ["2"] * 2


def test_a_lone_replica_that_exits_0_keeps_its_quota_through_a_rollout_and_frees_it_when_scaled_to_0(
    kube, module_kubelet
):
    make_queue(kube, {"steady": 1})
    kube.create(server("StatefulSet", 1))
    wait_for_pods(kube, 1)
    workload_of(kube, "web", "Admitted")
    kube.create(job("other"))
    reaches(kube, "Job", "other", "Queued")
    for image in ("second", "third"):
        kube.kubectl("set", "image", "statefulset/web", f"main={image}")
        kube.kubectl("rollout", "status", "statefulset/web", "--timeout=30s")
    module_kubelet.exit(first := kube.get("Pod", "web-0"), 0)
    kube.wait(
        "Pod",
        "web-0",
        lambda now: now["metadata"]["uid"] != first["metadata"]["uid"] and now["status"]["phase"] == "Running",
    )
    assert read_record(kube.get("Job", "other")).status().attempt == 0
    kube.kubectl("scale", "statefulset/web", "--replicas=0")
    reaches(kube, "Job", "other", "Running")
    workload_of(kube, "web", "Finished")
    kube.delete("Job", "other")
    kube.kubectl("scale", "statefulset/web", "--replicas=1")
    workload_of(kube, "web", lambda now: condition(now, "Admitted") and not condition(now, "Finished"))


@pytest.mark.parametrize("policy", ["OrderedReady", "Parallel"])
def test_a_waiting_stateful_set_starts_once_it_is_mended(kube, policy):
    make_queue(kube, {"steady": 2})
    written = server("StatefulSet", 2, cpu="4", podManagementPolicy=policy)
    written["metadata"]["labels"][QUEUE] = "mian"
    kube.create(written)
    reaches(kube, "Pod", "web-0", "Queued")
    kube.kubectl("label", "statefulset/web", f"{QUEUE}=main", "--overwrite")
    kube.wait("Pod", "web-0", lambda now: now["metadata"]["labels"][QUEUE] == "main")
    kube.kubectl("set", "resources", "statefulset/web", "--requests=cpu=1")
    wait_for_pods(kube, 2)


@pytest.mark.parametrize("policy", ["OrderedReady", "Parallel"])
def test_a_suspended_stateful_set_stays_down_until_it_is_resumed(kube, policy):
    make_queue(kube, {"steady": 2})
    kube.create(server("StatefulSet", 2, podManagementPolicy=policy))
    wait_for_pods(kube, 2)
    for by_command in (True, False):
        workload = workload_of(kube, "web", "Admitted")
        if by_command:
            assert "web is Suspended" in kube.shunter("suspend", "--backend=kubernetes", "web").stdout
        else:
            kube.patch("Workload", workload, {"spec": {"active": False}})
        counted = wait_for_pods(kube, 0, gated=2 if policy == "Parallel" else 1)
        stays(lambda counted=counted: counted()[0] == 0, "the set down")
        workload = workload_of(kube, "web", lambda now: now["spec"]["active"] is False)
        if by_command:
            kube.shunter("resume", "--backend=kubernetes", "web")
        else:
            kube.patch("Workload", workload, {"spec": {"active": True}})
        wait_for_pods(kube, 2)


def stop_slowly(kube, kubelet, stack, request):
    """Runs a set of two pods and annotates them. They then stay, being deleted, until the stack is closed."""
    make_queue(kube, {"steady": 2})
    kube.create(server("StatefulSet", 2, podManagementPolicy="Parallel"))
    wait_for_pods(kube, 2)
    for pod in (pods := kube.pods(2)):
        stack.enter_context(kubelet.silent_on(pod))
    kube.kubectl("annotate", "pods", "--all", f"shunter/{request}=true")
    return [kube.wait("Pod", pod, lambda now: "deletionTimestamp" in now["metadata"]) for pod in pods]


@contextmanager
def stopped(kube, operator):
    operator.stop()
    try:
        yield
    finally:
        operator.start()
        wait_until(lambda: not refusal(lambda: kube.create(job("probe"), dry_run=True)), "the webhooks")


def replace_unseen(kube, kubelet, operator, pods):
    with stopped(kube, operator):
        kubelet.finish_deletion(*pods)
    kube.kubectl("annotate", "statefulset/web", "retry=now")  # Its controller backs off while the webhooks are down.


@pytest.mark.parametrize(("asked", "state"), [("suspend", "Suspended"), ("cancel", "Cancelled")])
def test_a_stateful_set_stays_down_if_its_pods_go_while_no_operator_runs(kube, module_kubelet, running, asked, state):
    with ExitStack() as stack:
        replace_unseen(kube, module_kubelet, running, stop_slowly(kube, module_kubelet, stack, asked))
    reaches(kube, "Pod", "web-0", state)
    wait_for_pods(kube, 0, gated=2)
    if asked == "suspend":
        kube.shunter("resume", "--backend=kubernetes", "web")
    else:
        kube.kubectl("scale", "statefulset/web", "--replicas=0")
        kube.pods(0)
        kube.kubectl("scale", "statefulset/web", "--replicas=2")
    wait_for_pods(kube, 2)
    assert "shunter/requests" not in kube.get("StatefulSet", "web")["metadata"]["annotations"]


def test_a_stateful_set_that_is_resumed_as_it_stops_comes_back_after_a_restart(kube, module_kubelet, running):
    with ExitStack() as stack:
        pods = stop_slowly(kube, module_kubelet, stack, "suspend")
        assert "shunter/requests" in kube.get("StatefulSet", "web")["metadata"]["annotations"]
        kube.kubectl("annotate", "pods", "--all", "shunter/suspend-")
        kube.wait("StatefulSet", "web", lambda now: "shunter/requests" not in now["metadata"].get("annotations", ()))
        replace_unseen(kube, module_kubelet, running, pods)
    wait_for_pods(kube, 2)


def test_the_copy_on_a_stateful_set_does_not_undo_a_resume_that_no_operator_saw(plane, kube, running):
    make_queue(kube, {"steady": 2})
    kube.create(server("StatefulSet", 2))
    wait_for_pods(kube, 2)
    kube.shunter("suspend", "--backend=kubernetes", "web")
    wait_for_pods(kube, 0, gated=1)
    reaches(kube, "Pod", "web-0", "Suspended")
    # No standby serves the webhooks here, and only the operator's account can write without them.
    account = plane.admin.within(SYSTEM).as_account("shunter")
    with stopped(kube, running):
        account.patch(
            "Pod", "web-0", {"metadata": {"annotations": {"shunter/suspend": None}}}, namespace=kube.namespace
        )
    wait_for_pods(kube, 2)


def test_what_would_split_a_running_stateful_set_is_refused(kube):
    make_queue(kube, {"steady": 2})
    kube.create(server("StatefulSet", 2, updateStrategy={"rollingUpdate": {"partition": 1}}))
    kube.wait("StatefulSet", "web", lambda now: now["status"].get("readyReplicas") == 2)
    for queue in ("other", None):
        with refused("scale it to 0 first"):
            kube.patch("StatefulSet", "web", {"metadata": {"labels": {QUEUE: queue}}})
    assert "partition: all the pods" in kube.kubectl("set", "resources", "sts/web", "--requests=cpu=2", code=1).stderr
    assert "part of a StatefulSet" in kube.shunter("delete", "--backend=kubernetes", "web", code=2).stderr


def leader_worker_set(**spec):
    templates = {"size": 3, "leaderTemplate": template("500m"), "workerTemplate": template()}
    return queued("LeaderWorkerSet", replicas=2, leaderWorkerTemplate=templates, **spec)


def test_each_replica_of_a_leader_worker_set_is_a_gang(kube):
    make_queue(kube, {"steady": 4})
    templates = kube.create(leader_worker_set())["spec"]["leaderWorkerTemplate"]
    for index in "01":
        labels = {f"{LWS}name": "web", f"{LWS}group-index": index, f"{LWS}template-revision-hash": "abc", "app": "web"}
        for key, names in (("leaderTemplate", [""]), ("workerTemplate", ["-1", "-2"])):
            templates[key]["metadata"]["annotations"][f"{LWS}size"] = "3"
            make_pods(kube, templates[key], *(f"web-{index}{name}" for name in names), labels=labels)
    wait_for_pods(kube, 3, gated=3)
    assert len({name_of(pod)[:5] for pod in kube.pods() if pod["spec"].get("nodeName")}) == 1
    make_queue(kube, {"steady": 5})
    wait_for_pods(kube, 6)
    assert_cannot_be_deactivated(kube, kube.get("Pod", "web-0"), "LeaderWorkerSet")


def test_what_could_never_start_is_refused_by_its_field(kube):
    with refused("spec.startupPolicy: with LeaderReady"):
        kube.create(leader_worker_set(startupPolicy="LeaderReady"))
    other = server("Deployment", 1)
    other["spec"]["template"]["metadata"]["labels"][QUEUE] = "other"
    with refused(f"spec.template.metadata.labels[{QUEUE}]: names another queue"):
        kube.create(other)
    with refused("turn autoscaling off"):
        kube.create(queued("RayCluster", **ray_job()["spec"]["rayClusterSpec"], enableInTreeAutoscaling=True))


@pytest.mark.parametrize("kind", ["RayCluster", "RayService"])
def test_a_ray_cluster_is_suspended_until_it_has_quota_and_again_when_it_is_preempted(kube, kind):
    def cluster_of(thing):
        return thing["spec"].get("rayClusterConfig", thing["spec"])

    make_queue(kube, {"spot": 1})
    spec = ray_job()["spec"]["rayClusterSpec"]
    assert cluster_of(kube.create(queued(kind, **spec if kind == "RayCluster" else {"rayClusterConfig": spec})))[
        "suspend"
    ]
    started = reaches(kube, kind, "web", "Starting")
    spec = cluster_of(started)
    assert not spec["suspend"]
    if kind == "RayService":
        child = kube.create(owned(queued("RayCluster", **spec), started))
        assert not child["spec"]["suspend"]
        with refused("spec.rayClusterConfig: KubeRay would start a second cluster"):
            kube.patch(kind, "web", {"spec": {"rayClusterConfig": {"rayVersion": "3"}}})
        kube.patch(kind, "web", {"spec": {"serveConfigV2": "applications: []"}})
    make_pods(kube, spec["headGroupSpec"]["template"], "head")
    make_pods(kube, spec["workerGroupSpecs"][0]["template"], "worker-a", "worker-b")
    reaches(kube, kind, "web", "Running")
    assert {pod["spec"]["nodeName"] for pod in kube.pods(3)} == {"spot"}
    assert len(kube.list("Workload")) <= 1
    kube.create(job("urgent", labels=HIGH))
    kube.wait(kind, "web", lambda now: cluster_of(now)["suspend"])


def unwrapped(wrapper, component):
    """The component as AppWrapper's controller makes it, with what admission adds to each of its pod templates."""
    made = component["template"]
    roles = made["spec"].get("pytorchReplicaSpecs", {"": made["spec"]})
    for role, added in zip(roles.values(), component["podSetInfos"], strict=True):
        role["template"]["metadata"] = {key: added.pop(key, {}) for key in ("labels", "annotations")}
        role["template"]["spec"] |= added
    return owned(made, wrapper)


def test_an_app_wrapper_holds_the_quota_for_all_that_it_wraps(kube):
    make_queue(kube, {"spot": 4})
    trainer = pytorch_job("trainer")
    for role in trainer["spec"]["pytorchReplicaSpecs"].values():
        role["template"] = template()
        role["template"]["spec"]["containers"][0]["name"] = "pytorch"
    parts = job("part", queue=None, suspend=False, parallelism=2), trainer
    kube.create(queued("AppWrapper", components=[{"template": each} for each in parts]))
    started = reaches(kube, "AppWrapper", "web", "Starting")
    assert [each["template"] for each in started["spec"]["components"]] == list(parts)
    kube.create([unwrapped(started, each) for each in started["spec"]["components"]])
    assert read_record(reaches(kube, "AppWrapper", "web", "Running")).job.replica_count == 4
    assert {pod["spec"]["nodeName"] for pod in kube.pods(4)} == {"spot"}
    workload_of(kube, "web", "Admitted")
    assert len(kube.list("Workload")) == 1

    kube.create(job("next"))
    reaches(kube, "Job", "next", "Queued")
    set_status(kube, "AppWrapper", "web", phase="Succeeded")
    reaches(kube, "AppWrapper", "web", "Complete")
    kube.delete("Job", "part")
    kube.delete("PyTorchJob", "trainer")
    reaches(kube, "Job", "next", "Running")


def test_an_app_wrapper_cannot_hide_pods_in_a_kind_that_is_not_counted(kube):
    hidden = {"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": {"template": template()}}
    with refused("spec.components[1]: is of a kind whose pods Shunter cannot count"):
        kube.create(queued("AppWrapper", components=[{"template": job(queue=None)}, {"template": hidden}]))
