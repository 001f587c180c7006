"""The events that a shell gives to `Progress.handle`, and the actions that it gets back."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from shunter.core.tuning.search.searcher import Pause
from shunter.model.state import JobState
from shunter.model.studies.trials import Point, Suggestion, Trial
from shunter.model.transitions import Prerequisite

Limits = tuple[int, int | None, int | None]
"""A study's `parallel`, `max_trials` and `max_failed`."""


class Suggested(Struct, frozen=True):
    """The search algorithm has answered a request for the next trial."""

    answer: Suggestion | Pause


class Broke(Struct, frozen=True):
    """Something has failed so that no further trial can be made."""

    message: str


class JobSubmitted(Struct, frozen=True):
    """A trial's job was accepted, or was refused for the reason in `refusal`."""

    refusal: str = ""


class TrialSeen(Struct, frozen=True):
    """The shell has looked at an unfinished trial. A field at its default tells nothing new.

    The points belong to `attempt`, so send an attempt's last points before an event that names the next attempt.
    """

    number: int
    state: JobState | None = None
    """The state of its job, which is never a finished one."""
    attempt: int = 0
    points: Iterable[Point] | None = None
    names: Iterable[str] = ()
    """The names of other metrics that were seen beside the points."""
    cursor: str | None = None
    """How far its metrics have been read, with these points."""
    follows_gap: bool = False
    """Whether points may be missing before these, though the attempt is the same."""
    code: str = ""
    """A digest of its source files, taken as it starts or ends."""


class JobEnded(Struct, frozen=True):
    """A trial's job has ended, and all of its points have been sent."""

    number: int
    outcome: JobState
    message: str = ""
    left_checkpoints: bool = False
    caveat: str = ""
    """Why some of its points may be missing."""


class Edited(Struct, frozen=True):
    """A user has changed the study. With no field given, the study only checks whether it is over."""

    limits: Limits | None = None
    """New limits. If they leave room for more trials, they reopen a study that has ended."""
    extension: str = ""
    """The token of a request for more trials, which is kept so that a retry counts once."""
    cancelled: bool = False
    suspended: bool | None = None


class Declared(Edited, frozen=True):
    """An Experiment's manifest asks for all of this. It is sent at each reconcile, changed or not."""


class PrerequisiteEnded(Struct, frozen=True):
    """A job or a study that this study waits for has ended. `state` is None if it is gone."""

    prerequisite: Prerequisite
    state: JobState | None


class ClockJumped(Struct, frozen=True):
    """The clock has jumped. The times of what is under way move with it, so that durations stay true."""

    seconds: float


Event = Suggested | Broke | JobSubmitted | TrialSeen | JobEnded | Edited | PrerequisiteEnded | ClockJumped


class Action(NamedTuple):
    """What a shell must do to one trial's job. A cancel or a suspend is repeated with each event about the trial."""

    verb: Literal["create", "cancel", "suspend"]
    trial: Trial
