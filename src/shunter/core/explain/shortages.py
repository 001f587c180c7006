"""Says what quota or room a waiting job lacks, by how much, and who holds it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shunter.core.admission.flavor_options import FlavorAssignment
from shunter.core.admission.manager import QueueManager
from shunter.core.admission.queue import AdmittedJob, Queue
from shunter.core.admission.quota import Balance
from shunter.core.control.validation import describe_rules
from shunter.core.placement.cluster import Cluster
from shunter.core.placement.fit import suits_card
from shunter.core.placement.requests import PodSetRequest
from shunter.core.placement.shortfall import Shortfall, describe_cards, describe_nodes
from shunter.model.amounts import describe_amount, format_amount
from shunter.model.job import Job
from shunter.model.queues import CPU, GPU, MEMORY
from shunter.model.resources import Assignment, Node, Resources, others_of
from shunter.model.units import format_memory, name_some, plural
from shunter.model.views import Reason

QUOTA = "WaitingForQuota"
ROOM = "InsufficientResources"
_MOST_JOBS_NAMED = 50
_IN_USE = (
    "ExclusiveDeviceAllocateConflict",
    "CardInsufficientMemory",
    "CardInsufficientCore",
    "CardTimeSlicingExhausted",
)


class Blocker(NamedTuple):
    """One reason why a job waits, with the names of the jobs that are in its way."""

    reason: Reason
    blocked_by: Sequence[str] = ()


def explain_assignment(job: Job, assignment: FlavorAssignment, queue: Queue, manager: QueueManager) -> list[Blocker]:
    """Return what the job lacks on these flavors.

    If it lacks quota, a lack of room is not told as well, since the jobs that end to free the quota also free room.
    """
    short = [(balance, amount) for balance, amount in assignment.costs if balance.available_now() < amount]
    if short:
        return [_explain_quota(job, balance, amount, queue, manager) for balance, amount in short]
    if excess := manager.cache.card_quotas.excess(job.namespace, assignment):
        return [Blocker(Reason(QUOTA, excess))]
    cluster = manager.site.cluster
    if not assignment.gang or cluster.fits(assignment.gang):
        return []
    shortfall = cluster.shortfall(assignment.gang)
    request = next(request for request in assignment.gang if request.role == shortfall.role)
    if manager.site.one_machine:
        return _explain_machine_room(job, assignment, request, shortfall, manager)
    return explain_cluster_room(job.namespace, assignment.flavors, request, shortfall, manager)


def _explain_quota(job: Job, balance: Balance, amount: int, queue: Queue, manager: QueueManager) -> Blocker:
    """Return how far short one quota is, and which jobs use it."""
    (flavor, resource), free = balance.quota_key, balance.available_now()
    several = any(len(group.flavors) > 1 for group in queue.spec.groups if resource in group.resources)
    needs = describe_amount(resource, amount) + (f" of flavor {flavor}" if several else "")
    own = format_amount(resource, balance.quota)
    ceiling = balance.ceiling()
    borrowing = f", or {format_amount(resource, ceiling)} by borrowing" if ceiling > balance.quota else ""
    message = (
        f"needs {needs} and queue {queue.name} has {format_amount(resource, free)} free (a quota of {own}{borrowing}): "
        f"{format_amount(resource, amount - free)} short"
    )
    at_limit = balance.limit is not None and balance.used + amount > balance.quota + balance.limit
    users = [
        admitted
        for admitted in manager.cache.jobs.values()
        if admitted.queue and (admitted.queue is queue or (admitted.queue.tree is queue.tree and not at_limit))
        if any(each.quota_key == balance.quota_key for each, _ in admitted.costs)
    ]

    def blame(admitted: AdmittedJob) -> tuple[int, int]:
        """Sort its own queue's jobs first, then those of borrowers, then those of owners, and the largest first."""
        assert admitted.queue is not None
        kin = 0 if admitted.queue is queue else 1 if admitted.queue.account.borrows(balance.quota_key) else 2
        return kin, -sum(held for each, held in admitted.costs if each.quota_key == balance.quota_key)

    users.sort(key=blame)
    within_its_own = max(balance.used, balance.now.used) + amount <= balance.quota
    if within_its_own and any(admitted.queue is not queue for admitted in users):
        users = [admitted for admitted in users if blame(admitted)[0] < 2] or users
        if queue.spec.preemption.reclaim == "Never":
            message += ", as its quota is lent out and reclaimWithinCohort is Never"
    return _held_by(QUOTA, message, job.namespace, users, queue)


