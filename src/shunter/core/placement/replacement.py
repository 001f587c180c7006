"""Finds new places for the replicas of a failed node, beside the rest of their gang, which keeps running."""

from itertools import chain

from msgspec.structs import replace

from shunter.core.placement.planner import Planner
from shunter.core.placement.requests import Gang, PodSetRequest
from shunter.core.placement.topology import DomainRooms, Layout
from shunter.model.resources import Plan

_Anchor = tuple[int, int]
"""A depth of the topology, and the domain there in which a replica must stay. Depth 0 is anywhere."""


def replace_node(planner: Planner, gang: Gang, plan: Plan, node: str) -> Plan | None:
    """Return new places for those of the plan that are on this node, or None if any has none.

    The requests must rule the node out.
    """
    moved: list[Plan] = []
    try:
        for request in gang:
            for anchor, steps in _lost_steps(planner, gang, request, (*plan, *chain(*moved)), node).items():
                if (places := _place_within(planner, request, anchor, steps)) is None:
                    return None
                planner.fleet.book(places, 1)
                moved.append(places)
        return tuple(chain(*moved))
    finally:
        planner.fleet.book(chain(*moved), -1)


def _lost_steps(
    planner: Planner, gang: Gang, request: PodSetRequest, plan: Plan, node: str
) -> dict[_Anchor, list[str]]:
    """Return the role's steps on the node, by the narrowest domain that replicas which stay hold them to."""
    tree, layout = planner.tree(request)
    index, group = planner.fleet.index, request.group
    kin = {each.role for each in gang if each is request or (group and each.group == group)}
    staying = [place for place in plan if place.role in kin and place.node != node and place.node in index]
    own = {_rank(place.step): index[place.node] for place in staying if place.role == request.role}
    lost: dict[_Anchor, list[str]] = {}
    for step in (place.step for place in plan if place.role == request.role and place.node == node):
        anchor = 0, 0
        if layout.mode == "required" and staying:
            anchor = layout.depth, int(tree.domains[layout.depth][index[staying[0].node]])
        for depth, size in layout.slices.items():
            first = _rank(step) // size * size
            if (mate := next((own[rank] for rank in range(first, first + size) if rank in own), None)) is not None:
                anchor = depth, int(tree.domains[depth][mate])
        lost.setdefault(anchor, []).append(step)
    return lost


def _place_within(planner: Planner, request: PodSetRequest, anchor: _Anchor, steps: list[str]) -> Plan | None:
    """Return places for these steps inside the anchor's domain, with the narrower slices kept whole, or None."""
    (tree, layout), (depth, domain) = planner.tree(request), anchor
    inner = Layout(
        layout.levels, layout.mode, layout.depth, {at: size for at, size in layout.slices.items() if at > depth}
    )
    capacities = planner.shape(request).capacities() * (tree.domains[depth] == domain)
    if (spread := DomainRooms(tree, inner, capacities).spread(len(steps))) is None:
        return None
    places = planner.place_on(replace(request, count=len(steps)), spread)
    return tuple(replace(place, step=step) for place, step in zip(places, steps, strict=True))


def _rank(step: str) -> int:
    return int(step.rpartition("-")[2])
