"""A job's present status, and how it is derived from the job's transitions."""

from collections.abc import Iterable
from functools import reduce
from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from shunter.model import transitions as facts
from shunter.model.job import SETUP_STEP
from shunter.model.resources import Grant, Plan
from shunter.model.state import JobState, StepState

_STEADY_SECONDS = 600
_NO_UPDATE = facts.PodSetUpdate()


class StepStatus(Struct, frozen=True, gc=False, omit_defaults=True):
    """The state of one step of an attempt. `bound` is whether its pod has a node."""

    state: StepState = StepState.PENDING
    pid: int | None = None
    exit_code: int | None = None
    bound: bool = False
    killed: str = ""
    read_pipe: bool = False


class JobStatus(Struct, frozen=True, gc=False):
    """All that has happened to a job so far, as `fold` derives it from the transitions."""

    state: JobState = JobState.QUEUED
    version: int = 0
    """How many transitions there have been."""
    sequence: int = 0
    submitted_at: float = 0
    changed_at: float = 0
    started_at: float | None = None
    queued_at: float = 0
    """When it last joined the queue, or will after its backoff."""
    retry_at: float | None = None
    reservation: facts.Reserved | None = None
    reclaims: int = 0
    """How often it has preempted jobs of other queues, since it last made way for a newer job."""
    preemptions: int = 0
    ready_timeouts: int = 0
    displacements: int = 0
    """How many attempts in a row could not start where they were planned."""
    last_eviction: facts.Evicted | None = None
    failures: int = 0
    spent_seconds: float = 0
    """The run time of the attempts that have ended."""
    end: facts.Finished | None = None
    prerequisites: tuple[facts.Prerequisite, ...] = ()

    # The rest describes the current attempt, or the last one.
    attempt: int = 0
    admitted_at: float = 0
    plan: Plan = ()
    grant: Grant = Grant()
    given_back: tuple[str, ...] = ()
    """The replicas that have succeeded ahead of the rest, and hold nothing any more."""
    port: int | None = None
    """Where the replicas find one another. It is None until the first launch, and 0 on a cluster."""
    launched_at: float = 0
    """When steps were last launched, or else when it was admitted."""
    first_launch_at: float | None = None
    succeeded_at: float | None = None
    steps: dict[str, StepStatus] = {}
    failure: facts.Failure | None = None
    intent: facts.Intent | None = None
    evicted: bool = False
    warnings: tuple[facts.Warned, ...] = ()

    # These outlast attempts.
    avoid: tuple[tuple[str, float], ...] = ()
    """The nodes that turned it away, each with the time until which it keeps off that node."""
    node_faults: int = 0
    """How many short attempts in a row were ended by a node's fault."""
    under_quota: bool = False
    """Whether it joined a LocalQueue named `default`, and so never falls back to the built-in queue."""
    cut_off_attempt: int = 0
    """The latest attempt that may still have processes, on a node that stopped answering, or 0."""

    # Of a job that gets its quota before its room. They last until it is queued again or ends.
    hold: facts.QuotaReserved | None = None
    checks_passed: facts.ChecksPassed | None = None
    holds: int = 0
    """How many holds there have been, which tells one from the next."""

    @property
    def waiting_hold(self) -> facts.QuotaReserved | None:
        """Return the hold of a job that has quota and no room: it waits for its checks, or to be placed."""
        return self.hold if self.state is JobState.QUEUED and self.reservation is None else None

    @property
    def awaits_checks(self) -> bool:
        return self.hold is not None and bool(self.hold.checks) and self.checks_passed is None

    def update_for(self, role: str) -> facts.PodSetUpdate:
        """Return what the job's admission checks add to the pods of this role."""
        return (self.checks_passed and self.checks_passed.updates.get(role)) or _NO_UPDATE

    def avoided_nodes(self, now: float) -> tuple[str, ...]:
        """Return the nodes that the job still keeps off, because they lately turned it away."""
        return tuple(sorted({node for node, until in self.avoid if now < until})) if self.avoid else ()

    def recent_node_faults(self, now: float) -> int:
        """Return `node_faults`, or 0 if this attempt has lasted so long that earlier faults no longer count."""
        return self.node_faults if now - self.admitted_at < _STEADY_SECONDS else 0

    @property
    def awaited(self) -> tuple[facts.Prerequisite, ...]:
        """Return the prerequisites that are not met yet."""
        return self.prerequisites and tuple(each for each in self.prerequisites if not each.met)

    @property
    def awaits_launch(self) -> bool:
        """Return whether the job holds its room, but may start no step until its shell sends `ReadyToLaunch`."""
        return self.port is None and self.state is JobState.STARTING

    @property
    def stopping(self) -> bool:
        """Return whether the attempt's processes have been told to end, for a failure or on request."""
        return self.state.has_processes and (self.failure is not None or self.intent is not None)

    def live_steps(self) -> tuple[str, ...]:
        """Return the steps that have been launched and have not ended."""
        return tuple([name for name, step in self.steps.items() if not step.state.ended])

    def held(self) -> Plan:
        """Return the room that the job holds now: its plan, less the replicas that have succeeded early."""
        if not self.state.holds_room:
            return ()
        gone = set(self.given_back)
        return tuple(place for place in self.plan if place.step not in gone) if gone else self.plan

    def run_seconds(self, now: float) -> float:
        """Return the job's run time over all its attempts."""
        return self.spent_seconds + (max(0.0, now - self.admitted_at) if self.state.clock_runs else 0)


