"""Explains why a job is waiting. It asks the code that decides, so the answer cannot differ from the decision."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from shunter.core.admission.flavor_options import TOO_LARGE
from shunter.core.admission.inadmissible import RequeueCondition, VictimSearch
from shunter.core.admission.manager import MOST_RECLAIMS, QueueManager
from shunter.core.admission.queue import AdmittedJob, PendingJob, Queue, ShapeQueue
from shunter.core.control import validation
from shunter.core.explain import shortages
from shunter.core.explain.not_waiting import past_evictions
from shunter.core.explain.shortages import Blocker
from shunter.model.job import UNNAMED_JOB, Job
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.units import format_duration, name_some
from shunter.model.views import Explanation, Reason

NEEDS_A_CHANGE = (
    "QueueInactive",
    "NamespaceMismatch",
    "ResourceNotCovered",
    "NoMatchingFlavor",
    "ExceedsMaxQuota",
    TOO_LARGE,
)
"""The codes of the reasons that no waiting will mend."""
CHECKS = "WaitingForAdmissionChecks"
_MOST_JOBS_NAMED = 10
_MOST_FLAVORS_TOLD = 3


class _Diagnosis(NamedTuple):
    """Why a job waits: a summary to follow its name, and the reasons."""

    summary: str
    blockers: list[Blocker]


def _single(summary: str, code: str, message: str, names: Sequence[str] = ()) -> _Diagnosis:
    """Return a diagnosis that has one reason."""
    return _Diagnosis(summary, [Blocker(Reason(code, message), names)])


_Diagnoses = dict[tuple[ShapeQueue, int, int], _Diagnosis]


class Explainer:
    """Explains queued jobs.

    It caches each shape's answer for long listings, so it is valid only until the next event.
    """

    def __init__(self, manager: QueueManager, blocking: list[Job], now: float) -> None:
        """Make an explainer. `blocking` are the starting jobs, if nothing is admitted while there are any."""
        self._manager, self._blocking = manager, blocking
        self.made_at = now
        self._diagnoses: _Diagnoses = {}
        self._startable: dict[ShapeQueue, bool] = {}
        self._fronts: dict[Queue, list[tuple[ShapeQueue, PendingJob]]] = {}

    def explain(self, job: Job, status: JobStatus, now: float, trusting: "Explainer | None" = None) -> Explanation:
        """Return why a queued job waits.

        `trusting` is an earlier explainer whose cache of shortages is used in place of this one's, though it may be
        stale.
        """
        summary, blockers = self._diagnose(job, status, now, (trusting or self)._diagnoses)
        reasons = [reason for reason, _ in blockers] + past_evictions(status)
        blocked_by = dict.fromkeys(name for _, names in blockers for name in names if name != UNNAMED_JOB)
        return Explanation(JobState.QUEUED, f"{job.name} {summary}", tuple(reasons), tuple(blocked_by))

    def _diagnose(self, job: Job, status: JobStatus, now: float, diagnoses: _Diagnoses) -> _Diagnosis:
        """Return why the job waits: for its queue, a backoff, starting jobs, its victims, quota, room or its turn."""
        manager = self._manager
        if status.hold and status.awaits_checks:
            message = f"it holds its quota, and waits for {name_some(status.hold.checks)}"
            return _single("is waiting for its admission checks", CHECKS, message)
        if job.uid not in manager.waiting and not status.reservation:
            route = manager.directory.route_job(job, status)
            if isinstance(route, Reason):
                return _Diagnosis("is waiting for its queue", [Blocker(route)])
            return _explain_backoff(job, status, now)
        if self._blocking and (status.reservation or self._is_startable(manager.waiting[job.uid][0])):
            names = [other.name_from(job.namespace) for other in self._blocking]
            message = f"blockAdmission is set, and {name_some(names)} has yet to get all its replicas running"
            return _single("is waiting for other jobs to start", "WaitingForPodsReady", message, names)
        if status.reservation:
            return _explain_reservation(job, manager.cache.awaited_by(manager.cache.jobs[job.uid]), now)
        shape, pending = manager.waiting[job.uid]
        case = shape, pending.priority, _count_newer_peers(shape.queue, pending)
        if case not in diagnoses:
            diagnoses[case] = self._explain_shortage(job, shape, pending, now)
        summary, blockers = diagnoses[case]
        if status.hold:
            return self._explain_hold(job, status, blockers)
        ahead = self._explain_jobs_ahead(job, shape, pending)
        return _Diagnosis(summary, [*blockers, *ahead] or [Blocker(Reason("Pending", "it is about to be admitted"))])

    def _explain_hold(self, job: Job, status: JobStatus, blockers: list[Blocker]) -> _Diagnosis:
        """Return the diagnosis of a job that has its quota, and lacks the room that the `blockers` tell of."""
        if any(status.update_for(role.name).provisioned for role in job.roles):
            message = "it holds its quota, and starts when all the nodes that were provisioned for it are ready"
        elif autoscaler := self._manager.site.autoscaler:
            message = f"it holds its quota, and starts when {autoscaler} has added nodes for it, or room comes free"
        else:
            message = "it holds its quota and has passed its checks, and starts when there is room"
        # That it is too large for the present nodes no longer means that it can never start.
        lacks = [
            each._replace(reason=Reason(shortages.ROOM, each.reason.message)) if each.reason.code == TOO_LARGE else each
            for each in blockers
            if each.reason.code != shortages.QUOTA
        ]
        return _Diagnosis("is waiting for nodes", [Blocker(Reason("WaitingForNodes", message)), *lacks])

    def _explain_shortage(self, job: Job, shape: ShapeQueue, pending: PendingJob, now: float) -> _Diagnosis:
        """Return what the job would lack if it were first in its queue, such as quota or room."""
        manager = self._manager
        options = shape.smallest_options()
        if not options.assignments:
            if manager.site.one_machine and not validation.fits_an_empty_machine(job, manager):
                reason = Reason("ExceedsMachine", validation.describe_misfit(job, manager.site.machine))
                return _Diagnosis("no longer fits this machine", [Blocker(reason)])
            change = "nodes" if all(reason.code == TOO_LARGE for reason in options.refusals) else "queues"
            blockers = list(map(Blocker, options.refusals[:_MOST_FLAVORS_TOLD]))
            return _Diagnosis(f"cannot start until the {change} change", blockers)
        condition = manager.nominate(shape, pending, timed=False)
        if not isinstance(condition, RequeueCondition):
            return _Diagnosis("is waiting for its turn", [])
        blockers = [
            blocker
            for assignment in options.assignments[:_MOST_FLAVORS_TOLD]
            for blocker in shortages.explain_assignment(job, assignment, shape.queue, manager)
        ]
        blockers = list({blocker.reason: blocker for blocker in blockers}.values())
        lacks = "room" if blockers else "its turn"
        if any(each.reason.code == shortages.QUOTA for each in blockers):
            lacks = "quota"
        blockers += _explain_backfill(job, condition, now) + self._explain_preemption(job, shape, condition, now)
        return _Diagnosis(f"is waiting for {lacks}", blockers)

    def _explain_preemption(
        self, job: Job, shape: ShapeQueue, condition: RequeueCondition, now: float
    ) -> list[Blocker]:
        """Return why the job does not preempt others to get what it lacks."""
        if condition.protected:
            names = [admitted.job.name_from(job.namespace) for admitted in condition.protected]
            left = format_duration(max(0.0, min(condition.protected.values()) - now))
            message = f"the minimum run time keeps {name_some(names)} from being preempted, for {left} more at least"
            return [Blocker(Reason("MinimumRunTime", message), names)]
        if not shape.key.may_reclaim:
            message = (
                f"it has preempted other queues' jobs {MOST_RECLAIMS} times in a row, so it waits its turn; "
                "suspend and resume it to let it try again"
            )
            return [Blocker(Reason("ReclaimsSpent", message))]
        if condition.held_for or condition.search is VictimSearch.NOT_MADE:
            return []
        if condition.search is VictimSearch.NO_ROOM:
            place = "no place for it" if self._manager.site.one_machine else "no node"
            message = f"{place} can be cleared by evicting the jobs that it may preempt, so nobody is evicted"
            return [Blocker(Reason("NoNodeCanBeCleared", message))]
        if condition.search is VictimSearch.TOO_LITTLE_QUOTA:
            message = "evicting all the jobs that it may preempt would not free enough, so nobody is evicted"
            return [Blocker(Reason("NotEnoughVictims", message))]
        policy = shape.queue.spec.preemption
        rules = f"withinClusterQueue is {policy.within_queue}"
        if shape.queue.spec.cohort is not None:
            rules += f"; reclaimWithinCohort is {policy.reclaim}, and takes only what others borrow"
        return [Blocker(Reason("NoVictims", f"at priority {job.priority} it may preempt none of them ({rules})"))]

    def _explain_jobs_ahead(self, job: Job, shape: ShapeQueue, pending: PendingJob) -> list[Blocker]:
        """Return a reason that names the jobs ahead of this one in its queue, if there are any."""
        manager, queue = self._manager, shape.queue
        rank = manager.rank(shape, pending)
        # A job that can never start is in nobody's way, unless the order is strict.
        shapes = [each for each in queue.shape_queues.values() if queue.spec.strict or self._is_startable(each)]
        if shape not in shapes:
            return []
        count = 0
        for other in shapes:
            usage = manager.rank(other, pending)[0] if queue.spec.order_by_usage or queue in manager.by_user else 0
            if usage <= rank[0]:
                count += bisect_left(other.jobs, pending) if usage == rank[0] else len(other.jobs)
        if queue not in self._fronts:
            fronts = [[(each, first) for first in each.jobs[:_MOST_JOBS_NAMED]] for each in shapes]
            merged = heapq.merge(*fronts, key=lambda entry: manager.rank(*entry))
            self._fronts[queue] = list(islice(merged, _MOST_JOBS_NAMED))
        reserved = [admitted.job.name_from(job.namespace) for admitted in manager.reserved_ahead(shape, pending)]
        names = reserved + [_visible_name(each, first, job) for each, first in self._fronts[queue][:count]]
        if not names:
            return []
        message = f"behind {name_some(names, count + len(reserved))} in queue {queue.name}"
        message += ", which starts jobs strictly in order" if queue.spec.strict else ""
        if queue.spec.order_by_usage and count and manager.rank(*self._fronts[queue][0])[0] < rank[0]:
            message += f"; LocalQueues that have used less than {job.queue} go first"
        elif queue in manager.by_user and count and 0 <= manager.rank(*self._fronts[queue][0])[0] < rank[0]:
            message += "; users who have used less go first"
        return [Blocker(Reason("BehindOthers", message), names)]

    def _is_startable(self, shape: ShapeQueue) -> bool:
        """Return whether jobs of this shape could ever start, with these queues and nodes."""
        if shape not in self._startable:
            self._startable[shape] = bool(shape.smallest_options().assignments)
        return self._startable[shape]


def _count_newer_peers(queue: Queue, pending: PendingJob) -> int:
    """Return how many admitted jobs of its own priority the job may preempt for being newer."""
    if queue.spec.preemption.within_queue != "LowerOrNewerEqualPriority":
        return 0
    return sum(each.status.sequence > pending.sequence for each in queue.staying.get(pending.priority, {}).values())


def _explain_reservation(job: Job, awaited: list[AdmittedJob], now: float) -> _Diagnosis:
    """Return the diagnosis of a job that has reserved room, and waits for these jobs to stop."""
    names = [admitted.job.name_from(job.namespace) for admitted in awaited]
    message = f"its room is held for it while {name_some(names) or 'others'} {'stops' if len(names) == 1 else 'stop'}"
    left = max((admitted.status.changed_at + admitted.job.grace_seconds - now for admitted in awaited), default=0)
    message += f", which the grace period allows for {format_duration(left)} more" if left > 0 else ""
    return _single("is waiting for others to make way", "WaitingForPreemptedWorkloads", message, names)


def _explain_backoff(job: Job, status: JobStatus, now: float) -> _Diagnosis:
    """Return the diagnosis of a job that waits out a delay before it is retried or requeued."""
    left = format_duration(max(0.0, (status.retry_at or now) - now))
    if status.failure is None:
        return _single("is waiting to be queued again", "Backoff", f"back in its queue in {left}")
    message = f"{job.describe_retry(status.failures)} in {left} because {status.failure}"
    return _single("is waiting to be retried", "Backoff", message)


def _explain_backfill(job: Job, condition: RequeueCondition, now: float) -> list[Blocker]:
    """Return a reason that names the overdue jobs which this one may not overtake, if there are any."""
    if not condition.held_for:
        return []
    shapes = list(dict.fromkeys(condition.held_for))
    names = [_visible_name(shape, shape.jobs[0], job) for shape in shapes]
    limit = format_duration(shapes[0].queue.backfill_wait_seconds)
    waited = format_duration(max(0.0, now - shapes[0].jobs[0].submitted_at))
    message = (
        f"may not overtake {name_some(names)}; {names[0]} was submitted {waited} ago, and the backfill wait is {limit}"
    )
    return [Blocker(Reason("HeldForOverdueJob", message), names)]


def _visible_name(shape: ShapeQueue, pending: PendingJob, asker: Job) -> str:
    """Return a pending job's name as a job in the namespace of `asker` may see it."""
    return replace(asker, name=pending.name, namespace=shape.key.namespace).name_from(asker.namespace)
