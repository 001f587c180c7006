"""Forks a series when its values turn out to be of several curves.

`epoch=1 k=1 loss=0.3` is plain `loss`, since `k` may be anything. If `epoch=1 k=2 loss=0.5` follows, the series forks:
that value is `k=2 loss`, and the earlier ones are renamed to `k=1 loss`.
"""

import re

from msgspec import Struct

from shunter.collectors.text import fields, labels
from shunter.collectors.text.fields import Fields
from shunter.collectors.text.not_results import RATES, is_round

_CHOSEN = re.compile(r"[\w-]+|-?[0.]*(?:\d|\d?\.?\d?5)(?:\.0)?(?:e-?\d+)?")
"""A word, or a number that was more likely chosen than measured, as 12, 0.1 and 0.25 are and 0.71 is not."""
_ABSENT = "none"
_MOST_KEYS = 32
_MOST_CURVES = 12
"""How many series of a wanted name are followed, besides the one that is just that name."""
_MOST_CURVES_OF_ALL = 200


class Curve(Struct, omit_defaults=True):
    """What the values of one series have shown so far. It is stored in cursors."""

    first: tuple[float, ...] = ()
    """The counters of its first value that had any."""
    last: tuple[float, ...] = ()
    """The counters of its latest value."""
    steady: dict[str, str] = {}
    """The fields that have kept one value, and the announced ones."""
    moving: list[str] = []
    """The keys that have changed along it, and so are no labels."""
    partial: list[str] = []
    """The keys that some of its values lacked."""
    forked_by: list[str] = []
    """The keys that name its branches. It gets only values without them from then on."""
    loggers: dict[str, str] = {}
    """The series under which each logger has printed this name, such as `evaluator loss` for `loss`."""

    def follow(self, given: Fields, present: dict[str, str]) -> list[str]:
        """Note the fields of the next value, and return the keys that show it to be of another curve."""
        if present != self.steady:
            changed = [key for key, value in present.items() if self.steady.get(key, value) != value]
            if keys := [key for key in changed if self._is_label(key, given)]:
                return keys
            moved = (key for key in changed if key in given.own or key == fields.INITIAL_RATE)
            self.moving = [*self.moving, *moved][:_MOST_KEYS]
            self.partial = sorted({*self.partial, *(present.keys() ^ self.steady.keys())})[:_MOST_KEYS]
            kept = (each for each in (self.steady | present).items() if each[0] not in self.moving)
            self.steady = dict(list(kept)[:_MOST_KEYS])
        self.first, self.last = self.first or given.counters, given.counters
        return []

    def _is_label(self, key: str, given: Fields) -> bool:
        """Return whether a field that has changed names another curve, going by what the counters did meanwhile."""
        now, last = given.counters, self.last
        old, new = self.steady[key], given.own.get(key) or given.announced[key]
        is_chosen = key in (*RATES, fields.INITIAL_RATE) or bool(_CHOSEN.fullmatch(old) and _CHOSEN.fullmatch(new))
        if key not in given.own:
            # A script that resumes may draw a new seed, but it does not start over.
            is_next = bool(now and last) and (last != self.first or not last[0] or now[0] in (last[0] + 1, 2 * last[0]))
            return not (is_next and now > self.first) and (is_chosen or now < last)
        if len(now) != len(last) or now > last:
            return False
        if now < last:
            return is_round(old) and is_round(new)
        if key in given.leading:
            return is_chosen
        return (old, new) in (("0", "1"), ("1", "2")) and fields.role_of(key) == "unknown"


def as_asked(name: str, series: str, given: Fields) -> str:
    """Return the series with those of its fields before it that `name` asks for, as `k=1 loss` does."""
    present = {"logger": given.logger} | given.announced | given.own
    asked = (word.partition("=") for word in name.split() if "=" in word and word not in series.split())
    return "".join(f"{key}={value} " for key, _, value in asked if present.get(key, _ABSENT) == value) + series


class Forks:
    """Names the values of one rank for one wanted name, and keeps `curves` up to date."""

    def __init__(self, curves: dict[str, Curve], exact: str | None) -> None:
        """`exact` is the series that is just the wanted name, or None if all names are wanted."""
        self._curves, self._exact = curves, exact

    def series_of(self, series: str, given: Fields) -> tuple[str, dict[str, str]]:
        """Return the full name of a value that its line calls `series`, and the new name of each series it forks."""
        renames: dict[str, str] = {}
        if given.logger:
            series = self._by_logger(series, given, renames)
        while curve := self._curve(series, given):
            if not curve.forked_by:
                curve.forked_by = curve.follow(given, _fields_for(series, given, curve.moving))
                if not curve.forked_by:
                    break
                renames[series] = _branch(series, curve, curve.steady)
            if (branch := _branch(series, curve, given.announced | given.own)) == series:
                break
            series = branch
        return series, renames

    def _by_logger(self, series: str, given: Fields, renames: dict[str, str]) -> str:
        """Return the series with its logger in its name, once loggers of two splits have printed that name."""
        logger, (qualifier, rest) = given.logger, labels.split_qualifier(series)
        stem = rest if qualifier.startswith(logger) else series
        if labels.qualifier_in(stem) or not (curve := self._curve(stem, given)):
            return series
        if logger not in curve.loggers:
            if list(curve.loggers.values()) == [stem]:
                renames[stem] = f"logger={next(iter(curve.loggers))} {stem}"
            curve.loggers[logger] = series
        return f"logger={logger} {stem}" if series == stem and len(curve.loggers) > 1 else series

    def _curve(self, series: str, given: Fields) -> Curve | None:
        """Return a series' curve, which begins with these fields if it is new, or None if there are too many."""
        most = _MOST_CURVES if self._exact else _MOST_CURVES_OF_ALL
        if series not in self._curves and (len(self._curves) < most or series == self._exact):
            self._curves[series] = Curve(steady=_fields_for(series, given, []))
        return self._curves.get(series)


def _fields_for(series: str, given: Fields, moving: list[str]) -> dict[str, str]:
    """Return the fields that could still fork a series: those that have not moved, and are not in its name."""
    present = given.announced | given.own
    for key in (*moving, *series.lower().replace("=", " ").split()) if present else ():
        present.pop(key, None)
    return present


def _branch(series: str, curve: Curve, present: dict[str, str]) -> str:
    """Return the name of the branch with these fields.

    Values without the keys keep the plain name, as a mean over the branches should. If there were such values before
    the fork, they have gone to the first branch, so the rest of them must not pass for the whole series.
    """
    keys = (key for key in curve.forked_by if key in present or key in curve.partial)
    return "".join(f"{key}={present.get(key, _ABSENT)} " for key in keys) + series
