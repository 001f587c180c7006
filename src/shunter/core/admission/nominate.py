"""Works out whether one pending job can start, deciding quota and placement together. It changes no state."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from shunter.core.admission.backfill import Backfill, BackfillGuard
from shunter.core.admission.cache import Cache
from shunter.core.admission.flavor_options import FlavorAssignment, FlavorOptions
from shunter.core.admission.inadmissible import Change, RequeueCondition, VictimSearch
from shunter.core.admission.nominations import Nomination, Victim, borrow_height
from shunter.core.admission.preemption.policy import Preemptor, QuotaKeys, policies_to_try
from shunter.core.admission.preemption.victims import PreemptionSimulation
from shunter.core.admission.queue import PendingJob, ShapeQueue
from shunter.core.admission.quota import Balance, simulate_usage
from shunter.core.placement.requests import Gang
from shunter.model.queues import FairStrategy
from shunter.model.transitions import Cause

_Answer = TypeVar("_Answer")
Stage = Literal["filter", "score"]


class Stopwatch(Protocol):
    """A function that runs and times a stage of placement. The shell supplies it, since the core has no clock."""

    def __call__(self, stage: Stage, work: Callable[[Gang], _Answer], gang: Gang, /) -> _Answer: ...


def untimed(stage: Stage, work: Callable[[Gang], _Answer], gang: Gang) -> _Answer:
    """Run the stage without timing it. This is the default `Stopwatch`."""
    return work(gang)


@dataclass(slots=True)
class Nominator:
    """One try at nominating one pending job. What keeps the job from starting is gathered in `condition`."""

    cache: Cache
    backfill: Backfill
    strategies: tuple[FairStrategy, ...]
    stopwatch: Stopwatch
    shape: ShapeQueue
    pending: PendingJob
    now: float
    condition: RequeueCondition = field(default_factory=RequeueCondition)

    def nominate(self) -> Nomination | RequeueCondition:
        """Return how the job could run, or else what it waits for. An elastic job gets the largest size that works."""
        options = self.shape.options()
        best = self._choose_flavors(options)
        if best or not options.elastic:
            return best or self.condition
        # The smallest size goes first, so that `condition` holds the least that would help.
        fitting, too_many = options.elastic.min_replicas or 1, options.elastic.replicas
        best = self._choose_flavors(options.with_replicas(fitting))
        while best and too_many - fitting > 1:
            count = (fitting + too_many) // 2
            if nominee := self._choose_flavors(options.with_replicas(count)):
                best, fitting = nominee, count
            else:
                too_many = count
        return best or self.condition

    def _choose_flavors(self, options: FlavorOptions) -> Nomination | None:
        """Return the best nomination on the nodes that there are, or failing that, on those that an autoscaler adds."""
        return self._choose_among(options.preferred) or (
            self._choose_among(options.on_new_nodes) if options.on_new_nodes else None
        )

    def _choose_among(self, assignments: tuple[FlavorAssignment, ...]) -> Nomination | None:
        """Try the flavor assignments in order, and return the one that the queue's `flavorFungibility` prefers."""
        fungibility, passed = self.shape.queue.spec.fungibility, []
        for assignment in assignments:
            if (nominee := self._try_assignment(assignment)) and self._is_within_card_quotas(nominee):
                preempts = nominee.victims is not None and fungibility.try_next_before_preempting
                if not preempts and not (nominee.height and fungibility.try_next_before_borrowing):
                    return nominee
                passed.append(nominee)
        if len(passed) < 2:
            return passed[0] if passed else None
        return min(passed, key=lambda each: _flavor_preference(each, fungibility.prefer_preempting_to_borrowing))

    def _is_within_card_quotas(self, nominee: Nomination) -> bool:
        """Return whether the namespace's ResourceQuotas on GPU memory and cores would allow the job's pods.

        If not, `condition` is set to wait for `Change.ANY`.
        """
        quotas, namespace, victims = self.cache.card_quotas, self.shape.key.namespace, nominee.victims
        if namespace not in quotas.limits:
            return True
        # A job that reserves its room starts only once others have left.
        gone = () if victims is None else {*self.cache.leaving, *(each.admitted for each in victims)}
        if quotas.excess(namespace, nominee.assignment, gone):
            self.condition.must_borrow = False
            self.condition.until(Change.ANY)
            return False
        return True

    def _try_assignment(self, assignment: FlavorAssignment) -> Nomination | None:
        """Nominate the job on these flavors if it fits now or could by preempting, or else note what it waits for."""
        costs, gang, condition = assignment.costs, assignment.gang, self.condition
        short = [(balance, amount) for balance, amount in costs if balance.available() < amount]
        late = [] if short else [(each.now, amount) for each, amount in costs if each.now.available() < amount]
        if not short and not late and (not gang or self.stopwatch("filter", self.cache.cluster.fits, gang)):
            condition.must_borrow = False
            return self._place(Nomination(self.shape, self.pending, assignment, borrow_height(assignment)))

        bounds = _QuotaBounds(self.shape, self.pending, bool(self.strategies))
        must_borrow = any(bounds.must_borrow(*cost) for cost in costs)
        condition.must_borrow = condition.must_borrow and must_borrow
        if any(bounds.is_hopeless(balance, amount, condition) for balance, amount in short):
            return None
        reclaimable = [bounds.may_reclaim(balance, amount) for balance, amount in short or costs]
        if bounds.own_use or (all(reclaimable) if short else any(reclaimable)):
            nominee = Nomination(self.shape, self.pending, assignment, borrow_height(assignment) if must_borrow else 0)
            return self._find_victims(nominee, frozenset(each.quota_key for each, _ in short))
        if any(reclaimable) or (len(gang) > 1 and not short):
            # Even an admission could help: it may leave the job short of quota that it can reclaim, or change where
            # the greedy placement puts its roles.
            condition.until(Change.IN_CACHE)
        elif not any(bounds.lacks_at_root(balance, amount, condition) for balance, amount in late):
            condition.until(Change.RELEASE)
        return None

    def _place(self, nominee: Nomination) -> Nomination | None:
        """Return the nomination of a job that fits, with its plan filled in.

        If backfill holds the job back, note that in `condition` and return None.
        """
        assignment, guard, cluster = nominee.assignment, self.backfill.guard(nominee), self.cache.cluster
        if guard:
            with simulate_usage(assignment.costs):
                if self._is_held_back(guard):
                    return None
            with cluster.simulate_taken(guard.room):
                plan = self.stopwatch("score", cluster.plan, assignment.gang)
        else:
            plan = self.stopwatch("score", cluster.plan, assignment.gang) if assignment.gang else ()
        if plan is None:
            self.condition.held_for += guard.reserved_for if guard else []
            self.condition.until(Change.ANY)
            return None
        return Nomination(self.shape, self.pending, assignment, nominee.height, assignment.complete_plan(plan))

    def _find_victims(self, nominee: Nomination, short: QuotaKeys) -> Nomination | None:
        """Return the nomination with the victims that it needs and its plan, or None if preemption cannot help.

        `short` are the flavor resources in which it lacks quota. What the search has learnt is noted in `condition`.
        """
        assignment, condition, cluster = nominee.assignment, self.condition, self.cache.cluster
        preemptor = Preemptor(self.shape, self.pending, assignment.quota_keys, short, self.now)
        at_stake = short or assignment.quota_keys
        under_quota = all(each.used < each.quota for each, _ in assignment.costs if each.quota_key in at_stake)
        guard = self.backfill.guard(nominee._replace(height=0) if under_quota else nominee)
        condition.until(Change.ANY if guard else Change.IN_CACHE)
        with (
            cluster.simulate_taken(guard.room) if guard else nullcontext(),
            simulate_usage(assignment.costs),
            PreemptionSimulation(self.cache, preemptor, assignment) as simulation,
        ):
            for policy in policies_to_try(preemptor, self.strategies, under_quota):
                found = simulation.search(policy)
                condition.protected |= policy.protected
                if found:
                    break
            else:
                nearest = VictimSearch.NO_ROOM if simulation.found_quota else VictimSearch.TOO_LITTLE_QUOTA
                condition.search = max(condition.search, nearest if simulation.found_any else VictimSearch.NO_VICTIMS)
                condition.held_for += guard.reserved_for if guard and simulation.found_quota else []
                return None
            if guard and self._is_held_back(guard):
                return None
            plan = cluster.plan(assignment.gang) if assignment.gang else ()
            assert plan is not None
            height = max([balance.borrow_height() for balance, _ in assignment.costs], default=0)
            victims = tuple(Victim(admitted, reason.cause) for admitted, reason in simulation.victims.items())
            return Nomination(self.shape, self.pending, assignment, height, assignment.complete_plan(plan), victims)

    def _is_held_back(self, guard: BackfillGuard) -> bool:
        """Return whether the job would use quota that an overdue job needs, and if so note that in `condition`."""
        if other := guard.quota_needed_by():
            self.condition.held_for.append(other.shape)
            self.condition.until(Change.ANY)
        return other is not None


