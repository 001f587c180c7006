"""What has become of a study and of its trials.

These are stored as JSON: renaming a field needs a migration.
"""

import math
import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from shunter.model.state import JobState
from shunter.model.studies.study import Objective, Strategy, Value
from shunter.model.transitions import Prerequisite
from shunter.model.views import MetricPoint, MetricValue, Source

NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_INCIDENTAL = re.compile(r"(?!(?:is_)?(?:split|mode|phase|stage|subset|train(?:ing)?)=)[\w-]+=[\w-]+", re.IGNORECASE)
REPORTED: tuple[Source, ...] = ("report", "lightning", "transformers")
"""The sources that are the trial's own code, and not a reading of what it wrote."""


class TrialState(StrEnum):
    """A job's states, and two ends that only a trial has."""

    QUEUED = "Queued"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    COMPLETE = "Complete"
    EARLY_STOPPED = "EarlyStopped"
    METRICS_UNAVAILABLE = "MetricsUnavailable"
    FAILED = "Failed"
    CANCELLED = "Cancelled"

    @property
    def finished(self) -> bool:
        return self not in _UNFINISHED

    @property
    def counts(self) -> bool:
        """Return whether a trial in this state has a result that is compared with the others'."""
        return self in _COUNTING


_UNFINISHED = frozenset({TrialState.QUEUED, TrialState.RUNNING, TrialState.SUSPENDED})
_COUNTING = frozenset({TrialState.COMPLETE, TrialState.EARLY_STOPPED})


class Point(Struct, frozen=True):
    """One value of one metric that a trial gave."""

    name: str
    value: MetricValue
    """The value. A float is always finite; see `metric_value`."""
    time: float
    step: int | None = None
    source: Source = "text"
    series: str = ""
    """The full name under which it was found, such as `val loss`, if that is more than `name`."""
    rank: int | None = None
    """The rank that gave it, if that is known."""


class Summary(Struct, frozen=True, omit_defaults=True):
    """The latest, least and greatest values of one metric. Only finite numbers make a minimum or a maximum."""

    latest: MetricValue
    time: float
    min: float | None = None
    max: float | None = None
    count: int = 0
    source: Source | None = None
    series: str = ""
    """The full name of its values, if that is more than the metric's."""
    rank: int = 0
    pushed: bool = False
    """Only in a summary that was stored with no source: whether the trial's code sent its values."""

    @property
    def is_reported(self) -> bool:
        """Return whether the values were sent by the trial's own code, and not read from what it wrote."""
        return self.pushed or self.source in REPORTED

    def pick(self, strategy: Strategy) -> MetricValue:
        """Return the value that the strategy asks for, or the latest if there is no finite one."""
        picked = self.min if strategy == "min" else self.max if strategy == "max" else None
        return self.latest if picked is None else picked


class Mark(Struct, frozen=True, array_like=True):
    """The objective at a trial's `count`th step. None stands for what is no finite number."""

    count: int
    value: float | None
    mean: float | None
    best: float | None
    numbers: int
    """How many of the values went into the mean."""


class Position(Struct, frozen=True, omit_defaults=True):
    """What is needed to tell which step a trial's next value of the objective belongs to."""

    step: int | None = None
    """The number that the trial gave the last step on its curve."""
    stride: int = 0
    """The distance between its steps' numbers, if that has always been the same."""
    rising: bool = True
    """Whether every step has had a higher number than the one before."""
    phase: Literal["known", "restarted", "lost"] = "known"
    """A `restarted` trial has yet to pass the end of its curve. A `lost` one resumed at a step that cannot be told."""
    replayed: int = 0
    """The step that a restarted trial has last repeated, going by its values alone."""
    unplaced: int = 0
    """How many values it has given since it was lost."""
    held: tuple[Point, ...] | None = None
    """From a restart until its next numbered value: the values with no number, which may be evaluations on resuming."""


class Suggestion(Struct, frozen=True):
    """The parameters that a search algorithm proposes for a new trial."""

    parameters: dict[str, Value]
    parent: int | None = None
    """The trial that this one goes on from: pbt copies its checkpoints, and hyperband reuses its parameters."""
    notes: dict[str, str] = {}
    """The algorithm's own notes, such as a generation or a rung. They fit in a label."""


