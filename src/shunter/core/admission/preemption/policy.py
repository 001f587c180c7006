"""Decides which jobs a pending job may preempt, and in what order.

Everything here reads the quota tree with the preemptor's usage added and that of the victims so far removed.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import NamedTuple

from shunter.core.admission.queue import AdmittedJob, PendingJob, Queue, ShapeQueue
from shunter.core.admission.quota import Account, FlavorResource, simulate_usage
from shunter.core.admission.quota_usage import GPU_MEASURES
from shunter.model.queues import FairStrategy
from shunter.model.transitions import Cause

QuotaKeys = frozenset[FlavorResource]
_cheapest_first = attrgetter("order")


class Preemptor(NamedTuple):
    """A pending job that looks for victims, with the flavor resources that it needs."""

    shape: ShapeQueue
    pending: PendingJob
    quota_keys: QuotaKeys
    short: QuotaKeys
    """Those of its `quota_keys` in which it lacks quota."""
    now: float


class PreemptionReason(NamedTuple):
    """Why a victim may be preempted. The search must bring one of `owners` within its own quota in `quota_keys`."""

    cause: Cause
    owners: tuple[Account, ...] = ()
    quota_keys: QuotaKeys = frozenset()

    def holds(self) -> bool:
        """Return whether the reason is valid now: it names no owners, or one of them is within its own quota."""
        return not self.owners or _any_owns(self.owners, self.quota_keys)


_OWN_QUEUE = PreemptionReason(Cause.IN_QUEUE)


class PreemptionPolicy(ABC):
    """The rules by which one preemptor may choose its victims."""

    def __init__(self, preemptor: Preemptor) -> None:
        shape, self._pending, self._needed, self._short, self._now = preemptor
        self._queue = shape.queue
        self._rules = shape.queue.spec.preemption
        self._reclaims = shape.key.may_reclaim and self._rules.reclaim != "Never"
        self.spared: set[AdmittedJob] = set()
        """The jobs that this search may no longer choose."""
        self.protected: dict[AdmittedJob, float] = {}
        """The candidates that have yet to run for their queue's minimum run time, each with when that ends."""

    @abstractmethod
    def victims_for_quota(self) -> Iterator[tuple[AdmittedJob, PreemptionReason]]:
        """Yield the jobs to preempt for quota, in order. Each is judged once the one before it has been removed."""

    @abstractmethod
    def reason_to_clear(self, candidate: AdmittedJob) -> PreemptionReason | None:
        """Return the reason for which this candidate may be preempted to make room on its node, or None."""

    def unjustified_victims(self, victims: Mapping[AdmittedJob, PreemptionReason]) -> list[AdmittedJob]:
        """Return those of a final set of victims, all removed, whose preemption the outcome does not justify."""
        return []

    def candidates(self) -> list[AdmittedJob]:
        """Return the jobs that the preemptor outranks: first those of borrowing queues, then those of its own.

        Jobs that a minimum run time protects are left out, and noted in `protected`.
        """
        return [*self._ordered_candidates(self._borrowing_queues()), *self._ordered_candidates([self._queue])]

    def _borrowing_queues(self) -> list[Queue]:
        """Return the other queues of the cohort tree that borrow something that the preemptor needs."""
        if not self._reclaims:
            return []
        found: dict[Queue, None] = {}
        for quota_key in sorted(self._needed):
            for queue in self._queue.tree.queues:
                balance = queue.account.balances.get(quota_key)
                if balance and balance.used > balance.quota and queue is not self._queue:
                    found[queue] = None
        return list(found)

    def _ordered_candidates(self, queues: Sequence[Queue]) -> Iterator[AdmittedJob]:
        """Yield the candidates in these queues, the cheapest to preempt first.

        `queues` is either the preemptor's own queue alone, or only other queues. The work is done lazily, since the
        first few candidates are nearly always enough.
        """
        unstarted = [candidate for queue in queues for candidate in queue.unstarted]
        yield from filter(self._is_candidate, sorted(unstarted, key=_cheapest_first))
        for priority in sorted({priority for queue in queues for priority in queue.staying}):
            if priority > self._pending.priority and (queues[0] is self._queue or self._rules.reclaim != "Any"):
                return
            level = [candidate for queue in queues for candidate in queue.staying.get(priority, {}).values()]
            level.sort(key=_cheapest_first)
            yield from (candidate for candidate in level if candidate.has_started and self._is_candidate(candidate))

    def _is_candidate(self, candidate: AdmittedJob) -> bool:
        """Return whether the preemptor outranks this job, and it is neither `spared` nor within its minimum run time.

        A job that only its minimum run time saves is noted in `protected`.
        """
        assert candidate.queue is not None
        pending, priority = self._pending, candidate.job.priority
        if candidate.queue is not self._queue:
            outranked = self._rules.reclaim == "Any" or priority < pending.priority
        elif self._rules.within_queue == "LowerOrNewerEqualPriority":
            outranked = (-priority, candidate.status.sequence) > pending[:2]
        else:
            outranked = self._rules.within_queue == "LowerPriority" and priority < pending.priority
        if not outranked or candidate in self.spared:
            return False
        safe_until = candidate.since + candidate.queue.min_run_seconds
        if candidate.queue.min_run_seconds and candidate.has_started and self._now < safe_until:
            self.protected[candidate] = safe_until
            return False
        return True

    def _find_dispute(
        self, candidate: AdmittedJob, for_quota: bool
    ) -> tuple[tuple[Account, ...], Account, QuotaKeys] | None:
        """Return what is at stake if the candidate's queue borrows what the preemptor needs, or else None.

        That is the preemptor's branch of the cohort tree, the top of the candidate's branch, and the flavor resources
        to which the preemptor must have a right. Those are only the ones that it lacks, since it may borrow what is
        plentiful. A candidate that borrows none of those can be preempted only for its room, so never `for_quota`. The
        preemptor must then also have a right to its GPUs, and to what the candidate borrows.
        """
        assert candidate.queue is not None
        ours, theirs = self._queue.account.branches(candidate.queue.account)
        borrowed = [
            balance.quota_key
            for balance, _ in candidate.costs
            if balance.quota_key in self._needed and all(account.borrows(balance.quota_key) for account in theirs)
        ]
        if not self._short.isdisjoint(borrowed):
            return ours, theirs[0], self._short
        if for_quota or not borrowed:
            return None
        gpus = (quota_key for quota_key in self._needed if quota_key.resource in GPU_MEASURES)
        return ours, theirs[0], self._short.union(borrowed, gpus)


