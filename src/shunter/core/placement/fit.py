"""Tests whether replicas fit on a node or card, and names the rule that says no.

Cards follow HAMi's rules and names.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shunter.core.placement.fleet import CardRoom, NodeRoom, tolerates_outside_use
from shunter.core.placement.requests import PodSetRequest
from shunter.model.constraints import CardRules, Constraints, has_words, selects, untolerated
from shunter.model.resources import ALL_CORES, Card, CardShare, Node

UNLIMITED = 2**31

Barred = frozenset[int]
"""The positions of a node's cards that a replica's rules keep it off."""


class Refusal(NamedTuple):
    """The first test that an eligible node fails."""

    reason: str
    cards: tuple[tuple[str, int], ...] = ()
    """If it fails for its cards, how many of them fail each test first."""
    resource: str = ""
    """The one of `Resources.others` that it lacks."""


def node_refusal(node: Node, labels: Mapping[str, str], constraints: Constraints) -> str:
    """Return the code of the reason why the node is ruled out however empty it is, or ""."""
    if constraints.vetted:
        return ""
    if node.cordoned:
        return "NodeCordoned"
    topology = constraints.topology
    if topology and not all(level in labels for level in topology.required_labels):
        return "NodeSelectorMismatch"
    if (constraints.node_selector or constraints.node_affinity) and not constraints.selects(labels):
        return "NodeSelectorMismatch"
    return "NodeTainted" if node.taints and untolerated(node.taints, constraints.tolerations) else ""


def refusal_cause(reason: str, node: Node, labels: Mapping[str, str], constraints: Constraints) -> str:
    """Return the taint or the part of a selector that is behind this answer of `node_refusal`."""
    if reason == "NodeTainted" and (taint := untolerated(node.taints, constraints.tolerations)):
        return taint.describe()
    if reason != "NodeSelectorMismatch":
        return ""
    if constraints.selects(labels):
        needed = constraints.topology.required_labels if constraints.topology else ()
        return next((level for level in needed if level not in labels), "")
    terms = constraints.node_affinity if selects(constraints.node_selector, labels) else (constraints.node_selector,)
    unmet = (next(each for each in term if not each.holds(labels)) for term in terms)
    return " or ".join(dict.fromkeys(each.describe() for each in unmet))


def suits_kind(rules: CardRules, model: str, memory_bytes: int) -> bool:
    """Return whether the rules allow a card of this model and memory."""
    name = model.upper()

    def is_of_type(part: str) -> bool:
        return has_words(model, part) if part in rules.whole_types else part.upper() in name

    return (
        (not rules.models or model in rules.models)
        and (not rules.use_types or any(map(is_of_type, rules.use_types)))
        and not any(part.upper() in name for part in rules.avoid_types)
        and (rules.largest_bytes in (None, memory_bytes) or 0 < memory_bytes < (rules.largest_bytes or 0))
    )


def suits_id(rules: CardRules, card_id: str) -> bool:
    """Return whether the rules allow the card with this id."""
    return (not rules.use_ids or card_id in rules.use_ids) and card_id not in rules.avoid_ids


def suits_card(rules: CardRules, card: Card) -> bool:
    """Return whether the rules allow both the card's kind and its id."""
    return suits_kind(rules, card.model, card.memory_bytes) and suits_id(rules, card.id)


def card_refusal(card: Card, room: CardRoom, share: CardShare | None, rules: CardRules) -> str:
    """Return the code of the first test that the card fails for this request, or ""."""
    if not card.healthy:
        return "CardNotHealth"
    if card.cordoned:
        return "CardCordoned"
    if not suits_kind(rules, card.model, card.memory_bytes):
        return "CardTypeMismatch"
    if not suits_id(rules, card.id):
        return "CardUuidMismatch"
    if share is None and room.used_slots <= 0:
        return "" if room.vacant else "CardInsufficientMemory"
    if share is None or room.held_whole:
        return "ExclusiveDeviceAllocateConflict"
    return share_refusal(room, share.memory_on(card.memory_bytes), share.cores, rules.unused_only)


