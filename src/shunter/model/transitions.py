"""The facts of a job's life. Status, events, spans and metrics are all derived from these.

They are stored as JSON under their class names: renaming a class or a field needs a store migration.

A fact that a person can ask for has a `caller`: the name of the user who asked, where that is known. Only a shared
daemon knows it.
"""

from enum import StrEnum

from msgspec import Struct

from shunter.model.constraints import Toleration
from shunter.model.errors import ConflictError
from shunter.model.resources import Assignment, Grant, Plan
from shunter.model.state import JobState
from shunter.model.units import name_some


class Intent(StrEnum):
    """What is to become of a job once its processes have stopped."""

    CANCEL = "Cancel"
    SUSPEND = "Suspend"
    REQUEUE = "Requeue"
    COMPLETE = "Complete"


class FailureKind(StrEnum):
    ERROR = "Error"
    LOST = "Lost"
    TIMED_OUT = "TimedOut"
    OVER_SHARE = "GpuMemoryExceeded"
    SILENT = "Silent"
    IDLE = "GpuIdle"
    WRONG_GPU = "WrongGpu"


class Failure(Struct, frozen=True):
    """What went wrong in an attempt."""

    kind: FailureKind
    message: str
    step: str | None = None
    exit_code: int | None = None
    final: bool = False
    """No retry could mend it."""
    last_words: str = ""
    """The end of the job's own output, which may hold secrets, and so stays out of spans."""

    def __str__(self) -> str:
        return f"{self.message}: {self.last_words}" if self.last_words else self.message


class Cause(StrEnum):
    """Why an attempt was ended through no fault of its own. Most of the names are Kueue's."""

    IN_QUEUE = "InClusterQueue"
    RECLAMATION = "InCohortReclamation"
    RECLAIM_WHILE_BORROWING = "InCohortReclaimWhileBorrowing"
    FAIR_SHARING = "InCohortFairSharing"
    READY_TIMEOUT = "PodsReadyTimeout"
    CLUSTER_QUEUE_STOPPED = "ClusterQueueStopped"
    LOCAL_QUEUE_STOPPED = "LocalQueueStopped"
    DRAINED = "Drained"
    DISPLACED = "Displaced"
    RESIZED = "Resized"
    ADMISSION_CHECK = "AdmissionCheck"

    @property
    def is_preemption(self) -> bool:
        return self in (Cause.IN_QUEUE, Cause.RECLAMATION, Cause.RECLAIM_WHILE_BORROWING, Cause.FAIR_SHARING)


class Prerequisite(Struct, frozen=True):
    """A job or study that must be Complete before another job starts."""

    uid: str
    name: str
    is_study: bool = False
    met: bool = False

    def __str__(self) -> str:
        return f"study {self.name}" if self.is_study else self.name

    def describe_failure(self, end: JobState | None) -> str:
        """Say why what waited for it is cancelled. An `end` of None means that it was deleted."""
        return f"it was to run after {self}, which {'was deleted' if end is None else f'is {end}'}"


def check_can_follow(prerequisite: Prerequisite, state: JobState) -> None:
    """Raise if a job or a study that is in this state has ended badly, so that nothing after it could start."""
    if state.finished and state is not JobState.COMPLETE:
        raise ConflictError(
            f"{prerequisite} is {state}, so a job after it would never start; give another with --after"
        )


AWAITING, PREREQUISITE_FAILED = "WaitingForPrerequisites", "PrerequisiteFailed"


def describe_awaited(awaited: tuple[Prerequisite, ...]) -> str:
    """Say what a job or a study with these unmet prerequisites waits for."""
    return f"it starts once {name_some(list(map(str, awaited)))} {'is' if len(awaited) == 1 else 'are'} Complete"


class Fact(Struct, frozen=True, tag=True):
    """The base of every transition. `at` is when it happened."""

    at: float


class Submitted(Fact, frozen=True, omit_defaults=True):
    sequence: int
    under_quota: bool = False
    """It joined a LocalQueue named `default`, so it never falls back to the built-in queue of that name."""
    caller: str | None = None


class Awaiting(Fact, frozen=True):
    """The job becomes pending only once all of these are Complete."""

    prerequisites: tuple[Prerequisite, ...]


class PrerequisiteMet(Fact, frozen=True):
    uid: str


class Reprioritized(Fact, frozen=True, omit_defaults=True):
    before: int
    priority: int
    caller: str | None = None


class Reserved(Fact, frozen=True, omit_defaults=True):
    """This room and quota are held for the job while others leave them. `victims` names those it evicted."""

    plan: Plan
    grant: Grant
    victims: tuple[str, ...] = ()
    across_queues: bool = False
    checks: tuple[str, ...] | None = None
    """Unless this is None, the job does not start once they have left, but gets a `QuotaReserved` with these checks."""


