"""Reads results out of a log, line by line. What one line means for the next is kept in a `Context`."""

import re
from collections import defaultdict
from itertools import compress
from typing import NamedTuple

from msgspec import Struct, field

from shunter.collectors.text import fields, labels, not_results, tags
from shunter.collectors.text.fields import Fields
from shunter.collectors.text.forks import Curve
from shunter.collectors.text.layouts import (
    AMONG_SETTINGS,
    Layout,
    Names,
    by_shape,
    layout_of,
    may_be_metric,
    message_start,
    shape_of,
)
from shunter.collectors.text.pairs import is_whole, plain_number
from shunter.collectors.text.progress_bars import FrameKind, frames, is_keras_bar
from shunter.collectors.text.tables import Table

_SECTION = re.compile(
    rf"[\W_]{{0,100}}+(?:(?:running|start(?:ing)?|begin|final) )?({labels.QUALIFIER})(?!/)"
    r"(?: (?:set|phase|results?|metrics|error|stats|summary|scores|epoch \d{1,9}))?[\W_]{0,100}+\Z",
    re.IGNORECASE,
)
_SENTENCE_SECTION = re.compile(
    r"[\W_]{0,100}+(?:final )?"
    r"(?:results?|metrics|scores|performance|evaluat(?:e|ing|ion)|testing|computing|calculating)"
    rf"(?: [a-z]{{1,20}}){{0,3}}? (?:(?:the )?({labels.QUALIFIER})"
    r"|(?:on|(?:(?<=results )|(?<=metrics ))for) (?:the )?"
    rf"(?!the |this |{labels.QUALIFIER}\b)([a-z][\w-]{{0,30}}))"
    r"(?: [a-z]{1,20}){0,2}[\W_]{0,100}+\Z",
    re.IGNORECASE,
)
"""A heading such as `Results on the training set:` or `Evaluating on svhn`, but not `Loading the test set`."""
_EPOCH_HEADING = re.compile(r"[\W_]{0,100}+epoch[ :\[]{1,3}(\d{1,9})(?: ?(?:/|of) ?\d{1,9})?[\W_]{0,100}+\Z", re.I)
_FIGURES = re.compile(r"\d\.\d|[a-z][=:] ?(?:-?\d|nan|inf)")
_NOT_LETTERS = re.compile(r"(?<=\S)[^A-Za-z]+|\d")
_MOST_KNOWN_NAMES = 50
_MOST_ANNOUNCED = 12
_FIGURES_WITHIN = 4096


class Context(Struct, omit_defaults=True):
    """What the lines so far mean for those to come. It is stored in cursors, so a new field needs a default."""

    quoting: not_results.Quoting = field(default_factory=not_results.Quoting)
    block: not_results.Block | None = None
    table: Table = field(default_factory=Table)
    epoch: int | None = None
    """The epoch, from a heading such as `Epoch 3/10` or from a table's last row."""
    epoch_has_bar: bool = False
    """Whether Keras has filled its bar since that heading. The next bar is then that of `evaluate`."""
    training: str = ""
    """The qualifier from a heading such as `Training:`. It holds wherever no other section does."""
    section: str = ""
    """The qualifier from a heading such as `Validation:`."""
    section_shape: str = ""
    """How the section's first line of figures begins."""
    outer_shape: str = ""
    """How the last line of figures before the section began. Such a line ends it."""
    bar: list[str] = []
    """The values on the last full bar, with their step."""
    known: list[str] = []
    """The names that have had a decimal, so that `bleu 31` counts and `GPU 0` does not.

    It is used only when all names are wanted.
    """
    headings: tuple[tuple[str, str], ...] = ()
    """The key and the tag of each heading such as `Fold 1`. One holds until the next with its key."""
    announced: dict[str, str] = {}
    """The latest fields from other headings and from settings. Values share it, so it is replaced and never changed."""
    curves: dict[str, dict[str, Curve]] = {}
    """For each rank and wanted name, the series that may yet fork or have forked."""

    def is_at_rest(self) -> bool:
        """Return whether no warning, section, table or titled block is open."""
        is_titled = self.block is not None and self.block.title_indent is not None
        return not (is_titled or self.section) and self.table == _NO_TABLE and self.quoting == _NO_QUOTING


