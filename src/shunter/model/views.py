"""What clients are shown. These field names are the public keys of `-o json`."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from msgspec import Struct

from shunter.model.resources import CardShare, Resources
from shunter.model.state import JobState, StepState

MetricValue = float | str
"""JSON has no NaN or infinity, so they travel as `NaN`, `Infinity` and `-Infinity`."""

SpanStatus = Literal["running", "ok", "error", "cancelled"]


class Reason(Struct, frozen=True):
    """One cause of a job's or a queue's state, as a code for programs and a message for people."""

    code: str
    message: str


class ReplicaView(Struct, frozen=True):
    step: str
    state: StepState
    node: str | None
    gpus: tuple[str, ...]
    pid: int | None
    exit_code: int | None
    pod: str | None = None


class Reported(Struct, frozen=True):
    """The latest of what a job has said about itself."""

    metrics: dict[str, MetricValue] = {}
    progress_percent: float | None = None
    estimated_remaining_seconds: float | None = None


class JobView(Struct, frozen=True, kw_only=True):
    name: str
    namespace: str
    uid: str
    state: JobState
    reason: str
    message: str
    queue: str
    cluster_queue: str | None
    flavors: tuple[str, ...]
    framework: str
    runtime: str
    title: str
    priority: int
    priority_class: str | None
    exit_code: int | None
    failed_step: str | None
    attempts: int
    retries: int
    preemptions: int
    nodes: int
    asked_nodes: int
    """More than `nodes` after a partial admission."""
    procs_per_node: int
    resources_per_node: Resources
    gpu_share: CardShare | None
    replicas: tuple[ReplicaView, ...]
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    run_seconds: float
    metrics: dict[str, MetricValue]
    progress_percent: float | None
    estimated_remaining_seconds: float | None
    labels: dict[str, str]
    annotations: dict[str, str]
    checkpoint_dir: str | None
    trace_id: str
    trace_sampled: bool
    trace_exporters: tuple[str, ...]
    version: int
    after: tuple[str, ...] = ()
    warnings: tuple[Reason, ...] = ()
    owner: int | None = None
    """On a shared daemon: the Unix user that it runs as."""


class JobList(Struct, frozen=True):
    jobs: list[JobView]
    left_out: int
    next: int | None = None
    """Where the next page begins, if there is one."""
    notes: tuple[str, ...] = ()


class Receipt(Struct, frozen=True):
    """The answer to a submission: the job, and any notes for the user."""

    job: JobView
    notes: tuple[str, ...] = ()


class KeptFiles(Struct, frozen=True):
    """The checkpoints and other files that a deleted job, or the trials of a deleted study, wrote."""

    namespace: str
    name: str
    id: str
    """The name and the start of the uid, since another job may have taken the name."""
    paths: tuple[str, ...]


class Deletion(Struct, frozen=True):
    """What became of the files of a deleted job or study."""

    kept: KeptFiles | None = None
    waits_for_hook: bool = False
    """Its checkpoints will be removed when a running hook has ended."""


class JobEvent(Struct, frozen=True):
    time: float
    reason: str
    message: str
    attempt: int
    step: str | None = None


class HookView(Struct, frozen=True):
    kind: Literal["command", "webhook"]
    state: Literal["Waiting", "Running", "Succeeded", "Failed"]
    message: str
    output: str
    """The end of what it printed."""


class Explanation(Struct, frozen=True):
    """Why a job is in its state. `blocked_by` names the jobs that it waits for."""

    state: JobState
    summary: str
    reasons: tuple[Reason, ...]
    blocked_by: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"  {reason.message}" for reason in self.reasons)])


class SpanEvent(Struct, frozen=True):
    name: str
    time: float
    attributes: dict[str, Any] = {}


class Span(Struct, frozen=True, kw_only=True):
    """One span of a job's trace. Times are Unix seconds; `end` is None while it is running."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    start: float
    end: float | None = None
    status: SpanStatus = "running"
    message: str = ""
    attributes: dict[str, Any] = {}
    events: tuple[SpanEvent, ...] = ()
    kind: str = "INTERNAL"
    scope: str = "shunter"


class JobTrace(Struct, frozen=True):
    job: JobView
    spans: list[Span]


Source = Literal["report", "lightning", "transformers", "collector", "tensorboard", "prometheus", "json", "text"]
"""Where a metric's value came from, the most trusted first. Of one metric, only the most trusted source counts."""
DISTRUST = {source: index for index, source in enumerate(get_args(Source))}


