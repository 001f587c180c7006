"""Looks at a command before it is submitted."""

import os
import re
import shutil
from collections.abc import Sequence

from shunter.model.errors import InvalidInputError

_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed")
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
_LAUNCHER_IN_SCRIPT = r"(?m)^[^#\n]*(?<![\w.-])(torchrun|torch\.distributed\.(run|launch)|accelerate launch)(?![\w.-])"
_SCRIPT_BYTES = 2**16


def check_program(program: str, search_path: str) -> None:
    found = shutil.which(program, path=search_path)
    if found is not None:
        _check_interpreter(program, _head(found))
    elif os.path.isdir(program):
        raise InvalidInputError(f"{program!r} is a folder; name the program to run")
    elif os.path.exists(program) and program.endswith(".py"):
        raise InvalidInputError(f"{program!r} is not a program; run it with Python: python {program}")
    elif os.path.exists(program):
        fix = f"write ./{program}" if os.access(program, os.X_OK) else f"run `chmod +x {program}`"
        raise InvalidInputError(f"{program!r} is not a program on PATH or an executable path; {fix}")
    elif " " in program.strip():
        raise InvalidInputError(f"program {program!r} was not found; drop the quotes, or use sh -c '...'")
    else:
        where = "does not exist" if os.sep in program else "was not found on PATH"
        raise InvalidInputError(f"program {program!r} {where}; check its spelling, or install it")


def has_own_launcher(command: Sequence[str]) -> bool:
    """Whether the command runs torchrun or its like: directly, behind `env` or `uv run`, or in a shell."""
    for index, word in enumerate(command):
        name = os.path.basename(word)
        if name in _LAUNCHERS:
            return True
        if name in _SHELLS:
            script = next((later for later in command[index + 1 :] if not later.startswith("-")), "")
            return re.search(_LAUNCHER_IN_SCRIPT, _head(script) or script) is not None
        if name.endswith(".py") or word == "-c" or (index > 0 and command[index - 1] == "-m"):
            return False
        if index == 0 and re.match(r"#!.*\b\w{0,2}sh\b", text := _head(word)):
            return re.search(_LAUNCHER_IN_SCRIPT, text) is not None
    return False


def _check_interpreter(program: str, head: str) -> None:
    if head.startswith("#!") and head.partition("\n")[0].endswith("\r"):
        raise InvalidInputError(f"{program!r} has Windows line endings, which break its #! line; save it with LF")


def _head(path: str) -> str:
    try:
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as file:
            return file.read(_SCRIPT_BYTES).decode(errors="replace")
    except OSError:
        return ""
