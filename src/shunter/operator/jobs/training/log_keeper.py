"""Reads the logs of training jobs' pods, so that their ends outlive them, and so that stalled jobs are noticed.

A lost node's logs cannot be read afterwards, so each pod has a task that fetches its new lines every few seconds. Once
the pod ends or is deleted, the task reads to the end and stores that.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from shunter.core.control.stalls import Activity, StallEvent, check_idleness, check_silence
from shunter.kube.api import requests
from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import ApiError
from shunter.kube.pods import containers
from shunter.kube.pods.cache import Pods, has_ended
from shunter.kube.pods.status import is_terminating, started_at
from shunter.manifests.integrations.common import annotation_of
from shunter.manifests.integrations.frameworks import TRAINING_APIS
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD, SECRET
from shunter.model.job import USUAL_STALLS, leading_step
from shunter.model.state import JobState
from shunter.model.workloads import Object
from shunter.operator.event_recorder import EventRecorder
from shunter.operator.jobs.interface import TrackedJob
from shunter.operator.jobs.training.attempt import attempt_and_step, is_owned
from shunter.operator.jobs.training.log_tail import LogTail
from shunter.operator.jobs.training.owned_objects import with_owner

_log = logging.getLogger(__name__)
_FRAMEWORKS = {kind.framework for kind in TRAINING_APIS}
_PAUSE_SECONDS = 5
_READS_A_SECOND = 20
"""With many pods the pause grows, so that the API server gets no more requests than this."""
_MOST_LINES = 5000
"""The most lines that one read asks for, so that a job that floods its log cannot keep the operator busy."""
_READ_SECONDS = 10
_PARTING_SECONDS = 2
"""How long a last read may hold up a pod's deletion, or go on after it."""
_FIRST_STEPS, _FAILED_STEPS = 8, 8
_WHOLE_ATTEMPTS, _MOST_ATTEMPTS = 20, 1000
"""After the first number of attempts only the leading pod's log is kept, and after the second none."""


@dataclass
class _JobLogs:
    """The logs of one job that are being read."""

    leader: str = ""
    first_steps: frozenset[str] = frozenset()
    tails: dict[tuple[int, str], LogTail] = field(default_factory=dict)
    """By attempt and step."""
    failed: Counter[int] = field(default_factory=Counter)
    """By attempt, how many logs were kept only because their pods had failed."""


@dataclass
class _Reader:
    """The task that reads one pod's log, and the pod as it was last seen."""

    pod: Object
    leaving: asyncio.Event = field(default_factory=asyncio.Event)
    gone: bool = False
    limit: asyncio.Timeout | None = None
    task: asyncio.Task[None] | None = None