class ClassicalPolicy(PreemptionPolicy):
    """Preemption without fair sharing, in which a job takes back what is its queue's own, or its cohort's."""

    def __init__(self, preemptor: Preemptor, *, patient: bool) -> None:
        """Make the policy. If `patient`, the job may get within its quota later, by preempting in its own queue."""
        super().__init__(preemptor)
        self._patient = patient

    def victims_for_quota(self) -> Iterator[tuple[AdmittedJob, PreemptionReason]]:
        """Yield the jobs to preempt for quota: those of borrowing queues, and then those of its own."""
        for queues in self._queues_in_order():
            for candidate in self._ordered_candidates(queues):
                if reason := self._reason_to_evict(candidate, for_quota=True):
                    yield candidate, reason
        yield from ((candidate, _OWN_QUEUE) for candidate in self._ordered_candidates([self._queue]))

    def reason_to_clear(self, candidate: AdmittedJob) -> PreemptionReason | None:
        """Return the reason for which this candidate may be preempted to make room on its node, or None."""
        return _OWN_QUEUE if candidate.queue is self._queue else self._reason_to_evict(candidate, for_quota=False)

    def _queues_in_order(self) -> list[list[Queue]]:
        """Return the borrowing queues in groups: first those that use our branch's own quota, then the others."""
        account, short = self._queue.account, self._short
        if not short or not (self._patient or self._rules.while_borrowing or _any_owns(account.path[1:], short)):
            return []
        if _any_owns((account,), short):
            return [self._borrowing_queues()]
        owing: list[Queue] = []
        others: list[Queue] = []
        for queue in self._borrowing_queues():
            (owing if _any_owns(account.branches(queue.account)[0], short) else others).append(queue)
        return [owing, others]

    def _reason_to_evict(self, candidate: AdmittedJob, *, for_quota: bool) -> PreemptionReason | None:
        """Return the reason for which this job of another queue may be preempted, or None."""
        dispute = self._find_dispute(candidate, for_quota)
        if dispute is None:
            return None
        ours, _, quota_keys = dispute
        owned = _any_owns(ours, quota_keys)
        threshold, priority = self._rules.while_borrowing_up_to, candidate.job.priority
        outranked = priority < self._pending.priority and (threshold is None or priority <= threshold)
        if self._rules.while_borrowing and outranked:
            return PreemptionReason(Cause.RECLAMATION if owned else Cause.RECLAIM_WHILE_BORROWING)
        return PreemptionReason(Cause.RECLAMATION, ours, quota_keys) if owned or self._patient else None


