"""Decides when a running job has been silent, or has left its cards idle, for too long. Shells do the measuring."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shunter.core.control import events
from shunter.model.job import Job, StallLimits, effective_limits
from shunter.model.status import JobStatus
from shunter.model.transitions import FailureKind
from shunter.model.units import format_duration, name_some

StallEvent = events.Stalled | events.Revived
_SLACK_SECONDS = 1.0
"""Output from this long before a warning still lifts it, since it may have come while the shell looked."""
_LONGEST_GAP_SECONDS = 30
"""The longest gap between two readings of one idle period. Nobody knows what happened in a longer one."""


class Activity(NamedTuple):
    """When a card was last busy, and the latest period in which every reading found it idle."""

    busy_at: float = 0
    idle_from: float = 0
    idle_until: float = 0

    def after_reading(self, busy_percent: int | None, now: float) -> "Activity":
        """Return the activity after one more reading. None means that the utilisation is unknown."""
        if busy_percent is None:
            return Activity(self.busy_at)
        if busy_percent:
            return Activity(now)
        is_unbroken = 0 <= now - self.idle_until <= _LONGEST_GAP_SECONDS
        return Activity(self.busy_at, self.idle_from if is_unbroken else now, now)

    def idle_seconds(self, since: float) -> float:
        """Return the length of the idle period, counting only from `since`."""
        return max(0.0, self.idle_until - max(self.idle_from, since))


def check_silence(
    job: Job,
    status: JobStatus,
    defaults: StallLimits,
    now: float,
    last_output: Callable[[], float],
    counted_from: float = 0,
) -> Iterator[StallEvent]:
    """Yield an event if the job has given no output for too long, or has given some since it was warned.

    `last_output` returns when it last did, and is called only if that matters. Silence before `counted_from` is not
    held against it.
    """
    warn, stop = effective_limits((job.stalls or StallLimits()).silent, defaults.silent)
    about, warned_at = (job.uid, status.attempt, FailureKind.SILENT), _warning_time(status, FailureKind.SILENT)
    if warned_at is None and now - status.launched_at < min(warn, stop):
        return
    output_at = last_output()
    silent_for = now - max(output_at, counted_from)
    if silent_for >= stop:
        yield events.Stalled(*about, f"it was stopped after {format_duration(stop)} with no output", stop=True)
    elif warned_at is None and silent_for >= warn:
        yield events.Stalled(*about, f"it has given no output for over {format_duration(warn)}")
    elif warned_at is not None and now - output_at < min(warn, now - warned_at + _SLACK_SECONDS):
        yield events.Revived(*about)


def check_idleness(
    job: Job, status: JobStatus, defaults: StallLimits, now: float, cards: Mapping[str, Activity]
) -> Iterator[StallEvent]:
    """Yield an event if the job's cards have been idle for too long, or are busy again since it was warned.

    `cards` has all of them, by the names that users know. One idle card is enough for a warning. The job is stopped
    only if all are idle, so that no work is lost.
    """
    warn, stop = effective_limits((job.stalls or StallLimits()).idle, defaults.idle)
    about, warned_at = (job.uid, status.attempt, FailureKind.IDLE), _warning_time(status, FailureKind.IDLE)
    idle = {card: each.idle_seconds(status.launched_at) for card, each in cards.items()}
    if cards and min(idle.values()) >= stop:
        yield events.Stalled(*about, f"it was stopped after {format_duration(stop)} with its GPUs idle", stop=True)
    elif idle_cards := [card for card, seconds in idle.items() if seconds >= warn]:
        if warned_at is None:
            yield events.Stalled(
                *about, f"it has left GPU {name_some(idle_cards)} idle for over {format_duration(warn)}"
            )
    # A new shell has measured no idleness yet, so a job revives only once its cards have been seen busy.
    elif warned_at is not None and all(now - each.busy_at < warn for each in cards.values()):
        yield events.Revived(*about)


def _warning_time(status: JobStatus, kind: FailureKind) -> float | None:
    """Return when the job was given a warning of this kind that still stands, or None."""
    return next((each.at for each in status.warnings if each.kind is kind), None)
