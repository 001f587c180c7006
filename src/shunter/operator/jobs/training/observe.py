"""Turns what a training job's pods have done into reports to the core."""

from collections.abc import Container, Iterator
from functools import cached_property

from shunter.core.control import events
from shunter.kube.pods.cache import has_ended, node_of
from shunter.kube.pods.disruptions import Disruption, disruption_of, has_succeeded, overuse_of
from shunter.kube.pods.status import ORDINARY_WAITS, condition_of, is_terminating
from shunter.manifests.integrations.admitted import pinned_node
from shunter.manifests.k8s import names
from shunter.manifests.k8s.times import parse_time
from shunter.model.state import StepState
from shunter.model.transitions import Failure, FailureKind
from shunter.model.views import Reason
from shunter.model.workloads import Object, PodSet
from shunter.operator.jobs.interface import TrackedJob, places_on_lost_nodes
from shunter.operator.jobs.training.attempt import Attempt, attempt_and_step
from shunter.operator.jobs.training.pods import is_given_up

PIN_PATIENCE_SECONDS = 3.0
"""kube-scheduler may see room come free a little after we do, and waits a second before it tries again."""
_LATE_SECONDS = 5
_LONGEST_MESSAGE = 1000
_KILLED_FROM = 128


class Observation:
    """One look at the pods of one attempt. It also sets the job's `claimed` and `waiting_reasons`."""

    def __init__(self, tracked: TrackedJob, attempt: Attempt, pods: dict[str, Object], now: float) -> None:
        self._tracked, self._status, self._attempt, self._pods, self._now = tracked, tracked.status, attempt, pods, now
        self._nodes = {place.step: place.node for place in tracked.status.plan}
        self._unschedulable_since, attempt.unschedulable_since = attempt.unschedulable_since, {}

    def reports(self, lost_nodes: Container[str]) -> list[events.Report]:
        """Return the reports for every live step.

        When one replica is taken away, the others fail. So failures that are seen together with a displacement are left
        out.
        """
        reports = list(self._step_reports())
        if any(isinstance(each, events.StepDisplaced) for each in reports):
            reports = [each for each in reports if not _is_failure(each)]
            # Ahead of any exit with 0, which could otherwise decide the outcome.
            return sorted(reports, key=lambda each: not (isinstance(each, events.StepDisplaced) and each.voids_success))
        return [*self._excuse_reports(lost_nodes), *reports]

    def _excuse_reports(self, lost_nodes: Container[str]) -> Iterator[events.Report]:
        """Yield a displacement for each lost or disrupted pod that excuses the failure already recorded.

        When a node dies, the replicas on other nodes fail before Kubernetes notices. So the failure comes first, and
        its cause later.
        """
        failure = self._status.failure
        if failure is None or failure.kind is not FailureKind.ERROR or failure.final:
            return
        lost = {place.step for place in places_on_lost_nodes(self._status, lost_nodes)}
        for step in self._status.live_steps():
            pod = self._pods.get(step)
            if step != failure.step and step in lost:
                fate = f"was lost with the node {self._nodes[step]}"
            elif pod and (disruption := disruption_of(pod)):
                fate = disruption.words
            else:
                continue
            message = f"{step} {fate}, so it is no failure that {failure.message}"
            yield events.StepDisplaced(*self._report_head(step), message, excuses=True, avoid=self._faulty_nodes)

    @cached_property
    def _faulty_nodes(self) -> tuple[str, ...]:
        """Return the nodes that have disrupted this attempt's pods.

        The core heeds only the first displacement of an attempt, so each one names all of these.
        """
        return tuple(sorted({each.node for each in map(disruption_of, self._pods.values()) if each and each.node}))

    def _step_reports(self) -> Iterator[events.Report]:
        """Yield the reports of each live step, and set the job's `claimed` and `waiting_reasons` afresh."""
        tracked, status, attempt = self._tracked, self._status, self._attempt
        tracked.claimed.clear()
        tracked.waiting_reasons[:] = filter(None, [attempt.refusal])
        for node in attempt.avoided_nodes(self._now):
            message = f"{node} turned a pod away, so new pods go elsewhere if they can"
            tracked.waiting_reasons.append(Reason("NodeAvoided", message))
        live = status.live_steps()
        if attempt.invalid and live and not status.stopping:
            yield events.StepFailing(*self._report_head(live[0]), attempt.invalid)
        for step in live:
            if pod := self._pods.get(step):
                attempt.seen.add(step)
                if not has_ended(pod):
                    tracked.claimed[step] = pod["metadata"]["uid"]
                yield from self._pod_reports(step, pod)
            else:
                yield from self._missing_pod_reports(step)

    def _missing_pod_reports(self, step: str) -> Iterator[events.Report]:
        """Report a step that has no pod: as down if the job is stopping, or as displaced if its pod has vanished."""
        state, attempt = self._status.steps[step], self._attempt
        vanished = step in attempt.seen or state.bound or state.state is StepState.RUNNING
        if self._status.stopping:
            if step in attempt.absent or (vanished and step not in attempt.made):
                last = self._tracked.deleted_pods.get(step)
                has_stopped = last and attempt_and_step(last)[0] == attempt.number and _has_stopped(last)
                yield events.StepDown(
                    *self._report_head(step), None, stopped=True, cut_off=vanished and not has_stopped
                )
        elif vanished and not is_elastic(self._tracked, step):
            yield events.StepDisplaced(*self._report_head(step), f"the pod of {step} was deleted")

    def _pod_reports(self, step: str, pod: Object) -> Iterator[events.Report]:
        """Report what is new of a step's pod: that it is bound, has started, has ended or was disrupted."""
        status, state, main = self._status, self._status.steps[step], _main_container_state(pod)
        self._attempt.made.pop(step, None)
        if (node := node_of(pod)) and not (state.bound and node == self._nodes[step]):
            bound_at = condition_of(pod, "PodScheduled").get("lastTransitionTime")
            yield events.StepBound(*self._report_head(step, bound_at), node)
        started = main.get("running") or main.get("terminated") or {}
        if state.state is StepState.PENDING and started.get("startedAt") and not self._awaits_readiness(step, pod):
            yield events.StepUp(*self._report_head(step, started["startedAt"]))
        ended_at, code = main.get("terminated", {}).get("finishedAt"), exit_code(pod)
        if status.stopping:
            if has_ended(pod) or is_given_up(pod):
                blamed = status.failure is not None and status.failure.step == step
                yield events.StepDown(
                    *self._report_head(step, ended_at), code, stopped=not blamed, cut_off=not _has_stopped(pod)
                )
        elif disruption := disruption_or_deletion(pod):
            if not is_elastic(self._tracked, step):
                message, voids = f"the pod of {step} {disruption.words}", code == 0 and bool(disruption.node)
                yield events.StepDisplaced(
                    *self._report_head(step), message, avoid=self._faulty_nodes, voids_success=voids
                )
        elif has_succeeded(pod):
            yield events.StepDown(*self._report_head(step, ended_at), 0)
        elif has_ended(pod) or (main.get("terminated", {}).get("exitCode") and _never_restarts(pod)):
            yield from self._failure_reports(step, pod, ended_at)
        else:
            yield from self._unfinished_pod_reports(step, pod)

    def _awaits_readiness(self, step: str, pod: Object) -> bool:
        """Tell whether the pod must be ready to count as started, and is not. If so, note that for `why`."""
        pod_set = _pod_set_of(self._tracked, step)
        if not (pod_set and pod_set.up_when_ready) or condition_of(pod, "Ready").get("status") == "True":
            return False
        self._tracked.waiting_reasons.append(Reason("PodNotReady", f"{step} has started, but is not ready yet"))
        return True

    def _failure_reports(self, step: str, pod: Object, ended_at: str | None) -> Iterator[events.Report]:
        """Report a failed pod as its step's failure, unless an elastic job may replace it."""
        elastic, code = is_elastic(self._tracked, step), exit_code(pod)
        being_replaced = pod["metadata"]["uid"] in self._attempt.ended
        if elastic and (being_replaced or may_replace(self._tracked, step, pod, self._pods)):
            return
        message = _describe_failure(step, pod)
        failure = Failure(FailureKind.ERROR, message, step, code, elastic, _termination_message(pod))
        yield events.StepFailing(*self._report_head(step, ended_at), failure)
        if has_ended(pod):
            yield events.StepDown(*self._report_head(step, ended_at), code)

    def _unfinished_pod_reports(self, step: str, pod: Object) -> Iterator[events.Report]:
        """Note what holds up a pod that has not ended.

        Report it if its planned node refuses it, or it restarts too often.
        """
        tracked, scheduling = self._tracked, condition_of(pod, "PodScheduled")
        if not node_of(pod) and scheduling.get("reason") == "Unschedulable":
            message = f"{step} cannot be scheduled: {scheduling.get('message', '')[:_LONGEST_MESSAGE]}"
            tracked.waiting_reasons.append(Reason("Unschedulable", message))
            if pinned_node(pod) == self._nodes[step] != "" and not pod["status"].get("nominatedNodeName"):
                since = self._attempt.unschedulable_since[step] = self._unschedulable_since.get(step, self._now)
                if self._now >= since + PIN_PATIENCE_SECONDS:
                    message = f"replanned, as {self._nodes[step]} has no place for {step}"
                    yield events.StepDisplaced(*self._report_head(step), message)
                return
        for container in _container_statuses(pod):
            waiting = container.get("state", {}).get("waiting", {})
            if waiting.get("reason") not in (None, *ORDINARY_WAITS):
                detail = waiting.get("message", waiting["reason"])[:_LONGEST_MESSAGE]
                message = f"{step}, container {container['name']}: {detail}"
                tracked.waiting_reasons.append(Reason(waiting["reason"], message))
        has_restarted = not _never_restarts(pod) and _restart_count(pod)
        if has_restarted and _failure_count(tracked, self._pods) > tracked.job.retries:
            message = f"its containers have been restarted more than the {tracked.job.retries} times that are allowed"
            yield events.StepFailing(*self._report_head(step), Failure(FailureKind.ERROR, message, step, final=True))

    def _report_head(self, step: str, stamp: str | None = None) -> tuple[str, int, str, float]:
        """Return the job uid, attempt, step and time with which each report begins.

        Kubernetes' times are in whole seconds, so `stamp` is used only for what is learnt late.
        """
        at = parse_time(stamp) if stamp else None
        late = at is not None and at < self._now - _LATE_SECONDS
        when = max(at or 0, self._status.changed_at) if late else self._now
        return self._tracked.job.uid, self._status.attempt, step, when


