"""Puts a copy of a job's files in place as `cp -r` would, and only once all of them have arrived."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from shunter.model.errors import InvalidInputError


def copy_to(local: str, path: str, fetch: Callable[[Path], None]) -> Path:
    """Have `fetch` make a copy of the job's `path` where it is told, move that to `local`, and return where it is.

    If `local` is a folder, the copy goes into it. A `path` that ends in `.`, or is empty, stands for what it holds.
    """
    target, name = Path(local), posixpath.basename(path.rstrip("/"))
    try:
        if local.endswith("/"):
            target.mkdir(parents=True, exist_ok=True)
        if target.is_dir() and name not in ("", ".", ".."):
            target /= name
        if not (near := target if target.is_dir() else target.parent).is_dir():
            raise InvalidInputError(f"cannot copy to {local}, since there is no folder {near}")
        with tempfile.TemporaryDirectory(prefix=".shunter-", dir=near) as staging:
            fetch(copy := Path(staging, "copy"))
            _move(copy, target)
    except shutil.Error as error:
        raise InvalidInputError(f"cannot copy {path}: {error.args[0][0][2]}") from None
    except OSError as error:
        raise InvalidInputError(
            f"cannot copy to {local}: {error.filename2 or error.filename or local}: {error.strerror}"
        ) from None
    return target


def _move(source: Path, target: Path) -> None:
    """Move a file or a folder into place. A folder that is there already keeps its other files."""
    if source.is_dir() and not source.is_symlink() and target.is_dir():
        for each in source.iterdir():
            _move(each, target / each.name)
    else:
        os.replace(source, target)
