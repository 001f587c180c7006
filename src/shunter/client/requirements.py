"""Finds the packages that a job needs, in a requirements file or a pyproject.toml."""

import dataclasses
import os
import re
from pathlib import Path

from shunter.client.request import NONE, JobRequest
from shunter.model.errors import InvalidInputError
from shunter.model.text import decode_text

_USUAL_FILES = ("requirements.txt", "pyproject.toml")


def with_requirements(request: JobRequest, *, in_image: bool) -> JobRequest:
    """Return the request with the packages of the file that it names.

    If it names none and takes a snapshot into an image, the project's own file is used, since the caller's environment
    does not go along.
    """
    project, given = request.project, request.requirements
    path = None if given in (None, NONE) else Path(os.path.abspath(str(given)))
    if project and given is None and not request.packages:
        usual = (folder / name for folder in (Path.cwd(), project.root) for name in _USUAL_FILES)
        path = next((each for each in usual if project.redirect_path(str(each)) != str(each)), None)
    if path is None:
        return request
    try:
        text, shown = decode_text(path.read_bytes(), path), os.path.relpath(path)
    except OSError as error:
        raise InvalidInputError(f"cannot read the requirements in {given or path}: {error.strerror}") from None
    note = "" if given else f"it first installs the packages in {shown}; `--requirements {NONE}` skips that"
    if path.suffix.lower() == ".toml":
        packages = _dependencies(text, shown)
        if given and packages is None:
            raise InvalidInputError(f"{shown} has no `dependencies` under [project]; name a requirements file instead")
        return (
            dataclasses.replace(request, packages=[*request.packages, *packages], requirements_note=note)
            if packages
            else request
        )
    seen_as = project.redirect_path(str(path)) if project else str(path)
    if in_image and seen_as == str(path):
        raise InvalidInputError(f"the job's image will not have {shown}; keep it in your project, and add --snapshot")
    is_empty = not re.search(r"^\s*[^\s#]", text, re.MULTILINE)
    return request if is_empty else dataclasses.replace(request, requirements_file=seen_as, requirements_note=note)


def _dependencies(text: str, name: str) -> list[str] | None:
    """Return a pyproject.toml's dependencies, or None if it lists none. Shunter is left out, since every job has it."""
    import tomllib

    try:
        project = tomllib.loads(text).get("project")
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{name} is not valid TOML: {error}") from None
    listed = project.get("dependencies") if isinstance(project, dict) else None
    if listed is not None and not (isinstance(listed, list) and all(isinstance(each, str) for each in listed)):
        raise InvalidInputError(f"{name}: project.dependencies must be a list of strings")
    return listed and [each for each in listed if not re.match(r"\s*shunter(?![\w.-])", each, re.IGNORECASE)]
