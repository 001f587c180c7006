"""The step `setup`: finds or builds the environment that holds a job's extra packages.

The environment is a layer over this interpreter's own packages, so what is already installed (PyTorch, say)
is not installed again. It is cached under a digest of everything that decides its contents.
"""

import fcntl
import hashlib
import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
import time
import venv
from pathlib import Path
from urllib.parse import unquote

from shunter.injob import tracing

_BUILD_PRODUCTS = ("build", "dist", "__pycache__")


def main(request_file: str) -> None:
    """Find or build the environment that the request asks for, and point the request's link at it."""
    request = json.loads(Path(request_file).read_text())
    requirements, index_urls = request["requirements"], request["index_urls"]
    base, files = _site_folders(), list(filter(None, [request.get("file")]))
    listed = [line for file in files for line in _lines_of(Path(file), set())]
    target = Path(request["cache"], _digest([*requirements, *listed], index_urls, base))
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        complete = target / ".complete"
        if complete.exists():
            print(f"Using the cached environment {target}")
        else:
            started = time.time()
            # Built where it will stay, because installed scripts hold its path.
            shutil.rmtree(target, ignore_errors=True)
            exit_code = _build(
                target, base, [*(f"--requirement={file}" for file in files), "--", *requirements], index_urls
            )
            tracing.record_own_span("install packages", started, "the installer failed" if exit_code else "")
            if exit_code:
                shutil.rmtree(target, ignore_errors=True)
                raise SystemExit(exit_code)
        complete.touch()
    link = Path(request["link"])
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _build(target: Path, base: list[str], arguments: list[str], index_urls: list[str]) -> int:
    """Create a virtual environment over the `base` folders, install into it, and return the installer's exit code."""
    print(f"Building the environment {target}")
    has_pip = importlib.util.find_spec("pip") is not None
    uv = None if has_pip else shutil.which("uv")
    try:
        venv.create(target, symlinks=True, with_pip=not has_pip and not uv)
    except (subprocess.CalledProcessError, SystemExit):
        print("shunter: this Python has neither pip nor uv; install one, or add `--requirements none`")
        return 1
    packages = next(target.glob("lib/*/site-packages"))
    (packages / "_shunter_base.pth").write_text(
        "".join(f"import site; site.addsitedir({folder!a})\n" for folder in base)
    )
    python = str(target / "bin" / "python")
    command = [uv, "pip", "install", "--python", python] if uv else [python, "-m", "pip", "install"]
    environ = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_USER": "0", "PIP_NO_INPUT": "1"}
    if index_urls:
        # Not as arguments, which every user of the machine can read: a URL may hold a password.
        for tool in ("PIP", "UV"):
            environ[f"{tool}_INDEX_URL"] = index_urls[0]
            environ[f"{tool}_EXTRA_INDEX_URL"] = " ".join(index_urls[1:])
    return subprocess.run([*command, *arguments], env=environ, check=False).returncode


def _lines_of(file: Path, seen: set[Path]) -> list[str]:
    """Return the lines of a requirements file and of those that it includes, for the cache's key. pip reads it."""
    if file.resolve() in seen or not file.is_file():
        return []
    seen.add(file.resolve())
    lines = [line.strip() for line in file.read_text("utf-8", "backslashreplace").replace("\0", "").splitlines()]
    matches = (re.match(r"(?:-[rc]|--requirement|--constraint)[ =]*(\S+)", line) for line in lines)
    included = [line for match in matches if match for line in _lines_of(file.parent / match[1], seen)]
    return [re.sub(r"^(-e|--editable)[ =]*", "", line) for line in (*lines, *included)]


def _site_folders() -> list[str]:
    """Return this interpreter's site-packages folders, in the order of `sys.path`."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [folder for folder in sys.path if folder in known and os.path.isdir(folder)]


def _digest(requirements: list[str], index_urls: list[str], base: list[str]) -> str:
    """Return the cache key of an environment: a hash of the interpreter, its packages, and what is to be installed."""
    installed = sorted(name for folder in base for name in os.listdir(folder) if name.endswith("-info"))
    wanted = sorted({(requirement, _local_digest(requirement)) for requirement in requirements})
    sources = [os.environ.get(f"PIP_{name}") for name in ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")]
    key = [sys.prefix, sys.version, installed, wanted, index_urls, sources]
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]


def _local_digest(requirement: str) -> str:
    """Return a hash of the wheel or project folder that a requirement names, so that a change is installed.

    It is empty for a requirement from an index.
    """
    location = unquote(requirement.partition("file://")[2]) or requirement
    path = Path(location if os.path.exists(location) else location.partition("[")[0])
    if not os.path.exists(path) or not ("/" in location or location.startswith(".") or path.is_file()):
        return ""
    if path.is_file():
        return hashlib.sha256(path.read_bytes()).hexdigest()
    digest = hashlib.sha256(os.fsencode(path.resolve()))
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not _is_incidental(name))
        for file in (Path(folder, name) for name in sorted(names)):
            if file.is_file():
                facts = file.stat()
                digest.update(os.fsencode(f"{file}:{facts.st_size}:{facts.st_mtime_ns}"))
    return digest.hexdigest()


def _is_incidental(folder: str) -> bool:
    """Tell whether a project's subfolder is hidden or holds build products."""
    return folder.startswith(".") or folder.endswith(".egg-info") or folder in _BUILD_PRODUCTS
