"""Recognises text that looks like a result and is none: quoted source code, status messages and dumps of settings."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

_WARNING = re.compile(r"(?<=\S):\d{1,9}: \w{0,60}Warning: ")
_TRACEBACK = re.compile(r'Traceback \(most recent call last\)|^[ |]{0,20}File ".{1,500}", line \d')
_EXCEPTION = re.compile(r"[\w.]{0,200}(?:Error|Exception): ")
_LONGEST_WARNING = 10

_STATUS = re.compile(
    r"(?=[lriwme])(?<![\w/=.-])(?:(?:re)?load(?:ed|ing)|restor(?:ed|ing)|resum(?:ed|ing)|initiali[sz](?:ed|ing)|will"
    r"|weights(?=:)|monitor(?:ing)?(?!:)|early stopping (?:on|if|when)):? (?![\d=:]{1,9}\.\d|[=:]|time)",
    re.IGNORECASE,
)
_RESULTS_BEGUN = re.compile(r"\b(?:epoch|step|iter)[ :=\[]{1,3}\d|[a-z][=:] ?\d{1,9}\.\d", re.IGNORECASE)
_STATUS_END = re.compile(r"[.!] +(?=[A-Z])(?!Best)|(?:[.!;,]| [|-]) +(?=(?i:test|final))|(?P<open>\()[^()]{0,200}+\)?")
"""A new sentence, or a clause that is plainly of a result. What is in brackets is passed over."""
_STATUS_WITHIN = 200

_TITLE = (
    r"(?:config(?:uration)?s?|cfg|settings|arg(?:ument)?s|opt(?:ion)?s|flags|overrides"
    r"|(?:h|hyper[- _]?)?param(?:eter)?s|hyperparameter)"
)
_HEADING = re.compile(
    rf"[^\w(]{{0,100}}+(?:[a-z/]{{1,30}}[ _]){{0,4}}{_TITLE}(?: [a-z]{{1,20}})?[^\w]{{0,200}}+\Z", re.IGNORECASE
)
_SENTENCE = re.compile(r"\w+(?: \w+)+\.*\Z")
_TITLED = re.compile(
    rf"(?=[csaofhp])(?<![a-z]){_TITLE}['\"]?(?: ?[:=] ?| )(?:(?P<bracket>[{{\[(])|(?=[\w.]{{1,60}}[=:]))", re.IGNORECASE
)
_CALL = re.compile(r"(?<!\w)(?P<name>[A-Z]\w{0,80}+|dict|namespace)(?:\((?=\w{1,80}=|\{|\[\(|\Z)| \{\Z)")
_OF_SETTINGS = re.compile(r"Namespace|Conf|Cfg|Arg|Param|Setting|Opt|Flag|Hyper", re.IGNORECASE)
_OF_RESULTS = re.compile(r"Result|Output|Metric|Score|Stat|Eval|Report|Summary|Record|Log|Epoch|Step|Dict|Row")
_RESULTS = re.compile(r"result|metric|score|best|final", re.IGNORECASE)
_COMMAND = re.compile(
    r"^\+{1,9} "  # As `sh -x` shows it
    r"|\b(?:python[\d.]{0,5}|torchrun|deepspeed|launch) (?:-|\S{1,200}\.py)|\['\S{1,200}\.py'"
)
_BRACKET = re.compile(r"[][(){}]")
_ENTRY = re.compile(
    r"(?P<indent>[ \t]{0,80}+)[{-]? ?['\"]?(?P<key>[^\W\d][\w./-]{0,80}+(?: [^\W\d]\w{0,30}+){0,3})"
    r"['\"]? {0,80}+(?P<sign>[:=])(?![^=:]{0,200}+(?:=|: ))"
)
_ITEM = re.compile(r"- |['\"]|\S{1,200}\Z")
_ASSIGNED = re.compile(r"(?<![\w./-])([\w./-]{1,80}+)=")
_KEY = re.compile(r"['\"]([\w./-]{1,80})['\"]: ")
_RULE = re.compile(r"[\W_]{0,400}+\Z")
SETTING = re.compile(
    r"(?:.*[._/-])?(?:batch[_ -]?size|bs|epochs|seed|workers|weight[_-]decay|wd|momentum|dropout|optimizer|scheduler"
    r"|device|model|arch|dataset|dir|path|root|layers|dim|hidden(?:_size)?|patience|resume|warmup(?:_\w+)?|max_\w+)",
    re.IGNORECASE,
)
RATES = frozenset({"lr", "learning_rate"})
_PROGRESS = frozenset({"epoch", "step", "iter", "iteration", "global_step", "fold", "trial", "results", "metrics"})
_SETTINGS_IN_A_ROW = 4
"""A line of results often has a few settings too."""
_MOST_KEYS = 20
_LONGEST_LINE = 2**16


class Quoting(Struct, omit_defaults=True):
    """Follows Python's warnings and tracebacks, which quote lines of source."""

    in_traceback: bool = False
    warning_lines: int = 0
    """For how many more lines a warning's source line may still come, as its message can have several."""

    def covers(self, text: str) -> bool:
        """Update the state with the next line, and return whether that line is a part of a warning or a traceback."""
        if self.in_traceback:
            self.in_traceback = text.startswith((" ", "│", "╰"))
            if self.in_traceback or _EXCEPTION.match(text):
                return True
        if "Warning: " in text and (warning := _WARNING.search(text)):
            has_source = text[warning.start() - 1] != ">"  # Python cannot quote `<string>` or `<stdin>`.
            self.warning_lines = _LONGEST_WARNING if has_source else 0
            return True
        if ("Traceback" in text or 'File "' in text) and _TRACEBACK.search(text):
            self.in_traceback = True
            return True
        if self.warning_lines:
            is_source = text.startswith("  ") and not text.startswith("   ")
            self.warning_lines = 0 if is_source else self.warning_lines - 1
            return is_source
        return False


