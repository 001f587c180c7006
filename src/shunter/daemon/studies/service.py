"""Implements the API's methods for studies on one machine."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from shunter.api.requests import CancelQuery, DeleteQuery, Extension, FollowQuery, JobRef, ObjectChanges, StudiesQuery
from shunter.core.control import events
from shunter.core.tuning.checks import check_study, missing_packages
from shunter.core.tuning.events import ClockJumped, Edited
from shunter.core.tuning.progress import Progress
from shunter.daemon.admin import Administration
from shunter.daemon.removal import merge_deletions
from shunter.daemon.store.database import DamagedError
from shunter.daemon.store.store import Store
from shunter.daemon.studies.jobs import TrialJobs, sample_trial
from shunter.daemon.studies.records import StudyRecords
from shunter.daemon.studies.runner import RunnerContext, StudyRunner
from shunter.daemon.submit import Submitter
from shunter.daemon.traces.collect import JobTelemetry
from shunter.host import clock
from shunter.host.home import Home, remove_folder
from shunter.model.errors import ConflictError, InvalidInputError, NotFoundError, ShunterError, no_such_study
from shunter.model.job import DEFAULT_NAMESPACE, Job
from shunter.model.queues import QueueObject
from shunter.model.state import JobState
from shunter.model.studies.study import Study, split_trial_name
from shunter.model.studies.trials import StudyStatus
from shunter.model.studies.views import StudyPage, StudyReceipt, StudyView
from shunter.model.submission import StudySubmission
from shunter.model.views import ChangeReport, Deletion, ObjectChange
from shunter.telemetry.metrics import Metrics
from shunter.telemetry.study_metrics import StudyMetrics
from shunter.telemetry.study_spans import study_span

_log = logging.getLogger(__name__)

_IDLE_KEPT = 4
_SETTLE_SECONDS = 10
_GATHER_SECONDS = 0.05
"""How long a follower's answer is put off, so that it has several changes of quick trials at once."""


