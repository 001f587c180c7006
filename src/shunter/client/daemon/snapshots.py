"""Makes snapshots: copies of the user's project, taken at submit, for a job to run in.

A snapshot is the user's own, beside the code, and the daemon knows it only as the job's directory. So nothing that
Shunter removes can take outputs with it. What is ignored, such as data, is linked and not copied.
"""

import contextlib
import glob
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from shunter.client.project import ENVIRONMENT_MARKS, FOLDER, LEFT_OUT, Project, project_root
from shunter.injob.adapters.project_copy import SNAPSHOT
from shunter.model.containers import Mount
from shunter.model.errors import ForbiddenError, InvalidInputError
from shunter.model.job import SNAPSHOT_ANNOTATION
from shunter.model.submission import Program, Submission, escape_os_text, unescape_os_text
from shunter.model.units import format_memory
from shunter.model.views import JobView

_LIST_SUFFIX = ".files"
"""The suffix of the file beside a snapshot that lists what was put into it, to tell that from its job's outputs."""
_OUTPUTS_SUFFIX = ".before"
"""The suffix of the folder beside a rerun's snapshot that holds copies of the earlier job's outputs."""
_SLACK_SECONDS = 5
"""A job's start is recorded a little after its process has started, and a file server has its own clock."""


@contextlib.contextmanager
def move_into_snapshot(
    submission: Submission, contained: Project | None, notify: Callable[[str], None]
) -> Iterator[Submission]:
    """Copy the project, and yield the submission changed to run in the copy. If it is refused, remove the copy.

    A job in containers has its project in `contained`, and is already pointed at where the copy will be mounted.
    """
    here = Path(unescape_os_text(submission.origin.directory))
    root = contained.root if contained else project_root(here)
    target = root / FOLDER / f"{submission.job.name}-{submission.job.uid[:6]}"
    with _removed_on_error(target):
        project = contained or Project(root, target, links_ignored=True)
        _write_copy(project, target)
    directory = str(target / here.relative_to(root))
    with _removed_if_refused(target):
        yield (
            _mount_snapshot(submission, project, target, directory)
            if contained
            else _redirect_submission(submission, project)
        )
    notify(_location_note(directory))


def _write_copy(project: Project, target: Path) -> None:
    """Make the snapshot's folders, files and links."""
    target.parent.mkdir(exist_ok=True)
    (target.parent / ".gitignore").write_text("*\n")
    if project.links_ignored:
        folders, links = (
            project.folders,
            {link: project.redirect_path(os.path.realpath(link)) for link in project.links},
        )
    else:
        folders, links = [*project.folders, *project.empty_folders()], dict(project.inner_links())
    names = {path: path.relative_to(project.root) for path in (*folders, *project.files, *links)}
    for folder in folders:
        (target / names[folder]).mkdir(folder.stat().st_mode & 0o777 | 0o700)
    for file in project.files:
        shutil.copy2(file, target / names[file])
    for link, place in links.items():
        (target / names[link]).symlink_to(place)
    _write_list(target, names.values())


def _mount_snapshot(submission: Submission, project: Project, copy: Path, directory: str) -> Submission:
    """Return the submission of a job in containers with the copy mounted. Its hooks run in the copy's `directory`."""
    job, containment = submission.job, submission.containment
    assert containment is not None
    return replace(
        submission,
        job=replace(
            job, annotations=job.annotations | {SNAPSHOT_ANNOTATION: directory.encode(errors="replace").decode()}
        ),
        origin=replace(submission.origin, directory=escape_os_text(directory)),
        containment=replace(containment, mounts=(Mount(str(copy), str(project.target)), *containment.mounts)),
    )


