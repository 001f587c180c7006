"""Keeps a Workload object for each job, as a view of its record, and reads back what others may set in it.

The reconciler calls `job_changed` once it has stored a job's record. Workloads have a work queue of their own, which
waits while jobs are being started, so that they never delay a start. One that a job is waiting on does not wait.
"""

import asyncio
import time
from collections.abc import Callable

import msgspec

from shunter.core.admission.routing import checks_of_every_job
from shunter.kube.api.errors import ApiError
from shunter.kube.objects import KUEUE_FINALIZERS, without_finalizers
from shunter.kube.upstream_controllers import KUEUE
from shunter.kube.workqueue import WorkQueue
from shunter.manifests.k8s.names import JOB_UID, WRITTEN
from shunter.manifests.kueue import check_states, workloads
from shunter.manifests.kueue.conversion import OLD, to_old
from shunter.model.job import PART_OF_ANOTHER
from shunter.model.status import JobStatus
from shunter.model.views import Reason
from shunter.model.workloads import ApiKind, Object
from shunter.operator.jobs.interface import OperatorContext, TrackedJob
from shunter.operator.kueue.placeholders import Placeholders
from shunter.operator.kueue.provisioning import ProvisioningChecks
from shunter.operator.kueue.read_back import ReadBack
from shunter.operator.kueue.stored_workloads import StoredWorkload, StoredWorkloads, WorkloadKey, hash_of
from shunter.operator.leader.tracker import JobTracker

_WORKERS = 8
_QUIET_SECONDS = 0.1
"""A Workload is written once no job has been for so long."""
_LONGEST_DELAY_SECONDS = 5
_ORPHAN_SECONDS = 2
"""The garbage collector has so long to delete the Workload of a deleted job, before that is marked as finished."""
_RETRY_SECONDS = 10
_OWNER_UID = "kueue.x-k8s.io/job-uid"
_STATUS_KEYS = ("conditions", *workloads.STATUS_KEYS)


class _Rewrites(dict[int, int]):
    """For the hash of what was sent and came back changed, as by the defaults of Kueue's CRD, that of the result."""


