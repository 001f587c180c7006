"""Why a job is in its state, in words. The first reason of an explanation is the main one."""

from typing import NamedTuple

from shunter.model.job import SETUP_STEP, Job
from shunter.model.resources import EVERY_KIND, Node, Resources
from shunter.model.state import STOPPING, JobState
from shunter.model.status import JobStatus
from shunter.model.transitions import Intent
from shunter.model.units import format_duration, plural
from shunter.model.views import Explanation, Reason

_MOST_NAMES_IN_A_SENTENCE = 3
INTENT_WORDS = {
    Intent.CANCEL: "stopping, to be cancelled",
    Intent.SUSPEND: "stopping, to be suspended",
    Intent.REQUEUE: "stopping, to be queued again",
}


class Shortage(NamedTuple):
    demand: Resources
    free: Resources
    lacks: Resources
    holders: list[str]


def in_line(job: Job, position: int, ahead: list[str], shortage: Shortage) -> Explanation:
    reasons = []
    if position:
        reasons.append(Reason("BehindOthers", f"behind {_names(ahead, position)} in queue {job.queue}"))
    demand, free, lacks, holders = shortage
    if lacks:
        message = f"needs {demand.describe(lacks)} with {free.describe(lacks)} free"
        if holders:
            message += f"; the rest is held by {_names(holders, len(holders))}"
        reasons.append(Reason("InsufficientResources", message))
    summary = f"{job.name} is waiting for {'its turn' if position else 'room'}"
    return Explanation(JobState.QUEUED, summary, tuple(reasons), (*ahead, *holders))


def backing_off(job: Job, status: JobStatus, now: float) -> Explanation:
    wait = format_duration(max(0.0, (status.retry_at or now) - now))
    cause = f" because {status.failure.message}" if status.failure else ""
    reason = Reason("Backoff", f"retry {status.failures} of {job.retries} in {wait}{cause}")
    return Explanation(JobState.QUEUED, f"{job.name} is waiting to be retried", (reason,))


def too_large(job: Job, refusal: str) -> Explanation:
    summary = f"{job.name} no longer fits this machine"
    return Explanation(JobState.QUEUED, summary, (Reason("ExceedsMachine", refusal),))


def exceeds_machine(job: Job, demand: Resources, excess: Resources, node: Node) -> str:
    spread = f" over {job.replica_count} nodes" if job.replica_count > 1 else ""
    has = node.capacity.describe(EVERY_KIND)
    return (
        f"it needs {demand.describe(excess)}{spread} and this machine has {has}; "
        "ask for less, or declare more under [machine] in config.toml"
    )


def not_waiting(job: Job, status: JobStatus) -> Explanation:
    if status.end:
        reason = Reason(status.end.reason, status.end.message)
    elif status.state is JobState.SUSPENDED:
        reason = Reason("Suspended", f"holds nothing until `shunter resume {job.name}`")
    elif status.intent:
        reason = Reason(STOPPING, INTENT_WORDS[status.intent])
    elif status.failure:
        reason = Reason(STOPPING, f"stopping because {status.failure.message}")
    elif SETUP_STEP in status.live_steps():
        reason = Reason("InstallingPackages", "installing packages")
    elif status.state is JobState.STARTING:
        reason = Reason("Starting", f"starting {plural(job.replica_count, 'replica')}")
    else:
        running = len(status.live_steps())
        reason = Reason("Running", f"{running} of {plural(job.replica_count, 'replica')} running")
    return Explanation(status.state, f"{job.name} is {status.state}", (reason,))


def _names(names: list[str], count: int) -> str:
    shown = names[:_MOST_NAMES_IN_A_SENTENCE]
    return ", ".join(shown) + (f" and {count - len(shown)} more" if count > len(shown) else "")
