"""Which of a job's pods stands for which of its steps. Pods come and go, while a step lasts for the attempt."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from shunter.core.control import events
from shunter.kube.pods import status as pod_status
from shunter.kube.pods.cache import node_of
from shunter.kube.pods.disruptions import disruption_of, overuse_of
from shunter.manifests.integrations.admitted import pinned_node
from shunter.manifests.integrations.batch import COMPLETION_INDEX
from shunter.manifests.integrations.common import annotation_of, is_gated, label_of
from shunter.manifests.k8s import names
from shunter.model.state import StepState
from shunter.model.transitions import Failure, FailureKind
from shunter.model.workloads import Object
from shunter.operator.jobs.interface import TrackedJob

_PIN_PATIENCE_SECONDS = 5
_STAMP_SECONDS = 2
"""Kubernetes' times are in whole seconds, so a time that is this recent is replaced by the current time."""
_MOST_WAITING_REASONS = 3
_KUEUE_ROLE = "kueue.x-k8s.io/podset"
_GROUP_INDEX, _ORDINAL = "kueue.x-k8s.io/pod-group-pod-index", "apps.kubernetes.io/pod-index"
_JOB_SET = "jobset.sigs.k8s.io/"


class PodSlots:
    """Matches a job's live pods to its steps, and builds the reports on those steps.

    It brings `tracked.claimed` up to date. `roles_of` gives the roles that a pod may take, the best first.
    """

    def __init__(
        self, tracked: TrackedJob, pods: Sequence[Object], roles_of: Callable[[Object], Sequence[str]], now: float
    ) -> None:
        self._tracked, self._status, self.roles_of, self._now = tracked, tracked.status, roles_of, now
        self._pods = pods
        live = {pod["metadata"]["uid"]: pod for pod in pods if pod_status.is_live(pod, now)}
        steps = set(self._status.live_steps())
        self.places = {place.step: place for place in self._status.plan if place.step in steps}
        self.taken = {step: live.pop(uid) for step, uid in tracked.claimed.items() if step in steps and uid in live}
        """By step, the pod that stands for it."""
        if live and len(self.taken) < len(self.places):
            self._assign_steps(sorted(live.values(), key=_pod_order))
        tracked.claimed = {step: pod["metadata"]["uid"] for step, pod in self.taken.items()}

    def pod_reports(self) -> list[events.Report]:
        """Report the pods that were bound, have started, or cannot start where they are pinned.

        It also sets `tracked.waiting_reasons`.
        """
        reports: list[events.Report] = []
        for step, pod in self.taken.items():
            known, node = self._status.steps[step], node_of(pod)
            if node and (not known.bound or self.places[step].node != node):
                reports.append(events.StepBound(*self._report_head(step, pod_status.bound_at(pod)), node))
            if known.bound and is_gated(pod):
                reports.append(events.StepRestarting(*self._report_head(step)))
            if node and known.state is StepState.PENDING and pod_status.has_run(pod):
                reports.append(events.StepUp(*self._report_head(step, pod_status.started_at(pod))))
            if (due := self._displaced_at(step, pod)) and due <= self._now:
                message = (
                    f"pod {pod['metadata']['name']} could not be bound to {pinned_node(pod)}, which was planned for it"
                )
                reports.append(events.StepDisplaced(*self._report_head(step), message))
        pending = (
            pod for pod in self._pods if pod_status.phase_of(pod) == "Pending" and not pod_status.is_terminating(pod)
        )
        waiting_reasons = {reason.code: reason for pod in pending if (reason := pod_status.waiting_reason(pod))}
        self._tracked.waiting_reasons = list(waiting_reasons.values())[:_MOST_WAITING_REASONS]
        return reports

    def next_look(self) -> float | None:
        """Return when the first pod that its planned node refuses will count as displaced, if there is one."""
        return min(filter(None, (self._displaced_at(step, pod) for step, pod in self.taken.items())), default=None)

    def pending(self) -> list[str]:
        """Return the steps that have not started."""
        return [step for step in self.places if self._status.steps[step].state is StepState.PENDING]

    def unseen_starts(self, pods: Iterable[Object]) -> list[events.Report]:
        """Report as up the steps of pods that were over before they were seen to run."""
        ran = Counter(role for pod in pods if pod_status.has_run(pod) for role in self.roles_of(pod)[:1])
        pending, steps = self.pending(), []
        ran.subtract(place.role for place in self._status.plan)
        ran.update(self.places[step].role for step in pending)
        for step in sorted(pending, key=self.taken.__contains__):
            if ran[role := self.places[step].role] > 0:
                ran[role] -= 1
                steps.append(step)
        return self.report_up(steps)

    def spare_steps(self, needed: Mapping[str, int]) -> list[str]:
        """Return the steps that have no pod and that their role no longer needs, those that have run first.

        One step always stays, to be ended by the job's own status.
        """
        surplus, pending, steps = Counter(place.role for place in self.places.values()), set(self.pending()), []
        surplus.subtract(needed)
        for step in sorted((step for step in self.places if step not in self.taken), key=pending.__contains__):
            if (role := self.places[step].role) in needed and surplus[role] > 0:
                surplus[role] -= 1
                steps.append(step)
        return steps[: len(self.places) - 1]

    def report_up(self, steps: Iterable[str], at: float | None = None) -> list[events.Report]:
        """Report those of these steps that are pending as started."""
        pending = set(self.pending())
        return [events.StepUp(*self._report_head(step, at)) for step in steps if step in pending]

    def report_succeeded(self, steps: Sequence[str], at: float | None = None) -> list[events.Report]:
        """Report these steps as having exited with 0."""
        return [*self.report_up(steps, at), *(events.StepDown(*self._report_head(step, at), 0) for step in steps)]

    def report_stopped(self, at: float | None = None) -> list[events.Report]:
        """Report every live step as stopped."""
        return [events.StepDown(*self._report_head(step, at), None, stopped=True) for step in self.places]

    def report_failed(self, failure: Failure, at: float | None = None) -> list[events.Report]:
        """Report the attempt's failure, and every live step as stopped."""
        return [
            *(events.StepFailing(*self._report_head(step, at), failure) for step in list(self.places)[:1]),
            *self.report_stopped(at),
        ]

    def report_displaced(self, message: str, nodes: Iterable[str]) -> list[events.Report]:
        """Report that the attempt has lost its place, and should keep off these nodes next time."""
        avoid = tuple(sorted(nodes))
        return [events.StepDisplaced(*self._report_head(step), message, avoid=avoid) for step in list(self.places)[:1]]

    def step_of(self, pod: Object) -> str | None:
        """Return the live step that the pod was released for, or None."""
        step = annotation_of(pod, names.STEP)
        return step if step in self.places and annotation_of(pod, names.ATTEMPT) == str(self._status.attempt) else None

    def _assign_steps(self, pods: list[Object]) -> None:
        """Give free steps to these pods: the one that a pod names or ranks as, then one on its node, then any."""
        others = []
        for pod in pods:
            if (step := self.step_of(pod)) and step not in self.taken and not is_gated(pod):
                self.taken[step] = pod
            elif node_of(pod) or (is_gated(pod) and not pod_status.is_terminating(pod)):
                others.append(pod)
        sizes = Counter(place.role for place in self._status.plan)
        for pod in list(filter(is_gated, others)):
            step = next((f"{role}-{_rank_of(pod, sizes[role])}" for role in self.roles_of(pod)), "")
            if step in self.places and step not in self.taken:
                self.taken[step] = pod
                others.remove(pod)
        free: dict[tuple[str, str | None], list[str]] = {}
        for step, place in reversed(self.places.items()):
            for node in (place.node or None, None):
                free.setdefault((place.role, node), []).append(step)
        for on_its_node in (True, False):
            for pod in list(others):
                if on_its_node and not node_of(pod):
                    continue
                choices = (free.get((role, node_of(pod) if on_its_node else None), []) for role in self.roles_of(pod))
                if step := next(self._free_among(choices), None):
                    self.taken[step] = pod
                    others.remove(pod)

    def _free_among(self, choices: Iterable[list[str]]) -> Iterator[str]:
        """Yield the steps of these lists that have no pod, taking them off the lists."""
        for steps in choices:
            while steps:
                if (step := steps.pop()) not in self.taken:
                    yield step

    def _displaced_at(self, step: str, pod: Object) -> float | None:
        """Return when a pinned pod that cannot be scheduled counts as displaced, or None for any other pod."""
        is_ours = self.step_of(pod) and pinned_node(pod) and pinned_node(pod) == self.places[step].node
        since = pod_status.unschedulable_since(pod) if is_ours and not pod["status"].get("nominatedNodeName") else None
        return None if since is None else since + _PIN_PATIENCE_SECONDS

    def _report_head(self, step: str, at: float | None = None) -> tuple[str, int, str, float]:
        """Return the job uid, attempt, step and time with which each report begins."""
        at = self._now if at is None or at > self._now - _STAMP_SECONDS else max(at, self._status.admitted_at)
        return self._tracked.job.uid, self._status.attempt, step, at


