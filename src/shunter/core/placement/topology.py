"""Spreads a role's replicas over racks, blocks and hosts, by Kueue's rules for topology-aware scheduling."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shunter.core.placement.requests import PodSetRequest
from shunter.model.constraints import HOSTNAME_LABEL, TopologyRequest

Counts = NDArray[np.int64]
Spread = list[tuple[int, int]]
"""Nodes by index, each with its number of replicas. Neighbours in the tree are neighbours here."""
NO_LEADER = -1
"""The room beside the leader, of a node or a domain that cannot hold the leader."""
_ANYWHERE = TopologyRequest("preferred")


class Layout(NamedTuple):
    """A topology request in the terms of a `TopologyTree`."""

    levels: tuple[str, ...]
    """The levels above the host, the widest first."""
    mode: str
    depth: int
    """The depth at which one domain is looked for. 1 is the widest level, and the last is the host."""
    slices: dict[int, int]
    """By depth, the size of the slices that must each lie in one domain there."""

    @classmethod
    def of(cls, request: PodSetRequest) -> "Layout":
        """Return the request's layout. If its flavor's topology lacks a level that it names, its own levels serve."""
        asked = request.constraints.topology or _ANYWHERE
        levels = tuple(level for level in request.levels if level != HOSTNAME_LABEL)
        named = tuple(level for level in asked.levels if level != HOSTNAME_LABEL)
        levels = levels if set(named) <= set(levels) else named
        depths = {level: depth for depth, level in enumerate((*levels, HOSTNAME_LABEL), 1)}
        unasked = 0 if asked.mode != "unconstrained" else 1 if asked.slices else len(levels) + 1
        slices = {depths[level]: size for level, size in asked.slices}
        return cls(levels, asked.mode, depths.get(asked.level, unasked), slices)

    @property
    def is_nested(self) -> bool:
        """Whether each kind of slice is at a level within that of the one before, as it must be."""
        depths = [self.depth, *self.slices]
        return depths == sorted(depths)


class TopologyTree:
    """The nodes grouped into domains at each level of a topology.

    Depth 0 is the whole cluster. Below the last level that it has a label for, a node is a domain by itself.
    """

    def __init__(self, labels: Sequence[Mapping[str, str]], levels: tuple[str, ...]) -> None:
        rows = [[0] * len(labels)]
        for depth, level in enumerate(levels):
            numbers: dict[tuple[int, str | int], int] = {}
            names = [own.get(level, "") if own.keys() & levels[depth:] else index for index, own in enumerate(labels)]
            rows.append([numbers.setdefault(path, len(numbers)) for path in zip(rows[-1], names, strict=True)])
        rows.append(list(range(len(labels))))
        self.domains = [np.array(row, np.int64) for row in rows]
        """At each depth, the number of each node's domain."""
        self.parents = [
            self.domains[max(0, depth - 1)][np.unique(row, return_index=True)[1]]
            for depth, row in enumerate(self.domains)
        ]
        """At each depth, the number of each domain's parent."""