class WorkloadWriter:
    """Writes each job's Workload, and the ProvisioningRequests and placeholder pods that it owns."""

    def __init__(self, context: OperatorContext, tracker: JobTracker, has_autoscaler: Callable[[], object]) -> None:
        self._context, self._api, self._tracker, self._has_autoscaler = context, context.api, tracker, has_autoscaler
        self._work = WorkQueue[WorkloadKey](self._sync, _WORKERS)
        self.stored = StoredWorkloads(context.watches, self._work.add)
        self.placeholders = Placeholders(context, self._work.add)
        self._provisioning = ProvisioningChecks(context, self._work.add_after)
        self._read_back = ReadBack(context, tracker)
        self._jobs: dict[WorkloadKey, TrackedJob] = {}
        self._delayed: dict[WorkloadKey, float] = {}
        """The Workloads that wait for a quiet moment, each with the monotonic time since which it has."""
        self._last_change, self._has_delayed = 0.0, asyncio.Event()
        self._orphaned_at: dict[WorkloadKey, float] = {}

    def job_changed(self, tracked: TrackedJob) -> None:
        """Have the job's Workload brought up to date."""
        if tracked.job.queue == PART_OF_ANOTHER:
            return
        key = self._key_of(tracked)
        if not tracked.gone:
            self._jobs[key] = tracked
        if tracked.status.hold or self.placeholders.pods.of(key):
            self._work.add(key)
        else:
            self._last_change = time.monotonic()
            self._delayed.setdefault(key, self._last_change)
            self._has_delayed.set()

    async def run(self) -> None:
        """Write the Workloads until cancelled. Call it once the tracker has restored its jobs."""
        for tracked in self._tracker.jobs.values():
            self.job_changed(tracked)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._work.run())
            while True:
                await self._has_delayed.wait()
                await asyncio.sleep(_QUIET_SECONDS)
                self._release_delayed(time.monotonic())

    def _release_delayed(self, now: float) -> None:
        """Queue all the delayed Workloads if no job has changed lately, and else those that have waited too long."""
        is_quiet = now - self._last_change >= _QUIET_SECONDS
        for key in [key for key, since in self._delayed.items() if is_quiet or now - since >= _LONGEST_DELAY_SECONDS]:
            del self._delayed[key]
            self._work.add(key)
        if not self._delayed:
            self._has_delayed.clear()

    def _key_of(self, tracked: TrackedJob) -> WorkloadKey:
        name = tracked.workload_name or self._tracker.adapters[tracked.key.framework].workload_name(tracked.manifest)
        tracked.workload_name = name
        return tracked.key.namespace, name

    async def _sync(self, key: WorkloadKey) -> None:
        """Pass on what others have set in one Workload, or else bring it and what it owns into line with its job."""
        tracked, stored, kind = self._jobs.get(key), self.stored.by_key.get(key), self.stored.watch.kind
        if tracked and tracked.gone:
            del self._jobs[key]
            tracked = None
        if kind is None or self._context.upstream_of(KUEUE):
            return
        try:
            if stored and (patch := without_finalizers({"metadata": stored.metadata}, KUEUE_FINALIZERS)):
                stored = self._keep(await self._api.patch(kind, *key, patch))
            if tracked is None:
                await self._finish_orphan(kind, key, stored)
            # A job with news to store comes here again once that is done.
            elif not (tracked.uncommitted or (stored and await self._read_back.pass_on(tracked, stored))):
                await self._update(kind, key, tracked, stored)
        except ApiError as error:
            if error.status == 404 and key in self.stored.by_key:
                del self.stored.by_key[key]
                self._work.add(key)
            # Otherwise a 404, too, means that its namespace is going.
            elif error.status != 404 and "being terminated" not in str(error):
                raise

    async def _update(
        self, kind: ApiKind, key: WorkloadKey, tracked: TrackedJob, stored: StoredWorkload | None
    ) -> None:
        """Write the Workload of a job. One that has ended gets none if it has none yet."""
        status, reason = tracked.status, tracked.reason
        placeholders = self.placeholders.wanted(tracked, status, key) if self._has_autoscaler() else {}
        await self.placeholders.delete_others(key, placeholders)
        await self._provisioning.delete_unused(key, status)
        if (stored is None and status.state.finished) or not reason.code:
            return
        view, is_foreign = workloads.workload_status(tracked.job, status, reason), not self._is_of(stored, tracked)
        stored = await self._write_spec(kind, key, tracked, stored)
        checks, owner = self._check_states(tracked, status, stored, is_foreign), stored.reference(kind)
        if status.hold:
            checks = [await self._provisioning.answer(tracked, status, owner, each) for each in checks]
        sent = hash_of(view, _STATUS_KEYS)
        if checks != list(stored.checks) or not _is_stored(tracked, sent, stored.status_hash):
            stored = await self._write_status(kind, stored, view, checks)
            _note_result(tracked, sent, stored.status_hash)
            if status.hold:
                self._work.add(key)
        awaited = [each for each in checks if status.awaits_checks and each.get("state") != check_states.READY]
        reasons = [Reason("AdmissionCheckPending", check_states.describe_check(each)) for each in awaited]
        try:
            await self.placeholders.create_missing(key, placeholders, owner)
        except ApiError as error:
            reasons.append(Reason("NodesNotRequested", f"cannot make the pods that ask for its nodes: {error}"))
            self._work.add_after(key, _RETRY_SECONDS)
        if reasons != tracked.hold_reasons:
            tracked.hold_reasons = reasons
            self._tracker.wake(tracked.key)

    @staticmethod
    def _is_of(stored: StoredWorkload | None, tracked: TrackedJob) -> bool:
        """Tell whether Shunter has written the Workload for this very job."""
        return stored is not None and stored.written is not None and stored.job_uid == tracked.job.uid

    def _check_states(
        self, tracked: TrackedJob, status: JobStatus, stored: StoredWorkload, is_foreign: bool
    ) -> list[Object]:
        """Return the entries of `status.admissionChecks`: as controllers left them, or reset after an eviction."""
        if status.state.finished:
            return list(stored.checks)
        if status.hold or status.state.holds_room:
            names = status.hold.checks if status.hold else ()
        else:
            names = checks_of_every_job(self._context.catalog(), tracked.job)
        present, now, entries = {} if is_foreign else {each["name"]: each for each in stored.checks}, time.time(), []
        is_outdated = stored.reservation not in ("", workloads.reservation_message(status))
        for name in names:
            if name not in present:
                state = check_states.READY if status.checks_passed else check_states.PENDING
                entries.append(check_states.check_state(name, state, "", now))
            else:
                entries.append(check_states.reset(present[name], now) if is_outdated else present[name])
        return entries

    async def _write_spec(
        self, kind: ApiKind, key: WorkloadKey, tracked: TrackedJob, stored: StoredWorkload | None
    ) -> StoredWorkload:
        """Create the Workload, or patch its spec and metadata if they differ from the job's, and return it."""
        settings, is_own = self._read_back.settings_of(tracked), self._is_of(stored, tracked)
        has_templates = bool(tracked.workload and tracked.workload.pod_sets)
        spec = self._spec_of(tracked) if has_templates or not is_own else {}
        sent = hash_of(spec, workloads.SPEC_KEYS)
        has_settings = stored and is_own and settings == stored.settings == stored.written
        if stored and has_settings and (not spec or _is_stored(tracked, sent, stored.spec_hash)):
            return stored
        owners = self._tracker.adapters[tracked.key.framework].workload_owners(tracked.manifest)
        metadata = {
            "labels": {JOB_UID: tracked.job.uid, _OWNER_UID: owners[0]["metadata"]["uid"]},
            "annotations": {WRITTEN: msgspec.json.encode(settings).decode()},
            "ownerReferences": [_reference(each, is_only=len(owners) == 1) for each in owners],
        }
        body = _in_version(kind, {"metadata": metadata, "spec": spec | msgspec.to_builtins(settings)})
        if stored is None:
            body["metadata"] |= {"namespace": key[0], "name": key[1]}
            body["spec"] = {name: value for name, value in body["spec"].items() if value is not None}
            stored = self._keep(await self._api.create(kind, body))
        else:
            stored = await self._patch_or_delete(kind, stored, body)
        _note_result(tracked, sent, stored.spec_hash)
        return stored

    async def _patch_or_delete(self, kind: ApiKind, stored: StoredWorkload, body: Object) -> StoredWorkload:
        """Patch a Workload. If its CRD forbids the change, as Kueue's does with some, delete it to be made anew."""
        body["metadata"]["resourceVersion"] = stored.metadata["resourceVersion"]
        try:
            return self._keep(await self._api.patch(kind, *stored.key, body))
        except ApiError as error:
            if error.status == 422:
                await self._api.delete(kind, *stored.key, uid=stored.metadata["uid"])
            raise

    def _spec_of(self, tracked: TrackedJob) -> Object:
        """Return the `SPEC_KEYS` of the job's Workload, with None for those that it has no value for."""
        job, asked, templates = tracked.job, tracked.workload, tracked.templates()
        named = asked.job.priority_class if asked else job.priority_class
        reference = None
        if named in self._context.catalog().priority_classes:
            reference = {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": named}
        elif asked and asked.pod_priority_class:
            reference = {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": asked.pod_priority_class}
        pod_sets = [workloads.pod_set_spec(role, templates[role.name]) for role in job.roles]
        limit = max(1, round(job.timeout_seconds)) if job.timeout_seconds else None
        return dict(zip(workloads.SPEC_KEYS, (job.queue, pod_sets, reference, limit), strict=True))

    async def _write_status(
        self, kind: ApiKind, stored: StoredWorkload, view: Object, checks: list[Object]
    ) -> StoredWorkload:
        """Write the status. It fails if the Workload has changed, so that no controller's answer is written over."""
        status = dict.fromkeys(workloads.STATUS_KEYS) | view | {"admissionChecks": checks or None}
        status["conditions"] = [*stored.other_conditions, *view["conditions"]]
        body = {"metadata": {"resourceVersion": stored.metadata["resourceVersion"]}, "status": status}
        return self._keep(await self._api.patch(kind, *stored.key, _in_version(kind, body), subresource="status"))

    async def _finish_orphan(self, kind: ApiKind, key: WorkloadKey, stored: StoredWorkload | None) -> None:
        """Delete what a Workload with no job owns, and mark it as finished if it stays."""
        await self.placeholders.delete_others(key, {})
        await self._provisioning.delete_unused(key, None)
        if stored and stored.written and not stored.is_finished:
            if (left := self._orphaned_at.setdefault(key, time.time()) + _ORPHAN_SECONDS - time.time()) > 0:
                self._work.add_after(key, left)
                return
            ended = workloads.condition(
                workloads.FINISHED, True, "OwnerNotFound", "Shunter no longer has its job", time.time()
            )
            await self._write_status(kind, stored, {"conditions": [ended]}, [])
        self._orphaned_at.pop(key, None)

    def _keep(self, written: Object) -> StoredWorkload:
        """Remember the Workload that a write has returned, and return it cut down."""
        self.stored.put(stored := StoredWorkload.read(written))
        return stored


def _is_stored(tracked: TrackedJob, wanted: int, stored: int) -> bool:
    """Tell, from their hashes, whether a write of what is wanted would leave what is stored as it is."""
    return stored == wanted or tracked.state(_Rewrites).get(wanted) == stored


def _note_result(tracked: TrackedJob, sent: int, stored: int) -> None:
    if stored != sent:
        tracked.state(_Rewrites)[sent] = stored


def _reference(owner: Object, is_only: bool) -> Object:
    """Return an owner reference to a job's object. Of a pod group's several pods, none is the controller."""
    named = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], **named} | (
        {"controller": True} if is_only else {}
    )


def _in_version(kind: ApiKind, body: Object) -> Object:
    """Return a part of a Workload in the version that the cluster stores."""
    return to_old(body | {"kind": kind.kind}) if kind.api_version == OLD else body
