"""Reads the labels, other than a split, that tell series apart.

A label is a tag such as `Fold 2` or `[G]`, or a field such as `seed=0`. A field stays in a series' name as `key=value`,
since its value may differ from trial to trial.
"""

import re
import zlib
from collections.abc import Sequence

from shunter.collectors.text.labels import FILLER, OF_THE_RUN, is_qualifier
from shunter.model.studies.trials import is_incidental

_PARTS = "fold|class|task|client"
_REPEATS = "seed|run|rep(?:eat|etition|licate)?|split|stage|phase|layer|head|member|dataloader(?:_idx)?"
KINDS = "model|dataset|method|domain"
NUMBERED = f"(?:{_PARTS}|{_REPEATS})"
"""The keys whose whole numbers name something. Under any other key, one is a count or a metric."""
_NUMBERED_KEY = re.compile(rf"(?:\w*_)?seed|{NUMBERED}(?:_id|_idx)?", re.IGNORECASE)
FLAGS = "(?:is_)?train(?:ing)?|ema"
"""The keys whose 0 and 1 stand for False and True."""
_NUMBER = re.compile(r"\d{1,20}")
_WORD = re.compile(r"(?!(?:nan|inf|infinity|none|null|na)\Z)[a-z][\w-]{0,30}", re.IGNORECASE)
_NO_FIELD = re.compile(
    r"(?:\w*_)?(?:best|improved|improvement|saved?|skip(?:ped)?|overflow|stop|done|converged|status|level(?:name)?"
    r"|severity|logger|msg|message|device|dtype|grad|fn|host(?:name)?|node|time(?:stamp)?|step|epoch|rank|eta"
    r"|ckpt|checkpoint|file|path|u?u?id|v_num)",
    re.IGNORECASE,
)
"""Keys that say how a step went or where it ran, and so change along one curve."""
_TAG = re.compile(
    rf"(?<![\w/=.-])(?:(?P<part>(?:{_PARTS})[ =:#]{{1,2}}\d{{1,4}}(?![\w.]\w))"
    r"|(?:dataset=|on '(?=\w{1,31}' subset))(?P<data>[a-z]\w{0,30}+)(?![/.])"
    r"|\[(?P<bracket>[a-z][a-z_-]{0,30}+(?<!-)\d{0,3})\]"
    rf"|(?P<key>[a-z]\w{{0,30}}+)(?:=|['\"]: ?|(?:: ?| #?)(?=\d|true|false)|: (?=\w{{1,31}}+(?:[,;]| \||\Z)))"
    r"['\"]?(?P<value>[\w-]{1,31}+)(?![(\[=%]|[.:]\w|/\D|: ?\D| ?= ?\d)"
    r"|(?<![a-z] )(?<!:)(?P<colon>[a-z]{1,30}+\d{0,3}): (?=[a-z][\w@/]{0,60}+(?:=|:? -?\d)))",
    re.IGNORECASE,
)
_NO_TAG = re.compile(
    r"(?:e|ep|epoch|it|iter|iteration|step|batch|round|run|trial|job|exp|pid|node|gpu|cuda|rank|default|worker)_?\d*"
    r"|\w*(?:main|thread|process|trainer|engine|runner|logger|logging|callback|loop)|root|log|app|script|utils?|monitor"
    r"|warn|error|notice|ok|stdout|stderr|metrics?|stats|summary|scores?|progress|status|end|params|config|args",
    re.IGNORECASE,
)
"""Words that stand where a tag does, but are a logger's, or only say where or when the line was printed."""
_HEADING = re.compile(
    r"[\W_]{0,100}+(?:(?:start(?:ing)?|begin(?:ning)?|running|training|results?|cv)(?: on| for| with| of)? )?"
    rf"(?:(?P<key>{NUMBERED})[ =:#\[]{{1,3}}(?P<value>\d{{1,20}})(?: ?(?:/|of) ?\d{{1,9}})?"
    rf"|(?P<kind>{KINDS}) ?[=:] ?(?P<word>[a-z][\w-]{{0,30}}+))"
    r"(?: results?| started| \([^().=:]{1,60}\))?[\W_]{0,100}+\Z",
    re.IGNORECASE,
)
SIGN_OF_HEADING = re.compile(rf"{NUMBERED}(?: set to)?['\" =:#\[]{{1,4}}\d|(?:{KINDS})['\"]? ?[=:]".encode())
"""A pattern that every heading with one of those keys matches in lower case, and that is much faster to search for."""
_LONGEST_TAGGED = 4096
_MOST_TAGS = 40
_LONGEST_TAGS = 60


def field(key: str, value: str) -> str:
    """Return what a field adds to the name of a series, or nothing if it does not tell series apart."""
    if _NUMBER.fullmatch(value):
        if re.fullmatch(_PARTS, key, re.IGNORECASE):
            return f"{key} {value}"
        is_flag = value in ("0", "1") and re.fullmatch(FLAGS, key)
        return f"{key}={value}" if is_flag or _NUMBERED_KEY.fullmatch(key) else ""
    is_name = _WORD.fullmatch(value) and _WORD.fullmatch(key) and not is_qualifier(value)
    is_remark = _NO_FIELD.fullmatch(key) or FILLER.fullmatch(key) or FILLER.fullmatch(value)
    return f"{key}={value}" if is_name and not is_remark else ""


def joined(tags: Sequence[str]) -> str:
    """Return the tags, each with a space after it. A checksum stands for fields that would make a name too long."""
    fields = " ".join(filter(is_incidental, tags))
    if len(fields) > _LONGEST_TAGS:
        tags = [f"fields={zlib.crc32(fields.encode()):08x}", *(tag for tag in tags if not is_incidental(tag))]
    return "".join(f"{tag} " for tag in tags)


def heading(message: str) -> tuple[str, str] | None:
    """Return the key and the tag of a line that is only a heading, such as `=== Fold 1/5 ===`."""
    if (match := _HEADING.match(message)) is None:
        return None
    key = match["key"] or match["kind"]
    return (key.lower(), tag) if (tag := field(key, match["value"] or match["word"])) else None


class Tags:
    """The tags of one line, and of the headings above it."""

    def __init__(self, text: str, start: int, headings: tuple[tuple[str, str], ...]) -> None:
        self._found = [(0, key, tag) for key, tag in headings]
        """For each tag, the offset from which it holds, its kind and its text."""
        while len(self._found) < _MOST_TAGS and (match := _TAG.search(text, start, _LONGEST_TAGGED)):
            kind, start = match.lastgroup or "", match.end()
            if kind == "value":
                kind, tag = match["key"].lower(), field(match["key"], match["value"])
                start = start if tag else match.end("key")
            elif kind == "part":
                tag = re.sub("[ =:#]+", " ", match[kind])
                kind = tag.split()[0].lower()
            elif _NO_TAG.fullmatch(tag := match[kind]) or FILLER.fullmatch(tag) or is_qualifier(tag):
                tag = ""
            if tag:
                # The first field with its key also holds for the values before it.
                is_field = kind not in ("bracket", "colon") and all(each[1] != kind for each in self._found if each[0])
                self._found.append((1 if is_field else start, kind, tag))

    def before(self, start: int, name: str) -> str:
        """Return the tags that go before the name at offset `start`, each with a space after it.

        They are the nearest of each kind, without those that the name has already. A name such as `lr` gets none.
        """
        nearest = {kind: tag for since, kind, tag in self._found if since <= max(1, start) and kind != name.lower()}
        return "" if name in OF_THE_RUN else joined([tag for tag in nearest.values() if f" {tag} " not in f" {name} "])