def is_elastic(tracked: TrackedJob, step: str) -> bool:
    """Tell whether this step's pod may be replaced alone, without a restart of the job."""
    pod_set = _pod_set_of(tracked, step)
    return pod_set is not None and pod_set.replaced_alone


def _pod_set_of(tracked: TrackedJob, step: str) -> PodSet | None:
    return tracked.workload.pod_sets.get(step.rpartition("-")[0]) if tracked.workload else None


def may_replace(tracked: TrackedJob, step: str, pod: Object, pods: dict[str, Object]) -> bool:
    """Tell whether an elastic job may make this failed pod again."""
    retried = next(role.retried for role in tracked.job.roles if role.name == step.rpartition("-")[0])
    code = exit_code(pod)
    allowed = retried == "always" or (retried == "if-killed" and (code is None or code >= _KILLED_FROM))
    return allowed and _failure_count(tracked, pods) < tracked.job.retries


def exit_code(pod: Object) -> int | None:
    """Return the pod's exit code, or None.

    A pod that was evicted for its own use has failed, so it has no exit code rather than 0.
    """
    if pod["status"].get("phase") == "Succeeded":
        return None if overuse_of(pod) else 0
    return _failed_container(pod).get("exitCode")


def _has_stopped(pod: Object) -> bool:
    """Tell whether the pod is known to have no processes. Kubernetes also marks a lost node's pods as failed."""
    main = _main_container_state(pod)
    return not node_of(pod) or "terminated" in main or (has_ended(pod) and "running" not in main)


