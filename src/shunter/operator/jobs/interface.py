"""The interface between the leader and each kind of job: a `JobAdapter`, and the `TrackedJob` that it works on.

The operator calls an adapter's plain methods on the event loop, between decisions, and they read only caches. It calls
the two coroutines for one job at a time, `commit` and then `carry_out`, and again with backoff if either raises. All of
them go by how things stand, never by what has just happened, so any may be called again at any time.
"""

from collections.abc import Awaitable, Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from shunter.core.control.actions import Record
from shunter.core.control.events import Report
from shunter.kube.api.async_client import Api
from shunter.kube.informer import Watches
from shunter.kube.objects import version_of
from shunter.kube.operator_options import Options
from shunter.kube.pods.cache import Pods
from shunter.kube.record import JobRecord, uid_of
from shunter.manifests.hami.policy import SharingPolicy
from shunter.manifests.kueue import workloads
from shunter.model.job import Job
from shunter.model.queues import Catalog
from shunter.model.resources import Assignment
from shunter.model.status import JobStatus
from shunter.model.views import Reason
from shunter.model.workloads import ApiKind, Object, Workload
from shunter.operator.event_recorder import EventRecorder
from shunter.operator.jobs.memo import Memo
from shunter.telemetry.metrics import Metrics

_State = TypeVar("_State")


class JobKey(NamedTuple):
    """The kind, namespace and name by which a job is found and woken."""

    framework: str
    namespace: str
    name: str


@dataclass(eq=False)
class TrackedJob:
    """One job, as the operator knows it."""

    key: JobKey
    manifest: Object
    """The job's object, as last seen or written."""
    workload: Workload | None
    """What the manifest asks for.

    It is None if that cannot be read any more; the job can still be watched and stopped.
    """
    record: JobRecord
    status: JobStatus
    reason: Reason = field(default_factory=lambda: Reason("", ""))
    """The main reason for the job's state."""
    memo: Memo = field(default_factory=Memo)
    claimed: dict[str, str] = field(default_factory=dict)
    """By step, the uid of its pod, as the adapter sets it. Any other pod on a node is counted as a foreign pod."""
    waiting_reasons: list[Reason] = field(default_factory=list)
    """What keeps a starting job's pods from running, as the adapter sets it for `why`."""
    hold_reasons: list[Reason] = field(default_factory=list)
    """What its Workload adds to `why` while it holds only quota, such as the messages of its checks."""
    deleted_pods: dict[str, Object] = field(default_factory=dict)
    """By step, the last state of a pod that was deleted in this attempt. Its end may not have been observed."""
    workload_name: str = ""
    source: Object | None = None
    """The manifest that `workload` was read from."""
    amended: bool = False
    """Whether the manifest has been read again, and the core has yet to take the change."""
    owned_changed: bool = False
    """Whether a watched object that the job owns has changed."""
    gone: bool = False
    """Whether the job is no longer tracked. A reconcile may still be at work on it."""
    uncommitted: list[Record] = field(default_factory=list)
    """The transitions that have not been committed."""
    _states: dict[type, Any] = field(default_factory=dict)

    @property
    def job(self) -> Job:
        return self.record.job

    def templates(self) -> dict[str, Object]:
        """Return each role's pod template."""
        pod_sets = self.workload.pod_sets if self.workload else {}
        return {role.name: workloads.pod_template(role, pod_sets) for role in self.job.roles}

    def state(self, kind: type[_State]) -> _State:
        """Return the job's one instance of an adapter's state class, made at first use. It is lost in a restart."""
        state: _State = self._states.get(kind) or self._states.setdefault(kind, kind())
        return state

    def keep_written(self, manifest: Object) -> None:
        """Keep the object that a write returned as the manifest, unless the watch has brought a later version."""
        self.manifest = max(manifest, self.manifest, key=version_of)


def places_on_lost_nodes(status: JobStatus, lost_nodes: Container[str]) -> list[Assignment]:
    """Return the places of the steps whose pods are on nodes that have stopped answering."""
    places = (place for place in status.held() if place.node in lost_nodes)
    return [place for place in places if (step := status.steps.get(place.step)) and step.bound and not step.state.ended]


class OperatorContext(NamedTuple):
    """What the leader shares with its parts: the API client, the caches, the options and some questions."""

    api: Api
    watches: Watches
    pods: Pods
    options: Options
    catalog: Callable[[], Catalog]
    sharing: SharingPolicy
    needs_extender: Callable[[bool], bool]
    """Tells whether a pod with cards must pass the extender, given whether it shares them."""
    wake: Callable[[JobKey], None]
    """An adapter calls it when the job's object changes. Changes to its pods and to what it owns wake it anyway."""
    upstream_of: Callable[[str], str | None]
    """Given a framework, describes the upstream controller that runs its jobs, or returns None."""
    lost_nodes: Container[str]
    recorder: EventRecorder
    metrics: Metrics
    keep_log: Callable[[Object], Awaitable[None]]
    """It is awaited before a pod is deleted, so that the end of its log is kept."""


class JobAdapter(Protocol):
    """Connects one kind of Kubernetes object to the core. It adds the watches that it needs as it is made."""

    kind: ApiKind

    def find(self, key: JobKey) -> Object | None:
        """Return the object that bears the job's record, or None if it is gone, being deleted, or not ours to queue."""

    def uid(self, manifest: Object) -> str:
        """Return the object's uid in the form of `Job.uid`."""
        return uid_of(manifest)

    def members(self, manifest: Object) -> list[Object]:
        """Return the objects that make up the job. Only a pod group has several."""
        return [manifest]

    def workload_owners(self, manifest: Object) -> list[Object]:
        """Return the objects that own the job's Workload."""
        return self.members(manifest)

    def workload_name(self, manifest: Object) -> str:
        """Return the name of the job's Workload object."""
        return workloads.workload_name(self.kind, manifest["metadata"]["name"], manifest["metadata"]["uid"])

    def read(self, manifest: Object, memo: Memo) -> Workload:
        """Read the job as the user asked for it, without admission's changes. It may add to `memo`.

        If the job cannot be queued, it raises a ShunterError whose message is shown to the user.
        """

    def is_over(self, manifest: Object) -> bool:
        """Tell whether the object itself says that it has ended. It is asked only of one that has no record."""

    def running_nodes(self, manifest: Object) -> tuple[str, ...] | None:
        """Return the nodes of a job that another controller had started, or None. It is asked as Shunter takes over."""

    def is_suspended_by_user(self, tracked: TrackedJob) -> bool:
        """Tell whether the user has set the kind's own suspend flag."""
        return False

    def observe(self, tracked: TrackedJob, now: float) -> Iterable[Report]:
        """Report what the pods have done that the status does not show yet, and `ReadyToLaunch` if the job awaits it.

        It is called again at once for as long as that changes the status.
        """

    async def commit(self, tracked: TrackedJob, status: JobStatus, record: Callable[[], str | None]) -> None:
        """Store the record, in the same write that starts or stops the job if there is one, and update `manifest`.

        `record()` returns the annotation's text, with the memo as it is at that call, or None if that text is stored
        already. `status` is the status in that record, while `tracked.status` may move on during an await.
        """

    async def carry_out(self, tracked: TrackedJob, status: JobStatus, now: float) -> float | None:
        """Bring the job's pods and other objects into line with the committed status.

        Return when to wake it, if ever.
        """

    async def hold(self, manifest: Object, reason: Reason) -> None:
        """Keep a job that cannot be queued, for this reason, from running."""
