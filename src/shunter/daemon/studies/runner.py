"""Runs one study: asks for trials, submits their jobs, reads their metrics, and stops those that should stop.

One task works in rounds. Each round looks at the present state of the trials and their jobs, so a new daemon needs no
other recovery. A trial is stored before its job is submitted, and the job's uid follows from the trial's number, so
none is lost or run twice.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shunter.collectors.reading import Reading
from shunter.collectors.sources import read_source
from shunter.core.control import events
from shunter.core.tuning.events import Action, Broke, Edited, JobEnded, JobSubmitted, PrerequisiteEnded, TrialSeen
from shunter.daemon.multiuser.rules import check_submission
from shunter.daemon.scheduler import Scheduler
from shunter.daemon.store.store import Store, StoredJob
from shunter.daemon.studies.collectors import Collectors
from shunter.daemon.studies.jobs import TrialJobs
from shunter.daemon.studies.records import StudyRecords
from shunter.daemon.studies.trial_paths import job_uid
from shunter.daemon.traces.journals import is_relayed
from shunter.executor.job_handle import JobHandle
from shunter.executor.launch_spec import LOOPBACK
from shunter.executor.logs import split_by_writer
from shunter.host import clock
from shunter.host.home import Home
from shunter.model.errors import ConflictError, ShunterError, UnavailableError
from shunter.model.job import Job, leading_step
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.studies.study import Study
from shunter.model.studies.trials import Trial, TrialState, reported_points
from shunter.model.studies.views import STALLED, StudyPage, StudyView
from shunter.model.views import DISTRUST, MetricPoint, Reported
from shunter.studies.suggester import Suggester
from shunter.telemetry.job_reports import read_reports

_log = logging.getLogger(__name__)

_READ_SECONDS = 0.5
_READ_SECONDS_IF_STOPPING = 0.1
_RETRY_SECONDS = 1.0


class RunnerContext(NamedTuple):
    """The parts of the daemon that every study's runner uses."""

    home: Home
    store: Store
    records: StudyRecords
    scheduler: Scheduler
    on_trial_end: Callable[[TrialState], None]
    on_end: Callable[["StudyRunner", StudyView], None]


