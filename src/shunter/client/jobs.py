"""The interface to the jobs of one namespace, which every backend implements, and its optional capabilities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Self

from shunter.model import views
from shunter.model.errors import InvalidInputError
from shunter.model.job import TRAINER_ROLE, leading_step
from shunter.model.state import STOPPING

if TYPE_CHECKING:
    from pathlib import Path

    from shunter.client.request import JobRequest
    from shunter.client.resource_options import Priority
    from shunter.client.studies import Studies
    from shunter.client.traces import ParentSpan
    from shunter.manifests.reading import Manifests
    from shunter.model.workloads import Object
    from shunter.profiling.profile import Profile

LOCAL = "local"
CONTAINER = "container"
KUBERNETES = "kubernetes"
_SEEN_SECONDS = 5

JobCallback = Callable[[views.JobView], None]
Sources = Iterable[tuple[str, bytes]]
"""Manifest files, each as its name and its content."""


class RuntimeView(NamedTuple):
    """What a client knows about a training runtime."""

    name: str
    framework: str
    image: str = LOCAL
    nodes: int = 1
    limits: Mapping[str, object] = {}
    """The resources of the trainer's container, by Kubernetes' names."""
    namespaced: bool = False
    policy: str = ""
    """The framework whose variables the operator gives the pods: torch, jax, xgboost, mpi, or none."""
    trainer_jobs: tuple[str, ...] = (TRAINER_ROLE,)
    """The replicated jobs that train."""
    tolerations: tuple[Mapping[str, object], ...] = ()
    """Those of their pods."""
    manifest: "Object | None" = None
    """The runtime itself, on a cluster where the caller may read it."""


class Jobs(ABC):
    """The jobs of one namespace on one backend. Threads may share an instance.

    Methods raise a `ShunterError` for anything that the user should be told. Those that change a job take its `uid` as
    a precondition: if another job has taken the name since, they raise `NotFoundError` and leave that one alone.
    `delete` takes `uids`, by name.
    """

    backend: ClassVar[str]
    uses_images: ClassVar[bool]
    """Whether a job runs in an image, and so sees none of the caller's files or packages."""
    on_cluster: ClassVar[bool]
    """Whether a job's steps are pods, rather than children of a daemon on this machine."""

    @property
    @abstractmethod
    def namespace(self) -> str: ...

    @abstractmethod
    def start(self, request: "JobRequest", parent: "ParentSpan | None") -> views.JobView:
        """Submit a job, and return it once it is stored. Its trace continues that of `parent`."""

    @abstractmethod
    def runtimes(self) -> list[RuntimeView]:
        """List the training runtimes that a job may name."""

    @abstractmethod
    def runtime(self, name: str) -> RuntimeView:
        """Return the training runtime of this name, or raise if there is none."""

    @abstractmethod
    def search(
        self,
        *,
        runtime: str | None = None,
        states: Sequence[str] = (),
        most_finished: int | None = None,
        everywhere: bool = False,
    ) -> views.JobList:
        """List the jobs that match, oldest first.

        Of the finished ones, only the latest `most_finished` are kept. With `everywhere`, all namespaces are searched.
        """

    @abstractmethod
    def get(self, name: str) -> views.JobView: ...

    @abstractmethod
    def next_change(self, job: views.JobView, seconds: float = 30) -> views.JobView:
        """Wait until anything happens to the job, or at most `seconds`, and return the job as it is then."""

    @abstractmethod
    def cancel(self, name: str, *, force: bool = False, uid: str | None = None) -> views.JobView:
        """Ask for the job to be cancelled, and return at once. With `force` it gets no grace period."""

    @abstractmethod
    def suspend(self, name: str, *, uid: str | None = None) -> views.JobView:
        """Ask for the job to be stopped and held out of its queue, and return at once."""

    @abstractmethod
    def resume(self, name: str, *, uid: str | None = None) -> views.JobView:
        """Put a suspended job back in its queue."""

    @abstractmethod
    def delete(
        self,
        names: Sequence[str],
        force: bool,
        before_removal: JobCallback | None = None,
        *,
        checkpoints: bool = False,
        uids: Mapping[str, str] = {},
    ) -> Iterator[views.JobView]:
        """Cancel and remove these jobs, and yield each once it is removed. Nothing happens until this is iterated.

        With `force` the jobs get no grace period. `uids` has, by name, the uid that a job must still have.
        `before_removal` is called with each job when it has stopped. What a job wrote is kept, and the user is told
        where, unless `checkpoints` is true, which removes it.
        """

    @abstractmethod
    def events(self, name: str) -> list[views.JobEvent]:
        """Return the job's history, oldest first. On a cluster it includes Kubernetes' warnings."""

    @abstractmethod
    def events_between(self, name: str, after: int, until: int) -> list[views.JobEvent]:
        """Return the events that led from version `after` of the job to version `until`."""

    @abstractmethod
    def explain(self, name: str, *, fresh: bool = True) -> views.Explanation:
        """Return why the job is waiting, or how it ended.

        On a cluster, `fresh` asks the operator for a new answer by writing an annotation on the job. Without it, the
        stored answer is given, with its age. The daemon's answer is always fresh.
        """

    @abstractmethod
    def trace(self, name: str) -> views.JobTrace:
        """Return the job with the spans of its trace, those that still run included."""

    @abstractmethod
    def points(self, name: str) -> list[views.MetricPoint]:
        """Return every metric value that the job has reported or printed."""

    @abstractmethod
    def logs(
        self, name: str, step: str | None, *, follow: bool, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[views.LogPage]:
        """Yield pages of one step's log, or of every step's if `step` is None.

        The first page comes at once, even if it is empty. With `follow`, pages come until the job ends. `attempt`
        chooses one attempt, and `tail` starts that many lines before the end.
        """

    @abstractmethod
    def queues(self) -> list[views.QueueView]: ...

    @abstractmethod
    def nodes(self) -> list[views.NodeView]: ...

    @abstractmethod
    def applied_objects(self) -> list[views.AppliedView]:
        """List the queue objects, such as ClusterQueues and ResourceFlavors, that have been applied."""

    @abstractmethod
    def check_manifests(self, sources: Sources) -> "Manifests":
        """Read and check manifests for this backend, without asking its daemon or cluster anything."""

    @abstractmethod
    def apply_manifests(self, sources: Sources) -> views.ChangeReport:
        """Create or update every object of the manifests. If any is refused, none is applied."""

    @abstractmethod
    def delete_objects(self, identities: Mapping[str, "Object"], force: bool, checkpoints: bool) -> views.ChangeReport:
        """Delete objects of any kind. One that is absent gets a warning, unless all are, which is an error.

        `identities` has each object's apiVersion, kind, name and namespace, by its key. `force` and `checkpoints` are
        as for `delete`, but a cluster ignores `force`.
        """

    @abstractmethod
    def control_plane_profile(self, seconds: float, system_namespace: str | None = None) -> "Profile":
        """Return the profile of the last `seconds` of the daemon, or of the operator that leads."""

    @abstractmethod
    def rerun(
        self,
        name: str,
        new_name: str | None = None,
        after: Sequence[str] | None = None,
        separate_stderr: bool = False,
        *,
        uid: str | None = None,
    ) -> views.JobView:
        """Submit a finished job again as a new one, and return that. `after` replaces its prerequisites.

        With `separate_stderr`, the new job's stderr is kept apart from its stdout.
        """

    @abstractmethod
    def prioritize(self, name: str, priority: "Priority", *, uid: str | None = None) -> views.JobView:
        """Change the priority of a job that is queued or suspended."""

    @abstractmethod
    def hooks(self, name: str) -> list[views.HookView]:
        """Return the hooks that a job or a study calls at its end, with the outcome of each."""

    @abstractmethod
    def fetch_files(self, name: str, path: str, target: "Path") -> None:
        """Copy a file or a folder of the job's to `target`, which does not exist yet. See `copy_files`."""

    @property
    @abstractmethod
    def studies(self) -> "Studies": ...

    def copy_files(self, name: str, path: str, local: str) -> "Path":
        """Copy a job's file or folder to this machine as `cp -r` would, and return where the copy is.

        A relative `path` is in the job's checkpoint folder. Nothing is replaced unless all of it has arrived.
        """
        from shunter.client.copying import copy_to

        return copy_to(local, path, lambda target: self.fetch_files(name, path, target))

    def log_tail(
        self, name: str, step: str, lines: int, most_bytes: int, attempt: int | None = None
    ) -> Iterator[views.LogPage]:
        """Yield the last `lines` of a step's log. The daemon also stops at `most_bytes`, since a line may be long."""
        return self.logs(name, step, follow=False, attempt=attempt, tail=lines)

    def qualified_name(self, job: views.JobView) -> str:
        """Return the name by which to ask for this job again. On a cluster it is KIND/NAME."""
        return job.name

    def is_job_name(self, name: str) -> bool:
        """Tell whether the name could be a job's, rather than the KIND/NAME of an object such as a queue."""
        return "/" not in name

    def wait_until_seen(self, job: views.JobView) -> views.JobView:
        """Return the job, after waiting up to 5 s for an operator to record it. Until then its steps are unknown."""
        return job if job.version or job.state.finished else self.next_change(job, _SEEN_SECONDS)

    def wait_until_settled(self, job: views.JobView) -> views.JobView:
        """Wait until a job that was cancelled or suspended has stopped, and return it."""
        while job.reason == STOPPING:
            job = self.next_change(job)
        return job


class Capability:
    """A part of the interface that only some backends have. Their `Jobs` classes inherit from it.

    A caller that can do without it asks `isinstance(jobs, SupportsKeptFiles)`. A caller that needs it calls
    `SupportsKeptFiles.require(jobs)`.
    """

    _refusal: ClassVar[str]

    @classmethod
    def require(cls, jobs: Jobs) -> Self:
        """Return `jobs` as this capability, or raise the error that tells the user that its backend lacks it."""
        if not isinstance(jobs, cls):
            raise InvalidInputError(cls._refusal.format(backend=jobs.backend))
        return jobs


class SupportsKeptFiles(Capability):
    _refusal = "the {backend} backend keeps checkpoints in claims; see `kubectl get pvc`"

    @abstractmethod
    def kept_files(self, *, everywhere: bool = False) -> list[views.KeptFiles]:
        """List the checkpoints that deleted jobs and studies have left."""

    @abstractmethod
    def find_kept(self, name: str) -> views.KeptFiles | None:
        """Find the kept checkpoints that have this id, or this name if no job or study has it now."""

    @abstractmethod
    def delete_kept(self, files: views.KeptFiles) -> None:
        """Remove the checkpoints that a deleted job or study has left."""


class SupportsHostAdmin(Capability):
    """Access to the one machine that runs the jobs."""

    _refusal = "only the local backend does this, and this is the {backend} one"

    @abstractmethod
    def cordon(self, action: Literal["cordon", "uncordon", "drain"], cards: Iterable[str]) -> list[views.NodeView]:
        """Cordon, uncordon or drain these cards, or with no cards the whole machine. Return the nodes."""

    @abstractmethod
    def daemon_metrics(self, as_json: bool) -> bytes:
        """Return the daemon's own metrics, as JSON or in Prometheus's text format."""

    @abstractmethod
    def profile(self, name: str, seconds: float, step: str | None, idle: bool) -> "Profile":
        """Sample a running job's stacks for `seconds`. With `idle`, threads that wait are counted too."""


def main_step(job: views.JobView) -> str:
    """Return the step whose log is shown when the user names none."""
    return leading_step([replica.step for replica in job.replicas])
