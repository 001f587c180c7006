"""Checks and submits jobs: one by one, or together with the queues that came in the same files."""

import os
import time
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from shunter.api.requests import ObjectChanges
from shunter.core.control import events
from shunter.core.control.catalog_changes import change_catalog
from shunter.core.control.controller import Controller
from shunter.core.frameworks.runtimes import find_runtime
from shunter.daemon.admin import Administration
from shunter.daemon.hooks.calls import HookRunner
from shunter.daemon.multiuser.rules import check_submission
from shunter.daemon.prerequisites import StudyEndWatch
from shunter.daemon.store.store import Store, StoredJob
from shunter.host import limits
from shunter.host.home import Home
from shunter.injob import variables
from shunter.model.errors import ConflictError, InvalidInputError, ShunterError, no_such_prerequisite
from shunter.model.job import DEFAULT_NAMESPACE, Job
from shunter.model.queues import QueueObject
from shunter.model.state import JobState
from shunter.model.studies.study import split_trial_name
from shunter.model.submission import MOST_PROCESSES, JobManifest, StudySubmission, Submission
from shunter.model.transitions import Intent, Prerequisite, check_can_follow
from shunter.model.views import ChangeReport, ObjectChange


class Submitter:
    """Checks new jobs, resolves their prerequisites, registers their hooks, and hands them to the scheduler."""

    def __init__(
        self, home: Home, store: Store, administration: Administration, hooks: HookRunner, study_ends: StudyEndWatch
    ) -> None:
        self._store, self._administration, self._scheduler = store, administration, administration.scheduler
        self._home, self._hooks, self._study_ends = home, hooks, study_ends

    def submit(self, submission: Submission, caller: str | None = None) -> None:
        """Check a job and queue it. The same submission again, as from a client that lost the answer, does nothing."""
        if self._store.get(submission.job.uid) is None:
            self._check_job(submission)
            submission, after = self.resolve_prerequisites(submission)
            self._hooks.register(submission.job.uid, submission.hooks, submission.job.owner)
            self._scheduler.apply(events.Submit(submission.job, submission.suspended, after, caller), submission)
            for each in after:
                if each.is_study and not each.met:
                    self._study_ends.watch(each.uid)

    def register_study_hooks(self, submission: StudySubmission) -> None:
        """Register the hooks of a study's template as the study's own.

        They are called when the study ends, which is watched for from now on. Its trials get no hooks.
        """
        if submission.template and submission.template.hooks:
            self._hooks.register(submission.study.uid, submission.template.hooks, submission.study.owner)
            self._study_ends.watch(submission.study.uid)

    async def call_study_hooks(self, uid: str) -> None:
        """Start the hooks that a study still owes, before it is deleted. It does not wait for them to end."""
        if self._hooks.waiting_kinds(uid):
            await self._study_ends.wait_for_hooks_called(uid)

    def forget_study_hooks(self, uid: str) -> None:
        self._hooks.forget(uid)

    def apply_changes(self, changes: ObjectChanges) -> ChangeReport:
        """Apply queues, runtimes and jobs together. If any job would be refused, nothing is changed."""
        self._dry_run_jobs(changes)
        report = self._administration.change_objects(changes)
        applied = (ObjectChange(job_key(each.job), self._apply_job(each)) for each in changes.jobs)
        return ChangeReport((*report.changes, *applied), report.warnings)

    def notes(self, submission: Submission) -> tuple[str, ...]:
        """Return remarks for the user about what a job, or a study's trials, will lack that they may expect."""
        notes, job, origin, cards = [], submission.job, submission.origin, self._scheduler.node.cards
        if not any(role.resources.gpus for role in job.roles):
            subject = "each trial" if variables.STUDY in submission.variables else "the job"
            if cards:
                gpus = "GPU" if len(cards) == 1 else f"{len(cards)} GPUs"
                notes.append(f"{subject} asks for no GPU, so it will not see this machine's {gpus}")
            if job.stalls and any(job.stalls.idle):
                notes.append(f"--warn-idle and --stop-idle watch GPUs, and do nothing here: {subject} asks for none")
        tighter = limits.above_hard_limits(origin.limits)
        if os.getpriority(os.PRIO_PROCESS, 0) > origin.niceness:
            tighter.append("nice")
        if tighter and os.geteuid() != 0:
            notes.append(
                f"the daemon was started under tighter limits than yours ({', '.join(tighter)}), which the job "
                "inherits; run `shunter daemon stop` to have it restart under yours"
            )
        return tuple(notes)

    def dry_run(self, submission: Submission, queues: Sequence[QueueObject]) -> None:
        """Raise if a study's sample trial would be refused once these queues are applied."""
        self._check_job(submission)
        self._scratch_controller(queues).handle(events.Submit(submission.job, suspended=True), time.time())

    def resolve_prerequisites(self, submission: Submission) -> tuple[Submission, tuple[Prerequisite, ...]]:
        """Look up what the job is to run after. Return it told the checkpoint folders of those jobs, and them."""
        job = submission.job
        after = tuple(self._resolve_prerequisite(job, name) for name in dict.fromkeys(submission.after))
        own = (each for each in after if (stored := self._store.get(each.uid)) and stored.job.owner == job.owner)
        folders = [str(self._home.of(job.owner).job(each.uid).checkpoints) for each in own]
        if folders:
            known = filter(None, submission.variables.get(variables.AFTER_DIRS, "").split(os.pathsep))
            told = {variables.AFTER_DIRS: os.pathsep.join(dict.fromkeys([*known, *folders]))}
            submission = replace(submission, variables=submission.variables | told)
        return submission, after

    def _resolve_prerequisite(self, job: Job, name: str) -> Prerequisite:
        """Look up a job or a study that `job` is to run after. Raise if it is missing or has ended badly."""
        if stored := self._store.find(job.namespace, name):
            state = stored.status.state
            found = Prerequisite(stored.job.uid, name, met=state is JobState.COMPLETE)
        elif study := self._store.study(job.namespace, name):
            state = study.state
            found = Prerequisite(study.uid, name, is_study=True, met=study.settled and state is JobState.COMPLETE)
        else:
            raise no_such_prerequisite(name)
        check_can_follow(found, state)
        return found

    def _check_job(self, submission: Submission) -> None:
        """Raise if a job cannot be taken: its name is in use, it is too large, or it does not say what to run."""
        job = submission.job
        check_submission(self._home, submission, self._scheduler.configuration.catalog)
        for study in (job.name, (split_trial_name(job.name) or [""])[0]):
            if self._store.has_study(job.namespace, study):
                raise ConflictError(f"the name {job.name!r} belongs to the study {study!r}; choose another")
        if taken := self._store.find(job.namespace, job.name):
            where = "" if job.namespace == DEFAULT_NAMESPACE or not submission.manifest else f" -n {job.namespace}"
            differs = " and differs from this one" if submission.manifest else ""
            raise ConflictError(
                f"a job named {job.name!r} already exists ({taken.status.state}){differs}; "
                f"choose another name, or run `shunter delete {job.name}{where}`"
            )
        if job.world_size > MOST_PROCESSES:
            raise InvalidInputError(
                f"the job has {job.world_size} processes; on one machine ask for {MOST_PROCESSES} or fewer"
            )
        if submission.manifest is None:
            find_runtime(job.runtime)
        programs = [submission.programs.get(role.name) for role in job.roles]
        runnable = (
            submission.manifest
            or submission.containment
            or all(each and (each.command or each.function or each.function_file) for each in programs)
        )
        if not runnable or job.needs_setup != submission.needs_setup:
            raise InvalidInputError("the submission does not say what each of the job's steps runs")

    def _dry_run_jobs(self, changes: ObjectChanges) -> None:
        """Raise if any of the jobs would be refused once the queues that came with them are applied."""
        if not changes.jobs:
            return
        controller, now = self._scratch_controller(changes.apply), time.time()
        seen = {(each.study.namespace, each.study.name) for each in changes.studies}
        for submission in changes.jobs:
            job = submission.job
            try:
                if (job.namespace, job.name) in seen:
                    raise ConflictError("another job in these files has its name, and on one machine no two may")
                seen.add((job.namespace, job.name))
                if self._find_applied(submission) is None:
                    self._check_job(submission)
                    controller.handle(events.Submit(job, suspended=True), now)
            except ShunterError as error:
                raise type(error)(f"{job_key(job)}: {error}; nothing was applied") from None

    def _scratch_controller(self, queues: Sequence[QueueObject]) -> Controller:
        """Return a Controller with no jobs and with these queues added, on which to try a submit."""
        configuration = self._scheduler.configuration
        changed = events.Configure(change_catalog(configuration.catalog, queues, ())[0], configuration.defaults)
        return Controller([self._scheduler.node], one_machine=True, configuration=changed, now=time.time())

    def _find_applied(self, submission: Submission) -> tuple[StoredJob, JobManifest] | None:
        """Return the job that the same user has made from the same manifest, with that manifest, or None."""
        stored = self._store.find(submission.job.namespace, submission.job.name)
        before = (
            self._store.submission(stored.job.uid).manifest
            if stored and stored.job.owner == submission.job.owner
            else None
        )
        if stored and before and submission.manifest and before.digest == submission.manifest.digest:
            return stored, before
        return None

    def _apply_job(self, submission: Submission) -> Literal["created", "configured", "unchanged"]:
        """Submit a manifest's job, or update the one that exists, and return which was done.

        Only the suspend flag of an existing job can change, which suspends or resumes it.
        """
        earlier = self._find_applied(submission)
        if earlier is None or earlier[0].job.uid == submission.job.uid:
            self.submit(submission)
            return "created"
        (job, status, *_), before = earlier
        asked = submission.manifest.suspend if submission.manifest else None
        # As with kubectl, taking out a flag that was applied clears it.
        wanted = False if asked is None and before.suspend else asked
        suspended = status.state is JobState.SUSPENDED or status.intent is Intent.SUSPEND
        if status.state.finished or status.intent is Intent.CANCEL:
            return "unchanged"
        if changes := wanted not in (None, suspended):
            self._scheduler.apply(events.Suspend(job.uid) if wanted else events.Resume(job.uid))
        if asked != before.suspend:  # The next apply is compared with this one.
            amended = replace(self._store.submission(job.uid), manifest=replace(before, suspend=asked))
            self._store.amend_submission(job.uid, amended)
        return "configured" if changes else "unchanged"


def job_key(job: Job) -> str:
    """Return the KIND/NAMESPACE/NAME by which `apply` reports a job."""
    return f"{job.framework.rpartition('/')[2].lower()}/{job.namespace}/{job.name}"
