"""Takes apart a line that was drawn over and over, such as a progress bar's.

Each drawing is a frame. One from the middle of an epoch is noise, and how many are drawn depends on the clock. So only
a bar that has filled up counts, and of other text only what was drawn last.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto

COLOUR_OR_MOVE = r"\x1b\[[0-?]{0,64}[ -/]?[@-~]"

_ESCAPE = re.compile(rf"{COLOUR_OR_MOVE}|\x08+")
_CURSOR_UP = "\x1b[A"
_TQDM = re.compile(
    r"(?:(?P<done>[\d.]{1,20}[kMGT]?)/(?P<total>[\d.]{1,20}[kMGT]?|\?)|\d ?[A-Za-z]{1,12}) "
    r"\[\d\d?:\d\d(?::\d\d)?[<,](?:[^][]|\[[^][]{0,200}\]){0,2000}+\]"
)
_KERAS = re.compile(r" {0,20}(?P<done>\d{1,20})/(?P<total>\d{1,20}|Unknown) (?:\[[=>.]{10}|━|(?:- )?\d+s [-\d])")
_ULTRALYTICS = re.compile(r"% [━╸─]{5,40} (?P<done>\d{1,20})/(?P<total>\d{1,20})")
_BAR_WITHIN = 4096


class FrameKind(Enum):
    """What one drawing of a line was: plain text, a bar that filled up, or something that was drawn over."""

    TEXT = auto()
    FULL_BAR = auto()
    PASSING = auto()


def is_keras_bar(text: str) -> bool:
    return bool(_KERAS.match(text))


def frames(line: str) -> Iterator[tuple[FrameKind, str]]:
    """Yield each drawing of a line in order, with its kind and without its colours."""
    full = last = ""
    for drawn in line.rstrip("\r").split("\r"):
        text = _ESCAPE.sub("", drawn) if "\x1b" in drawn or "\b" in drawn else drawn
        if not text.strip():
            if text and full:  # The bar was erased, so only by chance was its last frame a full one.
                yield FrameKind.PASSING, full
                full = ""
            continue
        if last:
            yield FrameKind.PASSING, last
        # What is printed while tqdm's bar is up lands right behind it.
        if bar := _TQDM.search(text, 0, _BAR_WITHIN) if " [" in text else None:
            text, last = text[: bar.end()], text[bar.end() :]
        elif bar := _KERAS.match(text) or _ULTRALYTICS.search(text, 0, _BAR_WITHIN):
            last = ""
        else:
            last = text
        if bar and bar["done"] and bar["done"] == bar["total"] and not drawn.endswith(_CURSOR_UP):
            full = text
            continue
        if full:
            yield FrameKind.FULL_BAR, full
            full = ""
        if bar:
            yield FrameKind.PASSING, text
    if full:
        yield FrameKind.FULL_BAR, full
    if last:
        yield FrameKind.TEXT, last
