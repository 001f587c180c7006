"""The constraints on where a replica may run: Kubernetes' selectors and taints, and HAMi's rules for cards."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

HOSTNAME_LABEL = "kubernetes.io/hostname"
NODE_NAME_FIELD = "metadata.name"
"""Selectors find a node's name under this key, as if it were a label."""


class Requirement(Struct, frozen=True):
    """One match expression of a Kubernetes label selector."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        """Return whether these labels meet the requirement."""
        value = labels.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        if value is None or len(self.values) != 1 or not all(map(_is_integer, (value, *self.values))):
            return False
        return int(value) > int(self.values[0]) if self.operator == "Gt" else int(value) < int(self.values[0])

    def describe(self) -> str:
        """Return it as kubectl writes a selector, such as `pool=spot` or `zone notin (a,b)`."""
        values = ",".join(self.values)
        if self.operator in ("Exists", "DoesNotExist"):
            return self.key if self.operator == "Exists" else f"!{self.key}"
        if len(self.values) != 1:
            return f"{self.key} {self.operator.lower()} ({values})"
        sign = {"In": "=", "NotIn": "!=", "Gt": ">", "Lt": "<"}[self.operator]
        return f"{self.key}{sign}{values}"


Selector = tuple[Requirement, ...]
"""Requirements that must all hold, so an empty selector selects everything."""


def selects(selector: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    """Return whether the labels meet every requirement of the selector."""
    return all(requirement.holds(labels) for requirement in selector)


def selector_of(labels: Mapping[str, str]) -> Selector:
    """Return a selector that requires exactly these values of these labels."""
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


class Taint(Struct, frozen=True):
    key: str
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] = "NoSchedule"

    def describe(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(Struct, frozen=True):
    """A Kubernetes toleration. An empty key or effect stands for every one."""

    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: str = ""

    def covers(self, taint: Taint) -> bool:
        """Return whether this tolerates the taint."""
        same_value = self.operator == "Exists" or self.value == taint.value
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and same_value


def untolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> Taint | None:
    """Return the first taint that keeps a replica with these tolerations off, or None."""
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(toleration.covers(taint) for toleration in tolerations):
            return taint
    return None


class Policy(StrEnum):
    """How to choose among the places where a replica fits."""

    LEAST_WASTE = "least-waste"
    BINPACK = "binpack"
    SPREAD = "spread"
    BEST_FIT = "best-fit"


class CardRules(Struct, frozen=True, omit_defaults=True):
    """The rules for which cards a replica may get, and how they are chosen.

    Types match as HAMi's do, as a part of the model's name in any case. Ids and `models` match exactly.
    """

    use_types: tuple[str, ...] = ()
    avoid_types: tuple[str, ...] = ()
    use_ids: tuple[str, ...] = ()
    avoid_ids: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    largest_bytes: int | None = None
    """Only cards with at most this much memory: what a quota in GPU memory can pay for.

    Cards whose memory is not known pass only if it is zero.
    """
    numa_bind: bool = False
    best_linked: bool = False
    """HAMi's `topology-aware`: choose the cards by the links between them."""
    unused_only: bool = False
    """HAMi's `mutex`: start only on cards that are not in use. It keeps no later job off them."""
    weights: tuple[int, int, int] = (1, 1, 1)
    """The weights of slots, cores and memory in a card's binpack or spread score."""
    whole_types: tuple[str, ...] = ()
    """Those of `use_types` that must match whole words of the name, so that A10 does not take an A100."""


class TopologyRequest(Struct, frozen=True, omit_defaults=True):
    """A request that a role's replicas go into one domain of a topology level. `level` is a node label."""

    mode: Literal["required", "preferred", "unconstrained"]
    # A default from a factory is never omitted. The names of pod groups' roles are hashes of this JSON.
    level: str = field(default_factory=str)
    slices: tuple[tuple[str, int], ...] = ()
    """Pairs of a level and a size, the widest first. Each run of so many replicas must lie in one domain there."""
    group: str = ""
    """Two roles with the same group, of which one has a single replica, go into the same domain."""

    @property
    def required_labels(self) -> tuple[str, ...]:
        """Return the labels that a node must have, so that it is known to lie in a domain of each required level."""
        return (
            *((self.level,) if self.mode == "required" and self.level else ()),
            *(level for level, _ in self.slices),
        )

    @property
    def levels(self) -> tuple[str, ...]:
        """Return the levels that it names, the widest first."""
        return tuple(dict.fromkeys(filter(None, (self.level, *(level for level, _ in self.slices)))))


class Constraints(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """All that limits or steers the choice of a replica's node and cards."""

    node_selector: Selector = ()
    node_affinity: tuple[Selector, ...] = ()
    """The terms of a required node affinity. If there are any, one must hold."""
    tolerations: tuple[Toleration, ...] = ()
    topology: TopologyRequest | None = None
    cards: CardRules = CardRules()
    node_policy: Policy | None = None
    card_policy: Policy | None = None
    vetted: bool = False
    """Another scheduler has judged the nodes' cordons, taints and labels, and offers only those that pass."""
    claims: tuple[tuple[str, str], ...] = ()
    """The kind and the name of each ResourceClaim or ResourceClaimTemplate whose devices its pod gets."""

    def selects(self, labels: Mapping[str, str]) -> bool:
        """Return whether a node with these labels passes the node selector and the affinity."""
        return selects(self.node_selector, labels) and any(selects(term, labels) for term in self.node_affinity or [()])


def has_words(model: str, words: str) -> bool:
    """Return whether `words` is in the model's name, in any case, with no letter or digit on either side."""
    return re.search(rf"(?<![a-z0-9]){re.escape(words)}(?![a-z0-9])", model, re.IGNORECASE) is not None


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"[+-]?[0-9]{1,19}", text) is not None
