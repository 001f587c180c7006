"""Keeps the queues of pending jobs, and the cache of admitted ones, in step with the jobs' statuses.

It holds nothing that cannot be rebuilt from the catalog, the nodes, the jobs' statuses and the usage records.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from shunter.core.admission.backfill import Backfill
from shunter.core.admission.cache import Cache
from shunter.core.admission.card_quotas import CardQuotas
from shunter.core.admission.fair_share_usage import UsageLedger, UsageRecord, quota_amounts, room_amounts
from shunter.core.admission.flavor_options import FlavorAssignment, HeldQuota
from shunter.core.admission.flavors import Site, roles_to_place, without_nodes
from shunter.core.admission.inadmissible import Change, Inadmissible, RequeueCondition
from shunter.core.admission.nominate import Nominator, Stopwatch, untimed
from shunter.core.admission.nominations import Nomination
from shunter.core.admission.queue import AdmittedJob, PendingJob, Queue, Rank, ShapeKey, ShapeQueue
from shunter.core.admission.routing import QueueDirectory
from shunter.model.job import DEFAULT_PRIORITY_CLASS, Job, Role
from shunter.model.queues import Defaults
from shunter.model.resources import Assignment, Grant, Plan
from shunter.model.status import JobStatus
from shunter.model.transitions import QuotaReserved

MOST_RECLAIMS = 3
"""A job may preempt jobs of other queues only this many times in a row.

