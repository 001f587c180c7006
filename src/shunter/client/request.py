"""The request for a job, which is the same for every backend, and the checks on it."""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shunter.client import commands
from shunter.client.extras import Extras
from shunter.client.resource_options import Priority
from shunter.injob import variables
from shunter.model.containers import ContainerSpec, Download
from shunter.model.errors import InvalidInputError
from shunter.model.job import check_name
from shunter.model.resources import CardShare, Resources
from shunter.model.submission import Attachment
from shunter.model.workloads import Object

if TYPE_CHECKING:
    from shunter.client.kubernetes.files.archive import Archive
    from shunter.client.project import Project

NONE = "none"
"""The value with which an option turns off what it would otherwise find by itself."""
TORCHTUNE = "torchtune"
TORCHTUNE_COMMAND = ("tune", "run")
_LONGEST_TITLE = 500
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


@dataclasses.dataclass(kw_only=True)
class JobRequest:
    """What a user asks of a job. A field that is None leaves the choice to Shunter, or to the runtime.

    It has either a `command`, or a packed `function` with its `title`.
    """

    command: Sequence[str] = ()
    function: bytes = b""
    title: str = ""
    name: str | None = None
    runtime: str | None = None
    image: str | None = None
    nodes: int | None = None
    min_nodes: int | None = None
    processes: int | None = None
    own_launcher: bool | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)
    share: CardShare | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    packages: Sequence[str] = ()
    index_urls: Sequence[str] = ()
    requirements: str | None = None
    """The file that lists the job's packages, as the user named it, or `NONE`."""
    queue: str | None = None
    priority: Priority | None = None
    retries: int = 0
    timeout_seconds: float | None = None
    grace_seconds: float | None = None
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    annotations: dict[str, str] = dataclasses.field(default_factory=dict)
    suspended: bool = False
    extras: Extras = dataclasses.field(default_factory=Extras)

    downloads: Sequence[Download] = ()
    attachment: Attachment = Attachment()  # noqa: RUF009 (it is frozen)

    volumes: Sequence[str] = ()
    """They are for containers and for Kubernetes, each as `parse_volume` takes it."""

    directory: str | None = None
    """The working directory in an image."""

    # A backend fills these in as it prepares the request.
    project: "Project | None" = None
    """What a job in an image gets as its snapshot."""
    requirements_file: str = ""
    """The path of a requirements file, as the job sees it."""
    requirements_note: str = ""
    archive: "Archive | None" = None
    shared_claims: Sequence[str] = ()
    """Those of the job's claims that any node can mount."""

    # Only for the container backend.
    pull_policy: str | None = None
    keeps_entrypoint: bool = False
    """Whether the image's entrypoint runs, with `command` as its arguments."""
    containment: ContainerSpec | None = None
    """The container backend fills this in from the fields above."""

    # Only for Kubernetes, where a request may have neither a command nor a function.
    checkpoint_claim: str | None = None
    """The claim for its checkpoints, or `NONE`. With None it is the namespace's default, if there is one."""
    node_selector: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tolerations: Sequence[str] = ()
    secret_env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By variable, where its value is kept: SECRET, or SECRET:KEY."""
    other_resources: dict[str, str] = dataclasses.field(default_factory=dict)
    spec: Object = dataclasses.field(default_factory=dict)
    """Further parts of the TrainJob's spec."""

    def resolve_name(self) -> str:
        """Return the given name once it is checked, or else a new random one at each call.

        A new name has Kubeflow's form: a letter and 11 hex digits.
        """
        if self.name is not None:
            return check_name(self.name)
        noise = os.urandom(7)
        return chr(ord("a") + noise[0] % 26) + noise[1:].hex()[:11]

    def display_title(self, otherwise: str = "") -> str:
        """Return the title that lists show for the job: the given one, or its command, or `otherwise`."""
        return (self.title or shlex.join(self.command) or otherwise).encode(errors="replace").decode()[:_LONGEST_TITLE]


class Volume(NamedTuple):
    """One volume that a job asks for. `source` is a path or a name."""

    source: str
    target: str
    read_only: bool
    is_claim: bool


def parse_volume(text: str) -> Volume:
    """Parse SOURCE:TARGET[:ro] as `docker run --volume` takes it. A SOURCE of claim:NAME is a volume claim."""
    if not (parts := re.fullmatch(r"(claim:(?!/))?(.+?):(/[^:]+)(?::(ro|rw))?", str(text))):
        raise InvalidInputError(
            f"the volume {text!r} is not SOURCE:TARGET[:ro] with an absolute TARGET, as ./data:/data"
        )
    return Volume(parts[2], os.path.normpath(parts[3]), parts[4] == "ro", bool(parts[1]))


def random_name_suffix() -> str:
    """Return five random characters such as an API server puts after a `generateName`."""
    return "".join(_NAME_LETTERS[byte % len(_NAME_LETTERS)] for byte in os.urandom(5))


def _check_backend_options(request: JobRequest, on_cluster: bool) -> None:
    """Refuse the options that only another backend has."""
    if request.containment is None and request.pull_policy:
        raise InvalidInputError("--pull is for containers; add --backend container")
    if request.containment is None and request.directory and not on_cluster:
        raise InvalidInputError(
            "--workdir is for containers and clusters; add --backend container, or change directory"
        )
    if request.containment is None and request.volumes and not on_cluster:
        raise InvalidInputError(
            "volumes are for containers and clusters; add --backend container, or use the path itself"
        )
    if (request.node_selector or request.tolerations or request.secret_env) and not on_cluster:
        raise InvalidInputError("a node selector, tolerations and Secrets are for clusters; add --backend kubernetes")


def check_request_text(request: JobRequest, *, on_cluster: bool = False) -> None:
    """Refuse variables, arguments and packages that no job can take, and options that this backend lacks."""
    _check_backend_options(request, on_cluster)
    for name, value in (*request.env.items(), *request.secret_env.items()):
        if not name or "=" in name or "\0" in name:
            raise InvalidInputError("a variable's name must not be empty or hold '=' or a NUL character")
        if "\0" in value:
            raise InvalidInputError(f"the value of {name} holds a NUL character, which no variable can")
        if name in variables.ALL or name.startswith(variables.PARCEL):
            raise InvalidInputError(f"Shunter sets {name} itself; leave it out of the job's variables")
    if any("\0" in word for word in (*request.command, *request.packages)):
        raise InvalidInputError("an argument holds a NUL character, which no command can")
    for package in request.packages:
        if not package.strip() or package.lstrip().startswith("-"):
            raise InvalidInputError(
                "packages_to_install takes requirements, not pip's options or empty text; "
                "use pip_index_urls, or set PIP_* variables in env"
            )


def check_min_nodes(min_nodes: int | None, nodes: int) -> None:
    """Refuse a minimum number of nodes that is above the job's full size."""
    if (min_nodes or 0) > nodes:
        raise InvalidInputError(f"the minimum of {min_nodes} nodes is above the job's full size of {nodes}")


def warn_of_unread_input(request: JobRequest, notify: Callable[[str], None]) -> None:
    """Warn the user if the command seems to read piped input that the job will not get."""
    if request.attachment.input is None and commands.reads_standard_input(request.command):
        notify(
            "this job will not see what you piped in, since only an attached `run` on one machine passes its "
            "standard input on; put that in a file"
        )
