"""Decides how a trial has ended from its pods: when their work is done, and whether the cluster cut it short.

It reads no clock.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from shunter.kube.pods.cache import has_ended
from shunter.kube.pods.containers import exit_of, has_started, status_of
from shunter.kube.pods.disruptions import Disruption, disruption_of
from shunter.kube.pods.status import changed_at, condition_of, ended_at, is_terminating, phase_of
from shunter.manifests.integrations.common import annotation_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.times import parse_time
from shunter.manifests.katib.injection import collector_of
from shunter.model.state import JobState
from shunter.model.studies.study import COLLECTOR_PATIENCE_SECONDS
from shunter.model.workloads import Object

_SIBLING_SECONDS = 5
"""A pod that was made later than this after another had ended is taken for its replacement."""
GRACE_SECONDS = 5.0
"""The time for a pod to end by itself, and for a collector to go on with a report that it has begun."""
_LONGEST_COMPLAINT = 300


class Ending(NamedTuple):
    """The outcome of a trial's job, with the reason."""

    outcome: JobState
    message: str = ""


class PodCompletionWatch:
    """Tells when one trial's training is over and its collectors are done, whatever its job says.

    Times count from when this leader first saw the end, since no collector could report before.
    """

    def __init__(self, container: str, grace: float) -> None:
        self._container, self._grace = container, grace
        self.reported_at = 0.0
        self.since: float | None = None
        """When its training was seen to be over."""

    def ending(self, primaries: Collection[Object], pods: Collection[Object], now: float) -> Ending | None:
        """Return the outcome by the training containers' exit codes, if the job's own status cannot be relied on.

        That is so when a proxy or a collector keeps the job from ending, or when only its collector has made it fail.
        """
        counted = [pod for pod in primaries if self._is_conclusive(pod)]
        if not counted or not all(exit_of(pod, self._container) for pod in counted):
            self.since = None
            return None
        self.since = self.since or now
        if failed := next((pod for pod in counted if exit_of(pod, self._container)["exitCode"]), None):
            code = exit_of(failed, self._container)["exitCode"]
            ending = Ending(JobState.FAILED, f"pod {failed['metadata']['name']} exited with code {code}")
        else:
            ending = Ending(JobState.COMPLETE)
        if any(not has_ended(pod) and not is_terminating(pod) and exit_of(pod, self._container) for pod in pods):
            waited = now >= max(self.since, self.reported_at) + self._grace and self.has_collected(counted, now)
            return ending if waited or now >= self.since + COLLECTOR_PATIENCE_SECONDS else None
        return ending if self.has_failed_collector(counted) else None

    def has_failed_collector(self, primaries: Collection[Object]) -> bool:
        """Return whether the collector of any of these pods exited with an error."""
        return any(map(_collector_exit_code, primaries))

    def has_collected(self, primaries: Collection[Object], now: float) -> bool:
        """Return whether each collector has exited, has reported since the end, or has had its time.

        It also sets `since`, from which that time counts, if it is not set.
        """
        since = self.since = self.since or now
        if now >= since + COLLECTOR_PATIENCE_SECONDS:
            return True
        busy = list(self._with_busy_collectors(primaries))
        return not busy or (self._has_reported(busy, since) and now >= self.reported_at + GRACE_SECONDS)

    def collector_problem(self, primaries: Collection[Object]) -> str:
        """Return what went wrong with the collector, or "", for the message of a trial that lacks its objective."""
        if code := next(filter(None, map(_collector_exit_code, primaries)), None):
            return f"its collector exited with code {code}"
        for pod in primaries:
            if message := str(exit_of(pod, collector_of(pod) or "").get("message", "")).strip():
                return message.splitlines()[-1][:_LONGEST_COMPLAINT]
            if pod["spec"].get("hostNetwork") and collector_of(pod):
                return (
                    "the collector of a pod with hostNetwork may not report; print the metrics, or call shunter.report"
                )
        if any(self._with_busy_collectors(primaries)) and not self.reported_at:
            return f"its collector had not reported {COLLECTOR_PATIENCE_SECONDS:g} s after the training"
        return ""

    def _has_reported(self, pods: list[Object], since: float) -> bool:
        """Return whether a collector's report has come since these pods' training ended."""
        # Kubernetes' times are cut to the second.
        ends = (parse_time(exit_of(pod, self._container).get("finishedAt")) or since for pod in pods)
        return self.reported_at >= min(since, max(ends) + 1)

    def _with_busy_collectors(self, pods: Collection[Object]) -> Iterator[Object]:
        """Yield the pods whose training has started and whose collector has not exited."""
        for pod in pods:
            name = collector_of(pod)
            if name and not has_ended(pod) and has_started(pod, self._container) and not exit_of(pod, name):
                yield pod

    def _is_conclusive(self, pod: Object) -> bool:
        """Return whether the pod's exit says how the trial went.

        That of a pod which was stopped from outside does not. Nor does that of a pod which has ended in failure, since
        its job may try again.
        """
        status = pod.get("status") or {}
        disrupted = condition_of(pod, "DisruptionTarget").get("status") == "True"
        failed = has_ended(pod) and exit_of(pod, self._container).get("exitCode") != 0
        return not (is_terminating(pod) or disrupted or status.get("reason") or failed)


def _collector_exit_code(pod: Object) -> int:
    """Return the code with which the pod's collector last exited, or 0."""
    status = status_of(pod, collector_of(pod) or "")
    ended = status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated") or {}
    return int(ended.get("exitCode", 0))


class DisruptedPods:
    """The disrupted pods of one job. They are remembered, since an evicted pod may be gone before its job ends."""

    def __init__(self, earlier: Iterable[str] = ()) -> None:
        """Start with no disruption. `earlier` are the uids of pods that belonged to a job before this one."""
        self._earlier = set(earlier)
        self._seen: dict[str, tuple[Object, Disruption]] = {}

    def record(self, pods: Mapping[str, Object]) -> None:
        """Remember those of these pods that the cluster has evicted or lost."""
        for uid, pod in pods.items():
            # A job whose pods Shunter makes starts them again by itself.
            if uid not in self._earlier and not annotation_of(pod, names.CONTAINER) and (found := disruption_of(pod)):
                self._seen[uid] = pod, found

    def causes_of(self, outcome: JobState, job_uid: str, pods: Mapping[str, Object]) -> list[Disruption]:
        """Return the disruptions that make this outcome of the job say nothing about the trial."""
        if outcome is JobState.CANCELLED:
            # A job that is a bare pod is deleted by its eviction.
            return [self._seen[job_uid][1]] if job_uid in self._seen else []
        return [
            disruption
            for pod, disruption in self._seen.values()
            if (outcome is JobState.FAILED or phase_of(pod) == "Succeeded") and not _is_replaced(pod, pods)
        ]


def _created_at(pod: Object) -> float:
    return parse_time(pod["metadata"].get("creationTimestamp")) or 0


def _is_replaced(pod: Object, pods: Mapping[str, Object]) -> bool:
    """Return whether the job made another pod after this one had ended."""
    newest = max((_created_at(each) for uid, each in pods.items() if uid != pod["metadata"]["uid"]), default=0)
    ended = ended_at(pod) or changed_at(pod)
    # A Job replaces a pod that it does not count at once, with no back-off.
    return newest >= ended if annotation_of(pod, names.EXCUSED) else newest > ended + _SIBLING_SECONDS
