"""Lists the flavors on which jobs of one shape could run in one queue.

They change only with the queues or the nodes.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shunter.core.admission import flavors
from shunter.core.admission.flavors import Site
from shunter.core.admission.quota import Account, Balance, Costs, FlavorResource
from shunter.core.admission.quota_usage import QuotaUsage, replica_usage
from shunter.core.placement.cluster import Cluster
from shunter.core.placement.requests import Gang, PodSetRequest
from shunter.core.placement.shortfall import describe_nodes
from shunter.model.amounts import describe_amount, format_amount
from shunter.model.job import Role
from shunter.model.queues import CPU, DEVICE_CLASS_PREFIX, ClusterQueue, ResourceFlavor
from shunter.model.resources import Assignment, Charge, Grant, Plan
from shunter.model.units import plural
from shunter.model.views import Reason

TOO_LARGE = "ExceedsCapacity"
_ONE_CORE = 1000
_MOST_OPTIONS = 256
_UNSEEN_CARD_BYTES = 80 * 2**30
"""What a card is taken to have when its node does not exist yet."""
_UNKNOWN_MEMORY = (
    "its queue counts GPUs only by their memory, so it cannot use nodes that lack the label nvidia.com/gpu.memory; "
    "label them, or give the queue a quota of nvidia.com/gpu"
)


class _RoleChoice(NamedTuple):
    """One role on one flavor of each resource group that it touches."""

    request: PodSetRequest
    flavors: tuple[str, ...]
    placed: bool
    charges: Callable[[int | None], tuple[Charge, ...]]
    """Returns a replica's charges, given its cards' memory, or None for the most that it could get."""
    grows: bool = False
    """Whether an autoscaler may add nodes for it."""


class HeldQuota(NamedTuple):
    """The quota that a job holds while it waits to be placed."""

    costs: Costs
    checked_flavors: frozenset[tuple[str, str]] | None
    """The pairs of a role and a flavor for which it has passed admission checks. With None, it may change flavors."""
    provisioned: frozenset[str]
    """The roles whose nodes a check has had made."""


class FlavorAssignment:
    """A choice of flavors for every role of a job, with its `costs` in quota and the `gang` that must be placed."""

    def __init__(
        self,
        choices: tuple[_RoleChoice, ...],
        account: Account,
        cluster: Cluster,
        *,
        checks: tuple[str, ...] | None = None,
        held: Costs = (),
    ) -> None:
        """Unless `checks` is None, the job gets only its quota, and is placed later. `held` is not charged again."""
        if checks is not None:
            choices = tuple(choice._replace(placed=False) for choice in choices)
        self._choices, self._cluster, self.checks = choices, cluster, checks
        self._grant = Grant(account.name, {choice.request.role: choice.charges(None) for choice in choices})
        self.gang: Gang = tuple(choice.request for choice in choices if choice.placed)
        self.flavors = tuple(dict.fromkeys(name for choice in choices for name in choice.flavors))
        self.costs = total_costs(
            self._grant, {choice.request.role: choice.request.count for choice in choices}, account
        )
        if held:
            self.costs = tuple((each, max(0, amount - dict(held).get(each, 0))) for each, amount in self.costs)
        self.quota_keys = frozenset(balance.quota_key for balance, _ in self.costs)
        self._placeable = -1, False

    @property
    def requests(self) -> Gang:
        """Return every role's request, also those that are admitted on quota alone."""
        return tuple(choice.request for choice in self._choices)

    @property
    def placeable(self) -> bool:
        """Return whether the nodes and cards that are open could take the job, once their jobs have ended."""
        version = self._cluster.foreign_pods.version
        if self._placeable[0] != version:
            self._placeable = version, not self.gang or self._cluster.plan_if_empty(self.gang) is not None
        return self._placeable[1]

    def complete_plan(self, placed: Plan) -> Plan:
        """Return the plan for `gang`, extended with the replicas that are admitted on quota alone."""
        if len(self.gang) == len(self._choices):
            return placed
        places = iter(placed)
        return tuple(
            next(places) if is_placed else Assignment(f"{request.role}-{index}", "", request.resources)
            for request, _, is_placed, *_ in self._choices
            for index in range(request.count)
        )

    def grant(self, plan: Plan) -> Grant:
        """Return the quota charged for this plan. GPU memory is charged for the largest card that a role really got."""
        charges = self._grant.charges
        for choice in self._choices:
            if choice.placed and choice.request.constraints.cards.largest_bytes:
                sizes = [
                    card.memory_bytes
                    for place in plan
                    if place.role == choice.request.role and place.node
                    for card in self._cluster.nodes[place.node].cards
                    if card.id in place.cards
                ]
                charges = charges | {choice.request.role: choice.charges(max(sizes, default=None))}
        return self._grant if charges is self._grant.charges else Grant(self._grant.queue, charges)


