"""Finds which of a project's files a snapshot has, by Git's ignore rules, and packs them for a job in an image."""

import contextlib
import gzip
import io
import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from shunter.model.errors import InvalidInputError
from shunter.model.text import decode_text
from shunter.model.units import format_memory

FOLDER = ".shunter"
LEFT_OUT = (FOLDER, ".git", "__pycache__")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_IGNORE_FILES = (".git/info/exclude", ".gitignore", ".shunterignore")
_PLACEHOLDERS = (".gitignore", ".gitkeep", ".keep")
_MOST_BYTES = 100 * 2**20
_MOST_ENTRIES = 20_000
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=,;'"(<>|&@])/[^\s=,;:'"()<>|&]+""")
_PLAIN_PATH = re.compile(r"[\w./+-]+")
_BLOCK_BYTES, _SAMPLE_STEP = 2**18, 61
_PACKED_TIME = 946684800
"""Every packed file has this date, so that the same files give the same archive. Wheels take none before 1980."""

_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


class Project:
    """The plan of one snapshot: which of the project's paths are copied to `target`, and which are not."""

    def __init__(self, root: Path, target: Path, *, links_ignored: bool) -> None:
        """With `links_ignored`, what is not copied is linked. Otherwise the job, which runs in an image, lacks it."""
        self.root, self.target, self.links_ignored = root, target, links_ignored
        self.folders: list[Path] = []
        self.files: list[Path] = []
        self.links: list[Path] = []
        self._sizes, self._counts = Counter[str](), Counter[str]()
        self._bytes = self._entries = 0
        with _reading():
            self._scan()
        self._copied = {*self.folders, *self.files}

    def inner_links(self) -> Iterator[tuple[Path, str]]:
        """Yield each symbolic link that leads to something that is copied, with the relative path that it needs."""
        for link in self.links:
            if link.is_symlink() and (place := Path(os.path.realpath(link))) in self._copied:
                yield link, os.path.relpath(place, link.parent)

    def empty_folders(self) -> list[Path]:
        """Return the ignored folders that have a placeholder such as .gitkeep, and so would exist in a fresh clone."""
        plain = (each for each in self.links if not each.is_symlink() and not _is_environment(each))
        return [
            each
            for each in plain
            if not each.name.startswith(".") and any(os.path.exists(each / name) for name in _PLACEHOLDERS)
        ]

    def absent_folders(self) -> list[str]:
        """Return the folders with files that a job in an image lacks, other than hidden ones and environments."""
        inner = {link for link, _ in self.inner_links()}
        shown = (each for each in self.links if each not in inner and os.path.isdir(each) and not _is_environment(each))
        named = (each for each in shown if not each.name.startswith(".") and each.suffix != ".egg-info")
        return sorted(str(each.relative_to(self.root)) for each in named if _has_files(each))

    def pack(self) -> bytes:
        """Return what a job in an image gets of the project, as a compressed tar archive."""
        packed, links = io.BytesIO(), dict(self.inner_links())
        with _reading(), tarfile.open(fileobj=packed, mode="w") as archive:
            for path in sorted({*self._copied, *links, *self.empty_folders()} - {self.root}):
                entry, data = tarfile.TarInfo(str(path.relative_to(self.root))), b""
                entry.mtime, entry.mode = _PACKED_TIME, 0o755 if path.stat().st_mode & 0o100 else 0o644
                if path in links:
                    entry.type, entry.linkname = tarfile.SYMTYPE, links[path]
                elif path.is_dir():
                    entry.type = tarfile.DIRTYPE
                else:
                    entry.size = len(data := path.read_bytes())
                archive.addfile(entry, io.BytesIO(data))
        plain = packed.getbuffer()
        return b"".join(_compress(plain[start : start + _BLOCK_BYTES]) for start in range(0, len(plain), _BLOCK_BYTES))

    def redirect_paths_in(self, text: str) -> str:
        """Return a word with each absolute path in it replaced by its copy's, as in `--config=/project/a.yaml`."""

        def copy(found: re.Match[str]) -> str:
            place = self.redirect_path(found[0])
            if place == found[0] or not _PLAIN_PATH.fullmatch(place):  # A shell could misread other characters.
                return found[0]
            return place + "/" if found[0].endswith("/") else place

        whole = self.redirect_path(text)
        return whole if whole != text else _ABSOLUTE_PATH.sub(copy, text)

    def redirect_path(self, text: str) -> str:
        """Return the path of the copy if this is the absolute path of something copied, or else the text itself."""
        path = Path(os.path.realpath(text)) if os.path.isabs(text) else None
        return str(self.copy_path(path)) if path and path in self._copied else text

    def copy_path(self, path: Path) -> Path:
        """Return where a path of the project lies in the snapshot."""
        return self.target / path.relative_to(self.root)

    def _scan(self) -> None:
        """Walk the project, and sort its paths into folders, files to copy, and paths to link."""
        waiting: list[tuple[Path, _Rules]] = [(self.root, ())]
        while waiting:
            folder, rules = waiting.pop()
            self.folders.append(folder)
            rules += _read_ignore_rules(folder)
            for path in (path for path in folder.iterdir() if path.name not in LEFT_OUT):
                size = 0
                if _should_link(path, rules):
                    self.links.append(path)
                elif path.is_dir():
                    waiting.append((path, rules))
                else:
                    self.files.append(path)
                    size = path.stat().st_size
                self._count(path, size)

    def _count(self, path: Path, size: int) -> None:
        """Add a path to the totals, and raise if the snapshot would be too large."""
        top = path.relative_to(self.root).parts[0]
        self._sizes[top] += size
        self._counts[top] += 1
        self._bytes, self._entries = self._bytes + size, self._entries + 1
        if self._bytes > _MOST_BYTES:
            limit, ((most, _),) = format_memory(_MOST_BYTES), self._sizes.most_common(1)
        elif self._entries > _MOST_ENTRIES:
            limit, ((most, _),) = f"{_MOST_ENTRIES} files", self._counts.most_common(1)
        else:
            return
        fate = "they are linked instead of copied" if self.links_ignored else "they are left out"
        raise InvalidInputError(
            f"a snapshot of {self.root} would be over {limit}, above all for {most!r}; "
            f"list data and outputs in .gitignore or .shunterignore, and {fate}"
        )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Turn a file that cannot be read into an error for the user."""
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"cannot make the snapshot: {error.filename}: {error.strerror}") from None


def _compress(block: memoryview) -> bytes:
    """Return a block as one member of a gzip file. Images and weights do not shrink, and trying is slow."""
    sample = block[::_SAMPLE_STEP].tobytes()
    shrinks = len(gzip.compress(sample, 1)) < 0.9 * len(sample)
    return gzip.compress(block, int(shrinks), mtime=0)


def _is_environment(path: Path) -> bool:
    return any(os.path.exists(path / mark) for mark in ENVIRONMENT_MARKS)


def _has_files(folder: Path) -> bool:
    """Tell whether a folder holds more than placeholders. One that cannot be read may."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(each.name not in _PLACEHOLDERS for each in entries)
    return True


