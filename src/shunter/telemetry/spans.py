"""A job's trace, derived from its transitions. No variable, command line or argument goes into a span."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from shunter.model import transitions as facts
from shunter.model.job import SETUP_STEP, Job
from shunter.model.resources import total
from shunter.model.state import JobState, StepState
from shunter.model.status import JobStatus, StepStatus, advance
from shunter.model.views import Span, SpanStatus
from shunter.telemetry.ids import span_id, step_span_id

_JOB_OUTCOME: dict[JobState, SpanStatus] = {
    JobState.COMPLETE: "ok",
    JobState.FAILED: "error",
    JobState.CANCELLED: "cancelled",
}
_STEP_OUTCOME: dict[StepState, SpanStatus] = {
    StepState.SUCCEEDED: "ok",
    StepState.FAILED: "error",
    StepState.STOPPED: "cancelled",
}


def job_spans(
    job: Job, transitions: Iterable[facts.Transition], now: float, before: JobStatus | None = None
) -> list[Span]:
    """Return a job's spans, parents before children. A span that has ended is the same whenever it is derived.

    If the job's earliest transitions were not kept, `before` is its status after them, and the spans that had ended by
    then are left out. `now` tells whether a backoff is over.
    """
    trace = _TraceBuilder(job)
    if before:
        trace.resume(before)
    for fact in transitions:
        trace.apply(fact)
    trace.end_backoff(now)
    return list(trace.spans.values())


class _TraceBuilder:
    """Builds a job's spans from its transitions, one at a time."""

    def __init__(self, job: Job) -> None:
        self.spans: dict[str, Span] = {}
        self._job = job
        self._status = JobStatus()
        self._root = span_id(job)
        self._wait = self._reservation = ""
        self._retry_at: float | None = None

    def resume(self, status: JobStatus) -> None:
        """Open the spans that are under way in this status, in place of the transitions that led to it."""
        job, self._status = self._job, status
        self._open(self._root, job.trace.parent_id, "job", status.submitted_at, self._job_attributes())
        if status.state.has_processes:
            self._open(span_id(job, status.attempt), self._root, f"attempt {status.attempt}", status.admitted_at, {})
            self._open_steps(status.live_steps(), status.launched_at)
        elif status.end:
            self._finish_or_wait(status.end)
        else:
            self._begin_wait("queue" if status.state is JobState.QUEUED else "suspended", status.queued_at)

    def apply(self, fact: facts.Transition) -> None:
        """Open, annotate and close the spans that this transition bears on."""
        job, before = self._job, self._status
        status = self._status = advance(before, fact)
        attempt = span_id(job, status.attempt)
        placement, stop = span_id(job, status.attempt, "placement"), span_id(job, status.attempt, "stop")
        match fact:
            case facts.Submitted():
                self._open(self._root, job.trace.parent_id, "job", fact.at, self._job_attributes())
                self._begin_wait("queue", fact.at)
            case facts.Awaiting() if status.awaited:
                self._open(span_id(job, "prerequisites"), self._root, "wait for prerequisites", fact.at, {})
            case facts.PrerequisiteMet() if not status.awaited:
                self._close(span_id(job, "prerequisites"), fact.at, "ok")
            case facts.Reserved():
                self.end_backoff(fact.at)
                self._close(self._reservation, fact.at, "ok")
                name = "preempt" if fact.victims else "wait for room"
                self._begin_stage(name, fact.at, {"shunter.victims": len(fact.victims)})
            case facts.Unreserved():
                self._close(self._reservation, fact.at, "cancelled", fact.message)
            case facts.QuotaReserved():
                self.end_backoff(fact.at)
                self._close(self._reservation, fact.at, "ok")
                checks = {"shunter.checks": ",".join(fact.checks)} if fact.checks else {}
                self._begin_stage("admission checks" if checks else "wait for nodes", fact.at, checks)
            case facts.ChecksPassed():
                self._close(self._reservation, fact.at, "ok")
                self._begin_stage("wait for nodes", fact.at, {})
            case facts.Evicted() if not status.state.has_processes:
                self._close(self._reservation, fact.at, "cancelled", fact.message)
                self._close(self._wait, fact.at, "cancelled")
            case facts.Admitted():
                self._end_wait(fact.at, "ok")
                self._open(attempt, self._root, f"attempt {status.attempt}", fact.at, {})
                name = "gang wait" if job.gang_scheduler else "placement"
                self._open(placement, attempt, name, fact.at, _placement_attributes(fact))
            case facts.Launched():
                self._close(placement, fact.at, "ok")
                self._open_steps(fact.steps, fact.at)
            case facts.StepPlaced() if before.steps[fact.step] == StepStatus():
                step, scheduling = self._step_id(fact.step), span_id(job, status.attempt, "scheduling", fact.step)
                node = next(place.node for place in status.plan if place.step == fact.step)
                self._open(scheduling, step, "scheduling", self.spans[step].start, {"k8s.node.name": node})
                self._close(scheduling, fact.at, "ok")
                self._open(self._container_start_id(fact.step), step, "container start", fact.at, {})
            case facts.StepStarted():
                self._close(self._container_start_id(fact.step), fact.at, "ok")
                self._annotate(self._step_id(fact.step), {"process.pid": fact.pid} if fact.pid else {})
            case facts.StepEnded():
                self._close(self._container_start_id(fact.step), fact.at, "cancelled")
                if fact.exit_code is not None:
                    self._annotate(self._step_id(fact.step), {"process.exit.code": fact.exit_code})
                blamed = status.failure.message if status.failure and status.failure.step == fact.step else ""
                outcome = "error" if blamed else _STEP_OUTCOME[status.steps[fact.step].state]
                self._close(self._step_id(fact.step), fact.at, outcome, blamed)
            case facts.FailureSeen() | facts.StopRequested() | facts.Evicted():
                if isinstance(fact, facts.Evicted):
                    self._annotate(attempt, {"shunter.eviction.reason": str(fact.cause)})
                failed = status.failure.step if status.failure else None
                if not before.stopping and set(status.live_steps()) - {failed}:
                    self._open(stop, attempt, "stop", fact.at, {"shunter.grace_seconds": job.grace_seconds})
            case facts.Requeued() | facts.Suspended() | facts.Finished():
                self._close(placement, fact.at, "cancelled")
                self._close(stop, fact.at, "ok")
                if status.state is JobState.COMPLETE:
                    self._close(attempt, fact.at, "ok")
                elif status.failure:
                    self._close(attempt, fact.at, "error", status.failure.message)
                else:
                    evicted = status.last_eviction if status.evicted else None
                    self._close(attempt, fact.at, "cancelled", evicted.message if evicted else "")
                self._end_wait(fact.at, "ok" if isinstance(fact, facts.Requeued) else "cancelled")
                self._finish_or_wait(fact)

    def end_backoff(self, now: float) -> None:
        """Turn a backoff whose time is up into a wait in the queue. It ends by the clock, with no transition."""
        if self._retry_at is not None and self._retry_at <= now:
            self._close(self._wait, self._retry_at, "ok")
            self._begin_wait("queue", self._retry_at)

    def _finish_or_wait(self, fact: facts.Requeued | facts.Suspended | facts.Finished) -> None:
        """Close the root span if the job has finished, and otherwise open the span of its next wait."""
        if isinstance(fact, facts.Finished):
            self._close(span_id(self._job, "prerequisites"), fact.at, "cancelled")
            outcome = _JOB_OUTCOME[fact.state]
            ending: dict[str, Any] = {"shunter.job.state": str(fact.state), "shunter.job.reason": fact.reason}
            if fact.exit_code is not None:
                ending["shunter.job.exit_code"] = fact.exit_code
            self._annotate(self._root, ending)
            failure = self._status.failure
            message = failure.message if failure and fact.message == str(failure) else fact.message
            self._close(self._root, fact.at, outcome, "" if outcome == "ok" else message)
        elif isinstance(fact, facts.Suspended):
            self._begin_wait("suspended", fact.at)
        else:
            self._begin_wait("queue" if fact.retry_at is None else "backoff", fact.at)
            self._retry_at = fact.retry_at

    def _begin_wait(self, name: str, at: float) -> None:
        """Open the span of a wait, which is named `queue`, `backoff` or `suspended`."""
        self._wait, self._retry_at = span_id(self._job, name, self._status.version), None
        self._open(self._wait, self._root, name, at, {"shunter.queue": self._job.queue})

    def _begin_stage(self, name: str, at: float, attributes: dict[str, Any]) -> None:
        """Open the span of a part of the wait in which the job holds quota or room already."""
        self._reservation = span_id(self._job, "reservation", self._status.version)
        self._open(self._reservation, self._wait, name, at, attributes)

    def _end_wait(self, at: float, outcome: SpanStatus) -> None:
        """Close the span of the current wait, and that of its reservation."""
        self.end_backoff(at)
        self._retry_at = None
        self._close(self._reservation, at, outcome)
        self._close(self._wait, at, outcome)

    def _open_steps(self, steps: tuple[str, ...], at: float) -> None:
        for step in steps:
            name = "prepare environment" if step == SETUP_STEP else f"replica {step}"
            self._open(self._step_id(step), span_id(self._job, self._status.attempt), name, at, {"shunter.step": step})

    def _container_start_id(self, step: str) -> str:
        return span_id(self._job, self._status.attempt, "container start", step)

    def _step_id(self, step: str) -> str:
        return step_span_id(self._job, self._status.attempt, step)

    def _open(self, key: str, parent: str | None, name: str, at: float, attributes: dict[str, Any]) -> None:
        shared: dict[str, Any] = {"shunter.job.name": self._job.name}
        if self._status.state.has_processes:
            shared["shunter.attempt"] = self._status.attempt
        self.spans[key] = Span(
            name=name,
            trace_id=self._job.trace.trace_id,
            span_id=key,
            parent_id=parent,
            start=at,
            attributes=shared | attributes,
        )

    def _annotate(self, key: str, attributes: dict[str, Any]) -> None:
        self.spans[key] = replace(self.spans[key], attributes=self.spans[key].attributes | attributes)

    def _close(self, key: str, at: float, status: SpanStatus, message: str = "") -> None:
        """End the span with this id, if it exists and is still open."""
        span = self.spans.get(key)
        if span is not None and span.end is None:
            self.spans[key] = replace(span, end=max(at, span.start), status=status, message=message)

    def _job_attributes(self) -> dict[str, Any]:
        job = self._job
        return {
            "shunter.job.uid": job.uid,
            "shunter.namespace": job.namespace,
            "shunter.framework": job.framework,
            "shunter.runtime": job.runtime,
            "shunter.queue": job.queue,
            "shunter.priority": job.priority,
            "shunter.nodes": job.replica_count,
            "shunter.world_size": job.world_size,
        }


def _placement_attributes(fact: facts.Admitted) -> dict[str, Any]:
    """Return the span attributes for the resources and the quota that an admission gave."""
    held = total(fact.plan)
    amounts = {
        "shunter.cpu": held.cpu_millis / 1000,
        "shunter.memory_bytes": held.memory_bytes,
        "shunter.gpus": held.gpus,
    }
    quota = {"shunter.cluster_queue": fact.grant.queue, "shunter.flavors": ",".join(fact.grant.flavors)}
    return {**amounts, **{key: value for key, value in quota.items() if value}}