class DomainRooms:
    """How many of a role's replicas each domain has room for, in whole slices, and the spread that follows from that.

    A *leader* is one more pod, of another role, that must lie in the same domain.
    """

    def __init__(self, tree: TopologyTree, layout: Layout, capacities: Counts, led: Counts | None = None) -> None:
        """`capacities` is each node's room. `led` is its room beside the leader, or `NO_LEADER`, if there is one."""
        self._tree, self._layout, self._has_leader = tree, layout, led is not None
        self._rooms: dict[int, Counts] = {}
        self._led: dict[int, Counts] = {}
        self._unsliced: dict[int, Counts] = {}
        """The room before it is cut to whole slices. Of domains with as many slices, the one with less goes first."""
        self._slice_depth = min(layout.slices, default=len(tree.domains) - 1)
        self.leader_node: int | None = None
        rooms = unsliced = capacities if layout.is_nested else capacities * 0
        for depth in range(len(tree.domains) - 1, -1, -1):
            size, parents = layout.slices.get(depth, 1), tree.parents[depth]
            self._unsliced[depth], self._rooms[depth] = unsliced, rooms // size * size
            rooms, unsliced = (_sum_by(parents, each) for each in (self._rooms[depth], unsliced))
            if led is not None:
                led = self._led[depth] = np.where(led < 0, NO_LEADER, led // size * size)
                beside = rooms[parents] - self._rooms[depth] + led
                np.maximum.at(best := np.full(len(rooms), NO_LEADER), parents, np.where(led < 0, NO_LEADER, beside))
                led = best

    def most(self) -> int:
        """Return how many replicas fit, without a leader."""
        return int(self._rooms[self._layout.depth if self._layout.mode == "required" else 0].max(initial=0))

    def spread(self, count: int) -> Spread | None:
        """Return where the replicas go, or None, and set `leader_node`.

        They go into the domain with the least room that holds them all, at the depth asked for or else a wider one.
        """
        layout = self._layout
        size = max(layout.slices.values(), default=1)
        count = -(-count // size) * size  # A job that has shrunk may end in a part of a slice.
        wider = {"required": (), "preferred": range(layout.depth - 1, -1, -1)}.get(layout.mode, (0,))
        for depth in (layout.depth, *wider):
            rooms = (self._led if self._has_leader else self._rooms)[depth]
            if len(enough := np.flatnonzero(rooms >= count)):
                if layout.mode == "unconstrained" and not depth:
                    return self._divide(
                        np.arange(len(self._rooms[layout.depth])), layout.depth, count, self._has_leader
                    )
                return self._descend(self._best(enough, rooms[enough], depth), depth, count, self._has_leader)
        return None

    def _descend(self, domain: int, depth: int, count: int, leads: bool) -> Spread:
        """Spread the replicas inside one domain. `leads` says that the leader goes there too."""
        if depth + 1 < len(self._tree.domains):
            return self._divide(np.flatnonzero(self._tree.parents[depth + 1] == domain), depth + 1, count, leads)
        if leads:
            self.leader_node = domain
        return [(domain, count)] if count else []

    def _divide(self, domains: NDArray[np.intp], depth: int, count: int, leads: bool) -> Spread:
        """Spread the replicas over these domains of one depth. The leader's domain is chosen first."""
        rooms, shares, has_leader, total = self._rooms[depth][domains], [], leads, count
        while count or leads:
            offered = self._led[depth][domains] if leads else rooms
            # The leader may go only where the rest of the replicas then still fit.
            usable = (offered >= 0) & (rooms.sum() - rooms + offered >= count) if leads else rooms > 0
            at = self._next_domain(np.flatnonzero(usable), offered, domains, depth, count)
            share = min(count, int(offered[at]))
            shares.append((int(domains[at]), depth, share, leads))
            rooms[at], count, leads = 0, count - share, False
        if depth < self._slice_depth:
            # Above the slices only the choice of domains matters, so their parts are divided as one.
            parts = np.isin(self._tree.parents[depth + 1], [domain for domain, *_ in shares])
            return self._divide(np.flatnonzero(parts), depth + 1, total, has_leader)
        return [each for share in shares for each in self._descend(*share)]

    def _next_domain(
        self, usable: NDArray[np.intp], rooms: Counts, domains: NDArray[np.intp], depth: int, count: int
    ) -> int:
        """Return the position of the domain to fill next: the tightest that holds the rest, or else the roomiest.

        An unconstrained request takes the fullest, as does any request inside the domain of a slice.
        """
        keys = rooms[usable]
        if self._layout.mode != "unconstrained" and depth <= self._slice_depth:
            is_enough = keys >= count
            usable, keys = (usable[is_enough], keys[is_enough]) if is_enough.any() else (usable, -keys)
        return int(np.searchsorted(domains, self._best(domains[usable], keys, depth)))

    def _best(self, domains: NDArray[np.intp], keys: Counts, depth: int) -> int:
        """Return the domain with the lowest key."""
        tied = domains[keys == keys.min()]
        return int(tied[self._unsliced[depth][tied].argmin()])


def _sum_by(groups: Counts, amounts: Counts) -> Counts:
    return np.bincount(groups, amounts, minlength=1).astype(np.int64)


def fill_in_order(rooms: Iterable[tuple[int, int]], count: int, domains: Counts | None = None) -> Spread | None:
    """Fill nodes in the order given, or return None. With `domains`, use only the first domain that holds all."""
    spreads: dict[int, Spread] = {}
    missing: dict[int, int] = {}
    for index, room in rooms:
        if room:
            domain = 0 if domains is None else int(domains[index])
            lacking = missing.get(domain, count)
            spreads.setdefault(domain, []).append((index, min(room, lacking)))
            if room >= lacking:
                return spreads[domain]
            missing[domain] = lacking - room
    return None
