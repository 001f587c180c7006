"""Brings a job's pods, and what they need, into agreement with its status."""

import time

from shunter.core.control.lifecycle import AVOID_SECONDS
from shunter.core.control.outcome import has_failed_for_good
from shunter.kube.api.errors import ApiError
from shunter.kube.pods.cache import has_ended
from shunter.kube.pods.disruptions import disruption_of, has_succeeded
from shunter.kube.record import annotations_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.times import parse_time
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.kubeflow.kind import Companion, Rendered, RenderOptions, TrainingKind
from shunter.model.errors import ShunterError
from shunter.model.job import Job
from shunter.model.state import JobState, StepState
from shunter.model.status import JobStatus
from shunter.model.transitions import Failure, FailureKind, Intent
from shunter.model.views import Reason
from shunter.model.workloads import Object
from shunter.operator.jobs.interface import OperatorContext, TrackedJob
from shunter.operator.jobs.training import podgroups
from shunter.operator.jobs.training.attempt import TrainingState, attempt_and_step, is_owned, owned_pods, pods_by_step
from shunter.operator.jobs.training.observe import PIN_PATIENCE_SECONDS, disruption_or_deletion, is_elastic, may_replace
from shunter.operator.jobs.training.owned_objects import NameTakenError, delete_object, ensure_object, run_concurrently
from shunter.operator.jobs.training.pods import Stop, build_pod, end_pod, is_given_up, make_pod, next_pod_at
from shunter.operator.studies.owners import trial_of

_CACHE_PATIENCE_SECONDS = 5.0
_REFUSED_SECONDS = 2.0
_LONGEST_REFUSED_SECONDS = 30.0
_FINALIZER_PATIENCE_SECONDS = 3.0


class _OldPodsError(ShunterError):
    """A deleted pod is held by a finalizer, so its name cannot be used again yet."""


_CODES = {NameTakenError: "NameTaken", _OldPodsError: "OldPodsRemain"}