def _is_failure(report: events.Report) -> bool:
    return isinstance(report, events.StepFailing) or (isinstance(report, events.StepDown) and report.exit_code != 0)


def _failure_count(tracked: TrackedJob, pods: dict[str, Object]) -> int:
    """Count the pods that were replaced and the containers that were restarted, which use up the job's retries."""
    return tracked.memo.replaced + sum(map(_restart_count, pods.values()))


def _restart_count(pod: Object) -> int:
    return sum(each.get("restartCount", 0) for each in pod["status"].get("containerStatuses", ()))


def _never_restarts(pod: Object) -> bool:
    """Tell whether the kubelet never restarts this pod's containers."""
    return bool(pod["spec"].get("restartPolicy") == "Never")


def disruption_or_deletion(pod: Object) -> Disruption | None:
    """Return what the cluster, or someone who deleted the pod, has done to it."""
    return disruption_of(pod) or (Disruption("was deleted") if is_terminating(pod) and not overuse_of(pod) else None)


def _describe_failure(step: str, pod: Object) -> str:
    failed, status = _failed_container(pod), pod["status"]
    if overuse := overuse_of(pod):
        return f"{step} failed: {overuse}"
    if not failed:
        return f"{step} failed: {status.get('message') or status.get('reason') or 'no cause is given'}"
    message = f"{step} exited with code {failed['exitCode']}"
    return message + (f" ({failed['reason']})" if failed.get("reason", "Error") != "Error" else "")


def _termination_message(pod: Object) -> str:
    """Return the last line of the failed container's termination message."""
    return "".join(_failed_container(pod).get("message", "").strip().splitlines()[-1:])[:_LONGEST_MESSAGE]


def _failed_container(pod: Object) -> Object:
    """Return the `terminated` state of a container that failed, the main one first, or {} if none did."""
    states = [_main_container_state(pod), *(each.get("state", {}) for each in _container_statuses(pod))]
    return next((state["terminated"] for state in states if state.get("terminated", {}).get("exitCode")), {})


def _container_statuses(pod: Object) -> list[Object]:
    """Return the statuses of the pod's init containers and containers."""
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _main_container_state(pod: Object) -> Object:
    """Return the state of the pod's main container."""
    name = (pod["metadata"].get("annotations") or {}).get(names.CONTAINER) or pod["spec"]["containers"][0]["name"]
    return next((each.get("state", {}) for each in _container_statuses(pod) if each["name"] == name), {})
