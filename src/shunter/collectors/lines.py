"""Reads metrics out of batches of lines: as text, by a user's filters, or as JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice, repeat
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from shunter.collectors.filters import Filters
from shunter.collectors.reading import note_name
from shunter.collectors.text import fields, forks, labels, tags
from shunter.collectors.text.fields import Fields
from shunter.collectors.text.layouts import ONES, Names
from shunter.collectors.text.pairs import ANY_NAME, find_pairs
from shunter.collectors.text.progress_bars import COLOUR_OR_MOVE, FrameKind, frames
from shunter.collectors.text.reader import Context, TextReader, Value, is_brief
from shunter.collectors.times import from_iso_8601, from_rfc_3339, time_or
from shunter.core.tuning.series import ForkPoint
from shunter.model.studies.trials import Point, metric_value

Contexts = dict[int, Context]
"""What each rank's lines so far mean for its next ones. Lines of no known rank go under 0."""

_CHUNK_LINES = 100
"""How many lines are searched for a name at once. A chunk with none is passed over."""
_LOOK_BACK_LINES = 200
"""How many lines are read before a chunk that has a name, for the heading or the warning that it may belong to."""
_LINES_FOR_NAMES = 100
"""How many lines at each end of a batch are searched for other names. That is slow, and scripts repeat them."""
_BYTES_FOR_NAMES = 2048
_HEADING_WITHIN = 2**14
"""How many bytes at the end of a line are searched for a heading. Before those may stand the frames of a bar."""
_LONGEST_TIMESTAMP = 64
_MOST_CONTEXTS = 16
_COLOUR = re.compile(COLOUR_OR_MOVE.encode())
_PAIR_OR_ROW = re.compile(rb"\.[0-9]|=|: |\||\xe2\x94|nan|inf|[0-9]\r?$", re.MULTILINE)
"""Text with none of these has no metric of any name."""
_ALL_NAMES = Names(None)
_fits = lru_cache(1024)(labels.fits)


