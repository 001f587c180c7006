"""The script through which a client stores, fetches and removes files on a job's volumes.

It is run by `python3 -c` in a pod that mounts them, so it imports only the standard library. The first line of its
input is a JSON object that names a function and its arguments.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tarfile
import time

_UNUSED_SECONDS = 3600
"""A newer archive is never swept, since its job may have been made after the client listed the jobs."""


def store(folder: str, name: str, size: int, in_use: list[str] | None) -> None:
    """Write the next `size` bytes of the input to a file. If `in_use` is known, remove other old files."""
    os.makedirs(folder, exist_ok=True)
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
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=2**20, dereference=True) as archive:
        _add(archive, path, "top")


def _add(archive: tarfile.TarFile, path: str, name: str) -> None:
    """Add a file, or a folder with all that it holds. Links are followed, and one that leads nowhere is left out."""
    if os.path.isfile(path) or os.path.isdir(path):
        archive.add(path, name, recursive=False)
    for each in sorted(os.listdir(path)) if os.path.isdir(path) else ():
        _add(archive, os.path.join(path, each), f"{name}/{each}")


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
