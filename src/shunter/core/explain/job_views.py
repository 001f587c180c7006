"""Turns a job's record into the view and the events that clients read."""

from collections.abc import Iterable
from typing import assert_never

from msgspec.structs import replace

from shunter.core.explain.not_waiting import INTENT_WORDS, warnings
from shunter.model import transitions as facts
from shunter.model.job import Job
from shunter.model.resources import Grant, total
from shunter.model.state import JobState, StepState
from shunter.model.status import JobStatus, StepStatus, advance
from shunter.model.units import format_duration, name_some
from shunter.model.views import JobEvent, JobView, Reason, ReplicaView, Reported


def view_job(
    job: Job, status: JobStatus, reason: Reason, reported: Reported, checkpoint_dir: str | None, now: float
) -> JobView:
    """Return the job as clients are shown it."""
    failure = status.failure if status.state is JobState.FAILED else None
    grant = Grant() if status.state is JobState.QUEUED else status.grant
    asked_nodes = job.replica_count
    job = job if status.state is JobState.QUEUED else job.sized_to(status.plan)
    return JobView(
        name=job.name,
        namespace=job.namespace,
        uid=job.uid,
        state=status.state,
        reason=reason.code,
        message=reason.message,
        queue=job.queue,
        cluster_queue=grant.queue or None,
        flavors=grant.flavors,
        framework=job.framework,
        runtime=job.runtime,
        title=job.title,
        priority=job.priority,
        priority_class=job.priority_class or None,
        exit_code=status.end.exit_code if status.end else None,
        failed_step=failure.step if failure else None,
        attempts=status.attempt,
        retries=job.retries,
        preemptions=status.preemptions,
        nodes=job.replica_count,
        asked_nodes=asked_nodes,
        procs_per_node=job.roles[0].processes,
        resources_per_node=job.roles[0].resources,
        gpu_share=job.roles[0].share,
        replicas=_replica_views(job, status),
        submitted_at=status.submitted_at,
        started_at=status.started_at,
        ended_at=status.end.at if status.end else None,
        run_seconds=status.run_seconds(now),
        metrics=reported.metrics,
        progress_percent=reported.progress_percent,
        estimated_remaining_seconds=None if status.end else reported.estimated_remaining_seconds,
        labels=job.labels,
        annotations=job.annotations,
        checkpoint_dir=checkpoint_dir,
        trace_id=job.trace.trace_id,
        trace_sampled=job.trace.sampled,
        trace_exporters=job.trace.exporters,
        version=status.version,
        after=tuple(each.name for each in status.prerequisites),
        warnings=warnings(status),
        owner=job.owner,
    )


def job_events(job: Job, transitions: Iterable[facts.Transition], before: JobStatus | None = None) -> list[JobEvent]:
    """Return an event for each transition, in the order recorded. `before` is the status that earlier ones led to."""
    events, status, transitions = [], before or JobStatus(), list(transitions)
    if change := next((fact for fact in transitions if isinstance(fact, facts.Reprioritized)), None):
        job = replace(job, priority=change.before)
    for fact in transitions:
        status = advance(status, fact)
        reason, message = describe_transition(job, status, fact)
        step = fact.step if isinstance(fact, facts.StepPlaced | facts.StepStarted | facts.StepEnded) else None
        events.append(JobEvent(fact.at, reason, message, status.attempt, step))
    return events


def _replica_views(job: Job, status: JobStatus) -> tuple[ReplicaView, ...]:
    waiting = status.state is JobState.QUEUED
    places = {} if waiting else {assignment.step: assignment for assignment in status.plan}
    steps = {} if waiting else status.steps
    unlaunched = StepStatus(StepState.STOPPED if status.end else StepState.PENDING)
    views = []
    for name, *_ in job.replicas():
        step, place = steps.get(name, unlaunched), places.get(name)
        node, cards = (place.node or None, place.cards) if place else (None, ())
        views.append(ReplicaView(name, step.state, node, cards, step.pid, step.exit_code))
    return tuple(views)


