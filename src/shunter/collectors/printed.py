"""Keeps the metrics that any job has printed within a bounded size."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from shunter.collectors.lines import LineReader
from shunter.core.tuning.series import ForkPoint
from shunter.model.studies.trials import Point
from shunter.model.views import MetricPoint, MetricValue

ALL_METRICS = LineReader(None)
MOST_POINTS = 50_000
MOST_SERIES = 200
_LONGEST_NAME = 100


class _Sample(NamedTuple):
    """One printed value of a series."""

    order: int
    """Its place among all of the log's values."""
    value: MetricValue
    step: int | None
    time: float


class _Series(Struct):
    """The values that are kept of one name and rank."""

    name: str
    rank: int
    latest: _Sample
    lowest: _Sample | None = None
    highest: _Sample | None = None
    samples: list[_Sample] = []
    """One value in every `stride`."""
    stride: Annotated[int, Meta(ge=1)] = 1
    count: int = 0


class PrintedSeries(Struct):
    """The values of one log. Beyond `MOST_POINTS` the longest series are thinned, but keep their extremes."""

    series: dict[str, _Series] = {}
    count: int = 0

    def add(self, points: Iterable[Point], most: int = MOST_POINTS) -> None:
        """Add the points to their series, and thin the longest series until there are at most `most`."""
        for point in points:
            sample, rank = _Sample(self.count, point.value, point.step, point.time), point.rank or 0
            self.count += 1
            for old, new in point.renames.items() if isinstance(point, ForkPoint) else ():
                if f"{rank} {new}" not in self.series and (forked := self.series.pop(f"{rank} {old}", None)):
                    forked.name, self.series[f"{rank} {new}"] = new, forked
            if (series := self.series.get(key := f"{rank} {point.name}")) is None:
                if len(point.name) > _LONGEST_NAME or not self._make_room():
                    continue
                series = self.series[key] = _Series(point.name, rank, sample)
            _append_sample(series, sample)
        while sum(len(each.samples) for each in self.series.values()) > most:
            longest = max(self.series.values(), key=lambda each: len(each.samples))
            longest.samples, longest.stride = longest.samples[::2], 2 * longest.stride

    def points(self, attempt: int) -> list[MetricPoint]:
        """Return the values in the order in which they were printed."""
        found = {
            sample.order: MetricPoint(series.name, *sample[1:], attempt, series.rank, "text")
            for series in self.series.values()
            for sample in (*series.samples, series.lowest, series.highest, series.latest)
            if sample
        }
        return [found[order] for order in sorted(found)]

    def _make_room(self) -> bool:
        """Return whether there is room for another series, if need be by dropping one that has a single value.

        A job prints many values only once, at its start. They matter less than a new name, which may become a curve.
        """
        if len(self.series) < MOST_SERIES:
            return True
        once = next((key for key, series in self.series.items() if series.count == 1), "")
        return self.series.pop(once, None) is not None


def _append_sample(series: _Series, sample: _Sample) -> None:
    """Count a sample in its series, keep it if its turn has come, and update the latest and the extremes."""
    if not series.count % series.stride:
        series.samples.append(sample)
    series.count, series.latest = series.count + 1, sample
    if isinstance(value := sample.value, float):
        if not (series.lowest and isinstance(series.lowest.value, float) and series.lowest.value <= value):
            series.lowest = sample
        if not (series.highest and isinstance(series.highest.value, float) and series.highest.value >= value):
            series.highest = sample
