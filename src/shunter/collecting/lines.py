"""Reads metrics out of lines of text or JSON. Each line stands by itself, so batches may be cut anywhere between."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal

from shunter.collecting.filters import Filters
from shunter.collecting.frames import COLOUR_OR_MOVE, Shown, frames
from shunter.collecting.pairs import Pairs, names_in
from shunter.collecting.reading import note_name
from shunter.collecting.times import from_iso_8601, from_rfc_3339, time_or
from shunter.model.trials import Point, metric_value

_LINES_FOR_NAMES = 100
"""At each end of a batch. Looking for every name is slow, and a script repeats its names."""
_BYTES_FOR_NAMES = 2048
_LONGEST_TIMESTAMP = 64
_COLOUR = re.compile(COLOUR_OR_MOVE.encode())


class LineReader:
    def __init__(
        self, wanted: Sequence[str], format: Literal["TEXT", "JSON"] = "TEXT", filters: Sequence[str] = ()
    ) -> None:
        self._wanted = frozenset(wanted)
        self._is_json = format == "JSON"
        self._filters = Filters(filters) if filters else None
        self._pairs = Pairs(wanted)
        # In JSON an escape may hide a name.
        self._signs = [name.encode(errors="replace") for name in wanted] + [b"\\"] * self._is_json

    def read(self, lines: Iterable[bytes], now: float) -> tuple[list[Point], set[str]]:
        """The wanted points, and some of the other names. A line may have its line end."""
        points: list[Point] = []
        rest, last = iter(lines), deque[bytes](maxlen=_LINES_FOR_NAMES)
        first = some = list(islice(rest, _LINES_FOR_NAMES))
        while some:
            if self._may_have_a_name(b"\n".join(some)):  # Most of a log is passed over here.
                for line in filter(self._may_have_a_name, some):
                    points.extend(self._points(_decoded(line), now))
            last.extend(some := list(islice(rest, _LINES_FOR_NAMES)))
        names: set[str] = set()
        for line in (*reversed(last), *first):
            for name in self._names(line):
                if name not in self._wanted:
                    note_name(names, name)
        return points, names

    def _may_have_a_name(self, text: bytes) -> bool:
        if any(sign in text for sign in self._signs):
            return True
        return b"\x1b" in text and any(map(_COLOUR.sub(b"", text).__contains__, self._signs))

    def _points(self, line: str, now: float) -> Iterator[Point]:
        stamp = line[:_LONGEST_TIMESTAMP].partition(" ")[0]
        written = from_rfc_3339(stamp)
        at, text = time_or(written, now), line if written is None else line[len(stamp) + 1 :]
        if self._is_json:
            for piece in text.split("\r"):
                yield from self._json_points(_json_object(piece), at)
            return
        for name, value in self._filters.pairs(line) if self._filters else self._text_pairs(text):
            if name in self._wanted:
                yield Point(name, metric_value(value), at)

    def _text_pairs(self, line: str) -> Iterator[tuple[str, str]]:
        on_bar: list[tuple[str, str]] = []
        for shown, text in frames(line):
            if shown is Shown.TEXT:
                yield from self._pairs.find(text)
            elif shown is Shown.FULL_BAR:
                # Lightning fills one bar again and again, and it goes on showing the last epoch's values.
                before, on_bar = set(on_bar), self._pairs.find(text)
                yield from (pair for pair in on_bar if pair not in before)

    def _json_points(self, record: dict[str, object], now: float) -> Iterator[Point]:
        stamp, step = record.get("timestamp"), _json_value(record.get("step"))
        seconds = _json_value(stamp)
        at = time_or(from_iso_8601(seconds) if isinstance(seconds, str) else seconds, now)
        count = int(step) if isinstance(step, float) and step.is_integer() and abs(step) < 2**63 else None
        for name, given in record.items():
            if name in self._wanted and (value := _json_value(given)) is not None:
                yield Point(name, value, at, count)

    def _names(self, line: bytes) -> Iterator[str]:
        if self._is_json:
            record = _json_object(_decoded(line))
            yield from (name for name, given in record.items() if _json_value(given) is not None)
            missed = () if record else (name for name in self._wanted if name.encode(errors="replace") in line)
            yield from (f"{name} (only in a line that is not one JSON object)" for name in missed)
            return
        if len(line) > _BYTES_FOR_NAMES:
            line = line[-_BYTES_FOR_NAMES:].partition(b" ")[2]
        if self._filters:
            yield from (name for name, _ in islice(self._filters.pairs(_decoded(line)), _LINES_FOR_NAMES))
            return
        for shown, text in frames(_decoded(line)):
            for name in names_in(text):
                is_missed = shown is Shown.PASSING and name in self._wanted
                yield f"{name} (only on a progress bar that was not left full)" if is_missed else name


def _decoded(line: bytes) -> str:
    return line.decode(errors="replace").removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")


def _json_object(line: str) -> dict[str, object]:
    line = line.rstrip().removesuffix(",")
    try:
        record = json.loads(line, parse_int=float)  # Unlike msgspec, it takes the NaN that Python writes.
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _json_value(given: object) -> float | str | None:
    if isinstance(given, str):
        return metric_value(given.encode(errors="replace").decode()) if given.strip() else None
    return metric_value(given) if isinstance(given, float) else None
