"""The free room on a machine, and gangs fitted into it."""

from itertools import islice

from msgspec.structs import replace

from shunter.model.job import Job
from shunter.model.resources import Assignment, Node, Plan, Resources

_ONE_CORE = 1000
_SMALLEST_SHARE = 1


class Room:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.used = Resources()
        self._taken_cards: set[str] = set()

    @property
    def free(self) -> Resources:
        return replace(self.node.capacity.beyond(self.used), gpus=len(self._free_cards()))

    def demand(self, job: Job) -> Resources:
        """What the whole gang is charged."""
        charges = self._charges(job)
        return sum((charges[role.name] * role.replicas for role in job.roles), Resources())

    def never_fits(self, job: Job) -> Resources:
        """By how much the job exceeds the empty machine; false when it does not."""
        return self.demand(job).beyond(self.node.capacity)

    def lacks(self, job: Job) -> Resources:
        """By how much the job exceeds what is free now; false when it does not."""
        return self.demand(job).beyond(self.free)

    def plan(self, job: Job) -> Plan | None:
        """A place for every replica, or None. Takes nothing."""
        if self.lacks(job):
            return None
        charges, cards = self._charges(job), iter(self._free_cards())
        return tuple(
            Assignment(step, self.node.name, charges[role.name], tuple(islice(cards, role.resources.gpus)))
            for step, role, *_ in job.replicas()
        )

    def take(self, plan: Plan) -> None:
        self.used += total(plan)
        self._taken_cards.update(card for assignment in plan for card in assignment.cards)

    def release(self, plan: Plan) -> None:
        self.used = self.used.beyond(total(plan))
        self._taken_cards.difference_update(card for assignment in plan for card in assignment.cards)

    def _free_cards(self) -> list[str]:
        return [card.id for card in self.node.cards if card.id not in self._taken_cards]

    def _charges(self, job: Job) -> dict[str, Resources]:
        """A replica with no CPU request counts as one core, or less if the gang would not fit otherwise."""
        asked = sum(role.resources.cpu_millis * role.replicas for role in job.roles)
        unasked = sum(role.replicas for role in job.roles if not role.resources.cpu_millis)
        share = max(_SMALLEST_SHARE, min(_ONE_CORE, (self.node.cpu_millis - asked) // max(unasked, 1)))
        return {role.name: replace(role.resources, cpu_millis=role.resources.cpu_millis or share) for role in job.roles}


def total(plan: Plan) -> Resources:
    return sum((assignment.resources for assignment in plan), Resources())
