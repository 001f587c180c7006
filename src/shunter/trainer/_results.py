"""Turns the daemon's views into Kubeflow's types."""

from datetime import UTC, datetime

from shunter.frameworks.runtimes import RUNTIMES
from shunter.model.state import JobState, StepState
from shunter.model.units import format_cpu
from shunter.model.views import JobEvent, JobView, MetricValue
from shunter.trainer.types.types import (
    UNKNOWN,
    Event,
    Runtime,
    RuntimeKind,
    RuntimeTrainer,
    Step,
    TrainerType,
    TrainJob,
)

STATUS_OF_STATE = {
    JobState.QUEUED: "Created",
    JobState.STARTING: "Created",
    JobState.SUSPENDED: "Created",
    JobState.RUNNING: "Running",
    JobState.COMPLETE: "Complete",
    JobState.FAILED: "Failed",
    JobState.CANCELLED: "Failed",
}


def as_runtime(name: str) -> Runtime:
    trainer = RuntimeTrainer(TrainerType.CUSTOM_TRAINER, RUNTIMES[name].framework, image="local")
    return Runtime(name, trainer, RuntimeKind.CLUSTER_TRAINING_RUNTIME)


def as_train_job(job: JobView) -> TrainJob:
    asked = job.resources_per_node
    device = ("gpu", str(asked.gpus)) if asked.gpus else ("cpu", format_cpu(asked.cpu_millis))
    device = device if asked.gpus or asked.cpu_millis else (UNKNOWN, UNKNOWN)
    steps = [
        Step(replica.step, _phase(replica.state), f"{job.name}-{replica.step}", *device, replica.exit_code)
        for replica in job.replicas
    ]
    return TrainJob(
        name=job.name,
        runtime=as_runtime(job.runtime),
        steps=steps,
        num_nodes=job.nodes,
        creation_timestamp=_moment(job.submitted_at),
        status=STATUS_OF_STATE[job.state],
        state=str(job.state),
        reason=job.reason,
        message=job.message,
        exit_code=job.exit_code,
        attempts=job.attempts,
        queue=job.queue,
        priority=job.priority,
        start_time=None if job.started_at is None else _moment(job.started_at),
        end_time=None if job.ended_at is None else _moment(job.ended_at),
        metrics={name: metric_value(value) for name, value in job.metrics.items()},
        progress_percent=job.progress_percent,
        estimated_remaining_seconds=job.estimated_remaining_seconds,
        checkpoint_dir=job.checkpoint_dir,
        trace_id=job.trace_id,
    )


def as_event(name: str, event: JobEvent) -> Event:
    kind, about = ("Pod", f"{name}-{event.step}") if event.step else ("TrainJob", name)
    return Event(kind, about, event.message, event.reason, _moment(event.time))


def metric_value(value: MetricValue) -> MetricValue:
    return float(value) if value in ("NaN", "Infinity", "-Infinity") else value


def _phase(state: StepState) -> str:
    return str(StepState.FAILED if state is StepState.STOPPED else state)


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
