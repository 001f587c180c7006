"""Works out where a line has its values, and of which series they are.

A script prints few kinds of line, over and over with other figures. So this is done once for each shape: the line
with a 1 for every digit that cannot be a part of a name. (This is not a job's shape.) A `Layout` holds places, and no
figures.
"""

import bisect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from shunter.collectors.text import labels, not_results, tags
from shunter.collectors.text.fields import FieldPlaces
from shunter.collectors.text.pairs import ANY_NAME, Pair, find_pairs, pattern_for, plain_number

ONES = bytes.maketrans(b"023456789", b"111111111")
AMONG_SETTINGS = "only among settings"

_PREFIX = re.compile(
    r"(?:\[(?:rank|default)\d{1,6}\]: ?){0,2}"
    r"(?:[^=]{0,100}?\b(?:DEBUG|INFO|WARNING)\b(?::[\w.]{1,80}:| {0,5}[]|:-]?(?: -)? ?))?"
)
"""What a launcher or a logger puts before the message."""
_TELLING_DIGITS = re.compile(
    rf"(?<![a-z])(?:top|{tags.NUMBERED}|{tags.FLAGS})\w{{0,4}}[ '\"=:#\[]{{1,4}}1{{1,20}}+(?!\.1)"
    r"|(?<![^\W\d])[^\W\d](?:[^\W\d]|[/.@-]){0,100}+1[\w/.@-]{0,100}+"
    r"|(?<![1.])(?<!1:)1{1,3}(?=[,_]111)",  # 0,350 has a decimal comma, and 1,350 has not.
    re.IGNORECASE,
)
_NO_METRIC = re.compile(
    r"(?:global_|total_|num_|best_)?(?:epoch|step|iter|iteration|batch|update)s?|(?:local_|global_)?rank|world_size|v_num"
    r"|pid|port|line|code|errno|version|python|torch|pytorch|cuda|gpu|cpu|node|took|eta|trial|fold|timestamp|[a-z]*\."
    r"|\S*\.py|using|mode|set|summary|params|flops|features|total|remaining"
    r"|signal|signum|sig(?:term|int|kill|hup|quit|abrt|segv|usr[12])",
    re.IGNORECASE,
)
_MOST_SHAPES = 1024
_LONGEST_SHAPE = 1000

_Line = TypeVar("_Line", str, bytes)
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


def by_shape(work: Callable[Concatenate[_Line, _Rest], _Result]) -> Callable[Concatenate[_Line, _Rest], _Result]:
    """Return a cached version of a function whose first argument is a line's shape. Long lines are not cached."""
    cached: Callable[..., _Result] = lru_cache(_MOST_SHAPES)(work)

    def call(shape: _Line, /, *rest: _Rest.args, **named: _Rest.kwargs) -> _Result:
        return cached(shape, *rest) if len(shape) <= _LONGEST_SHAPE else work(shape, *rest, **named)

    return call


class Names:
    """The patterns for the wanted names. With None for those, it matches every name that looks like a metric."""

    def __init__(self, wanted: Sequence[str] | None) -> None:
        bare = dict.fromkeys(labels.split_qualifier(name)[1] for name in wanted or ())
        self.patterns = {"": ANY_NAME} if wanted is None else {name: pattern_for(name) for name in bare if name}
        self.last_words = {name: name.rpartition(" ")[2] for name in self.patterns}
        self.is_all = wanted is None
        self.metrics = frozenset(self.last_words.values())
        numbered = (each for pair in self.last_words.items() for each in pair if re.search("[0-9]", each))
        self.shapes = [re.compile(re.escape(re.sub("[0-9]", "1", name))) for name in numbered]
        """The patterns for the wanted names that have digits, with a 1 for each digit."""


def shape_of(text: str, names: Names) -> str:
    """Return the line with a 1 for every digit that cannot be a part of a name. A long line is returned as it is."""
    shape, kept = _blank_shape(text.encode().translate(ONES), names)
    for span in kept:
        shape = shape[: span.start] + text[span] + shape[span.stop :]
    return text if len(text) > _LONGEST_SHAPE else shape


