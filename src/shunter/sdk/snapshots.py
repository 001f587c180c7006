"""A copy of the project, made at submit, for the job to run in.

It is the user's own, beside the code, and the daemon knows it only as the job's directory. So nothing that Shunter
removes can take outputs with it. What is ignored, such as data, is linked and not copied.
"""

import contextlib
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace
from pathspec import GitIgnoreSpec

from shunter.model.errors import InvalidInputError
from shunter.model.job import SNAPSHOT_ANNOTATION
from shunter.model.submission import Program, Submission, escape_os_text, unescape_os_text
from shunter.model.text import decode_text
from shunter.model.units import format_memory

_FOLDER = ".shunter"
_LEFT_OUT = (_FOLDER, ".git", "__pycache__")
_IGNORE_FILES = (".git/info/exclude", ".gitignore", ".shunterignore")
_PLACEHOLDERS = (".gitignore", ".gitkeep", ".keep")
_MOST_BYTES = 100 * 2**20
_MOST_ENTRIES = 20_000
_FIX = "list data and outputs in .gitignore or .shunterignore, and they are linked instead of copied"

_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


@contextlib.contextmanager
def in_snapshot(submission: Submission, notify: Callable[[str], None]) -> Iterator[Submission]:
    here = Path(unescape_os_text(submission.origin.directory))
    root = _root_of(here)
    target = root / _FOLDER / f"{submission.job.name}-{submission.job.uid[:6]}"
    try:
        snapshot = _Snapshot(root, target)
        snapshot.write()
    except BaseException as error:
        shutil.rmtree(target, ignore_errors=True)
        if isinstance(error, OSError):
            raise InvalidInputError(f"cannot make the snapshot: {error.filename or target}: {error.strerror}") from None
        raise
    try:
        yield _moved(submission, snapshot)
    except ValueError:  # Refused. After any other error the job may exist.
        shutil.rmtree(target, ignore_errors=True)
        raise
    notify(f"it runs in a snapshot, where its new files will be too: {os.path.relpath(snapshot.place_of(str(here)))}")


class _Snapshot:
    def __init__(self, root: Path, target: Path) -> None:
        self._root, self._target = root, target
        self._folders: list[Path] = []
        self._files: list[Path] = []
        self._links: list[Path] = []
        self._sizes, self._counts = Counter[str](), Counter[str]()
        self._bytes = self._entries = 0
        self._survey()
        self._copied = {*self._folders, *self._files}

    def write(self) -> None:
        self._target.parent.mkdir(exist_ok=True)
        (self._target.parent / ".gitignore").write_text("*\n")
        for folder in self._folders:
            self._inside(folder).mkdir(folder.stat().st_mode & 0o777 | 0o700)
        for file in self._files:
            shutil.copy2(file, self._inside(file))
        for link in self._links:
            self._inside(link).symlink_to(self.place_of(os.path.realpath(link)))

    def place_of(self, text: str) -> str:
        """The copy, if this is the absolute path of something that was copied."""
        path = Path(os.path.realpath(text)) if os.path.isabs(text) else None
        return str(self._inside(path)) if path and path in self._copied else text

    def _inside(self, path: Path) -> Path:
        return self._target / path.relative_to(self._root)

    def _survey(self) -> None:
        waiting: list[tuple[Path, _Rules]] = [(self._root, ())]
        while waiting:
            folder, rules = waiting.pop()
            self._folders.append(folder)
            rules += _rules_in(folder)
            for path in (path for path in folder.iterdir() if path.name not in _LEFT_OUT):
                size = 0
                if _is_linked(path, rules):
                    self._links.append(path)
                elif path.is_dir():
                    waiting.append((path, rules))
                else:
                    self._files.append(path)
                    size = path.stat().st_size
                self._count(path, size)

    def _count(self, path: Path, size: int) -> None:
        top = path.relative_to(self._root).parts[0]
        self._sizes[top] += size
        self._counts[top] += 1
        self._bytes, self._entries = self._bytes + size, self._entries + 1
        if self._bytes > _MOST_BYTES:
            limit, ((most, _),) = format_memory(_MOST_BYTES), self._sizes.most_common(1)
        elif self._entries > _MOST_ENTRIES:
            limit, ((most, _),) = f"{_MOST_ENTRIES} files", self._counts.most_common(1)
        else:
            return
        raise InvalidInputError(f"a snapshot of {self._root} would be over {limit}, above all for {most!r}; {_FIX}")


def _root_of(here: Path) -> Path:
    """The repository's top, so that `../lib` is there too; but not from a folder that its snapshot would lack."""
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    folder, rules = root, _Rules()
    for name in here.relative_to(root).parts:
        rules, folder = rules + _rules_in(folder), folder / name
        if name in _LEFT_OUT or _is_linked(folder, rules):
            return here
    return root


def _rules_in(folder: Path) -> _Rules:
    rules = []
    for name in _IGNORE_FILES:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            lines = decode_text((folder / name).read_bytes()).splitlines()
            rules.append((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))))
    return tuple(rules)


def _is_pattern(line: str) -> bool:
    """Git skips a line that is none."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_linked(path: Path, rules: _Rules) -> bool:
    if path.is_symlink() or not ((is_folder := path.is_dir()) or path.is_file()):
        return True
    if (ignored := _is_ignored(path, rules, is_folder)) or not is_folder:
        return bool(ignored)
    # An environment works only where it was made.
    is_environment = ignored is None and any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
    return is_environment or _is_kept_empty(path, rules + _rules_in(path))


def _is_kept_empty(folder: Path, rules: _Rules) -> bool:
    """`data/*` with `!data/.gitkeep` is how Git is made to have an ignored folder."""
    entries = (path for path in folder.iterdir() if path.name not in _PLACEHOLDERS)
    return bool(_is_ignored(folder / "any new file", rules, False)) and all(
        _is_ignored(path, rules, path.is_dir()) for path in entries
    )


def _is_ignored(path: Path, rules: _Rules, is_folder: bool) -> bool | None:
    """None if no rule speaks of it."""
    for folder, spec in reversed(rules):
        # With RE2 installed, pathspec takes only valid Unicode.
        name = os.fsencode(path.relative_to(folder)).decode(errors="replace")
        ignored = spec.check_file(name + "/" * is_folder).include
        if ignored is not None:
            return ignored
    return None


def _moved(submission: Submission, snapshot: _Snapshot) -> Submission:
    def moved(text: str) -> str:
        return escape_os_text(snapshot.place_of(unescape_os_text(text)))

    def moved_program(program: Program) -> Program:
        given = (origin.environ | program.env).get("PYTHONPATH", "").split(os.pathsep)
        # Editable installs put the project's folders on the path, as does the script that submits a function.
        ours = [escape_os_text(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]
        ours = [entry for entry in ours if moved(entry) != entry]
        # A function puts those of its submitter's folders first that are not on the path yet, so they come last here.
        entries = filter(None, [*map(moved, (*given, *ours)), *(ours if program.function else ())])
        path = os.pathsep.join(dict.fromkeys(entries))
        env = program.env | ({"PYTHONPATH": path} if path else {})
        return replace(program, command=tuple(map(moved, program.command)), env=env)

    origin, job, directory = submission.origin, submission.job, moved(submission.origin.directory)
    shown = unescape_os_text(directory).encode(errors="replace").decode()
    return replace(
        submission,
        job=replace(job, annotations=job.annotations | {SNAPSHOT_ANNOTATION: shown}),
        programs={role: moved_program(program) for role, program in submission.programs.items()},
        origin=replace(origin, directory=directory, environ=origin.environ | {"PWD": directory}),
    )
