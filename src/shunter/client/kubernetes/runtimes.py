"""Reads the cluster's TrainingRuntimes and ClusterTrainingRuntimes."""

import dataclasses

from shunter.client.jobs import RuntimeView
from shunter.client.kubernetes.session import Session
from shunter.client.kubernetes.trainjob import starts_own_processes, train_job_in
from shunter.client.request import JobRequest
from shunter.core.frameworks.runtimes import PYTHON, TORCH
from shunter.kube.api.errors import ApiError
from shunter.kube.record import read_record
from shunter.manifests.k8s.requests import mappings
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.kubeflow.trainjob import built_in_runtimes, names
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import at
from shunter.model.errors import InvalidInputError, NotFoundError, did_you_mean
from shunter.model.workloads import Object, Workload

_POLICIES = ("torch", "mpi", "jax", "xgboost")


def list_runtimes(session: Session) -> list[RuntimeView]:
    """List the runtimes that the caller may read. The namespace's own hides the cluster's of the same name."""
    own, shared = (session.list_if_allowed(kind, session.namespace) for kind in names.RUNTIME_KINDS)
    if own is None and shared is None:
        shared = session.api.list(names.CLUSTER_RUNTIME)  # This raises the 403, which names the missing right.
    return list({each["metadata"]["name"]: view_runtime(each) for each in [*(shared or ()), *(own or ())]}.values())


def find_runtime(session: Session, name: str, *, or_assume: bool = False) -> RuntimeView:
    """Return the runtime of this name: the namespace's, or else the cluster's.

    With `or_assume`, a caller who may not read runtimes is taken to have named a ClusterTrainingRuntime.
    """
    for kind in names.RUNTIME_KINDS:
        try:
            if found := session.api.get(kind, session.namespace, name):
                return view_runtime(found)
        except InvalidInputError:
            break
        except ApiError as error:
            if error.status != 403 or not (kind.namespaced or or_assume):
                raise
            if not kind.namespaced:
                ours = (view_runtime(each) for each in built_in_runtimes() if each["metadata"]["name"] == name)
                return next(ours, RuntimeView(name, "", ""))
    listed = (session.list_if_allowed(kind, session.namespace) or () for kind in names.RUNTIME_KINDS)
    known = [each["metadata"]["name"] for of_kind in listed for each in of_kind]
    if not known:
        raise NotFoundError("the cluster has no runtimes; `shunter doctor --backend kubernetes` says what is missing")
    raise NotFoundError(f"unknown runtime {name!r}{did_you_mean(name, known)}; choose one of {', '.join(known)}")


def resolve_runtime(session: Session, request: JobRequest) -> tuple[JobRequest, RuntimeView]:
    """Return the request with the runtime that it will use.

    A cluster that has only Kubeflow's runtimes has no `python`, and `torch-distributed` stands in for it.
    """
    name = request.runtime or (TORCH if starts_own_processes(request) else PYTHON)
    try:
        return request, find_runtime(session, name, or_assume=True)
    except NotFoundError:
        if request.runtime or name != PYTHON:
            raise
    one_process = dataclasses.replace(request, processes=request.processes or 1)
    return one_process, find_runtime(session, TORCH, or_assume=True)


def runtime_manifest_of(session: Session, manifest: Object) -> Object | None:
    """Return the runtime of a TrainJob, as its record has it if it does, or of an Experiment's trials."""
    job = train_job_in(manifest)
    if job["kind"] != names.TRAIN_JOB.kind:
        return None
    record = read_record(manifest)
    return (record and record.memo.get("runtime")) or find_runtime(session, job["spec"]["runtimeRef"]["name"]).manifest


def read_workload(manifest: Object, runtime: Object | None) -> Workload:
    """Read a training job with its runtime, or what an Experiment's trials run."""
    job, own = train_job_in(manifest), manifest["metadata"]
    metadata = {key: own[key] for key in ("name", "namespace", "uid") if key in own}
    kind, bare = TRAINING_KINDS[job["kind"]], {key: job[key] for key in ("apiVersion", "kind", "spec")}
    return read_object(
        bare | {"metadata": metadata}, lambda root: kind.read(root, own["namespace"], lambda *_: runtime)
    )[0]


def view_runtime(manifest: Object) -> RuntimeView:
    """Summarize a runtime's manifest, passing over parts that are missing or are not mappings.

    The operator reports a malformed runtime on any job that names it.
    """
    policy = _dict_at(manifest, "spec", "mlPolicy")
    framework = next((name for name in _POLICIES if policy.get(name) is not None), "")
    parts = _dict_at(manifest, "spec", "template", "spec").get("replicatedJobs") or []
    labelled = [(part, _dict_at(part, "template", "metadata", "labels")) for part in parts]
    trainers = [part for part, labels in labelled if labels.get(names.PURPOSE_LABEL) == names.TRAINER]
    pods = map(_pod_spec, trainers)
    containers = (each for pod in pods for each in pod.get("containers") or ())
    container: Object = next((each for each in containers if each.get("name") == names.NODE), {})
    beside = [part for part in parts if framework == "mpi" and part.get("name") == names.NODE]
    return RuntimeView(
        name=manifest["metadata"]["name"],
        framework=_dict_at(manifest, "metadata", "labels").get(names.FRAMEWORK_LABEL) or framework,
        image=container.get("image", ""),
        nodes=policy.get("numNodes") or 1,
        limits=_dict_at(container, "resources", "requests") | _dict_at(container, "resources", "limits"),
        namespaced=manifest["kind"] == names.RUNTIME.kind,
        policy=framework,
        trainer_jobs=tuple(dict.fromkeys(part.get("name") for part in (*trainers, *beside))),
        manifest=manifest,
        tolerations=tuple(
            each for pod in map(_pod_spec, (*trainers, *beside)) for each in mappings(pod.get("tolerations"))
        ),
    )


def _pod_spec(replicated_job: object) -> Object:
    return _dict_at(replicated_job, "template", "spec", "template", "spec")


def _dict_at(value: object, *path: str) -> Object:
    """Return the mapping at this path, or an empty one if something else is there."""
    found = at(value, path)
    return found if isinstance(found, dict) else {}