class Span(NamedTuple):
    """A part of a line that holds settings."""

    start: int
    end: int
    is_sure: bool
    """Whether all its numbers are settings. If not, only the round ones are taken for settings."""


def spans_of_settings(text: str) -> Iterator[Span]:
    """Yield the command lines, the objects such as `Namespace(lr=0.1)`, and what follows a title such as `config:`."""
    text, end = text[:_LONGEST_LINE], 0
    if (".py" in text or " -" in text or text.startswith("+")) and (command := _COMMAND.search(text)):
        yield Span(command.start(), _LONGEST_LINE, True)
    if (parameters := text.find("@[ IoU=")) >= 0:  # Of one figure in COCO's summary.
        yield Span(parameters, _bracket_end(text, parameters + 2), True)
    while "(" in text and (call := _CALL.search(text, end)):
        is_sure, end = bool(_OF_SETTINGS.search(call["name"])), call.end()
        if is_sure or not _OF_RESULTS.search(call["name"]):
            end = _bracket_end(text, call.end())
            yield Span(call.start(), end, is_sure)
    end = 0
    while titled := _TITLED.search(text, end):
        end = titled.end()
        if titled["bracket"]:
            yield Span(titled.start(), end := _bracket_end(text, end), True)
        elif not titled[0].lower().startswith("param"):  # A sweep's script prints its results right after those.
            yield Span(titled.start(), end := _LONGEST_LINE, False)


def has_settings(text: str) -> bool:
    """Return whether the line is a dump of settings, or holds one."""
    keys = keys_on_line(text)[0]
    return any(spans_of_settings(text)) or (keys.settings + keys.has_rate > 1 and not keys.has_progress)


def spans_of_status(text: str, start: int) -> Iterator[range]:
    """Yield the sentences that only quote figures, as `Loaded pre.pt (loss=0.05)` does."""
    last = start + _STATUS_WITHIN
    while (status := _STATUS.search(text, start, last)) and not _RESULTS_BEGUN.search(text, start, status.start()):
        ends = (each.end() for each in _STATUS_END.finditer(text, status.end(), _LONGEST_LINE) if not each["open"])
        yield range(status.end(), start := next(ends, len(text)))


def _bracket_end(text: str, start: int) -> int:
    """Return where the bracket that is open at `start` closes."""
    depth = 1
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] in "([{" else -1
        if not depth:
            return bracket.end()
    return _LONGEST_LINE


def is_title(text: str) -> bool:
    """Return whether the line announces settings, as `Config:` does and `Loading the config...` does not."""
    return bool(_HEADING.match(text)) and not _SENTENCE.match(text)


def is_round(number: str) -> bool:
    """Return whether a person might have typed the number: `0.25` and `1e-3`, but not `0.253` or `0.50`."""
    digits = number.lower().partition("e")[0].lstrip("+-")
    digits = digits.removesuffix(".0") if "." in digits else digits
    if "." in digits and digits.endswith("0"):
        return False
    return digits.isalpha() or len(digits.replace(".", "").strip("0")) <= 2 or "." not in digits


