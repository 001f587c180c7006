"""Reads the logs of training jobs' pods, so that their ends outlive them, and so that stalled jobs are noticed.

A lost node's logs cannot be read afterwards, so each pod has a task that fetches its new lines every few seconds, and
stores the end now and then. Once the pod ends or is deleted, the task reads to the end and stores that.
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
_STORE_SECONDS = 120
"""The longest time between two writes of a running pod's log. A young pod's is written more often."""
_MOST_LINES, _MOST_BYTES = 20_000, 2 * 2**20
"""The most that one read takes, so that a job that floods its log cannot keep the operator busy."""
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
    is_stored: bool = False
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
        self._parsing = asyncio.Lock()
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
            await self._poll(reader, tracked, logs, tail)
            if (_is_always_kept(logs, tail) or _is_early_failure(reader.pod, logs, tail)) and not tracked.gone:
                await self._read(reader, tail, follow=not has_ended(reader.pod))
                await self._store(reader, tracked, tail)
        except Exception:
            _log.exception("cannot keep the log of pod %s", reader.pod["metadata"]["name"])
        finally:
            del self._readers[uid]
            if logs.tails.get((attempt, step)) is tail:
                del logs.tails[attempt, step]
            if not reader.gone:
                self._done.add(uid)

    async def _poll(self, reader: _Reader, tracked: TrackedJob, logs: _JobLogs, tail: LogTail) -> None:
        """Read a pod's new lines now and then until it leaves, and check whether its job has stalled."""
        pause, began, store_at = _PAUSE_SECONDS, time.monotonic(), 0.0
        while not await _is_set_within(reader.leaving, pause * random.uniform(0.5, 1)):
            if was_read := await self._read(reader, tail, follow=False):
                self._check_stalls(tracked, logs, tail)
            # This leader may be lost together with the pod's node.
            if (now := time.monotonic()) >= store_at and tail.has_news and _is_always_kept(logs, tail):
                await self._store(reader, tracked, tail)
                store_at = now + min(now - began, _STORE_SECONDS)
            pause = max(_PAUSE_SECONDS if was_read else min(2 * pause, 60), len(self._readers) // _READS_A_SECOND)

    async def _read(self, reader: _Reader, tail: LogTail, follow: bool) -> bool:
        """Read the lines that are new, or with `follow` all until the container ends. Return whether that worked."""
        if reader.gone:
            return False
        metadata, began = reader.pod["metadata"], time.time()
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
        data, is_complete = bytearray(), False
        with contextlib.suppress(ApiError, TimeoutError):
            try:
                async with (
                    asyncio.timeout(seconds) as reader.limit,
                    contextlib.aclosing(self._api.stream(path, query, seconds, once=True)) as chunks,
                ):
                    async for chunk in chunks:
                        data += chunk
                        tail.has_gaps |= len(data) > _MOST_BYTES
                        del data[:-_MOST_BYTES]
                is_complete = True
            finally:
                reader.limit = None
        tail.has_gaps |= data.count(b"\n") >= _MOST_LINES
        whole = bytes(data if is_complete else data[: data.rfind(b"\n") + 1])
        await self._feed(
            tail, whole, last=is_complete and reader.leaving.is_set() and (follow or has_ended(reader.pod))
        )
        tail.read_at = began if is_complete else tail.read_at
        return is_complete

    async def _feed(self, tail: LogTail, data: bytes, last: bool) -> None:
        """Feed a tail. Long logs are read for metrics one at a time, with pauses that leave the CPU to scheduling."""
        if not tail.is_costly(data):
            tail.feed(data, last)
            return
        async with self._parsing:
            began = time.monotonic()
            await asyncio.to_thread(tail.feed, data, last)
            await asyncio.sleep(0 if last else 3 * (time.monotonic() - began))

    async def _store(self, reader: _Reader, tracked: TrackedJob, tail: LogTail) -> None:
        """Write the Secret with the log's end, if that has changed. If it is refused, the job gets a warning."""
        if not tail.has_news or tracked.gone:
            return
        secret = with_owner({"apiVersion": "v1", "kind": SECRET.kind} | tail.as_kept(reader.pod).as_secret(), tracked)
        try:
            try:
                await (self._api.replace if reader.is_stored else self._api.create)(SECRET, secret)
            except ApiError as error:
                if error.reason not in ("AlreadyExists", "NotFound"):
                    raise
                await (self._api.create if reader.is_stored else self._api.replace)(SECRET, secret)
            reader.is_stored, tail.has_news = True, False
        except ApiError as error:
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


def _is_always_kept(logs: _JobLogs, tail: LogTail) -> bool:
    """Tell whether this is the log of the leading step, or of one of the first steps in an early attempt."""
    if tail.step == logs.leader:
        return tail.attempt <= _MOST_ATTEMPTS
    return tail.step in logs.first_steps and tail.attempt <= _WHOLE_ATTEMPTS


def _is_early_failure(pod: Object, logs: _JobLogs, tail: LogTail) -> bool:
    """Count a pod that has failed, and tell whether it is among the first of an early attempt to do so."""
    has_failed = bool(containers.exit_of(pod, annotation_of(pod, names.CONTAINER)).get("exitCode"))
    logs.failed[tail.attempt] += has_failed
    return has_failed and logs.failed[tail.attempt] <= _FAILED_STEPS and tail.attempt <= _WHOLE_ATTEMPTS


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    """Wait for the event for at most so long, and return whether it is set."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
