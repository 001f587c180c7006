"""What a job needs besides its programs: containers to run in, and files to be fetched first."""

from typing import Literal

from msgspec import Struct

PullPolicy = Literal["Always", "IfNotPresent", "Never"]
PULL_POLICIES: tuple[PullPolicy, ...] = ("Always", "IfNotPresent", "Never")


class Mount(Struct, frozen=True):
    source: str
    target: str
    read_only: bool = False
    kind: Literal["path", "folder", "volume", "memory"] = "path"
    """The sort of source. A path must exist, a folder is made if it does not, and a volume has only a name."""


class ContainerSpec(Struct, frozen=True, kw_only=True):
    """How a job's steps run in containers.

    A manifest names its own images and directories, and may name pull policies.
    """

    engine: str
    """The address of the container engine's socket."""
    image: str = ""
    keeps_entrypoint: bool = False
    """The program's command is only the arguments of the image's own."""
    directory: str = ""
    python_path: tuple[str, ...] = ()
    """Folders of the job's snapshot that go before the image's PYTHONPATH."""
    pull_policy: PullPolicy = "IfNotPresent"
    pulls: bool = False
    """There were images to pull when it was submitted."""
    mounts: tuple[Mount, ...] = ()
    ports: tuple[int, ...] = ()
    """The ports of the leading step that the daemon must reach, on loopback."""
    auto_remove: bool = True


class Download(Struct, frozen=True):
    """A dataset or a model to fetch before the job starts, as one of Kubeflow's initializers does."""

    part: Literal["dataset", "model"]
    uri: str
    settings: dict[str, str] = {}
    """Its settings, by the names of the variables that Kubeflow's images read. They hold secrets."""
    timeout_seconds: float | None = None
