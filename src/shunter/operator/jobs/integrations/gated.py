"""The adapter of plain pods, which wait behind a scheduling gate, alone or in groups."""

import time
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from shunter.core.control import events
from shunter.kube.api.async_client import ApiError
from shunter.kube.objects import KUEUE_FINALIZERS, version_of
from shunter.kube.pods import status as pod_status
from shunter.kube.pods.cache import has_ended, node_of
from shunter.kube.pods.disruptions import has_succeeded
from shunter.kube.record import read_record
from shunter.manifests.integrations.admitted import admission_additions
from shunter.manifests.integrations.common import (
    GATED_BY,
    NotQueuedError,
    annotation_of,
    check_gatekeepers,
    is_gated,
    job_owner,
    label_of,
)
from shunter.manifests.integrations.pods import (
    RETRIABLE,
    can_fill_role,
    group_of,
    is_serving,
    read_group,
    stateful_set_of,
)
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD, STATEFUL_SET
from shunter.manifests.k8s.meta import is_valid_name
from shunter.manifests.kueue.workloads import workload_name
from shunter.manifests.parsing.paths import with_value
from shunter.model.errors import ShunterError
from shunter.model.status import JobStatus
from shunter.model.transitions import Failure, FailureKind
from shunter.model.views import Reason
from shunter.model.workloads import ApiKind, Object, Workload
from shunter.operator.jobs.integrations import writes
from shunter.operator.jobs.integrations.groups import PodGroup, is_ending, stop_requests
from shunter.operator.jobs.integrations.owners import JobIndex
from shunter.operator.jobs.integrations.pod_slots import PodSlots, failure_of
from shunter.operator.jobs.integrations.stateful_sets import StatefulSets
from shunter.operator.jobs.integrations.writes import RecordThrottle, with_annotations
from shunter.operator.jobs.interface import JobAdapter, JobKey, OperatorContext, TrackedJob
from shunter.operator.jobs.memo import Memo

_GROUP, _LEFTOVER = "group:", "leftover:"
"""These prefixes go before the name in a key. No pod's name has a colon."""
_JOB = "shunter/job"
"""A key that `find` adds to the pod that bears the record. It holds the job's key, its uid and its pods."""
_KUEUE_MARK = "kueue.x-k8s.io/managed"
_POD_RECREATORS = (
    ApiKind("apps", "v1", "ReplicaSet", "replicasets"),
    STATEFUL_SET,
)
_RECORD_COPIES = 2
_REPLACEMENT_SECONDS = 60


