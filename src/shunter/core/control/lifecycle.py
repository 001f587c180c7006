"""The state machine of one job, which says what transitions and actions each event causes."""

import math

from msgspec.structs import replace

from shunter.core.control import events, outcome, prerequisites
from shunter.core.control.actions import Action, Launch, PrepareLaunch, Record, Stop
from shunter.model import transitions as facts
from shunter.model.errors import ConflictError
from shunter.model.job import SETUP_STEP, Job
from shunter.model.queues import ReadyTimeout
from shunter.model.resources import Assignment, Grant, Plan
from shunter.model.state import EXIT_CANCELLED, EXIT_TIMED_OUT, JobState, StepState
from shunter.model.status import JobStatus, advance
from shunter.model.transitions import Failure, FailureKind, Intent
from shunter.model.units import format_duration, name_some

_FIRST_BACKOFF_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 300.0
_LONGEST_REPLAN_SECONDS = 60.0
AVOID_SECONDS = 60.0
"""How long a job keeps off a node that has turned it away. It doubles with each such attempt in a row."""
_LONGEST_AVOID_SECONDS = 1800.0

_AFTER_AN_ATTEMPT = {JobState.QUEUED, JobState.SUSPENDED, JobState.COMPLETE, JobState.FAILED, JobState.CANCELLED}
LEGAL_MOVES: dict[JobState, set[JobState]] = {
    JobState.QUEUED: {JobState.QUEUED, JobState.STARTING, JobState.SUSPENDED, JobState.CANCELLED},
    JobState.STARTING: {JobState.STARTING, JobState.RUNNING, *_AFTER_AN_ATTEMPT},
    JobState.RUNNING: {JobState.RUNNING, *_AFTER_AN_ATTEMPT},
    JobState.SUSPENDED: {JobState.QUEUED, JobState.SUSPENDED, JobState.CANCELLED},
    JobState.COMPLETE: set(),
    JobState.FAILED: set(),
    JobState.CANCELLED: set(),
}