def _explain_machine_room(
    job: Job, assignment: FlavorAssignment, request: PodSetRequest, shortfall: Shortfall, manager: QueueManager
) -> list[Blocker]:
    """Return which of the one machine's GPUs, CPU and memory are too few for the job, and who holds them."""
    node, cluster, jobs = manager.site.machine, manager.site.cluster, manager.cache.jobs.values()
    if node.cordoned:
        return [Blocker(Reason("NodeCordoned", "this machine is cordoned; `shunter uncordon --all` opens it"))]
    use, gang = cluster.use_of(node.name), assignment.gang
    demand = sum((each.resources * each.count for each in gang), Resources())
    blockers = []
    for resource, needed, free, holds in (
        (CPU, demand.cpu_millis, node.cpu_millis - use.cpu_millis, lambda place: place.resources.cpu_millis),
        (MEMORY, demand.memory_bytes, node.memory_bytes - use.memory_bytes, lambda place: place.resources.memory_bytes),
    ):
        if needed > max(0, free):
            message = _describe_gap(resource, needed, max(0, free))
            blockers.append(_held_by(ROOM, message, job.namespace, _jobs_holding(jobs, holds)))
    if request.resources.gpus:
        cards_only = replace(request, resources=Resources(gpus=request.resources.gpus), levels=())
        if len(gang) > 1 and all(each.constraints == request.constraints and not each.share for each in gang):
            cards_only = PodSetRequest(request.role, demand.gpus, Resources(gpus=1), None, request.constraints)
            shortfall = shortfall if cluster.fits((cards_only,)) else cluster.shortfall((cards_only,))
        if not blockers or not cluster.fits((cards_only,)):
            rules = request.constraints.cards
            suited = {card.id for card in node.cards if suits_card(rules, card)}
            flavor = f" of flavor {', '.join(assignment.flavors)}" if rules.models else ""
            shortfall = cluster.shortfall((cards_only,)) if blockers else shortfall
            message = _describe_card_shortage(cards_only, flavor, shortfall, node, cluster)
            on_them = _jobs_holding(jobs, lambda place: len(suited.intersection(place.cards)))
            blockers.insert(0, _held_by(ROOM, message, job.namespace, on_them))
    return blockers


