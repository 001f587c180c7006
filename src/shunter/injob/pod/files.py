"""The script through which a client stores, fetches and removes files on a job's volumes.

It is run by `python3 -c` in a pod that mounts them, so it imports only the standard library. The first line of its
input is a JSON object that names a function and its arguments.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
import tarfile
import time
from collections.abc import Iterator

_UNREAD_SECONDS = 600
_UNUSED_SECONDS = 3600
"""A newer archive is never swept, since its job may have been made after the client listed the jobs."""


def store(folder: str, name: str, size: int, in_use: list[str] | None) -> None:
    """Write the next `size` bytes of the input to a file. If `in_use` is known, remove other old files."""
    os.makedirs(folder, exist_ok=True)
    signal.alarm(_UNREAD_SECONDS + size // 10_000)  # Its client may have died.
    data, unfinished = sys.stdin.buffer.read(size), os.path.join(folder, "." + os.urandom(8).hex())
    if len(data) < size:
        raise SystemExit("the upload broke off")
    try:
        with open(unfinished, "wb") as file:
            file.write(data)
        os.chmod(unfinished, 0o644)
        os.replace(unfinished, os.path.join(folder, name))
    finally:
        remove([unfinished])
    for entry in os.scandir(folder) if in_use is not None else ():
        with contextlib.suppress(OSError):
            if entry.name not in (in_use or ()) and entry.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                os.unlink(entry.path)


def fetch(path: str) -> None:
    """Write a file or a folder to the output, as a tar archive whose top is `top`."""
    os.stat(path)
    with tarfile.open(fileobj=_Output(), mode="w|", bufsize=2**20, dereference=True) as archive:  # type: ignore[call-overload]
        for source, name, link in walk(path, "top"):
            if link:
                entry = tarfile.TarInfo(name)
                entry.type, entry.linkname = tarfile.SYMTYPE, link
                archive.addfile(entry)
            else:
                archive.add(source, name, recursive=False)
    sys.stdout.buffer.flush()


def walk(path: str, name: str, copied: dict[str, str] | None = None) -> Iterator[tuple[str, str, str]]:
    """Yield what a copy of a file or a folder holds, each as its real path, its name in the copy, and any link's text.

    A link into what is copied stays a link, and one that leads out is followed. Special files, and links that lead
    nowhere, are left out. `copied` has the name of the top and of each folder that a link led to, by its real path.
    """
    real, is_top = os.path.realpath(path), copied is None
    if not (os.path.isfile(real) or os.path.isdir(real)):
        return
    copied = {real: name} if copied is None else copied
    if os.path.islink(path) and not is_top:
        for top, its_name in copied.items():
            if os.path.commonpath([top, real]) == top:
                inside = os.path.join(its_name, os.path.relpath(real, top))
                yield real, name, os.path.relpath(inside, os.path.dirname(name))
                return
        copied[real] = name
    yield real, name, ""
    for each in sorted(os.listdir(real)) if os.path.isdir(real) else ():
        yield from walk(os.path.join(real, each), f"{name}/{each}", copied)


class _Output:
    """The standard output, which ends this process if the client has stopped reading. The pod can then end too."""

    def write(self, data: bytes) -> None:
        signal.alarm(_UNREAD_SECONDS)
        sys.stdout.buffer.write(data)


def remove(paths: list[str]) -> None:
    """Remove these files and folders, if they are there."""
    for path in filter(os.path.lexists, paths):
        shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)


if __name__ == "__main__":
    asked = json.loads(sys.stdin.buffer.readline())
    try:
        globals()[asked.pop("call")](**asked)
    except OSError as error:
        raise SystemExit(f"{error.filename or 'the volume'}: {error.strerror}") from None
