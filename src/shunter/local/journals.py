"""Reads the reports and spans that jobs write. A job can write anything there, so a bad line is skipped."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec.structs import replace

from shunter.local.home import JobFolder
from shunter.local.store import Store, StoredJob
from shunter.model.job import Hex16, Job
from shunter.model.views import MetricPoint, MetricValue, Span
from shunter.telemetry.ids import step_span_id

_BATCH_BYTES = 2**20
_MOST_LATEST_METRICS = 256

_Line = TypeVar("_Line")
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class _Report(msgspec.Struct):
    time: float
    rank: _Int64
    metrics: dict[str, MetricValue]
    step: _Int64 | None = None
    progress_percent: float | None = None
    estimated_remaining_seconds: float | None = None


class _UserSpan(Span, frozen=True, kw_only=True):
    span_id: Hex16
    parent_id: Hex16 | None


class _SpanLine(msgspec.Struct):
    span: _UserSpan
    self_exported: bool = False


_REPORT, _SPAN_LINE = msgspec.json.Decoder(_Report), msgspec.json.Decoder(_SpanLine)


def import_reports(store: Store, folder: JobFolder, stored: StoredJob) -> bool:
    """Move the next batch of a job's reports into the store. Returns False when there was none."""
    attempt, offset = stored.reports_read
    while not (lines := _whole_lines(folder.reports(attempt), offset)):
        if attempt >= stored.status.attempt:
            return False
        attempt, offset = attempt + 1, 0
    points, latest = [], stored.reported
    metrics = dict(latest.metrics)
    for report in _decoded(lines, _REPORT):
        for name, value in report.metrics.items():
            points.append(MetricPoint(name, value, report.step, report.time, attempt, report.rank))
            if name in metrics or len(metrics) < _MOST_LATEST_METRICS:
                metrics[name] = value
        if report.progress_percent is not None:
            latest = replace(latest, progress_percent=report.progress_percent)
        if report.estimated_remaining_seconds is not None:
            latest = replace(latest, estimated_remaining_seconds=report.estimated_remaining_seconds)
    read = (attempt, offset + sum(map(len, lines)))
    store.add_reports(stored.job.uid, points, replace(latest, metrics=metrics), read)
    return True


def read_spans(folder: JobFolder, job: Job, attempts: int, derived: list[Span]) -> tuple[list[Span], set[str]]:
    """The spans made inside the job, and the ids of those that its own code has exported."""
    by_id = {span.span_id: span for span in derived}
    spans: dict[str, Span] = {}
    self_exported = set()
    for attempt in range(1, attempts + 1):
        for step in job.steps():
            step_span = by_id.get(step_span_id(job, attempt, step))
            path = folder.spans(attempt, step)
            if step_span is None or not path.exists():
                continue
            with path.open("rb") as lines:
                for line in _decoded(lines, _SPAN_LINE):
                    span: Span = line.span
                    if span.trace_id != job.trace.trace_id:
                        continue
                    if span.end is None and step_span.end is not None:
                        # Its own last line, if it has one, replaces this.
                        span = replace(span, end=step_span.end, status="cancelled", message="never ended")
                    elif span.end is not None and line.self_exported:
                        self_exported.add(span.span_id)
                    spans[span.span_id] = span
    return list(spans.values()), self_exported


def _whole_lines(path: Path, offset: int) -> list[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            lines = file.readlines(_BATCH_BYTES)
    except FileNotFoundError:
        return []
    return lines if not lines or lines[-1].endswith(b"\n") else lines[:-1]


def _decoded(lines: Iterable[bytes], decoder: "msgspec.json.Decoder[_Line]") -> Iterator[_Line]:
    for line in lines:
        if len(line) > 1:
            try:
                yield decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                continue
