"""The adapter of one kind whose pods Shunter makes."""

import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from shunter.core.control import events
from shunter.core.explain.job_views import view_job
from shunter.kube.api.errors import ApiError
from shunter.kube.informer import OnChange, Watch
from shunter.kube.pods.cache import has_ended, node_of
from shunter.kube.record import uid_of
from shunter.kube.upstream_controllers import KUEUE
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import SERVICE
from shunter.manifests.k8s.settings import hooks_of
from shunter.manifests.kubeflow.kind import TrainingKind
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.kubeflow.trainjob import RUNTIME_KINDS, TRAIN_JOB_KIND
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import at, with_value
from shunter.model.job import PART_OF_ANOTHER, leading_step
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.views import Reason
from shunter.model.workloads import Object, Workload
from shunter.operator import hooks
from shunter.operator.jobs.integrations.owners import JobIndex
from shunter.operator.jobs.interface import JobAdapter, JobKey, OperatorContext, TrackedJob
from shunter.operator.jobs.memo import Memo
from shunter.operator.jobs.training import podgroups
from shunter.operator.jobs.training.attempt import TrainingState, is_owned, pods_by_step
from shunter.operator.jobs.training.job_sets import JobSets
from shunter.operator.jobs.training.observe import Observation
from shunter.operator.jobs.training.reconcile import Reconcile

_GC_FINALIZERS = {"orphan", "foregroundDeletion"}
"""The finalizers under which the garbage collector sees to the pods. Under any other it waits."""


def training_adapters(
    context: OperatorContext, index: JobIndex, on_runtimes: Callable[[], None], on_owned: OnChange
) -> list[JobAdapter]:
    """Make an adapter for each Kubeflow training kind that is turned on, and add the watches that they share."""
    kinds = [kind for name, kind in TRAINING_KINDS.items() if context.options.handles(name)]
    if not kinds:
        return []
    watches, group_kind = context.watches, context.options.pod_group
    runtimes = {
        kind.kind: watches.add(kind, lambda *_: on_runtimes()) for kind in RUNTIME_KINDS if TRAIN_JOB_KIND in kinds
    }

    def on_deleted(old: Object | None, new: Object | None) -> None:
        """Wake the owner of a Service or PodGroup that has been deleted."""
        if new is None:
            on_owned(old, new)

    groups = watches.add(group_kind, on_deleted, required=False) if group_kind else None
    watches.add(SERVICE, on_deleted, selector=names.JOB_UID, required=False)
    return [TrainingAdapter(kind, context, index, runtimes, groups) for kind in kinds]


