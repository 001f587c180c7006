"""Folds a trial's points into its record, with one series for each metric.

Of the points that a name fits, those count that have the most trusted source, then the exact name, then the lowest
rank. A name that fits several series gets none of them, and each is recorded under its own full name.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from shunter.core.tuning import curves
from shunter.model.studies.study import Objective
from shunter.model.studies.trials import Mark, Point, Summary, Trial
from shunter.model.views import DISTRUST

MOST_UNASKED_METRICS = 16
_MOST_SERIES = 8
_MOST_HELD = 16
_MOST_SEEN_NAMES = 20
_LONGEST_NAME = 100
_LONGEST_TEXT = 4096

Judge = Callable[[Summary, Mark], str]
"""A function that returns why a trial should stop at a new mark of its objective, or ""."""


class ForkPoint(Point, frozen=True, kw_only=True):
    """A point which shows that earlier values were of one curve among several, as `k=2 loss` does after `loss`."""

    renames: dict[str, str]
    """The full names that the earlier values should have had, by the series under which they were given."""


def with_points(
    trial: Trial, objective: Objective, points: Iterable[Point], names: Iterable[str], judge: Judge | None
) -> Trial:
    """Return the trial with these points added, up to the step at which `judge` stops it.

    `names` are other metrics that were seen, which are kept as hints while the objective is missing.
    """
    builder = _TrialBuilder(trial, objective, judge)
    builder.seen.update(names)
    for point in points:
        builder.add(point)
    return builder.build()


def with_held_points(trial: Trial, objective: Objective) -> Trial:
    """Return an ended trial with the points added that were held back since its restart.

    They might have been an evaluation on resuming. No further step came, so those with no step number count.
    """
    if not (trial.position and trial.position.held):
        return trial
    builder = _TrialBuilder(trial, objective, None)
    builder.add_held_points()
    return builder.build()


def without_objective(trial: Trial, objective: Objective) -> Trial:
    """Return the trial with the series that stood in for its objective recorded under its own name instead."""
    builder = _TrialBuilder(trial, objective, None)
    builder.mark_ambiguous(objective.metric)
    return builder.build()


class _TrialBuilder:
    """A mutable copy of a trial's metrics and curve, to which a batch of points is added."""

    def __init__(self, trial: Trial, objective: Objective, judge: Judge | None) -> None:
        self._trial, self._objective, self._judge, self._wanted = trial, objective, judge, set(objective.names)
        self._metrics, self._ambiguous = dict(trial.metrics), dict(trial.ambiguous)
        self._curve, self._position, self._stop = list(trial.curve), trial.position, trial.stop
        self.seen = set(trial.seen)

    def build(self) -> Trial:
        """Return the trial with all that has been added."""
        metric = self._objective.metric
        return replace(
            self._trial,
            metrics=self._metrics,
            ambiguous=self._ambiguous,
            curve=tuple(self._curve),
            position=self._position,
            stop=self._stop,
            seen=() if metric in self._metrics else _names_to_suggest(self.seen, metric),
        )

    def add(self, point: Point) -> None:
        """Add a point to its metric's summary and to the curve, unless another series takes precedence."""
        if isinstance(point, ForkPoint) and not self._stop:
            self._rename(point)
        name, before = point.name, self._metrics.get(point.name)
        series = "" if point.series == name else point.series[:_LONGEST_NAME]
        if self._stop and not self._precedes_stop(point, before):
            return
        if before and name == self._objective.metric and self._hold_back(point, before):
            return
        if before is None and name not in self._wanted:
            self.seen.add(name)
            if len(self._metrics.keys() - self._wanted) >= MOST_UNASKED_METRICS or len(name) > _LONGEST_NAME:
                return
        if before:
            held, offered = _precedence(before, point), (DISTRUST[point.source], bool(series), point.rank or 0)
            if before.series not in ("", series) and held[:2] == offered[:2]:
                self.mark_ambiguous(name)
                before = None
            elif held < offered:
                return
            elif offered < held:
                self._pop_summary(name)
                before = None
        if series and name in self._ambiguous:
            self._ambiguous[name] = tuple(dict.fromkeys((*self._ambiguous[name], series)))[:_MOST_SERIES]
            if series not in self._wanted:  # Otherwise the reader has given it under that name too.
                self.add(replace(point, name=series, series=""))
            return
        self._ambiguous.pop(name, None)
        self._metrics[name] = summary = _updated_summary(before, point, series)
        if name == self._objective.metric:
            self._extend_curve(point, summary)

    def _rename(self, point: ForkPoint) -> None:
        """Give the metric's values so far their full name, so that they no longer pass for the only series."""
        before = self._metrics.get(point.name)
        if (
            before
            and (before.source, before.rank) == (point.source, point.rank or 0)
            and before.series in point.renames
        ):
            self._metrics[point.name] = replace(before, series=point.renames[before.series][:_LONGEST_NAME])

    def _hold_back(self, point: Point, before: Summary) -> bool:
        """Hold back a point that may be a restarted trial's evaluation on resuming, and return whether it did.

        Such a point has no step, or is the first of its series at the step that the trial repeats first. The held
        points are dropped when any other numbered one comes.
        """
        position = self._position
        if not position or position.held is None or (point.source, point.rank or 0) != (before.source, before.rank):
            return False
        if point.step is None:
            self._position = replace(position, held=(*position.held, point))
        else:
            # Each restart resets `replayed`, so the evaluation of one attempt is not taken for that of the next.
            repeats = [each for each in position.held if each.step is not None and position.replayed]
            is_first = all(each.step == point.step and each.series != point.series for each in repeats)
            is_known = position.step is not None and point.step <= position.step
            if not (is_first and is_known) or isinstance(point, ForkPoint):
                self._position = replace(position, held=None, replayed=0)
                return False
            self._position = replace(position, held=(*repeats, point), replayed=1)
        if len(position.held) >= _MOST_HELD:  # Too many to be just an evaluation.
            self.add_held_points()
        return True

    def add_held_points(self) -> None:
        """Add the points that were held back, and hold no more.

        A numbered one is left out, since its step has a value. But a trial of a single step has simply run again.
        """
        if position := self._position:
            self._position, is_single = replace(position, held=None, replayed=0), len(self._curve) == 1
            for point in position.held or ():
                if point.step is None or is_single:
                    self.add(point)

    def mark_ambiguous(self, name: str) -> None:
        """Mark a name as ambiguous, and move its summary under the full name of its series."""
        summary = self._pop_summary(name)
        self._ambiguous[name] = (summary.series,)
        self._metrics.setdefault(summary.series, replace(summary, series=""))

    def _pop_summary(self, name: str) -> Summary:
        """Remove and return a metric's summary. For the objective, the curve goes too."""
        if name == self._objective.metric:
            self._curve, self._position = [], None
        return self._metrics.pop(name)

    def _extend_curve(self, point: Point, summary: Summary) -> None:
        """Put a value of the objective on the curve, and ask the stopping rule about a new mark."""
        best = summary.min if self._objective.direction == "minimize" else summary.max
        count = self._curve[-1].count if self._curve else 0
        self._position = curves.advance(self._curve, self._position, point, best)
        if self._judge and self._curve and (mark := self._curve[-1]).count > count and curves.is_kept(mark.count):
            self._stop = self._judge(summary, mark)

    def _precedes_stop(self, point: Point, before: Summary | None) -> bool:
        """Return whether the point is another metric's value for a step up to the one at which the trial stopped."""
        if point.name == self._objective.metric:
            return False
        if point.step is not None and self._position and self._position.step is not None:
            return point.step <= self._position.step
        return bool(self._curve) and (before.count if before else 0) < self._curve[-1].count


