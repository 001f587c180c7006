"""Builds, creates and ends the pods of a training job's steps."""

import time
from enum import IntEnum

from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import ApiError
from shunter.kube.pods.cache import has_ended
from shunter.manifests.integrations.admitted import admission_additions, avoid_nodes, pin_to_node
from shunter.manifests.integrations.common import label_of
from shunter.manifests.k8s import checkpoints, names
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.times import parse_time
from shunter.manifests.katib.injection import CollectorOptions, inject
from shunter.model.job import PART_OF_ANOTHER
from shunter.model.resources import Assignment
from shunter.model.status import JobStatus
from shunter.model.workloads import Object, PodSet
from shunter.operator.jobs.interface import OperatorContext, TrackedJob
from shunter.operator.jobs.training import podgroups
from shunter.operator.jobs.training.attempt import Attempt, TrainingState, attempt_and_step, is_owned
from shunter.operator.jobs.training.owned_objects import NameTakenError, with_owner
from shunter.telemetry.ids import traceparent

_LONGEST_PAUSE_SECONDS = 60
_MOST_DISPLACEMENTS = 2
"""After so many, something that placement does not model is in the way, and kube-scheduler is left to choose."""
_SILENT_NODE_SECONDS = 60
"""How long past its grace period a pod's node may say nothing, before the pod is given up."""


class Stop(IntEnum):
    """The ways to end a pod, from the gentlest."""

    HALT, DELETE, KILL = 1, 2, 3


def build_pod(
    pod: Object,
    pod_set: PodSet,
    place: Assignment,
    tracked: TrackedJob,
    status: JobStatus,
    context: OperatorContext,
    trial: Object | None,
) -> Object:
    """Return the rendered pod with Shunter's labels, variables, flavor and node.

    It also adds what the webhooks would, since they do not see the operator's own pods.
    """
    job, pod = tracked.job, with_owner({"apiVersion": "v1", "kind": "Pod", **pod}, tracked)
    pod["metadata"]["labels"][names.ROLE] = place.role
    if job.queue == PART_OF_ANOTHER:
        # The job that holds their room finds its pods by the labels that it gave the template.
        pod["metadata"]["labels"] |= {key: label_of(pod_set.template, key) for key in (names.JOB_UID, names.ROLE)}
    ours = {names.STEP: place.step, names.ATTEMPT: str(status.attempt), names.CONTAINER: pod_set.container}
    pod["metadata"]["annotations"] = pod["metadata"]["annotations"] | ours
    variables = {
        "SHUNTER_JOB": job.name,
        "SHUNTER_ATTEMPT": str(status.attempt),
        "TRACEPARENT": traceparent(job, status.attempt, place.step),
        "TRACESTATE": job.trace.state.replace("$", "$$"),
    }
    pod["spec"] = pod["spec"] | {"containers": [_with_variables(each, variables) for each in pod["spec"]["containers"]]}
    pod["spec"] = _with_checkpoints(pod["spec"], pod_set, place, tracked, status)
    if not pod_set.replaced_alone:
        pod["spec"]["restartPolicy"] = "Never"
    pod = admission_additions(pod, place.role, job, status, context.catalog()).add_to(pod)
    if trial:
        collector = CollectorOptions(context.options.db_manager_address, context.options.collector_image)
        pod = inject(pod, trial, collector, planned=True)
    refusing = tracked.state(TrainingState).attempt(status.attempt).avoided_nodes(time.time())
    pod = avoid_nodes(pod, sorted({*refusing, *status.avoided_nodes(status.admitted_at)}))
    if job.gang_scheduler:
        return podgroups.join_pod_group(pod, place.role, job, context.options)
    shares = any(role.share for role in job.roles if role.name == place.role)
    if context.needs_extender(shares) and context.sharing.uses_our_scheduler(pod):
        pod = context.sharing.mutate_pod(pod)
    may_pin = pod_set.pinned and status.displacements < _MOST_DISPLACEMENTS and not pod["spec"].get("nodeName")
    return pin_to_node(pod, place.node) if place.node and may_pin and place.node not in refusing else pod


