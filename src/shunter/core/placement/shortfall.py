"""Works out why a gang does not fit."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from shunter.core.placement import fit
from shunter.core.placement.fleet import Fleet
from shunter.core.placement.planner import Planner
from shunter.core.placement.requests import Gang, PodSetRequest
from shunter.model.constraints import TopologyRequest
from shunter.model.queues import PODS
from shunter.model.resources import HOST_PORT
from shunter.model.units import plural

_MOST_GROUPS_TOLD = 8
_WORDS = {
    "NodeCordoned": "cordoned",
    "NodeSelectorMismatch": "outside its selector",
    "NodeTainted": "tainted",
    "NodeNotOffered": "ruled out by kube-scheduler",
    "NodeInsufficientCpu": "with too little CPU free",
    "NodeInsufficientMemory": "with too little memory free",
    "NodeInsufficientDevice": "with too few cards",
    "NodeUnfitCards": "without the cards free",
    "CardNotHealth": "unhealthy",
    "CardCordoned": "cordoned",
    "CardTypeMismatch": "of another type",
    "CardUuidMismatch": "ruled out by id",
    "NumaNotFit": "free, but on different NUMA nodes",
    "CardTimeSlicingExhausted": "out of slots",
    "CardNotShareable": "without HAMi's device plugin",
    "ExclusiveDeviceAllocateConflict": "in use",
    "CardInsufficientMemory": "with too little memory free",
    "CardInsufficientCore": "with too few cores free",
    "CardTooDear": "larger than the queue's GPU memory quota can pay for",
    "CardOfAnotherFlavor": "of another flavor",
    "CardComputeUnitsExhausted": "out of cores",
    "AllocatedCardsInsufficientRequest": "free",
}


class Shortfall(Struct, frozen=True):
    """Why a gang's first role without room has none. The reasons are those that one replica more would meet."""

    role: str
    replicas_wanted: int
    replicas_fitting: int
    """How many replicas fit, inside one domain if its topology requires that."""
    node_causes: dict[tuple[str, str], int] = {}
    """The number of nodes that fail each test first, by the test and its taint, selector or resource, if any."""
    card_reasons: dict[str, int] = {}
    """The number of cards that fail each test first, on the nodes under `NodeUnfitCards`."""
    topology: str = ""
    """Words such as `in one rack`, if there is room, but not as the topology request asks for it."""
    nearest: str | None = None
    """The eligible node that is closest to taking one more replica."""


def describe_nodes(shortfall: Shortfall) -> str:
    """Return words such as `3 nodes tainted spot:NoSchedule, 1 node cordoned`, the commonest cause first."""
    groups = sorted(shortfall.node_causes.items(), key=lambda item: (-item[1], item[0]))
    parts = [f"{plural(count, 'node')} {_describe_cause(*cause)}" for cause, count in groups[:_MOST_GROUPS_TOLD]]
    if rest := sum(count for _, count in groups[_MOST_GROUPS_TOLD:]):
        parts.append(f"{plural(rest, 'node')} ruled out in other ways")
    return ", ".join(parts)


def describe_cards(reasons: dict[str, int]) -> str:
    """Return words such as `3 GPUs in use, 1 GPU unhealthy`, the commonest cause first."""
    commonest = sorted(reasons.items(), key=lambda item: (-item[1], item[0]))
    return ", ".join(f"{plural(count, 'GPU')} {_WORDS.get(code, code)}" for code, count in commonest)


def _describe_cause(reason: str, cause: str) -> str:
    """Return the words for nodes that fail this test, such as `tainted spot:NoSchedule`."""
    if reason != "NodeInsufficientResource":
        return f"{_WORDS.get(reason, reason)} {cause}".rstrip()
    if cause.startswith(HOST_PORT):
        return f"with {cause} in use"
    return "with no pod slot free" if cause == PODS else f"with too little {cause} free"


def find_shortfall(planner: Planner, gang: Gang) -> Shortfall:
    """Return the shortfall of the gang's first role that finds no room, alone or beside the other roles."""
    for request in gang:
        if planner.room_for(request) < request.count:
            return _role_shortfall(planner, request)
    turns = planner.hardest_first(gang)
    plans = planner.place_roles(gang, turns)
    if len(plans) == len(gang):
        return Shortfall(gang[0].role, gang[0].count, gang[0].count) if gang else Shortfall("", 0, 0)
    with planner.fleet.simulate(tuple(chain.from_iterable(plans.values()))):
        return _role_shortfall(planner, gang[turns[len(plans)]])