class StudyRunner:
    """Does the I/O for one study's `Progress`: it stores the study, submits and stops its jobs, and reads metrics."""

    def __init__(self, uid: str, context: RunnerContext) -> None:
        self._home, self._store, self._records, self._scheduler, self._on_trial_end, self._on_end = context
        self.progress = progress = self._records.progress(uid)
        self.jobs = TrialJobs(self._home, self._records.submission(uid))
        self._collectors = Collectors(self._home, self._store, self.jobs, self.wake)
        self._task: asyncio.Task[None] | None = None
        self._woken, self._changed = asyncio.Event(), asyncio.Event()
        self._dirty = set(progress.unfinished)
        """The numbers of the trials that the next round must look at."""
        self._saved = progress.study, progress.status
        self._unsaved: dict[int, Trial] = {}
        self._unsaved_points: dict[str, list[MetricPoint]] = {}
        self._instance, self._version = os.urandom(4).hex(), 0
        """A cursor names this runner and a version, so a cursor of another runner gets every trial again."""
        self._versions: dict[int, int] = {}
        """The version at which each trial last changed, the latest last."""
        self._last_error = ""
        """Why the last round failed, or ""."""

    @property
    def is_idle(self) -> bool:
        return self._task is None or self._task.done()

    def wake(self, number: int | None = None) -> None:
        """Have the next round look at this trial, or at every unfinished one, and start the task if need be."""
        self._dirty.update(self.progress.unfinished if number is None else [number])
        self._woken.set()
        if self.is_idle and not self._is_over():
            self._task = asyncio.create_task(self._run())

    def edit(self, edit: Edited, force: bool = False) -> None:
        """Apply a user's change to the study, store it, and then cancel or suspend the jobs that it calls for.

        With `force`, cancelled jobs are killed with no grace period.
        """
        actions = self.progress.handle(edit, clock.now())
        self.wake()
        self.save()
        self._carry_out(actions, force)

    def close(self) -> None:
        """Stop the runner's task, and release those who wait for a change. The trials' jobs go on."""
        if self._task:
            self._task.cancel()
        self._changed.set()

    def page(self, cursor: str) -> StudyPage:
        """Return the study with the trials that have changed since `cursor`."""
        instance, _, version = cursor.partition("/")
        numbers: Iterable[int] = self.progress.trials
        if instance == self._instance and version.isdecimal():
            numbers = itertools.takewhile(lambda each: self._versions[each] > int(version), reversed(self._versions))
        view = self.progress.view(self.progress.trials[each] for each in sorted(numbers))
        if self._last_error and not view.state.finished:
            view = replace(view, reason=STALLED, message=f"it cannot go on just now: {self._last_error}")
        return StudyPage(view, self.cursor)

    @property
    def cursor(self) -> str:
        """The cursor that stands for the study as it was last saved."""
        return f"{self._instance}/{self._version}"

    async def wait_for_change(self, seconds: float) -> None:
        """Wait until a change of the study is saved, or for so many seconds."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)

    def save(self) -> None:
        """Store what has changed, wake those who follow the study, and announce the ends of trials and of the study."""
        progress = self.progress
        self._unsaved |= {trial.number: trial for trial in progress.take_changes()}
        before, now = self._saved, (progress.study, progress.status)
        if not self._unsaved and now == before:
            return
        self._records.save(progress, self._unsaved.values(), self._unsaved_points, sync=now != before)
        trials, self._unsaved, self._unsaved_points, self._saved = self._unsaved, {}, {}, now
        self._version += 1
        for number, trial in trials.items():
            self._versions.pop(number, None)
            self._versions[number] = self._version
            if trial.state.finished:
                self._on_trial_end(trial.state)
        self._changed.set()
        self._changed = asyncio.Event()
        if progress.status.end and progress.status.end != before[1].end:
            self._on_end(self, progress.view())

    def job_of(self, number: int) -> StoredJob | None:
        """Return the job of the trial with this number, or None if it has none."""
        return self._store.get(job_uid(self.progress.study, number))

    def _is_over(self) -> bool:
        """Return whether the study and all its trials have ended, and that is stored."""
        progress = self.progress
        return bool(progress.status.end) and not progress.unfinished and not self._unsaved

    async def _run(self) -> None:
        """Run rounds until the study is over: one at each wake, and one at intervals while trials run."""
        progress, suggester = self.progress, Suggester(self.progress)
        progress.handle(Edited(), clock.now())  # The last daemon may have stopped just short of the study's end.
        pause = _READ_SECONDS_IF_STOPPING if progress.study.stopping else _READ_SECONDS
        read_at = 0.0
        try:
            while True:
                self._woken.clear()
                running = [number for number, each in progress.unfinished.items() if each.state is TrialState.RUNNING]
                if time.monotonic() >= read_at:
                    self._dirty.update(running)
                    read_at = time.monotonic() + pause
                try:
                    await self._round(suggester)
                    self._last_error = ""
                except Exception as error:
                    if str(error) != self._last_error:
                        _log.exception("study %s cannot go on just now; trying again shortly", progress.study.name)
                    self._last_error = str(error)
                    await asyncio.sleep(_RETRY_SECONDS)
                    self.wake()
                    continue
                if self._is_over():
                    break
                watching = progress.counts[TrialState.RUNNING] or progress.status.awaited
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), read_at - time.monotonic() if watching else None)
        finally:
            await self._collectors.close()
        # It may have been extended while the collectors were closing.
        asyncio.get_running_loop().call_soon(self.wake)

    async def _round(self, suggester: Suggester) -> None:
        """Reconcile the trials that need it, begin at most one new trial, and save."""
        progress = self.progress
        end = progress.status.end
        try:
            await self._collectors.open()
        except (ShunterError, ImportError, OSError) as error:
            progress.handle(Broke(f"its DB manager cannot be served: {error}"), clock.now())
        self._check_prerequisites()
        dirty, self._dirty = self._dirty, set()
        for number in sorted(dirty):
            await self._reconcile_trial(number)
        # One at a time, so that a slow algorithm does not keep the running trials from being read.
        if trial := await suggester.begin_trial():
            await self._reconcile_trial(trial.number)
            self._woken.set()
        self.save()
        if progress.status.end != end:
            self.wake()

    def _check_prerequisites(self) -> None:
        """Tell `Progress` of each job or study that it waits for and that has ended or is gone."""
        for each in self.progress.status.awaited:
            if each.is_study:
                name = self._store.study_name(each.uid)
                study = self._store.study(*name) if name else None
                state, goes_on = study.state if study else None, bool(study and not study.settled)
            else:
                job = self._store.get(each.uid)
                state, goes_on = job.status.state if job else None, bool(job and not job.status.state.finished)
            if not goes_on:
                self.progress.handle(PrerequisiteEnded(each, state), clock.now())

    async def _reconcile_trial(self, number: int) -> None:
        """Submit the trial's job if it has none, or else tell `Progress` its state, its new points and its end.

        It also starts or stops the trial's custom collector, and cancels or suspends the jobs that `Progress` asks it
        to.
        """
        progress = self.progress
        if number not in progress.unfinished:
            return
        if (stored := self.job_of(number)) is None:
            await self._submit(number)
            return
        trial, status = progress.trials[number], stored.status
        has_ended = status.state.finished
        has_just_started = status.state.has_processes and trial.state is not TrialState.RUNNING
        code = await self.jobs.code_digest() if status.attempt and (has_ended or has_just_started) else ""
        is_collected = self._collectors.reconcile(trial, stored)
        # One that has only just started is read in its turn, with the others that run.
        is_young = status.state.clock_runs and 0 <= clock.now() - status.admitted_at < _READ_SECONDS_IF_STOPPING
        is_due = status.attempt and status.state is not JobState.STARTING and not is_young
        seen = TrialSeen(number, None if has_ended else status.state, code=code)
        attempt, batch = await self._read_metrics(trial, stored) if is_due else (0, None)
        if batch:
            state = seen.state or JobState.RUNNING
            seen = TrialSeen(number, state, attempt, batch.points, batch.names, batch.cursor, code=code)
        actions = progress.handle(seen, status.started_at or clock.now())
        # What it reported, or a DB manager was sent, is in its journal, and is stored as any job's reports are.
        if batch and (points := _points_to_store(batch, attempt, progress.trials[number])):
            self._unsaved_points.setdefault(stored.job.uid, []).extend(points)
        if batch and batch.more:
            self.wake(number)
        elif has_ended and is_collected and status.end:
            remark = self._collectors.pop_exit_message(number) or (batch.problem if batch else "")
            message = remark if status.state is JobState.COMPLETE else status.end.message
            progress.handle(JobEnded(number, status.state, message, self.jobs.has_checkpoints(number)), status.end.at)
            self.jobs.release_port(number)
        self._carry_out(actions)

    async def _read_metrics(self, trial: Trial, stored: StoredJob) -> tuple[int, Reading]:
        """Return an attempt and the trial's next batch of points from it, read in a thread as the study's owner."""
        home, place = self.jobs.paths.home, self.jobs.metrics_location(trial.number, self._store)
        arguments = self.progress.study, JobHandle(home, stored.job.uid), stored.job, stored.status, place, trial.cursor
        return await asyncio.to_thread(home.act, lambda: _read_trial(*arguments))

    def _carry_out(self, actions: list[Action], force: bool = False) -> None:
        """Save the study, and cancel or suspend trials' jobs. With `force`, a cancel gives no grace period.

        Waiting jobs go first, so that none starts in the room that another frees.
        """
        jobs = [(verb, stored) for verb, trial in actions if (stored := self.job_of(trial.number))]
        for verb, (job, status, *_) in sorted(jobs, key=lambda each: each[1].status.state.holds_room):
            if status.state.finished:
                continue
            self.save()  # So that a new daemon knows why it was stopped.
            if verb == "cancel":
                self._scheduler.apply(events.Cancel(job.uid, force))
            elif status.state is not JobState.SUSPENDED:
                with contextlib.suppress(ConflictError):  # It is being stopped for good.
                    self._scheduler.apply(events.Suspend(job.uid))

    async def _submit(self, number: int) -> None:
        """Store a trial and submit its job. The trial ends at once if the job is refused or no longer wanted."""
        progress = self.progress
        self.save()
        try:
            await self.jobs.prepare(trial := progress.trials[number])
            if trial.parent is not None:
                self.jobs.check_inheritance([progress.trials[trial.parent]])
            desired = progress.desired_state(progress.trials[number])
            if desired == "cancel":
                progress.handle(JobEnded(number, JobState.CANCELLED, "the study ended before it started"), clock.now())
                return
            submission = self.jobs.submission(progress.trials[number])
            check_submission(self._home, submission, self._scheduler.configuration.catalog)
            self._scheduler.apply(events.Submit(submission.job, suspended=desired == "suspend"), submission)
            progress.handle(JobSubmitted(), clock.now())
        except UnavailableError:
            raise
        except (ShunterError, OSError) as error:
            progress.handle(JobEnded(number, JobState.FAILED, f"its job could not be made: {error}"), clock.now())
            progress.handle(JobSubmitted(str(error)), clock.now())


def _points_to_store(batch: Reading, attempt: int, trial: Trial) -> list[MetricPoint]:
    """Return the points of a batch that are to be stored for the trial's job, under their full names.

    Points from the job's journal are left out, since they are stored with its reports, and so are those of a metric
    that the trial reports. A series that two wanted names fit is given once.
    """
    asked_by: dict[str, str] = {}
    return [
        MetricPoint(name, each.value, each.step, each.time, attempt, each.rank or 0, each.source)
        for each in batch.points
        if DISTRUST[each.source] > DISTRUST["collector"]
        and not (each.name in trial.metrics and trial.metrics[each.name].is_reported)
        and asked_by.setdefault(name := each.series or each.name, each.name) == each.name
    ]


class _Cursor(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a trial's metrics have been read. It is stored with the trial."""

    attempt: int = 1
    reports: int = 0
    """The offset in that attempt's journal of reports."""
    source: str = ""
    """The collector's own cursor."""


