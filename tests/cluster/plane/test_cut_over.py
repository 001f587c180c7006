"""Jobs that Kueue and Kubeflow Trainer have in hand when they stop. The tests play both, and JobSet's controller."""

import pytest

from tests.cluster.harness import name_of, stays, wait_until
from tests.cluster.plane.installing import Installed, complaints, findings, refusal
from tests.cluster.plane.test_frameworks import crd
from tests.cluster.plane.training import told
from tests.cluster.queueing import kueue, make_queue, reaches
from tests.manifests.queued_samples import QUEUE, job, pod
from tests.manifests.trainjob.builders import part, runtime, train_job
from tests.operator.test_upstream_controllers import deployment

KUEUE, TRAINER = "kueue-controller-manager", "kubeflow-trainer-controller-manager"
JOB_SET = "jobset.sigs.k8s.io/"
ONE_CPU = {"resources": {"requests": {"cpu": "1"}}}
PLAIN = runtime(part(container=ONE_CPU), name="plain")
INITIALIZED = runtime(
    part("fetch", "dataset-initializer"),
    part(container=ONE_CPU, dependsOn=[{"name": "fetch", "status": "Complete"}]),
)


@pytest.fixture(scope="module")
def plane(plane):
    plane.install_crds(crd("JobSet", "v1alpha2", "jobset.x-k8s.io"), crd("Workload", "v1beta2", "kueue.x-k8s.io"))
    return plane


@pytest.fixture(scope="module", autouse=True)
def running(plane, cluster, module_kubelet, module_operator):
    installed = Installed(plane, module_operator)
    operator = installed.start()
    installed.wait_until_called()
    module_kubelet.add_node("node", cpu=16)
    module_kubelet.automate()
    cluster.create([kueue("ResourceFlavor", "any"), PLAIN, INITIALIZED])
    yield operator
    assert complaints(operator) == []


@pytest.fixture
def upstream(kube):
    """Kueue and Trainer, as far as their Deployments. It is the function that stops one."""
    system = kube.within("kube-system")
    make_queue(kube, {"any": 2})
    for name in (KUEUE, TRAINER):
        system.create(deployment(name, "none", namespace="kube-system"))
    # The webhooks and the leader each have their own watch.
    wait_until(lambda: not refusal(lambda: kube.create(queued("probe", unknown=1), dry_run=True)), "the webhooks")
    probe = kube.create(queued("probe", suspend=True))
    told(kube, "probe", "LeftAlone")
    kube.delete("TrainJob", probe)
    yield lambda name: system.delete("Deployment", name)
    for name in (KUEUE, TRAINER):
        system.delete("Deployment", name)


def queued(name, given=PLAIN, **spec):
    return train_job(given, name=name, metadata={"labels": {QUEUE: "main"}}, **spec)


