"""Reads plain pods as jobs, alone or in one of Kueue's pod groups."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from shunter.manifests.integrations.common import (
    GATES,
    NotQueuedError,
    annotation_of,
    build_workload,
    is_gated,
    job_owner,
    label_of,
    parse_count,
    without_status,
)
from shunter.manifests.integrations.serving import LWS_PREFIX
from shunter.manifests.k8s.kinds import LEADER_WORKER_SET, POD, STATEFUL_SET
from shunter.manifests.k8s.names import QUEUE, QUEUED_BY
from shunter.manifests.k8s.pods import read_pod_set
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import at, with_value
from shunter.model.errors import InvalidInputError
from shunter.model.job import DEFAULT_NAMESPACE, MOST_REPLICAS, Role
from shunter.model.units import plural
from shunter.model.workloads import Object, PodSet, Workload

GROUP_NAME = "kueue.x-k8s.io/pod-group-name"
GROUP_COUNT = "kueue.x-k8s.io/pod-group-total-count"
RETRIABLE = "kueue.x-k8s.io/retriable-in-group"
_SERVING = "kueue.x-k8s.io/pod-group-serving"
_FAST_ADMISSION = "kueue.x-k8s.io/pod-group-fast-admission"
LONE_ROLE = "main"


def group_of(pod: Object) -> str:
    """Return the name of the pod's group, or ""."""
    if owner := stateful_set_of(pod):
        return str(owner["name"])
    if annotation_of(pod, QUEUED_BY) == LEADER_WORKER_SET.kind:
        # Each revision of a replica is a job of its own, since its pods may ask for something else.
        name, index, revision = (
            label_of(pod, LWS_PREFIX + key) for key in ("name", "group-index", "template-revision-hash")
        )
        return f"{name}-{index}-{revision[:5]}" if name else ""
    return label_of(pod, GROUP_NAME) or annotation_of(pod, GROUP_NAME)


def stateful_set_of(pod: Object) -> Object | None:
    """Return the pod's owner reference, if that is to a StatefulSet whose pods are queued as one group."""
    owner = job_owner(pod, [STATEFUL_SET]) if annotation_of(pod, QUEUED_BY) == STATEFUL_SET.kind else None
    return owner[1] if owner else None


def why_not_stoppable(pod: Object) -> str:
    """Return why the pod's job cannot be stopped, if its controller would start another job in its place, or ""."""
    kind = annotation_of(pod, QUEUED_BY) if stateful_set_of(pod) is None else ""
    return f"is part of a {kind}, which would start it again; use `kubectl scale`" if kind else ""


def is_serving(pod: Object) -> bool:
    """Tell whether the pod keeps its place in its group when it exits with 0, as a server does on being replaced."""
    return annotation_of(pod, _SERVING) == "true" or bool(annotation_of(pod, QUEUED_BY) and group_of(pod))


def is_queued_early(pod: Object) -> bool:
    """Tell whether the pod's group is queued at its full size as soon as one pod exists, as if all were like that."""
    return annotation_of(pod, _FAST_ADMISSION) == "true" or stateful_set_of(pod) is not None


def group_size(pod: Object) -> int | None:
    """Return how many pods the pod's group says that it has, or None if that is absent or not a count."""
    key = f"{LWS_PREFIX}size" if annotation_of(pod, QUEUED_BY) == LEADER_WORKER_SET.kind else GROUP_COUNT
    return parse_count(annotation_of(pod, key), MOST_REPLICAS)


def read_pod(root: Field, namespace: str) -> Workload:
    """Read one pod as if it were the whole job. A group's member gets a role whose name is a hash of its needs."""
    metadata = root["metadata"]
    annotation = metadata["annotations"].peek
    group, count = metadata["labels"].peek(GROUP_NAME).text() or annotation(GROUP_NAME).text(), annotation(GROUP_COUNT)
    if group and parse_count(count.text(), MOST_REPLICAS) is None:
        wanted = f'must say how many pods the group has, from "1" to "{MOST_REPLICAS}"'
        count.error(f"{wanted}, not {count.shown}" if count else wanted)
    elif count and not group:
        count.error(f"needs the label {GROUP_NAME} too")
    root["spec"]["nodeName"].refuse("a pod that names its node cannot wait in a queue; use a nodeSelector")
    role, pod_set = read_pod_set(root, LONE_ROLE, 1)
    if group or annotation(QUEUED_BY).value == LEADER_WORKER_SET.kind:
        role = replace(role, name=f"pod-{hashlib.blake2b(msgspec.json.encode(role), digest_size=3).hexdigest()}")
    return build_workload(root, POD, namespace, [(role, pod_set)])


def read_group_member(pod: Object) -> Workload:
    """Read one pod from the cluster as a job, ignoring its node and the scheduling gates of Shunter and Kueue.

    Raises ManifestError.
    """
    pod = with_value(without_gates(without_status(pod)), ("spec", "nodeName"), None)
    return read_object(pod, lambda root: read_pod(root, pod["metadata"].get("namespace", DEFAULT_NAMESPACE)))[0]


def read_group(name: str, pods: Sequence[Object], members: Sequence[Workload], size: int) -> Workload:
    """Combine a group's pods into one Workload, with the metadata of the first.

    `members` is what `read_group_member` made of each, and `size` is how many pods the group is to have. Raise
    NotQueuedError while it waits for more pods, and InvalidInputError if they disagree about their queue or number.
    """
    for key, values in (
        (QUEUE, {label_of(pod, QUEUE) for pod in pods}),
        (GROUP_COUNT, {str(group_size(pod)) for pod in pods}),
    ):
        if len(values) > 1:
            raise InvalidInputError(f"the pods of group {name!r} differ in {key}: {', '.join(sorted(values))}")
    if is_queued_early(pods[0]):
        members = [members[0]] * size
    # A group that Kueue has started may lack pods because they ended, so only a wholly gated one waits.
    if len(members) < size and all(map(is_gated, pods)):
        raise NotQueuedError(
            "GroupIncomplete", f"group {name!r} has {len(pods)} of its {plural(size, 'pod')}, and waits for the rest"
        )
    roles = {each.job.roles[0].name: each.job.roles[0] for each in members}
    counts = Counter(each.job.roles[0].name for each in members)
    pod_sets: dict[str, PodSet] = {role: pod_set for each in members for role, pod_set in each.pod_sets.items()}
    sized = tuple(replace(roles[role], replicas=counts[role]) for role in sorted(roles))
    return replace(members[0], job=replace(members[0].job, name=name, roles=sized), pod_sets=pod_sets)


def can_fill_role(own: Role, role: Role) -> bool:
    """Tell whether a pod that needs `own` may take a place in `role`: it costs the same, and adds no node selector."""
    same_cost = (own.resources, own.share, own.extras) == (role.resources, role.share, role.extras)
    same_cost = same_cost and own.constraints.claims == role.constraints.claims
    return same_cost and set(own.constraints.node_selector) <= set(role.constraints.node_selector)


def without_gates(pod: Object) -> Object:
    """Return the pod without the scheduling gates of Shunter and Kueue. Other gates stay."""
    others = [gate for gate in at(pod, ("spec", "schedulingGates")) or () if gate.get("name") not in GATES]
    return dict(with_value(pod, ("spec", "schedulingGates"), others or None))
