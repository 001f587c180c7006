"""The webhooks, and the operator under its own account."""

import pytest
import yaml

from shunter.kube.record import read_record
from tests.cluster.harness import KubeError, name_of, wait_until
from tests.cluster.plane.installing import RECORD, SYSTEM, Installed, complaints, findings, refused
from tests.cluster.plane.training import gpu_queue, pytorch_job
from tests.cluster.queueing import kueue, make_queue, reaches
from tests.manifests import training_jobs
from tests.manifests.queued_samples import GATE, QUEUE, job, pod
from tests.manifests.trainjob import builders
from tests.manual.blocks import block, filled


@pytest.fixture(scope="module", autouse=True)
def running(plane, cluster, module_kubelet, module_operator):
    installed = Installed(plane, module_operator)
    module_kubelet.add_node("node", cpu=64, gpus=8)
    module_kubelet.automate()
    operator = installed.start()
    installed.wait_until_called()
    cluster.create(kueue("ResourceFlavor", "any"))
    return operator


@pytest.fixture
def queue(kube):
    make_queue(kube, {"any": 2})


def annotations(value):
    return {"metadata": {"annotations": {RECORD: value}}}


def labels(value):
    return {"metadata": {"labels": {QUEUE: value}}}


def train_job(runtime="python", **spec):
    return builders.train_job({"metadata": {"name": runtime}}, **spec)


@pytest.mark.parametrize(
    ("manifest", "text"),
    [
        (pytorch_job("j", backofLimit=1), "spec.runPolicy.backofLimit: unknown field (did you mean 'backoffLimit'?)"),
        (train_job("absent"), "spec.runtimeRef.name: there is no ClusterTrainingRuntime 'absent'"),
        (train_job("a/b"), "spec.runtimeRef.name: 'a/b' is not a valid name"),
        (builders.runtime(policy={"numNodes": 0}), "spec.mlPolicy.numNodes: must be a whole number"),
        (kueue("ClusterQueue", "q", spec={"cohort": "c"}), "spec.cohort: is v1beta1's name"),
        (kueue("LocalQueue", "q", spec={}), "spec.clusterQueue: is required"),
        (job(labels={"kueue.x-k8s.io/max-exec-time-seconds": "soon"}), "max-exec-time-seconds]: "),
        (pod(group="g", of=0), "pod-group-total-count]: must say how many"),
    ],
    ids=lambda each: each["kind"] if isinstance(each, dict) else "",
)
def test_a_bad_manifest_is_refused_by_its_field(kube, manifest, text):
    with refused(text):
        kube.create(manifest)


def test_kubectl_shows_a_warning(kube):
    applied = kube.kubectl("create", "--dry-run=server", "-f-", input=yaml.dump(kueue("ClusterQueue", "q", spec={})))
    assert "Warning: ClusterQueue q: spec.namespaceSelector: is absent" in applied.stderr


def test_the_settings_are_judged(cluster):
    data = {"controller_manager_config.yaml": "apiVersion: config.kueue.x-k8s.io/v1beta2\nkind: Configuration\nfair: 1"}
    with refused("fair: unknown field"):
        cluster.within(SYSTEM).create(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shunter-config"}, "data": data}
        )


def test_a_queue_written_as_v1beta1_works_with_our_crds(kube):
    flavor, queue, _ = gpu_queue(kube.namespace, 1, cohort="old", flavorFungibility={"whenCanBorrow": "Borrow"})
    kube.create([flavor, queue | {"apiVersion": "kueue.x-k8s.io/v1beta1"}])
    kube.wait("ClusterQueue", kube.namespace, "Active")
    kube.patch("ClusterQueue", kube.namespace, {"spec": {"stopPolicy": "Hold"}})
    assert kube.kubectl("get", "cq", kube.namespace, "--no-headers").stdout.split()[1] == "old"


def test_a_job_whose_spec_has_gone_bad_can_still_be_changed_and_deleted(kube):
    kube.create(builders.runtime(name=kube.namespace))
    kube.create(train_job(kube.namespace, suspend=True, metadata={"finalizers": ["example.com/keep"]}))
    kube.delete("ClusterTrainingRuntime", kube.namespace)
    kube.patch("TrainJob", "j", {"metadata": {"annotations": {"shunter/cancel": "true"}}})
    with refused("shunter/retries"):
        kube.patch("TrainJob", "j", {"metadata": {"annotations": {"shunter/retries": "many"}}})
    with refused("spec.trainer: cannot be changed"):
        kube.patch("TrainJob", "j", {"spec": {"trainer": {"numNodes": 2}}})
    kube.delete("TrainJob", "j")
    kube.patch("TrainJob", "j", {"metadata": {"finalizers": None}})
    kube.wait_gone("TrainJob", "j")