class LocalStudies:
    """All of the daemon's studies, with a runner for each that is under way."""

    def __init__(
        self,
        home: Home,
        store: Store,
        administration: Administration,
        submitter: Submitter,
        telemetry: JobTelemetry,
        metrics: Metrics,
        remove_job: Callable[[Job, bool, Study], Awaitable[Deletion]],
    ) -> None:
        self._home, self._store, self._records = home, store, StudyRecords(store)
        self._administration, self._scheduler = administration, administration.scheduler
        self._submitter, self._telemetry, self._remove_job = submitter, telemetry, remove_job
        self._metrics = StudyMetrics(
            metrics.registry, lambda: ((it.state, it.counts) for it in self._records.views(None))
        )
        self._context = RunnerContext(
            home, store, self._records, self._scheduler, self._metrics.trial_ended, self._on_end
        )
        self._runners: dict[JobRef, StudyRunner] = {}
        """The runners of the studies that go on, and of a few that were looked at lately."""
        self._deleting: set[str] = set()
        self._scheduler.on_clock_jump = self._on_clock_jump

    def recover(self) -> None:
        """Start a runner for each study that an earlier daemon left unfinished."""
        for runner in self._unsettled_runners():
            runner.wake()

    def close(self) -> None:
        """Stop every runner as the daemon exits. The trials' jobs go on."""
        for runner in self._runners.values():
            runner.close()

    def on_job_change(self, job: Job) -> None:
        """Wake the runner of the trial that this job belongs to, if any."""
        if found := self._trial_of(job):
            found[0].wake(found[1])

    async def release(self, job: Job) -> None:
        """Wait until no study needs this finished job any more, or raise ConflictError after a while."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while found := self._trial_of(job):
            if time.monotonic() > deadline:
                raise ConflictError(f"the metrics of trial {job.name!r} are still being collected; try again shortly")
            await found[0].wait_for_change(_SETTLE_SECONDS)

    async def submit(self, submission: StudySubmission) -> StudyReceipt:
        """Check a new study and start it. The same submission again only returns the study."""
        study, notes = submission.study, tuple[str, ...]()
        if self._records.find(study.namespace, study.name) != study.uid:
            self._administration.reload_settings(strict=True)
            notes = self._check_new(submission, ())
            self._add(submission)
        return StudyReceipt(self._find(JobRef(study.namespace, study.name)).progress.view(), notes)

    def rehearse(self, changes: ObjectChanges) -> None:
        """Raise if any of the studies would be refused once the rest of these changes is applied."""
        coming = [(each.job.namespace, each.job.name) for each in changes.jobs]
        coming += [(each.study.namespace, each.study.name) for each in changes.studies]
        like_trials = {(namespace, _study_of(name)): name for namespace, name in coming}
        for submission in changes.studies:
            study = submission.study
            try:
                if other := like_trials.get((study.namespace, study.name)):
                    raise _name_clash_error(study.name, other)
                if self._runner_of_same_experiment(submission) is None:
                    self._check_new(submission, changes.apply)
            except ShunterError as error:
                raise type(error)(f"{_object_key(submission)}: {error}; nothing was applied") from None

    def apply(self, submission: StudySubmission) -> ChangeReport:
        """Create an Experiment, or change the limits of one that exists, and report which was done.

        Only the limits on parallel, total and failed trials can change.
        """
        runner, asked = self._runner_of_same_experiment(submission), submission.study
        outcome: Literal["created", "configured", "unchanged"] = "created"
        warnings = []
        if runner is None:
            self._add(submission)
        elif (study := runner.progress.study).uid != asked.uid:
            limits = asked.parallel, asked.max_trials, asked.max_failed
            outcome = "unchanged" if limits == (study.parallel, study.max_trials, study.max_failed) else "configured"
            if outcome == "configured":
                runner.jobs.check_inheritance(runner.progress.possible_parents())
                runner.edit(Edited(limits))
                if reason := runner.progress.why_not_extendable(asked.max_failed):
                    warnings.append(f"{_object_key(submission)} has ended, and runs no more trials: {reason}")
        return ChangeReport((ObjectChange(_object_key(submission), outcome),), tuple(warnings))

    async def search(self, query: StudiesQuery) -> list[StudyView]:
        """Return the studies of a namespace, or of all."""
        return self._records.views(query.namespace)

    async def follow(self, ref: JobRef, query: FollowQuery) -> StudyPage:
        """Return the study with the trials that have changed since the query's cursor, waiting a while for a change."""
        runner = self._find(ref)
        if query.cursor == runner.cursor:
            await runner.wait_for_change(query.wait)
        if query.cursor and not runner.progress.status.end:
            await asyncio.sleep(_GATHER_SECONDS)
        return self._find(ref).page(query.cursor)

    async def cancel(self, ref: JobRef, query: CancelQuery) -> None:
        """Cancel a study and the jobs of its unfinished trials."""
        self._find(ref).edit(Edited(cancelled=True), query.force)

    async def suspend(self, ref: JobRef) -> None:
        """Suspend a study and the jobs of its unfinished trials."""
        self._find_unfinished(ref, "suspended").edit(Edited(suspended=True))

    async def resume(self, ref: JobRef) -> None:
        """Resume a suspended study and its trials' jobs."""
        runner = self._find_unfinished(ref, "resumed")
        # The jobs go first. After a crash in between, the study is still suspended, and suspends them again.
        for number in list(runner.progress.unfinished):
            if (stored := runner.job_of(number)) and not stored.status.state.finished:
                with contextlib.suppress(ConflictError):
                    self._scheduler.apply(events.Resume(stored.job.uid))
        runner.edit(Edited(suspended=False))

    async def extend(self, ref: JobRef, asked: Extension) -> None:
        """Allow a study more trials, which reopens one that has ended."""
        runner = self._find(ref)
        progress, study = runner.progress, runner.progress.study
        if asked.token == progress.status.extension:
            return
        self._check_not_deleting(runner)
        max_failed = study.max_failed if asked.max_failed is None else asked.max_failed
        limits = asked.parallel or study.parallel, progress.extended_max_trials(asked.trials, max_failed), max_failed
        runner.jobs.check_inheritance(progress.possible_parents())
        check_study(replace(study, parallel=limits[0], max_trials=limits[1], max_failed=max_failed))
        runner.edit(Edited(limits, asked.token))

    async def delete(self, ref: JobRef, query: DeleteQuery) -> Deletion:
        """Delete a study that has stopped, with its trials' jobs and its files."""
        runner = self._find(ref)
        study, deletions = runner.progress.study, []
        uid = study.uid
        if not runner.progress.view().settled:
            raise ConflictError(f"study {ref.name!r} has not stopped; cancel it first")
        self._deleting.add(uid)
        try:
            await self._submitter.call_study_hooks(uid)
            for number in list(runner.progress.trials):
                if stored := runner.job_of(number):
                    deletions.append(await self._remove_job(stored.job, query.checkpoints, study))
            for home in {runner.jobs.paths.home, self._home}:
                await asyncio.to_thread(home.act, remove_folder, home.study(uid))
            self._records.delete(uid)
            self._store.db.note_erased()
            self._submitter.forget_study_hooks(uid)
        finally:
            self._deleting.discard(uid)
            self._store.db.purge_log()
        # Meanwhile the runner may have been dropped as idle, and another loaded.
        if ref in self._runners and self._runners[ref].progress.study.uid == uid:
            self._runners.pop(ref).close()
        return merge_deletions(deletions)

    def _check_new(self, submission: StudySubmission, queues: Sequence[QueueObject]) -> tuple[str, ...]:
        """Raise if a new study, its name or a sample of its jobs would be refused, and return notes for the user.

        `queues` are the objects that are being applied with it, which the sample is checked against.
        """
        study = submission.study
        check_study(study)
        if missing := missing_packages(study):
            raise InvalidInputError(missing)
        if self._records.find(study.namespace, study.name):
            differs = " and differs from this one in more than its counts" if submission.manifest else ""
            fix = f"choose another name, or run `shunter extend {study.name}` or `shunter delete {study.name}`"
            raise ConflictError(f"a study named {study.name!r} already exists{differs}; {fix}")
        studies = self._records.names(study.namespace)
        for name in (*self._store.job_names_with_prefix(study.namespace, study.name), *studies):
            if study.name in (name, _study_of(name)) or (name in studies and name == _study_of(study.name)):
                raise _name_clash_error(study.name, name)
        sample = TrialJobs(self._home, submission).submission(sample_trial(study))
        self._submitter.dry_run(sample, queues)
        return self._submitter.notes(sample)

    def _runner_of_same_experiment(self, submission: StudySubmission) -> StudyRunner | None:
        """Return the runner of the owner's Experiment that differs from this one in its limits at most, if any."""
        with contextlib.suppress(NotFoundError):
            runner = self._find(JobRef(submission.study.namespace, submission.study.name))
            self._check_not_deleting(runner)
            before = runner.jobs.submitted.manifest if runner.jobs.study.owner == submission.study.owner else None
            if before and submission.manifest and before.digest == submission.manifest.digest:
                return runner
        return None

    def _check_not_deleting(self, runner: StudyRunner) -> None:
        if runner.progress.study.uid in self._deleting:
            raise ConflictError(f"study {runner.progress.study.name!r} is being deleted")

    def _add(self, submission: StudySubmission) -> None:
        """Store a new study and start its runner."""
        self._scheduler.disk.refuse_if_full()
        status = StudyStatus(clock.now(), submission.suspended)
        if submission.template:
            template, after = self._submitter.resolve_prerequisites(submission.template)
            submission = replace(submission, template=replace(template, after=()))
            status = replace(status, awaited=tuple(each for each in after if not each.met))
        self._submitter.register_study_hooks(submission)
        self._records.add(submission, Progress(submission.study, status))
        self._load(submission.study.uid).wake()

    def _unsettled_runners(self) -> Iterator[StudyRunner]:
        """Yield a runner for each study that has work left. A damaged study is logged and left out."""
        loaded = {each.progress.study.uid: each for each in self._runners.values() if not each.is_idle}
        for uid in self._records.unsettled():
            try:
                yield loaded.get(uid) or self._load(uid)
            except DamagedError as error:
                _log.error("%s", error)

    def _on_clock_jump(self, seconds: float) -> None:
        """Move the times of every unfinished study by as much as the clock has jumped."""
        for runner in self._unsettled_runners():
            runner.progress.handle(ClockJumped(seconds), clock.now())
            runner.wake()

    def _trial_of(self, job: Job) -> tuple[StudyRunner, int] | None:
        """Return the runner and the number of the unfinished trial whose job this is, or None.

        It goes by the job's name, since no other job may be named like a study's trial.
        """
        name, number = split_trial_name(job.name) or ("", 0)
        runner = self._runners.get(JobRef(job.namespace, name))
        return (runner, number) if runner and number in runner.progress.unfinished else None

    def _find_unfinished(self, ref: JobRef, verb: str) -> StudyRunner:
        """Return a study's runner, or raise ConflictError if it has ended and so cannot be `verb`."""
        runner = self._find(ref)
        if end := runner.progress.status.end:
            more = f"; `shunter extend {ref.name} --trials N` runs more trials"
            raise ConflictError(f"study {ref.name!r} is {end.state}, so it cannot be {verb}{more}")
        return runner

    def _find(self, ref: JobRef) -> StudyRunner:
        """Return a study's runner, loading it if need be, or raise NotFoundError."""
        if ref in self._runners:
            return self._runners[ref]
        if (uid := self._records.find(ref.namespace, ref.name)) is None:
            raise no_such_study(
                ref.name, "" if ref.namespace == DEFAULT_NAMESPACE else f" in namespace {ref.namespace}"
            )
        return self._load(uid)

    def _load(self, uid: str) -> StudyRunner:
        """Build a study's runner from the store, and drop all but a few idle runners."""
        for ref in [ref for ref, each in self._runners.items() if each.is_idle][:-_IDLE_KEPT]:
            self._runners.pop(ref).close()
        runner = StudyRunner(uid, self._context)
        self._runners[JobRef(runner.progress.study.namespace, runner.progress.study.name)] = runner
        return runner

    def _on_end(self, runner: StudyRunner, view: StudyView) -> None:
        """Count and log a study's end, and export its span."""
        self._metrics.study_ended(view.state)
        level = logging.WARNING if view.state is JobState.FAILED else logging.INFO
        _log.log(level, "study %s/%s is %s (trace %s)", view.namespace, view.name, view.state, view.trace_id)
        asked, console = runner.jobs.submitted, runner.jobs.paths.home.study(view.uid) / "trace.log"
        if asked.study.trace.sampled:
            with contextlib.suppress(OSError):  # `shunter trace` has it anyway.
                self._telemetry.export_spans(asked.study, asked.origin, {}, console, [study_span(view)])


def _name_clash_error(name: str, other: str) -> ConflictError:
    """Return the error for a study's name that a trial of another could have, or the other way round."""
    why = "a study's trials are named STUDY-NUMBER"
    return ConflictError(f"the name {name!r} would be confused with {other!r}, as {why}; choose another")


def _study_of(name: str) -> str:
    """Return the name of the study whose trial would have this name, or ""."""
    return (split_trial_name(name) or ("", 0))[0]


def _object_key(submission: StudySubmission) -> str:
    """Return the name under which `shunter apply` reports an Experiment."""
    return f"experiment/{submission.study.namespace}/{submission.study.name}"
