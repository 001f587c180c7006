"""What a job runs. The shells keep this; the core never sees it, because it is large and holds secrets."""

import re

from msgspec import Struct
from msgspec.structs import replace

from shunter.model.containers import ContainerSpec, Download
from shunter.model.job import Job
from shunter.model.studies.study import Study
from shunter.model.workloads import Object

MAX_FUNCTION_BYTES = 64 * 2**20
MOST_PROCESSES = 1024
DEFAULT_HOOK_SECONDS = 300.0


class Program(Struct, frozen=True):
    """What the replicas of one role run: a command, or a shipped function."""

    command: tuple[str, ...] = ()
    function: bytes = b""
    env: dict[str, str] = {}
    own_launcher: bool = False
    """The command starts the node's processes itself, as torchrun does, so it is run once for each node."""
    function_file: str = ""
    """The path of the function, in place of `function`, for the trials of a study, which all share one."""
    warm: bool = False
    """The function may be forked from a parent that has its modules loaded."""


class Origin(Struct, frozen=True):
    """The submitter's surroundings, which a local job runs in."""

    python: str
    directory: str
    environ: dict[str, str]
    umask: int
    limits: dict[str, int]
    """Soft resource limits, by their names without `RLIMIT_`."""
    niceness: int
    cpus: tuple[int, ...]


class Packages(Struct, frozen=True):
    """The Python packages to install before a job starts."""

    requirements: tuple[str, ...]
    index_urls: tuple[str, ...] = ()
    file: str = ""
    """The path of a requirements file to install too, as the job sees it."""


class Hooks(Struct, frozen=True):
    """What is called once a job or a study has ended."""

    command: tuple[str, ...] = ()
    url: str = ""
    timeout_seconds: float = DEFAULT_HOOK_SECONDS


class Input(Struct, frozen=True):
    """The standard input of an attached `shunter run`, which is a file or a pipe."""

    address: str
    """The abstract socket on which `run` hands it over."""
    is_pipe: bool
    path: str = ""
    offset: int = 0
    """Where in the file the input begins."""


class Attachment(Struct, frozen=True):
    """What an attached `shunter run` asks of the job's standard streams."""

    separate_stderr: bool = False
    input: Input | None = None


class JobManifest(Struct, frozen=True):
    """The manifest that a job on one machine was applied from."""

    body: Object
    runtime: Object | None = None
    """A TrainJob's runtime, as it was when the job was applied."""
    digest: str = ""
    """A digest of all that cannot change once it is applied."""
    suspend: bool | None = None
    """The manifest's suspend flag, or None if it does not say."""


class Submission(Struct, frozen=True):
    """A job with all that is needed to run it. Commands, paths and variables have been through `escape_os_text`."""

    job: Job
    programs: dict[str, Program]
    origin: Origin
    packages: Packages | None = None
    suspended: bool = False
    manifest: JobManifest | None = None
    """If there is one, it says what the steps run, and `programs` is empty."""
    variables: dict[str, str] = {}
    """Further environment variables that Shunter sets, as it does for a trial."""
    after: tuple[str, ...] = ()
    """The names of the jobs and studies that must be Complete first."""
    hooks: Hooks | None = None
    containment: ContainerSpec | None = None
    """If there is one, its steps run in containers."""
    downloads: tuple[Download, ...] = ()
    attachment: Attachment = Attachment()

    @property
    def needs_setup(self) -> bool:
        """Return whether packages, downloads or images must be fetched before the replicas start."""
        return bool(self.packages or self.downloads or (self.containment and self.containment.pulls))

    def with_setup(self) -> "Submission":
        """Return the submission with its job's `needs_setup` set to whether that step has work to do."""
        return replace(self, job=replace(self.job, needs_setup=self.needs_setup))


class StudyManifest(Struct, frozen=True):
    """The Katib Experiment that a study on one machine was applied from."""

    experiment: Object
    """The Experiment, as `manifests.katib.experiment` has read it."""
    runtime: Object | None = None
    digest: str = ""
    """A digest of all but its counts of trials."""


class StudySubmission(Struct, frozen=True):
    """A study with what its trials run: a `template` for their jobs, or else an Experiment's `manifest`."""

    study: Study
    origin: Origin
    template: Submission | None = None
    manifest: StudyManifest | None = None
    suspended: bool = False
    containment: ContainerSpec | None = None
    """The containers that an Experiment's trials run in."""


def escape_os_text(text: str) -> str:
    """Make an argument, path or variable fit for JSON even if it holds bytes that are not UTF-8.

    Python keeps such bytes as lone surrogates. They become NUL and two hex digits, which is unambiguous
    because the operating system allows no NUL in these strings.
    """
    if text.isascii():
        return text
    return re.sub("[\udc80-\udcff]", lambda match: f"\0{ord(match[0]) & 0xFF:02x}", text)


def unescape_os_text(text: str) -> str:
    """Undo `escape_os_text`."""
    if "\0" not in text:
        return text
    return re.sub("\0([0-9a-f]{2})", lambda match: chr(0xDC00 + int(match[1], 16)), text)
