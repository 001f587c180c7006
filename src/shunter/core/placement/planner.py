"""Places gangs: it finds a place for every replica, or for none."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from shunter.core.placement import topology
from shunter.core.placement.eligibility import Eligibility
from shunter.core.placement.fleet import Fleet
from shunter.core.placement.fragmentation import Waste
from shunter.core.placement.requests import Gang, PodSetRequest
from shunter.core.placement.shapes import Shape
from shunter.core.placement.topology import DomainRooms, Layout, Spread, TopologyTree
from shunter.model.constraints import Constraints, Policy
from shunter.model.resources import Assignment, CardShare, Plan, Resources

_MOST_CELLS = 4_000_000
"""The most shapes times nodes that are cached, at 16 bytes each."""
_FEWEST_SHAPES, _MOST_SHAPES = 32, 1024
_MOST_TREES = 16
_MOST_ORDERS = 3


class Planner:
    """Makes plans on one fleet. It books replicas while it works, and leaves the fleet as it found it."""

    def __init__(self, fleet: Fleet, policy: Policy, waste: Waste) -> None:
        self.fleet = fleet
        self.policy = policy
        self.waste = waste
        self._most_shapes = max(_FEWEST_SHAPES, min(_MOST_SHAPES, _MOST_CELLS // max(1, len(fleet.nodes))))
        self._shapes: dict[tuple[Resources, CardShare | None, Constraints], Shape] = {}
        self._eligibilities: dict[Constraints, Eligibility] = {}
        self._trees: dict[tuple[str, ...], TopologyTree] = {}
        self._uses = 0

    def shape(self, request: PodSetRequest) -> Shape:
        """Return the cached `Shape` for replicas like these."""
        key = request.resources, request.share, request.constraints
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) >= self._most_shapes:
                by_age = sorted(self._shapes.items(), key=lambda entry: entry[1].last_used)
                self._shapes = dict(by_age[self._most_shapes // 4 :])
            shape = self._shapes[key] = Shape(self.fleet, request, self.eligibility(request.constraints))
        shape.last_used = self._uses = self._uses + 1
        return shape

    def eligibility(self, constraints: Constraints) -> Eligibility:
        """Return the cached `Eligibility` of the nodes and cards under these constraints."""
        eligibility = self._eligibilities.get(constraints)
        if eligibility is None:
            if len(self._eligibilities) >= self._most_shapes:
                self._eligibilities.clear()
            eligibility = self._eligibilities[constraints] = Eligibility(self.fleet, constraints)
        return eligibility

    def tree(self, request: PodSetRequest) -> tuple[TopologyTree, Layout]:
        """Return the topology tree for the request, and what the request asks for in that tree."""
        layout = Layout.of(request)
        if (levels := layout.levels) not in self._trees:
            if len(self._trees) >= _MOST_TREES:
                self._trees.clear()
            self._trees[levels] = TopologyTree(self.fleet.labels, levels)
        return self._trees[levels], layout

    def policies(self, constraints: Constraints) -> tuple[Policy, Policy]:
        """Return the policy for choosing the node, and the policy for choosing its cards."""
        return constraints.node_policy or self.policy, constraints.card_policy or self.policy

    def room_for(self, request: PodSetRequest) -> int:
        """Return how many replicas of the role would fit, were it alone."""
        asked = request.constraints.topology
        if asked is None or not (asked.mode == "required" or asked.slices):
            return self.shape(request).total()
        return DomainRooms(*self.tree(request), self.shape(request).capacities()).most()

    def fits(self, gang: Gang) -> bool:
        """Return whether every replica of the gang would find a place."""
        if len(gang) == 1:
            return self.room_for(gang[0]) >= gang[0].count
        return self.plan(gang) is not None

    def plan(self, gang: Gang, order: Sequence[int] | None = None) -> Plan | None:
        """Return a place for every replica, or None.

        `order` lists the indexes of the only nodes that may be used, and the earliest that will do are taken.
        """
        if len(gang) == 1:
            return self.place(gang[0], order)
        if any(self.room_for(request) < request.count for request in gang):
            return None
        # A policy that spreads the first roles thinly may leave no room for the last, where packing would.
        for packed in (False, True):
            turns = self.hardest_first(gang)
            for _ in range(min(len(gang), _MOST_ORDERS) or 1):
                plans = self.place_roles(gang, turns, order, packed)
                if len(plans) == len(gang):
                    return tuple(chain.from_iterable(plans[role] for role in range(len(gang))))
                turns.sort(key=next(role for role in turns if role not in plans).__ne__)
        return None

    def hardest_first(self, gang: Gang) -> list[int]:
        """Return the roles' positions, starting with the one that needs the most of the room there is for it."""
        return sorted(range(len(gang)), key=lambda role: self.room_for(gang[role]) / max(1, gang[role].count))

    def place_roles(
        self, gang: Gang, turns: list[int], order: Sequence[int] | None = None, packed: bool = False
    ) -> dict[int, Plan]:
        """Return the roles' plans by their position in the gang, up to the first role that finds no room.

        The roles are placed in the order of `turns`, each beside those before it. `order` and `packed` are as in
        `place`.
        """
        plans: dict[int, Plan] = {}
        try:
            for role in turns:
                if role in plans:
                    continue
                if pair := _group_of(gang, role):
                    found = self._place_group(gang, *pair, order, packed)
                else:
                    found = {} if (plan := self.place(gang[role], order, packed)) is None else {role: plan}
                if not found:
                    break
                plans |= found
                self.fleet.book(chain.from_iterable(found.values()), 1)
        finally:
            self.fleet.book(chain.from_iterable(plans.values()), -1)
        return plans

    def place(self, request: PodSetRequest, order: Sequence[int] | None = None, packed: bool = False) -> Plan | None:
        """Return a place for every replica of one role, or None.

        `order` is as in `plan`. If `packed`, best fit replaces the policy.
        """
        if not request.count:
            return ()
        shape, constraints = self.shape(request), request.constraints
        if order is not None or constraints.topology:
            spread, _ = self._spread_over_nodes(request, None, order)
            return None if spread is None else self.place_on(request, spread, packed)
        if request.count > 1 and shape.total() < request.count:
            return None
        policies = self._policies(constraints, packed)
        plan = self._place_each(request, shape, lambda: shape.best_node(*policies, self.waste), policies[1])
        return plan if len(plan) == request.count else None

    def place_on(self, request: PodSetRequest, spread: Spread, packed: bool = False) -> Plan:
        """Return the places of a role's replicas on these nodes, which must have room for them."""
        nodes = (index for index, count in spread for _ in range(count))
        return self._place_each(
            request, self.shape(request), nodes.__next__, self._policies(request.constraints, packed)[1]
        )

    def _policies(self, constraints: Constraints, packed: bool) -> tuple[Policy, Policy]:
        return (Policy.BEST_FIT, Policy.BEST_FIT) if packed else self.policies(constraints)

    def _place_each(
        self, request: PodSetRequest, shape: Shape, next_node: Callable[[], int | None], card_policy: Policy
    ) -> Plan:
        """Return the places of the replicas, each beside those before it, up to the first that gets no node."""
        booked: list[Assignment] = []
        try:
            while (index := next_node()) is not None:
                assignment = self._assign_replica(request, len(booked), shape, index, card_policy)
                if len(booked) + 1 == request.count:
                    return (*booked, assignment)
                booked.append(assignment)
                self.fleet.book((assignment,), 1)
            return tuple(booked)
        finally:
            self.fleet.book(booked, -1)

    def _place_group(
        self, gang: Gang, leader: int, workers: int, order: Sequence[int] | None, packed: bool
    ) -> dict[int, Plan]:
        """Return the plans of two roles that share a domain, by their positions in the gang, or none."""
        spread, leader_node = self._spread_over_nodes(gang[workers], gang[leader], order)
        if spread is None or leader_node is None:
            return {}
        first = self.place_on(gang[leader], [(leader_node, 1)])
        with self.fleet.simulate(first, 1):
            return {leader: first, workers: self.place_on(gang[workers], spread, packed)}

    def _spread_over_nodes(
        self, request: PodSetRequest, leader: PodSetRequest | None, order: Sequence[int] | None
    ) -> tuple[Spread | None, int | None]:
        """Return how many replicas go on each node, by the topology or the given order, and the leader's node."""
        (tree, layout), shape = self.tree(request), self.shape(request)
        if order is not None and not (layout.slices or leader):
            domains = tree.domains[layout.depth] if layout.mode == "required" else None
            return topology.fill_in_order(((at, shape.capacity(at)) for at in order), request.count, domains), None
        capacities, led = shape.capacities().copy(), self._room_beside(request, leader) if leader else None

        def spread_on(nodes: Sequence[int] | None) -> tuple[Spread | None, int | None]:
            is_open = nodes is None or np.isin(np.arange(len(capacities)), nodes)
            open_led = None if led is None else np.where(is_open, led, topology.NO_LEADER)
            rooms = DomainRooms(tree, layout, capacities * is_open, open_led)
            return rooms.spread(request.count), rooms.leader_node

        if order is None:
            return spread_on(None)
        return spread_on(order[: bisect_left(range(len(order)), True, key=lambda n: bool(spread_on(order[:n])[0]))])

    def _room_beside(self, request: PodSetRequest, leader: PodSetRequest) -> topology.Counts:
        """Return each node's room for the request's replicas if the leader were there, or `NO_LEADER`."""
        shape, leaders = self.shape(request), self.shape(leader).capacities()
        led = np.where(leaders > 0, 0, topology.NO_LEADER)
        for index in np.flatnonzero(leaders * shape.capacities()).tolist():
            with self.fleet.simulate(self.place_on(leader, [(index, 1)]), 1):
                led[index] = shape.capacity(index)
        return led

    def _assign_replica(
        self, request: PodSetRequest, rank: int, shape: Shape, index: int, policy: Policy
    ) -> Assignment:
        """Choose the cards for one replica on the node with this index, and return its place."""
        step, node, share = f"{request.role}-{rank}", self.fleet.nodes[index], request.share
        if not request.resources.gpus:
            return Assignment(step, node.name, request.resources)
        cards = [node.cards[at] for at in shape.choose_cards(index, policy, self.waste, request.count - rank - 1)]
        ids = tuple([card.id for card in cards])
        if share is None:
            return Assignment(step, node.name, request.resources, ids)
        sizes = tuple([share.memory_on(card.memory_bytes) for card in cards])
        return Assignment(step, node.name, request.resources, ids, sizes, share.cores)


def _group_of(gang: Gang, role: int) -> tuple[int, int] | None:
    """Return the positions of the leader and the workers of the role's group, or None if it is in no such pair."""
    members = [at for at, each in enumerate(gang) if each.group and each.group == gang[role].group and each.count]
    if len(members) != 2:
        return None
    leader, workers = sorted(members, key=lambda at: (gang[at].count, -at))
    return (leader, workers) if gang[leader].count == 1 else None
