"""Builds Kueue's Workload object as a view of a job's record, and refuses the edits that would have no effect."""

import hashlib
from collections import Counter
from collections.abc import Iterator

import msgspec

from shunter.manifests.k8s.requests import mappings, resource_list
from shunter.manifests.k8s.times import format_time
from shunter.manifests.kueue.conversion import domains_to_slices
from shunter.model.amounts import to_quantity, whole_units
from shunter.model.constraints import HOSTNAME_LABEL
from shunter.model.job import DEFAULT_QUEUE, Job, Role
from shunter.model.resources import Grant, Plan
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.transitions import Cause, Intent
from shunter.model.views import Reason
from shunter.model.workloads import ApiKind, Object, PodSet

QUOTA_RESERVED, FINISHED = "QuotaReserved", "Finished"
CONDITIONS = (QUOTA_RESERVED, "Admitted", "Evicted", "Preempted", "Requeued", "PodsReady", FINISHED)
"""The conditions that are Shunter's to write, or to remove if Kueue has left them."""
STATUS_KEYS = ("admission", "requeueState", "reclaimablePods")
SPEC_KEYS = ("queueName", "podSets", "priorityClassRef", "maximumExecutionTimeSeconds")
"""The fields that follow from the job alone, unlike `active` and `priority`."""
_HASH_LENGTH = 5
_LONGEST_NAME = 253
_LONGEST_MESSAGE = 8192
_LARGEST_TEMPLATE_BYTES = 32 * 2**10
_EVICTION_REASONS = {Cause.DISPLACED: "NodeFailures"}


def workload_name(kind: ApiKind, name: str, uid: str) -> str:
    """Return the name that Kueue would give the Workload of this object."""
    digest = hashlib.sha1(f"{kind.kind}\n{kind.group}\n{name}\n{uid}".encode(), usedforsecurity=False).hexdigest()
    return f"{kind.kind.lower()}-{name}"[: _LONGEST_NAME - 1 - _HASH_LENGTH] + f"-{digest[:_HASH_LENGTH]}"


def pod_template(role: Role, pod_sets: dict[str, PodSet]) -> Object:
    """Return the role's pod template, or if that is not known any more, one that has only its requests."""
    if role.name in pod_sets:
        return pod_sets[role.name].template
    container = {"name": role.name, "image": role.name, "resources": {"requests": resource_list(role.resources)}}
    return {"spec": {"containers": [container]}}


def pod_set_spec(role: Role, template: Object) -> Object:
    """Return one entry of a Workload's `spec.podSets`."""
    entry: Object = {"name": role.name, "count": role.replicas, "template": _shown_template(template)}
    if role.min_replicas:
        entry["minCount"] = role.min_replicas
    if topology := role.constraints.topology:
        slices = [{"topology": level, "size": size} for level, size in topology.slices]
        more = {"podSetGroupName": topology.group, "podsetSliceRequiredTopologyConstraints": slices}
        entry["topologyRequest"] = {topology.mode: topology.level or True} | {k: v for k, v in more.items() if v}
    return entry


def _shown_template(template: Object) -> Object:
    """Return the template with each variable once, as Kueue's CRD demands.

    A large one, which may hold a program, loses its variables and commands, so that etcd does not store them twice.
    """
    is_large, spec = len(msgspec.json.encode(template)) > _LARGEST_TEMPLATE_BYTES, dict(template["spec"])

    def shown(container: Object) -> Object:
        if is_large:
            return {key: value for key, value in container.items() if key not in ("env", "command", "args")}
        variables = {each.get("name"): each for each in mappings(container.get("env"))}
        return container | {"env": list(variables.values())} if variables else container

    for key in spec.keys() & {"containers", "initContainers"}:
        spec[key] = list(map(shown, mappings(spec[key])))
    return template | {"spec": spec}


def reservation_message(status: JobStatus) -> str:
    """Return the message of a true `QuotaReserved` condition, or "" if the job has no quota.

    It numbers the hold, so that the check states which stand beside it are known to be answers for that hold.
    """
    if (claim := _claim(status)) is None:
        return ""
    number = f" (reservation {status.holds})" if status.hold else ""
    return f"Quota reserved in ClusterQueue {claim[1].queue or DEFAULT_QUEUE}{number}"


def workload_status(job: Job, status: JobStatus, reason: Reason) -> Object:
    """Return a Workload's conditions and its `STATUS_KEYS`. `reason` is the main reason for the job's state."""
    view: Object = {"conditions": list(_conditions(status, reason))}
    if claim := _claim(status):
        assignments = [_pod_set_assignment(role, *claim) for role in job.roles]
        view["admission"] = {"clusterQueue": claim[1].queue or DEFAULT_QUEUE, "podSetAssignments": assignments}
    if status.retry_at:
        view["requeueState"] = {"requeueAt": format_time(status.retry_at)}
    if status.given_back and status.state.holds_room:
        done = Counter(step.rpartition("-")[0] for step in status.given_back)
        view["reclaimablePods"] = [{"name": role, "count": count} for role, count in done.items()]
    return view


