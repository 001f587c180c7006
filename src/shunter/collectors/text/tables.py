"""Reads tables, with a metric in each column or in each row. Cells are parted by bars, by gaps, or as in CSV."""

import csv
import re
from typing import NamedTuple

from msgspec import Struct

from shunter.collectors.text import tags
from shunter.collectors.text.labels import is_qualifier, qualified, split_qualifier
from shunter.collectors.text.not_results import is_title
from shunter.collectors.text.pairs import NUMBER, plain_number

_BAR = re.compile(r"[|│┃║]")
_GAP = re.compile(r" {2,}|\t+")
_NUMBER = re.compile(rf"(?P<number>{NUMBER}) \ ?%? (?: \ ?(?:±|\+/-) .* )?", re.VERBOSE)
_FIGURE = re.compile(r"[-+]?\d[\w.:/%-]*(?: ?[a-zA-Z]{1,3})?|-*|None|N/A|n/a|No log|#[A-Z/0!?]+")
"""A cell that may stand among numbers: a time, a size, `3/10`, or a missing value."""
_COLUMN = re.compile(r"(?:[^\W\d][\w/.@()%' -]{0,60})?")
_NUMBERS_ONLY = re.compile(r"\d[-+\d./enaif]*+(?: ++[-+\d./enaif]++)++")
_WORDS_ONLY = re.compile(r"\w++(?: [^\W\d][\w/@-]*+)++")
_WORD = re.compile(r"[^\W\d][\w/.-]{0,60}")
_RULE = re.compile(r"[\W_]*")
_PROGRESS_BAR = re.compile(r": +\d{1,3}% ?[|━─╸].*")
_COUNT = re.compile(r"(\d{1,9})(?:/\d+|\.0)?")
_DETECTRON2 = re.compile(
    r"(?:\[[^]]{1,200}\]: )?(?:Evaluation results for (?P<dataset>\S{1,60}) in csv format:"
    r"|copypaste: (?:Task: (?P<task>\w{1,30})|(?P<cells>\S{1,1000}))"
    r"|Evaluation results for (?:bbox|segm|keypoints):|Per-category \w{1,30} AP:)\Z"
)
_STEP_COLUMNS = ("step", "iter", "iteration", "epoch", "round")
_VALUE_COLUMNS = frozenset({"", "value", "score", "result", "dataloader 0"})
_WHOLE_SET = frozenset({"all", "overall"})
_LONGEST_LINE = 1000
_MOST_LINES_BETWEEN_ROWS = 100


class Row(NamedTuple):
    """The values in one row of a table."""

    values: list[tuple[str, str]]
    """Each full name, with its number."""
    step: int | None = None
    cells: dict[str, str] | None = None
    """The cells by their columns, if the table has a metric in each column."""


