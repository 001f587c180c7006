"""Reconciles one Experiment that has work left: applies its edits, creates its Trials, and writes its status."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from shunter.core.tuning.events import Declared, Edited, PrerequisiteEnded
from shunter.core.tuning.progress import MAX_TRIALS_REACHED, DesiredState, Progress
from shunter.core.tuning.settings import hands_over_checkpoints
from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import OUTCOME_UNKNOWN, ApiError
from shunter.kube.record import annotations_of
from shunter.manifests.k8s import names as k8s_names
from shunter.manifests.k8s.kinds import VOLUME_CLAIM
from shunter.manifests.k8s.settings import hooks_of
from shunter.manifests.katib import names
from shunter.manifests.katib.experiment import Experiment
from shunter.manifests.katib.experiment_status import (
    experiment_status,
    limits_of,
    read_study_status,
    read_study_summary,
)
from shunter.manifests.katib.template import render
from shunter.manifests.katib.trials import trial_object
from shunter.model.errors import InvalidInputError, ShunterError
from shunter.model.state import JobState
from shunter.model.studies.study import Study
from shunter.model.studies.trials import Trial, TrialState
from shunter.model.views import Reason
from shunter.model.workloads import Object
from shunter.operator import hooks
from shunter.operator.leader.prerequisites import POLL_SECONDS
from shunter.operator.studies import validation
from shunter.operator.studies.context import StudyContext
from shunter.operator.studies.job_kinds import JobKind, StalledError
from shunter.operator.studies.owners import is_owned_by, reference_to
from shunter.operator.studies.statuses import ExperimentMemo, with_memo, with_stall
from shunter.operator.studies.trial.reconciler import TrialReconciler
from shunter.operator.studies.validation import StoredTrial
from shunter.studies.suggester import Suggester
from shunter.telemetry.job_reports import end_as_cancelled
from shunter.telemetry.study_spans import study_span

_CLAIM_SIZE = "1Gi"
"""The size of pbt's volume claim, which is Katib's default. For another size or class, users make the claim."""
RETRY_SECONDS = 3.0
_STATUS_SECONDS = 2.0
_TRIALS_PER_RECONCILE = 20
_MOST_FAILURE_EVENTS = 10


def is_cancelled(manifest: Object) -> bool:
    """Return whether the Experiment has the annotation that cancels it."""
    return annotations_of(manifest).get(k8s_names.CANCEL) in ("true", "force")


class ExperimentReconciler:
    """The operator's shell around one study's `Progress`."""

    def __init__(
        self,
        context: StudyContext,
        manifest: Object,
        experiment: Experiment,
        kind: JobKind,
        memo: ExperimentMemo,
        stored: list[StoredTrial],
    ) -> None:
        self._context, self._experiment, self._memo = context, experiment, memo
        self.manifest, self.template, self.kind = manifest, experiment.template, kind
        self.trials: dict[str, TrialReconciler] = {}
        """The reconcilers of the Trials that have work left, by uid."""
        self.settled = False
        """Whether the Experiment has ended, that is stored, and no trial has work left."""
        self._numbers = {each.head["metadata"]["uid"]: each.trial.number for each in stored}
        self._deleted: set[int] = set()
        self._uncreated: Trial | None = None
        """A trial that was suggested, and whose Trial has yet to be created."""
        self._read_generation = 0
        self._spec_error: Reason | None = None
        self._stall: Reason | None = None
        self._has_claim, self._failures_announced = False, 0
        self._status: Object = manifest.get("status") or {}
        self._status_at = 0.0
        study, summary, status = experiment.study, read_study_summary(manifest), read_study_status(manifest)
        if summary:
            parallel, max_trials, max_failed = summary.limits
            study = replace(study, parallel=parallel, max_trials=max_trials, max_failed=max_failed)
        self._stored: object = summary and (summary.limits, summary.status)
        self._announced_end = status.end
        self._key = study.namespace, study.name
        self.progress = Progress(study, status, (each.trial for each in stored), memo.next_number)
        self._suggester = Suggester(self.progress)
        if not summary and status.end and status.end.reason == MAX_TRIALS_REACHED:
            # It may have been extended since Katib ended it.
            self.progress.handle(Edited(limits_of(study)), time.time())
        for each in stored:
            if not each.trial.state.finished or self._has_job_left(each):
                self._add_trial_reconciler(each)

    def desired_state(self, trial: Trial) -> DesiredState:
        """Return whether a trial's job should run, be suspended or be cancelled."""
        return self.progress.desired_state(trial, is_cancelled(self.manifest))

    @property
    def is_forced(self) -> bool:
        """Whether the Experiment was cancelled with no grace period."""
        return annotations_of(self.manifest).get(k8s_names.CANCEL) == "force"

    def wake(self) -> None:
        """Queue a reconcile of this Experiment."""
        self._context.wake_study(self._key)

    def forget(self, uid: str) -> None:
        """Stop counting a Trial that has been deleted, as a new leader would not count it either."""
        if (number := self._numbers.pop(uid, None)) is not None:
            self._deleted.add(number)
            if (reconciler := self.trials.get(uid)) and not reconciler.done:
                reconciler.abandon()
                self._emit_event("TrialDeleted", f"{reconciler.name} was deleted, and counts no more")
            self.wake()

    def abandon(self) -> None:
        """Stop the reconcilers of all its trials, and leave their jobs as they are."""
        for each in self.trials.values():
            each.abandon()

    def end_trace(self) -> None:
        """Send the span of a study that has been deleted before its end."""
        if self.progress.study.trace.sampled and not self._announced_end:
            span = study_span(self.progress.view())
            self._context.send_span(span if span.end else end_as_cancelled(span, time.time(), "the study was deleted"))

    async def reconcile(self, manifest: Object) -> float | None:
        """Apply the manifest, create the Trials that are due and write the status.

        Return the seconds until the next reconcile is needed even if nothing changes, or None.
        """
        was, self.manifest = self._trial_inputs(), manifest
        self._collect_ended_trials()
        self._apply_manifest(time.time())
        async for prerequisite, state in self._context.prerequisites.ends(manifest, self.progress.status.awaited):
            self.progress.handle(PrerequisiteEnded(prerequisite, state), time.time())
        stall = self._spec_error
        try:
            if not stall:
                await self._begin_trials()
        except StalledError as error:
            stall = error.reason
        finally:
            if was != self._trial_inputs() or self._stored != self._own_state():
                for each in self.trials.values():
                    each.wake()
        pause = await self._write_status(stall or next((t.stall for t in self.trials.values() if t.stall), None))
        if self.progress.status.awaited and not self.progress.status.end:
            return POLL_SECONDS
        return pause or (RETRY_SECONDS if stall and not self._spec_error else None)

    async def _call_hooks(self) -> bool:
        """Make the pods of the ended study's hooks, unless that has been done. Return whether it is done with."""
        if self._memo.hooks_called or not hooks_of(self.manifest).kinds or self.template.kind != "TrainJob":
            return True
        context, study = self._context, self.progress.study
        try:
            metadata = {"name": study.name, "namespace": study.namespace}
            workload = context.read_train_job(self.template.spec | {"metadata": metadata})
        except ShunterError as error:
            self._emit_event("HookNotCalled", f"cannot make the pods of its hooks: {error}", warning=True)
            return True
        is_done = await hooks.call_hooks(context.api, context.recorder, self.manifest, workload, self.progress.view())
        self._memo = replace(self._memo, hooks_called=is_done)
        return is_done

    def _collect_ended_trials(self) -> None:
        """Drop the trials that are done or deleted, and emit an Event for each of the first few that failed."""
        for uid in [uid for uid, each in self.trials.items() if each.done]:
            self.trials.pop(uid).abandon()
        if self._deleted:
            self._rebuild(each for each in self.progress.trials.values() if each.number not in self._deleted)
            self._deleted.clear()
        for trial in self.progress.take_changes():
            failed = trial.state in (TrialState.FAILED, TrialState.METRICS_UNAVAILABLE)
            if failed and self._failures_announced < _MOST_FAILURE_EVENTS:
                self._failures_announced += 1
                self._emit_event("TrialFailed", f"{trial.name}: {trial.message}", warning=True)

    def _apply_manifest(self, now: float) -> None:
        """Read the spec if it has changed, and give its limits and its cancel and suspend annotations to `Progress`."""
        manifest = self.manifest
        if self._read_generation != manifest["metadata"]["generation"]:
            self._read_generation = manifest["metadata"]["generation"]
            try:
                if validation.digest_of(manifest) != self._memo.digest:
                    message = "only its three counts may change once it has begun; undo the edit"
                    raise StalledError("SpecChanged", message)
                self._experiment, self._spec_error = validation.read(manifest, self._memo.template), None
            except StalledError as error:
                self._spec_error = error.reason
        asked, limits = annotations_of(manifest), limits_of(self._experiment.study)
        extension, is_suspended = asked.get(k8s_names.ASKED, ""), asked.get(k8s_names.SUSPEND) == "true"
        # Each trial's reconcile stops its own job, so that a write which fails is tried again.
        self.progress.handle(Declared(limits, extension, is_cancelled(manifest), is_suspended), now)

    async def _begin_trials(self) -> None:
        """Create Trials while the study wants more, up to a bound for one reconcile."""
        api, progress = self._context.api, self.progress
        if progress.trials_wanted() and not self._stored:
            await self._write_status(None)  # So that its memo is older than any trial.
        if progress.trials_wanted() and not self._has_claim:
            await _ensure_checkpoint_claim(api, self.manifest, progress.study)
            self._has_claim = True
        for _ in range(_TRIALS_PER_RECONCILE):
            if not self._uncreated and self.progress.trials_wanted():
                name = progress.study.trial_name(self.progress.next_number)
                if self._context.trials.get(progress.study.namespace, name):
                    await self._adopt(name)
                    continue
                self._uncreated = await self._suggester.begin_trial()
            if not self._uncreated:
                return
            await self._create_trial(self._uncreated)
        self.wake()

    async def _create_trial(self, trial: Trial) -> None:
        """Create a trial's Trial object, or raise StalledError.

        After a temporary error the same trial is tried again. If a Trial of that name exists already, it is adopted.
        """
        try:
            job = render(self.template, self.progress.study, trial)
        except InvalidInputError:
            job = None  # The trial fails, and says why, when its job is to be made.
        body = trial_object(self._experiment, trial, job, self.manifest)
        try:
            head = validation.head_of(await self._context.api.create(names.TRIAL, body))
        except ApiError as error:
            exists = error.reason in ("AlreadyExists", OUTCOME_UNKNOWN)
            stall = StalledError("TrialNotCreated", f"cannot create the Trial {trial.name}: {error}")
            if not (exists or error.is_refusal or error.status == 404):
                raise stall from None
            self._uncreated = None
            self._rebuild(each for each in self.progress.trials.values() if each.number != trial.number)
            self.progress.next_number = trial.number
            if not exists:
                raise stall from None
            await self._adopt(trial.name)
            if error.reason == OUTCOME_UNKNOWN and self.progress.next_number == trial.number:
                raise stall from None
        else:
            self._uncreated = None
            self._add_trial_reconciler(StoredTrial(trial, head, None)).may_have_a_job = False

    async def _adopt(self, name: str) -> None:
        """Take over the Trial that has the next trial's name, or raise StalledError if it is another's.

        It is this Experiment's own if the answer to its creation was lost.
        """
        study = self.progress.study
        if (there := await self._context.api.get(names.TRIAL, study.namespace, name)) is None:
            return
        found = validation.parse_trials([there], study) if is_owned_by(there, self.manifest) else []
        if not found or found[0].trial.number != self.progress.next_number:
            message = f"the Trial {name} exists, and is not this Experiment's; it waits until that is deleted"
            raise StalledError("NameTaken", message)
        self._rebuild([*self.progress.trials.values(), found[0].trial])
        self._add_trial_reconciler(found[0])

    async def _write_status(self, stall: Reason | None) -> float | None:
        """Write the Experiment's status and emit its Events, or return the seconds to wait if that is not urgent."""
        progress, own_state = self.progress, self._own_state()
        end = progress.status.end
        if end and any(t.trial.state.finished and not t.store.trial.state.finished for t in self.trials.values()):
            return None  # Whoever sees the end may read the Trials next.
        is_over = bool(end) and not (self.trials or self._uncreated)
        is_settled = is_over and await self._call_hooks()
        urgent = is_settled or own_state != self._stored or stall != self._stall or (end and not progress.unfinished)
        if not urgent and (left := self._status_at + _STATUS_SECONDS - time.monotonic()) > 0:
            return left
        memo = replace(self._memo, next_number=progress.next_number, settled=self._read_generation if is_settled else 0)
        view = progress.view()
        status = with_memo(with_stall(experiment_status(progress, self._status), stall, self._status), memo)
        if status != self._status:
            await self._context.api.write_status(names.EXPERIMENT, self.manifest, status)
            self._status, self._status_at = status, time.monotonic()
        if not self._stored:
            self._emit_event("Started", f"Shunter runs it with {progress.study.algorithm.name}")
        if stall and stall != self._stall:
            self._emit_event(stall.code, stall.message, warning=True)
        if end and end != self._announced_end:
            self._emit_event(end.reason, end.message, warning=end.state is JobState.FAILED)
            self._context.metrics.study_ended(end.state)
            if progress.study.trace.sampled:
                self._context.send_span(study_span(view))
        elif self._announced_end and not end:
            self._emit_event("Extended", "it has room for more trials, and goes on")
        self._stored, self._stall, self._announced_end, self.settled = own_state, stall, end, is_settled
        return hooks.RETRY_SECONDS if is_over and not is_settled else None

    def _trial_inputs(self) -> object:
        """Return the study's state that its trials act on, so that a change of it can wake them."""
        return self.progress.status, annotations_of(self.manifest).get(k8s_names.CANCEL)

    def _own_state(self) -> object:
        """Return the study's limits and status, which cannot be rebuilt from its Trials and so are stored at once."""
        return limits_of(self.progress.study), self.progress.status

    def _rebuild(self, trials: Iterable[Trial]) -> None:
        """Replace the `Progress` with one that has just these trials. No trial's number is used again."""
        self.progress = Progress(self.progress.study, self.progress.status, trials, self.progress.next_number)
        self._suggester = Suggester(self.progress)

    def _add_trial_reconciler(self, stored: StoredTrial) -> TrialReconciler:
        """Create, register and wake the reconciler of a Trial."""
        reconciler = TrialReconciler(self._context, self, stored)
        self.trials[reconciler.uid], self._numbers[reconciler.uid] = reconciler, reconciler.number
        self._context.register_trial(reconciler.uid, reconciler.name, self._key)
        reconciler.wake()
        return reconciler

    def _has_job_left(self, stored: StoredTrial) -> bool:
        """Return whether an ended trial still has a job that must be stopped or deleted."""
        job = self.kind.watch.get(self.progress.study.namespace, stored.trial.name)
        return job is not None and not (self.template.retain and self._context.kinds.is_over(self.kind, job))

    def _emit_event(self, reason: str, message: str, warning: bool = False) -> None:
        """Emit a Kubernetes Event about the Experiment."""
        self._context.recorder.emit(self.manifest, reason, message, warning)


