"""Tracks the leader's jobs, and tells the core what has changed in the cluster.

A watch wakes a job's key, and one `_sync` takes in all that was woken. The core answers with transitions, which are
added to the `TrackedJob`. The job is then queued for `reconciler`, which writes them.

All of it runs on the event loop and awaits nothing, so there is one writer and no lock.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from shunter.core.control import events
from shunter.core.control.actions import Record
from shunter.kube.objects import version_of
from shunter.kube.pods.cache import owners_of
from shunter.kube.record import FORMAT, JobRecord, NewerRecordError, annotations_of, read_record
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.settings import references_of
from shunter.model.errors import InvalidInputError, ShunterError
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.transitions import Intent, Prerequisite
from shunter.model.views import Reason
from shunter.model.workloads import Object, Workload
from shunter.operator.jobs.interface import JobAdapter, JobKey, OperatorContext, TrackedJob, places_on_lost_nodes
from shunter.operator.jobs.memo import Memo
from shunter.operator.leader.defaults import JobDefaults
from shunter.operator.leader.pod_usage import PodUsage
from shunter.operator.leader.scheduler import Scheduler

_log = logging.getLogger(__name__)
_MOST_ROUNDS = 8
_RETRY_SECONDS = 1
_TURN_SECONDS = 2
"""How long later jobs wait for an earlier one's dry run, so that they join their queues in order."""


class TrackerHooks(NamedTuple):
    """What the tracker needs from the rest of the leader."""

    defaults: JobDefaults
    upstream_for: Callable[[JobAdapter, Object], str | None]
    """Describes the upstream controller that runs this object, or returns None."""
    cluster_changes: Callable[[], Iterable[events.Event]]
    """Returns the events for the nodes and queues that have changed since the last call."""
    enqueue: Callable[[JobKey], None]
    """Queues the job for the reconciler."""
    on_deleted: Callable[[JobRecord, int], None]
    """It is given a deleted job's record, and how many of its transitions were never committed."""
    is_deactivated: Callable[[Object], bool]
    on_untracked: Callable[[TrackedJob], None]