class LineReader:
    """Finds the wanted names in lines. With None for those, it finds all that look like metrics in text."""

    def __init__(
        self, wanted: Sequence[str] | None, format: Literal["TEXT", "JSON"] = "TEXT", filters: Sequence[str] = ()
    ) -> None:
        self._wanted = tuple(dict.fromkeys(wanted or ()))
        self._is_json = format == "JSON"
        self._filters = Filters(filters) if filters else None
        self._names = Names(wanted)
        self._searched: dict[str, list[str]] = {}
        """The wanted names by what is searched for, which is a name without its qualifier."""
        for name in self._wanted:
            self._searched.setdefault(labels.split_qualifier(name)[1], []).append(name)
        # The other words of a name may come from a heading or from a table's row. In JSON an escape may hide a name.
        last_words = (re.split(r"[ /](?=.)", name)[-1] for name in self._wanted)
        self._signs = [word.encode(errors="replace") for word in last_words] + ([b"\\"] if self._is_json else [])
        self._blank_signs = [sign.translate(ONES) for sign in self._signs]

    def read(
        self,
        lines: Iterable[bytes],
        now: float,
        contexts: Contexts | None = None,
        ranks: Sequence[int | None] | None = None,
    ) -> tuple[list[Point], set[str]]:
        """Return the wanted points, and some of the other names. A line may have its line end.

        `contexts` is brought up to date, to be passed with the next batch. `ranks` has the writer of each line.
        """
        batch, names = list(lines), set[str]()
        writers, contexts = ranks or [None] * len(batch), {} if contexts is None else contexts
        if self._is_json or self._filters:
            points = list(self._json_or_filter_points(batch, writers, now, contexts))
        else:
            values = self._read_text(batch, writers, contexts)
            points = list(self._text_points(values, batch, writers, now, names, contexts))
        if not self._names.is_all:
            for part in (batch[_LINES_FOR_NAMES:][-_LINES_FOR_NAMES:], batch[:_LINES_FOR_NAMES]):
                for name in self._other_names(part):
                    if name not in self._wanted:
                        note_name(names, name)
        return points, names

    def _may_have_a_name(self, text: bytes, *, is_blank: bool = False) -> bool:
        """Return whether a quick search finds that the text may hold a wanted name. False means that it holds none.

        `is_blank` says that each digit of the text has been replaced by a 1, as `_blanks` does.
        """
        if self._names.is_all:
            return bool(_PAIR_OR_ROW.search(text))
        signs = self._blank_signs if is_blank else self._signs
        if any(map(text.__contains__, signs)):
            return True
        return b"\x1b" in text and any(map(_COLOUR.sub(b"", text).__contains__, signs))

    def _read_text(self, batch: list[bytes], writers: Sequence[int | None], contexts: Contexts) -> list[Value]:
        """Return the values in a batch of text, in order. Each rank's lines are read in that rank's own context."""
        places: dict[int, Sequence[int]] = {writers[0] or 0: range(len(batch))} if batch else {}
        if batch and writers.count(writers[0]) < len(batch):
            by_rank = sorted(range(len(batch)), key=lambda number: writers[number] or 0)
            places = {rank: list(run) for rank, run in groupby(by_rank, lambda number: writers[number] or 0)}
        values: list[Value] = []
        for rank, numbers in places.items():
            reader = TextReader(self._names, contexts.get(rank) or Context())
            self._read_writer(reader, batch if len(places) == 1 else [batch[each] for each in numbers], numbers)
            values += reader.values
            if rank in contexts or len(contexts) < _MOST_CONTEXTS:
                contexts[rank] = reader.context
        return sorted(values, key=lambda value: value.line)

    def _read_writer(self, reader: TextReader, lines: list[bytes], numbers: Sequence[int]) -> None:
        """Give one rank's lines to the reader, except for long stretches with no wanted name, which are most of a log.

        `numbers` has each line's index in the batch.
        """
        done, has_sign, may_skip = 0, False, dict[bytes, bool]()
        for start in range(0, len(lines), _CHUNK_LINES):
            end = min(start + _CHUNK_LINES, len(lines))
            # A table's rows lack the names, which are in its header.
            in_table = done == start and self._may_have_a_name(reader.context.table.header().encode())
            chunk, follows_sign = lines[start:end], has_sign  # What follows a heading may show it to be a setting.
            has_sign = in_table or self._may_have_a_name(b"\n".join(chunk)) or _may_have_a_heading(chunk)
            if end == len(lines) or has_sign or follows_sign:
                if start - done > _LOOK_BACK_LINES:
                    reader.pass_over()
                    done = start - _LOOK_BACK_LINES
                self._read_stretch(reader, lines[done:end], numbers[done:end], may_skip)
                done = end
        reader.finish()

    def _read_stretch(
        self, reader: TextReader, lines: list[bytes], numbers: Sequence[int], may_skip: dict[bytes, bool]
    ) -> None:
        """Give the lines to the reader, except for repeats that could change nothing.

        In a run of lines with no wanted name and no lasting effect, only the last line of each shape is read.
        `may_skip` caches which shapes are of that kind, and is added to.
        """
        blanks, index = _blanks(lines), 0
        for blank, count in Counter(blanks).items():
            if count > 1 and blank not in may_skip:
                may_skip[blank] = not self._may_have_a_name(blank, is_blank=True) and is_brief(_text_after_time(blank))
        skippable = [*map(may_skip.get, blanks, repeat(False)), False]
        while index < len(lines):
            end, chosen = index + 1, [index]
            if skippable[index] and reader.is_settled():
                end = skippable.index(False, index)
                chosen = sorted(dict(zip(blanks[index:end], range(index, end), strict=True)).values())
            for each in chosen:
                reader.read(_text_after_time(lines[each]), numbers[each])
            index = end

    def _text_points(
        self,
        values: list[Value],
        batch: list[bytes],
        writers: Sequence[int | None],
        now: float,
        names: set[str],
        contexts: Contexts,
    ) -> Iterator[Point]:
        """Yield a point for each value and each wanted name that it fits. Refused values are noted in `names`."""
        for full_name, number, step, rank, line, given, asked, refusal in values:
            for name in (full_name,) if self._names.is_all else self._searched.get(asked, self._wanted):
                series = forks.as_asked(name, full_name, given) if "=" in name else full_name
                if not (self._names.is_all or _fits(name, series)):
                    continue
                if refusal:
                    note_name(names, f"{name} ({refusal})")
                    continue
                at = time_or(_split_time(_decode_line(batch[line][:_LONGEST_TIMESTAMP]))[0], now)
                point = Point(name, metric_value(number), at, step, "text", series, _choose_rank(writers[line], rank))
                yield self._named(point, given, contexts)

    def _named(self, point: Point, given: Fields, contexts: Contexts) -> Point:
        """Return a point, whose series is as its line gives it, with the series that it has after any fork."""
        series, rank, renames = point.series, point.rank or 0, None
        exact = None if self._names.is_all else _exact(point.name)
        if 0 <= rank < _MOST_CONTEXTS and series not in labels.OF_THE_RUN:
            context = contexts.get(0) or contexts.setdefault(0, Context())
            curves = context.curves.setdefault(f"{rank} {point.name if exact else ''}", {})
            series, renames = forks.Forks(curves, exact).series_of(series, given)
        if exact is None:
            point = replace(point, name=series, series="")
        else:
            point = replace(point, series="" if series == exact else series)
        if not renames:
            return point
        return ForkPoint(**asdict(point), renames={"" if old == exact else old: new for old, new in renames.items()})

    def _json_or_filter_points(
        self, batch: list[bytes], writers: Sequence[int | None], now: float, contexts: Contexts
    ) -> Iterator[Point]:
        """Yield the points in lines of JSON, or those that the filters match."""
        for start in range(0, len(batch), _CHUNK_LINES):
            if not self._may_have_a_name(b"\n".join(chunk := batch[start : start + _CHUNK_LINES])):
                continue
            for line, writer in zip(chunk, writers[start : start + _CHUNK_LINES], strict=True):
                if not self._may_have_a_name(line):
                    continue
                written, text = _split_time(whole := _decode_line(line))
                at = time_or(written, now)
                if self._is_json:
                    for piece in text.split("\r"):
                        yield from self._json_points(_json_object(piece), at, writer, contexts)
                elif self._filters:
                    rank = _choose_rank(writer, labels.rank_of(text))
                    pairs = (pair for pair in self._filters.pairs(whole) if pair[0] in self._wanted)
                    yield from (Point(name, metric_value(value), at, rank=rank) for name, value in pairs)

    def _json_points(
        self, record: dict[str, object], now: float, writer: int | None, contexts: Contexts
    ) -> Iterator[Point]:
        """Yield the wanted points in one JSON object, with its time, step, rank and series."""
        seconds = _json_value(record.get("timestamp"))
        at = time_or(from_iso_8601(seconds) if isinstance(seconds, str) else seconds, now)
        step = _json_count(next((record[key] for key in ("step", "global_step", "epoch") if key in record), None))
        rank = _choose_rank(writer, _json_count(record.get("rank")))
        splits = (record.get(key) for key in labels.SPLIT_KEYS)
        qualifier = next((each.lower() for each in splits if isinstance(each, str) and labels.is_qualifier(each)), "")
        words = {key: _json_word(given) for key, given in record.items()}
        others = (key for key in words if key not in self._wanted and key != "rank")
        named = tags.joined([tag for key in others if (tag := tags.field(key, words[key]))])
        unnamed = fields.of_record(words, self._names.metrics, {})
        for key, given in record.items():
            split, full_name = labels.qualified(qualifier, key), labels.qualified(qualifier, named + key)
            for name in self._wanted:
                series = forks.as_asked(name, full_name, unnamed) if "=" in name else full_name
                if name in (key, split, series) and (value := _json_value(given)) is not None:
                    yield self._named(Point(name, value, at, step, "json", series, rank), unnamed, contexts)

    def _other_names(self, lines: list[bytes]) -> Iterator[str]:
        """Yield names that could be asked for, those of the last lines first."""
        if self._is_json:
            for line in reversed(lines):
                record = _json_object(_decode_line(line))
                yield from (name for name, given in record.items() if _json_value(given) is not None)
                missed = () if record else (name for name in self._wanted if name.encode(errors="replace") in line)
                yield from (f"{name} (only in a line that is not one JSON object)" for name in missed)
            return
        ends = [line[-_BYTES_FOR_NAMES:].partition(b" ")[2] if line[_BYTES_FOR_NAMES:] else line for line in lines]
        if self._filters:
            for line in reversed(ends):
                yield from (name for name, _ in islice(self._filters.pairs(_decode_line(line)), _LINES_FOR_NAMES))
            return
        reader = TextReader(_ALL_NAMES, Context())
        for text in map(_decode_line, ends if _PAIR_OR_ROW.search(b"\n".join(ends)) else ()):
            reader.read(text, 0)
            for shown, frame in frames(text) if any(name in text for name in self._wanted) else ():
                for pair in find_pairs(ANY_NAME, frame) if shown is FrameKind.PASSING else ():
                    if pair.name in self._wanted:
                        yield f"{pair.name} (only on a progress bar that was not left full)"
        reader.finish()
        yield from (value.series for value in reversed(reader.values) if not value.refusal)