def owned_by(owner, name):
    reference = {key: (owner | owner["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}
    return {"name": name, "ownerReferences": [reference | {"controller": True}]}


def workload_of(kube, owner, **spec):
    metadata = owned_by(owner, f"of-{name_of(owner)}")
    return kube.create(kueue("Workload", "", spec={"queueName": "main"} | spec) | {"metadata": metadata})


def started_by_trainer(kube, name, *, suspend=False):
    """Returns the JobSet of a new TrainJob with two nodes. If it runs, its initializer is done and gone."""
    made = kube.create(queued(name, PLAIN if suspend else INITIALIZED, suspend=suspend, trainer={"numNodes": 2}))
    head = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": owned_by(made, name)}
    job_set = kube.create(head | {"spec": {"suspend": suspend}})
    service = {"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "None"}}
    kube.create(service | {"metadata": owned_by(job_set, name)})
    if not suspend:
        labels = {f"{JOB_SET}jobset-name": name, f"{JOB_SET}replicatedjob-name": "node"}
        spec = {"containers": [{"name": "node", "image": "none"} | ONE_CPU]}
        for index in range(2):
            metadata = owned_by(job_set, f"{name}-node-0-{index}-abcde") | {"labels": labels}
            kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        counts = [{"name": "fetch", "succeeded": 1}, {"name": "node", "active": 1}]
        kube.patch("JobSet", name, {"status": {"replicatedJobsStatus": counts}}, subresource="status")
        kube.pods(2)
    return job_set


def end(kube, job_set, how):
    condition = {"type": how, "status": "True", "message": "so it went"}
    kube.patch("JobSet", job_set, {"status": {"conditions": [condition]}}, subresource="status")


def uids(kube):
    return {each["metadata"]["uid"] for each in kube.pods()}


@pytest.mark.parametrize(("how", "state"), [("Completed", "Complete"), ("Failed", "Failed")])
def test_a_running_train_job_is_charged_and_ends_as_its_job_set_does(kube, upstream, running, how, state):
    job_set, pods = started_by_trainer(kube, "j"), uids(kube)
    upstream(TRAINER)
    upstream(KUEUE)
    reaches(kube, "TrainJob", "j", "Running", attempt=1)
    if how == "Failed":
        running.stop()
        running.start()
    wait_until(lambda: not refusal(lambda: kube.create(job("next"))), "the webhooks")
    reaches(kube, "Job", "next", "Queued")
    assert uids(kube) == pods
    end(kube, job_set, how)
    kube.wait("TrainJob", "j", state)
    reaches(kube, "Job", "next", "Running")
    assert kube.get("JobSet", "j"), "it stays, with the pods that have its logs"


def test_an_adopted_train_job_is_stopped_with_its_job_set_and_resumes_with_pods_of_ours(kube, upstream):
    started_by_trainer(kube, "j")
    upstream(TRAINER)
    upstream(KUEUE)
    reaches(kube, "TrainJob", "j", "Running", attempt=1)
    kube.shunter("suspend", "j", "--backend=kubernetes")
    kube.wait("TrainJob", "j", "Suspended")
    assert (kube.list("JobSet"), kube.pods()) == ([], [])
    kube.shunter("resume", "j", "--backend=kubernetes")
    kube.wait("Pod", "j-fetch-0-0")


def test_once_trainer_has_stopped_kueue_admits_and_shunter_makes_the_pods(kube, upstream):
    started_by_trainer(kube, "j", suspend=True)
    upstream(TRAINER)
    reaches(kube, "TrainJob", "j", "Suspended")
    stays(lambda: kube.get("TrainJob", "j")["spec"]["suspend"] and not kube.pods(), "it to wait for Kueue")
    kube.patch("TrainJob", "j", {"spec": {"suspend": False}})
    reaches(kube, "TrainJob", "j", "Running", attempt=1)
    assert kube.list("JobSet") == []

    kube.patch("TrainJob", "j", {"spec": {"suspend": True}})
    reaches(kube, "TrainJob", "j", "Suspended")
    upstream(KUEUE)
    reaches(kube, "TrainJob", "j", "Running", attempt=2)


def test_if_kueue_stops_first_no_queued_train_job_can_start_outside_its_queue(kube, upstream):
    waiting = kube.create(queued("waiting", suspend=True))
    upstream(KUEUE)
    said = wait_until(lambda: refusal(lambda: kube.create(queued("j"), dry_run=True)), "a refusal")
    assert f"scale deployment {TRAINER} --replicas=0" in said
    assert "without Kueue" in refusal(lambda: kube.patch("TrainJob", waiting, {"spec": {"suspend": False}}))
    kube.create(train_job(PLAIN, name="unqueued"), dry_run=True)
    upstream(TRAINER)
    reaches(kube, "TrainJob", "waiting", "Running")


def test_what_was_deactivated_stays_suspended_until_it_is_resumed(kube, upstream, running):
    upstream(TRAINER)
    paused = kube.create([job("job", "100m"), pod("pod", cpu="100m"), queued("train", suspend=True)])
    reaches(kube, "TrainJob", "train", "Suspended")
    for each in paused:
        workload_of(kube, each, active=False)
    workload_of(kube, kube.create(job("active", "100m")), active=True)
    told(kube, "active", "LeftAlone")
    upstream(KUEUE)
    reaches(kube, "Job", "active", "Running")
    for each in paused:
        marked = kube.wait(each["kind"], each, lambda it: "shunter/suspend" in it["metadata"].get("annotations", ()))
        assert reaches(kube, each["kind"], marked, "Suspended")["spec"] == each["spec"]
    for each in paused:
        kube.shunter("resume", name_of(each), "--backend=kubernetes")
        reaches(kube, each["kind"], each, "Running")


def test_doctor_lists_what_a_cut_over_would_change(kube, upstream):
    workload_of(kube, kube.create(job("fine")))
    assert findings(kube)["cut-over"].startswith("ok")
    checked = {"concurrentAdmissionPolicy": {"migration": {}}}
    kube.patch("ClusterQueue", kube.namespace, {"spec": checked})
    other = kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "of-another-kind"}})
    workload_of(kube, other)
    kube.create(queued("lost", suspend=True, runtimeRef={"name": "absent"}))
    lines, here = findings(kube)["cut-over"].splitlines(), kube.namespace
    expected = [
        f"ClusterQueue {here} would admit nothing: spec.concurrentAdmissionPolicy",
        f"Job {here}/fine would never start, since its ClusterQueue is {here}",
        f"ConfigMap {here}/of-another-kind would never start, since Shunter does not queue its kind",
        f"TrainJob {here}/lost would be neither started nor adopted: spec.runtimeRef",
    ]
    assert len(lines) == len(expected)
    assert [line for line, start in zip(lines, expected, strict=True) if not line.startswith(f"warning: {start}")] == []
