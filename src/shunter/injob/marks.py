"""Reports and spans as marked lines in a pod's log, which is the one thing that every reader of a job may read."""

from __future__ import annotations

import json
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MARK = b"\x1eshunter "
"""From here to the end of the line is one JSON object: a report, a `span`, the `latest` of all reports, the
`idle_cards`, or a `WRITER`."""
WRITER = MARK + b'{"writer":%d}\n'
"""The local rank that wrote the lines from here on. It stands between lines, and up to the first one the rank is 0."""
LINE_CONTINUES = b"\x1f\n"
"""Ends a line that is not finished. A container runtime would otherwise hold it back until it is."""

_MOST_LATEST_METRICS = 256
_MOST_HELD_REPORTS = 256
_LONGEST_RECORD_BYTES = 2**16
_REPORTS_AT_ONCE, _REPORTS_A_SECOND = 1000, 5
_SPANS_AT_ONCE, _SPANS_A_SECOND = 1000, 5
_MOST_SERIES, _SERIES_A_SECOND = 64, 1
"""A series is one rank's reports of the same metrics. The first `_MOST_SERIES` also get a rate limit of their own."""


class Marker:
    """Writes reports and spans as marked lines, at a limited rate so that a tight loop cannot flood the log.

    Of reports that come too fast the newest is kept, and written later.
    """

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._reports = _TokenBucket(_REPORTS_AT_ONCE, _REPORTS_A_SECOND)
        self._spans = _TokenBucket(_SPANS_AT_ONCE, _SPANS_A_SECOND)
        self._held: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._series: dict[tuple[Any, ...], _TokenBucket] = {}
        self._open_spans: set[str] = set()
        self._latest: dict[str, Any] = {}
        self._warned = self._warned_of_length = False

    @property
    def has_held_reports(self) -> bool:
        return bool(self._held)

    def add(self, record: dict[str, Any]) -> None:
        """Write a report or a span. If they come too fast, hold the report back or drop the span."""
        if "span" in record:
            self._add_span(record)
            return
        if "idle_cards" in record:
            self._write_marked(record)
            return
        self._update_latest(record)
        key = (record.get("rank"), *record["metrics"], "progress_percent" in record)
        if key not in self._series and len(self._series) < _MOST_SERIES:
            self._series[key] = _TokenBucket(_REPORTS_AT_ONCE, _SERIES_A_SECOND)
        if key in self._held:
            self._warn_of_rate()
        elif len(self._held) >= _MOST_HELD_REPORTS:
            self._warn_of_rate()
            del self._held[next(iter(self._held))]
        self._held[key] = record
        self.release()

    def release(self, everything: bool = False) -> None:
        """Write the held reports that the rate limit allows, or all of them."""
        for key in list(self._held):
            is_own = key in self._series and self._series[key].spend()
            if self._reports.spend() or is_own or everything:
                self._write_marked(self._held.pop(key))

    def write_summary(self) -> None:
        """Write the latest value of every metric, so that the end of the log is enough to tell them."""
        if self._latest:
            self._write_marked({"latest": self._latest})

    def _add_span(self, record: dict[str, Any]) -> None:
        """Write a span if the rate limit allows, or drop it. A span whose start was written always gets its end."""
        span = record["span"]
        if span["span_id"] in self._open_spans:
            self._open_spans.remove(span["span_id"])
        elif not self._spans.spend():
            self._warn_of_rate()
            return
        elif span["end"] is None:
            self._open_spans.add(span["span_id"])
        self._write_marked(record)

    def _update_latest(self, report: dict[str, Any]) -> None:
        """Merge a report into the latest values, which `write_summary` writes."""
        metrics = self._latest.setdefault("metrics", {})
        for name, value in report["metrics"].items():
            if name in metrics or len(metrics) < _MOST_LATEST_METRICS:
                metrics[name] = value
        for key in report.keys() & {"progress_percent", "estimated_remaining_seconds"}:
            self._latest[key] = report[key]

    def _write_marked(self, record: dict[str, Any]) -> None:
        """Write the record as one marked line, unless it is too long."""
        data = json.dumps(record, separators=(",", ":"), default=str).encode()
        if len(data) <= _LONGEST_RECORD_BYTES:
            self._write(MARK + data + b"\n")
        elif not self._warned_of_length:
            self._warned_of_length = True
            self._write(f"shunter: a report or span of over {_LONGEST_RECORD_BYTES >> 10} KiB is left out\n".encode())

    def _warn_of_rate(self) -> None:
        if not self._warned:
            self._warned = True
            self._write(
                f"shunter: reports or spans come faster than a pod's log should take them; it keeps "
                f"{_REPORTS_A_SECOND} of each a second, and the newest report\n".encode()
            )


class _TokenBucket:
    """A rate limit that allows `at_once` in a burst, and refills by `a_second` each second."""

    def __init__(self, at_once: int, a_second: int) -> None:
        self._left = self._most = float(at_once)
        self._rate, self._at = a_second, time.monotonic()

    def spend(self) -> bool:
        """Take one token, and return whether there was one."""
        now = time.monotonic()
        self._left, self._at = min(self._most, self._left + (now - self._at) * self._rate), now
        if self._left < 1:
            return False
        self._left -= 1
        return True
