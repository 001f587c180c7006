"""A job as it was asked for. Only its priority changes; what happens to it is told by its transitions."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from shunter.model.constraints import Constraints, Selector, Toleration
from shunter.model.errors import ConflictError, InvalidInputError
from shunter.model.resources import Amount, CardShare, Others, Plan, Resources
from shunter.model.state import JobState

DEFAULT_NAMESPACE = "default"
DEFAULT_QUEUE = "default"
PART_OF_ANOTHER = ""
"""The queue of a job whose pods another job, such as an AppWrapper, holds the quota and the room for."""
DEFAULT_PRIORITY_CLASS = "default"
"""The priority class of jobs that name no priority. It need not exist."""
DEFAULT_GRACE_SECONDS = 10.0
TRAIN_JOB = "trainer.kubeflow.org/TrainJob"
TRAINER_ROLE = "node"
SETUP_STEP = "setup"
LAUNCHER_STEP = "launcher-0"
UNNAMED_JOB = "a job of another namespace"
MOST_REPLICAS = 10_000
UNLIMITED_RETRIES = 2**31 - 1
SNAPSHOT_ANNOTATION = "shunter/snapshot"
_LONGEST_NAME = 63
_LEADING_STEPS = (LAUNCHER_STEP, "master-0", "chief-0", f"{TRAINER_ROLE}-0", "worker-0")

Positive = Annotated[int, Meta(ge=1)]
Hex32 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Hex16 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class StoredPod(Struct, frozen=True, omit_defaults=True):
    """A role's pod as the API server will store it, which can differ from its template."""

    resources: Resources
    """All that it will hold of a node, with its namespace's defaults and its runtime's overhead."""
    node_selector: Selector = ()
    tolerations: tuple[Toleration, ...] = ()
    """These and `node_selector` are in addition to the role's own."""
    devices: Others = ()
    """The devices of its claims, by class. They count against quota, and kube-scheduler finds them."""


class Role(Struct, frozen=True, cache_hash=True):
    """A group of identical replicas. `resources` are for each replica."""

    name: Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9-]{0,62}\Z")] = TRAINER_ROLE
    replicas: Positive = 1
    processes: Positive = 1
    resources: Resources = Resources()
    share: CardShare | None = None
    """The part of each card that a replica asks for. With None it takes its cards whole."""
    constraints: Constraints = Constraints()
    min_replicas: Positive | None = None
    """It may start with as few as this when the full number does not fit."""
    extras: tuple[tuple[str, int], ...] = ()
    """Other resources that each replica asks for, in whole units. Only `stored` counts them against nodes."""
    placed: bool = True
    """Whether Shunter chooses its nodes. If not, it is admitted on quota alone."""
    after: tuple[str, ...] = ()
    """The roles whose replicas must all have succeeded before its own start."""
    after_up: tuple[str, ...] = ()
    """The roles whose replicas must all have started before its own do."""
    serves: bool = False
    """Its replicas never end by themselves, so they are stopped as soon as the job has succeeded."""
    retried: Literal["always", "if-killed", "never"] = "always"
    """Which of its failures may be retried. Killed means an exit code of 128 or more, or no exit code."""
    stored: StoredPod | None = None
    """Its pod on a cluster, kept apart from what was asked for, so that a change of defaults restarts no job."""

    def effective(self) -> "Role":
        """Return the role as quota and placement must see it, with its stored pod's resources and constraints."""
        if self.stored is None:
            return self
        constraints = self.constraints
        if self.stored.node_selector or self.stored.tolerations:
            constraints = replace(
                constraints,
                node_selector=constraints.node_selector + self.stored.node_selector,
                tolerations=constraints.tolerations + self.stored.tolerations,
            )
        return replace(
            self, resources=self.stored.resources, extras=self.stored.devices, constraints=constraints, stored=None
        )


class Success(Struct, frozen=True):
    """The rule for which replicas must succeed for the job to. The others then get the grace period in which to end."""

    roles: tuple[str, ...]
    needs: Literal["all", "any", "first"] = "all"


class Replica(NamedTuple):
    """One replica of a job, with its rank among the replicas and the rank of its first process."""

    step: str
    role: Role
    node_rank: int
    first_rank: int


class TraceContext(Struct, frozen=True):
    """Where the job's trace joins its submitter's, and where it is sent."""

    trace_id: Hex32
    parent_id: Hex16 | None = None
    sampled: bool = True
    state: str = ""
    exporters: tuple[str, ...] = ()


class StallLimit(NamedTuple):
    """The seconds after which a stalled job is warned of, and stopped. 0 is never; None is the machine's setting."""

    warn: Annotated[float, Meta(ge=0)] | None = None
    stop: Annotated[float, Meta(ge=0)] | None = None


class StallLimits(Struct, frozen=True):
    """How long a running job may give no output, and leave its cards idle."""

    silent: StallLimit = StallLimit()
    idle: StallLimit = StallLimit()


USUAL_STALLS = StallLimits(StallLimit(3600, 0), StallLimit(1800, 0))