def project_root(here: Path) -> Path:
    """Return the folder to copy: the repository's top, so that `../lib` is there too.

    It is `here` itself outside a repository, or if a snapshot of the top would leave `here` out.
    """
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    folder, rules = root, _Rules()
    for name in here.relative_to(root).parts:
        rules, folder = rules + _read_ignore_rules(folder), folder / name
        if name in LEFT_OUT or _should_link(folder, rules):
            return here
    return root


def _read_ignore_rules(folder: Path) -> _Rules:
    """Read the .gitignore, .shunterignore and Git's exclude file of one folder."""
    rules = []
    for name in _IGNORE_FILES:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            lines = decode_text((folder / name).read_bytes(), folder / name).splitlines()
            rules.append((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))))
    return tuple(rules)


def _is_pattern(line: str) -> bool:
    """Tell whether a line of an ignore file is a valid pattern. Git skips one that is not."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _should_link(path: Path, rules: _Rules) -> bool:
    """Tell whether a path is linked rather than copied: it is ignored, an environment, a link or a special file."""
    if path.is_symlink() or not ((is_folder := path.is_dir()) or path.is_file()):
        return True
    if (ignored := _is_ignored(path, rules, is_folder)) or not is_folder:
        return bool(ignored)
    # An environment works only where it was made.
    return (ignored is None and _is_environment(path)) or _is_kept_empty(path, rules + _read_ignore_rules(path))


def _is_kept_empty(folder: Path, rules: _Rules) -> bool:
    """Tell whether the rules ignore new files in a folder, and all that it holds now but a placeholder.

    That is so with `data/*` and `!data/.gitkeep`.
    """
    entries = (path for path in folder.iterdir() if path.name not in _PLACEHOLDERS)
    ignores_new_files = bool(_is_ignored(folder / "any new file", rules, False))
    return ignores_new_files and all(_is_ignored(path, rules, path.is_dir()) for path in entries)


def _is_ignored(path: Path, rules: _Rules, is_folder: bool) -> bool | None:
    """Tell whether the rules ignore a path, or return None if no rule matches it."""
    for folder, spec in reversed(rules):
        # With RE2 installed, pathspec takes only valid Unicode.
        name = os.fsencode(path.relative_to(folder)).decode(errors="replace")
        ignored = spec.check_file(f"{name}/" if is_folder else name).include
        if ignored is not None:
            return ignored
    return None