def _precedence(summary: Summary, point: Point) -> tuple[int, bool, int]:
    """Return how far a summary's series is trusted, as a key by which the lower wins.

    An older summary that was stored with no source is taken to have the point's, unless just one of the two was sent by
    the trial's own code.
    """
    if summary.source is not None:
        return DISTRUST[summary.source], bool(summary.series), summary.rank
    if summary.pushed:
        return DISTRUST["report"], False, point.rank or 0
    source = "text" if point.source == "report" else point.source
    return DISTRUST[source], point.series not in ("", point.name), point.rank or 0


def _updated_summary(before: Summary | None, point: Point, series: str) -> Summary:
    """Return the summary with the point counted in its latest, lowest and highest values."""
    value = point.value[:_LONGEST_TEXT] if isinstance(point.value, str) else point.value
    known = (value, before.min, before.max) if before else (value,)
    numbers = [each for each in known if isinstance(each, float)]
    latest, at = (before.latest, before.time) if before and before.time > point.time else (value, point.time)
    low, high, count = min(numbers, default=None), max(numbers, default=None), before.count + 1 if before else 1
    return Summary(latest, at, low, high, count, point.source, series, point.rank or 0)


def _names_to_suggest(names: set[str], metric: str) -> tuple[str, ...]:
    """Return a few of the names, those that resemble the metric first. A script may print hundreds."""
    wanted = metric.lower()
    short = {name[:_LONGEST_NAME] for name in names}
    ordered = sorted(short, key=lambda name: (wanted not in name.lower() and name.lower() not in wanted, name))
    return tuple(ordered[:_MOST_SEEN_NAMES])
