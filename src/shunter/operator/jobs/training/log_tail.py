"""What the operator has read of one pod's log: its end, its metrics, and its signs of life. It does no I/O."""

import contextlib
import math
from collections import defaultdict

import msgspec
from msgspec.structs import replace

from shunter.collectors.printed import ALL_METRICS, PrintedSeries
from shunter.core.control.stalls import Activity
from shunter.injob.marks import MARK
from shunter.kube.pods.kept_logs import KeptLog
from shunter.kube.pods.log_format import STAMP, LogDeduplicator
from shunter.manifests.k8s.times import parse_time
from shunter.model.views import MetricPoint
from shunter.model.workloads import Object
from shunter.operator.studies.trial.cursor import LogPosition
from shunter.operator.studies.trial.log_points import LogPoints

_LEADING_BYTES, _OTHER_BYTES = 64 * 2**10, 8 * 2**10
_LEADING_POINTS, _OTHER_POINTS = 2000, 200
_IDLE_CARDS = MARK + b'{"idle_cards":'


class LogTail:
    """The end of a log that is read in streams that overlap. One that outgrows its room is read for metrics too."""

    def __init__(self, step: str, attempt: int, leads: bool, started_at: float) -> None:
        """The pod that `leads` keeps more, and is the only one whose printed metrics count."""
        self.step, self.attempt, self._leads = step, attempt, leads
        self.started_at, self.output_at = started_at, 0.0
        self.read_at = 0.0
        """When the last read that succeeded began, so that all output from before then has been seen."""
        self._idle_from: list[float | None] = []
        self._most_bytes = _LEADING_BYTES if leads else _OTHER_BYTES
        self._most_points = _LEADING_POINTS if leads else _OTHER_POINTS
        self._deduplicator, self._text = LogDeduplicator(keep_stamps=True), b""
        self._reader: LogPoints | None = None
        self._reported: list[MetricPoint] = []
        self._printed = PrintedSeries()
        self.is_whole, self.has_gaps, self.has_news = True, False, False

    def begin(self) -> str | None:
        """Prepare for a new stream, and return the time from which to ask for it."""
        return self._deduplicator.begin()

    def is_costly(self, data: bytes) -> bool:
        """Tell whether feeding this would have it read for metrics."""
        return bool(data) and (self._reader is not None or len(self._text) + len(data) > self._most_bytes)

    def feed(self, data: bytes, last: bool = False) -> None:
        """Take in all that the stream gave. With `last` the log is complete."""
        fresh = self._deduplicator.feed(data)
        self._note_activity(fresh)
        self._text += fresh
        self.has_news |= bool(fresh)
        if self._reader or len(self._text) > self._most_bytes:
            self._read_points(fresh if self._reader else self._text, last)
        if len(self._text) > self._most_bytes:
            self._drop_start()

    def cards(self) -> list[Activity]:
        """Return the activity of each of the pod's cards, or nothing if none has ever been idle for long."""
        now = self.read_at
        return [Activity(now) if since is None else Activity(0, since, now) for since in self._idle_from]

    def as_kept(self, pod: Object) -> KeptLog:
        """Return what is to be kept of the log."""
        points = None
        if self._reader:
            points = _thinned(self._reported, self._most_points), self._printed.points(self.attempt)
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        return KeptLog(
            name, uid, self.step, self.attempt, self._text, self.is_whole and not self.has_gaps, self.has_gaps, points
        )

    def _note_activity(self, lines: bytes) -> None:
        """Note when the job last wrote, and what its launcher says of its cards, which is no output of the job's."""
        for line in lines.split(b"\n") if _IDLE_CARDS in lines else lines.rsplit(b"\n", 2)[-2:]:
            if stamp := STAMP.match(line):
                at = parse_time(stamp[0].decode().strip()) or 0
                if not line.startswith(_IDLE_CARDS, stamp.end()):
                    self.output_at = max(self.output_at, at)
                    continue
                with contextlib.suppress(msgspec.DecodeError):
                    idle = msgspec.json.decode(line[stamp.end() + len(_IDLE_CARDS) : -1], type=list[float])
                    self._idle_from = [at - seconds if seconds else None for seconds in idle[:64]]

    def _drop_start(self) -> None:
        """Drop all but the last lines. If one line fills the room, as a progress bar's may, keep its stamp and end."""
        text, most = self._text, self._most_bytes
        if cut := text.find(b"\n", len(text) - most, -1) + 1:
            self._text = text[cut:]
        else:
            stamp = STAMP.match(text, text.rfind(b"\n", 0, -1) + 1)
            self._text = (stamp[0] if stamp else b"") + text[-most:]
        self.is_whole = False

    def _read_points(self, lines: bytes, last: bool) -> None:
        """Add the metrics in these lines to those that are kept."""
        self._reader = self._reader or LogPoints(ALL_METRICS if self._leads else None, LogPosition())
        batch = self._reader.feed(lines, last=last)
        self._printed.add(batch.printed, self._most_points)
        self._reported += (replace(each, attempt=self.attempt) for each in batch.reported)
        if len(self._reported) > 2 * self._most_points:
            self._reported = _thinned(self._reported, self._most_points)


def _thinned(points: list[MetricPoint], most: int) -> list[MetricPoint]:
    """Return about `most` of the points, spread over each series' time, with its first, last, lowest and highest."""
    if len(points) <= most:
        return points
    series = defaultdict[tuple[str, int], list[int]](list)
    for index, point in enumerate(points):
        series[point.name, point.rank].append(index)
    kept, share = set[int](), max(1, most // len(series))
    for indexes in series.values():
        first, span = points[indexes[0]].time, points[indexes[-1]].time - points[indexes[0]].time
        slots = {int(share * (points[each].time - first) / (span or 1)): each for each in indexes}
        numbers = [
            (value, each) for each in indexes if isinstance(value := points[each].value, float) and math.isfinite(value)
        ]
        extremes = [min(numbers)[1], max(numbers)[1]] if numbers else []
        kept.update(indexes if len(indexes) <= share else [indexes[0], indexes[-1], *slots.values(), *extremes])
    return [points[index] for index in sorted(kept)][-2 * most :]
