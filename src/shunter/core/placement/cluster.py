"""The interface of placement, which admission and the simulator use.

A decision depends only on the nodes, what is held, the policy and the demand record. All else is a cache.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from msgspec.structs import replace

from shunter.core.placement import pods
from shunter.core.placement.demand import Demand, DemandRecord
from shunter.core.placement.fit import Refusal, share_refusal
from shunter.core.placement.fleet import Fleet, NodeUse
from shunter.core.placement.foreign_pods import ForeignPods, with_vacant_cards
from shunter.core.placement.fragmentation import Waste
from shunter.core.placement.planner import Planner
from shunter.core.placement.replacement import replace_node
from shunter.core.placement.requests import Gang, PodSetRequest
from shunter.core.placement.shortfall import Shortfall, find_shortfall, shortfall_among
from shunter.core.placement.slots import PodPlacement, PodRequest
from shunter.model.constraints import Policy
from shunter.model.resources import Assignment, Node, Plan, Resources


class Cluster:
    """The nodes and what is held on them. It says where a gang or a pod fits, or why it does not."""

    def __init__(
        self, nodes: Iterable[Node], policy: Policy = Policy.LEAST_WASTE, demand: DemandRecord | None = None
    ) -> None:
        self._demand = Demand(demand or DemandRecord())
        self._waste = Waste(self._demand.settled, {})
        self.foreign_pods = ForeignPods()
        self._set_fleet(Fleet(nodes), Policy(policy))

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self._fleet.by_name

    @property
    def policy(self) -> Policy:
        """Return the placement policy for replicas that name none."""
        return self._planner.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        for planner in (self._planner, *self._as_if_empty.values()):
            planner.policy = Policy(policy)

    @property
    def demand(self) -> DemandRecord:
        """Return what has been learnt of jobs' requests. It stays the same object until a job with GPUs is learnt."""
        return self._demand.record

    def set_nodes(self, nodes: Iterable[Node]) -> None:
        """Replace the whole set of nodes. What is held and what was learnt are kept."""
        by_name = {node.name: node for node in nodes}
        if by_name != self.nodes:
            self._set_fleet(Fleet(by_name.values(), self._fleet), self.policy)

    def learn(self, gang: Gang) -> None:
        """Count a job's requests as demand that the least-waste policy leaves room for.

        Call it once for each new job.
        """
        self._demand.learn(gang, self._usual_card_bytes)
        if self._demand.settled is not self._waste.tally:
            self._waste = Waste(self._demand.settled, self._waste.supply)
            for planner in (self._planner, *self._as_if_empty.values()):
                planner.waste = self._waste

    def take(self, plan: Plan) -> None:
        """Mark the plan's room as held.

        It checks nothing, so it may over-commit, or name nodes and cards that are gone.
        """
        self._fleet.book(plan, 1)

    def release(self, plan: Plan) -> None:
        """Mark the plan's room as free. This is the exact inverse of `take`, for any part of a plan."""
        self._fleet.book(plan, -1)

    def simulate_taken(self, plan: Plan, sign: int = 1) -> AbstractContextManager[None]:
        """Count the plan as taken inside the block, or with a sign of -1, as released."""
        return self._fleet.simulate(plan, sign)

    def occupy(self, key: str, node: str, resources: Resources | None, slots: Plan = ()) -> None:
        """Set what the foreign pod with this key holds, in place of what it held.

        `slots` are the cards that it is known to have. Such a pod may stay for ever, so `plan_if_empty` counts it.
        """
        self.foreign_pods.set(key, node, resources, slots, self._fleets_with_foreign_pods())

    def give_cards_to_foreign_pods(self) -> None:
        """Book vacant cards for the foreign pods that use more cards than could be booked for them so far."""
        self.foreign_pods.give_missing_cards(self._fleets_with_foreign_pods())

    def with_vacant_cards(self, place: Assignment) -> Assignment:
        """Return the place with vacant cards added for those that it lacks, or itself if none is vacant."""
        return with_vacant_cards(place, self._fleet)

    def fits(self, gang: Gang) -> bool:
        """Return whether `plan` would find a plan."""
        return self._planner.fits(gang)

    def plan(self, gang: Gang) -> Plan | None:
        """Return a place for every replica, in the gang's order, or None. It takes nothing."""
        return self._planner.plan(gang)

    def replace_node(self, gang: Gang, plan: Plan, node: str) -> Plan | None:
        """Return new places for the part of a held plan that is on a failed node, or None. It takes nothing."""
        return replace_node(self._planner, gang, plan, node)

    def is_open_to(self, request: PodSetRequest, node_name: str) -> bool:
        """Return whether the node exists and is healthy, and could hold such a replica if no job held anything."""
        planner = self._empty_planner(ignore_closed=False)
        index = planner.fleet.index.get(node_name)
        return index is not None and planner.shape(request).capacity(index) > 0

    def place_pod(self, pod: PodRequest, nodes: Collection[str]) -> PodPlacement | None:
        """Choose one of these nodes, and cards for each of the pod's containers, or return None. It takes nothing."""
        return pods.place_pod(self._planner, pod, nodes)

    def refusals(self, pod: PodRequest, nodes: Iterable[str]) -> dict[str, Refusal]:
        """Return, by name, why each of these nodes that has no room for the pod refuses it."""
        return pods.refusals(self._planner, pod, nodes)

    def accepts(self, plan: Plan) -> bool:
        """Return whether exactly this plan fits now. A replica without a node always does."""
        booked = []
        try:
            for assignment in plan:
                if assignment.node and not self._has_room_for(assignment):
                    return False
                self.take((assignment,))
                booked.append(assignment)
        finally:
            self._fleet.book(booked, -1)
        return True

    def capacity(self, request: PodSetRequest, node_name: str) -> int:
        """Return how many such replicas the node could take now, up to the request's count."""
        index = self._fleet.index.get(node_name)
        return 0 if index is None else min(request.count, self._planner.shape(request).capacity(index))

    def plan_if_empty(
        self, gang: Gang, *, prefer: Sequence[str] | None = None, ignore_closed: bool = False
    ) -> Plan | None:
        """Return the plan that the gang would get if no job held anything, or None.

        With `prefer`, only those nodes are used, and the earliest of them that will do. `ignore_closed` also disregards
        foreign pods, cordons, bad health and outside use, and so tells whether the gang could ever fit.
        """
        planner = self._empty_planner(ignore_closed)
        if prefer is None:
            return planner.plan(gang)
        index = planner.fleet.index
        return planner.plan(gang, [index[name] for name in dict.fromkeys(prefer) if name in index])

    def has_nodes(self, request: PodSetRequest) -> bool:
        """Return whether any node passes the request's selector and affinity, whatever its taints, cordon and size."""
        return self._planner.eligibility(request.constraints).has_nodes

    def card_sizes(self, request: PodSetRequest) -> tuple[int, ...]:
        """Return the distinct memory sizes, largest first, of the cards that pass the request's selector and rules."""
        return self._planner.eligibility(request.constraints).card_sizes

    def shortfall(self, gang: Gang) -> Shortfall:
        """Return why a gang that does not fit now does not."""
        return find_shortfall(self._planner, gang)

    def shortfall_if_empty(self, gang: Gang) -> Shortfall:
        """Return why a gang that could never fit would not, even on empty and open nodes."""
        return find_shortfall(self._empty_planner(ignore_closed=True), gang)

    def shortfall_among(self, request: PodSetRequest, nodes: Iterable[str]) -> Shortfall:
        """Return why one replica of the request fits on none of these nodes."""
        return shortfall_among(self._planner, request, nodes)

    def use_of(self, node_name: str) -> NodeUse:
        """Return what is held on the node and on each of its cards."""
        return self._fleet.use_of(node_name)

    def _empty_planner(self, ignore_closed: bool) -> Planner:
        """Return a planner for the same nodes with no job on them. See `plan_if_empty` for `ignore_closed`."""
        planner = self._as_if_empty.get(ignore_closed)
        if planner is None:
            fleet = Fleet(map(_fully_open, self._fleet.nodes) if ignore_closed else self._fleet.nodes)
            fleet.book(() if ignore_closed else self.foreign_pods.all_places(), 1)
            planner = self._as_if_empty[ignore_closed] = Planner(fleet, self.policy, self._waste)
        return planner

    def _fleets_with_foreign_pods(self) -> list[Fleet]:
        """Return the fleets in which foreign pods are booked: the real one, and the one without jobs."""
        empty = self._as_if_empty.get(False)
        return [self._fleet, empty.fleet] if empty else [self._fleet]

    def _set_fleet(self, fleet: Fleet, policy: Policy) -> None:
        """Switch to a new set of nodes, and rebuild the planners and the waste estimates that depend on them."""
        supply = Counter((card.model, card.memory_bytes) for node in fleet.nodes for card in node.cards)
        if list(supply.items()) != list(self._waste.supply.items()):
            self._waste = Waste(self._demand.settled, supply)
        self._usual_card_bytes = supply.most_common(1)[0][0][1] if supply else 0
        self._fleet = fleet
        self._planner = Planner(fleet, policy, self._waste)
        self._as_if_empty: dict[bool, Planner] = {}

    def _has_room_for(self, assignment: Assignment) -> bool:
        """Return whether the replica's node is open, and has its resources and its very cards free."""
        index = self._fleet.index.get(assignment.node)
        if index is None:
            return False
        node, room, resources = self._fleet.nodes[index], self._fleet.room(index), assignment.resources
        if node.cordoned or room.free_cpu < resources.cpu_millis or room.free_memory < resources.memory_bytes:
            return False
        if resources.others and not self._fleet.repeats(index, resources.others, 1):
            return False
        return self.has_cards_for(assignment)

    def has_cards_for(self, assignment: Assignment) -> bool:
        """Return whether the replica's cards have room for it, whatever else its node lacks. The node must exist."""
        index = self._fleet.index[assignment.node]
        node, room = self._fleet.nodes[index], self._fleet.room(index)
        open_cards = {node.cards[position].id: room.cards[position] for position in room.open}
        for number, card_id in enumerate(assignment.cards):
            card = open_cards.pop(card_id, None)
            if card is None:
                return False
            if not assignment.card_bytes:
                if not card.vacant:
                    return False
            elif share_refusal(card, assignment.card_bytes[number], assignment.card_cores):
                return False
        return True


def _fully_open(node: Node) -> Node:
    """Return the node as if it and its cards were healthy, uncordoned and free of outside processes."""
    cards = tuple(replace(card, healthy=True, cordoned=False, outside_bytes=0) for card in node.cards)
    return replace(node, cards=cards, cordoned=False)