class Table(Struct, omit_defaults=True):
    """The table that is being printed, if any."""

    previous: str = ""
    """The last line, if it could be a header."""
    columns: list[str] = []
    separator: str = ""
    lines_left: int = 0
    """How many more lines that are no rows may come before the table counts as ended."""
    group: str = ""
    """The prefix for indented rows, as Stable-Baselines3 prints `train/` above those that belong to it."""
    in_body: bool = False
    """Whether the last line was a row between bars, so that a row of words is not taken for a new header."""
    pasted: list[str] = []
    """The data set, the task and the header of detectron2's results, as far as they have come."""

    def header(self) -> str:
        """Return the names that the next rows may have."""
        return " ".join((self.previous, *self.columns, *self.pasted))

    def read(self, text: str) -> Row | None:
        """Update the table with the next line, and return that line's values if it is a row, or else None."""
        if match := _DETECTRON2.match(text):
            return self._read_detectron2(match)
        if self.pasted and text.startswith("|"):
            return Row([])
        self.pasted = []
        separator, cells = _cells(text)
        if len(cells) > 1 and (row := self._parse_row(text, separator, cells)):
            self.in_body = separator == "|"
            return row
        if len(cells) > 1 and all(map(_COLUMN.fullmatch, cells)):
            self._note_header(text, separator, cells)
        else:
            self.in_body = False
            is_bad_row = separator == "," and len(cells) == len(_cells(self.previous)[1])
            if not (is_bad_row or _RULE.fullmatch(text)):
                self.previous = self.group = ""
        if self.lines_left:
            self.lines_left -= 1
            if not self.lines_left:
                self.columns, self.separator = [], ""
        return None

    def _read_detectron2(self, match: re.Match[str]) -> Row:
        """Take a line of detectron2's results, and return its values.

        detectron2 prints them twice, and only the lines with `copypaste:` say of which data set they are.
        """
        if match["task"]:
            self.pasted = [*(self.pasted[:1] or [""]), match["task"]]
        elif not match["cells"]:
            self.pasted = [match["dataset"] or ""]
        elif len(self.pasted) == 2:
            self.pasted.append(match["cells"])
        elif len(self.pasted) == 3:
            label = " ".join(self.pasted[:2])
            cells = zip(self.pasted[2].split(","), match["cells"].split(","), strict=False)
            numbers = ((name, _NUMBER.fullmatch(cell)) for name, cell in cells)
            return Row([(f"{label} {name}".lstrip(), plain_number(each["number"])) for name, each in numbers if each])
        return Row([])

    def _note_header(self, text: str, separator: str, cells: list[str]) -> None:
        """Remember a row of words as a possible header, or as the prefix of a group."""
        if cells[0].endswith("/") and not cells[1]:
            self.group, self.previous, self.columns, self.separator = cells[0], "", [], ""
        elif separator != "|" or not (self.in_body or len(_cells(self.previous)[1]) == len(cells)):
            self.previous = text

    def _parse_row(self, text: str, separator: str, cells: list[str]) -> Row | None:
        """Return the values in these cells, or None if they are no row. The line before may become the header."""
        label = "" if _is_figure(cells[0]) else cells[0]
        words = [cell for cell in cells[1:] if not _is_figure(cell)]
        # Only CSV has words among its figures. Between bars or gaps those are a model's summary, or no table at all.
        if words and not (separator == "," and all(map(_WORD.fullmatch, words))):
            return None
        if not (_COLUMN.fullmatch(label) and any(map(_NUMBER.fullmatch, cells))):
            return None
        # The column of the labels may have no name, as pandas and scikit-learn print it.
        sizes = (len(cells), len(cells) - 1) if separator == " " else (len(cells),)
        header_separator, header = _cells(self.previous)
        if header_separator == separator and len(header) in sizes and len(header) > 1:
            self.columns, self.separator = [_without_stray_bracket(name) for name in header], separator
        self.previous = ""
        if separator == self.separator and len(self.columns) in sizes and not (label and self._begins_with_step()):
            self.lines_left = _MOST_LINES_BETWEEN_ROWS
            return self._row_by_columns(" ".join((label, *words)).lstrip(), cells)
        if label and separator == "|" and len(cells) == 2 and (number := _NUMBER.fullmatch(cells[1])):
            is_indented = text.lstrip()[1:].startswith("   ")
            return Row([(self.group + label if is_indented else label, plain_number(number["number"]))])
        return None

    def _begins_with_step(self) -> bool:
        return self.columns[0].lower() in _STEP_COLUMNS

    def _row_by_columns(self, label: str, cells: list[str]) -> Row:
        """Return a row's numbers, each named by the row's label and its column, and the step if a column gives one."""
        if is_title(self.columns[0] + "s") and self.columns[-1].lower() == "value":
            return Row([])
        by_column = dict(zip(self.columns, cells[-len(self.columns) :], strict=True))
        by_lower = {name.lower(): cell for name, cell in by_column.items()}
        count = next((_COUNT.fullmatch(by_lower[name]) for name in _STEP_COLUMNS if name in by_lower), None)
        if len(cells) > len(self.columns) and not count:
            label = cells[0]
        # Lightning heads a table `Test metric`, and its rows may have the names that the validation has.
        qualifier = split_qualifier(self.columns[0])[0] if label else ""
        if qualifier and not label.lower().startswith(qualifier[:3]):
            label = f"{qualifier} {label}"
        fields = {
            column: tag for column, cell in by_column.items() if cell.isdigit() and (tag := tags.field(column, cell))
        }
        values = []
        for column, cell in by_column.items():
            if column not in fields and (number := _NUMBER.fullmatch(cell)):
                values.append((" ".join((*fields.values(), _full_name(label, column))), plain_number(number["number"])))
        return Row(values, int(count[1]) if count else None, by_column)


def _cells(text: str) -> tuple[str, list[str]]:
    """Return the kind of separator, and the cells."""
    if len(text) > _LONGEST_LINE:
        return "", []
    text = (_PROGRESS_BAR.sub("", text) if "%" in text else text).strip()
    if len(cells := _BAR.split(text)) > 1:
        is_framed = not cells[0] and not cells[-1]
        return "|", [cell.strip() for cell in (cells[1:-1] if is_framed else cells)]
    if _NUMBERS_ONLY.fullmatch(text) or (text.lower().startswith(_STEP_COLUMNS) and _WORDS_ONLY.fullmatch(text)):
        return " ", text.split()
    if "  " in text or "\t" in text:
        return " ", _GAP.split(text)
    delimiter = ";" if ";" in text else ","
    if delimiter not in text or "=" in text or ": " in text or not text.isprintable():
        return "", []
    cells = [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    # With spaces both after the commas and within the cells, it is a sentence.
    return ("", []) if ", " in text and any(" " in cell for cell in cells) else (",", cells)


def _is_figure(cell: str) -> bool:
    """Return whether a cell is a number or may stand among numbers, as a time or a missing value does."""
    return bool(_NUMBER.fullmatch(cell) or _FIGURE.fullmatch(cell))


def _without_stray_bracket(name: str) -> str:
    """Return a column's name without an unmatched `)`. Ultralytics prints `Box(P  R  mAP50  mAP50-95)`."""
    return name if "(" in name else name.removesuffix(")")


def _full_name(label: str, column: str) -> str:
    """Return the name of the series in the cell with this row's label and this column."""
    if not label or label.lower() in _WHOLE_SET:
        return qualified("", column)
    if column.lower() in _VALUE_COLUMNS:
        return qualified("", label)
    return qualified("", f"{column} {label}" if is_qualifier(column) else f"{label} {column}")