class Lifecycle:
    """One job's state machine. It changes `status` only by recording a transition, and keeps actions for `collect`."""

    def __init__(self, job: Job, status: JobStatus) -> None:
        self.job = job
        self.status = status
        self.next_job: Job | None = None
        """The amended job, which replaces `job` once this attempt has stopped."""
        self._actions: list[Action] = []

    def collect(self) -> list[Action]:
        """Return the actions gathered since the last call."""
        actions, self._actions = self._actions, []
        return actions

    @property
    def deadline(self) -> float | None:
        """Return the time at which this attempt uses up the job's timeout, or None.

        Time spent queued, suspended or waiting for a gang scheduler does not count.
        """
        status = self.status
        if self.job.timeout_seconds is None or not status.state.clock_runs:
            return None
        began = status.first_launch_at if self.job.gang_scheduler else status.admitted_at
        return None if began is None else began + self.job.timeout_seconds - status.spent_seconds

    def next_timer(self, timeout: ReadyTimeout) -> float | None:
        """Return when a starting or running job next reaches a deadline or its ready timeout, or None."""
        if self.status.stopping:
            return None
        if self.status.succeeded_at is not None:
            return self._straggler_deadline
        deadline, ready_by = self.deadline, self._ready_deadline(timeout)
        return ready_by if deadline is None else deadline if ready_by is None else min(deadline, ready_by)

    def submit(self, fact: facts.Submitted, suspended: bool, after: tuple[facts.Prerequisite, ...]) -> None:
        """Record the job's submission, with its prerequisites and whether it begins suspended."""
        now = fact.at
        self._record(fact)
        if after:
            self._record(facts.Awaiting(now, after))
        if suspended:
            self._record(facts.Suspended(now))

    def prerequisite_ended(self, uid: str, end: JobState | None, now: float) -> None:
        """Mark the prerequisite with this uid as met if its `end` is Complete, and otherwise cancel the job."""
        if prerequisite := next((each for each in self.status.awaited if each.uid == uid), None):
            self._record(prerequisites.transition_for_end(prerequisite, end, now))

    def reprioritize(self, job: Job, now: float, caller: str | None) -> None:
        before, self.job = self.job.priority, job
        self._record(facts.Reprioritized(now, before, job.priority, caller))

    def handle_stall(self, news: events.Stalled | events.Revived, now: float) -> None:
        """Warn of a running attempt that has stalled, or fail it, or lift the warning once it has revived."""
        status = self.status
        if status.state is not JobState.RUNNING or news.attempt != status.attempt or status.stopping:
            return
        warned = any(each.kind is news.kind for each in status.warnings)
        if isinstance(news, events.Revived):
            if warned:
                self._record(facts.WarningLifted(now, news.kind))
        elif news.stop:
            self._fail(Failure(news.kind, news.message, exit_code=EXIT_TIMED_OUT), now)
        elif not warned:
            self._record(facts.Warned(now, news.kind, news.message))

    def reserve(self, reservation: facts.Reserved) -> None:
        """Record that the job holds room and quota while its victims leave."""
        self._record(reservation)

    def unreserve(self, message: str, now: float) -> None:
        """Record that the job has lost its reservation, and why."""
        self._record(facts.Unreserved(now, message))

    def hold_quota(self, plan: Plan, grant: Grant, checks: tuple[str, ...], now: float) -> None:
        """Record that the job has its quota, and is to be placed once these checks have passed."""
        self._record(facts.QuotaReserved(now, plan, grant, checks))

    def hear_checks(self, news: events.ChecksReady | events.CheckFailed, now: float) -> None:
        """Apply what the admission checks have said. News of a hold that has ended is ignored."""
        status = self.status
        if status.hold is None or news.hold != status.holds:
            return
        if isinstance(news, events.CheckFailed):
            intent = Intent.SUSPEND if news.retry_seconds is None else Intent.REQUEUE
            eviction = facts.Evicted(now, facts.Cause.ADMISSION_CHECK, news.message, intent=intent)
            self.evict(replace(eviction, backoff_seconds=news.retry_seconds))
        elif status.awaits_checks:
            self._record(facts.ChecksPassed(now, news.updates))

    def next_review_of_hold(self, timeout: ReadyTimeout, now: float) -> float | None:
        """Return when a job that waits to be placed next gives up its quota, if its nodes have not come by then."""
        status = self.status
        if status.waiting_hold is None or status.awaits_checks:
            return None
        since = (status.checks_passed or status.waiting_hold).at
        return since + timeout.seconds * ((now - since) // timeout.seconds + 1)

    def admit(self, plan: Plan, grant: Grant, now: float) -> None:
        """Begin an attempt on this plan, and ask the shell to prepare its launch."""
        self._record(facts.Admitted(now, plan, grant))
        self._actions.append(PrepareLaunch(self.job.uid, self.status.attempt))

    def evict(self, eviction: facts.Evicted) -> None:
        """Record the eviction, and stop the attempt.

        A job that is already stopping goes on to whatever it was stopping for. One that has already succeeded is
        stopped to complete, and no eviction is recorded. One that holds only quota gives that up at once.
        """
        status = self.status
        if status.hold and status.state is JobState.QUEUED:
            self._record(eviction)
            self._requeue_or_suspend(eviction.at)
        elif not status.state.has_processes or status.stopping:
            return
        elif status.succeeded_at is not None:
            self._stop_to(Intent.COMPLETE, eviction.at)
        else:
            self._record(eviction)
            self._stop()

    def check_readiness(self, timeout: ReadyTimeout, next_sequence: int, now: float) -> None:
        """Evict an attempt that is still starting at its ready timeout, so no part of a gang holds room for ever."""
        if (ready_by := self._ready_deadline(timeout)) is not None and now >= ready_by:
            message = f"its replicas were not all running {format_duration(timeout.seconds)} after it was admitted"
            self.time_out(message, timeout, next_sequence, now)

    def time_out(self, message: str, timeout: ReadyTimeout, next_sequence: int, now: float) -> None:
        """Requeue a job that has not got going, after a backoff, or suspend it once it has used up its requeues.

        Unless the timeout keeps its place, it gets `next_sequence`, which is the back of the queue.
        """
        status, eviction = self.status, facts.Evicted(now, facts.Cause.READY_TIMEOUT, message)
        if timeout.most_requeues is not None and status.ready_timeouts >= timeout.most_requeues:
            self.evict(replace(eviction, intent=Intent.SUSPEND))
            return
        wait = _backoff(status.ready_timeouts + 1, timeout.first_backoff_seconds, timeout.longest_backoff_seconds)
        self.evict(replace(eviction, backoff_seconds=wait, sequence=None if timeout.keep_place else next_sequence))

    def request(self, request: events.Request, now: float) -> None:
        """Carry out a user's request to cancel, suspend or resume the job.

        A suspend or a resume of a job that is being cancelled raises ConflictError.
        """
        state, intent, caller = self.status.state, self.status.intent, request.caller
        if isinstance(request, events.Cancel):
            if state.has_processes:
                self._stop_to(Intent.CANCEL, now, caller, force=request.force)
            else:
                self._record(_cancelled_fact(now, caller))
        elif intent is Intent.CANCEL:
            raise ConflictError(f"job {self.job.name!r} is being cancelled; submit it again to run it")
        elif isinstance(request, events.Suspend):
            if state.has_processes:
                self._stop_to(Intent.SUSPEND, now, caller)
            elif state is JobState.QUEUED:
                self._record(facts.Suspended(now, caller))
        elif state is JobState.SUSPENDED:
            self._record(facts.Requeued(now, caller=caller))
        elif intent is Intent.SUSPEND:
            self._stop_to(Intent.REQUEUE, now, caller)

    def report(self, report: events.Report, now: float) -> None:
        """Apply the shell's report about a launch or a step. One that is repeated, or of an old attempt, is ignored."""
        status = self.status
        if not status.state.has_processes or report.attempt != status.attempt:
            return
        if isinstance(report, events.ReadyToLaunch):
            if status.awaits_launch:
                self._launch((SETUP_STEP,) if self.job.needs_setup else self._due_steps(), report.port, now)
            return
        step = status.steps.get(report.step)
        if step is None or step.state.ended:
            return
        if isinstance(report, events.StepUp):
            if step.state is StepState.PENDING:
                self._record(facts.StepStarted(report.at, report.step, report.pid))
                self._launch_due_steps(now)
        elif isinstance(report, events.StepDisplaced):
            self._displace(report)
        elif isinstance(report, events.StepFailing):
            self.check_deadline(report.at)
            self._fail(report.failure, report.at)
        elif isinstance(report, events.StepDown):
            self._step_down(report, now)

    def place(self, step: str, moved: Assignment | None, at: float) -> None:
        """Record that a step was bound to a node. `moved` is its room there, if that is not the planned one."""
        self._record(facts.StepPlaced(at, step, moved))

    def replace_node(self, node: str, moved: Plan | None, report: events.StepReport) -> None:
        """Record the new places of the steps of a failed node, or if there are none, requeue the job."""
        if moved:
            self._record(facts.NodeReplaced(report.at, node, moved))
        else:
            message = f"{node} has failed, and no other node in its place has room"
            self._displace(events.StepDisplaced(report.uid, report.attempt, report.step, report.at, message))

    def check_deadline(self, now: float) -> None:
        """Fail an attempt that has used up the timeout, or stop the stragglers of one that has succeeded."""
        deadline = self.deadline
        if self.status.succeeded_at is not None:
            if self.status.state.clock_runs and not self.status.stopping and (self._straggler_deadline or now) <= now:
                self._stop_to(Intent.COMPLETE, self._straggler_deadline or now)
        elif deadline is not None and deadline <= now:
            self._fail(self._timeout_failure(), deadline)

    def recover(self) -> None:
        """Ask again, after a restart, for the stop or the launch that the shell may not have carried out."""
        status = self.status
        if status.stopping:
            self._stop()
        elif status.awaits_launch:
            self._actions.append(PrepareLaunch(self.job.uid, status.attempt))
        elif pending := tuple(name for name, step in status.steps.items() if step.state is StepState.PENDING):
            self._actions.append(Launch(self.job.sized_to(self.status.plan), status, pending, self.deadline))

    @property
    def _straggler_deadline(self) -> float | None:
        """Return when the remaining replicas of a job that has succeeded are to be stopped, or None."""
        if (succeeded_at := self.status.succeeded_at) is None:
            return None
        return max(succeeded_at, min(succeeded_at + self.job.grace_seconds, self.deadline or math.inf))

    def _ready_deadline(self, timeout: ReadyTimeout) -> float | None:
        """Return the time by which the launched steps must be running, or None.

        Time in which earlier roles do their work, such as a download, does not count.
        """
        status = self.status
        if status.state is not JobState.STARTING:
            return None
        if SETUP_STEP in status.steps or not status.steps:
            return status.admitted_at + timeout.seconds
        pending = any(step.state is StepState.PENDING for step in reversed(status.steps.values()))
        return status.launched_at + timeout.seconds if pending else None

    def _timeout_failure(self) -> Failure:
        message = f"timed out after {format_duration(self.job.timeout_seconds or 0)}"
        return Failure(FailureKind.TIMED_OUT, message, exit_code=EXIT_TIMED_OUT)

    def _due_steps(self) -> tuple[str, ...]:
        return outcome.due_steps(self.job, self.status)

    def _launch_due_steps(self, now: float) -> None:
        """Launch the steps that no longer wait for the setup step or for another role."""
        status = self.status
        if status.state is not JobState.STARTING or status.stopping or status.succeeded_at is not None:
            return
        if status.port is not None and SETUP_STEP not in status.live_steps() and (steps := self._due_steps()):
            self._launch(steps, status.port, now)

    def _launch(self, steps: tuple[str, ...], port: int, now: float) -> None:
        """Record that these steps are launched, and ask the shell to start them."""
        self._record(facts.Launched(now, steps, port))
        self._actions.append(Launch(self.job.sized_to(self.status.plan), self.status, steps, self.deadline))

    def _displace(self, report: events.StepDisplaced) -> None:
        """Requeue a job whose step cannot run where it was planned, with a backoff, and off the nodes at fault."""
        status, message = self.status, report.message
        faults = status.recent_node_faults(report.at)
        count = max(status.displacements, faults)
        seconds = _backoff(faults + 1, AVOID_SECONDS, _LONGEST_AVOID_SECONDS)
        if report.avoid:
            message += f"; it avoids {name_some(report.avoid)} for {format_duration(seconds)}, if other nodes will do"
        eviction = facts.Evicted(
            report.at,
            facts.Cause.DISPLACED,
            message,
            backoff_seconds=_backoff(count, _FIRST_BACKOFF_SECONDS, _LONGEST_REPLAN_SECONDS) if count else None,
            avoid=tuple((node, report.at + seconds) for node in report.avoid),
            voids_success=report.voids_success,
        )
        if report.excuses and status.failure:
            self._record(replace(eviction, intent=status.intent or eviction.intent))
        elif report.voids_success and not status.stopping:
            self._record(eviction)
            self._stop()
        else:
            self.evict(eviction)

    def _step_down(self, down: events.StepDown, now: float) -> None:
        """Record that a step has ended, and then fail, complete or go on with the attempt as its exit calls for."""
        self.check_deadline(down.at)
        if down.stopped:
            message = f"{down.step} was stopped from outside Shunter"
            self._fail(Failure(FailureKind.LOST, message, down.step, down.exit_code or None), down.at)
        elif down.exit_code != 0:
            message = f"{down.step} exited with code {down.exit_code}"
            self._fail(Failure(FailureKind.ERROR, message, down.step, down.exit_code), down.at)
        self._record(
            facts.StepEnded(down.at, down.step, down.exit_code, down.stopped, down.killed, down.read_pipe, down.cut_off)
        )
        status = self.status
        if not status.stopping and status.live_steps() and outcome.has_succeeded(self.job, status):
            if status.succeeded_at is None:
                self._record(facts.SuccessSeen(down.at))
            if outcome.only_servers_are_left(self.job, status):
                self._stop_to(Intent.COMPLETE, down.at)
        elif status.state is JobState.STARTING and not outcome.has_succeeded(self.job, status):
            self._launch_due_steps(now)
        if not self.status.live_steps():
            self._conclude()

    def _fail(self, failure: Failure, at: float) -> None:
        """Record the attempt's failure and stop its steps, unless it is already stopping or has succeeded."""
        # Processes that fail while their gang is being stopped do so because of the stop, so that is no failure.
        if not self.status.stopping and self.status.succeeded_at is None:
            self._record(facts.FailureSeen(at, failure))
            self._stop()

    def _stop_to(self, intent: Intent, now: float, caller: str | None = None, *, force: bool = False) -> None:
        """Stop the attempt, and record what is to become of the job afterwards."""
        if self.status.intent is not intent:
            self._record(facts.StopRequested(now, intent, caller))
        self._stop(force=force)

    def _stop(self, *, force: bool = False) -> None:
        """Ask the shell to end the live steps, or conclude the attempt if there are none.

        With `force` they get no grace period.
        """
        if live := self.status.live_steps():
            self._actions.append(Stop(self.job.uid, self.status.attempt, live, force))
        else:
            self._conclude()

    def _conclude(self) -> None:
        """Finish, requeue or suspend the job, now that no process of its attempt is left."""
        status, failure = self.status, self.status.failure
        at = status.changed_at
        steps = [status.steps.get(assignment.step) for assignment in status.plan]
        is_void = status.evicted and status.last_eviction is not None and status.last_eviction.voids_success
        if not is_void and all(step and step.state is StepState.SUCCEEDED for step in steps):
            self._record(facts.Finished(at, JobState.COMPLETE, "Succeeded", "every replica exited with 0", 0))
        elif status.succeeded_at is not None or (not (failure or is_void) and outcome.has_succeeded(self.job, status)):
            message = "the replicas that decide its outcome exited with 0"
            self._record(facts.Finished(at, JobState.COMPLETE, "Succeeded", message, 0))
        elif failure and outcome.has_failed_for_good(self.job, status):
            self._record(facts.Finished(at, JobState.FAILED, failure.kind, str(failure), failure.exit_code))
        elif status.intent is Intent.CANCEL:
            self._record(_cancelled_fact(at))
        elif self.deadline is not None and self.deadline <= at:
            # Another attempt would take room, and perhaps evict for it, only to time out at once.
            late = self._timeout_failure()
            self._record(facts.Finished(at, JobState.FAILED, late.kind, late.message, late.exit_code))
        elif any(step.read_pipe for step in status.steps.values()):
            self._record(_input_consumed_fact(status))
        else:
            self.job, self.next_job = self.next_job or self.job, None
            self._requeue_or_suspend(at)

    def _requeue_or_suspend(self, at: float) -> None:
        """Suspend the job if that was asked for, or else requeue it, with a backoff after a failure."""
        status = self.status
        if status.intent is Intent.SUSPEND:
            self._record(facts.Suspended(at))
        elif status.failure:
            wait = _backoff(status.failures, _FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)
            self._record(facts.Requeued(at, at + wait))
        else:
            eviction = status.last_eviction if status.evicted else None
            wait = (eviction and eviction.backoff_seconds) or 0
            self._record(facts.Requeued(at, at + wait if wait else None))

    def _record(self, transition: facts.Transition) -> None:
        """Apply a transition to the status, check that the move is legal, and ask the shell to store it."""
        before, after = self.status, advance(self.status, transition)
        if after.state not in LEGAL_MOVES[before.state]:
            raise AssertionError(f"{self.job.name}: {transition} leads from {before.state} to {after.state}")
        self.status = after
        self._actions.append(Record(self.job, transition, before, after))


def _cancelled_fact(at: float, caller: str | None = None) -> facts.Finished:
    return facts.Finished(at, JobState.CANCELLED, "Cancelled", "cancelled on request", EXIT_CANCELLED, caller)


def _input_consumed_fact(status: JobStatus) -> facts.Finished:
    """Return the transition that fails a job which cannot restart, since it has read from its input pipe."""
    eviction = status.last_eviction if status.evicted else None
    ended = str(status.failure or (eviction.message if eviction else "it was suspended"))
    message = (
        f"{ended}; it cannot start again, since it has read from the pipe on its standard input. "
        "Give it a file instead, as in `shunter run -- COMMAND < FILE`"
    )
    exit_code = status.failure.exit_code if status.failure else None
    return facts.Finished(status.changed_at, JobState.FAILED, "InputConsumed", message, exit_code)


def _backoff(failures: int, first: float, longest: float) -> float:
    """Return the seconds to wait after so many failures: `first`, doubled for each further one, up to `longest`."""
    return min(first * 2.0 ** min(failures - 1, 32), longest)