def total_costs(grant: Grant, replicas: dict[str, int], account: Account) -> Costs:
    """Return what the grant uses of each of the account's balances, given the number of replicas of each role."""
    totals: dict[Balance, int] = {}
    for role, charges in grant.charges.items():
        for charge in charges if replicas.get(role) else ():
            balance = account.balance(FlavorResource(charge.flavor, charge.resource))
            totals[balance] = totals.get(balance, 0) + charge.amount * replicas[role]
    return tuple(totals.items())


class FlavorOptions:
    """The possible `assignments` for a job in a queue, in its order of flavors, and `refusals` for the others."""

    def __init__(
        self, roles: tuple[Role, ...], queue: ClusterQueue | None, account: Account, site: Site, held: HeldQuota | None
    ) -> None:
        self._roles, self._queue, self._account, self._site, self._held = roles, queue, account, site, held
        self._groups = queue.groups if queue else ()
        self._smaller: dict[int, FlavorOptions] = {}
        self.elastic = next((role for role in roles if (role.min_replicas or role.replicas) < role.replicas), None)
        """The role that may start with fewer replicas, if there is one."""
        self.refusals: list[Reason] = []
        possible = list(filter(self._is_possible, self.all_assignments()))
        self.on_new_nodes = tuple(each for each in possible if each.checks == ())
        """The assignments under which it holds quota while an autoscaler adds nodes. They are the last resort."""
        self.preferred = tuple(each for each in possible if each.checks != ())
        self.assignments = self.preferred + self.on_new_nodes

    def with_replicas(self, count: int) -> "FlavorOptions":
        """Return the options of the same job with only so many replicas of its elastic role."""
        if count not in self._smaller:
            roles = tuple(replace(role, replicas=count) if role is self.elastic else role for role in self._roles)
            self._smaller[count] = FlavorOptions(roles, self._queue, self._account, self._site, self._held)
        return self._smaller[count]

    @property
    def smallest(self) -> "FlavorOptions":
        """Return the options of the same job at the smallest size that it accepts."""
        return self.with_replicas(self.elastic.min_replicas or 1) if self.elastic else self

    def all_assignments(self) -> Iterator[FlavorAssignment]:
        """Yield the flavor assignments, also those that the quota or the nodes could never hold.

        It adds to `refusals` the flavors that a role may not use. Where there are more than `_MOST_OPTIONS`
        combinations, it yields only one for each flavor.
        """
        default_cpu = self._default_cpu()
        roles = (role.effective() for role in self._roles)
        by_role = [list(self._role_choices(role, role.resources.cpu_millis or default_cpu)) for role in roles]
        combinations: Iterator[tuple[_RoleChoice, ...]] = itertools.product(*by_role)
        if math.prod(map(len, by_role)) > _MOST_OPTIONS:
            # Too many to try, so roles move through the flavors together.
            names = dict.fromkeys(name for group in self._groups for name in group.flavors)
            combinations = (
                tuple(next((each for each in choices if name in each.flavors), choices[0]) for choices in by_role)
                for name in names
            )
        return itertools.chain.from_iterable(map(self._assignments_of, combinations))

    def _assignments_of(self, choices: tuple[_RoleChoice, ...]) -> Iterator[FlavorAssignment]:
        """Yield the ways in which the job can have these flavors: at once, after checks, or on nodes yet to come."""
        assign, held = partial(FlavorAssignment, choices, self._account, self._site.cluster), self._held
        pairs = {(choice.request.role, name) for choice in choices for name in choice.flavors}
        checks = self._queue.checks_for({name for _, name in pairs}) if self._queue else ()
        if held:
            if not checks if held.checked_flavors is None else pairs == held.checked_flavors:
                yield assign(held=held.costs)
        elif checks:
            yield assign(checks=checks)
        else:
            yield assign()
            if any(choice.grows for choice in choices):
                yield assign(checks=())

    def _default_cpu(self) -> int:
        """Return the millicores that a replica with no CPU request counts as.

        On one machine that is one core, or less if the gang would not fit. On a cluster it is none.
        """
        if not self._site.one_machine:
            return 0
        quota_keys = [
            FlavorResource(name, CPU) for group in self._groups if CPU in group.resources for name in group.flavors
        ]
        quota = max((self._account.balance(quota_key).ceiling() for quota_key in quota_keys), default=0)
        room = self._site.machine.cpu_millis
        asked = sum(role.resources.cpu_millis * role.replicas for role in self._roles)
        unasked = sum(role.replicas for role in self._roles if not role.resources.cpu_millis)
        return max(1, min(_ONE_CORE, (min(quota or room, room) - asked) // max(unasked, 1)))

    def _role_choices(self, role: Role, cpu_millis: int) -> Iterator[_RoleChoice]:
        """Yield each choice of flavors and card size that is open to the role, and note why the others are not."""
        site, covered = self._site, {resource for group in self._groups for resource in group.resources}

        def usage_on(card_bytes: int) -> QuotaUsage:
            return replica_usage(role, cpu_millis, card_bytes, covered, site.catalog.configuration)

        amounts, uncovered = usage_on(_UNSEEN_CARD_BYTES)
        if uncovered and self._queue:
            message = f"queue {self._queue.name} has no quota for {', '.join(uncovered)}"
            if DEVICE_CLASS_PREFIX in message:
                message += "; give it one, or name the class in resources.deviceClassMappings of the Configuration"
            self._refuse("ResourceNotCovered", message)
            return
        groups = [group for group in self._groups if amounts.keys() & group.resources]
        depends_on_card = usage_on(_UNSEEN_CARD_BYTES // 2).amounts != amounts
        charged = replace(role, resources=replace(role.resources, cpu_millis=cpu_millis))
        for chosen in itertools.islice(
            itertools.product(*(self._usable_flavors(role, group.flavors) for group in groups)), _MOST_OPTIONS
        ):
            if (request := flavors.request_on_flavors(charged, chosen, site)) is None:
                self._refuse("NoMatchingFlavor", "the flavors that it needs have node labels that contradict")
                continue
            names = tuple(flavor.name for flavor in chosen)
            flavor_of = {name: flavor for group, flavor in zip(groups, names, strict=True) for name in group.resources}
            # A role that asks for nothing takes no flavor, and may land on the nodes of any.
            anywhere = (site.catalog.flavors.get(name) for group in self._groups for name in group.flavors)
            grows = bool(site.autoscaler) and flavors.can_grow(role, chosen)
            unknown = any(flavors.room_is_unknown(flavor, site, grows) for flavor in chosen or filter(None, anywhere))
            placed = role.placed and (not unknown or bool(self._held and role.name in self._held.provisioned))
            sizes = site.cluster.card_sizes(request) if depends_on_card else ()
            for size in (sizes if placed else sizes[:1]) or (None,):
                if size == 0 and usage_on(0).uncovered:
                    self._refuse("ResourceNotCovered", _UNKNOWN_MEMORY)
                    continue
                cards = replace(request.constraints.cards, largest_bytes=size)
                limited = replace(request, constraints=replace(request.constraints, cards=cards))
                most_bytes = _UNSEEN_CARD_BYTES if size is None else size
                charges = partial(_charges, usage_on, flavor_of, most_bytes)
                yield _RoleChoice(limited, names, placed, charges, placed and grows)

    def _usable_flavors(self, role: Role, names: tuple[str, ...]) -> list[ResourceFlavor]:
        """Return those of a resource group's flavors that the role may use, and note why it may not use the others."""
        usable = []
        for flavor in filter(None, map(self._site.catalog.flavors.get, names)):
            if flavor_objection := flavors.flavor_objection(role, flavor, self._site):
                self._refuse("NoMatchingFlavor", flavor_objection)
            else:
                usable.append(flavor)
        passed_over = flavors.topology_objections(role, usable, self._site)
        for flavor_objection in passed_over.values():
            self._refuse("NoMatchingFlavor", flavor_objection)
        return [flavor for flavor in usable if flavor.name not in passed_over]

    def _is_possible(self, assignment: FlavorAssignment) -> bool:
        """Return whether the quota and the nodes could hold the assignment if nothing else ran.

        If not, the reason is added to `refusals`.
        """
        for balance, amount in assignment.costs:
            if amount > (most := balance.ceiling()):
                flavor, resource = balance.quota_key
                self._refuse(
                    "ExceedsMaxQuota",
                    f"needs {describe_amount(resource, amount)}, and the most that queue {self._account.name} can "
                    f"ever have of flavor {flavor} is {format_amount(resource, most)}",
                )
                return False
        if assignment.gang and self._site.cluster.plan_if_empty(assignment.gang, ignore_closed=True) is None:
            where = f" of flavor {', '.join(assignment.flavors)}" if assignment.flavors else ""
            asked = _describe_gang(assignment.gang)
            message = f"{asked} would not fit on the nodes and cards{where} even if they were empty"
            if not self._site.one_machine and (causes := self._describe_misfit(assignment.gang)):
                message += f" ({causes})"
            cards = (card for node in self._site.cluster.nodes.values() for card in node.cards)
            if any(request.share for request in assignment.gang) and not any(card.slots for card in cards):
                message += "; to share a card, its node needs HAMi's device plugin"
            self._refuse(TOO_LARGE, message)
            return False
        return True

    def _describe_misfit(self, gang: Gang) -> str:
        """Say what keeps the gang off the nodes when they are empty."""
        shortfall = self._site.cluster.shortfall_if_empty(gang)
        causes, fitting = describe_nodes(shortfall), shortfall.replicas_fitting
        return f"once {fitting} of role {shortfall.role} fit: {causes}" if causes and fitting else causes

    def _refuse(self, code: str, message: str) -> None:
        """Add a reason to `refusals`, unless it is there already."""
        if Reason(code, message) not in self.refusals:
            self.refusals.append(Reason(code, message))


def _describe_gang(gang: Gang) -> str:
    """Return words such as `2 replicas with 1 GPU each`. Roles that ask for the same are counted together."""
    counts = Counter[str]()
    for request in gang:
        counts[request.resources.describe()] += request.count
    parts = []
    for asked, count in counts.items():
        size = f" with {asked} each" if count > 1 else f" with {asked}"
        parts.append(plural(count, "replica") + (size if asked else ""))
    return " and ".join(parts)


def _charges(
    usage_on: Callable[[int], QuotaUsage], flavor_of: dict[str, str], most_bytes: int, card_bytes: int | None
) -> tuple[Charge, ...]:
    """Return one replica's charges on cards with `card_bytes` of memory, or if that is None, with `most_bytes`."""
    amounts = usage_on(card_bytes or most_bytes).amounts
    return tuple(Charge(flavor_of[resource], resource, amount) for resource, amount in amounts.items())