class Block(Struct, omit_defaults=True):
    """A run of lines with one `key: value` each, or one line with a dict. It may hold settings, or results."""

    title_indent: int | None = None
    """The indent of its title, if it began with one such as `Config:` or with an open `Namespace(`."""
    sign: str = ""
    keys: list[str] = []
    """The latest keys. A key that comes again begins a new block."""
    settings: int = 0
    """How many keys are those of settings, such as `batch_size`."""
    has_rate: bool = False
    """Whether it has a learning rate, which is a setting but is also printed among results."""
    has_progress: bool = False
    """Whether it has a key such as `epoch`, which speaks for results."""
    awaits_value: bool = False
    """Whether the last key had nothing after its colon."""
    is_yaml: bool = False
    """Whether it has nested keys or ends in an empty line, as a printed YAML document does."""

    def add(self, key: str) -> None:
        """Note whether a key is that of a setting, a learning rate or a counter of progress."""
        key = key.lower()
        if SETTING.fullmatch(key):
            self.settings += 1
        self.has_rate = self.has_rate or key in RATES
        self.has_progress = self.has_progress or key in _PROGRESS

    def holds_setting(self, number: str, settings_before: int) -> bool:
        """Return whether a number in this block is a setting, going by the keys around it.

        Results are seldom round, and come after the settings. `settings_before` is how many keys of settings stand
        before the number, or -1 if its place is not to count.
        """
        if not is_round(number):
            return False
        if self.title_indent is not None:
            return True
        if self.has_progress and self.settings < 3:
            return False
        company = self.settings + self.has_rate
        # Outside YAML, a measured zero is printed as 0.0.
        if self.sign != "=" and (number == "0" or (number == "0.0" and self.is_yaml)):
            return company >= 1
        return company >= 2 and (self.is_yaml or self.settings > settings_before)


def next_block(block: Block | None, text: str) -> tuple[Block | None, bool]:
    """Return the block that the next line belongs to, and whether the line surely holds nothing but settings.

    The given block is updated in place if the line belongs to it.
    """
    indent = _indent_of(text)
    entry = _ENTRY.match(text)
    if block and block.title_indent is not None:
        if not block.keys and _RULE.match(text):
            return block, False
        is_nested = indent > block.title_indent and (entry or _ITEM.match(text, indent) or text[-1] in ")}]")
        if is_nested or text.endswith((",", "(", "{", "[")):
            block.keys = block.keys or [""]
            return block, True
        if block.keys and not block.sign:  # All that belonged to the title was indented or bracketed, and is over.
            block = None
    if entry:
        key = entry["indent"] + entry["key"]
        # In YAML a key may come again under another parent.
        is_repeated = block and key in block.keys and (not indent or block.keys[0][:1].isspace())
        if not block or is_repeated or entry["sign"] != (block.sign or entry["sign"]):
            block = Block()
    if (len(text) < 400 and is_title(text)) or (text.endswith((",", "(", "{", "[")) and _opens_settings(text)):
        return Block(indent), False
    if block and block.sign == ":" and not block.has_progress:
        is_nested = entry is not None and block.awaits_value and indent > _indent_of(block.keys[-1])
        block.is_yaml |= not text or (is_nested and not _RESULTS.search(block.keys[-1]))
        if text.startswith("- ", indent) and not entry:  # An item of a list.
            return block, False
    if not (entry and block):
        return None, False
    block.sign, block.keys = entry["sign"], [*block.keys[-_MOST_KEYS:], key]
    block.awaits_value = entry.end() == len(text)
    block.add(entry["key"])
    return block, False


def _indent_of(text: str) -> int:
    return len(text) - len(text.lstrip())


def _opens_settings(text: str) -> bool:
    """Return whether the line begins settings that go on in the next lines, as `Namespace(` does."""
    if text.endswith(" {") and (call := _CALL.search(text[-100:])):
        return bool(_OF_SETTINGS.search(call["name"]))
    return any(span.is_sure and span.end == _LONGEST_LINE for span in spans_of_settings(text))


def keys_on_line(text: str) -> tuple[Block, list[int]]:
    """Return the keys of a printed dict, or of a long row of `key=value`, and where those of settings stand."""
    is_dict = "{" in text
    block, places = Block(), list[int]()
    if (is_dict or text.count("=") > _SETTINGS_IN_A_ROW) and not _RESULTS.search(text, 0, max(0, text.find("{"))):
        for key in (_KEY if is_dict else _ASSIGNED).finditer(text, 0, _LONGEST_LINE):
            block.add(key[1])
            if block.settings > len(places):
                places.append(key.start())
    return (block, places) if is_dict or block.settings >= _SETTINGS_IN_A_ROW else (Block(), [])
