"""The controller of Experiments and Trials. Only the studies that have work left are held in memory."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry

from shunter.core.tuning.events import Edited
from shunter.core.tuning.progress import CANCELLED, MAX_TRIALS_REACHED, Progress
from shunter.install.db_manager import POD_IP
from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import ApiError
from shunter.kube.objects import KATIB_FINALIZERS, version_of, without_finalizers
from shunter.kube.record import annotations_of
from shunter.kube.upstream_controllers import KATIB, UpstreamControllers
from shunter.kube.workqueue import WorkQueue
from shunter.manifests.k8s.names import ASKED
from shunter.manifests.katib.experiment_status import (
    experiment_status,
    listed_view,
    read_study_status,
    read_study_summary,
)
from shunter.manifests.katib.names import EXPERIMENT, TRIAL
from shunter.manifests.katib.study import read_stored_study
from shunter.manifests.parsing.paths import at
from shunter.model.errors import ShunterError
from shunter.model.job import TRAIN_JOB
from shunter.model.state import JobState
from shunter.model.studies.trials import TrialState
from shunter.model.views import Reason, Span
from shunter.model.workloads import ApiKind, Object
from shunter.operator.event_recorder import EventRecorder
from shunter.operator.jobs.interface import JobAdapter, OperatorContext
from shunter.operator.jobs.memo import Memo
from shunter.operator.leader.prerequisites import PrerequisiteWatch
from shunter.operator.leader.tracker import JobTracker
from shunter.operator.logging import log_context
from shunter.operator.studies import validation
from shunter.operator.studies.context import StudyContext
from shunter.operator.studies.db_manager import AuthorizedTrials, maintain_endpoint_slice
from shunter.operator.studies.experiment import RETRY_SECONDS, ExperimentReconciler, is_cancelled
from shunter.operator.studies.job_kinds import JobKinds, StalledError
from shunter.operator.studies.statuses import ExperimentMemo, read_memo, with_memo, with_stall
from shunter.operator.studies.trial.pods import TrialPodIndex
from shunter.operator.studies.trial.reconciler import TrialReconciler
from shunter.telemetry.study_metrics import StudyMetrics

_Key = tuple[str, str]
_log = logging.getLogger(__name__)
_STUDY_WORKERS, _TRIAL_WORKERS = 8, 32
_REREAD_SECONDS = 30
_MOST_COUNTED = 10**9
"""The largest count that is exported. A status can be edited, and a count too large for a float fails scrapes."""


class StudyController:
    """Watches Experiments and Trials, and runs a reconciler for each that has work left."""

    def __init__(
        self,
        operator: OperatorContext,
        tracker: JobTracker,
        prerequisites: PrerequisiteWatch,
        upstream: UpstreamControllers,
        upstream_for: Callable[[JobAdapter, Object], str | None],
        recorder: EventRecorder,
        registry: CollectorRegistry,
        send_span: Callable[[Span], None],
    ) -> None:
        self._operator, self._api, self._upstream, self._recorder = operator, operator.api, upstream, recorder
        self._reconcilers: dict[_Key, ExperimentReconciler] = {}
        """The Experiments that have work left."""
        self._dormant: dict[_Key, tuple[JobState, Mapping[TrialState, int]]] = {}
        """The state and the trial counts of the other Experiments, for the metrics."""
        self._unread: set[_Key] = set()
        """The Experiments that have changed and have not been loaded since."""
        self._study_of: dict[str, _Key] = {}
        self._uids_by_name: dict[str, set[str]] = {}
        """The uids of the Trials that have work left, by name. Names need differ only within a namespace."""
        self._studies = WorkQueue[_Key](self._reconcile_experiment, _STUDY_WORKERS)
        self._trials = WorkQueue[str](self._reconcile_trial, _TRIAL_WORKERS)
        self._finalizers = WorkQueue[tuple[ApiKind, str, str]](self._release_finalizer, 2)
        self._experiments = operator.watches.add(EXPERIMENT, self._on_experiment, required=False)
        self._context = StudyContext(
            self._api,
            JobKinds(operator, tracker, upstream_for, self._on_job),
            TrialPodIndex(self._api, operator.pods, self._wake_trial),
            operator.watches.add(TRIAL, self._on_trial, required=False, keep=validation.head_of),
            recorder,
            StudyMetrics(registry, self._states_and_counts),
            send_span,
            self._studies.add,
            self._trials.add,
            self._register_trial,
            prerequisites,
            lambda job: tracker.adapters[TRAIN_JOB].read(job, Memo()),
        )

    async def run(self) -> None:
        """Run the work queues and the DB manager until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for part in (self._studies, self._trials, self._finalizers, self._context.pods):
                tasks.create_task(part.run())
            if self._operator.options.db_manager_bind:
                await self._serve_db_manager()

    def wake_all(self) -> None:
        """Queue every Experiment and Trial again, as is needed when Katib's controller has come or gone."""
        for manifest in self._experiments.objects.values():
            self._on_experiment(None, manifest)
        for manifest in self._context.trials.objects.values():
            self._on_trial(None, manifest)

    async def _serve_db_manager(self) -> None:
        """Serve the DB manager, and keep its Service pointing at this pod, until cancelled."""
        options = self._operator.options
        if lack := validation.why_no_db_manager(options):
            _log.warning("cannot serve the DB manager: %s", lack)
            return
        from shunter.collectors.katib_grpc import serving  # It brings gRPC.

        callers = AuthorizedTrials(self._trials_named, lambda: bool(self._unread), self._operator.pods)
        async with serving(options.db_manager_bind, callers) as port:
            if ip := os.environ.get(POD_IP):
                await maintain_endpoint_slice(self._api, options.system_namespace, ip, port)
            await asyncio.Future()

    async def _reconcile_experiment(self, key: _Key) -> None:
        """Reconcile one Experiment, loading it first if need be, or drop it if it is deleted or is Katib's to run."""
        manifest, reconciler = self._experiments.get(*key), self._reconcilers.get(key)
        upstream_owner = self._upstream.owner_of(KATIB)
        is_deleted = manifest is None or "deletionTimestamp" in manifest["metadata"]
        if reconciler and is_deleted:
            reconciler.end_trace()
        if manifest is None or is_deleted or upstream_owner:
            self._drop(key)
            self._unread.discard(key)
            if manifest and upstream_owner and _has_work_left(manifest):
                self._recorder.emit(manifest, "LeftAlone", f"Shunter leaves it alone: {upstream_owner}", warning=True)
            return
        if reconciler and not _still_applies(reconciler, manifest):
            self._drop(key)
        with log_context(job=key[1], namespace=key[0], framework=KATIB):
            reconciler = self._reconcilers.get(key) or await self._load(key, manifest)
            self._unread.discard(key)
            if reconciler:
                await self._run_reconciler(key, reconciler)

    async def _run_reconciler(self, key: _Key, reconciler: ExperimentReconciler) -> None:
        """Run an Experiment's reconciler on the newest manifest, and then drop it if it is done, or queue it again."""
        cached = self._experiments.get(*key)
        is_same = cached and cached["metadata"]["uid"] == reconciler.manifest["metadata"]["uid"]
        manifest = max(cached, reconciler.manifest, key=version_of) if cached and is_same else reconciler.manifest
        pause = await reconciler.reconcile(manifest)
        if reconciler.settled:
            self._drop(key)
            self._dormant[key] = (view := reconciler.progress.view()).state, view.counts
        elif pause:
            self._studies.add_after(key, pause)

    async def _load(self, key: _Key, cached: Object) -> ExperimentReconciler | None:
        """Return a new reconciler for an Experiment, or None if it has no work left or cannot be run just now."""
        manifest: Object | None = cached
        try:
            if _has_work_left(cached) or key in self._dormant:
                # The cache may not show the last status that was written.
                manifest = await self._api.get(EXPERIMENT, *key)
            if manifest is None:
                return None
            view = listed_view(manifest, read_stored_study(manifest))
        except ApiError:
            raise
        except ShunterError as error:
            self._recorder.emit(cached, "LeftAlone", f"Shunter leaves it alone: {error}", warning=True)
            return None
        self._dormant[key] = view.state, {state: n for state, n in view.counts.items() if 0 < n <= _MOST_COUNTED}
        if "deletionTimestamp" in manifest["metadata"] or not _has_work_left(manifest):
            return None
        try:
            reconciler = self._reconcilers[key] = await self._build_reconciler(manifest)
        except ShunterError as error:
            if isinstance(error, ApiError) and not (error.is_refusal or error.status == 404):
                raise
            stall = error if isinstance(error, StalledError) else StalledError("NotReadable", str(error))
            await _report_stalled(self._api, self._recorder, manifest, stall.reason)
            age = time.time() - view.created_at
            self._studies.add_after(key, min(max(RETRY_SECONDS, age / 4), _REREAD_SECONDS))
            return None
        self._context.pods.add_namespace(key[0])
        return reconciler

    async def _build_reconciler(self, manifest: Object) -> ExperimentReconciler:
        """Fetch an Experiment's Trials and template, check that it can run, and return its reconciler."""
        memo = read_memo(manifest)
        stored = await validation.fetch_trials(self._api, manifest, read_stored_study(manifest))
        if not (stored and memo.digest):
            template = await validation.fetch_template(self._api, manifest)
            memo = ExperimentMemo(validation.digest_of(manifest), template, memo.next_number, memo.hooks_called)
        experiment = validation.read(manifest, memo.template)
        validation.check_prerequisites(experiment.study, self._operator.options)
        kind = await self._context.kinds.find(experiment.template.api_version, experiment.template.kind)
        return ExperimentReconciler(self._context, manifest, experiment, kind, memo, stored)

    def _drop(self, key: _Key) -> None:
        """Forget an Experiment, and stop the reconcilers of its trials."""
        self._dormant.pop(key, None)
        if reconciler := self._reconcilers.pop(key, None):
            reconciler.abandon()
            self._context.pods.remove_namespace(key[0])
            for each in reconciler.trials.values():
                self._unregister_trial(each.uid, each.name)

    async def _reconcile_trial(self, uid: str) -> None:
        """Reconcile the Trial with this uid, and forget it if it turns out to be deleted."""
        study = self._reconcilers.get(self._study_of.get(uid, ("", "")))
        if study is None or (trial := study.trials.get(uid)) is None:
            return
        namespace = study.progress.study.namespace
        try:
            with log_context(job=trial.name, namespace=namespace, framework=TRIAL.framework):
                pause = None if trial.done else await trial.reconcile()
        except ApiError as error:
            if error.status not in (404, 422) or await self._trial_exists(namespace, trial):
                raise
            study.forget(uid)
            pause = None
        if trial.done:
            self._unregister_trial(uid, trial.name)
            study.wake()
        elif pause:
            self._trials.add_after(uid, pause)

    async def _trial_exists(self, namespace: str, trial: TrialReconciler) -> bool:
        """Ask the API server whether this very Trial still exists."""
        there = await self._api.get(TRIAL, namespace, trial.name)
        return there is not None and there["metadata"]["uid"] == trial.uid

    async def _release_finalizer(self, key: tuple[ApiKind, str, str]) -> None:
        """Remove Katib's finalizer from a deleted object, which with Katib's controller gone would stay for ever."""
        if self._upstream.owner_of(KATIB) or (found := await self._api.get(*key)) is None:
            return
        if "deletionTimestamp" in found["metadata"] and (patch := without_finalizers(found, KATIB_FINALIZERS)):
            await self._api.patch(*key, patch)

    def _on_experiment(self, old: Object | None, new: Object | None) -> None:
        """Queue an Experiment that is new or deleted, or whose spec or annotations have changed."""
        if old and new and _user_input(old) == _user_input(new):
            return
        metadata = (new or old or {})["metadata"]
        key = metadata["namespace"], metadata["name"]
        if new and key not in self._reconcilers:
            self._unread.add(key)
        if new and "deletionTimestamp" in metadata:
            self._finalizers.add((EXPERIMENT, *key))
        self._studies.add(key)

    def _on_trial(self, old: Object | None, new: Object | None) -> None:
        """Handle a Trial's deletion, so that its study counts it no more.

        It also has Katib's finalizer removed from the Trial.
        """
        metadata = (new or old or {})["metadata"]
        if new and "deletionTimestamp" not in metadata:
            return
        if new:
            self._finalizers.add((TRIAL, metadata["namespace"], metadata["name"]))
        # A Trial's name is its study's and a suffix: our number, or Katib's letters.
        if study := self._reconcilers.get((metadata["namespace"], metadata["name"].rpartition("-")[0])):
            study.forget(metadata["uid"])
            study.wake()  # It may have been waiting for the name.
        self._unregister_trial(metadata["uid"], metadata["name"])

    def _on_job(self, old: Object | None, new: Object | None) -> None:
        """Give a changed job to the Trial that owns it, and wake that Trial."""
        job = new or old or {}
        for owner in job["metadata"].get("ownerReferences") or ():
            if (trial := self._trial(owner["uid"])) and trial.job.accept(job):
                trial.wake()

    def _wake_trial(self, uid: str) -> None:
        """Queue a reconcile of the Trial, if it has work left."""
        if uid in self._study_of:
            self._trials.add(uid)

    def _register_trial(self, uid: str, name: str, study: _Key) -> None:
        """Index a Trial that has work left by its uid and by its name."""
        self._study_of[uid] = study
        self._uids_by_name.setdefault(name, set()).add(uid)

    def _unregister_trial(self, uid: str, name: str) -> None:
        """Remove a Trial from the indexes."""
        if self._study_of.pop(uid, None):
            self._uids_by_name[name].remove(uid)
            if not self._uids_by_name[name]:
                del self._uids_by_name[name]

    def _trial(self, uid: str) -> TrialReconciler | None:
        """Return the reconciler of the Trial with this uid, if it has one."""
        study = self._reconcilers.get(self._study_of.get(uid, ("", "")))
        return study.trials.get(uid) if study else None

    def _trials_named(self, name: str) -> Iterator[TrialReconciler]:
        """Yield the reconcilers of the Trials with this name, in any namespace."""
        return filter(None, map(self._trial, self._uids_by_name.get(name, ())))

    def _states_and_counts(self) -> Iterator[tuple[JobState, Mapping[TrialState, int]]]:
        """Yield each Experiment's state and trial counts, for the metrics."""
        yield from (each for key, each in self._dormant.items() if key not in self._reconcilers)
        views = (each.progress.view() for each in self._reconcilers.values())
        yield from ((view.state, view.counts) for view in views)


