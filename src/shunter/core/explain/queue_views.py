"""Builds the views of usage against quota that `shunter queues` and the gauges show."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from shunter.core.admission.manager import QueueManager
from shunter.core.admission.queue import Queue
from shunter.core.admission.quota import Account, FlavorResource
from shunter.model.amounts import whole_units
from shunter.model.job import DEFAULT_QUEUE, Job
from shunter.model.queues import CPU, GPU, MEMORY, Quota
from shunter.model.resources import Grant, Node, Plan, Resources
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.views import LocalQueueView, QueueView, QuotaView, Reason

_Jobs = list[tuple[Job, JobStatus]]
_INFINITE_SHARE = 2**63 - 1


def view_queues(manager: QueueManager, jobs: _Jobs) -> list[QueueView]:
    """Return a view of each ClusterQueue, and of the built-in queue while that is in use."""
    catalog = manager.site.catalog
    waiting = Counter((job.namespace, job.queue) for job, status in jobs if status.state is JobState.QUEUED)
    active = [(job, status) for job, status in jobs if status.state.holds_room]
    running = Counter((job.namespace, job.queue) for job, _ in active)
    admitted = Counter(status.grant.queue for _, status in active)
    used = _use_by_local_queue((job, status.held(), status.grant) for job, status in active)
    holds = [(job, hold.plan, hold.grant) for job, status in jobs if (hold := status.waiting_hold)]
    holding, held = Counter((job.namespace, job.queue) for job, _, _ in holds), _use_by_local_queue(holds)
    by_cluster_queue: dict[str, list[LocalQueueView]] = {name: [] for name in catalog.cluster_queues}
    for key, local in catalog.local_queues.items():
        route, queue = manager.directory.route(*key), manager.directory.named(local.cluster_queue)
        view = LocalQueueView(
            name=local.name,
            namespace=local.namespace,
            active=not isinstance(route, Reason),
            message=route.message if isinstance(route, Reason) else "",
            waiting=waiting[key],
            running=running[key],
            usage=min(manager.usage_of(*key), _INFINITE_SHARE) if queue and queue.spec.order_by_usage else None,
            used=used.get(key, {}),
            holding=holding[key],
            held=held.get(key, {}),
        )
        by_cluster_queue.setdefault(local.cluster_queue, []).append(view)

    views = []
    in_built_in = sum(
        count for key, count in waiting.items() if key[1] == DEFAULT_QUEUE and key not in catalog.local_queues
    )
    if not catalog.cluster_queues or in_built_in or admitted[""]:
        nodes, own = manager.site.cluster.nodes, [each for each in active if not each[1].grant.queue]
        has = sum((node.capacity for node in nodes.values()), Resources())
        quotas = capacity_as_quota(has, _held_resources(nodes, own), _held_resources(nodes, active))
        name = "(built in)" if DEFAULT_QUEUE in by_cluster_queue else DEFAULT_QUEUE
        views.append(_queue_view(name, manager.directory.built_in, in_built_in, admitted[""], quotas, [], False))
    for name, local_queues in by_cluster_queue.items():
        queue = manager.directory.named(name)
        quotas = tuple(_queue_quota_view(queue, each) for each in _quotas_in_use(queue)) if queue else ()
        in_line, fair = sum(each.waiting for each in local_queues), bool(catalog.configuration.fair_strategies)
        views.append(_queue_view(name, queue, in_line, admitted[name], quotas, local_queues, fair))
    return views


def _queue_view(
    name: str,
    queue: Queue | None,
    waiting: int,
    running: int,
    quotas: tuple[QuotaView, ...],
    local_queues: list[LocalQueueView],
    fair: bool,
) -> QueueView:
    """Return one ClusterQueue's view. `queue` is None for one that LocalQueues name and nobody has applied."""
    problem = queue.inactive_reason if queue else Reason("QueueInactive", f"there is no ClusterQueue {name}; apply it")
    return QueueView(
        name=name,
        built_in=bool(queue and queue.built_in),
        cohort=queue.spec.cohort if queue else None,
        strategy="StrictFIFO" if queue and queue.spec.strict else "BestEffortFIFO",
        active=problem is None,
        message=problem.message if problem else "",
        waiting=waiting,
        running=running,
        share=_rounded_share(queue.account) if queue and fair else None,
        quotas=quotas,
        local_queues=tuple(local_queues),
        cohort_shares={each.name: _rounded_share(each) for each in queue.account.path[:-1]} if queue and fair else {},
    )


