"""Reads the fields that may or may not tell series apart, such as `k=2`, and the counters beside them.

One line cannot show which it is, so these are not in a series' name at first. `forks` decides from how they change.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice, starmap, takewhile
from typing import Literal, NamedTuple, TypeVar

from shunter.collectors.text import labels, not_results, tags
from shunter.collectors.text.not_results import spans_of_settings

_COUNTER = re.compile(
    r"(?:\w*[_/])?(?:(?:mini|micro|time)?(?:epoch|step|iter|iteration|batch|update|episode|round|generation|cycle)"
    r"(?:e?s)?|e|ep|i|it|itr|t|b|gen|progress|checkpoint|ckpt)(?:_(?:idx?|index|num|no))?",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"(?:\w*[_/])?ep(?:och)?", re.IGNORECASE)
_READING = re.compile(
    r"(?:\w*[_/])?(?:loss|acc(?:uracy)?|err(?:or)?s?|score|reward|return|correct|f1|auc|precision|recall|bleu|ppl|r?mse"
    r"|mae|kl|entropy|norm|best|mean|avg|std|time(?:stamp)?|ts|elapsed|eta|took|wall|duration|latency|m?s|secs?|seconds"
    r"|speed|throughput|[a-z]ps|mem(?:ory)?|ram|[kmg]i?b|util|[cg]pu|cuda|device|rank|worker|node|world_size|[pt]id|port"
    r"|process|thread|line(?:no)?|job(?:_id)?|attempt|restarts?|retry|v_num|version|patience|wait|counter|nans?|overflow"
    r"|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)(?:[_/@]\w*|\d*)",
    re.IGNORECASE,
)
"""The keys of results, and of how fast or where a script runs. They never name a series."""
_QUANTITY = re.compile(
    r"(?:n|num|total)_\w+|\w{2,}(?:ed|ing)|(?:\w*[_/])?(?:lr|rate|eps(?:ilon)?|momentum|scale|size|bsz?|len(?:gth)?|n|count"
    r"|total|seen|tok(?:ens)?|words|samples|examples|images|items|rows|frames|bytes|games|evals)",
    re.IGNORECASE,
)
"""The keys of amounts that often change along a curve."""
_KEY = re.compile(r"[a-z][\w/]{0,30}+", re.IGNORECASE)
_NUMBER = re.compile(r"-?[0-9]{1,20}+(?:\.[0-9]{1,20}+)?+(?:e-?[0-9]{1,2}+)?+")
_FIELD = re.compile(
    rf"(?<![\w/.:@-])(?:(?P<key>{_KEY.pattern})(?:(?P<sign>['\"]?(?: ?= ?|: {{1,9}}+)|['\"]:)['\"]?| (?:set to |#)?))?"
    rf"(?P<number>{_NUMBER.pattern})(?![\w%]|[.:-]\d)(?P<total> ?/ ?\d{{1,20}}+)?",
    re.IGNORECASE,
)
_KIND = re.compile(rf"\b({tags.KINDS})['\"]? ?[=:] ?['\"]?([a-z][\w-]{{0,30}}+)(?![(/.])", re.IGNORECASE)
_TITLE = re.compile(r"[=#*-]{2,100}+ ?[a-z]|\[?(?-i:[A-Z])[a-z]{0,30}+[ #]\d{1,9}+(?:/\d{1,9}+)?[]:]?\Z", re.I)
SIGN_OF_TITLE = re.compile(
    rb"[=#*-]{2} ?[a-z].{0,100}1|(?:^|[]:-] ?)\[?[a-z]{1,30}+[ #][1/]++[]:]?[ \t\r]*+$", re.MULTILINE
)
"""A pattern that a heading with any key matches, in lower case and with a 1 for each digit."""
_REPORT = re.compile(r"load|sav(?:e|ing)|done|finish|complet|best|worst|predict", re.IGNORECASE)
"""What a line has that tells of the past, where a heading tells of what follows."""
_RATE = r"(?<![\w/-])(?:lr|learning[_ ]rate)"
_SET_RATE = re.compile(rf"{_RATE}['\"]? ?[=: ] {{0,9}}+({_NUMBER.pattern})(?![\w.])", re.IGNORECASE)
_OPENING = re.compile(r"\W{0,9}+(?:train|try|runn|start|test|fitt|evaluat)ing ", re.IGNORECASE)
SIGN_OF_RATE = re.compile(
    rb"^(?=.*(?:lr|learning[_ ]rate)\W{1,12}1)(?!.*\b(?:epoch|step|iter|loss)\W{1,12}1)", re.MULTILINE
)
"""A pattern for the lines that may announce a learning rate, in lower case and with a 1 for each digit."""
_FINAL = re.compile(r"\bfinal ", re.IGNORECASE)
_SCHEDULED = frozenset({"momentum", "weight_decay", "wd"})
"""The settings that are printed along with a schedule's learning rate."""
INITIAL_RATE = "initial_lr"
"""The key of an announced learning rate. It is not `lr`, which a schedule may change on the lines that follow."""
_LOGGER = re.compile(r"(?<![a-z])(?:train|eval|val(?=id|[^a-z])|test)", re.IGNORECASE)
_BRACKETS = re.compile(r"(?: ?\[[^]]{1,100}+\]){0,5}")
_LONGEST_HEADING = 160
_LONGEST_LINE = 2**14
_MOST_NUMBERS = 32