def role_of(pod: Object) -> str:
    """Return the role that a framework's pod is labelled with, by us or by Kueue."""
    return label_of(pod, names.ROLE) or label_of(pod, _KUEUE_ROLE)


def failure_of(pod: Object, step: str | None = None) -> Failure:
    """Describe a pod that did not succeed. It is `Lost` if the cluster ended it."""
    name, status, code = pod["metadata"]["name"], pod["status"], pod_status.exit_code_of(pod)
    if disruption := disruption_of(pod):
        return Failure(FailureKind.LOST, f"pod {name} {disruption.words}", step, code)
    if code and not overuse_of(pod):
        message = pod_status.describe_failure(pod)
    else:
        cause = overuse_of(pod) or status.get("message") or status.get("reason") or "no reason"
        message = f"pod {name} failed: {cause}"
    return Failure(FailureKind.ERROR, message[:1000], step, code)


def _rank_of(pod: Object, count: int) -> int | None:
    """Return the pod's rank among the `count` of its role, if its controller numbers them. Slices go by rank."""

    def number(*keys: str) -> int | None:
        text = next(filter(None, (label_of(pod, key) or annotation_of(pod, key) for key in keys)), "")
        return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else None

    if (index := number(COMPLETION_INDEX, _GROUP_INDEX, _ORDINAL)) is None:
        return None
    job, jobs = number(f"{_JOB_SET}job-index"), number(f"{_JOB_SET}replicatedjob-replicas")
    return index + job * (count // jobs) if job and jobs else index


def _pod_order(pod: Object) -> tuple[bool, int, str, str]:
    """Return a key that sorts bound pods first, and then by completion index.

    The plan puts neighbouring steps close together, so they go to neighbouring indexes.
    """
    index, metadata = annotation_of(pod, COMPLETION_INDEX), pod["metadata"]
    number = int(index) if index.isascii() and index.isdecimal() and len(index) < 10 else 0
    return not node_of(pod), number, metadata["creationTimestamp"], metadata["name"]
