"""What jobs ask for and what machines have."""

from typing import Annotated

from msgspec import Meta, Struct

from shunter.model.units import format_cpu, format_memory, plural

Amount = Annotated[int, Meta(ge=0)]


class Resources(Struct, frozen=True):
    """An amount of each resource. In a request, zero means that none was asked for."""

    cpu_millis: Amount = 0
    memory_bytes: Amount = 0
    gpus: Amount = 0

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(
            self.cpu_millis + other.cpu_millis, self.memory_bytes + other.memory_bytes, self.gpus + other.gpus
        )

    def __mul__(self, count: int) -> "Resources":
        return Resources(self.cpu_millis * count, self.memory_bytes * count, self.gpus * count)

    def __bool__(self) -> bool:
        return bool(self.cpu_millis or self.memory_bytes or self.gpus)

    def beyond(self, other: "Resources") -> "Resources":
        """How much of each resource this has over `other`; never negative."""
        return Resources(
            max(0, self.cpu_millis - other.cpu_millis),
            max(0, self.memory_bytes - other.memory_bytes),
            max(0, self.gpus - other.gpus),
        )

    def overlaps(self, other: "Resources") -> bool:
        """Whether both have some of the same resource."""
        return self.beyond(other) != self

    def describe(self, kinds: "Resources | None" = None) -> str:
        """In words, such as `2 CPU, 8Gi memory`: the resources of which `kinds` (or this) has any."""
        kinds = self if kinds is None else kinds
        parts = [
            (kinds.cpu_millis, f"{format_cpu(self.cpu_millis)} CPU"),
            (kinds.memory_bytes, f"{format_memory(self.memory_bytes)} memory"),
            (kinds.gpus, plural(self.gpus, "GPU")),
        ]
        return ", ".join(text for wanted, text in parts if wanted)


EVERY_KIND = Resources(1, 1, 1)
"""For `describe`, to name the resources of which there is none too."""


class Card(Struct, frozen=True):
    """One GPU. Its id is what `CUDA_VISIBLE_DEVICES` takes: a UUID or an index."""

    id: str
    model: str
    memory_bytes: int


class Node(Struct, frozen=True):
    name: str
    cpu_millis: int
    memory_bytes: int
    cards: tuple[Card, ...] = ()

    @property
    def capacity(self) -> Resources:
        return Resources(self.cpu_millis, self.memory_bytes, len(self.cards))


class Assignment(Struct, frozen=True):
    """The room that one replica holds."""

    step: str
    node: str
    resources: Resources
    cards: tuple[str, ...] = ()


Plan = tuple[Assignment, ...]