_Place = TypeVar("_Place")
Role = Literal["epoch", "counter", "quantity", "unknown", ""]


class Fields(NamedTuple):
    """What a value's line, and the lines above it, say about the curve that it is on."""

    counters: tuple[float, ...]
    """The epoch, and then the step and the like in the order of the line."""
    own: dict[str, str]
    """The other numbers on the line that could be labels, by their keys."""
    leading: frozenset[str]
    """The keys that stand where a label does: with a sign, and before the value. A whole run's rate does too."""
    announced: dict[str, str]
    """The fields from the headings and the settings above it."""
    logger: str = ""
    """The split for which the line's logger is named, such as `train` for `[trainer]`."""


@lru_cache(1024)
def role_of(key: str) -> Role:
    """Return what a number under this key is, or "" if it can be no label and no counter."""
    if _READING.fullmatch(key):
        return ""
    if _COUNTER.fullmatch(key) or labels.is_qualifier(key) or labels.LINKING_WORD.fullmatch(key):
        return "epoch" if _EPOCH.fullmatch(key) else "counter"
    if labels.FILLER.fullmatch(key):
        return ""
    return "quantity" if _QUANTITY.fullmatch(key) else "unknown"


def _is_progress(key: str) -> bool:
    """Return whether a key says how far a run has come, as `epoch` does and `epochs` does not."""
    return bool(_COUNTER.fullmatch(key)) and not key.lower().endswith("s")


def _sort_out(
    numbers: Iterable[tuple[str, str, _Place]], *, is_final: bool = False
) -> tuple[list[_Place], dict[str, _Place], frozenset[str]]:
    """Return the places of the counters, those of the possible labels by key, and the key of a whole run's rate.

    Each number comes as its key, its text and its place. One with no key is a counter. A line is of a whole run if it
    `is_final` or says how many epochs there were, and no counter on it says otherwise.
    """
    found = [(role_of(key) if key else "counter", key, text, at) for key, text, at in islice(numbers, _MOST_NUMBERS)]
    epochs = [at for role, _, _, at in found if role == "epoch"]
    steps = [at for role, _, text, at in found if role == "counter" and text.isdigit()]
    # With no epoch, steps that start over may be the next epoch's, in which a schedule changes the learning rate.
    roles = ("unknown", "quantity") if epochs else ("unknown",)
    own = {key.lower(): at for role, key, text, at in found if role in roles and not tags.field(key, text)}
    keys = {key.lower(): at for _, key, _, at in found}
    is_of_run = (is_final or "epochs" in keys) and not any(not key or _is_progress(key) for key in keys)
    rates = {key: at for key, at in keys.items() if is_of_run and key in not_results.RATES}
    return epochs + steps, own | rates, frozenset(rates)