def effective_limits(own: StallLimit, defaults: StallLimit) -> tuple[float, float]:
    """Return after how many seconds to warn, and to stop. Infinity means never.

    `own` is the job's limit, and `defaults` that of the settings. A job may ask to stop sooner than those, but not
    later.
    """
    never = float("inf")
    return (defaults.warn if own.warn is None else own.warn) or never, min(own.stop or never, defaults.stop or never)


class Job(Struct, frozen=True, kw_only=True):
    """A job's spec, as the core sees it. What it runs is in its `Submission`."""

    uid: Hex32
    name: str
    namespace: str = DEFAULT_NAMESPACE
    framework: str = TRAIN_JOB
    runtime: str
    title: str = ""
    """The command or the function's name, for people. It may hold secrets, so it stays out of spans."""
    roles: Annotated[tuple[Role, ...], Meta(min_length=1)]
    needs_setup: bool = False
    """Whether each attempt runs the step `setup` to its end before the replicas start."""
    success: Success | None = None
    """The rule for its success. With None every replica must succeed, except those of roles that only serve."""
    gang_scheduler: str = ""
    """The outside scheduler that must let each attempt in. That wait is not counted against the timeout."""
    queue: str = DEFAULT_QUEUE
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    priority_class: str = ""
    """If it names a class, that class's value replaces `priority` at submit."""
    retries: Amount = 0
    timeout_seconds: Annotated[float, Meta(gt=0)] | None = None
    grace_seconds: Annotated[float, Meta(ge=0)] = DEFAULT_GRACE_SECONDS
    stalls: StallLimits | None = None
    discreet: bool = False
    """Whether its name is kept from jobs of other namespaces."""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    trace: TraceContext
    owner: int | None = None
    """On a shared daemon: the Unix user that it runs as."""

    @property
    def replica_count(self) -> int:
        return sum(role.replicas for role in self.roles)

    @property
    def world_size(self) -> int:
        """Return the number of processes over all replicas."""
        return sum(role.replicas * role.processes for role in self.roles)

    def replicas(self) -> Iterator[Replica]:
        """Yield the job's replicas, in the order of their ranks."""
        node_rank = rank = 0
        for role in self.roles:
            for index in range(role.replicas):
                yield Replica(f"{role.name}-{index}", role, node_rank, rank)
                node_rank += 1
                rank += role.processes

    def name_from(self, namespace: str = DEFAULT_NAMESPACE) -> str:
        """Return the name by which a job of that namespace would refer to this one, or a stand-in if it is discreet."""
        if namespace == self.namespace:
            return self.name
        return UNNAMED_JOB if self.discreet else f"{self.namespace}/{self.name}"

    def describe_retry(self, number: int) -> str:
        """Return words such as `retry 2 of 3`."""
        return f"retry {number}" if self.retries == UNLIMITED_RETRIES else f"retry {number} of {self.retries}"

    def sized_to(self, plan: Plan) -> "Job":
        """Return the job with as many replicas as the plan has, which after a partial admission is fewer."""
        if len(plan) in (0, self.replica_count):
            return self
        counts = Counter(assignment.role for assignment in plan)
        return replace(self, roles=tuple(replace(role, replicas=counts[role.name]) for role in self.roles))

    def steps(self) -> list[str]:
        """Return the names of the job's steps: `setup` if it needs that, and one for each replica."""
        steps = [replica.step for replica in self.replicas()]
        return [SETUP_STEP, *steps] if self.needs_setup else steps


def leading_step(steps: Sequence[str]) -> str:
    """Return the step whose log stands for the whole job, such as the launcher or the first node."""
    others = (step for step in steps if step != SETUP_STEP)
    return next((step for step in _LEADING_STEPS if step in steps), next(others, f"{TRAINER_ROLE}-0"))


def check_name(name: object, what: str = "name") -> str:
    """Return the name if it is a DNS label, or raise InvalidInputError that suggests a valid one.

    `what` is what the error calls the name. The rule holds on every backend, so that a job can move to Kubernetes
    unchanged.
    """
    if isinstance(name, str) and re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        return name
    mended = re.sub(r"[^a-z0-9]+", "-", str(name).lower()).lstrip("-0123456789")[:63].rstrip("-")
    raise InvalidInputError(
        f"{what} {name!r} is not valid: use up to 63 lower-case letters, digits and '-', "
        f"starting with a letter, such as {mended or 'my-job'!r}"
    )


def rerun_names(name: str) -> Iterator[str]:
    """Yield the names for a job's reruns: `NAME-r2`, `NAME-r3` and so on. `NAME-2` would be a trial's."""
    stem = re.sub(r"-r[0-9]+\Z", "", name)
    endings = (f"-r{number}" for number in itertools.count(2))
    return (stem[: _LONGEST_NAME - len(ending)].rstrip("-") + ending for ending in endings)


def check_can_rerun(name: str, state: JobState, study: str | None) -> None:
    """Raise ConflictError if a job has not finished, or is a trial of `study`."""
    if not state.finished:
        raise ConflictError(f"job {name!r} is {state}; wait for it or cancel it, then run it again")
    if study:
        raise ConflictError(f"job {name!r} is a trial; `shunter extend {study} --trials N` runs more of them")