def encode_contexts(contexts: Contexts) -> str:
    """Return the contexts as JSON, for a cursor."""
    return msgspec.json.encode(contexts).decode()


def decode_contexts(text: str) -> Contexts:
    """Return the contexts in a cursor's JSON, or none if it cannot be read."""
    try:
        return msgspec.json.decode(text, type=Contexts)
    except msgspec.DecodeError:
        return {}


@lru_cache(1024)
def _exact(name: str) -> str:
    """Return the series that is just this name."""
    return labels.qualified("", name)


def _choose_rank(writer: int | None, in_text: int | None) -> int | None:
    """Return a line's rank: that of its writer, or the one in its text if the writer is 0 or unknown.

    Ranks that a script starts by itself share their parent's output.
    """
    return writer if writer or in_text is None else in_text


def _decode_line(line: bytes) -> str:
    """Return the line as text, without a byte order mark or a line end."""
    return line.decode(errors="replace").removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")


def _text_after_time(line: bytes) -> str:
    """Return the line as text, without the timestamp that it may start with."""
    return _split_time(_decode_line(line))[1]


def _blanks(lines: list[bytes]) -> list[bytes]:
    """Return the lines with a 1 for every digit, so that lines that differ only in their figures are equal."""
    return list(map(bytes.translate, lines, repeat(ONES)))


