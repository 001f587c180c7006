"""Prints for people and for scripts. Data goes to standard output, and remarks to standard error."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import click
import msgspec

_COLOUR_OF_STATE = {
    "Queued": "yellow",
    "Starting": "cyan",
    "Running": "cyan",
    "Suspended": "magenta",
    "Complete": "green",
    "Succeeded": "green",
    "Failed": "red",
    "MetricsUnavailable": "red",
    "Cordoned": "yellow",
    "Unhealthy": "red",
    "NotReady": "red",
}
_GAP = "  "
_NARROWEST_LAST_COLUMN = 20


def say(message: str) -> None:
    """Print a remark on standard error, after `shunter:`."""
    click.echo(f"shunter: {printable(message)}", err=True)


@contextlib.contextmanager
def unwinding_on_interrupt() -> Iterator[None]:
    """Have Ctrl-C leave the block by an exception, so that it can clear up, and only then exit."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is exit_interrupted:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        exit_interrupted()
    finally:
        signal.signal(signal.SIGINT, previous)


def exit_interrupted(*_: object) -> NoReturn:
    """Exit as a program does after Ctrl-C, at once and with no clean-up.

    In the foreground of a terminal it dies of SIGINT, since only that makes a shell stop its loop or script. Elsewhere
    it exits with 130.
    """
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp() and os.getsid(0) != os.getpid():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
    os._exit(128 + signal.SIGINT)


def print_json(value: object) -> None:
    write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_explanation(explanation: object, as_json: bool) -> None:
    """Print the answer of `why`, as JSON or as text."""
    if as_json:
        print_json(explanation)
    else:
        print(*map(printable, str(explanation).split("\n")), sep="\n")


def write_bytes(data: bytes, *, to_stderr: bool = False) -> None:
    """Write all of `data` to standard output or standard error, and flush it."""
    stream = sys.stderr if to_stderr else sys.stdout
    # Under PYTHONUNBUFFERED the stream is raw, and may take only a part.
    rest = memoryview(data)
    while rest:
        rest = rest[stream.buffer.write(rest) or 0 :]
    stream.buffer.flush()


def printable(text: str) -> str:
    """Return users' text on one line, with every character that a terminal would obey escaped."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def paint(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    """Return the text in this colour, if standard output is a terminal and NO_COLOR is not set."""
    if (colour or bold) and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return click.style(text, fg=colour, bold=bold or None)
    return text


def paint_state(text: str) -> str:
    """Return the name of a state in that state's colour."""
    return paint(text, _COLOUR_OF_STATE.get(text.strip()))


def terminal_width() -> int | None:
    """Return the terminal's width, or None if the output goes elsewhere and nothing should be cut."""
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or None
    except (OSError, ValueError):
        return None


def shorten(text: str, length: int) -> str:
    """Return the text cut to `length` characters, with dots at the end if it was longer."""
    return text if len(text) <= length else text[: length - 3] + "..."


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], *, skip_empty: bool = False) -> None:
    """Print rows under their headings. With `skip_empty`, columns with no value are left out.

    The last column is cut to fit the terminal. A column headed STATE is coloured.
    """
    if skip_empty and rows:
        kept = [column for column in range(len(headings)) if any(row[column] not in (None, "", " ") for row in rows)]
        headings, rows = [headings[column] for column in kept], [[row[column] for column in kept] for row in rows]
    cells = [
        list(map(printable, headings)),
        *([printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings) - 1)]
    room = max((terminal_width() or sys.maxsize) - sum(widths) - len(_GAP) * len(widths), _NARROWEST_LAST_COLUMN)
    lines = []
    for row in cells:
        padded = [cell.ljust(size) for cell, size in zip(row, widths, strict=False)] + [shorten(row[-1], room)]
        if "STATE" in headings:
            padded[headings.index("STATE")] = paint_state(padded[headings.index("STATE")])
        lines.append(_GAP.join(padded))
    print(paint(lines[0], bold=True), *lines[1:], sep="\n")


def print_fields(fields: Sequence[tuple[str, object]]) -> None:
    """Print labelled values, one to a line, without those that are None or empty."""
    shown = [(f"{label}:", printable(str(value))) for label, value in fields if value not in (None, "")]
    size = max(len(label) for label, _ in shown)
    for label, value in shown:
        print(f"{label:{size}}{_GAP}{paint_state(value) if label == 'State:' else value}")


def format_metric(value: float | str) -> str:
    """Return a metric's value as text, with a number to six digits."""
    return value if isinstance(value, str) else f"{value:.6g}"