def fold(transitions: Iterable[facts.Transition]) -> JobStatus:
    """Return the status that these transitions lead to."""
    return reduce(advance, transitions, JobStatus())


def advance(status: JobStatus, fact: facts.Transition) -> JobStatus:
    """Return the status after one more transition."""
    status = replace(status, version=status.version + 1, changed_at=max(status.changed_at, fact.at))
    match fact:  # Those that every job has come first, since each case that is tried takes time.
        case facts.Submitted():
            return replace(
                status, sequence=fact.sequence, submitted_at=fact.at, queued_at=fact.at, under_quota=fact.under_quota
            )
        case facts.Admitted():
            return replace(
                status,
                state=JobState.STARTING,
                started_at=fact.at if status.started_at is None else status.started_at,
                retry_at=None,
                attempt=status.attempt + 1,
                admitted_at=fact.at,
                reservation=None,
                plan=fact.plan,
                grant=fact.grant,
                given_back=(),
                evicted=False,
                port=None,
                launched_at=fact.at,
                first_launch_at=None,
                succeeded_at=None,
                steps={},
                failure=None,
                intent=None,
            )
        case facts.Launched():
            steps = status.steps | dict.fromkeys(fact.steps, StepStatus())
            first = fact.at if status.first_launch_at is None else status.first_launch_at
            return replace(status, port=fact.port, steps=steps, launched_at=fact.at, first_launch_at=first)
        case facts.StepStarted():
            started = replace(status.steps[fact.step], state=StepState.RUNNING, pid=fact.pid)
            status = replace(status, steps=status.steps | {fact.step: started})
            return replace(status, state=JobState.RUNNING, displacements=0) if _all_have_started(status) else status
        case facts.StepEnded():
            state = StepState.after_exit(fact.exit_code, fact.stopped)
            ended = replace(status.steps[fact.step], state=state, exit_code=fact.exit_code)
            if fact.killed or fact.read_pipe:
                ended = replace(ended, killed=fact.killed, read_pipe=fact.read_pipe)
            if fact.cut_off:
                status = replace(status, cut_off_attempt=status.attempt)
            status = replace(status, steps=status.steps | {fact.step: ended})
            more_to_come = status.live_steps() or any(place.step not in status.steps for place in status.plan)
            early = state is StepState.SUCCEEDED and fact.step != SETUP_STEP and more_to_come
            return replace(status, given_back=(*status.given_back, fact.step)) if early else status
        case facts.Finished():
            return replace(_without_attempt(status, fact.state, fact.at), end=fact)
        case facts.Reserved():
            return replace(status, reservation=fact, reclaims=status.reclaims + fact.across_queues)
        case facts.Unreserved():
            return replace(status, reservation=None, hold=None, checks_passed=None)
        case facts.QuotaReserved():
            return replace(status, reservation=None, retry_at=None, hold=fact, holds=status.holds + 1)
        case facts.ChecksPassed():
            return replace(status, checks_passed=fact)
        case facts.StepPlaced():
            status = replace(status, steps=status.steps | {fact.step: replace(status.steps[fact.step], bound=True)})
            if moved := fact.moved:
                return replace(status, plan=tuple(moved if each.step == fact.step else each for each in status.plan))
            return status
        case facts.NodeReplaced():
            places = {place.step: place for place in fact.moved}
            unbound = {name: replace(step, bound=False) for name, step in status.steps.items() if name in places}
            plan = tuple(places.get(each.step, each) for each in status.plan)
            return replace(status, plan=plan, steps=status.steps | unbound)
        case facts.SuccessSeen():
            return replace(status, succeeded_at=fact.at)
        case facts.FailureSeen():
            return replace(status, failure=fact.failure, failures=status.failures + 1)
        case facts.StopRequested():
            return replace(status, intent=fact.intent)
        case facts.Evicted():
            return replace(
                status,
                intent=fact.intent,
                failure=None,
                failures=status.failures - (status.failure is not None and status.state.has_processes),
                evicted=True,
                last_eviction=fact,
                reclaims=0 if fact.by_newer else status.reclaims,
                sequence=fact.sequence or status.sequence,
                preemptions=status.preemptions + fact.cause.is_preemption,
                ready_timeouts=status.ready_timeouts + (fact.cause is facts.Cause.READY_TIMEOUT),
                displacements=status.displacements + (fact.cause is facts.Cause.DISPLACED),
                succeeded_at=None if fact.voids_success else status.succeeded_at,
                avoid=(*(each for each in status.avoid if fact.at < each[1]), *fact.avoid),
                node_faults=status.recent_node_faults(fact.at) + bool(fact.avoid),
            )
        case facts.Requeued():
            if status.state is JobState.SUSPENDED:
                status = replace(status, reclaims=0, ready_timeouts=0, evicted=False)
            status = _without_attempt(status, JobState.QUEUED, fact.at)
            return replace(status, retry_at=fact.retry_at, queued_at=fact.retry_at or fact.at)
        case facts.Suspended():
            return _without_attempt(status, JobState.SUSPENDED, fact.at)
        case facts.Awaiting():
            return replace(status, prerequisites=fact.prerequisites)
        case facts.PrerequisiteMet():
            marked = tuple(replace(each, met=True) if each.uid == fact.uid else each for each in status.prerequisites)
            return replace(status, prerequisites=marked, queued_at=fact.at)
        case facts.Reprioritized():
            return status
        case facts.Warned():
            return replace(status, warnings=(*status.warnings, fact))
        case facts.WarningLifted():
            return replace(status, warnings=tuple(each for each in status.warnings if each.kind is not fact.kind))
        case _:
            assert_never(fact)


def _all_have_started(status: JobStatus) -> bool:
    """Return whether every replica of the plan has started."""
    for place in reversed(status.plan):
        step = status.steps.get(place.step)
        if step is None or (step.pid is None and step.state not in (StepState.RUNNING, StepState.SUCCEEDED)):
            return False
    return True


def _without_attempt(status: JobStatus, state: JobState, at: float) -> JobStatus:
    """Return the status moved to a state in which no attempt is open, with any attempt's run time added up."""
    spent = status.run_seconds(at)
    if status.hold:
        status = replace(status, hold=None, checks_passed=None)
    return replace(status, state=state, spent_seconds=spent, retry_at=None, intent=None, reservation=None, warnings=())