class FieldPlaces:
    """The places where a line has its counters and its other numbers. They are the same in all lines of its shape."""

    def __init__(self, shape: str, start: int, metrics: frozenset[str]) -> None:
        """Find them in a line whose message begins at `start`. The keys in `metrics` are known to be results."""
        numbers = (
            (each["key"] or "", each["number"], each)
            for each in _FIELD.finditer(shape[start : start + _LONGEST_LINE])
            if each["key"] not in metrics
            and (each["key"] or each["total"] or each.string.endswith(("[", " "), 0, each.start()))
        )
        is_final = bool(_FINAL.search(shape, start, start + _LONGEST_LINE))
        counters, own, self._rates = _sort_out(numbers, is_final=is_final)
        self._start, self._counters = start, [slice(*each.span("number")) for each in counters]
        self._own = {key: slice(*each.span("number")) for key, each in own.items()}
        self._signed = [key for key, each in own.items() if each["sign"] and role_of(key) == "unknown"]
        brackets = _BRACKETS.match(shape, start)
        logger = _LOGGER.search(shape, 0, brackets.end() if brackets else start)
        self._logger = logger[0].lower() if logger else ""

    def keys_before(self, offset: int) -> frozenset[str]:
        """Return the keys that stand where a label of the name at `offset` would."""
        return self._rates.union(key for key in self._signed if self._start + self._own[key].stop <= offset)

    def read(self, text: str, epoch: int | None) -> tuple[tuple[float, ...], dict[str, str], str]:
        """Return the counters, the other numbers and the logger of a line of this shape. `epoch` is from a heading."""
        message = text[self._start :]
        counters = [float(message[span]) for span in self._counters]
        own = {key: message[span] for key, span in self._own.items()}
        return tuple(counters if epoch is None else (epoch, *counters)), own, self._logger


def of_record(record: dict[str, str], metrics: frozenset[str], announced: dict[str, str]) -> Fields:
    """Return the fields of a table's row or of a JSON object. The keys in `metrics` are known to be results."""
    others = ((key, cell) for key, cell in record.items() if key not in metrics and _KEY.fullmatch(key))
    counters, own, rates = _sort_out((key, cell, cell) for key, cell in others if _NUMBER.fullmatch(cell))
    before = map(str.lower, takewhile(lambda key: key not in metrics, record))
    leading = rates.union(key for key in before if key in own and role_of(key) == "unknown")
    return Fields(tuple(map(float, counters)), own, leading, announced)


def announced_in(message: str) -> Iterator[tuple[str, str]]:
    """Yield the fields that a line sets for the lines after it.

    A heading such as `== Fold 1, k=3 ==` sets all of its fields. Settings set only the seed, the model and the like.
    """
    message = message[:_LONGEST_LINE]
    is_title = bool(_TITLE.match(message))
    if not (is_title or tags.SIGN_OF_HEADING.search(message.lower().encode(errors="replace"))):
        return
    numbers = [(match["key"], match["number"]) for match in _FIELD.finditer(message) if match["key"]]
    named = [(key, value) for key, value in (*numbers, *_KIND.findall(message)) if tags.field(key, value)]
    has_result = _REPORT.search(message) or any(starmap(_is_result, numbers))
    if (named or is_title) and len(message) <= _LONGEST_HEADING and not has_result:
        named += ((key, value) for key, value in numbers if role_of(key) == "unknown")
    elif not not_results.has_settings(message):
        return
    yield from ((key.lower(), value) for key, value in named)


def announced_rate(message: str, *, is_settings: bool) -> dict[str, str]:
    """Return as a field the learning rate with which a heading or a dump of settings begins a run, if there is one.

    `is_settings` says that the line is in a block of settings. A line that a schedule might print gives none.
    """
    if (rate := _SET_RATE.search(message := message[:_LONGEST_LINE])) is None:
        return {}
    if is_settings or any(each.is_sure and each.start < rate.start() < each.end for each in spans_of_settings(message)):
        return {INITIAL_RATE: rate[1]}
    numbers = {match["key"].lower(): match["number"] for match in _FIELD.finditer(message) if match["key"]}
    settings = set(filter(not_results.SETTING.fullmatch, numbers))
    if any(_is_progress(key) or _is_result(key, numbers[key]) for key in numbers.keys() - settings):
        return {}
    is_heading = len(message) <= _LONGEST_HEADING and (_TITLE.match(message) or _OPENING.match(message))
    is_dump = settings - _SCHEDULED and not_results.has_settings(message)
    return {INITIAL_RATE: rate[1]} if is_heading or is_dump else {}


def _is_result(key: str, number: str) -> bool:
    """Return whether a field looks measured, by its key or by how many decimals it has."""
    is_precise = len(number.partition(".")[2]) > 2 and not not_results.SETTING.fullmatch(key)
    return not role_of(key) or (is_precise and role_of(key) == "unknown")