class Trial(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One run of a study with one set of parameters, and the metrics that it has given."""

    number: int
    name: str
    parameters: dict[str, Value]
    parent: int | None = None
    notes: dict[str, str] = {}
    state: TrialState = TrialState.QUEUED
    message: str = ""
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    attempt: int = 0
    metrics: dict[str, Summary] = {}
    ambiguous: dict[str, tuple[str, ...]] = {}
    """For each metric that has no series of its own, the full names that it fits. Those are in `metrics` instead."""
    curve: tuple[Mark, ...] = ()
    """The objective over all attempts, thinned. Its last mark is always of the furthest step."""
    position: Position | None = None
    seen: tuple[str, ...] = ()
    """Some of the other names that it printed, kept only while the objective has not come."""
    stop: str = ""
    """Why it is being stopped early, or was."""
    interrupted: bool = False
    """It was cancelled because its study had ended, so its parameters are still untried."""
    code: tuple[str, ...] = ()
    """Digests of its source files, as they were at its starts and its end. Two mean that they changed meanwhile."""
    left_checkpoints: bool = False
    """Under pbt: whether it ended with files for its children to start from."""
    cursor: str = ""
    """How far the shell has read its metrics. It is stored with them, so that none counts twice."""

    def values(self, objective: Objective) -> dict[str, MetricValue]:
        """Return each metric's value, as the objective's strategy for it picks."""
        return {name: summary.pick(objective.strategy(name)) for name, summary in self.metrics.items()}

    def result(self, objective: Objective) -> float | None:
        """Return the trial's value of the objective, or None if that is not a finite number."""
        summary = self.metrics.get(objective.metric)
        value = summary.pick(objective.strategy(objective.metric)) if summary else None
        return value if isinstance(value, float) else None

    def common_name(self, series: str) -> str:
        """Return a series' name without the words that are particular to this trial, so that trials can be compared.

        Those are the trial's name and its own parameters, such as `sgd` or `fold 2`. A field such as `seed=7` may
        differ between trials too, so it is removed unless it names a split of the data.
        """
        for key, value in self.parameters.items():
            if (words := f"{key} {value} ").lower() in series.lower():
                series = re.sub(rf"(?<!\S){re.escape(words)}", "", series, flags=re.IGNORECASE)
        *before, name = series.split(" ")
        own = {self.name, *(value for value in self.parameters.values() if isinstance(value, str))}
        own.update(word for word in before if is_incidental(word) or word.rpartition("=")[0] in self.parameters)
        return " ".join([*(word for word in before if word not in own), name])

    def diverged(self, objective: Objective) -> bool:
        """Return whether the trial's last value of the objective is NaN or infinite."""
        return objective.metric in self.metrics and self.metrics[objective.metric].latest in NOT_FINITE


class StudyEnd(Struct, frozen=True):
    """How and when a study ended."""

    state: JobState
    reason: str
    message: str
    at: float


class StudyStatus(Struct, frozen=True):
    """The part of a study's state that cannot be derived from its trials."""

    created_at: float
    suspended: bool = False
    exhausted: bool = False
    """The algorithm has nothing more to try."""
    end: StudyEnd | None = None
    extension: str = ""
    """Names the last request for more trials, so that sending it again adds none."""
    awaited: tuple[Prerequisite, ...] = ()
    """The jobs and studies that must be Complete before it begins a trial."""


def is_incidental(word: str) -> bool:
    """Return whether a word of a series' name is a `key=value` field whose key names no split of the data.

    So it is true for `seed=7`, and false for `stage=fit`.
    """
    return bool(_INCIDENTAL.fullmatch(word))


def reported_point(given: MetricPoint, epoch: int | None = None) -> Point:
    """Return a value that a job has reported as a study's point. `epoch` is its step if it has none of its own."""
    step = epoch if given.step is None else given.step
    return Point(given.name, metric_value(given.value), given.time, step, given.source, rank=given.rank)


def reported_points(reported: Sequence[MetricPoint]) -> list[Point]:
    """Return the values that a job has reported as a study's points. No report may be split between two calls.

    A value with no step takes the metric `epoch` of the same report as its step, if that is a whole number.
    """
    given = ((each, each.value) for each in reported if each.name == "epoch")
    epochs = {
        (each.time, each.rank): int(value)
        for each, value in given
        if not isinstance(value, str) and abs(value) < 2**53 and not value % 1
    }
    return [reported_point(each, epochs.get((each.time, each.rank))) for each in reported]


def metric_value(given: float | str) -> MetricValue:
    """Return a metric's value as it is stored: a finite float, a name such as `NaN`, or text that is no number."""
    try:
        number = float(given)
    except ValueError:
        return given
    if isinstance(given, str) and ("_" in given or not given.isascii()):
        return given
    return number if math.isfinite(number) else NOT_FINITE[0 if math.isnan(number) else 1 if number > 0 else 2]