@contextlib.contextmanager
def copy_snapshot_for_rerun(job: JobView, uid: str, notify: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """Copy a job's snapshot for its rerun, without what the job made there. Yield the old and new top folders.

    `uid` is the rerun's. This also backs up the job's outputs in the project that the rerun could overwrite. If the
    block raises because the rerun is refused, the copy is removed.
    """
    if job.owner not in (None, os.geteuid()):
        raise ForbiddenError(f"job {job.name!r} runs in a snapshot, which only its owner can copy for a rerun")
    here = Path(job.annotations[SNAPSHOT_ANNOTATION])
    source = next((folder for folder in (here, *here.parents) if folder.parent.name == FOLDER), None)
    if source is None or not source.is_dir():
        raise InvalidInputError(f"the snapshot of job {job.name!r}, {here}, is gone; submit the job again")
    target = source.with_name(f"{source.name.rpartition('-')[0]}-{uid[:6]}")
    with _removed_on_error(target):
        names = _read_list(source, job.submitted_at)
        for name in names:
            _copy_entry(source, target, name)
        _write_list(target, names)
        _copy_earlier_outputs(job, target, names, notify)
    with _removed_if_refused(target):
        yield escape_os_text(str(source)), escape_os_text(str(target))
    notify(_location_note(str(target / here.relative_to(source))))


def _location_note(directory: str) -> str:
    return f"it runs in a snapshot, where its new files will be too: {os.path.relpath(directory)}"


@contextlib.contextmanager
def _removed_on_error(target: Path) -> Iterator[None]:
    """Remove a half-made snapshot if the block raises, and turn an OSError into an error for the user."""
    try:
        yield
    except BaseException as error:
        _remove(target)
        if isinstance(error, OSError):
            raise InvalidInputError(f"cannot make the snapshot: {error.filename or target}: {error.strerror}") from None
        raise


@contextlib.contextmanager
def _removed_if_refused(target: Path) -> Iterator[None]:
    """Remove the snapshot if the block raises a ValueError, which means that the job was refused."""
    try:
        yield
    except ValueError:  # After any other error the job may exist.
        _remove(target)
        raise


def _remove(target: Path) -> None:
    """Remove a snapshot, with its list of files and its copies of earlier outputs."""
    shutil.rmtree(target, ignore_errors=True)
    shutil.rmtree(f"{target}{_OUTPUTS_SUFFIX}", ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(f"{target}{_LIST_SUFFIX}")


def _write_list(target: Path, names: Iterable[Path]) -> None:
    """Record beside a snapshot which paths were put into it."""
    Path(f"{target}{_LIST_SUFFIX}").write_bytes(b"\0".join(map(os.fsencode, names)))


def _read_list(snapshot: Path, made_at: float) -> list[Path]:
    """Return the paths that were put into a snapshot, each folder before its contents.

    If the file that lists them is lost, return the paths that have not been modified since `made_at`.
    """
    with contextlib.suppress(FileNotFoundError):
        return [Path(os.fsdecode(name)) for name in Path(f"{snapshot}{_LIST_SUFFIX}").read_bytes().split(b"\0")]
    old = (path for path in snapshot.rglob("*") if path.lstat().st_mtime <= made_at)
    names = {Path(), *(path.relative_to(snapshot) for path in old)}
    return sorted(names.union(*(name.parents for name in names)))


def _copy_entry(source: Path, target: Path, name: Path) -> None:
    """Copy one file, folder or link to another snapshot. A link into the old snapshot is pointed into the new one."""
    old, new = source / name, target / name
    if old.is_symlink():
        place = old.readlink()
        new.symlink_to(target / place.relative_to(source) if place.is_relative_to(source) else place)
    elif old.is_dir():
        new.mkdir(old.stat().st_mode & 0o777)
    elif old.exists():
        shutil.copy2(old, new)


def _redirect_submission(submission: Submission, snapshot: Project) -> Submission:
    """Return the submission with its directory, arguments, variables and PYTHONPATH pointed into the snapshot."""

    def redirect(text: str) -> str:
        return escape_os_text(snapshot.redirect_path(unescape_os_text(text)))

    def redirect_within(text: str) -> str:
        return escape_os_text(snapshot.redirect_paths_in(unescape_os_text(text)))

    def redirect_program(program: Program) -> Program:
        given = (origin.environ | program.env).get("PYTHONPATH", "").split(os.pathsep)
        # Editable installs put the project's folders on the path, as does the script that submits a function.
        ours = [escape_os_text(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]
        ours = [entry for entry in ours if redirect(entry) != entry]
        # A function's job puts each of its submitter's folders that is missing from sys.path at the front, where
        # it would hide the copy. So for a function the original folders are listed too, after their copies.
        entries = filter(None, [*map(redirect, (*given, *ours)), *(ours if program.function else ())])
        path = os.pathsep.join(dict.fromkeys(entries))
        env = {name: redirect_within(value) for name, value in program.env.items()}
        if path:
            env["PYTHONPATH"] = path
        return replace(program, command=tuple(map(redirect_within, program.command)), env=env)

    origin, job, directory = submission.origin, submission.job, redirect(submission.origin.directory)
    shown = unescape_os_text(directory).encode(errors="replace").decode()
    # `uv run` would install the copy into the linked environment, where the user's own Python would then find it.
    venv = origin.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    has_venv = any(Path(folder, venv).exists() for folder in (snapshot.target, unescape_os_text(directory)))
    environ = ({"UV_NO_SYNC": "1"} if has_venv else {}) | origin.environ
    environ |= {"PWD": directory, SNAPSHOT: escape_os_text(str(snapshot.target))}
    return replace(
        submission,
        job=replace(job, annotations=job.annotations | {SNAPSHOT_ANNOTATION: shown}),
        programs={role: redirect_program(program) for role, program in submission.programs.items()},
        origin=replace(origin, directory=directory, environ=environ),
        packages=submission.packages and replace(submission.packages, file=redirect(submission.packages.file)),
    )


def _copy_earlier_outputs(job: JobView, snapshot: Path, names: Iterable[Path], notify: Callable[[str], None]) -> None:
    """Back up the files that `job` wrote through its snapshot's links, before its rerun overwrites them.

    `snapshot` is the rerun's, and holds `names`. The links must stay, since later jobs read what a rerun writes there.
    Nothing records who wrote a file, so this goes by the files' dates.
    """
    if job.started_at is None or job.ended_at is None:
        return
    first, last = job.started_at - _SLACK_SECONDS, job.ended_at + _SLACK_SECONDS
    earlier = list(snapshot.parent.glob(f"{glob.escape(snapshot.name.rpartition('-')[0])}-??????{_OUTPUTS_SUFFIX}"))
    sizes = {}
    for name, found in _linked_files(snapshot, names):
        copies = [(folder / name).stat() for folder in earlier if (folder / name).is_file()]
        # A file that was copied for an earlier rerun may hold that rerun's output now.
        is_output = copies or first <= found.st_mtime <= last or first <= found.st_ctime <= last
        if is_output and not any((it.st_size, it.st_mtime_ns) == (found.st_size, found.st_mtime_ns) for it in copies):
            sizes[name] = found.st_size
    if not sizes:
        return
    folder, size = Path(f"{snapshot}{_OUTPUTS_SUFFIX}"), sum(sizes.values())
    if size > shutil.disk_usage(snapshot).free:
        raise InvalidInputError(
            f"a rerun could overwrite the outputs of job {job.name!r}, such as {max(sizes, key=sizes.__getitem__)}, "
            f"and there is no room to copy their {format_memory(size)}; move them out of the project first"
        )
    notify(
        f"the rerun could overwrite {format_memory(size)} of earlier outputs in the project, "
        f"so they are copied to {os.path.relpath(folder)}"
    )
    for name in sizes:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(snapshot / name, folder / name)


def _linked_files(snapshot: Path, names: Iterable[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each file outside the snapshot that a job could write through one of its links."""
    for link in (snapshot / name for name in names):
        if link.is_symlink() and not link.resolve().is_relative_to(snapshot.resolve()):
            for path in _writable_files_under(link) if link.is_dir() else [link]:
                if path.is_file() and os.access(path, os.R_OK | os.W_OK):
                    yield path.relative_to(snapshot), path.stat()


def _writable_files_under(top: Path) -> Iterator[Path]:
    """Yield the files under a folder that a job may have written, skipping read-only folders and environments."""
    for folder, folders, files in os.walk(top):
        # A read-only data set or an environment may have millions of files, and has no outputs.
        if not os.access(folder, os.W_OK) or any(mark in files or mark in folders for mark in ENVIRONMENT_MARKS):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name not in LEFT_OUT]
        yield from (path for name in files if not (path := Path(folder, name)).is_symlink())