class _QuotaBounds:
    """Quick bounds on the quota that a job could get by preempting, which save hopeless searches for victims.

    They are worked out without looking at the jobs of other queues.
    """

    def __init__(self, shape: ShapeQueue, pending: PendingJob, fair: bool) -> None:
        queue = shape.queue
        policy = queue.spec.preemption
        self.own_use = queue.evictable_use(pending)
        self._reclaims = shape.key.may_reclaim and policy.reclaim != "Never" and len(queue.tree.queues) > 1
        self._even_to_borrow = fair or policy.while_borrowing or len(queue.account.path) > 2

    def must_borrow(self, balance: Balance, amount: int) -> bool:
        """Return whether the job would exceed its queue's own quota even after preempting all that it may there."""
        return balance.used - self._evictable_use(balance) + amount > balance.quota

    def may_reclaim(self, balance: Balance, amount: int) -> bool:
        """Return whether the queue's policy lets the job preempt other queues' jobs for this amount."""
        return self._reclaims and (self._even_to_borrow or not self.must_borrow(balance, amount))

    def is_hopeless(self, balance: Balance, amount: int, condition: RequeueCondition) -> bool:
        """Return whether no preemption can give the job this much. If a release could, `condition` is told how much."""
        amount -= self._evictable_use(balance)
        limit = balance.limit if balance.parent else 0
        if limit is not None and balance.used + amount > balance.quota + limit:
            return True
        if self._reclaims and (self._even_to_borrow or balance.used + amount <= balance.quota):
            return False
        return self.lacks_at_root(balance, amount, condition)

    @staticmethod
    def lacks_at_root(balance: Balance, amount: int, condition: RequeueCondition) -> bool:
        """Return whether the root cohort has too little free for this amount. If so, `condition` waits for it."""
        amount -= max(0, balance.kept - balance.used) if balance.parent else 0
        cohort = balance.parent
        while cohort and cohort.parent:
            amount, cohort = amount - cohort.kept, cohort.parent
        root = balance.root
        if amount <= max(0, root.quota - root.used):
            return False
        condition.until_free(root, amount)
        return True

    def _evictable_use(self, balance: Balance) -> int:
        """Return how much of this balance is used by jobs of the same queue that the job may preempt."""
        return sum([used.get(balance, 0) for used in self.own_use]) if self.own_use else 0


def _flavor_preference(nominee: Nomination, prefer_preempting: bool) -> tuple[int, int, int]:
    """Return a sort key for a job's nominations on different flavors, of which the lowest is best.

    Fitting beats reclaiming from other queues, which beats preempting in its own.
    """
    harm = 0 if nominee.victims is None else 1 + any(victim.cause is Cause.IN_QUEUE for victim in nominee.victims)
    with simulate_usage(tuple(cost for each in nominee.victims or () for cost in each.admitted.costs), -1):
        borrowed = sum(balance.used + amount > balance.quota for balance, amount in nominee.assignment.costs)
    return (nominee.height, harm, borrowed) if prefer_preempting else (harm, nominee.height, borrowed)
