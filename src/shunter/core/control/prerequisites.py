"""Handles jobs that start only after other jobs, or studies, are Complete.

Until then a job is not pending, so it holds nobody up. A job can name only jobs and studies that
already exist, so no jobs can wait for one another in a circle.
"""

from shunter.model.job import Job
from shunter.model.state import EXIT_CANCELLED, JobState
from shunter.model.status import JobStatus
from shunter.model.transitions import (
    AWAITING,
    PREREQUISITE_FAILED,
    Finished,
    Prerequisite,
    PrerequisiteMet,
    describe_awaited,
)
from shunter.model.units import name_some
from shunter.model.views import Explanation, Reason


class Dependents:
    """An index from each prerequisite to the jobs that wait for it. It may name jobs that have since finished."""

    def __init__(self) -> None:
        self._by_prerequisite: dict[str, dict[str, None]] = {}

    def add(self, uid: str, status: JobStatus) -> None:
        """Enter the job under each prerequisite that it still waits for."""
        for prerequisite in status.awaited:
            self._by_prerequisite.setdefault(prerequisite.uid, {})[uid] = None

    def take(self, prerequisite: str) -> list[str]:
        """Remove and return the uids of the jobs that wait for this prerequisite."""
        return list(self._by_prerequisite.pop(prerequisite, ()))


def transition_for_end(prerequisite: Prerequisite, end: JobState | None, at: float) -> PrerequisiteMet | Finished:
    """Return the transition that a prerequisite's end causes: it is met, or the waiting job is cancelled.

    An `end` of None means that the prerequisite was deleted.
    """
    if end is JobState.COMPLETE:
        return PrerequisiteMet(at, prerequisite.uid)
    return Finished(at, JobState.CANCELLED, PREREQUISITE_FAILED, prerequisite.describe_failure(end), EXIT_CANCELLED)


def explain(job: Job, status: JobStatus) -> Explanation:
    """Return the explanation of a job that waits for its prerequisites."""
    awaited = status.awaited
    reasons = (Reason(AWAITING, describe_awaited(awaited)),)
    names = tuple(each.name for each in awaited)
    return Explanation(JobState.QUEUED, f"{job.name} is waiting for {name_some(names)}", reasons, names)