async def _ensure_checkpoint_claim(api: Api, experiment: Object, study: Study) -> None:
    """Create the volume claim through which pbt's trials hand their checkpoints on, unless it exists.

    Raise StalledError if it cannot be made, or belongs to an earlier Experiment.
    """
    if not hands_over_checkpoints(study.algorithm):
        return
    name = names.claim_name(study.name)
    metadata = {"namespace": study.namespace, "name": name, "labels": {names.EXPERIMENT_LABEL: study.name}}
    claim = {
        "metadata": metadata | {"ownerReferences": [reference_to(experiment)]},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": _CLAIM_SIZE}}},
    }
    try:
        there = await api.get(VOLUME_CLAIM, study.namespace, name) or await api.create(VOLUME_CLAIM, claim)
    except ApiError as error:
        raise StalledError("NoClaim", f"cannot provide the claim {name} for its checkpoints: {error}") from None
    uid = experiment["metadata"]["uid"]
    if (there["metadata"].get("annotations") or {}).get(names.KEPT_FROM, uid) != uid:
        fix = "give this one another name, or delete the claim"
        raise StalledError("NameTaken", f"the claim {name} holds the checkpoints of a deleted Experiment; {fix}")
    had_an_experiment = any(each["kind"] == "Experiment" for each in there["metadata"].get("ownerReferences") or ())
    if "deletionTimestamp" in there["metadata"] or (had_an_experiment and not is_owned_by(there, experiment)):
        raise StalledError("NameTaken", f"the claim {name} of an earlier Experiment has yet to be deleted")