def describe_transition(job: Job, status: JobStatus, fact: facts.Transition) -> tuple[str, str]:
    """Return the reason and the message of the event for a transition. `status` is the one that it led to."""
    match fact:
        case facts.Submitted():
            return "Submitted", f"joined queue {job.queue} at priority {job.priority}"
        case facts.Awaiting():
            return "Awaiting", f"to run after {name_some(list(map(str, fact.prerequisites)))}"
        case facts.PrerequisiteMet():
            return "PrerequisiteMet", f"{next(it for it in status.prerequisites if it.uid == fact.uid)} is Complete"
        case facts.Reprioritized():
            return "Reprioritized", f"its priority went from {fact.before} to {fact.priority}"
        case facts.Warned():
            return str(fact.kind), fact.message
        case facts.WarningLifted():
            silent = fact.kind is facts.FailureKind.SILENT
            return "Revived", "it gives output again" if silent else "its cards are in use again"
        case facts.Reserved():
            message = f"preempting {name_some(fact.victims)}" if fact.victims else "holding room that is being freed"
            return "Reserved", message
        case facts.Unreserved():
            return "Unreserved", fact.message
        case facts.QuotaReserved():
            awaited = f"the admission checks {name_some(fact.checks)}" if fact.checks else "nodes"
            return "QuotaReserved", f"holds quota for {total(fact.plan).describe() or 'its pods'}; waits for {awaited}"
        case facts.ChecksPassed():
            return "ChecksPassed", "its admission checks are ready"
        case facts.Admitted():
            message = f"attempt {status.attempt} holds {total(fact.plan).describe() or 'no resources'}"
            message += f" of flavor {', '.join(fact.grant.flavors)}" if fact.grant.flavors else ""
            if len(fact.plan) < job.replica_count:
                return "AdmittedInPart", f"starting with {len(fact.plan)} of {job.replica_count} replicas; {message}"
            return "Admitted", message
        case facts.Evicted():
            return "Preempted" if fact.cause.is_preemption else "Evicted", fact.message
        case facts.Launched():
            more = f" to {fact.steps[-1]}" if len(fact.steps) > 1 else ""
            return "Launched", f"launching {fact.steps[0]}{more}"
        case facts.StepStarted():
            return "Started", f"{fact.step} started" + (f" with pid {fact.pid}" if fact.pid else "")
        case facts.StepPlaced():
            node = next(place.node for place in status.plan if place.step == fact.step)
            return "Bound", f"{fact.step} is on {node}"
        case facts.NodeReplaced():
            steps, nodes = ([getattr(place, key) for place in fact.moved] for key in ("step", "node"))
            return "NodeReplaced", f"{fact.node} has failed; {name_some(steps)} now on {name_some(sorted(set(nodes)))}"
        case facts.SuccessSeen():
            return "Succeeding", "the replicas that decide its outcome have succeeded"
        case facts.StepEnded():
            code = "no exit code" if fact.exit_code is None else f"code {fact.exit_code}"
            return "Exited", f"{fact.step} {'was stopped' if fact.stopped else 'ended'} with {code}"
        case facts.FailureSeen():
            return "AttemptFailed", f"attempt {status.attempt} failed: {fact.failure}"
        case facts.StopRequested():
            return "Stopping", INTENT_WORDS[fact.intent]
        case facts.Requeued() if status.evicted:
            condition = f" in {format_duration(fact.retry_at - fact.at)}" if fact.retry_at else ""
            return "Requeued", f"back in queue {job.queue}{condition}, with no retry spent"
        case facts.Requeued(retry_at=float() | int() as retry_at):
            cause = status.failure or "the attempt failed"
            condition = format_duration(retry_at - fact.at)
            return "Retrying", f"{cause}; {job.describe_retry(status.failures)} in {condition}"
        case facts.Requeued():
            return "Resumed", f"resumed, and back in queue {job.queue}"
        case facts.Suspended():
            return "Suspended", "suspended"
        case facts.Finished():
            return fact.state, fact.message
        case _:
            assert_never(fact)