def _describe_card_shortage(
    request: PodSetRequest, flavor: str, shortfall: Shortfall, node: Node, cluster: Cluster
) -> str:
    """Say how many cards, or what share of them, the request needs, and why the machine's will not do."""
    count, rules, share = request.resources.gpus, flavor + describe_rules(request.constraints.cards), request.share
    reasons = _card_reasons(request, shortfall)
    each = f" for each of {request.count} nodes" if request.count > 1 else ""
    if share is None:
        free = shortfall.replicas_fitting * count + reasons.pop("AllocatedCardsInsufficientRequest", 0)
        message = _describe_gap(GPU, count * request.count, free, rules)
        reasons = {code: cards for code, cards in reasons.items() if code not in _IN_USE}
    else:
        message = f"needs {share.describe()} of {plural(count, 'GPU')}{rules}{each}"
        message += f", and there is room for {shortfall.replicas_fitting}" if each else ""
        if not shortfall.replicas_fitting:
            message += _describe_nearest_card(request, node, cluster)
    if reasons:
        message += f" ({describe_cards(reasons)})"
    for card in node.cards:
        if card.outside_bytes > (0 if share else card.memory_bytes // 10):
            message += f"; processes outside Shunter hold {format_memory(card.outside_bytes)} of GPU {card.id}"
    return message


def _card_reasons(request: PodSetRequest, shortfall: Shortfall) -> dict[str, int]:
    """Return how many cards fail each test, with the true cause in place of a type mismatch.

    Placement reports `CardTypeMismatch` also for a card of another flavor, and for one that is larger than the queue's
    quota of GPU memory can pay for.
    """
    rules = request.constraints.cards
    if rules.use_types or rules.avoid_types:
        return dict(shortfall.card_reasons)
    meant = "CardOfAnotherFlavor" if rules.models else "CardTooDear"
    return {meant if code == "CardTypeMismatch" else code: count for code, count in shortfall.card_reasons.items()}


def _describe_nearest_card(request: PodSetRequest, node: Node, cluster: Cluster) -> str:
    """Return a clause that names the node's card that is nearest to holding the share, or ""."""
    share, rules = request.share, request.constraints.cards
    assert share is not None
    uses, gaps = cluster.use_of(node.name).cards, []
    for card in node.cards:
        needed, use = share.memory_on(card.memory_bytes), uses.get(card.id)
        suits = suits_card(rules, card)
        if not suits or needed > card.memory_bytes or not (card.healthy and card.slots) or card.cordoned:
            continue
        free = max(0, card.memory_bytes - card.outside_bytes - (use.memory_bytes if use else 0))
        cores = max(0, card.cores - (use.cores if use else 0))
        if free < needed:
            gap = needed - free
            gaps.append((gap, 0, f"{card.id} with {format_memory(free)} free: {format_memory(gap)}"))
        elif cores < share.cores:
            gaps.append((0, share.cores - cores, f"{card.id} with {cores}% of its cores free: {share.cores - cores}%"))
    return f"; the nearest is GPU {min(gaps)[2]} short" if gaps else ""


def explain_cluster_room(
    namespace: str, flavors: Sequence[str], request: PodSetRequest, shortfall: Shortfall, manager: QueueManager
) -> list[Blocker]:
    """Return why a cluster has too little room for the request, and what the nearest node lacks."""
    cluster, rules = manager.site.cluster, describe_rules(request.constraints.cards)
    size = request.resources.describe() + (f" ({request.share.describe()} of each)" if request.share else "")
    message = f"needs {plural(request.count, 'replica')} of {size or 'any size'}{rules}"
    message += f" on flavor {', '.join(flavors)}" if flavors else ""
    where = f" {shortfall.topology}" if shortfall.topology else ""
    message += f", and there is room for {shortfall.replicas_fitting}{where}"
    tallies = filter(None, (describe_nodes(shortfall), describe_cards(_card_reasons(request, shortfall))))
    message += f" ({'; '.join(tallies)})" if shortfall.node_causes else ""
    blockers = [Blocker(Reason("TopologyPlacementFailed" if where else ROOM, message))]
    if shortfall.nearest is not None:
        node, use = cluster.nodes[shortfall.nearest], cluster.use_of(shortfall.nearest)
        cards = sum(1 for card in use.cards.values() if card.slots)
        free = node.capacity.beyond(Resources(use.cpu_millis, use.memory_bytes, cards))
        others = {name: node.amount_of(name) - use.others.get(name, 0) for name, _ in request.resources.others}
        free = replace(free, others=others_of(others))
        has, lacking = free.describe(request.resources), request.resources.beyond(free).describe()
        message = f"the nearest node is {node.name}" + (f", with {has} free" if has else "")
        if not request.share and lacking:
            message += f": {lacking} short"
        elif request.share and (card := _describe_nearest_card(request, node, cluster)):
            message = f"the nearest node is {node.name}{card}"
        on_node = _jobs_holding(manager.cache.jobs.values(), lambda place: place.node == node.name)
        blockers.append(_held_by("NearestNode", message, namespace, on_node))
    return blockers


def _describe_gap(resource: str, needed: int, free: int, rules: str = "") -> str:
    """Say how much of a resource is needed, how much the machine has free, and the difference."""
    gap = f": {format_amount(resource, needed - free)} short" if needed > free else ""
    has = format_amount(resource, free)
    return f"needs {describe_amount(resource, needed)}{rules} and this machine has {has} free{gap}"


def _jobs_holding(jobs: Iterable[AdmittedJob], amount: Callable[[Assignment], int]) -> list[AdmittedJob]:
    """Return the jobs that hold any of what `amount` measures, the largest holder first."""
    amounts = {admitted: sum(map(amount, admitted.plan)) for admitted in jobs}
    return sorted(filter(amounts.get, amounts), key=lambda admitted: (-amounts[admitted], admitted.status.sequence))


def _held_by(code: str, message: str, namespace: str, jobs: list[AdmittedJob], queue: Queue | None = None) -> Blocker:
    """Return a blocker whose message ends by naming these jobs, with their queues if those are not `queue`."""
    names = [admitted.job.name_from(namespace) for admitted in jobs[:_MOST_JOBS_NAMED]]
    shown = [
        name + (f" (queue {admitted.queue.name})" if queue and admitted.queue and admitted.queue is not queue else "")
        for name, admitted in zip(names, jobs, strict=False)
    ]
    return Blocker(Reason(code, message + (f"; held by {name_some(shown, len(jobs))}" if names else "")), names)