def shortfall_among(planner: Planner, request: PodSetRequest, names: Iterable[str]) -> Shortfall:
    """Return the shortfall of one replica, on these nodes alone."""
    fleet, shape = planner.fleet, planner.shape(request)
    nodes, cards, distances = Counter[tuple[str, str]](), Counter[str](), []
    for index in {fleet.index[name] for name in names if name in fleet.index}:
        if not (refusal := shape.refusal(index)):
            return Shortfall(request.role, 1, 1)
        _count_refusal(refusal, nodes, cards)
        distances.append(
            (*_distance_from_fitting(fleet, index, shape.eligibility.barred[index] or frozenset(), request), index)
        )
    if unoffered := len(fleet.nodes) - len(distances):
        nodes["NodeNotOffered", ""] = unoffered
    nearest = fleet.nodes[min(distances)[-1]].name if distances else None
    return Shortfall(request.role, 1, 0, dict(nodes), dict(cards), nearest=nearest)


def _describe_topology(asked: TopologyRequest) -> str:
    """Return what a topology request requires, in words such as `in one block, with each 4 in one rack`."""
    parts = [f"in one {asked.level}"] if asked.mode == "required" else []
    parts += (f"with each {size} in one {level}" for level, size in asked.slices)
    return ", ".join([*parts, f"beside the rest of group {asked.group}"] if asked.group else parts)


def _role_shortfall(planner: Planner, request: PodSetRequest) -> Shortfall:
    """Place as many of the role's replicas as fit, and return why each node refuses one more."""
    fleet, fitting, asked_topology = planner.fleet, planner.room_for(request), request.constraints.topology
    is_scattered = asked_topology and planner.shape(request).total() >= request.count
    level = _describe_topology(asked_topology) if asked_topology and is_scattered else ""
    placed = planner.place(replace(request, count=fitting)) or ()
    nodes, cards, distances = Counter[tuple[str, str]](), Counter[str](), []
    with fleet.simulate(placed):
        tree, layout = planner.tree(request)
        domains = tree.domains[layout.depth if level and placed and layout.mode == "required" else 0]
        for index, barred in enumerate(planner.shape(request).eligibility.barred):
            if barred is None:
                about = fleet.nodes[index], fleet.labels[index], request.constraints
                reason = fit.node_refusal(*about)
                nodes[reason, fit.refusal_cause(reason, *about)] += 1
            elif refusal := planner.shape(request).refusal(index):
                _count_refusal(refusal, nodes, cards)
                elsewhere = placed and domains[index] != domains[fleet.index[placed[0].node]]
                distances.append((bool(elsewhere), *_distance_from_fitting(fleet, index, barred, request), index))
    nearest = fleet.nodes[min(distances)[-1]].name if distances else None
    return Shortfall(request.role, request.count, fitting, dict(nodes), dict(cards), level, nearest)


def _count_refusal(refusal: fit.Refusal, nodes: Counter[tuple[str, str]], cards: Counter[str]) -> None:
    """Add one node's refusal to the tallies of nodes and of cards."""
    nodes[refusal.reason, refusal.resource] += 1
    for reason, count in refusal.cards:
        cards[reason] += count


def _distance_from_fitting(fleet: Fleet, index: int, barred: fit.Barred, request: PodSetRequest) -> tuple[bool, float]:
    """Return whether the node is too small even when empty, and the sum of the parts of the request that it lacks."""
    resources, share, room = request.resources, request.share, fleet.room(index)
    lacking = sum(1 - fleet.repeats(index, ((name, 1),), amount) / amount for name, amount in resources.others)
    for asked, free in ((resources.cpu_millis, room.free_cpu), (resources.memory_bytes, room.free_memory)):
        lacking += max(0, asked - free) / (asked or 1)
    usable = fit.usable_cards(room, barred, request)
    gaps = []
    for position, card in enumerate(room.cards):
        size = share.memory_on(card.memory_bytes) if share else card.memory_bytes
        if position not in barred and card.healthy and not card.cordoned and size <= card.memory_bytes:
            missing = (size + card.used_bytes + card.outside_bytes - card.memory_bytes) / (size or 1)
            gaps.append(0.0 if position in usable else min(1.0, max(missing, 0.01)))
    if resources.gpus:
        lacking += 1 - sum(1 - gap for gap in sorted(gaps)[: resources.gpus]) / resources.gpus
    too_small = room.cpu_millis < resources.cpu_millis or room.memory_bytes < resources.memory_bytes
    too_small = too_small or any(fleet.nodes[index].amount_of(name) < amount for name, amount in resources.others)
    return too_small or len(gaps) < resources.gpus, lacking
