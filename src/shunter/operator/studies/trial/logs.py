"""Reads the logs of one trial's primary pods."""

import math
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from shunter.collectors.sources import reader_for
from shunter.kube.api.async_client import Api
from shunter.kube.pods import containers
from shunter.manifests.integrations.batch import COMPLETION_INDEX
from shunter.manifests.k8s import names
from shunter.manifests.k8s.times import parse_time
from shunter.manifests.kubeflow.v1.kind_info import LABEL_PREFIX
from shunter.model.studies.study import Study
from shunter.model.studies.trials import Point, reported_points
from shunter.model.workloads import Object
from shunter.operator.studies.trial.cursor import Cursor, LogPosition
from shunter.operator.studies.trial.log_points import Batch, LogPoints
from shunter.operator.studies.trial.log_stream import LogFollower

_MOST_STREAMS = 32
_RANKS_PER_POD = 1000
"""More ranks than any pod has, so that all of a pod's printed ranks sort after those of the pods before it."""
_ROTATION_SECONDS = 10
"""How often a kubelet looks for logs to rotate."""
_MISSED = "part of its log may have been rotated or deleted before it was read"


class TrialLogs:
    """Follows the logs of one trial's primary pods, and passes their points on."""

    def __init__(
        self,
        api: Api,
        study: Study,
        container: str,
        cursor: Cursor,
        on_points: Callable[[list[Point], set[str], bool], None],
        on_done: Callable[[], None],
    ) -> None:
        """Read on from `cursor`, which is moved past the points before `on_points` is given them."""
        self._api, self._study, self._container, self._cursor = api, study, container, cursor
        self._on_points, self._on_done = on_points, on_done
        collector, self._reader = study.collector, None
        if collector.kind == "StdOut":
            self._reader = reader_for(tuple(study.objective.names), collector.format, collector.filters)
        self._followers: dict[str, LogFollower] = {}

    @property
    def trouble(self) -> str:
        """Why one of the logs cannot be read, or ""."""
        return next((each.trouble for each in self._followers.values() if each.trouble), "")

    @property
    def caveat(self) -> str:
        """Why the trial may lack some of its points, or ""."""
        is_gone_unread = any(uid not in self._followers for uid in self._cursor.logs)
        cause = self.trouble or (_MISSED if self._cursor.missed or is_gone_unread else "")
        return cause and f"it may lack some of its points: {cause}"

    def catch_up(self, pods: dict[str, Object]) -> bool:
        """Have the logs of the pods that are over or gone read to their ends, and return whether they have been.

        It does not wait, so call it again until it returns True.
        """
        for uid, follower in list(self._followers.items()):
            follower.pod, follower.gone = pods.get(uid, follower.pod), uid not in pods
            if follower.gone and follower.task.done():
                del self._followers[uid]
                self._cursor.logs.pop(uid, None)
        over = {uid: pod for uid, pod in pods.items() if containers.is_over(pod, self._container)}
        self.follow(over)
        closed = [each for uid, each in self._followers.items() if each.gone or uid in over]
        return _close_all(closed)

    def follow(self, pods: dict[str, Object]) -> None:
        """Start following the logs of the pods that have started, up to a bound on open streams."""
        room = _MOST_STREAMS - sum(not each.task.done() for each in self._followers.values())
        for uid in self._unfollowed(pods)[:room]:
            points = LogPoints(
                self._reader, self._cursor.logs.setdefault(uid, LogPosition()), self._begins_by(pods[uid])
            )
            take = partial(self._on_batch, uid, _index_of(pods[uid]) * _RANKS_PER_POD)
            self._followers[uid] = LogFollower(self._api, pods[uid], self._container, points, take)
            self._followers[uid].task.add_done_callback(lambda _: self._on_done())

    def finish(self, pods: dict[str, Object]) -> bool:
        """Have every pod's log read one last time, and return whether all of them have been.

        It does not wait, so call it again until it returns True. What a pod writes after that last read is left out.
        """
        if self.catch_up(pods):
            self.follow(pods)
        return _close_all(list(self._followers.values())) and not self._unfollowed(pods)

    def abandon(self) -> None:
        """Stop following the logs at once."""
        for follower in self._followers.values():
            follower.task.cancel()

    def _begins_by(self, pod: Object) -> float:
        """Return the time after which a first line may mean that earlier ones were rotated away while nobody read."""
        states = containers.status_of(pod, self._container).get("state", {}).values()
        started = min(filter(None, (parse_time(each.get("startedAt")) for each in states)), default=math.inf)
        return started + _ROTATION_SECONDS if started + _ROTATION_SECONDS < time.time() else math.inf

    def _unfollowed(self, pods: dict[str, Object]) -> list[str]:
        """Return the uids of the pods that have started and whose logs are wanted but not followed."""
        if self._study.collector.kind == "None":
            return []
        started = (uid for uid, pod in pods.items() if containers.has_started(pod, self._container))
        return [uid for uid in started if uid not in self._followers]

    def _on_batch(self, uid: str, first_rank: int, batch: Batch) -> None:
        """Move the cursor past a batch of one pod's log, and pass its points on with their ranks in the whole job."""
        points = reported_points(batch.reported)
        points += (replace(each, rank=first_rank + (each.rank or 0)) for each in batch.printed)
        self._cursor.logs[uid] = batch.place
        # Where a container can be restarted, a gap is most likely the start of its next log.
        never_restarts = self._followers[uid].pod["spec"].get("restartPolicy") == "Never"
        self._cursor.missed |= batch.missed or (batch.follows_gap and never_restarts)
        if points or batch.names or batch.follows_gap:
            self._on_points(points, batch.names, batch.follows_gap)


def _index_of(pod: Object) -> int:
    """Return the pod's place among those of its job, in the order of their ranks."""
    marks = (pod["metadata"].get("labels") or {}) | (pod["metadata"].get("annotations") or {})
    given = marks.get(COMPLETION_INDEX) or marks.get(LABEL_PREFIX + "replica-index") or marks.get(names.STEP, "")
    number = given.rpartition("-")[2]
    is_worker = marks.get(LABEL_PREFIX + "replica-type") == "worker"
    follows_master = is_worker and marks.get(LABEL_PREFIX + "job-role") != "master"
    index = int(number) if number.isdecimal() else 0
    return index + 1 if follows_master else index


def _close_all(followers: list[LogFollower]) -> bool:
    """Close the followers, and return whether all have ended."""
    for follower in followers:
        follower.close()
    return all(follower.task.done() for follower in followers)