_NO_TABLE, _NO_QUOTING = Table(), not_results.Quoting()


class Value(NamedTuple):
    """A number that was found in a log, with what its line says about it."""

    series: str
    number: str
    step: int | None
    rank: int | None
    line: int
    """Which line of the batch gave it."""
    fields: Fields
    asked: str = ""
    """The name for which it was searched, without its qualifier. It is empty if all names were."""
    refusal: str = ""
    """Why it is no result, or ""."""


class TextReader:
    """Reads one batch of one writer's lines into `values`."""

    def __init__(self, names: Names, context: Context) -> None:
        self._names, self.context = names, context
        self.values: list[Value] = []
        self._doubtful: list[tuple[int, int]] = []
        """For each value of the open block, its index and how many settings came before it."""
        self._line = 0
        self._is_redrawn = False
        """Whether the line begins by erasing a bar, as Keras's does when a callback has printed in the middle of it."""

    def read(self, line: str, number: int) -> None:
        """Add the values of one line, whose index in the batch is `number`."""
        self._line, self._is_redrawn = number, line.startswith("\b")
        if line.isspace() or not line:
            self._read_frame("")
        on_bar: set[tuple[str, str]] = set()
        for shown, text in frames(line):
            first = len(self.values)
            if shown is not FrameKind.PASSING:
                self._read_frame(_normalize_spaces(text))
            if shown is FrameKind.FULL_BAR:
                self._drop_repeats(first, on_bar)

    def _drop_repeats(self, first: int, on_bar: set[tuple[str, str]]) -> None:
        """Drop the values from index `first` on that an earlier full progress bar has shown already.

        Lightning fills one bar again and again, which goes on showing the last epoch's values. It also draws the bar
        once more on a new line at the end. `on_bar` is what this line's last full bar showed.
        """
        shown, context = self.values[first:], self.context
        marks = {each[:3]: f"{each.series}={each.number}@{each.step}" for each in shown if each.step is not None}
        is_new = (each[:2] not in on_bar and marks.get(each[:3]) not in context.bar for each in shown)
        self.values[first:] = compress(shown, is_new)
        self._doubtful = [each for each in self._doubtful if each[0] < first]
        on_bar.clear()
        on_bar.update(value[:2] for value in shown)
        context.bar = list(marks.values())[:_MOST_KNOWN_NAMES]

    def pass_over(self) -> None:
        """Note that lines were left unread: finish the open block, and reset the context but for what lasts."""
        self.finish()
        old = self.context
        self.context = Context(training=old.training, headings=old.headings, announced=old.announced, curves=old.curves)

    def is_settled(self) -> bool:
        """Return whether the context is at rest, and later lines can no longer show a value to be a setting."""
        return not self._doubtful and self.context.is_at_rest()

    def finish(self) -> None:
        """Give a refusal to those values of the open block that its keys so far show to be settings.

        Call it when a block or a batch ends. The values stay in `values`.
        """
        block = self.context.block
        for index, before in self._doubtful:
            if block and block.holds_setting(self.values[index].number, before):
                self.values[index] = self.values[index]._replace(refusal=AMONG_SETTINGS)
        self._doubtful = []

    def _read_frame(self, text: str) -> None:
        """Update the context with one drawing of a line, and add its values."""
        context, has_name = self.context, any(map(text.__contains__, self._names.last_words.values()))
        shape = shape_of(text, self._names) if has_name else text
        effect = _effect_of(shape) if has_name else _Effect(False, False, "", _batch_counters(text))
        refusal: str | None = ""
        if effect.is_plain and not context.block and context.is_at_rest():
            context.outer_shape = effect.outer_shape or context.outer_shape
        else:
            refusal = self.update_context(text)
        if refusal is None:
            return
        if effect.epoch and not refusal:
            context.epoch = effect.epoch.position(text).epoch
        first, usual = len(self.values), self._default_qualifier(text)
        if has_name:
            self._add_pairs(text, layout_of(shape, self._names, usual, context.headings), refusal)
        if context.block and not refusal:
            before = -1 if self._names.is_all else context.block.settings
            self._doubtful += ((index, before) for index in range(first, len(self.values)))

    def update_context(self, text: str) -> str | None:
        """Update the context with a line, and return why its pairs are no results, or "" if they may be.

        For a table's row it adds the values itself, and returns None.
        """
        context, message = self.context, text[message_start(text) :]
        if context.quoting.covers(message):
            return "only in a warning or a traceback"
        block, is_settings = not_results.next_block(context.block, message)
        if block is not context.block:
            self.finish()
            context.block = block
        rate = fields.announced_rate(message, is_settings=is_settings)
        if announced := dict(fields.announced_in(message.strip())) | rate:
            context.announced = dict(list((context.announced | announced).items())[-_MOST_ANNOUNCED:])
        if is_settings:
            return AMONG_SETTINGS
        self._update_sections(message)
        if block and context.headings and (block.settings + block.has_rate > 1 or block.title_indent is not None):
            keys = {key.strip().lower() for key in block.keys}
            context.headings = tuple((key, tag) for key, tag in context.headings if key not in keys)
        if (row := context.table.read(message)) is None:
            return ""
        context.epoch = context.epoch if row.step is None else row.step
        step, row_tags = context.epoch if context.table.columns else None, tags.Tags("", 0, context.headings)
        given = fields.of_record(row.cells or {}, self._names.metrics, context.announced)
        given = given if step is None else given._replace(counters=(step, *given.counters))
        for name, number in row.values:
            if not self._names.is_all or (may_be_metric(name) and self._is_metric(name, number, has_sign=False)):
                series = labels.qualified(context.section or context.training, row_tags.before(0, name) + name)
                self.values.append(Value(series, number, step, labels.rank_of(text), self._line, given))
        return None

    def _update_sections(self, message: str) -> None:
        """Open a section or an epoch if the message is a heading, and close a section that it does not belong to."""
        context = self.context
        if part := tags.heading(message):
            context.headings, context.section = tuple(dict((*context.headings, part)).items()), ""
        elif heading := _EPOCH_HEADING.match(message):
            context.epoch, context.epoch_has_bar, context.section = int(heading[1]), False, ""
        elif heading := _SECTION.match(message):
            self.finish()
            context.section, context.section_shape, context.block = heading[1].lower(), "", None
            if context.section.startswith("train"):
                context.training, context.section = context.section, ""
        elif heading := _SENTENCE_SECTION.match(message):
            self.finish()
            context.section = heading[1].lower() if heading[1] else f"eval {heading[2]}"
            context.section_shape, context.block = "", None
        elif _FIGURES.search(message, 0, _FIGURES_WITHIN):
            shape = _NOT_LETTERS.sub("", message[:80])[:16]
            if context.section and not self._stays_in_section(message, shape):
                context.section = ""
            if context.section:
                context.section_shape = context.section_shape or shape
            else:
                context.outer_shape = shape

    def _stays_in_section(self, message: str, shape: str) -> bool:
        """Return whether a line of figures belongs to the open section.

        A section has no mark at its end. It holds its first line of figures, and those that are like it.
        """
        context = self.context
        if not context.section_shape:
            return shape != context.outer_shape or labels.position_of(message) == labels.Position()
        is_entry = context.block is not None and len(context.block.keys) > 1
        is_alike = shape == context.section_shape or bool(context.table.columns)
        return is_entry or (is_alike and shape != context.outer_shape)

    def _add_pairs(self, text: str, layout: Layout, refusal: str) -> None:
        """Add a value for each slot of the line's layout, with its step, its rank and any reason to refuse it."""
        if not layout.slots:
            return
        position, rank = layout.counters.position(text), int(text[layout.rank]) if layout.rank else None
        settings, first = layout.settings_in(text) if layout.has_settings else (), len(self.values)
        counters, own, logger = layout.fields.read(text, self.context.epoch)
        for pair, series, asked, is_held_out, flaw, leading in layout.slots:
            number = plain_number(text[pair.number])
            if not (asked or self._is_metric(pair.name, number, has_sign=pair.has_sign)):
                continue
            why = refusal or (AMONG_SETTINGS if pair.start in settings else flaw)
            if pair.is_mean and position.batch and not position.is_last_batch:
                why = why or "only as a running mean before the last batch"
            place = position._replace(counter=None) if pair.is_mean else position
            is_total = pair.is_mean or (position.is_last_batch and is_held_out)
            step = place.step_in(self.context.epoch, of_whole_epoch=is_total)
            given = Fields(counters, own, leading, self.context.announced, logger)
            self.values.append(Value(series, number, step, rank, self._line, given, asked, why))
        if layout.has_repeats:
            self._number_repeats(first)

    def _number_repeats(self, first: int) -> None:
        """Number the values from `first` on that have the same series, as `#1 acc` and `#2 acc`."""
        places = defaultdict[tuple[str, str], list[int]](list)
        for index, value in enumerate(self.values[first:], first):
            if not value.refusal:
                places[value.asked, value.series].append(index)
        for (_, series), indexes in places.items():
            for number, index in enumerate(indexes if len(indexes) > 1 else (), 1):
                self.values[index] = self.values[index]._replace(series=f"#{number} {series}")

    def _default_qualifier(self, text: str) -> str:
        """Return the qualifier for values that have none: the section's, or `eval` for Keras's second bar in an epoch.

        It notes in the context when the epoch has had its first bar.
        """
        context = self.context
        if context.epoch is not None and is_keras_bar(text):
            if context.epoch_has_bar and not self._is_redrawn and " val_" not in text:
                return "eval"
            context.epoch_has_bar = "loss" in text
        return context.section or context.training

    def _is_metric(self, name: str, number: str, *, has_sign: bool) -> bool:
        """Return whether a name that nobody asked for counts as a metric, and remember one that has a decimal.

        A new name with a whole number counts only if `has_sign`, which says that `=` or `:` stands between the two.
        """
        known = self.context.known
        if name in known:
            return True
        if is_whole(number):
            return has_sign and not labels.is_qualifier(name)
        if len(known) < _MOST_KNOWN_NAMES:
            known.append(name)
        return True