def test_new_jobs_and_pods_are_held_and_only_their_queue_lets_them_go(kube, queue):
    assert kube.create(job(cpu=3, suspend=False))["spec"]["suspend"] is True
    assert kube.create(pod(cpu=3, gates=()))["spec"]["schedulingGates"] == [GATE]
    with refused("spec.suspend: its queue will start it"):
        kube.patch("Job", "job", {"spec": {"suspend": False}})
    with refused("spec.schedulingGates: its queue will lift the gate"):
        kube.patch("Pod", "pod", {"spec": {"schedulingGates": None}})
    assert kube.create(job("free", queue=None, suspend=False))["spec"]["suspend"] is False
    with refused("can change only while the job waits"):
        kube.patch("Job", "free", labels("main"))


def test_the_manuals_batch_job_waits_for_its_queue(kube):
    assert kube.create(yaml.safe_load(block("docs/guides/other-jobs.md", "kind: Job").text))["spec"]["suspend"]
    reaches(kube, "Job", "evaluate", "Queued")
    kube.create(gpu_queue("research", 2))
    kube.wait("Job", "evaluate", lambda now: not now["spec"]["suspend"])


@pytest.mark.parametrize("make", [job, pod, lambda name: pytorch_job(name, gpus=99)], ids=["Job", "Pod", "PyTorchJob"])
def test_only_the_operator_writes_a_record(kube, queue, make):
    manifest = make("j") if make not in (job, pod) else make("j", cpu=3)
    kind = manifest["kind"]
    with refused(f"[{RECORD}]: only Shunter's operator may write it"):
        kube.create(manifest | {"metadata": manifest["metadata"] | annotations("{}")["metadata"]})
    kube.create(manifest)
    kube.wait(kind, "j", lambda it: it["metadata"].get("annotations", {}).get(RECORD))
    for subresource in ("", "status") if kind != "PyTorchJob" else ("",):
        with refused(f"[{RECORD}]: only Shunter's operator may change it"):
            kube.patch(kind, "j", annotations("{}"), subresource=subresource)
        assert read_record(kube.patch(kind, "j", annotations(None), subresource=subresource))

    replacement = kube.get(kind, "j")
    del replacement["metadata"]["annotations"], replacement["metadata"]["resourceVersion"]
    kube.kubectl("replace", "-f-", input=yaml.dump(replacement))
    assert read_record(kube.get(kind, "j")).status().state == "Queued"


@pytest.mark.parametrize("subresource", ["", "status"])
@pytest.mark.parametrize("name", ["main", ""])
def test_a_record_cannot_be_brought_in_by_labelling(kube, subresource, name):
    kube.create(job(queue=None, annotations={RECORD: "{}"}))
    with refused(f"[{RECORD}]: only Shunter's operator may write it"):
        kube.patch("Job", "job", labels(name), subresource=subresource)


def test_a_waiting_job_can_leave_its_queue_and_come_back(kube, queue):
    kube.create(job(cpu=3))
    reaches(kube, "Job", "job", "Queued")
    assert RECORD not in kube.patch("Job", "job", labels(None))["metadata"].get("annotations", {})
    kube.patch("Job", "job", labels("main"))
    reaches(kube, "Job", "job", "Queued")


def test_an_admitted_job_keeps_its_queue_and_its_size(kube, queue):
    sized = training_jobs.group(resources={"requests": {"cpu": "500m"}})
    training = training_jobs.manifest("PyTorchJob", {"Master": sized}, name="training")
    training["metadata"] |= labels("main")["metadata"]
    for each in kube.create([job(cpu="500m"), pod(cpu="500m"), training]):
        reaches(kube, each["kind"], each, "Running")
        for name in ("other", None):
            with refused("can change only while the job waits"):
                kube.patch(each["kind"], each, labels(name))
    container = {"name": "main", "resources": {"requests": {"cpu": "4"}}}
    can_resize = {"op": "add", "path": "/status/containerStatuses/0/resources", "value": {"requests": {"cpu": "500m"}}}
    kube.patch("Pod", "pod", [can_resize], style="json", subresource="status")
    with refused("spec.containers: asks for 3.5 CPU more"):
        kube.patch("Pod", "pod", {"spec": {"containers": [container]}}, style="strategic", subresource="resize")
    path = "/spec/pytorchReplicaSpecs/Master/template/spec/containers/0/resources/requests/cpu"
    with refused("spec (master): asks for 3.5 CPU more"):
        kube.patch("PyTorchJob", "training", [{"op": "replace", "path": path, "value": "4"}], style="json")