def _with_checkpoints(
    spec: Object, pod_set: PodSet, place: Assignment, tracked: TrackedJob, status: JobStatus
) -> Object:
    """Return the pod's spec with its checkpoint folders, and with a fence if an earlier attempt was cut off."""
    folder = checkpoints.folder_of(tracked.job.name, tracked.job.uid)
    spec = checkpoints.with_folders(spec, pod_set.container, folder)
    if not (status.cut_off_attempt and checkpoints.claim_in(spec)):
        return spec
    # A role that starts only after another is up, as an MPI launcher does, cannot be waited for.
    templates = tracked.templates()
    roles = [role for role in tracked.job.roles if checkpoints.claim_in(templates[role.name]["spec"])]
    first = min(roles, key=lambda role: len(role.after_up) + len(role.after))
    return checkpoints.with_fence(
        spec, pod_set.container, folder, status.cut_off_attempt, place.step == f"{first.name}-0"
    )


async def make_pod(
    context: OperatorContext, tracked: TrackedJob, attempt: Attempt, step: str, pod: Object, now: float
) -> None:
    """Create a step's pod, and note that in the attempt.

    Its name is the same each time, so trying again never makes two.
    """
    attempt.made[step] = now
    try:
        await context.api.create(POD, pod)
    except ApiError as error:
        if error.changed_nothing:
            del attempt.made[step]
        if error.reason != "AlreadyExists":
            raise
        existing = await context.api.get(POD, tracked.key.namespace, pod["metadata"]["name"])
        if existing and not is_owned(existing, tracked):
            raise NameTakenError(POD, pod["metadata"]["name"]) from None
        if existing and attempt_and_step(existing) == (attempt.number, step):
            attempt.made[step] = now
    else:
        attempt.creations[step] = attempt.creations.get(step, (0, 0))[0] + 1, time.time()


def next_pod_at(attempt: Attempt, step: str) -> float:
    """Return the earliest time for the step's next pod. A step whose pods keep dying young waits ever longer."""
    count, last = attempt.creations.get(step, (0, 0))
    return last + min(2.0 ** min(count - 2, 32), _LONGEST_PAUSE_SECONDS) if count > 1 else 0


def _with_variables(container: Object, variables: dict[str, str]) -> Object:
    """Return the container with these variables set. They come first, so that the user's own can refer to them."""
    theirs = [each for each in container.get("env") or () if each.get("name") not in variables]
    ours = [{"name": name, "value": value} for name, value in variables.items() if value]
    return container | {"env": ours + theirs}


async def end_pod(api: Api, attempt: Attempt, pod: Object, how: Stop, now: float) -> float | None:
    """Halt, delete or kill a pod, as `how` says, and return when to look at it again, if ever.

    To halt a pod is to let its deadline pass: the kubelet then stops it as on a deletion, and it stays, with its log. A
    pod that cannot be halted is deleted, and one whose node stays silent is deleted with no grace period.
    """
    if is_given_up(pod):
        return None
    metadata = pod["metadata"]
    namespace, name, uid = metadata["namespace"], metadata["name"], metadata["uid"]
    if (leaves_at := parse_time(metadata.get("deletionTimestamp"))) and now >= leaves_at + _SILENT_NODE_SECONDS:
        await api.delete(POD, namespace, name, uid=uid, grace_seconds=0)
        return now + _SILENT_NODE_SECONDS
    since, done = attempt.ended.get(uid, (now, 0))
    halted_by = since + pod["spec"].get("terminationGracePeriodSeconds", 0) + _SILENT_NODE_SECONDS
    if how == Stop.HALT and (not pod["status"].get("startTime") or now >= halted_by):
        how = Stop.DELETE
    if how > done and (how == Stop.KILL or not leaves_at):
        if how == Stop.HALT and not await _halt(api, pod):
            how = Stop.DELETE
        if how != Stop.HALT:
            # With no grace at all it would be forgotten before its node had stopped it.
            grace = 1 if how == Stop.KILL and not has_ended(pod) else None
            await api.delete(POD, namespace, name, uid=uid, grace_seconds=grace)
        attempt.ended[uid] = since, how
    return leaves_at + _SILENT_NODE_SECONDS if leaves_at else max(halted_by, now + 1)


def is_given_up(pod: Object) -> bool:
    """Tell whether the pod is deleted with no grace left, so that only a finalizer can be keeping it."""
    return bool(pod["metadata"].get("deletionGracePeriodSeconds") == 0)


async def _halt(api: Api, pod: Object) -> bool:
    """Stop the pod but keep it, by giving it a deadline that has passed. Return False if that is not allowed."""
    metadata = pod["metadata"]
    patch = {"metadata": {"uid": metadata["uid"]}, "spec": {"activeDeadlineSeconds": 1}}
    try:
        await api.patch(POD, metadata["namespace"], metadata["name"], patch)
    except ApiError as error:
        if error.is_refusal or error.by_policy:
            return False
        if error.status != 404:
            raise
    return True