def _read_trial(
    study: Study, handle: JobHandle, job: Job, status: JobStatus, place: str, since: str
) -> tuple[int, Reading]:
    """Return an attempt and its next batch of points after the cursor `since`. It blocks.

    `place` is the collector's path or port.
    """
    cursor = msgspec.json.decode(since, type=_Cursor) if since else _Cursor()
    collector, attempt = study.collector, cursor.attempt
    over = attempt < status.attempt or not status.state.has_processes
    if collector.kind == "StdOut":
        place = str(handle.log_path(attempt, leading_step(job.steps())))
    elif collector.kind == "PrometheusMetric":
        # Once the trial has stopped, the port may be another's.
        serving = status.state is JobState.RUNNING and not over
        place = f"http://{LOOPBACK}:{place}{collector.path or '/metrics'}" if serving else ""
    elif collector.kind not in ("File", "TensorFlowEvent") or attempt < status.attempt:
        place = ""  # All attempts write to one place, and what is there now may be a later one's.
    # The journal is read after the collector's source, but its points are put first. So a value that was reported and
    # then printed never counts as printed.
    read = Reading([], set(), cursor.source)
    if place:
        writers = functools.partial(split_by_writer, Path(place)) if collector.kind == "StdOut" else None
        names = study.objective.names
        read = read_source(collector, names, place, cursor.source, time.time(), final=over, writers=writers)
    lines = handle.read_reports(attempt, cursor.reports)
    # What a custom collector has read gives way to what the code has reported, as with any other collector.
    collected = list(filter(is_relayed, lines)) if collector.kind == "Custom" else []
    own = [line for line in lines if not is_relayed(line)] if collected else lines
    reported = reported_points(read_reports(own, attempt, Reported())[0])
    reported += (
        replace(each, source="collector") for each in reported_points(read_reports(collected, attempt, Reported())[0])
    )
    cursor = replace(cursor, reports=cursor.reports + sum(map(len, lines)), source=read.cursor)
    more = bool(lines) or read.more
    if attempt < status.attempt and not more:
        cursor, more = _Cursor(attempt + 1, source="" if collector.kind == "StdOut" else cursor.source), True
    return attempt, replace(read, points=reported + read.points, cursor=msgspec.json.encode(cursor).decode(), more=more)