def _still_applies(reconciler: ExperimentReconciler, manifest: Object) -> bool:
    """Return whether a reconciler can go on with this manifest, or must be built anew.

    Until an Experiment has a trial, all of its spec may be mended.
    """
    was, now = reconciler.manifest["metadata"], manifest["metadata"]
    if was["uid"] != now["uid"]:
        return version_of(manifest) < version_of(reconciler.manifest)
    return bool(reconciler.progress.trials) or now["generation"] <= was["generation"]


def _user_input(manifest: Object) -> tuple[object, ...]:
    """Return the parts of a manifest that change when a user edits or deletes it, and not with its status."""
    metadata = manifest["metadata"]
    return metadata["generation"], metadata.get("deletionTimestamp"), annotations_of(manifest)


def _has_work_left(manifest: Object) -> bool:
    """Return whether an Experiment needs a reconciler: it has not ended, is being extended, or has trials to tidy."""
    end = read_study_status(manifest).end
    if end is None:
        return True
    if standing := read_study_summary(manifest):
        # A study that broke off may be extended with the limits that it had, so only this annotation shows the request.
        if annotations_of(manifest).get(ASKED, "") not in ("", standing.status.extension):
            return True
        is_resumed = end.reason == CANCELLED and not is_cancelled(manifest)
        is_resumed = is_resumed and at(manifest, ("spec", "resumePolicy")) in ("LongRunning", "FromVolume")
        return is_resumed or bool(read_memo(manifest).settled != manifest["metadata"]["generation"])
    study = read_stored_study(manifest)
    view = listed_view(manifest, study)
    has_room = study.max_trials is None or study.max_trials > sum(view.counts.values())
    return bool(view.active_trials) or (study.resumable and has_room and end.reason == MAX_TRIALS_REACHED)


async def _report_stalled(api: Api, recorder: EventRecorder, manifest: Object, stall: Reason) -> None:
    """Write into an Experiment's status why it cannot run, and emit that as an Event.

    If it is cancelled and has never had a trial, it is ended instead.
    """
    earlier = manifest.get("status") or {}
    if is_cancelled(manifest) and not earlier.get("trials"):
        progress = Progress(read_stored_study(manifest), read_study_status(manifest))
        progress.handle(Edited(cancelled=True), time.time())
        status = with_memo(
            experiment_status(progress, earlier), ExperimentMemo(settled=manifest["metadata"]["generation"])
        )
    else:
        status = with_stall(earlier, stall, earlier)
    if status != earlier:
        await api.write_status(EXPERIMENT, manifest, status)
        recorder.emit(manifest, stall.code, stall.message, warning=True)