@by_shape
def _blank_shape(blank: bytes, names: Names) -> tuple[str, list[slice]]:
    """Return the line with a 1 for every digit, and the places where its own digits matter."""
    shape = blank.decode()
    patterns = (_TELLING_DIGITS, *names.shapes)
    return shape, [slice(*match.span()) for each in patterns for match in each.finditer(shape, 0, _LONGEST_SHAPE)]


def message_start(text: str) -> int:
    """Return where a line's message begins, after any prefix of a launcher or a logger."""
    return prefix.end() if (prefix := _PREFIX.match(text)) else 0


def may_be_metric(name: str) -> bool:
    """Return whether a name could be a metric's, and is no counter, setting or linking word."""
    return not (
        _NO_METRIC.fullmatch(name) or not_results.SETTING.fullmatch(name) or labels.LINKING_WORD.fullmatch(name)
    )


class Slot(NamedTuple):
    """Where lines of one shape have a value, and of which series it is."""

    pair: Pair
    series: str
    asked: str
    """The name for which it was searched, or "" if all names were."""
    is_held_out: bool
    """Whether it has a qualifier, and that is not train."""
    refusal: str
    """Why the value is no result, or ""."""
    leading: frozenset[str]
    """The keys of the fields that stand where its label would."""


class Layout:
    """The places of the values in lines of one shape, with the series of each.

    `usual` is the qualifier for values that have none, and `headings` are those in force. Earlier lines give both.
    """

    def __init__(self, shape: str, names: Names, usual: str, headings: tuple[tuple[str, str], ...]) -> None:
        found = [
            (asked, pair)
            for asked, pattern in names.patterns.items()
            if names.last_words[asked] in shape
            for pair in find_pairs(pattern, shape)
            if asked or (may_be_metric(pair.name) and not tags.field(pair.name, shape[pair.number]))
        ]
        self.slots: list[Slot] = []
        if not found:
            return
        start = message_start(shape)
        self.counters, self.rank = labels.Counters(shape, start), labels.span_of_rank(shape)
        self._spans = list(not_results.spans_of_settings(shape))
        self._keys, self._places = not_results.keys_on_line(shape)
        self._is_all, self.fields = names.is_all, FieldPlaces(shape, start, names.metrics)
        qualifiers, counts = labels.Qualifiers(shape, start), Counter((asked, pair.name) for asked, pair in found)
        line_tags, statuses = tags.Tags(shape, start, headings), list(not_results.spans_of_status(shape, start))
        for asked, pair in sorted(found, key=lambda each: each[1].end):
            is_repeated = counts[asked, pair.name] > 1
            name = labels.words_before(shape, pair.start, keep_all=is_repeated) + pair.name
            name = line_tags.before(pair.start + len(pair.name), name) + name
            qualifier = pair.qualifier or qualifiers.for_pair(pair.start, pair.end, is_repeated=is_repeated) or usual
            if pair.is_mean and not qualifier:
                qualifier = "train" if shape.startswith("Averaged stats:", start) or self.counters.batch else ""
            refusal = "only with two figures" if pair.has_rival else ""
            if any(pair.start in span for span in statuses):
                refusal = "only in a status message"
            is_held_out = bool(qualifier) and "train" not in qualifier
            leading = self.fields.keys_before(pair.start + len(pair.name))
            self.slots.append(Slot(pair, labels.qualified(qualifier, name), asked, is_held_out, refusal, leading))
        self.has_repeats = len({slot.series for slot in self.slots}) < len(self.slots)
        self.has_settings = bool(self._spans or self._keys.settings or self._keys.has_rate)

    def settings_in(self, text: str) -> set[int]:
        """Return the start of each pair that is a setting by what else its line holds."""
        pairs, found = sorted((slot.pair for slot in self.slots), key=lambda pair: pair.start), set[int]()
        starts, numbers = [pair.start for pair in pairs], [plain_number(text[pair.number]) for pair in pairs]
        for span in self._spans:
            inside = range(bisect.bisect_left(starts, span.start), bisect.bisect_left(starts, span.end))
            found.update(starts[index] for index in inside if span.is_sure or not_results.is_round(numbers[index]))
        for start, number in zip(starts, numbers, strict=True):
            if self._keys.holds_setting(number, -1 if self._is_all else bisect.bisect(self._places, start)):
                found.add(start)
        return found


layout_of = by_shape(Layout)