def test_the_granted_rights_are_enough_for_all_that_jobs_need(kube, running):
    make_queue(kube, {"any": 8})
    elastic = {"minReplicas": 1, "maxReplicas": 2, "metrics": [_CPU_METRIC]}
    initializer = {"dataset": {"storageUri": "hf://a/b"}}
    kube.create(builders.mpi_runtime() | {"kind": "TrainingRuntime"})
    over_ssh = train_job(name="ssh") | {"spec": {"runtimeRef": {"name": "rt", "kind": "TrainingRuntime"}}}
    jobs = [
        training_jobs.manifest("MPIJob", {"Launcher": 1, "Worker": 1}, name="mpi", runPolicy={"cleanPodPolicy": "All"}),
        training_jobs.manifest("PyTorchJob", {"Worker": 1}, name="elastic", elasticPolicy=elastic),
        over_ssh,
        train_job(name="fetching", initializer=initializer, trainer={"command": ["true"]}),
    ]
    for each in jobs:
        each["metadata"] |= labels("main")["metadata"]
    made = kube.create([*jobs, job()])
    kube.wait("Pod", "mpi-launcher")
    for kind in ("Role", "RoleBinding", "HorizontalPodAutoscaler", "Secret", "PersistentVolumeClaim"):
        wait_until(lambda kind=kind: kube.list(kind), kind)
    reaches(kube, "Job", "job", "Running")
    for each in made:
        kube.patch(each["kind"], each, {"metadata": {"annotations": {"shunter/suspend": "true"}}})
    for each in made:
        reaches(kube, each["kind"], each, "Suspended")
    kube.wait_gone("Role", "mpi-launcher")
    assert complaints(running) == []


_CPU_METRIC = {
    "type": "Resource",
    "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80}},
}


def may(kube, *asked):
    return kube.kubectl("auth", "can-i", *asked, code=None).stdout.startswith("yes")


def test_the_operator_cannot_read_secrets_or_raise_its_rights(cluster):
    operator = "--as", f"system:serviceaccount:{SYSTEM}:shunter"
    assert may(cluster, "get", "secret/shunter-webhook-certificate", "-n", SYSTEM, *operator)
    for asked in ("get secrets", f"list secrets -n {SYSTEM}", "escalate roles", "bind clusterroles", "patch crd/x.y.z"):
        assert not may(cluster, *asked.split(), *operator)


def test_a_user_of_one_namespace_can_run_jobs_there_and_gains_nothing_else(kube, cluster, queue):
    user, other = kube.as_account("user"), kube.new_namespace()
    (grant,) = block("docs/guides/install.md", "create rolebinding").commands
    kube.typed(filled(grant, {"team-a": kube.namespace, "=ada": f"=system:serviceaccount:{kube.namespace}:user"}))
    wait_until(lambda: may(user, "create", "trainjobs"), "the role to be aggregated")
    assert "python" in map(name_of, user.list("ClusterTrainingRuntime"))
    assert user.get("ConfigMap", "kubeflow-trainer-public", namespace="kubeflow-system")["data"]
    assert [name_of(each) for each in user.list("LocalQueue")] == ["main"]

    elsewhere = training_jobs.group(metadata={"namespace": other.namespace}, resources={"requests": {"cpu": "1"}})
    manifest = training_jobs.manifest("PyTorchJob", {"Master": elsewhere})
    manifest["metadata"] |= labels("main")["metadata"]
    reaches(kube, "PyTorchJob", user.create(manifest), "Running")
    assert (len(kube.pods()), other.pods()) == (1, [])
    with refused(RECORD):
        user.patch("PyTorchJob", "j", annotations("{}"))
    for forbidden in (
        lambda: user.within(other.namespace).create(pytorch_job("j")),
        lambda: user.patch("PyTorchJob", "j", {"status": {}}, subresource="status"),
        lambda: user.create(kueue("LocalQueue", "own", spec={"clusterQueue": "rich"})),
        lambda: user.patch("ClusterTrainingRuntime", "python", {}),
    ):
        with pytest.raises(KubeError, match="forbidden"):
            forbidden()

    seen = findings(user, code=0)
    assert (seen["you"][:2], seen["webhooks"][:7]) == ("ok", "unknown")


def test_doctor_finds_all_well_but_an_inactive_queue(kube):
    make_queue(kube, {"absent": 1})
    kube.wait("ClusterQueue", kube.namespace, lambda it: it.get("status"))
    seen = findings(kube, code=0)
    assert f"warning: ClusterQueue {kube.namespace} admits nothing" in seen.pop("queues")
    assert {check: text for check, text in seen.items() if not text.startswith("ok")} == {}
    assert "they answer" in seen["webhooks"]
