"""Draws a trace as rows of bars."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shunter.cli.terminal import paint, printable, shorten
from shunter.model.units import format_duration
from shunter.model.views import Span

_FOLD_FROM = 6
_WIDEST_LABEL = 44
_NARROWEST_BAR = 10
_WAITS = ("queue", "backoff", "suspended")
_COLOURS = {"error": "red", "cancelled": "magenta", "running": "cyan", "ok": "green"}


class _Row(NamedTuple):
    """Spans of one name under one parent, or under parents that were folded together."""

    depth: int
    spans: list[Span]

    @property
    def label(self) -> str:
        count = f" x{len(self.spans)}" if len(self.spans) > 1 else ""
        indent = "  " * min(self.depth, 12)
        return shorten(indent + printable(self.spans[0].name), _WIDEST_LABEL - len(count)) + count

    @property
    def status(self) -> str:
        return next(status for status in _COLOURS if any(span.status == status for span in self.spans))


def draw(spans: Sequence[Span], now: float, width: int, *, fold: bool = True, unicode: bool = True) -> list[str]:
    """A folded row shows its spans' total time, and a bar wherever one of them was running."""

    def end(span: Span) -> float:
        return max(span.start, now if span.end is None else span.end)

    rows = list(_rows(spans, fold))
    first = min(span.start for span in spans)
    length = max(max(map(end, spans)) - first, 1e-6)
    label_width = max(len(row.label) for row in rows)
    note_width = max(len(row.status) + 1 if row.status != "ok" else 0 for row in rows)
    cells = max(width - label_width - note_width - 20, _NARROWEST_BAR)
    lines = [
        paint(f"{'SPAN':{label_width}} {'START':>8} {'TIME':>8}  0{format_duration(length):>{cells - 1}}", bold=True)
    ]
    for row in rows:
        waiting = row.spans[0].scope == "shunter" and row.spans[0].name in _WAITS
        full, sliver = ("░" if waiting else "█", "▏") if unicode else ("." if waiting else "#", "|")
        bar = [" "] * cells
        for span in row.spans:
            left, right = ((at - first) / length * cells for at in (span.start, end(span)))
            start = min(math.floor(left), cells - 1)
            if right - left >= 0.5 or len(row.spans) > 1:
                stop = min(max(round(right), start + 1), cells)
                bar[start:stop] = full * (stop - start)
            else:
                bar[start] = sliver
        offset = format_duration(row.spans[0].start - first)
        spent = format_duration(sum(end(span) - span.start for span in row.spans))
        note = "" if row.status == "ok" else f" {row.status}"
        drawn = paint(("".join(bar) + note).rstrip(), "yellow" if waiting else _COLOURS[row.status])
        lines.append(f"{row.label:{label_width}} {offset:>8} {spent:>8}  {drawn}")
    return lines


def _rows(spans: Sequence[Span], fold: bool) -> Iterator[_Row]:
    known = {span.span_id for span in spans}
    children: dict[str | None, list[Span]] = defaultdict(list)
    for span in spans:
        # A span whose parent was not recorded is drawn at the top.
        children[span.parent_id if span.parent_id in known else None].append(span)
    pending = _siblings(children.pop(None, []), 0, fold)[::-1]
    while pending:
        row = pending.pop()
        yield row
        below = [child for span in row.spans for child in children.pop(span.span_id, ())]
        pending += _siblings(below, row.depth + 1, fold, all_alike=len(row.spans) > 1)[::-1]


def _siblings(spans: list[Span], depth: int, fold: bool, *, all_alike: bool = False) -> list[_Row]:
    by_name: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        by_name[span.name].append(span)
    rows = []
    for alike in by_name.values():
        folded = fold and (all_alike or len(alike) >= _FOLD_FROM)
        rows += [_Row(depth, alike)] if folded else [_Row(depth, [span]) for span in alike]
    return sorted(rows, key=lambda row: row.spans[0].start)
