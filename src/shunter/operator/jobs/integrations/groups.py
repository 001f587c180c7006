"""The pods that bear one group's name, and which of them make up its job. A lone pod is a group of one.

While a group waits, its uid comes from those of its pods, so a group that loses a pod is another job. Once it is
admitted, its pods are those that bear its uid as a label, and any that wait to replace one.
"""

import hashlib
from collections.abc import Callable

from shunter.kube.objects import version_of
from shunter.kube.pods import status as pod_status
from shunter.kube.pods.cache import has_ended
from shunter.kube.record import read_record, uid_of
from shunter.manifests.integrations.common import annotation_of, is_gated, label_of
from shunter.manifests.integrations.pods import group_of, group_size, is_queued_early, read_group_member
from shunter.manifests.k8s import names
from shunter.model.job import Job
from shunter.model.status import JobStatus
from shunter.model.transitions import Intent
from shunter.model.workloads import Object, Workload

_LONG_AGO = "2000-01-01T00:00:00Z"


class PodGroup:
    """The pods of one group name, and the job that they were admitted as."""

    def __init__(self, is_claimed: Callable[[Object], bool], is_replaced: Callable[[Object], bool]) -> None:
        """`is_claimed` tells whether a pod belongs to another job, and `is_replaced` whether another will follow."""
        self._is_claimed, self._is_replaced = is_claimed, is_replaced
        self.last_pod: Object | None = None
        """The pod that left the group empty, until its replacement comes. It keeps a running job's quota meanwhile."""
        self.inherited: dict[str, str] = {}
        """The requests to suspend or cancel that were on replaced pods, until they are stored on the new ones."""
        self._pods: dict[str, Object] = {}
        self._read: dict[str, Workload] = {}
        self.job: Job | None = None
        """The job as it was admitted, or None while the group waits."""
        self.status = JobStatus()
        """The status of `job`, as it was last committed."""

    def __bool__(self) -> bool:
        return bool(self._pods or self.last_pod)

    def put(self, pod: Object, *, if_known: bool = False) -> None:
        """Keep this version of a pod unless a later one is known.

        `if_known` is for the result of our own write, and does not add an unknown pod. That result can arrive after the
        watch has reported the pod's deletion.
        """
        known = self._pods.get(uid := pod["metadata"]["uid"])
        if version_of(known) <= version_of(pod) if known else not if_known:
            self._pods[uid], self.last_pod = pod, None
            self._read.pop(uid, None)

    def drop(self, pod: Object) -> None:
        self._pods.pop(pod["metadata"]["uid"], None)
        self._read.pop(pod["metadata"]["uid"], None)
        if self._is_replaced(pod):
            self.inherited |= stop_requests(pod, self.status if self.job else None)
            if not self._pods:
                self.last_pod = pod | {"metadata": pod["metadata"] | {"deletionTimestamp": _LONG_AGO}}

    def read(self, pod: Object) -> Workload:
        """Return the workload that one pod asks for, cached until the pod changes."""
        if (uid := pod["metadata"]["uid"]) not in self._read:
            self._read[uid] = read_group_member(pod)
        return self._read[uid]

    def job_and_pods(self, now: float) -> tuple[str, list[Object]]:
        """Return the uid of the group's job and its pods, the oldest first. There may be none.

        It also restores `job` from the pods' records, or clears it once that job has no pods left.
        """
        pods = sorted((pod for pod in self._pods.values() if not self._is_claimed(pod)), key=_creation_order)
        if self.job is None:
            self._recover(pods)
        elif self.last_pod and not self.status.stopping:
            pods = [self.last_pod]
        if self.job:
            own = [pod for pod in pods if not is_gated(pod) and label_of(pod, names.JOB_UID) == self.job.uid]
            if members := self._remaining_members(own, _pods_without_step(pods), now):
                return self.job.uid, members
            self.job = None
        members = _pods_without_step(pods)
        if not members or not group_of(members[0]):
            return uid_of(members[0]) if members else "", members
        members = members[: (size := group_size(members[0]) or len(members))]
        is_whole = len(members) == size and not is_queued_early(members[0])
        identity = [uid_of(pod) for pod in members] if is_whole else ["part", uid_of(members[0])]
        return hashlib.blake2b(" ".join(identity).encode(), digest_size=16).hexdigest(), members

    def _remaining_members(self, own: list[Object], unqueued: list[Object], now: float) -> list[Object]:
        """Return the pods that still make up the admitted job. If there are none, that job is over."""
        status, staying = self.status, [pod for pod in own if not pod_status.is_terminating(pod)]
        if not status.state.has_processes:
            return staying if status.state.finished and not unqueued else []
        if not status.stopping:
            goes_on = staying or unqueued or any(map(self._is_replaced, own))
            return sorted([*own, *unqueued], key=_creation_order) if goes_on else []
        # Deleted pods do not come back, so a job that was to be queued again ends with them.
        return own if is_ending(status) or any(pod_status.is_live(pod, now) for pod in own) else []

    def _recover(self, pods: list[Object]) -> None:
        """Restore the admitted job and its status from the newest record on the released pods."""
        records = [(record.status(), record) for pod in pods if not is_gated(pod) and (record := read_record(pod))]
        if records:
            self.status, record = max(records, key=lambda each: (each[0].submitted_at, each[0].version))
            self.job = record.job if self.status.attempt else None


def stop_requests(pod: Object, status: JobStatus | None = None) -> dict[str, str]:
    """Return the annotations that ask to suspend or cancel the pod's job: its own, and any that the status implies."""
    requests = {key: value for key in (names.CANCEL, names.SUSPEND) if (value := annotation_of(pod, key))}
    return requests | {names.SUSPEND: "true"} if status and status.intent is Intent.SUSPEND else requests


def is_ending(status: JobStatus) -> bool:
    """Tell whether the job is stopping because it has failed or was cancelled."""
    return status.stopping and (status.failure is not None or status.intent is Intent.CANCEL)


def _pods_without_step(pods: list[Object]) -> list[Object]:
    """Return the live pods that have no step: those that wait, and those that started without us."""
    staying = (pod for pod in pods if not pod_status.is_terminating(pod) and not has_ended(pod))
    return [pod for pod in staying if is_gated(pod) or not annotation_of(pod, names.STEP)]


def _creation_order(pod: Object) -> tuple[str, str]:
    return pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]
