"""Reads and follows a job's log across its pods and attempts.

While it is followed, one thread watches the job, one its pods, and one reads each running pod. They all put messages on
one queue, and only the caller's thread, which empties it, decides anything.
"""

import contextlib
import functools
import math
import queue
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shunter.client.jobs import main_step
from shunter.client.kubernetes.finding import JobFinder
from shunter.client.kubernetes.job_object import JobObject
from shunter.client.kubernetes.podlog import KeptPodLog, PodLog, StepLogs
from shunter.client.kubernetes.session import Outage, Session, forward_in_thread
from shunter.kube.api.errors import ApiError
from shunter.kube.api.hangup import Hangup
from shunter.kube.api.retries import backoff
from shunter.manifests.k8s.kinds import POD
from shunter.model.errors import NotFoundError
from shunter.model.job import TRAINER_ROLE
from shunter.model.units import name_some, plural
from shunter.model.views import LogChunk, LogPage
from shunter.model.workloads import Object

_MOST_WAITING_MESSAGES = 64


class LogQuery(NamedTuple):
    """Which part of a job's log to read. None means every step, every attempt, or all the lines."""

    step: str | None
    attempt: int | None
    tail: int | None


_Message = JobObject | dict[str, Object] | LogChunk | PodLog | Exception
"""What the threads send: the job, its pods by name, some output, a log whose reader has ended, or an error."""