class TrainingAdapter(JobAdapter):
    """The adapter of one Kubeflow training kind, such as PyTorchJob or TrainJob."""

    def __init__(
        self,
        kind: TrainingKind,
        context: OperatorContext,
        index: JobIndex,
        runtimes: dict[str, Watch],
        groups: Watch | None,
    ) -> None:
        self._kind, self._context, self._runtimes, self._groups = kind, context, runtimes, groups
        self._index = index
        self.kind, self._watch = kind.api, context.watches.add(kind.api, self._changed)
        self._job_sets = JobSets(context) if kind is TRAIN_JOB_KIND else None
        if groups:
            groups.listen(self._group_changed)

    def find(self, key: JobKey) -> Object | None:
        """Return the job's object.

        One that is being deleted is returned only while a finalizer other than the garbage collector's holds it, since
        its pods then stay too.
        """
        manifest = self._watch.get(key.namespace, key.name)
        if manifest is None or "deletionTimestamp" not in manifest["metadata"]:
            return manifest
        finalizers = manifest["metadata"].get("finalizers")
        return manifest if finalizers and _GC_FINALIZERS.isdisjoint(finalizers) else None

    def read(self, manifest: Object, memo: Memo) -> Workload:
        """Read the job, and note in its memo its runtime, a JobSet to adopt, and a flag set for the queue's sake."""
        metadata, is_new = manifest["metadata"], names.RECORD not in (manifest["metadata"].get("annotations") or ())
        if self._job_sets and memo == Memo():
            self._job_sets.note_adoption(manifest, memo)
        found: list[Object] = []

        def find_runtime(kind: str, name: str) -> Object | None:
            """Return the runtime kept in the memo, or else the cached one of this kind and name."""
            if memo.runtime:
                return dict(memo.runtime)
            watch = self._runtimes[kind]
            if runtime := watch.get(metadata["namespace"] if watch.kind and watch.kind.namespaced else "", name):
                kept = {
                    key: value for key, value in runtime["metadata"].items() if key in ("name", "namespace", "labels")
                }
                found.append({key: runtime.get(key) for key in ("apiVersion", "kind", "spec")} | {"metadata": kept})
                return found[-1]
            return None

        workload, _ = read_object(manifest, lambda root: self._kind.read(root, metadata["namespace"], find_runtime))
        if found:
            memo.runtime = found[0]
        is_held = workload.suspended and names.QUEUE in (metadata.get("labels") or ())
        if is_held and (self._context.upstream_of(KUEUE) or (is_new and memo.queue_holds_flag is None)):
            memo.queue_holds_flag = metadata["generation"]
        queue = PART_OF_ANOTHER if self._index.wrapper_of(manifest) else workload.job.queue
        job = replace(workload.job, queue=queue, gang_scheduler=self._context.options.gang_scheduler)
        return replace(workload, job=job)

    def is_over(self, manifest: Object) -> bool:
        return self._kind.is_over(manifest)

    def running_nodes(self, manifest: Object) -> tuple[str, ...] | None:
        if self._job_sets and (nodes := self._job_sets.running_nodes(manifest, time.time())) is not None:
            return nodes
        pods = self._context.pods.of(manifest["metadata"]["namespace"], uid_of(manifest)).values()
        live = [pod for pod in pods if not has_ended(pod) and "deletionTimestamp" not in pod["metadata"]]
        return tuple(filter(None, map(node_of, live))) if live else None

    def is_suspended_by_user(self, tracked: TrackedJob) -> bool:
        """Tell whether the user has set the suspend flag, or has deleted a job that a finalizer still holds.

        A job that is part of another also counts as suspended while that one may not run.
        """
        if "deletionTimestamp" in tracked.manifest["metadata"]:
            return True
        if tracked.job.queue == PART_OF_ANOTHER:
            wrapper = self._index.wrapper_of(tracked.manifest)
            if not (wrapper and self._index.may_run(tracked.key.namespace, wrapper)):
                return True
        return bool(at(tracked.manifest, self._kind.suspend_path)) and not self._flag_is_ours(tracked)

    def observe(self, tracked: TrackedJob, now: float) -> Iterable[events.Report]:
        status = tracked.status
        if self._job_sets and self._job_sets.is_adopted(tracked, status):
            yield from self._job_sets.observe(tracked, now)
            return
        attempt = tracked.state(TrainingState).attempt(status.attempt)
        pods = pods_by_step(tracked, self._context.pods, status.attempt)
        yield from Observation(tracked, attempt, pods, now).reports(self._context.lost_nodes)
        if tracked.job.queue == PART_OF_ANOTHER:
            tracked.claimed.clear()
        if status.awaits_launch and (pods or self._gang_may_start(tracked)):
            yield events.ReadyToLaunch(tracked.job.uid, status.attempt)

    async def commit(self, tracked: TrackedJob, status: JobStatus, record: Callable[[], str | None]) -> None:
        """Store the record, and lift a suspend flag that was set only for the queue's sake.

        If the API server refuses the write while the job is stopping, its pods are stopped before the error is raised.
        """
        metadata, text, patch = tracked.manifest["metadata"], record(), Object()
        if self._flag_is_ours(tracked) and status.state is not JobState.SUSPENDED:
            patch = with_value(patch, self._kind.suspend_path, False)
        if text or patch:
            patch["metadata"] = {"uid": metadata["uid"], "annotations": {names.RECORD: text} if text else {}}
            try:
                tracked.keep_written(await self._context.api.patch(self.kind, *tracked.key[1:], patch))
            except ApiError as error:
                # Otherwise the job would keep its quota for ever. A later leader, which has no record of the stop, will
                # see only that its pods were deleted.
                if error.is_refusal and status.stopping:
                    await Reconcile(self._kind, self._context, tracked, status, time.time()).run()
                raise

    async def carry_out(self, tracked: TrackedJob, status: JobStatus, now: float) -> float | None:
        """Make, stop or remove the job's pods, write its status, and delete it when its time to live is over."""
        reason = tracked.reason
        if self._job_sets and self._job_sets.is_adopted(tracked, status):
            wake_at = await self._job_sets.stop(tracked, now) if status.stopping else None
            await self._write_status(tracked, status, reason)
            return wake_at
        reconcile = Reconcile(self._kind, self._context, tracked, status, now)
        try:
            if self._job_sets and status.state.has_processes:
                await self._job_sets.delete(tracked)
            await reconcile.run()
        finally:
            await self._write_status(tracked, status, reason)
        if status.end and not tracked.memo.hooks_called and hooks_of(tracked.manifest).kinds:
            return await self._call_hooks(tracked, status, now)
        if status.end is None or tracked.workload is None or tracked.workload.ttl_seconds is None:
            return reconcile.wake_at
        expiry = status.end.at + tracked.workload.ttl_seconds
        if now < expiry:
            return min(expiry, reconcile.wake_at or expiry)
        if "deletionTimestamp" not in tracked.manifest["metadata"]:
            await self._context.api.delete(self.kind, *tracked.key[1:], uid=tracked.manifest["metadata"]["uid"])
        return None

    async def hold(self, manifest: Object, reason: Reason) -> None:
        """Do nothing, since a job of these kinds has no pods unless we make them."""

    async def _call_hooks(self, tracked: TrackedJob, status: JobStatus, now: float) -> float | None:
        """Make the pods of an ended job's hooks, and return when to look at the job again."""
        if tracked.workload is None:
            return None
        context, job = self._context, tracked.job
        leader = pods_by_step(tracked, context.pods, status.attempt).get(leading_step(job.steps()))
        ended = view_job(job, status, tracked.reason, await hooks.latest_reports(context.api, leader), None, now)
        is_done = await hooks.call_hooks(context.api, context.recorder, tracked.manifest, tracked.workload, ended)
        tracked.memo.hooks_called = is_done
        return now if is_done else now + hooks.RETRY_SECONDS

    def _flag_is_ours(self, tracked: TrackedJob) -> bool:
        """Tell whether the suspend flag was set for a queue's sake, with no Kueue left to lift it."""
        is_queues = tracked.memo.queue_holds_flag == tracked.manifest["metadata"]["generation"]
        return is_queues and not self._context.upstream_of(KUEUE)

    async def _write_status(self, tracked: TrackedJob, status: JobStatus, reason: Reason) -> None:
        """Write the object's `status` in Kubeflow's form, if it has changed."""
        manifest = tracked.manifest
        present, state = manifest.get("status"), tracked.state(TrainingState)
        # Upstream's schema may prune or default a part of it, so what the last write came to stands for what was sent.
        if state.last_status and state.last_status[1] == present:
            present = state.last_status[0]
        wanted = self._kind.status(manifest | {"status": present}, tracked.job, status, reason)
        if wanted != (present or {}):
            written = await self._context.api.write_status(self.kind, manifest, wanted)
            tracked.keep_written(written)
            state.last_status = wanted, written.get("status")

    def _gang_may_start(self, tracked: TrackedJob) -> bool:
        """Tell whether pods may be made: the job has no gang scheduler, or that has admitted its PodGroup.

        If the PodGroup's CRD is not installed, that is put in the job's `waiting_reasons`.
        """
        kind = self._context.options.pod_group
        if not (tracked.job.gang_scheduler and kind and self._groups):
            return True
        group = self._groups.get(*tracked.key[1:])
        if group is None or not is_owned(group, tracked) or "deletionTimestamp" in group["metadata"]:
            if self._groups.kind is None:
                message = f"{kind.plural}.{kind.group} is not installed; install {tracked.job.gang_scheduler}"
                tracked.waiting_reasons[:] = [Reason("NoPodGroupKind", message)]
            return False
        return podgroups.admits_pods(kind, group)

    def _group_changed(self, old: Object | None, new: Object | None) -> None:
        """Wake the job that has the name of a PodGroup that has changed."""
        if new and self._watch.get(new["metadata"]["namespace"], new["metadata"]["name"]):
            self._changed(old, new)

    def _changed(self, old: Object | None, new: Object | None) -> None:
        """Wake the job whose object has changed."""
        metadata = (new or old or {})["metadata"]
        self._context.wake(JobKey(self.kind.framework, metadata["namespace"], metadata["name"]))