def _may_have_a_heading(lines: list[bytes]) -> bool:
    """Return whether a line may be a heading such as `Fold 1`, which holds for long and must not be passed over."""
    ends = (line[-_HEADING_WITHIN:] for line in set(_blanks(lines)))
    text = _COLOUR.sub(b"", b"\n".join(ends)).lower()
    return any(sign.search(text) for sign in (tags.SIGN_OF_HEADING, fields.SIGN_OF_TITLE, fields.SIGN_OF_RATE))


def _split_time(line: str) -> tuple[float | None, str]:
    """Return the RFC 3339 time that the line starts with, if any, and the rest of the line."""
    if line[10:11] not in ("T", "t"):
        return None, line
    stamp = line[:_LONGEST_TIMESTAMP].partition(" ")[0]
    written = from_rfc_3339(stamp)
    return written, line if written is None else line[len(stamp) + 1 :]


def _json_object(line: str) -> dict[str, object]:
    """Return the JSON object on a line, or an empty one if the line holds anything else."""
    line = line.rstrip().removesuffix(",")
    try:
        record = json.loads(line, parse_int=float)  # Unlike msgspec, it takes the NaN that Python writes.
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _json_value(given: object) -> float | str | None:
    """Return a JSON number or string as a metric's value, or None for anything else."""
    if isinstance(given, str):
        return metric_value(given.encode(errors="replace").decode()) if given.strip() else None
    return metric_value(given) if isinstance(given, float) else None


def _json_word(given: object) -> str:
    """Return a value as a script would print it. Whole numbers were parsed as floats."""
    return str(given).removesuffix(".0") if isinstance(given, str | bool | float) else ""


def _json_count(given: object) -> int | None:
    """Return a JSON value as a whole number, or None if it is none."""
    number = _json_value(given)
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**63 else None
