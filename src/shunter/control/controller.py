"""The one writer of all scheduling state.

`Controller.handle` is synchronous and deterministic, and reads no clock, file or socket. Its shell calls it
from one thread. If the shell cannot commit an answer, it throws the Controller away and builds a new one
from what it has stored.
"""

import heapq
from collections.abc import Iterable, Iterator

from shunter.admission.queue import WaitingLine
from shunter.control import events, explanations
from shunter.control.actions import Action
from shunter.control.lifecycle import Lifecycle
from shunter.frameworks.runtimes import find_runtime
from shunter.model.errors import ConflictError, InvalidInputError, NotFoundError
from shunter.model.job import DEFAULT_QUEUE, Job, check_name
from shunter.model.resources import Node, Resources
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.views import Explanation
from shunter.placement.room import Room, total

_MOST_JOBS_NAMED = 10


class Controller:
    """Knows only unfinished jobs: a finished one lives on in the shell's store."""

    def __init__(self, node: Node, unfinished: Iterable[tuple[Job, JobStatus]] = (), now: float = 0) -> None:
        self._room = Room(node)
        self._line = WaitingLine()
        self._jobs: dict[str, Lifecycle] = {}
        self._active: dict[str, Lifecycle] = {}
        self._timers: list[tuple[float, str]] = []
        self._alarms: dict[str, float] = {}
        for job, status in sorted(unfinished, key=lambda stored: stored[1].sequence):
            self._jobs[job.uid] = Lifecycle(job, status)
            self._file(self._jobs[job.uid], now)

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Apply one event. A `ShunterError` means that it was refused and nothing has changed."""
        actions: list[Action] = []
        for life in self._apply(event, now):
            actions += life.collect()
            self._file(life, now)
        while (uid := self._line.head()) and (plan := self._room.plan(self._jobs[uid].job)):
            life = self._jobs[uid]
            life.admit(plan, now)
            actions += life.collect()
            self._file(life, now)
        return actions

    def next_wakeup(self) -> float | None:
        """When the shell must next send a `Tick`."""
        while self._timers and self._alarms.get(self._timers[0][1]) != self._timers[0][0]:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    @property
    def node(self) -> Node:
        return self._room.node

    @property
    def used(self) -> Resources:
        return self._room.used

    def active(self) -> list[tuple[Job, JobStatus]]:
        return [(life.job, life.status) for life in self._active.values()]

    def explain(self, job: Job, status: JobStatus, now: float) -> Explanation:
        if status.state is not JobState.QUEUED:
            return explanations.not_waiting(job, status)
        if excess := self._room.never_fits(job):
            return explanations.too_large(job, self._refusal(job, excess))
        if job.uid not in self._line:
            return explanations.backing_off(job, status, now)
        position = self._line.position(job.uid)
        ahead = [self._jobs[uid].job.name for uid in self._line.first(min(position, _MOST_JOBS_NAMED))]
        lacks = self._room.lacks(job)
        holders = [life.job.name for life in self._active.values() if total(life.status.plan).overlaps(lacks)]
        shortage = explanations.Shortage(self._room.demand(job), self._room.free, lacks, holders)
        return explanations.in_line(job, position, ahead, shortage)

    def _apply(self, event: events.Event, now: float) -> Iterator[Lifecycle]:
        """Carry out the event, and yield each job that it may have changed."""
        match event:
            case events.Submit(job):
                self._check(job)
                newest = next(reversed(self._jobs.values()), None)
                life = self._jobs[job.uid] = Lifecycle(job, JobStatus())
                life.submit(newest.status.sequence + 1 if newest else 1, event.suspended, now)
                yield life
            case events.Cancel() | events.Suspend() | events.Resume():
                if event.uid not in self._jobs:
                    raise NotFoundError(f"no unfinished job has the uid {event.uid}")
                self._jobs[event.uid].request(event, now)
                yield self._jobs[event.uid]
            case events.NodeChanged(node):
                self._room.node = node
                yield from list(self._jobs.values())
            case events.Tick():
                yield from self._due(now)
            case events.Recover():
                for life in list(self._active.values()):
                    life.check_deadline(now)
                    life.recover()
                    yield life
                yield from self._due(now)
            case _:
                if event.uid in self._jobs:
                    self._jobs[event.uid].report(event, now)
                    yield self._jobs[event.uid]

    def _due(self, now: float) -> Iterator[Lifecycle]:
        while (due := self.next_wakeup()) is not None and due <= now:
            life = self._jobs[heapq.heappop(self._timers)[1]]
            life.check_deadline(now)
            yield life

    def _check(self, job: Job) -> None:
        check_name(job.name)
        check_name(job.namespace, "namespace")
        find_runtime(job.runtime)
        if job.uid in self._jobs:
            raise ConflictError(f"job {job.name!r} has already been submitted")
        if job.queue != DEFAULT_QUEUE:
            raise InvalidInputError(f"there is no queue {job.queue!r}; the only queue is {DEFAULT_QUEUE!r}")
        if excess := self._room.never_fits(job):
            raise InvalidInputError(f"the job can never start: {self._refusal(job, excess)}")

    def _refusal(self, job: Job, excess: Resources) -> str:
        return explanations.exceeds_machine(job, self._room.demand(job), excess, self.node)

    def _file(self, life: Lifecycle, now: float) -> None:
        """Bring the room, the line and the timers into agreement with the job's status."""
        job, status = life.job, life.status
        if status.state.active and job.uid not in self._active:
            self._active[job.uid] = life
            self._room.take(status.plan)
        elif not status.state.active and job.uid in self._active:
            del self._active[job.uid]
            self._room.release(status.plan)

        alarm = None if status.stopping else life.deadline or status.retry_at
        if status.state is JobState.QUEUED and alarm is not None and alarm <= now:
            alarm = None
        if alarm is None:
            self._alarms.pop(job.uid, None)
        elif self._alarms.get(job.uid) != alarm:
            self._alarms[job.uid] = alarm
            heapq.heappush(self._timers, (alarm, job.uid))

        # A job that has become too large for the machine must not block the line.
        if status.state is JobState.QUEUED and alarm is None and not self._room.never_fits(job):
            self._line.add(job.uid, job.priority, status.sequence)
        else:
            self._line.discard(job.uid)
        if status.state.finished:
            del self._jobs[job.uid]
