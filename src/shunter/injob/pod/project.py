"""Unpacks a job's snapshot in its pod. The archive is a file on a volume claim, or numbered parts from Secrets."""

from __future__ import annotations

import fcntl
import hashlib
import io
import os
import tarfile
import time

from shunter.injob.pod import ARCHIVE_FOLDER, PROJECT_FOLDER

_UPLOAD_SECONDS = 900
"""How long the pod waits for the client's upload, whose own pod may have to pull the image first."""


def unpack(digest: str, covered: list[str]) -> None:
    """Unpack the archive with this digest, unless another process of the pod has. Exit if it is missing or damaged.

    `covered` are the paths at which volumes are mounted. Nothing is written into those.
    """
    with open(os.path.join(PROJECT_FOLDER, ".shunter"), "a+b") as done:
        fcntl.flock(done, fcntl.LOCK_EX)
        if os.fstat(done.fileno()).st_size:
            return
        data = _read_archive(digest)
        if not hashlib.sha256(data).hexdigest().startswith(digest):
            raise SystemExit("shunter: the job's snapshot has been changed since it was sent; submit the job again")
        prefixes = tuple(os.path.join(path, "") for path in covered)
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            archive.extraction_filter = lambda member, _: member  # Its digest shows that it is the client's own.
            members = (each for each in archive if not f"{PROJECT_FOLDER}/{each.name}/".startswith(prefixes))
            archive.extractall(PROJECT_FOLDER, members)
        done.write(digest.encode())


def _read_archive(digest: str) -> bytes:
    """Return the archive's bytes, once its files are there."""
    deadline = time.monotonic() + _UPLOAD_SECONDS
    # The folder is listed, since an NFS client would go on believing for a while that a name is absent.
    while not (names := sorted(name for name in os.listdir(ARCHIVE_FOLDER) if name.startswith(digest))):
        if time.monotonic() > deadline:
            raise SystemExit("shunter: the job's snapshot has not arrived on its claim; submit the job again")
        time.sleep(0.05)
    parts = []
    for name in names:
        with open(os.path.join(ARCHIVE_FOLDER, name), "rb") as file:
            parts.append(file.read())
    return b"".join(parts)
