"""Gives a new job or study its prerequisites, and mounts their checkpoint folders in its pods."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shunter.client.kubernetes.finding import JobFinder
from shunter.client.kubernetes.job_object import checkpoint_claim_of
from shunter.client.kubernetes.pod_options import claim_volume
from shunter.client.kubernetes.session import Session
from shunter.client.kubernetes.trainjob import runtime_patch, train_job_in
from shunter.kube.record import uid_of
from shunter.manifests.k8s import checkpoints, names, settings
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.settings import Reference
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.kubeflow.trainjob.names import NODE, TRAIN_JOB
from shunter.model.errors import InvalidInputError, NotFoundError, no_such_prerequisite
from shunter.model.job import check_name
from shunter.model.state import JobState
from shunter.model.transitions import Prerequisite, check_can_follow
from shunter.model.workloads import Object

_MANAGER = "shunter/after"


class Earlier(NamedTuple):
    """A job or a study that another is to run after."""

    reference: Reference
    claim: str = ""
    """The claim that has its checkpoint folder, if it has one."""
    is_complete: bool = False


def find_earlier(session: Session, given: Iterable[str]) -> list[Earlier]:
    """Look up prerequisites by name. Raise if one is missing or has ended badly."""
    return session.for_each(lambda name: _find(session, name), dict.fromkeys(given))


def set_prerequisites(
    manifest: Object, earlier: Sequence[Earlier], trainer_jobs: Sequence[str], dropped: Iterable[Prerequisite] = ()
) -> None:
    """Have a new object wait for these, in place. A rerun's keeps the folders that it has, but for the `dropped`."""
    annotations = manifest["metadata"].setdefault("annotations", {})
    annotations.pop(names.AFTER, None)
    if awaited := [each.reference for each in earlier if not each.is_complete]:
        annotations[names.AFTER] = settings.encode(awaited)
    if (job := train_job_in(manifest))["kind"] != TRAIN_JOB.kind:
        return
    gone = {f"{_MANAGER}-{each.uid}" for each in (*dropped, *(each.reference.prerequisite for each in earlier))}
    patches = [each for each in job["spec"].get("runtimePatches", ()) if each["manager"] not in gone]
    for reference, claim, _ in (each for each in earlier if each.claim):
        volume = claim_volume(claim, checkpoint_claim_of(job))
        mount = {"name": volume["name"], "mountPath": checkpoints.AFTER_MOUNTS + reference.name, "readOnly": True}
        mount["subPath"] = checkpoints.folder_of(reference.name, reference.uid)
        spec = {"volumes": [volume], "containers": [{"name": NODE, "volumeMounts": [mount]}]}
        patches.append(runtime_patch(f"{_MANAGER}-{reference.uid}", trainer_jobs, {"spec": spec}))
    if patches or "runtimePatches" in job["spec"]:
        job["spec"]["runtimePatches"] = patches


def _find(session: Session, name: str) -> Earlier:
    """Look up one job, which may be named as KIND/NAME, or else a study."""
    check_name(name.rpartition("/")[2], "the prerequisite")
    try:
        found = JobFinder(session, train_jobs_only=False).find(name)
    except NotFoundError:
        return _find_study(session, name)
    if found.kind == POD:
        raise InvalidInputError(f"{name} is made of plain pods, and a job can run only after another kind")
    reference = Reference(found.kind.framework, found.job.name, found.job.uid)
    check_can_follow(reference.prerequisite, found.status.state)
    return Earlier(reference, checkpoint_claim_of(found.manifest), found.status.state is JobState.COMPLETE)


def _find_study(session: Session, name: str) -> Earlier:
    from shunter.manifests.katib.experiment_status import listed_view
    from shunter.manifests.katib.study import read_stored_study

    if "/" in name or (experiment := session.api.get(EXPERIMENT, session.namespace, name)) is None:
        raise no_such_prerequisite(name)
    study, reference = (
        listed_view(experiment, read_stored_study(experiment)),
        Reference(EXPERIMENT.framework, name, uid_of(experiment)),
    )
    check_can_follow(reference.prerequisite, study.state)
    return Earlier(reference, is_complete=study.settled)