class Reconcile:
    """One pass over one job's pods. `wake_at` is when the job needs another, even if nothing changes."""

    def __init__(
        self, kind: TrainingKind, context: OperatorContext, tracked: TrackedJob, status: JobStatus, now: float
    ) -> None:
        self._kind, self._context, self._api = kind, context, context.api
        self._tracked, self._status, self._now = tracked, status, now
        inherited = not tracked.state(TrainingState).attempts
        self._attempt = tracked.state(TrainingState).attempt(status.attempt)
        if inherited and status.end and kind.is_over(tracked.manifest):
            # Its status was written after it was cleaned up.
            self._attempt.cleaned_up_for, self._attempt.rbac_deleted = status.state, True
        self._pods = pods_by_step(tracked, context.pods, status.attempt)
        self.wake_at: float | None = None

    async def run(self) -> None:
        """Make the pods of a job that runs, end those of one that stops, or clean up after one that has stopped."""
        if not self._status.state.has_processes:
            await self._clean_up()
        elif self._status.stopping:
            await self._stop()
        else:
            await self._keep_running()

    async def _keep_running(self) -> None:
        """Make what a running job lacks, unless it is backing off from a refusal, and set when to look again."""
        attempt = self._attempt
        if self._now >= attempt.refused_until:
            await self._try_to_launch()
        if attempt.refusal:
            self._wake_in(attempt.refused_until - self._now)
        for node in attempt.avoided_nodes(self._now):
            self._wake_in(attempt.avoid[node] - self._now)
        for since in attempt.unschedulable_since.values():
            self._wake_in(since + PIN_PATIENCE_SECONDS - self._now)

    async def _try_to_launch(self) -> None:
        """Run `_launch`, and turn a refusal into a reason for `why` with a backoff, or into a final failure."""
        attempt, before = self._attempt, self._attempt.refusal
        try:
            await self._launch()
            attempt.refusal = None
        except ShunterError as error:
            if isinstance(error, ApiError) and not error.by_policy and error.status not in (403, 404):
                if not error.is_refusal:
                    raise
                attempt.invalid = Failure(FailureKind.ERROR, f"Kubernetes refused it: {error}", final=True)
            attempt.refusal = Reason(_CODES.get(type(error), "PodsNotCreated"), str(error))
            waited = self._now - self._status.launched_at
            attempt.refused_until = time.time() + min(max(_REFUSED_SECONDS, waited / 4), _LONGEST_REFUSED_SECONDS)
        if attempt.refusal != before:
            self._context.wake(self._tracked.key)

    async def _launch(self) -> None:
        """Delete the pods that are in the way, make the objects that pods need, and then make the missing pods."""
        tracked, status, attempt = self._tracked, self._status, self._attempt
        if tracked.owned_changed:
            tracked.owned_changed = False
            attempt.companions.clear()
        earlier = [pod for pod in owned_pods(tracked, self._context.pods) if attempt_and_step(pod)[0] != status.attempt]
        in_the_way = (*earlier, *self._pods_to_replace())
        await run_concurrently(self._end_pod(pod, Stop.DELETE) for pod in in_the_way)
        wanted = [step for step in status.live_steps() if self._lacks_pod(step)]
        rendered = self._render()
        if rendered is None:
            if wanted:
                raise ShunterError("the last change to its manifest was refused; `kubectl describe` says why")
            return
        needs = (each for each in (*self._pod_group(), *rendered.companions) if not each.after_pods)
        await run_concurrently(map(self._ensure_object, needs), until_error=True)
        if not earlier and not status.awaits_launch:
            await self._make_pods(wanted, rendered)
        self._check_finalizers(in_the_way)

    async def _make_pods(self, steps: list[str], rendered: Rendered) -> None:
        """Make the pods of these steps, after the RBAC objects that a launcher among them needs."""
        tracked, status = self._tracked, self._status
        # RBAC rules name the pods of earlier roles, and are for those of a later one.
        last = {role.name for role in tracked.job.roles if role.after_up}
        if any(step.rpartition("-")[0] in last for step in status.steps) or not last:
            await run_concurrently(self._ensure_object(each) for each in rendered.companions if each.after_pods)
        context = self._context
        runs_studies = context.options.handles(EXPERIMENT.kind) and not context.upstream_of(EXPERIMENT.framework)
        trial = await trial_of(self._api, tracked.manifest) if runs_studies and steps else None
        await run_concurrently((self._make_pod(step, rendered, trial) for step in steps), until_error=True)

    def _check_finalizers(self, pods: tuple[Object, ...]) -> None:
        """Raise _OldPodsError if a finalizer has held one of these deleted pods for too long, or set a wake-up."""
        for metadata in (pod["metadata"] for pod in pods if is_given_up(pod)):
            if finalizers := ", ".join(metadata.get("finalizers") or ()):
                due = (parse_time(metadata["deletionTimestamp"]) or 0) + _FINALIZER_PATIENCE_SECONDS
                if self._now >= due:
                    raise _OldPodsError(f"its old pod {metadata['name']} is deleted, but is held by {finalizers}")
                self._wake_in(due - self._now)

    def _lacks_pod(self, step: str) -> bool:
        """Tell whether a pod should be made for this step now, and set a wake-up if it may be later."""
        attempt, state = self._attempt, self._status.steps[step]
        if step in self._pods:
            return False
        if step in attempt.made and self._now < attempt.made[step] + _CACHE_PATIENCE_SECONDS:
            self._wake_in(attempt.made[step] + _CACHE_PATIENCE_SECONDS - self._now)
            return False
        if self._now < (due := next_pod_at(attempt, step)):
            self._wake_in(due - self._now)
            return False
        never_made = state.state is StepState.PENDING and not state.bound and step not in attempt.seen
        return never_made or is_elastic(self._tracked, step)

    def _pods_to_replace(self) -> list[Object]:
        """Return an elastic job's pods that are to be made again, and count the failed ones against its retries.

        It also notes the nodes that disrupted them, for new pods to avoid.
        """
        tracked, pods = self._tracked, []
        for step in self._status.live_steps():
            pod = self._pods.get(step)
            if pod is None or not is_elastic(tracked, step):
                continue
            if (disruption := disruption_of(pod)) and disruption.node:
                # Twice the usual time, since the pause before the next pod may use up one half.
                self._attempt.avoid[disruption.node] = self._now + 2 * AVOID_SECONDS
            if disruption_or_deletion(pod) or pod["metadata"]["uid"] in self._attempt.ended:
                pods.append(pod)
            elif has_ended(pod) and not has_succeeded(pod) and may_replace(tracked, step, pod, self._pods):
                tracked.memo.replaced += 1
                self._attempt.ended[pod["metadata"]["uid"]] = self._now, 0
                pods.append(pod)
        return pods

    async def _make_pod(self, step: str, rendered: Rendered, trial: Object | None) -> None:
        """Build and create the pod of one step, if the attempt is still wanted."""
        tracked, status = self._tracked, self._status
        if tracked.workload and self._is_still_wanted():
            place = next(place for place in status.plan if place.step == step)
            pod_set = tracked.workload.pod_sets[place.role]
            pod = build_pod(rendered.pods[step], pod_set, place, tracked, status, self._context, trial)
            self._wake_in(_CACHE_PATIENCE_SECONDS)
            await make_pod(self._context, tracked, self._attempt, step, pod, self._now)

    def _is_still_wanted(self) -> bool:
        """Tell whether this attempt is still to run. A large gang takes long enough to make for that to change."""
        latest = self._tracked.status
        current = latest.attempt == self._status.attempt and latest.state.has_processes
        return current and not latest.stopping and not self._tracked.gone

    async def _stop(self) -> None:
        """End the attempt's running pods. Those whose logs are to be kept are halted, and the others deleted."""
        tracked, status = self._tracked, self._status
        await self._delete_rbac()
        for_good = status.intent in (Intent.CANCEL, Intent.COMPLETE) or has_failed_for_good(tracked.job, status)
        keep_all = self._clean_pod_policy() == "None" if for_good else status.failure is not None

        def how(step: str) -> Stop:
            """Choose how to end this step's pod."""
            if annotations_of(tracked.manifest).get(names.CANCEL) == "force":
                return Stop.KILL
            # A pod whose container has failed reads as Running for a moment more, and its log says what went wrong.
            blamed = status.failure is not None and status.failure.step == step
            return Stop.HALT if keep_all or blamed else Stop.DELETE

        await run_concurrently(self._end_pod(pod, how(step)) for step, pod in self._pods.items() if not has_ended(pod))
        await run_concurrently(self._confirm_pod_gone(step) for step in status.live_steps() if step not in self._pods)

    async def _confirm_pod_gone(self, step: str) -> None:
        """Ask the API server for a stopping step's pod, and delete it or note its absence.

        The cache may lag behind a pod that has just been made.
        """
        tracked, rendered = self._tracked, self._render()
        name = rendered.pods[step]["metadata"]["name"] if rendered and step in rendered.pods else None
        existing = await self._api.get(POD, tracked.key.namespace, name) if name else None
        if existing and is_owned(existing, tracked) and attempt_and_step(existing) == (self._attempt.number, step):
            await self._end_pod(existing, Stop.DELETE)
            self._wake_in(_CACHE_PATIENCE_SECONDS)
        elif step not in self._attempt.absent:
            self._attempt.absent.add(step)
            self._context.wake(tracked.key)

    async def _clean_up(self) -> None:
        """Remove what a job that is not running has left, as its clean-pod policy says.

        A pod that has ended holds nothing, so it is kept for its log until its name is needed.
        """
        tracked, status, attempt = self._tracked, self._status, self._attempt
        if not status.attempt:
            return
        await self._delete_rbac()
        everything = status.state is JobState.SUSPENDED or (status.state.finished and self._clean_pod_policy() == "All")
        pods = owned_pods(tracked, self._context.pods)
        await run_concurrently(self._end_pod(pod, Stop.DELETE) for pod in pods if everything or not has_ended(pod))
        if attempt.cleaned_up_for is not status.state:
            rendered = self._render() if everything or (status.end and self._clean_pod_policy() != "None") else None
            unneeded = [each for each in rendered.companions if not each.kept] if rendered else []
            await run_concurrently(delete_object(self._api, tracked, each) for each in (*self._pod_group(), *unneeded))
            attempt.cleaned_up_for = status.state
        if status.end:
            # A job that has ended may be kept for months, so drop what is large and served only to make its pods.
            for each in tracked.state(TrainingState).attempts.values():
                each.rendered, each.companions, each.creations, each.seen = None, {}, {}, set()

    async def _delete_rbac(self) -> None:
        """Delete, once, the RBAC objects that let the job's launcher into its other pods."""
        if not self._attempt.rbac_deleted:
            has_launcher = any(role.after_up for role in self._tracked.job.roles)
            rendered = self._render() if has_launcher else None
            rbac = [each for each in rendered.companions if each.after_pods] if rendered else []
            await run_concurrently(delete_object(self._api, self._tracked, each) for each in rbac)
            self._attempt.rbac_deleted = True

    async def _ensure_object(self, companion: Companion) -> None:
        """Create or update an object that the pods need, and look again soon if its name is not free yet."""
        if self._is_still_wanted() and not await ensure_object(self._api, self._tracked, self._attempt, companion):
            self._wake_in(_CACHE_PATIENCE_SECONDS)

    async def _end_pod(self, pod: Object, how: Stop) -> None:
        """Halt, delete or kill a pod, and set when to look at it again."""
        await self._context.keep_log(pod)
        if due := await end_pod(self._api, self._attempt, pod, how, self._now):
            self._wake_in(due - self._now)

    def _pod_group(self) -> list[Companion]:
        """Return the job's PodGroup in a list, or nothing if it has no gang scheduler."""
        tracked, kind = self._tracked, self._context.options.pod_group
        if not (kind and tracked.job.gang_scheduler and tracked.workload):
            return []
        job = tracked.job.sized_to(self._status.plan)
        return [podgroups.build_pod_group(kind, tracked, job, tracked.workload.gang)]

    def _render(self) -> Rendered | None:
        """Return the attempt's pods and other objects, or None if the manifest no longer asks for these replicas.

        They are rendered once for an attempt, so that all its pods agree.
        """
        tracked, attempt, options = self._tracked, self._attempt, self._context.options
        workload, source = tracked.workload, tracked.source
        if attempt.rendered is None and workload and source and _charges(workload.job) == _charges(tracked.job):
            setting = RenderOptions(cluster_domain=options.cluster_domain, kubectl_image=options.kubectl_image)
            job = tracked.job.sized_to(self._status.plan)
            attempt.rendered = self._kind.render(source, workload, job, tracked.memo.runtime, setting)
        return attempt.rendered

    def _clean_pod_policy(self) -> str:
        """Return the job's `cleanPodPolicy`."""
        return self._tracked.workload.clean_pods if self._tracked.workload else "None"

    def _wake_in(self, seconds: float) -> None:
        """Ask for another pass in at most so many seconds."""
        due = self._now + seconds
        self.wake_at = due if self.wake_at is None else min(self.wake_at, due)


def _charges(job: Job) -> list[tuple[object, ...]]:
    """Return all that a replica of each role is charged for."""
    return [(role.name, role.resources, role.extras, role.share) for role in job.roles]