class Unreserved(Fact, frozen=True):
    """The job has lost its reservation, and is pending again."""

    message: str


class QuotaReserved(Fact, frozen=True):
    """The job holds this quota and no room, so the plan names no node. It is placed once these checks have passed.

    With no checks, it waits only for an autoscaler to add nodes.
    """

    plan: Plan
    grant: Grant
    checks: tuple[str, ...] = ()


class PodSetUpdate(Struct, frozen=True, omit_defaults=True):
    """What admission checks add to the pods of one role."""

    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    provisioned: bool = False
    """Whether a check has had nodes made for these pods."""


class ChecksPassed(Fact, frozen=True, omit_defaults=True):
    """All of the job's admission checks are Ready. `updates` is by role."""

    updates: dict[str, PodSetUpdate] = {}


class Admitted(Fact, frozen=True):
    """An attempt begins. Each replica holds its room and quota until it succeeds or the attempt ends."""

    plan: Plan
    grant: Grant = Grant()


class Launched(Fact, frozen=True):
    """These steps may start. `port` is where the replicas find one another."""

    steps: tuple[str, ...]
    port: int


class StepPlaced(Fact, frozen=True):
    """The step was bound to a node. `moved` is its room there, if that is not the planned one."""

    step: str
    moved: Assignment | None = None


class NodeReplaced(Fact, frozen=True):
    """The steps that were on this node, which has failed, have these places now. The rest of the gang runs on."""

    node: str
    moved: Plan


class StepStarted(Fact, frozen=True):
    step: str
    pid: int | None


class StepEnded(Fact, frozen=True, omit_defaults=True):
    """No process of the step is left. `stopped` tells that it was made to end."""

    step: str
    exit_code: int | None
    stopped: bool
    killed: str = ""
    """Names the processes that were ended for outstaying the grace period."""
    read_pipe: bool = False
    """It has read from a pipe on its standard input, so another attempt would get only the rest."""
    cut_off: bool = False
    """Its pod was given up without word from its node, so its processes may still run."""


class SuccessSeen(Fact, frozen=True):
    """The replicas that decide the job's outcome have succeeded, and others are still running."""


class FailureSeen(Fact, frozen=True):
    """The first thing that went wrong in this attempt. The rest of the gang is then stopped."""

    failure: Failure


class Warned(Fact, frozen=True):
    """The attempt seems to be stalled, or is on a card that it was not given. It is left to run."""

    kind: FailureKind
    message: str


class WarningLifted(Fact, frozen=True):
    kind: FailureKind


class StopRequested(Fact, frozen=True, omit_defaults=True):
    """The attempt's steps are told to end, and `intent` is what becomes of the job then."""

    intent: Intent
    caller: str | None = None


class Evicted(Fact, frozen=True):
    """The attempt is being stopped, and spends no retry, even if it had failed. `by` is the job it makes way for.

    A job that holds only quota has no attempt, and loses that quota.
    """

    cause: Cause
    message: str
    by: str | None = None
    by_newer: bool = False
    """Whether that job was submitted after this attempt began, and so is no part of a circle of evictions."""
    intent: Intent = Intent.REQUEUE
    backoff_seconds: float | None = None
    sequence: int | None = None
    """Its new place in the queue, if it loses the old one."""
    avoid: tuple[tuple[str, float], ...] = ()
    """The nodes that were at fault, each with the time until which the job keeps off it."""
    voids_success: bool = False
    """Replicas that exited with 0 in this attempt did so because they were told to stop."""


class Requeued(Fact, frozen=True, omit_defaults=True):
    """The job goes back to its old place in the queue: at `retry_at` after a backoff, or at once."""

    retry_at: float | None = None
    caller: str | None = None


class Suspended(Fact, frozen=True, omit_defaults=True):
    caller: str | None = None


class Finished(Fact, frozen=True, omit_defaults=True):
    state: JobState
    reason: str
    message: str
    exit_code: int | None
    caller: str | None = None


Transition = (
    Submitted
    | Awaiting
    | PrerequisiteMet
    | Reprioritized
    | Reserved
    | Unreserved
    | QuotaReserved
    | ChecksPassed
    | Admitted
    | Launched
    | StepPlaced
    | NodeReplaced
    | StepStarted
    | StepEnded
    | SuccessSeen
    | FailureSeen
    | Warned
    | WarningLifted
    | StopRequested
    | Evicted
    | Requeued
    | Suspended
    | Finished
)
