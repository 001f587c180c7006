"""A ClusterQueue at run time, with its pending jobs and its admitted jobs."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from shunter.core.admission.flavor_options import FlavorOptions, HeldQuota, total_costs
from shunter.core.admission.flavors import Site
from shunter.core.admission.quota import Account, Balance, Costs, cohort_cycle
from shunter.model.job import DEFAULT_QUEUE, Job, Role
from shunter.model.queues import ClusterQueue, Defaults, StopPolicy
from shunter.model.resources import Grant, Plan
from shunter.model.status import JobStatus
from shunter.model.views import Reason

_MOST_SHAPES_REMEMBERED = 1024


class PendingJob(NamedTuple):
    """A job that waits in a queue. These sort as they start: by higher priority, then by order of submission."""

    negative_priority: int
    sequence: int
    uid: str
    name: str
    submitted_at: float

    @property
    def priority(self) -> int:
        return -self.negative_priority


Rank = tuple[float, PendingJob]
"""The sort key within one queue: past usage, if the queue goes by that, and then the job itself."""


class ShapeKey(NamedTuple):
    """All that admission looks at in a pending job besides its rank. Jobs with equal keys have the same shape."""

    namespace: str
    local_queue: str
    roles: tuple[Role, ...]
    may_reclaim: bool
    owner: int | None = None
    held: HeldQuota | None = None


class ShapeQueue:
    """A ClusterQueue's pending jobs of one shape, in order.

    If the first cannot start, none can, so only it is tried.
    """

    __slots__ = ("jobs", "key", "queue")

    def __init__(self, key: ShapeKey, queue: "Queue") -> None:
        self.key, self.queue = key, queue
        self.jobs: list[PendingJob] = []

    def options(self) -> FlavorOptions:
        return self.queue.flavor_options(self.key.roles, self.key.held)

    def smallest_options(self) -> FlavorOptions:
        """Return the flavor options of these jobs at the smallest size that they accept."""
        return self.options().smallest

    def add(self, pending: PendingJob) -> bool:
        """Insert the job in order, and return whether it is now the first."""
        insort(self.jobs, pending)
        return self.jobs[0] is pending

    def remove(self, pending: PendingJob) -> bool:
        """Remove the job, and return whether it was the first."""
        index = bisect_left(self.jobs, pending)
        del self.jobs[index]
        return index == 0


class AdmittedJob:
    """A job that holds quota and room. It runs, or is `leaving` as it stops, or is `reserved` until others leave.

    One that waits for its admission checks or for nodes has only quota, and is none of those three.
    """

    __slots__ = ("costs", "grant", "job", "leaving", "order", "plan", "queue", "reserved", "since", "status")

    def __init__(self, job: Job, status: JobStatus, queue: "Queue | None") -> None:
        """Record what the job holds with this status. `queue` is None if its ClusterQueue has been deleted."""
        self.job, self.status, self.queue = job, status, queue
        claim = status.reservation or status.waiting_hold
        self.reserved = status.reservation is not None
        self.leaving = status.stopping
        self.plan: Plan = claim.plan if claim else status.held()
        self.grant: Grant = claim.grant if claim else status.grant
        self.since = claim.at if claim else status.admitted_at
        self.order = (claim is None, job.priority, -self.since, -status.sequence)
        """The cheapest victim sorts first: one that has not started, then the lowest priority, then the newest."""
        self.costs: Costs = total_costs(self.grant, self._replicas_by_role(), queue.account) if queue else ()

    @property
    def has_started(self) -> bool:
        return self.status.state.holds_room

    def is_current(self, status: JobStatus) -> bool:
        """Return whether the job holds with this newer status just what is recorded here."""
        was = self.status
        return (
            status.plan is was.plan
            and status.attempt == was.attempt
            and status.reservation == was.reservation
            and status.hold is was.hold
            and status.stopping == self.leaving
            and len(status.given_back) == len(was.given_back)
        )

    def _replicas_by_role(self) -> dict[str, int]:
        if len(self.job.roles) == 1:
            return {self.job.roles[0].name: len(self.plan)}
        return Counter(place.role for place in self.plan)


def combined_plan(jobs: Iterable[AdmittedJob]) -> Plan:
    """Return the places of all of these jobs' replicas."""
    return tuple([place for admitted in jobs for place in admitted.plan])


class CohortTree:
    """The ClusterQueues under one root cohort, and those of their jobs that are stopping."""

    def __init__(self) -> None:
        self.queues: list[Queue] = []
        self.leaving: dict[AdmittedJob, None] = {}


