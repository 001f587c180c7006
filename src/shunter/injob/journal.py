"""Files of JSON lines, through which a job leaves word for a daemon that may not be running."""

from __future__ import annotations

import os


def append(variable: str, record: dict[str, object]) -> bool:
    """Add a line to the file that the variable names. False outside a job, or if it cannot be written."""
    path = os.environ.get(variable)
    if not path:
        return False
    import json

    text = json.dumps(record, separators=(",", ":"), ensure_ascii=False, default=str)
    # The leading newline ends any line that a full disk or a kill cut short.
    line = f"\n{text}\n".encode(errors="replace")
    try:
        # One write in append mode, so that the lines of several processes never mix.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            return os.write(descriptor, line) == len(line)
        finally:
            os.close(descriptor)
    except OSError:
        return False


def json_number(number: float) -> float | str:
    """JSON has no NaN or infinity."""
    if number != number:
        return "NaN"
    if abs(number) == float("inf"):
        return "Infinity" if number > 0 else "-Infinity"
    return number