class MetricPoint(Struct, frozen=True):
    name: str
    value: MetricValue
    step: int | None
    time: float
    attempt: int
    rank: int
    source: Source = "report"


class PrintedPoints(Struct, frozen=True):
    """The metrics that were found in a job's output."""

    points: list[MetricPoint]
    unread_bytes: int = 0
    """How much of the output is still to be searched. A later request goes on with it."""


def most_trusted(points: Sequence[MetricPoint], printed: Sequence[MetricPoint] = ()) -> list[MetricPoint]:
    """Return each metric's `points` from its most trusted source, and the `printed` points of all other metrics."""
    best: dict[str, int] = {}
    for name, source in {(point.name, point.source) for point in points}:
        best[name] = min(DISTRUST[source], best.get(name, len(DISTRUST)))
    kept = [point for point in points if DISTRUST[point.source] == best[point.name]]
    return kept + [point for point in printed if point.name not in best]


class LogChunk(Struct, frozen=True):
    step: str
    attempt: int
    data: bytes
    stderr_parts: tuple[tuple[int, int], ...] = ()
    """Where each part of `data` that is known to be from stderr begins and ends."""


class LogPage(Struct, frozen=True):
    """A part of a job's output. Pass `cursor` back to go on where this page ends, even to another daemon."""

    chunks: list[LogChunk]
    cursor: str
    caught_up: bool
    done: bool
    version: int
    hindrance: Reason | None = None
    """On a cluster: what keeps the job's pods from running."""


class QuotaView(Struct, frozen=True, kw_only=True):
    """One quota and its usage, in cores, bytes, MiB of GPU memory, or whole units. A limit of None is no limit."""

    flavor: str
    resource: str
    used: float
    nominal: float
    borrowed: float
    available: float
    borrowing_limit: float | None
    lending_limit: float | None


class LocalQueueView(Struct, frozen=True, kw_only=True):
    name: str
    namespace: str
    active: bool
    message: str
    waiting: int
    running: int
    usage: float | None
    """Its decayed past usage divided by its weight, if its ClusterQueue goes by that."""
    used: dict[str, dict[str, float]] = {}
    """What its jobs hold, by flavor and resource, in the units of `QuotaView`."""
    holding: int = 0
    """How many of its waiting jobs have their quota already, and wait for admission checks or for nodes."""
    held: dict[str, dict[str, float]] = {}
    """What those jobs hold, in the same form as `used`."""


class QueueView(Struct, frozen=True, kw_only=True):
    """A ClusterQueue. The built-in queue shows the nodes' capacity as its quota."""

    name: str
    built_in: bool
    cohort: str | None
    strategy: str
    active: bool
    message: str
    waiting: int
    running: int
    share: float | None
    """Its share under fair sharing. This is Kueue's figure, which is 2**63 - 1 for a borrower of weight 0."""
    quotas: tuple[QuotaView, ...]
    local_queues: tuple[LocalQueueView, ...]
    cohort_shares: dict[str, float] = {}
    """Under fair sharing: the share of each cohort above it."""


class CardView(Struct, frozen=True, kw_only=True):
    index: int
    id: str
    model: str
    state: Literal["Ready", "Cordoned", "Unhealthy"]
    memory_bytes: int
    allocated_bytes: int
    outside_bytes: int
    used_bytes: int | None = None
    """What the driver reports, where there is one."""
    allocated_cores: int
    jobs: tuple[str, ...]


class NodeView(Struct, frozen=True, kw_only=True):
    name: str
    state: Literal["Ready", "Cordoned"]
    capacity: Resources
    allocated: Resources
    """A card counts as allocated if any job is on it."""
    labels: dict[str, str]
    jobs: tuple[str, ...]
    gpus: tuple[CardView, ...]
    ready: bool = True
    """A cluster's node that is not ready takes no jobs, so its state is Cordoned. People are shown NotReady."""


class AppliedView(Struct, frozen=True):
    key: str
    summary: str


class ObjectChange(Struct, frozen=True):
    key: str
    outcome: Literal["created", "configured", "unchanged", "deleted", "valid", "unchecked"]


class ChangeReport(Struct, frozen=True):
    """What applying or deleting did to each object."""

    changes: tuple[ObjectChange, ...]
    warnings: tuple[str, ...] = ()


class DaemonInfo(Struct, frozen=True):
    pid: int
    socket: str
    version: str
    started_at: float
    log: str
    machine: Resources
    in_use: Resources