def share_refusal(card: CardRoom, size: int, cores: int, unused_only: bool = False) -> str:
    """Return the code of the reason why the card has no room for this share, or "".

    The card must be open, and not held whole.
    """
    if card.used_slots >= card.slots:
        return "CardTimeSlicingExhausted" if card.slots else "CardNotShareable"
    if unused_only and card.used_slots > 0:
        return "ExclusiveDeviceAllocateConflict"
    if _free_bytes(card, size) < size:
        return "CardInsufficientMemory"
    if card.cores - card.used_cores < cores:
        return "CardInsufficientCore"
    if cores == card.cores == ALL_CORES and card.used_slots > 0:
        return "ExclusiveDeviceAllocateConflict"
    if cores == 0 and 0 < card.cores <= card.used_cores:
        return "CardComputeUnitsExhausted"
    return ""


def card_repeats(card: CardRoom, request: PodSetRequest) -> int:
    """Return how many of the replicas an open card has room for."""
    share = request.share
    if share is None:
        return card.vacant
    size, unused_only = share.memory_on(card.memory_bytes), request.constraints.cards.unused_only
    if share_refusal(card, size, share.cores, unused_only):
        return 0
    if unused_only or not size:
        return 1
    by_cores = (card.cores - card.used_cores) // share.cores if share.cores else UNLIMITED
    return min(card.slots - card.used_slots, _free_bytes(card, size) // size, by_cores)


def usable_cards(room: NodeRoom, barred: Barred, request: PodSetRequest) -> dict[int, int]:
    """Return, for the position of each card that has room, how many of the replicas it could take."""
    cards = room.cards
    return {at: repeats for at in room.open if at not in barred and (repeats := card_repeats(cards[at], request))}


def by_numa(room: NodeRoom, positions: Iterable[int]) -> dict[int, list[int]]:
    """Group these positions of cards by their NUMA node."""
    groups: dict[int, list[int]] = {}
    for position in positions:
        groups.setdefault(room.cards[position].numa, []).append(position)
    return groups


def capacity(room: NodeRoom, barred: Barred, request: PodSetRequest) -> int:
    """Return how many of the replicas an eligible node has the CPU, memory and cards for.

    The request's `count` is no limit here, and its other resources, such as host ports, are not looked at.
    """
    resources = request.resources
    most = room.free_cpu // resources.cpu_millis if resources.cpu_millis else UNLIMITED
    if resources.memory_bytes:
        most = min(most, room.free_memory // resources.memory_bytes)
    if most and resources.gpus:
        most = min(most, card_capacity(room, usable_cards(room, barred, request), request))
    return min(most, UNLIMITED)


def card_capacity(room: NodeRoom, repeats: Mapping[int, int], request: PodSetRequest) -> int:
    """Return how many of the replicas the node's cards can take, given what `usable_cards` found."""
    groups = by_numa(room, repeats).values() if request.constraints.cards.numa_bind else [repeats]
    return sum(_count_card_sets(request.resources.gpus, [repeats[position] for position in group]) for group in groups)


def _count_card_sets(size: int, repeats: list[int]) -> int:
    """Return how many sets of `size` different cards can be drawn. `repeats` has how many sets each card can be in."""
    left = sum(repeats)
    for roomiest in sorted(repeats, reverse=True):
        if size == 1 or roomiest <= left // size:
            break
        left, size = left - roomiest, size - 1
    return left // size


def _free_bytes(card: CardRoom, size: int) -> int:
    """Return the card's free memory for a share of this size. A share of all of it ignores slight outside use."""
    outside = 0 if size == card.memory_bytes and tolerates_outside_use(card) else card.outside_bytes
    return card.memory_bytes - card.used_bytes - outside