class PodAdapter(JobAdapter):
    """Queues plain pods and pod groups, and starts them by lifting their scheduling gates."""

    def __init__(self, context: OperatorContext, index: JobIndex) -> None:
        self._api, self._catalog, self._wake = context.api, context.catalog, context.wake
        self.kind, self._index, self._sharing = POD, index, context.sharing
        self._groups: dict[JobKey, PodGroup] = {}
        self._leftovers: dict[JobKey, Object] = {}
        self._sets = StatefulSets(context.api, context.watches, self._set_changed)
        context.pods.listen(self._changed)
        for pod in context.pods.by_uid.values():
            self._changed(None, pod)

    def find(self, key: JobKey) -> Object | None:
        if pod := self._leftovers.get(key):
            # It stands as a job that `read` refuses, so that `hold` is called. Its uid, reversed, is no real job's.
            return pod | {_JOB: (key, pod["metadata"]["uid"].replace("-", "")[::-1], [])}
        return self._job_object(key)

    def uid(self, manifest: Object) -> str:
        return str(manifest[_JOB][1])

    def members(self, manifest: Object) -> list[Object]:
        return list(manifest[_JOB][2])

    def workload_owners(self, manifest: Object) -> list[Object]:
        found = self._sets.of(manifest)
        return (
            [found | {"apiVersion": STATEFUL_SET.api_version, "kind": STATEFUL_SET.kind}]
            if found
            else self.members(manifest)
        )

    def workload_name(self, manifest: Object) -> str:
        if owner := stateful_set_of(manifest):
            return workload_name(STATEFUL_SET, owner["name"], owner["uid"])
        group = group_of(manifest)
        return group if is_valid_name(group) else super().workload_name(manifest)

    def read(self, manifest: Object, memo: Memo) -> Workload:
        """Read a pod or a group as one job. Raise NotQueuedError if a pod was made without the scheduling gate."""
        key, uid, pods = manifest[_JOB]
        if (group := self._groups.get(key)) is None:
            raise NotQueuedError("Leftover", "it is being deleted, so the finalizer that Kueue left on it is removed")
        if group.job and group.job.uid == uid:
            # What a pod asks for cannot change, so all that differs now is what admission added.
            first = group.read(pods[0])
            asked = {"priority": first.job.priority, "priority_class": first.job.priority_class}
            return replace(first, job=replace(group.job, **asked), pod_sets={})
        for pod in pods:
            check_gatekeepers(pod)
            if not is_gated(pod) and not label_of(pod, _KUEUE_MARK):
                raise NotQueuedError(
                    "NotGated",
                    f"pod {pod['metadata']['name']!r} was made without the scheduling gate {names.GATE}, so it runs "
                    "outside any queue; Shunter's webhook adds the gate, or the pod may list it under schedulingGates",
                )
        members = [group.read(pod) for pod in pods]
        workload = (
            read_group(name, pods, members, self._sets.group_size(pods[0]))
            if (name := group_of(pods[0]))
            else members[0]
        )
        trace = workload.job.trace if workload.job.trace.parent_id else replace(workload.job.trace, trace_id=uid)
        return replace(workload, job=replace(workload.job, uid=uid, trace=trace))

    def is_over(self, manifest: Object) -> bool:
        pods = manifest[_JOB][2]
        return bool(pods) and all(map(has_ended, pods))

    def running_nodes(self, manifest: Object) -> tuple[str, ...] | None:
        started = [pod for pod in manifest[_JOB][2] if not is_gated(pod)]
        return tuple(filter(None, map(node_of, started))) if started else None

    def observe(self, tracked: TrackedJob, now: float) -> Iterable[events.Report]:
        """Report the group's pods that were bound, have started or have succeeded.

        The group fails once no pod is left and the wait for replacements is over.
        """
        status, pods = tracked.status, tracked.manifest[_JOB][2]
        if status.awaits_launch:
            return (events.ReadyToLaunch(tracked.job.uid, status.attempt),)
        slots = self._pod_slots(tracked, now)
        if status.stopping:
            staying = any(not (is_gated(pod) or has_ended(pod) or pod_status.is_terminating(pod)) for pod in pods)
            return slots.report_stopped() if all(map(is_gated, pods)) or (is_ending(status) and not staying) else ()
        for pod in pods:
            is_done = has_succeeded(pod) and not is_serving(pod)
            if is_done and (step := slots.step_of(pod)):
                started = slots.report_up([step], pod_status.started_at(pod))
                return started or slots.report_succeeded([step], pod_status.ended_at(pod))
        if pod_reports := slots.pod_reports() or slots.unseen_starts(pods) or self._set_changes(tracked, slots):
            return pod_reports
        if (lost := _group_loss(pods, slots)) and lost[0] <= now:
            return slots.report_failed(_group_failure(lost[1], slots.step_of(lost[1])), pod_status.ended_at(lost[1]))
        return ()

    async def commit(self, tracked: TrackedJob, status: JobStatus, record: Callable[[], str | None]) -> None:
        """Store the record on up to two of the group's pods, and then lift the gates of the pods that have a step."""
        key, uid, pods = tracked.manifest[_JOB]
        if (group := self._groups.get(key)) is None:
            return
        await self._sets.store_requests(tracked.manifest, stop_requests(tracked.manifest, status))
        runs = status.state.holds_room and not status.stopping and not status.awaits_launch
        if runs and tracked.workload:
            group.job = tracked.job
        wanted = {}
        if group.job and group.job.uid == uid:
            group.status = status
            wanted = self._pods_to_release(tracked, group, status) if runs else {}
        holders = _record_holders([wanted.get(pod["metadata"]["uid"], pod) for pod in pods], uid)
        holder_uids, throttle = [pod["metadata"]["uid"] for pod in holders], tracked.state(RecordThrottle)
        if (
            not (wanted or group.inherited)
            and holder_uids == tracked.memo.keepers
            and throttle.can_wait(tracked, status)
        ):
            return
        tracked.memo.keepers, summary = holder_uids, RecordThrottle.summary(tracked, status)
        text = record() or annotation_of(tracked.manifest, names.RECORD)
        inherited = group.inherited
        stored = {
            pod["metadata"]["uid"]: with_annotations(_with_job_label(pod, uid), {names.RECORD: text} | inherited)
            for pod in holders
        }
        before = {pod["metadata"]["uid"]: pod for pod in pods}
        # The holders go first, so that no pod is let go before the record is stored.
        for pod_uid, pod in (stored | wanted | stored).items():
            if written := await self._patch_pod(before[pod_uid], pod):
                group.put(written, if_known=True)
        if any(is_gated(pod) and not pod_status.is_terminating(pod) for pod in holders):
            group.inherited = {}
        throttle.note_stored(summary, status)
        if (manifest := self._job_object(key)) and self.uid(manifest) == uid:
            tracked.manifest = manifest
        else:
            self._wake(key)

    async def carry_out(self, tracked: TrackedJob, status: JobStatus, now: float) -> float | None:
        """Delete the running pods of a job that is stopping, and return when to look again."""
        pods = tracked.manifest[_JOB][2]
        live = [pod for pod in pods if pod_status.is_live(pod, now) and not is_gated(pod)]
        times = [tracked.state(RecordThrottle).due(now), *map(pod_status.overdue_at, live)]
        if status.stopping:
            for pod in live:
                await writes.delete_pod(self._api, pod, tracked.manifest)
        elif status.state.has_processes and tracked.status.state.has_processes:
            slots = self._pod_slots(tracked, now)
            times += [slots.next_look(), lost[0] if (lost := _group_loss(pods, slots)) else None]
        elif not tracked.status.state.has_processes:
            await self._delete_outdated(tracked.manifest)
        return min(filter(None, times), default=None)

    async def hold(self, manifest: Object, reason: Reason) -> None:
        """Remove Kueue's finalizer from a leftover pod, and let a StatefulSet that has been mended replace its pods.

        Nothing else needs doing: a gated pod cannot run, and a pod without a gate could be stopped only by deleting it.
        """
        if pod := self._leftovers.get(manifest[_JOB][0]):
            await self._patch_pod(pod, pod)
        await self._delete_outdated(manifest)

    def _set_changes(self, tracked: TrackedJob, slots: PodSlots) -> list[events.Report]:
        """Report what has changed in a running StatefulSet: it gives back room, or queues again if it needs more."""
        pods, role = tracked.manifest[_JOB][2], tracked.job.roles[0].name
        if self._sets.of(pods[0]) is None:
            return []
        if (size := self._sets.group_size(pods[0])) > len(slots.places):
            return slots.report_displaced(f"its StatefulSet was scaled up to {size} pods", ())
        if any(is_gated(pod) and not slots.roles_of(pod) and not annotation_of(pod, GATED_BY) for pod in pods):
            return slots.report_displaced("its StatefulSet's new pods ask for other resources or another queue", ())
        return slots.report_succeeded(slots.spare_steps({role: size}))

    def _set_changed(self, namespace: str, name: str) -> None:
        """Wake the group of a StatefulSet that has changed, and forget the group if it will get no more pods."""
        key = JobKey(POD.framework, namespace, _GROUP + name)
        if (group := self._groups.get(key)) and group.last_pod and not self._sets.will_replace(group.last_pod):
            group.last_pod = None
            if not group:
                del self._groups[key]
        self._wake(key)

    async def _delete_outdated(self, manifest: Object) -> None:
        """Delete the pods of a waiting StatefulSet whose template has changed since they were made."""
        for pod in filter(self._sets.take_if_outdated, manifest[_JOB][2]):
            await writes.delete_pod(self._api, pod, manifest)

    def _new_group(self) -> PodGroup:
        return PodGroup(self._index.has_owning_job, self._sets.will_replace)

    def _job_object(self, key: JobKey) -> Object | None:
        """Return the object that stands for a pod group's job: the pod with its record, with the key `_JOB` added."""
        group = self._groups.get(key)
        uid, pods = group.job_and_pods(time.time()) if group else ("", [])
        if not (group and pods):
            return None
        holders = [pod for pod in pods if _holds_record(pod, uid)]
        if len({annotation_of(pod, names.RECORD) for pod in holders}) > 1:
            holders.sort(key=lambda pod: -record.status().version if (record := read_record(pod)) else 0)
        if not holders:
            # Once a pod has the record, the pods alone say what is asked, so the set's copy cannot undo a resume.
            group.inherited |= self._sets.requests(pods[0])
        # A request to any of the pods is one to the group.
        requests = {
            name: value
            for pod in sorted(pods, key=version_of)
            for name in (names.CANCEL, names.SUSPEND, names.ASKED)
            if (value := annotation_of(pod, name))
        }
        requests = group.inherited | requests
        return with_annotations((holders or pods)[0], requests) | {_JOB: (key, uid, pods)}

    def _pod_slots(self, tracked: TrackedJob, now: float) -> PodSlots:
        """Match the group's pods to its steps, by the step that each was released for or by what it asks for."""
        key, _, pods = tracked.manifest[_JOB]
        group = self._groups.get(key) or self._new_group()

        def roles_of(pod: Object) -> Sequence[str]:
            """Return the roles that this pod can fill, its own first."""
            if step := annotation_of(pod, names.STEP) if not is_gated(pod) else "":
                return (step.rpartition("-")[0],)
            if label_of(pod, names.QUEUE) != tracked.job.queue:
                return ()
            try:
                check_gatekeepers(pod)
                own = self._sharing.adjust_role(group.read(pod).job.roles[0], pod)
            except ShunterError:
                return ()
            return sorted((role.name for role in tracked.job.roles if can_fill_role(own, role)), key=own.name.__ne__)

        return PodSlots(tracked, pods, roles_of, now)

    def _pods_to_release(self, tracked: TrackedJob, group: PodGroup, status: JobStatus) -> dict[str, Object]:
        """Return by uid the pods that have just been given a step, as they should be: ungated, and marked with it."""
        slots, wanted = self._pod_slots(tracked, time.time()), {}
        for step, pod in slots.taken.items():
            place, uid = slots.places[step], pod["metadata"]["uid"]
            if is_gated(pod):
                own = group.read(pod)
                role = own.job.roles[0]
                # A pin cannot be taken back, so a pod that loses its node must be deleted.
                pins = own.pod_sets[role.name].pinned and (role.constraints.topology or job_owner(pod, _POD_RECREATORS))
                pod = admission_additions(pod, place.role, tracked.job, status, self._catalog()).add_to(pod)
                wanted[uid] = writes.released_pod(pod, step, status.attempt, place.node if pins else "")
            elif not annotation_of(pod, names.STEP):
                wanted[uid] = writes.released_pod(pod, step, status.attempt, "")
        return {uid: _with_job_label(pod, tracked.job.uid) for uid, pod in wanted.items()}

    async def _patch_pod(self, pod: Object, wanted: Object) -> Object | None:
        """Patch a pod to `wanted`, without Kueue's finalizers. Return the result, or None if the pod is gone."""
        if _has_kueue_finalizer(pod):
            others = [each for each in pod["metadata"]["finalizers"] if each not in KUEUE_FINALIZERS]
            wanted = with_value(wanted, ("metadata", "finalizers"), others or None)
        try:
            return await writes.patch_changes(self._api, POD, pod, wanted)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    def _changed(self, old: Object | None, new: Object | None) -> None:
        """File a changed pod under its group, or as a leftover of Kueue's, and wake the jobs that this bears on."""
        was, key = self._key_of(old), self._key_of(new)
        if old and was and was != key:
            self._groups[was].drop(old)
            if not self._groups[was]:
                del self._groups[was]
            self._wake(was)
        if new and key:
            if key not in self._groups:
                self._groups[key] = self._new_group()
            self._groups[key].put(new)
            self._wake(key)
        if (pod := new or old) and (was or key):
            leftover = JobKey(POD.framework, pod["metadata"]["namespace"], _LEFTOVER + pod["metadata"]["name"])
            if new and pod_status.is_terminating(new) and _has_kueue_finalizer(new):
                self._leftovers[leftover] = new
                self._wake(leftover)
            elif self._leftovers.pop(leftover, None):
                self._wake(leftover)

    def _key_of(self, pod: Object | None) -> JobKey | None:
        """Return the key of the job that a pod would be queued as, or None if it names no queue or is exempt."""
        if not pod or not label_of(pod, names.QUEUE) or self._index.is_exempt(pod["metadata"]["namespace"]):
            return None
        name = _GROUP + group if (group := group_of(pod)) else pod["metadata"]["name"]
        return JobKey(POD.framework, pod["metadata"]["namespace"], name)