def condition(name: str, holds: bool, reason: str, message: str, since: float) -> Object:
    """Return one entry of `status.conditions`."""
    fields = {"reason": reason, "message": message[:_LONGEST_MESSAGE], "lastTransitionTime": format_time(since)}
    return {"type": name, "status": str(holds), **fields}


def _claim(status: JobStatus) -> tuple[Plan, Grant] | None:
    """Return the plan and the grant that the Workload shows. As in Kueue, a job that has run to its end keeps them."""
    if status.state.holds_room or status.state in (JobState.COMPLETE, JobState.FAILED):
        return status.plan, status.grant
    return (status.hold.plan, status.hold.grant) if status.hold else None


def _conditions(status: JobStatus, reason: Reason) -> Iterator[Object]:
    """Yield the conditions, and last the one that `kubectl get` shows.

    Their times come from the record, so that a new leader has nothing to write.
    """
    yield from _eviction_conditions(status)
    reserved, waiting_since = reservation_message(status), min(status.queued_at, status.changed_at)
    if reserved:
        yield condition(
            QUOTA_RESERVED, True, QUOTA_RESERVED, reserved, status.hold.at if status.hold else status.admitted_at
        )
    else:
        yield condition(QUOTA_RESERVED, False, reason.code, reason.message, waiting_since)
    if reserved and status.state is not JobState.QUEUED:
        yield condition("Admitted", True, "Admitted", "The workload is admitted", status.admitted_at)
    else:
        yield condition("Admitted", False, reason.code, reason.message, waiting_since)
    if end := status.end:
        yield condition(
            FINISHED, True, "Succeeded" if end.state is JobState.COMPLETE else "Failed", end.message, end.at
        )


def _eviction_conditions(status: JobStatus) -> Iterator[Object]:
    """Yield the conditions that tell of the job's suspension or last eviction."""
    eviction = status.last_eviction
    if (status.state is JobState.SUSPENDED or status.intent is Intent.SUSPEND) and (status.attempt or status.holds):
        message = eviction.message if eviction and status.evicted else "The workload is deactivated"
        yield condition("Evicted", True, "Deactivated", message, status.changed_at)
    elif eviction:
        lasts, cause = status.evicted and not status.waiting_hold, eviction.cause
        code = "Preempted" if cause.is_preemption else _EVICTION_REASONS.get(cause, str(cause))
        message = eviction.message if lasts else f"Previously: {eviction.message}"
        yield condition("Evicted", lasts, code, message, eviction.at)
        if cause.is_preemption:
            yield condition("Preempted", lasts, str(cause), message, eviction.at)


def _pod_set_assignment(role: Role, plan: Plan, grant: Grant) -> Object:
    """Return the flavors, the usage and any topology of one role, as `status.admission` has them."""
    nodes, charges = [place.node for place in plan if place.role == role.name], grant.charges.get(role.name, ())
    assignment: Object = {"name": role.name, "count": len(nodes)}
    if charges:
        assignment["flavors"] = {each.resource: each.flavor for each in charges}
        assignment["resourceUsage"] = {
            each.resource: to_quantity(each.resource, whole_units(each.resource, each.amount * len(nodes)))
            for each in charges
        }
    if role.constraints.topology and nodes and all(nodes):
        domains = [{"values": [node], "count": count} for node, count in Counter(nodes).items()]
        assignment["topologyAssignment"] = {"levels": [HOSTNAME_LABEL], "slices": domains_to_slices(domains)}
    return assignment


def check_write(old: Object | None, new: Object) -> list[str]:
    """Return why a write of a Workload that is not the operator's is refused, with one line for each field."""
    if old is None:
        is_restored = new["metadata"].get("ownerReferences")
        return (
            [] if is_restored else ["kind: Shunter makes a Workload for each job, and admits no other; apply the job"]
        )
    before, after = (each.get("spec") or {} for each in (old, new))
    # A client in Go writes the templates back in its own spelling, so of the pod sets only the sizes are compared.
    for spec in (before := dict(before), after := dict(after)):
        spec["podSets"] = [(each.get("name"), each.get("count")) for each in mappings(spec.get("podSets"))]
    return [
        f"spec.{key}: follows the job, so change that; here only spec.active and spec.priority can be set"
        for key in SPEC_KEYS
        if before.get(key) != after.get(key)
    ]
