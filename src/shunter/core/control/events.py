"""The events that a shell sends to the Controller. Reports about an attempt that come late or twice are ignored."""

from msgspec import Struct

from shunter.core.admission.card_quotas import CardQuota
from shunter.core.placement.slots import PodRequest
from shunter.model.job import Job
from shunter.model.queues import Catalog, Defaults
from shunter.model.resources import Assignment, Node, Plan, Resources
from shunter.model.state import JobState
from shunter.model.transitions import Failure, FailureKind, PodSetUpdate, Prerequisite


class Submit(Struct, frozen=True):
    job: Job
    suspended: bool = False
    after: tuple[Prerequisite, ...] = ()
    """The job's prerequisites. The shell tells the end of each that is not met, unless it is an unfinished job."""
    caller: str | None = None


class PrerequisiteEnded(Struct, frozen=True):
    """A study, or a job that the Controller does not hold, has ended. Other jobs may be waiting for it."""

    uid: str
    state: JobState | None
    """None if it is gone."""


class Reprioritize(Struct, frozen=True):
    uid: str
    priority: int
    priority_class: str = ""
    caller: str | None = None


class Adopt(Struct, frozen=True):
    """A job that another controller started. It is admitted whatever the quota, to a flavor that has these nodes."""

    job: Job
    nodes: tuple[str, ...]


class Amend(Struct, frozen=True):
    """The spec of the job with this uid has changed. If it runs and its roles or queue have changed, it is requeued."""

    job: Job


class Forget(Struct, frozen=True):
    """The job is gone, with nothing to stop or record."""

    uid: str


class Cancel(Struct, frozen=True):
    uid: str
    force: bool = False
    caller: str | None = None


class Suspend(Struct, frozen=True):
    uid: str
    caller: str | None = None


class Resume(Struct, frozen=True):
    uid: str
    caller: str | None = None


class ChecksReady(Struct, frozen=True):
    """Every admission check is Ready for the job's hold of this number. `updates` is by role."""

    uid: str
    hold: int
    updates: dict[str, PodSetUpdate] = {}


class CheckFailed(Struct, frozen=True):
    """An admission check has said Retry or Rejected for the job's hold of this number, even if the job has started."""

    uid: str
    hold: int
    message: str
    retry_seconds: float | None
    """How long the job waits before it queues again. With None it is rejected, and so suspended."""


class ReadyToLaunch(Struct, frozen=True):
    """The shell has done all that must come between admission and launch, so the attempt's steps may start."""

    uid: str
    attempt: int
    port: int = 0
    """The first of the ports that one machine has set aside for the replicas. Pods have their own, and need none."""


class StepReport(Struct, frozen=True):
    """A report about one step of an attempt. `at` is when it happened, which is long ago if no shell was running."""

    uid: str
    attempt: int
    step: str
    at: float


class StepBound(StepReport, frozen=True):
    """The step's pod was bound to this node of a cluster, whatever was planned."""

    node: str
    place: Assignment | None = None
    """Its room there, if it is known to have other cards than were planned."""


class StepDisplaced(StepReport, frozen=True):
    """The step cannot start, or go on, where it was planned. The job is requeued, and spends no retry."""

    message: str
    excuses: bool = False
    """Whether the step was lost before the failure that is stopping the attempt. That failure then spends no retry."""
    avoid: tuple[str, ...] = ()
    """The nodes that were at fault."""
    voids_success: bool = False
    """It exited with 0 on being told to stop, and its peers may have followed it, so their success proves nothing."""


class StepRestarting(StepReport, frozen=True):
    """A new pod waits to take the step's place. If the planned node has failed, the job's steps there are moved."""


class StepUp(StepReport, frozen=True):
    """The step has started."""

    pid: int | None = None


class StepFailing(StepReport, frozen=True):
    """A process has failed. The step is not down until its other processes are gone too."""

    failure: Failure


class StepDown(StepReport, frozen=True):
    """No process of the step is left. The fields are those of the transition `StepEnded`."""

    exit_code: int | None
    stopped: bool = False
    killed: str = ""
    read_pipe: bool = False
    cut_off: bool = False


class Stalled(Struct, frozen=True):
    """The attempt has been silent, or its cards idle, for too long. With `stop` it fails, and else it is warned of."""

    uid: str
    attempt: int
    kind: FailureKind
    message: str
    stop: bool = False


class Revived(Struct, frozen=True):
    """An attempt that had stalled is active again."""

    uid: str
    attempt: int
    kind: FailureKind


class Occupied(Struct, frozen=True):
    """A pod that belongs to no job now holds this on a node, in place of what it held."""

    key: str
    node: str = ""
    resources: Resources | None = None
    """What it holds, or None for nothing. Any vacant cards are taken for its `gpus`."""
    slots: Plan = ()
    """The cards that it is known to have."""
    namespace: str = ""
    """The namespace whose ResourceQuotas those cards count against."""


class CardsRequested(Struct, frozen=True):
    """A pod that belongs to no job has asked for cards. Placement learns from it what to leave room for."""

    pod: PodRequest


class Reports(Struct, frozen=True):
    """Several events that were learnt at once. Nothing is admitted until all of them have been applied."""

    reports: "tuple[Report | Occupied | CardsRequested | Forget, ...]"


class NodesChanged(Struct, frozen=True):
    """The nodes have changed, and these are all that there are now. Jobs keep what they hold."""

    nodes: tuple[Node, ...]


class Drain(Struct, frozen=True):
    """Requeue the jobs on these cards of a node, or on the whole node if None. Cordon them first."""

    node: str
    cards: tuple[str, ...] | None = None


class Configure(Struct, frozen=True):
    """The queue objects or the settings have changed, and these are all that there are now."""

    catalog: Catalog
    defaults: Defaults
    card_quotas: dict[str, tuple[CardQuota, ...]] = {}
    """The ResourceQuotas on GPU memory and cores, by namespace."""


class Tick(Struct, frozen=True):
    """The time given by `Controller.next_wakeup` has come."""


class Recover(Struct, frozen=True):
    """The Controller was rebuilt: ask again for every action that may not have been carried out."""


Request = Cancel | Suspend | Resume
Report = ReadyToLaunch | StepBound | StepDisplaced | StepRestarting | StepUp | StepFailing | StepDown
_JobCommand = Submit | Adopt | Amend | Reprioritize | Request
_Observation = Report | Reports | Occupied | CardsRequested | Forget | NodesChanged | Stalled | Revived
Event = _JobCommand | _Observation | PrerequisiteEnded | ChecksReady | CheckFailed | Drain | Configure | Tick | Recover