class JobLog:
    """One reading of a job's log."""

    def __init__(self, session: Session, finder: JobFinder, found: JobObject, query: LogQuery) -> None:
        self._session, self._finder, self._query = session, finder, query
        self._steps = StepLogs(session, found)
        self._messages: queue.Queue[_Message] = queue.Queue(_MOST_WAITING_MESSAGES)
        self._hangup, self._closed = Hangup(), False
        self._start_thread = functools.partial(forward_in_thread, "shunter logs", self._put)
        self._readers: dict[PodLog, Hangup] = {}
        self._finished: set[PodLog] = set()

    def pages(self, follow: bool) -> Iterator[LogPage]:
        """Yield the log as pages: what there is now, or with `follow` all until the job or the attempt ends."""
        found, tail = self._steps.found, self._query.tail
        self._check_query(found)
        logs = self._filter_by_query(self._steps.fetch())
        if not follow or self._is_over:
            self._note_missing_pods(logs)
        cut = {log.attempt for log in logs if isinstance(log, KeptPodLog) and not log.kept.is_whole}
        if cut and tail is None:
            self._session.notify(f"only the end of the log is kept of attempt {name_some(list(map(str, sorted(cut))))}")
        yield self._page(caught_up=False)
        if tail is not None:
            latest = max((log.attempt for log in logs), default=0)
            self._finished.update(log for log in logs if log.attempt < latest)
            for log in logs:
                if log.attempt == latest and log.exists:
                    yield from self._pages_from(log, [log.read_tail(tail)])
        if follow and not self._is_over:
            try:
                yield from self._follow(logs)
            finally:
                self._closed = True
                for hangup in (self._hangup, *self._readers.values()):
                    hangup.hang_up()
        elif tail is None:
            yield from self._read_remaining(logs)
        yield self._page(done=self._is_over)

    @property
    def _is_over(self) -> bool:
        """Whether no more output can come, because the job or the attempt that was asked for has ended."""
        found, attempt = self._steps.found, self._query.attempt
        if not found.record and found.pending_request == "cancelled":
            return True  # No operator may ever take it up.
        return found.status.state.finished or bool(attempt and found.ended_attempts >= attempt)

    def _follow(self, logs: list[PodLog]) -> Iterator[LogPage]:
        """Yield pages as the pods write, and start a reader for each new pod, until no more output can come."""
        found, steps = self._steps.found, self._steps
        self._start_thread(self._finder.watch(found.kind, found.job.name, found.job.uid, math.inf, self._hangup))
        self._start_thread(
            self._session.watch(POD, found.job.namespace, math.inf, self._hangup, selector=steps.selector)
        )
        pods: dict[str, Object] = {log.name: log.pod for log in logs if not isinstance(log, KeptPodLog)}
        while not self._is_over:
            self._start_readers(self._filter_by_query(steps.for_pods(pods.values())))
            message = self._messages.get()
            while isinstance(message, LogChunk):
                yield self._page(message)
                message = self._messages.get()
            if isinstance(message, Exception):
                raise message
            if isinstance(message, JobObject):
                steps.found = message
                self._check_query(message)
            elif isinstance(message, PodLog):
                self._mark_read(message)
            else:
                pods = message
            if not isinstance(message, dict) and not self._is_over:
                yield self._page()
        yield from self._finish_readers()

    def _finish_readers(self) -> Iterator[LogPage]:
        """Yield the rest of the output once the job is over.

        The readers of containers that have ended, or are gone, end by themselves. The others are hung up.
        """
        self._hangup.hang_up()
        logs = self._filter_by_query(self._steps.fetch())
        lingering = [log for log in logs if log in self._readers and not log.is_complete]
        for log in lingering:
            self._readers[log].hang_up()
        while self._readers:
            message = self._messages.get()
            if isinstance(message, LogChunk):
                yield self._page(message)
            elif isinstance(message, PodLog):
                self._mark_read(message)
            elif isinstance(message, ApiError):
                raise message
        self._finished.difference_update(lingering)
        yield from self._read_remaining(logs)

    def _read_remaining(self, logs: list[PodLog]) -> Iterator[LogPage]:
        """Yield the unread output of each pod in turn, without following."""
        for log in logs:
            if log.exists and log not in self._finished:
                yield from self._pages_from(log, self._read_with_retries(log, Hangup(), follow=False))

    def _start_readers(self, logs: list[PodLog]) -> None:
        """Start a thread for each started pod whose log is unread and has none.

        A pod gets none while an earlier attempt is still being read, to keep the attempts in order.
        """
        for log in logs:
            is_due = all(other.attempt >= log.attempt for other in self._readers)
            if log.exists and is_due and log not in self._finished and log not in self._readers:
                hangup = self._readers[log] = Hangup()
                chunk = functools.partial(LogChunk, log.step, log.attempt)
                self._start_thread(map(chunk, self._read_with_retries(log, hangup, follow=True)), last=log)

    def _read_with_retries(self, log: PodLog, hangup: Hangup, *, follow: bool) -> Iterator[bytes]:
        """Yield a pod's unread output, and reopen the stream if it ends before the container has."""
        outage, idle, first = Outage(), 0, True
        while not hangup.done:
            try:
                if not first:
                    pod = self._session.api.get(POD, log.pod["metadata"]["namespace"], log.name)
                    if not pod or pod["metadata"]["uid"] != log.uid:
                        break
                    log.pod = pod
                first, is_last = False, log.is_complete or not follow
                for data in log.read(follow=not is_last, hangup=hangup):
                    idle = 0
                    outage.end()
                    yield data
                if is_last:
                    break
                outage.end()
                idle += 1
                hangup.pause(backoff(idle, 0.05, 2))
            except ApiError as error:
                if not follow and error.status:
                    raise
                outage.pause_or_raise(error, hangup)
        if not hangup.done and (rest := log.finish()):
            yield rest

    def _put(self, message: _Message) -> None:
        """Put a message on the queue, and wait while that is full. Drop it if the caller has stopped reading."""
        while not self._closed:
            with contextlib.suppress(queue.Full):
                self._messages.put(message, timeout=0.5)
                break

    def _mark_read(self, log: PodLog) -> None:
        """Note that a pod's reader has ended."""
        del self._readers[log]
        self._finished.add(log)

    def _pages_from(self, log: PodLog, pieces: Iterable[bytes]) -> Iterator[LogPage]:
        """Wrap each piece of a pod's output in a page."""
        return (self._page(LogChunk(log.step, log.attempt, data), caught_up=False) for data in pieces if data)

    def _page(self, *chunks: LogChunk, caught_up: bool = True, done: bool = False) -> LogPage:
        """Return a page of these chunks.

        It is not caught up while an ended attempt is still being read, since news of an end must follow the output.
        """
        found = self._steps.found
        lagging = any(log.attempt <= found.ended_attempts for log in self._readers)
        hindrance = None if chunks else found.hindrance()
        return LogPage(list(chunks), "", caught_up and not lagging, done, found.status.version, hindrance)

    def _filter_by_query(self, logs: list[PodLog]) -> list[PodLog]:
        """Keep the logs of the step and the attempt that were asked for."""
        step, attempt, _ = self._query
        return [log for log in logs if step in (None, log.step) and attempt in (None, log.attempt)]

    def _check_query(self, found: JobObject) -> None:
        """Raise if the job has no such step or attempt.

        If `node-0` was asked for and the job has none, this changes the query to the job's main step. A job that no
        operator has recorded yet has no steps to check against.
        """
        (step, attempt, _), steps = self._query, found.job.steps()
        if attempt and attempt > max(1, found.status.attempt):
            had = plural(found.status.attempt, "attempt")
            raise NotFoundError(f"job {found.job.name!r} has no attempt {attempt}; it has had {had}")
        if not found.record or step in (None, *steps):
            return
        if step != f"{TRAINER_ROLE}-0":
            listed = ", ".join(steps if len(steps) <= 6 else [*steps[:3], "...", steps[-1]])
            raise NotFoundError(f"job {found.job.name!r} has no step {step!r}; its steps are {listed}")
        self._query = self._query._replace(step=main_step(found.view()))

    def _note_missing_pods(self, logs: list[PodLog]) -> None:
        """Tell the user if there is no log because the attempt's pods have been deleted."""
        found, attempt = self._steps.found, self._query.attempt
        if not logs and found.ended_attempts >= (attempt or found.status.attempt) > 0:
            whose = f"attempt {attempt} of {found.job.name}" if attempt else found.job.name
            fix = "" if self._is_over else "; follow the log to see the next attempt's"
            cause = (
                "no log of theirs was kept"
                if self._steps.may_read_kept
                else "a kept log takes the right to list Secrets"
            )
            self._session.notify(f"the pods of {whose} are gone, and {cause}{fix}")
