"""The requests that placement is given."""

from msgspec import Struct

from shunter.model.constraints import Constraints
from shunter.model.job import Role
from shunter.model.resources import CardShare, Resources


class PodSetRequest(Struct, frozen=True, cache_hash=True):
    """A request to place `count` identical replicas, whose steps are named `ROLE-0`, `ROLE-1` and so on."""

    role: str
    count: int
    resources: Resources
    share: CardShare | None = None
    constraints: Constraints = Constraints()
    levels: tuple[str, ...] = ()
    """The node labels of the flavor's topology, the widest first."""

    @property
    def group(self) -> str:
        return self.constraints.topology.group if self.constraints.topology else ""

    @classmethod
    def for_role(cls, role: Role) -> "PodSetRequest":
        return cls(role.name, role.replicas, role.resources, role.share, role.constraints)


Gang = tuple[PodSetRequest, ...]
"""The requests of all of a job's roles, which are placed together or not at all."""