class Queue:
    """A ClusterQueue with its quota account, its pending jobs by shape, and its admitted jobs by priority."""

    def __init__(
        self, spec: ClusterQueue | None, account: Account, tree: CohortTree, site: Site, defaults: Defaults
    ) -> None:
        """Make the queue and add it to its tree. With no `spec` it is the built-in queue, which has no quota."""
        self.built_in = spec is None
        self.spec = spec = spec or ClusterQueue(name=DEFAULT_QUEUE)
        self.name = spec.name
        self.account = account
        self.tree = tree
        tree.queues.append(self)
        self.inactive_reason = _inactive_reason(spec, site)
        """Why it admits nothing, or None if it is active."""
        self.min_run_seconds = defaults.min_run_seconds if spec.min_run_seconds is None else spec.min_run_seconds
        wait = spec.backfill_wait_seconds
        self.backfill_wait_seconds = defaults.backfill_wait_seconds if wait is None else wait
        self.shape_queues: dict[ShapeKey, ShapeQueue] = {}
        self.staying: dict[int, dict[str, AdmittedJob]] = {}
        """Its admitted jobs that are not leaving, by priority and uid."""
        self.unstarted: dict[AdmittedJob, None] = {}
        """Those of them that have a reservation, or only quota."""
        self._used: dict[int, dict[Balance, int]] = {}
        self._site = site
        self._options: dict[tuple[tuple[Role, ...], HeldQuota | None], FlavorOptions] = {}

    def flavor_options(self, roles: tuple[Role, ...], held: HeldQuota | None = None) -> FlavorOptions:
        """Return the flavor assignments on which a job with these roles could run here. They are cached."""
        options = self._options.get((roles, held))
        if options is None:
            if len(self._options) >= _MOST_SHAPES_REMEMBERED + len(self.shape_queues):
                in_use = {(key.roles, key.held) for key in self.shape_queues}
                self._options = {each: known for each, known in self._options.items() if each in in_use}
            spec = None if self.built_in else self.spec
            options = self._options[roles, held] = FlavorOptions(roles, spec, self.account, self._site, held)
        return options

    def forget_flavor_options(self) -> None:
        self._options.clear()

    def add_admitted(self, admitted: AdmittedJob) -> None:
        """Enter an admitted job in the queue's indexes, from which victims are chosen."""
        priority, uid = admitted.job.priority, admitted.job.uid
        if admitted.leaving:
            self.tree.leaving[admitted] = None
            return
        if not admitted.has_started:
            self.unstarted[admitted] = None
        self.staying.setdefault(priority, {})[uid] = admitted
        used = self._used.setdefault(priority, {})
        for balance, amount in admitted.costs:
            used[balance] = used.get(balance, 0) + amount

    def remove_admitted(self, admitted: AdmittedJob) -> None:
        """Undo `add_admitted`."""
        priority, uid = admitted.job.priority, admitted.job.uid
        if admitted.leaving:
            del self.tree.leaving[admitted]
            return
        if not admitted.has_started:
            del self.unstarted[admitted]
        del self.staying[priority][uid]
        for balance, amount in admitted.costs:
            self._used[priority][balance] -= amount
        if not self.staying[priority]:
            del self.staying[priority], self._used[priority]

    def evictable_use(self, pending: PendingJob) -> list[dict[Balance, int]]:
        """Return the quota that the queue's own jobs use, for each priority that the pending job may preempt.

        This is an upper bound: it also counts jobs that their age or their minimum run time protects.
        """
        policy = self.spec.preemption.within_queue
        if policy == "Never":
            return []
        below = pending.priority + 1 if policy == "LowerOrNewerEqualPriority" else pending.priority
        return [used for priority, used in self._used.items() if priority < below]


def _inactive_reason(spec: ClusterQueue, site: Site) -> Reason | None:
    """Return why the ClusterQueue can admit nothing, such as a stop policy or a missing flavor, or None."""
    catalog = site.catalog
    if spec.problem:
        return Reason("QueueInactive", spec.problem)
    if spec.stop_policy is not StopPolicy.NONE:
        return Reason("QueueStopped", f"ClusterQueue {spec.name} has stopPolicy {spec.stop_policy}")
    if cycle := cohort_cycle(catalog, spec.cohort):
        return Reason("QueueInactive", f"the cohorts above ClusterQueue {spec.name} form a cycle: {' > '.join(cycle)}")
    for name in (name for group in spec.groups for name in group.flavors):
        if name not in catalog.flavors:
            return Reason("QueueInactive", f"ClusterQueue {spec.name} needs the ResourceFlavor {name}; apply it")
        topology = catalog.flavors[name].topology
        if topology is not None and topology not in catalog.topologies:
            return Reason("QueueInactive", f"ResourceFlavor {name} needs the Topology {topology}; apply it")
    if fault := next(filter(None, (catalog.check_fault(rule.name) for rule in spec.checks)), ""):
        return Reason("QueueInactive", f"ClusterQueue {spec.name} has an admission check that is not active: {fault}")
    return None
