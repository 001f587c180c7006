"""Puts a copy of a job's files in place as `cp -r` would, and only once all of them have arrived."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from shunter.injob.pod.files import walk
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
    except OSError as error:
        raise InvalidInputError(
            f"cannot copy to {local}: {error.filename2 or error.filename or local}: {error.strerror}"
        ) from None
    return target


def copy_here(source: Path, target: Path) -> None:
    """Copy a file or a folder of this machine, by the rules by which one is fetched from a pod."""
    for path, name, link in walk(str(source), str(target)):
        if link:
            os.symlink(link, name)
        elif os.path.isdir(path):
            os.mkdir(name)
        else:
            shutil.copy2(path, name)


def _move(source: Path, target: Path) -> None:
    """Move a file or a folder into place. A folder that is there already keeps its other files."""
    if source.is_dir() and not source.is_symlink() and target.is_dir():
        for each in source.iterdir():
            _move(each, target / each.name)
    else:
        os.replace(source, target)