class JobTracker:
    """Holds every job that the leader knows, and turns changes in the cluster into events for the core."""

    def __init__(self, context: OperatorContext, pod_usage: PodUsage, hooks: TrackerHooks) -> None:
        self.adapters: dict[str, JobAdapter] = {}
        self.jobs: dict[JobKey, TrackedJob] = {}
        self.refused: dict[JobKey, Reason] = {}
        """Why an object is not queued, or why a change to a job is not taken."""
        self._by_uid: dict[str, TrackedJob] = {}
        self._left_alone: dict[JobKey, str] = {}
        """The objects that another controller or a newer Shunter runs, each with the explanation."""
        self._arrivals: dict[JobKey, tuple[Workload, float]] = {}
        """The new jobs that wait for a dry run, or behind one that does, each with when it stops holding others up."""
        self._hooks, self._recorder = hooks, context.recorder
        self.pod_usage = pod_usage
        self._woken: dict[JobKey, None] = {}
        self._sync_pending = True
        """Whether a sync is on its way, or the caches have yet to fill."""
        self._next_sync: asyncio.Handle | None = None
        self.scheduler = Scheduler(self._by_uid, context.metrics, self._on_record)
        context.pods.listen(self._pod_changed)

    def wake(self, key: JobKey) -> None:
        """Have the next sync look at this job."""
        self._woken[key] = None
        self.sync_soon()

    def wake_owners(self, old: Object | None, new: Object | None, *, owned_changed: bool = False) -> None:
        """Wake the jobs that own an object that has changed.

        With `owned_changed`, they also check the objects that their pods need, such as a Service, again.
        """
        for child in filter(None, (old, new)):
            for tracked in self.jobs_of(child):
                tracked.owned_changed |= owned_changed
                self.wake(tracked.key)

    def jobs_of(self, child: Object) -> list[TrackedJob]:
        """Return the tracked jobs that own this object."""
        owners = filter(None, map(self._by_uid.get, owners_of(child)))
        return [each for each in owners if child["metadata"].get("namespace") in (None, each.key.namespace)]

    def report_pod(self, pod_uid: str) -> None:
        """Tell the core at once what room this pod holds."""
        for news in self.pod_usage.room_changes(only=pod_uid):
            self.scheduler.apply(news)

    def wake_unqueued(self) -> None:
        """Wake the objects that were refused or left alone, since what kept them out may have changed."""
        for key in (*self.refused, *self._left_alone):
            self.wake(key)

    def wake_jobs_on(self, nodes: set[str]) -> None:
        """Wake the jobs that have pods on these nodes."""
        for tracked in self.jobs.values() if nodes else ():
            if places_on_lost_nodes(tracked.status, nodes):
                self.wake(tracked.key)

    def recount_namespace(self, namespace: str) -> None:
        """Have the unfinished jobs of a namespace, or of all if it is empty, counted again with new pod defaults."""
        for key, tracked in self.jobs.items():
            if namespace in ("", key.namespace) and not tracked.status.state.finished:
                tracked.amended = True
                self.wake(key)

    def recount_job(self, key: JobKey) -> None:
        """Wake a job whose pods may have to be counted differently."""
        if tracked := self.jobs.get(key):
            tracked.amended = True
        self.wake(key)

    def wake_all(self) -> None:
        self._woken |= dict.fromkeys(self.jobs)
        self.wake_unqueued()
        self.sync_soon()

    def sync_soon(self) -> None:
        """Schedule a sync on the event loop, unless one is on its way."""
        if not self._sync_pending:
            self._sync_pending = True
            self._next_sync = asyncio.get_running_loop().call_soon(self._sync)

    def restore(self) -> None:
        """Track every job that has a stored record. Call it once the caches have filled, before the core starts."""
        for key in self._woken:
            self._run_guarded(key, self._restore)

    def recover(self) -> None:
        """Take in all that happened while no leader watched, and only then let the core decide."""
        self._sync(starting=True)
        self.scheduler.apply(events.Recover())

    def close(self) -> None:
        """Stop syncing, and stop the core's timer."""
        self._sync_pending = True
        if self._next_sync:
            self._next_sync.cancel()
        self.scheduler.close()

    def _restore(self, key: JobKey) -> None:
        """Track one job from its stored record, if it has one and is ours to run."""
        adapter = self.adapters[key.framework]
        manifest = adapter.find(key)
        if manifest is not None and not self._hooks.upstream_for(adapter, manifest):
            record = read_record(manifest, adapter.uid(manifest))
            if record and (record.job.namespace, record.job.framework) == (key.namespace, key.framework):
                self._track(TrackedJob(key, manifest, None, record, record.status(), memo=Memo.from_record(record)))

    def _sync(self, *, starting: bool = False) -> None:
        """Tell the core of all that has changed, and queue the woken jobs for the reconciler.

        The order matters: nodes and queues, then deleted and edited objects, jobs found running, what pods have done,
        and last the users' requests and new jobs. So nothing is admitted to room that only seems free.
        """
        keys, self._woken = list(self._woken), {}
        try:
            for event in self._hooks.cluster_changes():
                self.scheduler.apply(event)
            gone = [uid for key in keys if (uid := self._run_guarded(key, self._refresh))]
            self._adopt_running_jobs(keys, starting=starting)
            self._observe(keys, [events.Forget(uid) for uid in gone])
            for key in keys:
                self._run_guarded(key, self._apply_requests if key in self.jobs else self._submit_if_due)
            keys += self._submit_arrivals()
            keys.extend(self._observe_until_settled())
        except ShunterError:
            for key in keys:
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.wake, key)
        finally:
            self._sync_pending = False
        for key in dict.fromkeys(keys):
            if key in self.jobs or key in self.refused:
                self._hooks.enqueue(key)
        if self._woken:
            self.sync_soon()

    def _run_guarded(self, key: JobKey, work: Callable[[JobKey], str | None]) -> str | None:
        """Run `work` for one job, and turn an error into a refusal of that job, so that it stops no other."""
        try:
            return work(key)
        except NewerRecordError as error:
            # A refusal would have the adapter stop the job.
            self._leave_alone(key, str(error))
        except Exception as error:
            if not isinstance(error, ShunterError):
                _log.exception("cannot handle %s %s/%s", *key)
            self._refuse(key, error)
        return None

    def _refresh(self, key: JobKey) -> str | None:
        """Bring a tracked job's manifest and workload up to date from the cache.

        If the job is gone, or an upstream controller now runs it, stop tracking it and return its uid.
        """
        tracked, adapter = self.jobs.get(key), self.adapters[key.framework]
        if tracked is None:
            return None
        manifest = adapter.find(key)
        if manifest is None or adapter.uid(manifest) != tracked.job.uid or self._hooks.upstream_for(adapter, manifest):
            del self.jobs[key], self._by_uid[tracked.job.uid]
            self.refused.pop(key, None)
            tracked.gone = True
            self._hooks.on_untracked(tracked)
            if manifest is None or adapter.uid(manifest) != tracked.job.uid:
                self._hooks.on_deleted(tracked.record, len(tracked.uncommitted))
            self.pod_usage.claim(tracked.job.uid, frozenset())
            return tracked.job.uid
        if not _is_older(manifest, tracked.manifest):
            tracked.manifest = manifest
        source = tracked.source
        if source is None or adapter.kind == POD or _read_inputs(source) != _read_inputs(tracked.manifest):
            tracked.source = tracked.workload = None
            tracked.workload, tracked.source = adapter.read(tracked.manifest, tracked.memo), tracked.manifest
            tracked.amended = True
        return None

    def _adopt_running_jobs(self, keys: list[JobKey], *, starting: bool) -> None:
        """Book the jobs that another controller had started, as the leader starts or that controller goes away."""
        untracked = [key for key in keys if key not in self.jobs and (starting or key in self._left_alone)]
        for key in sorted(untracked, key=self._creation_order) if starting else untracked:
            self._run_guarded(key, lambda key: self._submit_if_due(key, running_only=True))

    def _observe_until_settled(self) -> Iterator[JobKey]:
        """Observe the jobs that this sync's own transitions have woken, for a few rounds, and yield their keys."""
        for _ in range(_MOST_ROUNDS):
            again, self._woken = list(self._woken), {}
            self._observe(again, [])
            yield from again
            if not self._woken:
                break

    def _submit_arrivals(self) -> list[JobKey]:
        """Submit, in order, the new jobs whose dry runs have been answered, and return their keys."""
        due = []
        for key, (workload, until) in self._arrivals.items():
            if self._hooks.defaults.has_dry_runs(key, workload):
                due.append(key)
            elif time.monotonic() < until:
                break
        for key in due:
            del self._arrivals[key]
            if key not in self.jobs:
                self._run_guarded(key, lambda key: self._submit_if_due(key, its_turn=True))
        return due

    def _submit_if_due(self, key: JobKey, *, running_only: bool = False, its_turn: bool = False) -> None:
        """Submit an object that is not tracked yet, unless it is over, is another controller's, or must wait its turn.

        With `running_only`, only a job that another controller had started is submitted. `its_turn` says that the job
        need not wait behind earlier arrivals.
        """
        adapter, hooks = self.adapters[key.framework], self._hooks
        manifest = adapter.find(key)
        if manifest is None or adapter.is_over(manifest) or names.SENDING in annotations_of(manifest):
            self.refused.pop(key, None)
            self._left_alone.pop(key, None)
            return
        if upstream_owner := hooks.upstream_for(adapter, manifest):
            self._leave_alone(key, upstream_owner)
            return
        nodes = adapter.running_nodes(manifest) if running_only else None
        if running_only and nodes is None:
            return
        if (record := read_record(manifest, adapter.uid(manifest))) and record.status().state.finished:
            self._left_alone.pop(key, None)
            self._restore(key)
            return
        memo = Memo()
        workload = adapter.read(manifest, memo)
        if workload.managed_by:
            self._leave_alone(key, f"it is managed by {workload.managed_by}")
            return
        is_ready = hooks.defaults.has_dry_runs(key, workload) and (its_turn or not self._arrivals)
        if is_ready or nodes is not None:
            self._submit(key, manifest, workload, memo, nodes)
        elif key not in self._arrivals:
            self._arrivals[key] = workload, time.monotonic() + _TURN_SECONDS
            asyncio.get_running_loop().call_later(_TURN_SECONDS, self.sync_soon)

    def _submit(
        self, key: JobKey, manifest: Object, workload: Workload, memo: Memo, on: tuple[str, ...] | None
    ) -> None:
        """Track a new job and hand it to the core: to be queued, or as running already `on` these nodes."""
        job = self._hooks.defaults.job_to_queue(workload)
        if on is None:
            self._hooks.defaults.check_new(workload, job)
        record = JobRecord(format=FORMAT, job=job)
        tracked = TrackedJob(key, manifest, workload, record, JobStatus(), memo=memo, source=manifest)
        held = self._user_wants_suspended(tracked) or names.CANCEL in annotations_of(manifest)
        paused = on is None and self._inherits_pause(tracked)
        after = self._prerequisites(key, manifest)
        self._track(tracked)
        try:
            self.scheduler.apply(events.Submit(job, held or paused, after) if on is None else events.Adopt(job, on))
        except ShunterError:
            del self.jobs[key], self._by_uid[job.uid]
            raise
        self.refused.pop(key, None)
        self._left_alone.pop(key, None)
        if held:
            memo.suspended = True
            self._apply_requests(key)

    def _prerequisites(self, key: JobKey, manifest: Object) -> tuple[Prerequisite, ...]:
        """Return what a new job is to run after. Raise for a job of another namespace, whose end it must not learn."""
        after = tuple(each.prerequisite for each in references_of(manifest))
        if any((other := self._by_uid.get(each.uid)) and other.key.namespace != key.namespace for each in after):
            raise InvalidInputError(f"{names.AFTER} must name jobs of its own namespace")
        return after

    def _apply_requests(self, key: JobKey) -> None:
        """Pass on to the core what the object now asks for: to be cancelled, suspended, amended or resumed."""
        tracked = self.jobs[key]
        uid, status, cancel = tracked.job.uid, tracked.status, annotations_of(tracked.manifest).get(names.CANCEL)
        if status.state.finished:
            return
        if cancel in ("true", "force"):
            if status.intent is not Intent.CANCEL:
                self.scheduler.apply(events.Cancel(uid))
            return
        if status.intent in (Intent.CANCEL, Intent.COMPLETE):
            return
        if self._user_wants_suspended(tracked):
            tracked.memo.suspended = True
            if status.state is not JobState.SUSPENDED and status.intent is not Intent.SUSPEND:
                self.scheduler.apply(events.Suspend(uid))
        if tracked.amended and tracked.workload and not tracked.status.state.finished:
            if not self._hooks.defaults.has_dry_runs(key, tracked.workload):
                return
            self._amend(tracked, tracked.workload)
        if tracked.memo.suspended and not self._user_wants_suspended(tracked):
            tracked.memo.suspended = False
            if not self._inherits_pause(tracked):
                self.scheduler.apply(events.Resume(uid))

    def _inherits_pause(self, tracked: TrackedJob) -> bool:
        """Tell whether the job was paused under Kueue.

        It is true only once, which the memo records. The reconciler then marks the job as `shunter suspend` would.
        """
        if tracked.memo.deactivated or not self._hooks.is_deactivated(tracked.manifest):
            return False
        tracked.memo.deactivated = True
        return True

    def _amend(self, tracked: TrackedJob, workload: Workload) -> None:
        """Send the core the job's edited request. An edit that is refused is tried again whenever the job is woken."""
        latest = self.scheduler.controller.job_as_amended(tracked.job.uid)
        edit = tracked.memo.priority
        edit = edit if edit and edit.applies_to(workload.job) else None
        if job := self._hooks.defaults.amendment(workload, latest, tracked.status.state.holds_room, edit):
            self.scheduler.apply(events.Amend(job))
            if not tracked.status.state.finished:
                tracked.record = replace(tracked.record, job=self.scheduler.controller.job(job.uid))
        tracked.amended = False
        self.refused.pop(tracked.key, None)

    def _user_wants_suspended(self, tracked: TrackedJob) -> bool:
        """Tell whether the user has suspended the job, by annotation or by the kind's own flag."""
        by_annotation = annotations_of(tracked.manifest).get(names.SUSPEND) == "true"
        return by_annotation or self.adapters[tracked.key.framework].is_suspended_by_user(tracked)

    def _observe(self, keys: list[JobKey], gone: list[events.Forget]) -> None:
        """Send the core what these jobs' pods have done, the deleted jobs, and changes in other pods' room.

        They go as one event, so that nothing is admitted to room that only seems free.
        """
        now, reports = time.time(), list[events.Report]()
        for tracked in filter(None, map(self.jobs.get, keys)):
            if tracked.status.state.has_processes:
                try:
                    reports += self.adapters[tracked.key.framework].observe(tracked, now)
                    reports += self.pod_usage.placement_corrections(tracked, now)
                except Exception:
                    _log.exception("cannot observe %s %s/%s", *tracked.key)
            else:
                tracked.claimed.clear()
                tracked.waiting_reasons.clear()
                tracked.deleted_pods.clear()
            self.pod_usage.claim(tracked.job.uid, frozenset(tracked.claimed.values()))
        reports.sort(key=lambda report: report.at if isinstance(report, events.StepReport) else 0)
        if news := (*reports, *gone, *self.pod_usage.room_changes()):
            self.scheduler.apply(events.Reports(news))

    def _on_record(self, action: Record) -> None:
        """Add a transition that the core has made to its job's record and status, and wake the job."""
        tracked = self._by_uid[action.job.uid]
        record = tracked.record if tracked.job is action.job else replace(tracked.record, job=action.job)
        tracked.record, tracked.status = record.with_transition(action.transition), action.status
        tracked.uncommitted.append(action)
        self.wake(tracked.key)

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        """Have the next sync count this pod's room again, and wake its jobs."""
        self.pod_usage.mark_changed((new or old or {})["metadata"]["uid"])
        if old and new is None and (step := annotations_of(old).get(names.STEP)):
            for tracked in self.jobs_of(old):
                tracked.deleted_pods[step] = old
        self.wake_owners(old, new)
        self.sync_soon()

    def _track(self, tracked: TrackedJob) -> None:
        self.jobs[tracked.key] = self._by_uid[tracked.job.uid] = tracked

    def _refuse(self, key: JobKey, error: Exception) -> None:
        """Note why an object is not queued or an edit is not taken, and emit an Event if the reason is new."""
        message = "; ".join(str(error).splitlines()) if isinstance(error, ShunterError) else repr(error)
        reason = Reason(getattr(error, "code", "InvalidManifest"), message)
        if self.refused.get(key) == reason:
            return
        self.refused[key] = reason
        self._warn(key, reason.code, message)

    def _leave_alone(self, key: JobKey, why: str) -> None:
        """Note that the object is not ours to run, and emit an Event if the reason is new."""
        self.refused.pop(key, None)
        if self._left_alone.get(key) != why:
            self._left_alone[key] = why
            self._warn(key, "LeftAlone", f"Shunter leaves it alone: {why}")

    def _warn(self, key: JobKey, code: str, message: str) -> None:
        """Log a message, and emit it as a warning Event on the job."""
        _log.info("%s %s/%s: %s", *key, message)
        if manifest := self._manifest(key):
            self._recorder.emit(manifest, code, message, warning=True)

    def _manifest(self, key: JobKey) -> Object | None:
        """Return the job's object, or None. It hides the adapter's errors, which `_run_guarded` reports."""
        if tracked := self.jobs.get(key):
            return tracked.manifest
        with contextlib.suppress(Exception):
            return self.adapters[key.framework].find(key)
        return None

    def _creation_order(self, key: JobKey) -> tuple[str, int]:
        """Return a key that sorts jobs by creation. Times are in whole seconds, so the version breaks ties."""
        manifest = self._manifest(key)
        return (manifest["metadata"]["creationTimestamp"], version_of(manifest)) if manifest else ("", 0)


def _is_older(cached: Object, written: Object) -> bool:
    """Tell whether the cache has yet to show our last write of this object."""
    return cached["metadata"]["uid"] == written["metadata"]["uid"] and version_of(cached) < version_of(written)


def _read_inputs(manifest: Object) -> tuple[object, ...]:
    """Return the parts of an object that reading it depends on, so that it is read again only if they change."""
    annotations = {key: value for key, value in annotations_of(manifest).items() if key != names.RECORD}
    return manifest["metadata"].get("generation"), manifest["metadata"].get("labels"), annotations