Within a queue a victim always ranks below its preemptor, so evictions there come to an end. Between queues they
can go round in a circle, and this bound is what makes preemption settle whatever the policies.
"""


class QueueManager:
    """The state that the admission cycle reads: the queues, their pending jobs, the cache and the usage ledger."""

    def __init__(
        self,
        site: Site,
        card_quotas: CardQuotas,
        defaults: Defaults,
        usage: dict[str, UsageRecord],
        remember_usage: Callable[[str, UsageRecord], None],
        stopwatch: Stopwatch,
        now: float,
    ) -> None:
        configuration = site.catalog.configuration
        self.site = site
        self.directory = QueueDirectory(site, defaults)
        self.cache = Cache(site.cluster, card_quotas)
        self.waiting: dict[str, tuple[ShapeQueue, PendingJob]] = {}
        """The pending jobs, by uid."""
        self._avoiding: dict[str, tuple[float, Job, JobStatus]] = {}
        """The pending jobs that avoid some nodes, each with the time at which the first of those is open again."""
        self.fair_sharing = bool(configuration.fair_strategies)
        self.backfill = Backfill(self.cache, self.fair_sharing, self.may_try, self.head_rank)
        self._strategies, self._stopwatch = configuration.fair_strategies, stopwatch
        self.inadmissible = Inadmissible()
        self._strict_heads: dict[Queue, ShapeQueue] = {}
        self._ledger = UsageLedger(configuration.usage_sharing, usage)
        self._remember_usage = remember_usage
        unordered = [each for each in self.directory.queues if not (each.spec.order_by_usage or each.spec.strict)]
        self.by_user = dict.fromkeys(unordered if defaults.by_user else ())
        """The queues that serve first the user who has used least."""
        self._by_usage = [each for each in self.directory.queues if each.spec.order_by_usage or each in self.by_user]
        usual = site.catalog.priority_classes.get(DEFAULT_PRIORITY_CLASS)
        self._usual_priority = usual.value if usual else 0
        self._now = now
        self._next_interval = self._ledger.next_interval(now) if self._by_usage else math.inf

    def set_time(self, now: float) -> None:
        """Move the clock, and requeue the jobs that the passing of time may let start."""
        if self._by_usage and self._ledger.next_interval(now) != self._next_interval:
            self._next_interval = self._ledger.next_interval(now)
            self._requeue(Change.ANY, *self._by_usage)
        if now >= self.backfill.next_due or now < self._now:
            self.backfill.track_all_heads(self.directory.queues, now)
            self._requeue(Change.ANY)
        if now >= self.inadmissible.protection_ends:
            self.inadmissible.protection_ends = math.inf
            self._requeue(Change.IN_CACHE)
        self._now = now
        if self._avoiding and now >= self._avoidance_ends():
            self._review_avoidance()

    def next_wakeup(self) -> float:
        """Return the next time at which a pending job could become admissible with no other event, or infinity."""
        due = self.inadmissible.protection_ends
        if self._avoiding:
            due = min(due, self._avoidance_ends())
        if self.inadmissible.any_held_back:
            due = min(due, self.backfill.next_due)
        if self._by_usage and any(queue.shape_queues for queue in self._by_usage):
            due = min(due, self._next_interval)
        return due

    def update(self, job: Job, status: JobStatus, is_pending: bool, *, restoring: bool = False) -> None:
        """Bring the pending queues and the cache into agreement with a job's status, and requeue what that may help.

        `is_pending` is whether the job is to be tried for admission, which it never is if `directory.route_job` gives
        it no queue. `restoring` means that the manager is being rebuilt, so no usage record is stored.
        """
        waiting = self.waiting.get(job.uid)
        if waiting and not (is_pending and (waiting[0].key.held is None) == (status.hold is None)):
            self._dequeue(job.uid)
        if is_pending and job.uid not in self.waiting:
            self._enqueue(job, status)
        old, claim = self.cache.jobs.get(job.uid), status.reservation or status.hold
        holds = claim is not None or status.state.holds_room
        if old is None and not holds:
            return
        if old and holds and old.job is job and old.is_current(status):
            return
        new = AdmittedJob(job, status, self.directory.named((claim or status).grant.queue)) if holds else None
        self.cache.replace(job.uid, new)
        if self._by_usage:
            self._count_usage(job, old, new, restoring)
        if old:
            self.inadmissible.requeue_after_release(old)
        self._requeue(Change.IN_CACHE, *{each.queue for each in (old, new) if each and each.queue})

    def nodes_changed(self) -> None:
        """Forget what was worked out from the old nodes, and requeue every pending job."""
        self.cache.recheck_reservations()
        for queue in self.directory.queues:
            queue.forget_flavor_options()
        self._requeue(Change.ANY, *self.directory.queues)
        self._review_avoidance()

    def foreign_pods_changed(self) -> None:
        """Requeue the pending jobs that wait for room, since a pod that is no job's has come or gone."""
        self.cache.recheck_reservations()
        self._requeue(Change.RELEASE)
        self._review_avoidance()

    def plan_adoption(self, job: Job, nodes: Iterable[str]) -> tuple[Plan, Grant]:
        """Return a plan and a grant for a job that already runs on these nodes, whether or not there is quota.

        It is charged to the first flavors that have its nodes.
        """
        local = self.site.catalog.local_queues.get((job.namespace, job.queue))
        queue = self.directory.named(local.cluster_queue if local else "")
        options = queue.flavor_options(job.roles) if queue else None
        assignments = (*options.assignments, *options.all_assignments()) if options else ()
        labels = [self.site.cluster.nodes[name].labels for name in nodes if name in self.site.cluster.nodes]

        def has_its_nodes(assignment: FlavorAssignment) -> bool:
            return all(any(request.constraints.selects(each) for request in assignment.gang) for each in labels)

        plan = tuple(Assignment(replica.step, "", replica.role.resources) for replica in job.replicas())
        return plan, max(assignments, key=has_its_nodes).grant(plan) if assignments else Grant()

    def fits_present_nodes(self, uid: str) -> bool:
        """Return whether the pending job would fit on the nodes that there are, once their jobs have ended."""
        return uid in self.waiting and any(
            each.placeable for each in self.waiting[uid][0].smallest_options().assignments
        )

    def settle_usage(self) -> None:
        """Store each LocalQueue's usage as of now, so that after a change of queues running jobs count from now."""
        for (namespace, name), local in self.site.catalog.local_queues.items():
            if (queue := self.directory.named(local.cluster_queue)) and queue.spec.order_by_usage:
                self._remember_usage(f"{namespace}/{name}", self._ledger.settle(f"{namespace}/{name}", self._now))

    def nominate(self, shape: ShapeQueue, pending: PendingJob, *, timed: bool = True) -> Nomination | RequeueCondition:
        """Return how the job could run now, were it first in its queue, or else what it waits for.

        Nothing is admitted or set aside. Unless `timed`, the stopwatch does not measure its placement.
        """
        stopwatch = self._stopwatch if timed else untimed
        return Nominator(self.cache, self.backfill, self._strategies, stopwatch, shape, pending, self._now).nominate()

    def rank(self, shape: ShapeQueue, pending: PendingJob) -> Rank:
        """Return the job's sort key in its ClusterQueue: past usage, if the queue uses that, then priority and age."""
        if shape.queue in self.by_user:
            # Only an administrator can raise a priority, so such a job goes first, whatever its owner has used.
            raised = pending.priority - self._usual_priority
            return -raised if raised > 0 else self._ledger.usage(f"user:{shape.key.owner}", self._now), pending
        usage = self.usage_of(shape.key.namespace, shape.key.local_queue) if shape.queue.spec.order_by_usage else 0
        return usage, pending

    def usage_of(self, namespace: str, local_queue: str) -> float:
        """Return a LocalQueue's decayed past usage, divided by its fair-sharing weight."""
        weight = self.site.catalog.local_queues[namespace, local_queue].weight
        return self._ledger.usage(f"{namespace}/{local_queue}", self._now) / weight if weight else math.inf

    def reserved_ahead(self, shape: ShapeQueue, pending: PendingJob) -> Iterator[AdmittedJob]:
        """Yield the jobs of the same queue that rank before this one, and hold a reservation."""
        for admitted in shape.queue.unstarted:
            if admitted.reserved and (-admitted.job.priority, admitted.status.sequence) < pending[:2]:
                yield admitted

    def may_try(self, shape: ShapeQueue) -> bool:
        """Return whether the shape's first job may be tried now.

        Under StrictFIFO only the queue's very first job may, and only if no job ahead of it holds a reservation. A job
        that has its quota always may, since the first may be waiting for that quota.
        """
        if not shape.queue.spec.strict or shape.key.held:
            return True
        if shape.queue not in self._strict_heads:
            self._strict_heads[shape.queue] = min(shape.queue.shape_queues.values(), key=self.head_rank)
        return shape is self._strict_heads[shape.queue] and not any(self.reserved_ahead(shape, shape.jobs[0]))

    def head_rank(self, shape: ShapeQueue) -> Rank:
        """Return the `rank` of the shape's first job."""
        return self.rank(shape, shape.jobs[0])

    def _enqueue(self, job: Job, status: JobStatus) -> None:
        """Add the job to the pending jobs of its shape, if it has a queue that admits jobs.

        If nodes have lately turned the job away, its shape rules them out for a time, provided that others would do.
        """
        queue = self.directory.route_job(job, status)
        if not isinstance(queue, Queue):
            return
        roles, held = job.roles, None
        if status.hold:
            roles, held = roles_to_place(job, status), _held_quota(job, status, status.hold, queue)
        if status.avoided_nodes(self._now):
            roles = self._roles_without_bad_nodes(queue, job, status)
            self._avoiding[job.uid] = min(until for _, until in status.avoid if until > self._now), job, status
        key = ShapeKey(job.namespace, job.queue, roles, status.reclaims < MOST_RECLAIMS, job.owner, held)
        shape = queue.shape_queues.get(key) or queue.shape_queues.setdefault(key, ShapeQueue(key, queue))
        pending = PendingJob(-job.priority, status.sequence, job.uid, job.name, status.submitted_at)
        self.waiting[job.uid] = shape, pending
        if shape.add(pending):
            self._head_changed(shape)

    def _roles_without_bad_nodes(self, queue: Queue, job: Job, status: JobStatus) -> tuple[Role, ...]:
        """Return the job's roles with the nodes that turned it away ruled out.

        If no other nodes could ever hold the job, the roles are returned unchanged.
        """
        roles = roles_to_place(job, status) if status.hold else job.roles
        elsewhere = without_nodes(roles, status.avoided_nodes(self._now))
        assignments = queue.flavor_options(elsewhere).smallest.assignments
        return elsewhere if any(each.placeable for each in assignments) else roles

    def _avoidance_ends(self) -> float:
        """Return the first time at which a pending job stops avoiding a node."""
        return min(until for until, _, _ in self._avoiding.values())

    def _review_avoidance(self) -> None:
        """Enqueue afresh each pending job for which the nodes to avoid have changed."""
        for until, job, status in list(self._avoiding.values()):
            shape = self.waiting[job.uid][0]
            if until <= self._now or shape.key.roles != self._roles_without_bad_nodes(shape.queue, job, status):
                self._dequeue(job.uid)
                self._enqueue(job, status)

    def _dequeue(self, uid: str) -> None:
        """Take the job out of the pending jobs."""
        shape, pending = self.waiting.pop(uid)
        self._avoiding.pop(uid, None)
        if shape.remove(pending):
            self._head_changed(shape)

    def _head_changed(self, shape: ShapeQueue) -> None:
        """Requeue a shape that has a new first job, or drop it if it has none, and tell backfill."""
        if shape.jobs:
            self.inadmissible.requeue(shape)
        else:
            del shape.queue.shape_queues[shape.key]
            self.inadmissible.remove(shape)
        was_overdue = shape in self.backfill.overdue
        self.backfill.track_head(shape, self._now)
        if shape.queue.spec.strict:
            self._requeue(Change.ANY, shape.queue)
        elif was_overdue or shape in self.backfill.overdue:
            self._requeue(Change.ANY)

    def _requeue(self, change: Change, *queues: Queue) -> None:
        """Requeue the inadmissible jobs that wait for this kind of change, and all those of these queues.

        It also drops what backfill has cached, and the cached first job of each of these queues.
        """
        self.backfill.invalidate()
        self.inadmissible.requeue_after(change)
        for queue in queues:
            self.inadmissible.requeue_all_in(queue)
            self._strict_heads.pop(queue, None)

    def _count_usage(self, job: Job, old: AdmittedJob | None, new: AdmittedJob | None, restoring: bool) -> None:
        """Update the usage ledger of the job's LocalQueue or user, now that the job holds `new` and not `old`."""
        old, new = (it if it and not it.reserved and it.queue in self._by_usage else None for it in (old, new))
        if not (either := old or new):
            return
        by_user = either.queue in self.by_user
        key = f"user:{job.owner}" if by_user else f"{job.namespace}/{job.queue}"
        amounts = room_amounts if by_user else quota_amounts
        if not restoring:
            self._remember_usage(key, self._ledger.settle(key, self._now, amounts(None if old else new)))
        for admitted, sign in ((old, -1), (new, 1)):
            if admitted:
                self._ledger.hold(key, amounts(admitted), sign)


def _held_quota(job: Job, status: JobStatus, hold: QuotaReserved, queue: Queue) -> HeldQuota:
    """Return what admission must know of the quota that a job holds, in order to place it."""
    pairs = frozenset((role, charge.flavor) for role, charges in hold.grant.charges.items() for charge in charges)
    provisioned = frozenset(role.name for role in job.roles if status.update_for(role.name).provisioned)
    return HeldQuota(AdmittedJob(job, status, queue).costs, pairs if hold.checks else None, provisioned)