class FairSharingPolicy(PreemptionPolicy):
    """Preemption under fair sharing, in which a job also takes from a queue with a larger share than its own."""

    def __init__(self, preemptor: Preemptor, strategies: tuple[FairStrategy, ...]) -> None:
        super().__init__(preemptor)
        self._strategies = strategies

    def victims_for_quota(self) -> Iterator[tuple[AdmittedJob, PreemptionReason]]:
        """Yield the jobs to preempt for quota, by each strategy in turn, from the queue with the largest share."""
        remaining = self.candidates()
        for position, strategy in enumerate(self._strategies):
            by_queue: dict[Queue, deque[AdmittedJob]] = {}
            for candidate in remaining:
                assert candidate.queue is not None
                by_queue.setdefault(candidate.queue, deque()).append(candidate)
            remaining = []
            while by_queue:
                queue = max(by_queue, key=lambda queue: [account.share() for account in queue.account.path])
                candidate = by_queue[queue].popleft()
                reason = self._reason_to_evict(candidate, (strategy,), for_quota=True)
                if not by_queue[queue] or (reason and position):
                    del by_queue[queue]
                if reason:
                    yield candidate, reason
                else:
                    remaining.append(candidate)

    def reason_to_clear(self, candidate: AdmittedJob) -> PreemptionReason | None:
        """Return the reason for which this candidate may be preempted to make room on its node, or None."""
        return self._reason_to_evict(candidate, self._strategies, for_quota=False)

    def unjustified_victims(self, victims: Mapping[AdmittedJob, PreemptionReason]) -> list[AdmittedJob]:
        """Return the victims that fair sharing no longer allows, now that the preemptor's final share is known.

        Each victim's branch is judged by the share that it had just before that victim was removed.
        """
        contested = []
        for candidate, reason in reversed(list(victims.items())):
            assert candidate.queue is not None
            if candidate.queue is not self._queue:
                ours, theirs = self._queue.account.branches(candidate.queue.account)
                is_owned = bool(reason.owners) and reason.holds()
                contested.append((candidate, reason, is_owned, ours[0].share(), theirs[0]))
        unjustified = []
        with ExitStack() as stack:
            for candidate, reason, is_owned, share, branch in contested:
                stack.enter_context(simulate_usage(candidate.costs))
                # A queue that reclaims, and then borrows for jobs that were spared, may draw level with its victim.
                is_reclaimed = is_owned or (reason.owners and share <= branch.share())
                if not (is_reclaimed or _is_fairer(self._strategies, share, branch, candidate)):
                    unjustified.append(candidate)
        return unjustified

    def _reason_to_evict(
        self, candidate: AdmittedJob, strategies: tuple[FairStrategy, ...], *, for_quota: bool
    ) -> PreemptionReason | None:
        """Return the reason for which these strategies let this job be preempted, or None."""
        if candidate.queue is self._queue:
            return _OWN_QUEUE
        dispute = self._find_dispute(candidate, for_quota)
        if dispute is None:
            return None
        ours, theirs, quota_keys = dispute
        if _any_owns(ours[-1:], quota_keys):
            return PreemptionReason(Cause.RECLAMATION, ours[-1:], quota_keys)
        is_fairer = _is_fairer(strategies, ours[0].share(), theirs, candidate)
        return PreemptionReason(Cause.FAIR_SHARING) if is_fairer else None


def policies_to_try(
    preemptor: Preemptor, strategies: tuple[FairStrategy, ...], under_quota: bool
) -> list[PreemptionPolicy]:
    """Return the preemption policies to search with, in Kueue's order.

    `under_quota` is whether the job's queue, without the job, is below its own quota in every flavor resource that the
    job lacks, or in all that it needs if it lacks none.
    """
    if strategies:
        return [FairSharingPolicy(preemptor, strategies)]
    queue = preemptor.shape.queue
    rules, quota_keys = queue.spec.preemption, preemptor.short or preemptor.quota_keys
    direct = ClassicalPolicy(preemptor, patient=False)
    if rules.reclaim == "Never" or rules.within_queue == "Never" or _any_owns((queue.account,), quota_keys):
        return [direct]
    if rules.while_borrowing or _any_owns(queue.account.path[1:], quota_keys):
        return [direct, ClassicalPolicy(preemptor, patient=True)]
    return [ClassicalPolicy(preemptor, patient=True), direct] if under_quota else [direct]


def _any_owns(accounts: Sequence[Account], quota_keys: QuotaKeys) -> bool:
    """Return whether one of the accounts borrows none of these flavor resources."""
    return any(not any(map(account.borrows, quota_keys)) for account in accounts)


def _is_fairer(strategies: tuple[FairStrategy, ...], share: float, theirs: Account, candidate: AdmittedJob) -> bool:
    """Return whether a strategy lets a branch that will have this share preempt the job from the branch `theirs`."""
    if "LessThanInitialShare" in strategies and share < theirs.share():
        return True
    if "LessThanOrEqualToFinalShare" not in strategies:
        return False
    with simulate_usage(candidate.costs, -1):
        return share <= theirs.share()