def _rounded_share(account: Account) -> int:
    """Return the account's fair share as Kueue reports it: rounded up, and at most 2**63 - 1."""
    return math.ceil(min(account.share(), _INFINITE_SHARE))


def _use_by_local_queue(jobs: Iterable[tuple[Job, Plan, Grant]]) -> dict[tuple[str, str], dict[str, dict[str, float]]]:
    """Return the quota that these jobs use, by LocalQueue, flavor and resource."""
    totals = Counter[tuple[str, str, str, str]]()
    for job, plan, grant in jobs:
        for role, count in Counter(place.role for place in plan).items():
            for charge in grant.charges.get(role, ()):
                totals[job.namespace, job.queue, charge.flavor, charge.resource] += count * charge.amount
    used: dict[tuple[str, str], dict[str, dict[str, float]]] = {}
    for (namespace, name, flavor, resource), amount in totals.items():
        used.setdefault((namespace, name), {}).setdefault(flavor, {})[resource] = whole_units(resource, amount)
    return used


def _quotas_in_use(queue: Queue) -> list[Quota]:
    """Return the quotas that the queue lists, and a zero one for any that jobs took before it was unlisted."""
    quotas = {FlavorResource(each.flavor, each.resource): each for group in queue.spec.groups for each in group.quotas}
    used = (quota_key for quota_key, balance in sorted(queue.account.balances.items()) if balance.now.used)
    return [
        *quotas.values(),
        *(Quota(*quota_key, nominal=0, borrowing_limit=0) for quota_key in used if quota_key not in quotas),
    ]


def _queue_quota_view(queue: Queue, quota: Quota) -> QuotaView:
    """Return the view of one of the queue's quotas, with its present usage."""
    balance = queue.account.balance(FlavorResource(quota.flavor, quota.resource))
    return quota_view(quota, balance.now.used, max(0, balance.now.used - quota.nominal), balance.available_now())


def quota_view(quota: Quota, used: int, borrowed: int, available: int) -> QuotaView:
    """Return the view of a quota with this usage, with CPU in cores."""
    resource = quota.resource
    return QuotaView(
        flavor=quota.flavor,
        resource=resource,
        used=whole_units(resource, used),
        nominal=whole_units(resource, quota.nominal),
        borrowed=whole_units(resource, borrowed),
        available=whole_units(resource, available),
        borrowing_limit=None if quota.borrowing_limit is None else whole_units(resource, quota.borrowing_limit),
        lending_limit=None if quota.lending_limit is None else whole_units(resource, quota.lending_limit),
    )


def _held_resources(nodes: Mapping[str, Node], active: _Jobs) -> Resources:
    """Return what these jobs hold of the nodes. A shared card counts once."""
    places = [place for _, status in active for place in status.held() if place.node in nodes]
    held = sum((place.resources for place in places), Resources())
    cards = {(place.node, card) for place in places for card in place.cards}
    return Resources(held.cpu_millis, held.memory_bytes, len(cards))


def capacity_as_quota(has: Resources, used: Resources, used_by_all: Resources) -> tuple[QuotaView, ...]:
    """Return the nodes' capacity, `has`, as the quotas of the built-in queue.

    `used` is what that queue's own jobs hold. What the jobs of all queues leave, after `used_by_all`, is available.
    """
    free = has.beyond(used_by_all)
    amounts = (
        (CPU, has.cpu_millis, used.cpu_millis, free.cpu_millis),
        (MEMORY, has.memory_bytes, used.memory_bytes, free.memory_bytes),
        (GPU, has.gpus, used.gpus, free.gpus),
    )
    return tuple(quota_view(Quota("", name, size), taken, 0, left) for name, size, taken, left in amounts if size)
