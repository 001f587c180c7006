"""Decides what a job that runs in an image gets of the caller's files, and tells the caller what it will lack."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shunter.client.request import JobRequest, parse_volume
from shunter.client.requirements import with_requirements
from shunter.injob import variables
from shunter.injob.pod import PROJECT_FOLDER
from shunter.model.errors import InvalidInputError
from shunter.model.units import name_some

if TYPE_CHECKING:
    from shunter.client.project import Project

_WORD = re.compile(r"""[^\s=,;'"()<>|&]+""")


def with_project(request: JobRequest) -> JobRequest:
    """Return the request with its project if it asks for a snapshot, and pointed at the copy that the image gets."""
    if request.directory and not request.directory.startswith("/"):
        raise InvalidInputError(f"the working directory {request.directory!r} must be an absolute path")
    if not request.extras.snapshot:
        return with_requirements(request, in_image=True)
    from shunter.client.project import Project, project_root

    here = Path.cwd()
    project = Project(project_root(here), Path(PROJECT_FOLDER), links_ignored=False)
    request = dataclasses.replace(
        request,
        project=project,
        command=list(map(project.redirect_paths_in, request.command)),
        env={name: project.redirect_paths_in(value) for name, value in request.env.items()},
        directory=request.directory or project.redirect_path(str(here)),
    )
    return with_requirements(request, in_image=True)


def python_path(project: "Project") -> tuple[str, ...]:
    """Return the folders of the copy from which the job imports: those that the caller does, and a package's own."""
    own = [project.root / "src", project.root] if (project.root / "pyproject.toml").exists() else []
    folders = (os.path.abspath(each) for each in (*sys.path, *own) if isinstance(each, str | Path))
    return tuple(dict.fromkeys(copy for each in folders if (copy := project.redirect_path(each)) != each))


def submit_notes(request: JobRequest, on_cluster: bool) -> Iterator[str]:
    """Yield what the user should know of the files that a submitted job will lack, or will lose."""
    project, volumes = request.project, list(map(parse_volume, request.volumes))
    mounted = [each.target for each in volumes]
    if project and (absent := [name for name in project.absent_folders() if f"{PROJECT_FOLDER}/{name}" not in mounted]):
        yield (
            f"the snapshot leaves out {name_some([f'{name}/' for name in absent])}; to give the job one of these, "
            f"add --volume {'claim:NAME' if on_cluster else 'FOLDER'}:{PROJECT_FOLDER}/{absent[0]}"
        )
    if request.requirements_note:
        yield request.requirements_note
    if named := next(_missing_files(request, mounted), None):
        if project:
            yield f"the command names {named}, which is not in the snapshot; put it in the image or on a volume"
        else:
            yield f"the command names your file {named}; unless the image has it too, add --snapshot"
    is_used = any(variables.CHECKPOINT_DIR in text for text in (*request.command, *request.env.values()))
    if on_cluster and request.checkpoint_claim and project:
        yield f"what it writes is gone with its pods, except in ${variables.CHECKPOINT_DIR} or on a volume"
    elif (
        on_cluster
        and not request.checkpoint_claim
        and (is_used or (project and all(each.read_only for each in volumes)))
    ):
        yield f"it has no ${variables.CHECKPOINT_DIR} for outputs to outlive its pods in; add --checkpoint-claim"


def _missing_files(request: JobRequest, mounted: list[str]) -> Iterator[str]:
    """Yield the words of the command that are paths below the caller's directory, and that the job will not get."""
    project = request.project
    if not project and request.volumes:
        return  # Any of them may hold the file.
    for word in (word for argument in request.command for word in _WORD.findall(argument)[:200]):
        if not (os.path.isfile(word) or (project and os.path.isdir(word))):
            continue
        path = Path(os.path.abspath(word))
        if not project:
            if path.is_relative_to(Path.cwd()) and Path.cwd().parent != Path.cwd():
                yield word
        elif path.is_relative_to(project.root) or not os.path.isabs(word):
            inside = Path(PROJECT_FOLDER, os.path.relpath(path, project.root))
            if project.redirect_path(str(path)) == str(path) and not any(map(inside.is_relative_to, mounted)):
                yield word