class LogKeeper:
    """Keeps the end of each pod's log in a Secret that its job owns, and reports the jobs that stall or revive."""

    def __init__(
        self,
        api: Api,
        recorder: EventRecorder,
        jobs_of: Callable[[Object], list[TrackedJob]],
        report: Callable[[StallEvent], None],
    ) -> None:
        self._api, self._recorder, self._jobs_of, self._report = api, recorder, jobs_of, report
        self._readers: dict[str, _Reader] = {}
        self._done: set[str] = set()
        """The uids of the pods that still exist, and whose logs have been dealt with."""

    def watch(self, pods: Pods) -> None:
        """Begin with the pods that run now, and go on with those that start."""
        pods.listen(self._changed)
        for pod in pods.by_uid.values():
            if not has_ended(pod):
                self._changed(None, pod)

    def close(self) -> None:
        for reader in self._readers.values():
            if reader.task:
                reader.task.cancel()

    async def keep(self, pod: Object) -> None:
        """Wait a moment for the log of a pod that has ended to be kept, since deleting the pod takes it at once."""
        if has_ended(pod):
            self._changed(None, pod)
            if (reader := self._readers.get(pod["metadata"]["uid"])) and reader.task:
                await asyncio.wait([reader.task], timeout=_PARTING_SECONDS)

    def _changed(self, old: Object | None, new: Object | None) -> None:
        """Start to read the log of a pod that has started, or tell its reader what has become of it."""
        pod = new or old or {}
        uid, container = pod["metadata"]["uid"], annotation_of(pod, names.CONTAINER)
        if new is None:
            self._done.discard(uid)
        reader = self._readers.get(uid)
        if reader is None and new and uid not in self._done and not (old and has_ended(old)):
            tracked = self._training_job_of(pod) if containers.status_of(pod, container).get("containerID") else None
            if tracked:
                reader = self._readers[uid] = _Reader(pod)
                reader.task = asyncio.create_task(self._run(reader, tracked))
        if reader:
            reader.pod, reader.gone = pod, reader.gone or new is None
            if reader.gone or is_terminating(pod) or containers.is_over(pod, container):
                reader.leaving.set()
            if reader.gone and reader.limit and not reader.limit.expired():
                reader.limit.reschedule(asyncio.get_running_loop().time() + _PARTING_SECONDS)

    def _training_job_of(self, pod: Object) -> TrackedJob | None:
        """Return the job for which the operator has made this pod, if any."""
        owners = (each for each in self._jobs_of(pod) if each.key.framework in _FRAMEWORKS and is_owned(pod, each))
        return next(owners, None)

    async def _run(self, reader: _Reader, tracked: TrackedJob) -> None:
        """Read a pod's log until the pod leaves, and then store its end."""
        logs, (attempt, step), uid = (
            tracked.state(_JobLogs),
            attempt_and_step(reader.pod),
            reader.pod["metadata"]["uid"],
        )
        if not logs.leader:
            steps = tracked.job.steps()
            logs.leader, logs.first_steps = leading_step(steps), frozenset(steps[:_FIRST_STEPS])
        tail = logs.tails[attempt, step] = LogTail(
            step, attempt, step == logs.leader, started_at(reader.pod) or time.time()
        )
        try:
            pause = _PAUSE_SECONDS
            while not await _is_set_within(reader.leaving, pause * random.uniform(0.5, 1)):
                if was_read := await self._read(reader, tail, follow=False):
                    self._check_stalls(tracked, logs, tail)
                pause = max(_PAUSE_SECONDS if was_read else min(2 * pause, 60), len(self._readers) // _READS_A_SECOND)
            if self._is_worth_keeping(reader.pod, logs, tail) and not tracked.gone:
                await self._read(reader, tail, follow=not has_ended(reader.pod))
                await self._store(tracked, reader.pod, tail)
        except Exception:
            _log.exception("cannot keep the log of pod %s", reader.pod["metadata"]["name"])
        finally:
            del self._readers[uid]
            if logs.tails.get((attempt, step)) is tail:
                del logs.tails[attempt, step]
            if not reader.gone:
                self._done.add(uid)

    async def _read(self, reader: _Reader, tail: LogTail, follow: bool) -> bool:
        """Read the lines that are new, or with `follow` all until the container ends. Return whether that worked."""
        if reader.gone:
            return False
        metadata, began, lines = reader.pod["metadata"], time.time(), 0
        path = requests.path_of(POD, metadata["namespace"], metadata["name"], "log")
        query: requests.Query = {
            "container": annotation_of(reader.pod, names.CONTAINER),
            "timestamps": True,
            "follow": follow,
            "sinceTime": tail.begin(),
            "tailLines": _MOST_LINES,
        }
        # A container may be silent for all of its grace period.
        seconds = _READ_SECONDS + (reader.pod["spec"].get("terminationGracePeriodSeconds", 0) if follow else 0)
        try:
            async with asyncio.timeout(seconds) as reader.limit:
                async with contextlib.aclosing(self._api.stream(path, query, seconds, once=True)) as chunks:
                    async for chunk in chunks:
                        lines += chunk.count(b"\n")
                        tail.feed(chunk)
                        await asyncio.sleep(0)
        except (ApiError, TimeoutError):
            return False
        finally:
            reader.limit = None
            tail.is_whole &= lines < _MOST_LINES
        tail.feed(b"")
        tail.read_at = began
        return True

    def _is_worth_keeping(self, pod: Object, logs: _JobLogs, tail: LogTail) -> bool:
        """Tell whether this is the log of the leading step, of one of the first, or of one of the first to fail."""
        if tail.attempt > _WHOLE_ATTEMPTS or tail.step == logs.leader:
            return tail.step == logs.leader and tail.attempt <= _MOST_ATTEMPTS
        if tail.step in logs.first_steps:
            return True
        has_failed = bool(containers.exit_of(pod, annotation_of(pod, names.CONTAINER)).get("exitCode"))
        logs.failed[tail.attempt] += has_failed
        return has_failed and logs.failed[tail.attempt] <= _FAILED_STEPS

    async def _store(self, tracked: TrackedJob, pod: Object, tail: LogTail) -> None:
        """Create the Secret with the log's end. If that is refused, the job gets a warning."""
        if (kept := tail.finish(pod)) is None or tracked.gone:
            return
        try:
            await self._api.create(SECRET, with_owner(kept.as_secret(), tracked))
        except ApiError as error:
            if error.reason != "AlreadyExists":
                message = f"the log of {tail.step} will be gone with its pod: {error}"
                self._recorder.emit(tracked.manifest, "LogNotKept", message, warning=True)

    def _check_stalls(self, tracked: TrackedJob, logs: _JobLogs, tail: LogTail) -> None:
        """Report whether a running job has stalled or revived, as of the time up to which all its logs are read."""
        job, status = tracked.job, tracked.status
        if tracked.gone or status.state is not JobState.RUNNING or status.stopping:
            return
        live = status.live_steps()
        tails = [each for step in live if (each := logs.tails.get((status.attempt, step)))]
        if not tails or len(tails) < len(live) or tail is not tails[0]:
            return
        now, all_up_at = min(each.read_at for each in tails), max(each.started_at for each in tails)
        counts = {place.step: place.resources.gpus for place in status.held()}
        cards = {
            f"{number} of {each.step}": activity
            for each in tails
            for number, activity in enumerate(each.cards() or [Activity(now)] * counts.get(each.step, 0))
        }
        output_at = max(each.output_at for each in tails)
        for event in (
            *check_silence(job, status, USUAL_STALLS, now, lambda: output_at, all_up_at),
            *check_idleness(job, status, USUAL_STALLS, now, cards),
        ):
            self._report(event)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    """Wait for the event for at most so long, and return whether it is set."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