class _Effect(NamedTuple):
    """What a line of some shape does to a context at rest."""

    is_plain: bool
    """Whether reading it changes only the context's `outer_shape`, as is so for most lines."""
    is_brief: bool
    """Whether the next line of its shape overwrites all that it does."""
    outer_shape: str
    epoch: labels.Counters | None
    """Where a training line of timm or the like gives its epoch, which the validation lines after it do not give."""


_NO_NAMES = Names(())


@by_shape
def _effect_of(shape: str) -> _Effect:
    """Return what lines of this shape do to a context, which is found by reading one into an empty context."""
    reader, start = TextReader(_NO_NAMES, after := Context(epoch=-1)), message_start(shape)
    is_brief = reader.update_context(shape) == "" and after.is_at_rest() and not (after.training or after.headings)
    is_plain = is_brief and after == Context(epoch=-1, outer_shape=after.outer_shape)
    is_nested = after.block is not None and shape[start].isspace()
    return _Effect(is_plain, is_brief and not is_nested, after.outer_shape, _batch_counters(shape))


def _batch_counters(text: str) -> labels.Counters | None:
    """Return the counters of a line that begins with `Epoch: [` or `Train: `, or None for any other."""
    start = message_start(text) if "]" in text else len(text)
    return labels.Counters(text, start) if text.startswith(("Epoch: [", "Train: "), start) else None


def is_brief(line: str) -> bool:
    """Return whether the next line of the same shape would overwrite all that this one does to a context at rest."""
    kept = (each for each in frames(line) if each[0] is not FrameKind.PASSING)
    return all(shown is FrameKind.TEXT and _effect_of(_normalize_spaces(text)).is_brief for shown, text in kept)


def _normalize_spaces(text: str) -> str:
    return text.rstrip().replace("\xa0", " ")