def _holds_record(pod: Object, uid: str) -> bool:
    """Tell whether the pod holds the record of the job with this uid."""
    return label_of(pod, names.JOB_UID) == uid and bool(annotation_of(pod, names.RECORD))


def _record_holders(pods: list[Object], uid: str) -> list[Object]:
    """Choose the pods on which the record is written.

    Once any has been released, those still gated are spares, which may never be part of the job.
    """
    pods = [pod for pod in pods if not is_gated(pod)] or pods
    return sorted(pods, key=lambda pod: (pod_status.is_terminating(pod), not _holds_record(pod, uid)))[:_RECORD_COPIES]


def _with_job_label(pod: Object, uid: str) -> Object:
    """Return the pod with its job's uid as a label."""
    return dict(with_value(pod, ("metadata", "labels", names.JOB_UID), uid))


def _has_kueue_finalizer(pod: Object) -> bool:
    return any(each in KUEUE_FINALIZERS for each in pod["metadata"].get("finalizers") or ())


def _group_loss(pods: list[Object], slots: PodSlots) -> tuple[float, Object] | None:
    """Return when the wait for replacement pods ends, and the pod that is blamed, or None while some pod runs."""
    ended = [pod for pod in pods if has_ended(pod)]
    if slots.taken or not ended:
        return None
    blamed = max(ended, key=lambda pod: (not has_succeeded(pod), pod_status.ended_at(pod) or 0))
    waits = group_of(blamed) and all(annotation_of(pod, RETRIABLE) != "false" for pod in ended)
    return max(pod_status.ended_at(pod) or 1 for pod in ended) + _REPLACEMENT_SECONDS if waits else 1, blamed


def _group_failure(pod: Object, step: str | None) -> Failure:
    """Describe the failure of a group by the pod that is blamed for it."""
    if has_succeeded(pod):
        return Failure(FailureKind.LOST, "a pod of the group is gone, and none has replaced it")
    return failure_of(pod, step)
