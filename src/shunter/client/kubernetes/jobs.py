"""The Kubernetes backend's `Jobs`. It reads a job from its record, and asks the operator for changes by annotations."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from shunter.client.jobs import KUBERNETES, JobCallback, Jobs, RuntimeView, Sources
from shunter.client.kubernetes import runtimes, writes
from shunter.client.kubernetes.finding import JobFinder, job_kinds, known_kind
from shunter.client.kubernetes.job_object import JobObject
from shunter.client.kubernetes.logs import JobLog, LogQuery
from shunter.client.kubernetes.session import Session
from shunter.client.kubernetes.trainjob import build_train_job
from shunter.client.kubernetes.views import JobViews, recorded_events
from shunter.client.kubernetes.writes import (
    OPERATOR_SECONDS,
    annotate,
    cancel_annotation,
    check_priority_class,
    keep_claims,
)
from shunter.client.request import JobRequest
from shunter.client.traces import ParentSpan, inherited_parent
from shunter.kube.api.errors import ApiError
from shunter.kube.operator_options import SYSTEM_NAMESPACE
from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.integrations.frameworks import TRAINING_APIS
from shunter.manifests.integrations.pods import stateful_set_of, why_not_stoppable
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.kubeflow.trainjob.names import TRAIN_JOB
from shunter.manifests.parsing.paths import at, with_value
from shunter.model import views
from shunter.model.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    job_replaced,
    priority_is_fixed,
)
from shunter.model.state import STOPPING, JobState
from shunter.model.workloads import Object

if TYPE_CHECKING:
    from pathlib import Path

    from shunter.client.kubernetes.overview import ClusterOverview
    from shunter.client.resource_options import Priority
    from shunter.client.studies import Studies
    from shunter.manifests.reading import Manifests
    from shunter.profiling.profile import Profile


class ClusterJobs(Jobs):
    """The jobs in one namespace of a cluster."""

    backend = KUBERNETES
    uses_images = on_cluster = True

    def __init__(self, session: Session, train_jobs_only: bool = False) -> None:
        """With `train_jobs_only`, a job of another kind must be named with its kind, and is not listed."""
        self._session, self._finder = session, JobFinder(session, train_jobs_only)
        self._views = JobViews(session, self._finder)

    @property
    def namespace(self) -> str:
        return self._session.namespace

    @property
    def studies(self) -> "Studies":
        from shunter.client.kubernetes.studies.backend import ClusterStudies

        return ClusterStudies(self._session)

    def start(self, request: JobRequest, parent: ParentSpan | None) -> views.JobView:
        from shunter.client.kubernetes.submitting import submit

        def build(prepared: JobRequest, runtime: RuntimeView) -> Object:
            return build_train_job(
                prepared, runtime, self.namespace, parent or inherited_parent(), self._session.notify
            )

        return JobObject.read(TRAIN_JOB, submit(self._session, TRAIN_JOB, request, build), None).view()

    def rerun(
        self,
        name: str,
        new_name: str | None = None,
        after: Sequence[str] | None = None,
        separate_stderr: bool = False,
        *,
        uid: str | None = None,
    ) -> views.JobView:
        from shunter.client.kubernetes.submitting import rerun

        found = self._find(name, uid)
        return JobObject.read(found.kind, rerun(self._session, found, new_name, after), None).view()

    def prioritize(self, name: str, priority: "Priority", *, uid: str | None = None) -> views.JobView:
        found = self._find_unfinished(name, uid, "given another priority")
        if found.status.state.holds_room:
            raise priority_is_fixed(found.job.name)
        if priority.class_name:
            check_priority_class(self._session, priority.class_name)
        manifest = found.manifest
        first = f"{annotation_of(manifest, names.PRIORITY)}/{label_of(manifest, names.PRIORITY_CLASS)}"
        annotations = {
            names.PRIORITY: None if priority.class_name else str(priority.value),
            names.FIRST_PRIORITY: annotation_of(manifest, names.FIRST_PRIORITY) or first,
        }
        found = self._patch(
            found, annotations, {"metadata": {"labels": {names.PRIORITY_CLASS: priority.class_name or None}}}
        )
        for found in self._watch(found.view(), OPERATOR_SECONDS):  # noqa: B020
            if found.job.priority_class == priority.class_name and (
                priority.class_name or found.job.priority == priority.value
            ):
                return found.view()
        raise UnavailableError(
            f"no operator has changed the priority of job {found.job.name} yet; `shunter status --events` may say why"
        )

    def hooks(self, name: str) -> list[views.HookView]:
        from shunter.client.kubernetes.hooks import hook_views
        from shunter.client.kubernetes.studies.backend import ClusterStudies

        try:
            found = self._finder.find(name)
        except NotFoundError as error:
            with contextlib.suppress(NotFoundError):
                return ClusterStudies(self._session).hooks(name)
            raise error from None
        return hook_views(self._session, found.manifest, found.has_called_hooks)

    def fetch_files(self, name: str, path: str, target: "Path") -> None:
        from shunter.client.kubernetes.files.job_files import fetch

        fetch(self._session, self._finder.find(name), path, target)

    def runtimes(self) -> list[RuntimeView]:
        return runtimes.list_runtimes(self._session)

    def runtime(self, name: str) -> RuntimeView:
        return runtimes.find_runtime(self._session, name)

    def search(
        self,
        *,
        runtime: str | None = None,
        states: Sequence[str] = (),
        most_finished: int | None = None,
        everywhere: bool = False,
    ) -> views.JobList:
        found = [
            each
            for each in self._finder.search("" if everywhere else self.namespace)
            if runtime in (None, each.job.runtime) and (not states or each.status.state in states)
        ]
        if runtime is not None and not found:
            runtimes.find_runtime(self._session, runtime, or_assume=True)  # It raises for a misspelt name.
        found.sort(key=lambda each: (each.manifest["metadata"]["creationTimestamp"], each.status.sequence))
        finished = [each.job.uid for each in found if each.status.state.finished]
        left_out = set() if most_finished is None else set(finished[: max(0, len(finished) - most_finished)])
        return views.JobList([each.view() for each in found if each.job.uid not in left_out], len(left_out))

    def get(self, name: str) -> views.JobView:
        return self._views.view(self._finder.find(name))

    def qualified_name(self, job: views.JobView) -> str:
        kind = self._finder.kind_of(job.framework)
        return f"{kind.kind.lower() if kind in job_kinds() else f'{kind.kind}.{kind.version}.{kind.group}'}/{job.name}"

    def is_job_name(self, name: str) -> bool:
        kind = name.rpartition("/")[0]
        return not kind or known_kind(kind) is not None or (kind.count(".") > 1 and "kueue.x-k8s.io" not in kind)

    def next_change(self, job: views.JobView, seconds: float = 30) -> views.JobView:
        found = None
        for found in self._watch(job, seconds):
            if found.status.version != job.version or found.status.state.finished:
                break
        return self._views.view(found) if found else job

    def wait_until_settled(self, job: views.JobView) -> views.JobView:
        if job.reason != STOPPING and job.version:
            return job
        found = self._wait_until_stopped(job, OPERATOR_SECONDS)
        if found.pending_request:
            raise UnavailableError(
                f"job {job.name} is to be {found.pending_request}, but no operator has acted on that in "
                f"{OPERATOR_SECONDS}s; run `shunter doctor --backend kubernetes`, or delete the job"
            )
        return self._views.view(found)

    def cancel(self, name: str, *, force: bool = False, uid: str | None = None) -> views.JobView:
        return self._cancel(_stoppable(self._find(name, uid)), force).view()

    def suspend(self, name: str, *, uid: str | None = None) -> views.JobView:
        return self._patch(_stoppable(self._find_unfinished(name, uid, "suspended")), {names.SUSPEND: "true"}).view()

    def resume(self, name: str, *, uid: str | None = None) -> views.JobView:
        found, flag = self._find_unfinished(name, uid, "resumed"), {}
        path = ("spec", "suspend") if found.kind == TRAIN_JOB else ("spec", "runPolicy", "suspend")
        if found.kind in TRAINING_APIS and at(found.manifest, path):
            flag = with_value({}, path, False)
        found = self._patch(found, {names.SUSPEND: None}, flag)
        if found.status.state is JobState.SUSPENDED:
            for found in self._watch(found.view(), OPERATOR_SECONDS):  # noqa: B020
                if found.status.state is not JobState.SUSPENDED:
                    break
        return found.view()

    def delete(
        self,
        names: Sequence[str],
        force: bool,
        before_removal: JobCallback | None = None,
        *,
        checkpoints: bool = False,
        uids: Mapping[str, str] = {},
    ) -> Iterator[views.JobView]:
        """Cancel the jobs, wait for them to stop and for their hooks, and delete their objects.

        The cancel lets the operator end the job's processes and its spans first. If the cancel is refused, the job is
        deleted all the same, since some users may delete jobs but not patch them.
        """
        from shunter.client.kubernetes.files.job_files import before_deleting
        from shunter.client.kubernetes.hooks import wait_for_hooks

        stopping = []
        for found in [self._find_deletable(name, uids.get(name)) for name in names]:
            if not checkpoints:
                keep_claims(self._session, found.manifest)
            with contextlib.suppress(ApiError):
                found = self._cancel(found, force) if found.record else found
            stopping.append(found)
        patience = writes.BEFORE_DELETING_SECONDS
        for index, found in enumerate(stopping):
            with contextlib.suppress(ApiError, NotFoundError):
                if found.pending_request or found.status.stopping:
                    found = stopping[index] = self._wait_until_stopped(found.view(), patience)
                    patience = 0 if found.pending_request else patience  # With no operator, wait for only the first.
            if found.status.state.finished and not force:
                wait_for_hooks(self._session, found.manifest, found.has_called_hooks)
        before_deleting(self._session, [each.manifest for each in stopping], stopping, checkpoints)
        for found in stopping:
            if before_removal:
                before_removal(found.view())
            for member in self._finder.members(found):
                own = member["metadata"]
                self._session.api.delete(found.kind, own["namespace"], own["name"], uid=own["uid"])
            yield found.view()

    def events(self, name: str) -> list[views.JobEvent]:
        return self._views.events(self._finder.find(name))

    def events_between(self, name: str, after: int, until: int) -> list[views.JobEvent]:
        found = self._finder.find(name)
        events = recorded_events(found)
        dropped = found.status.version - len(events)
        return events[max(0, after - dropped) : max(0, until - dropped)]

    def explain(self, name: str, *, fresh: bool = True) -> views.Explanation:
        return self._views.explain(self._finder.find(name), fresh)

    def trace(self, name: str) -> views.JobTrace:
        return self._views.trace(self._finder.find(name))

    def points(self, name: str) -> list[views.MetricPoint]:
        return self._views.points(self._finder.find(name))

    def logs(
        self, name: str, step: str | None, *, follow: bool, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[views.LogPage]:
        found = self._finder.find(name)
        return JobLog(self._session, self._finder, found, LogQuery(step, attempt, tail)).pages(follow)

    def queues(self) -> list[views.QueueView]:
        return self._overview().queues()

    def nodes(self) -> list[views.NodeView]:
        return self._overview().nodes()

    def applied_objects(self) -> list[views.AppliedView]:
        return self._overview().applied_objects()

    def control_plane_profile(self, seconds: float, system_namespace: str | None = None) -> "Profile":
        from shunter.client.kubernetes.profiling import fetch_leader_profile

        return fetch_leader_profile(self._session.api, system_namespace or SYSTEM_NAMESPACE, seconds)

    def check_manifests(self, sources: Sources) -> "Manifests":
        from shunter.manifests.reading import Destination, read_manifests

        return read_manifests(sources, self.namespace, Destination(is_cluster=True, may_have_more_runtimes=True))

    def apply_manifests(self, sources: Sources) -> views.ChangeReport:
        from shunter.client.kubernetes.apply import Applier

        manifests = self.check_manifests(sources)
        report = Applier(self._session).apply(body for _, body in manifests.everything)
        return views.ChangeReport(report.changes, manifests.warnings)

    def delete_objects(self, identities: Mapping[str, Object], force: bool, checkpoints: bool) -> views.ChangeReport:
        from shunter.client.kubernetes.apply import Applier

        if any(each["kind"] == "Configuration" for each in identities.values()):
            raise InvalidInputError(
                "on a cluster the Configuration is in the operator's ConfigMap; edit that with kubectl"
            )
        return Applier(self._session).delete(identities.values(), checkpoints)

    def _find_deletable(self, name: str, uid: str | None) -> JobObject:
        """Return the job, or raise if it is made of a server's pods, which would only be made again."""
        found = self._find(name, uid)
        if found.kind == POD and (kind := annotation_of(found.manifest, names.QUEUED_BY)):
            raise InvalidInputError(
                f"{name} is part of a {kind}, which would make its pods again; delete that with kubectl"
            )
        return found

    def _overview(self) -> "ClusterOverview":
        from shunter.client.kubernetes.overview import ClusterOverview  # It brings NumPy.

        return ClusterOverview(self._session, self._finder)

    def _watch(self, job: views.JobView, seconds: float) -> Iterator[JobObject]:
        """Yield the job now, and after each change for `seconds`."""
        return self._finder.watch(self._finder.kind_of(job.framework), job.name, job.uid, seconds)

    def _wait_until_stopped(self, job: views.JobView, patience: float) -> JobObject:
        """Return the job once it has stopped, or once the operator has ignored the request for `patience` seconds.

        Once the operator has acted, this waits for as long as stopping takes. With a `patience` of 0 it never waits.
        """
        deadline = time.monotonic() + patience
        while True:
            found = None
            for found in self._watch(job, max(0, deadline - time.monotonic()) or (OPERATOR_SECONDS if patience else 0)):
                # A StatefulSet's new pods have no record until the operator has passed the request on to them.
                is_renewed = found.record is None and stateful_set_of(found.manifest) is not None
                if not (found.pending_request or found.status.stopping or is_renewed):
                    return found
            if found is None:
                raise ApiError(f"cannot reach the API server to see job {job.name} stop")
            if found.pending_request or not patience:
                return found

    def _cancel(self, found: JobObject, force: bool) -> JobObject:
        return found if found.status.state.finished else self._patch(found, cancel_annotation(found.manifest, force))

    def _find(self, name: str, uid: str | None) -> JobObject:
        """Return the job with this name. Raise if `uid` is given and the job has another."""
        found = self._finder.find(name)
        if uid not in (None, found.job.uid):
            raise job_replaced(found.job.name)
        return found

    def _find_unfinished(self, name: str, uid: str | None, verb: str) -> JobObject:
        """Return the job, or raise if it has finished and so cannot be suspended or resumed, as `verb` says."""
        found = self._find(name, uid)
        if (state := found.status.state).finished:
            raise ConflictError(f"job {found.job.name!r} is {state}, so it cannot be {verb}; submit it again")
        return found

    def _patch(self, found: JobObject, annotations: dict[str, str | None], rest: Object | None = None) -> JobObject:
        """Set annotations, and merge `rest`, on each object of the job. Return the job as it then is."""
        for member in self._finder.members(found):
            changed = annotate(self._session, found.kind, member, annotations, rest, subject=f"job {found.job.name!r}")
            if member["metadata"]["uid"] == found.manifest["metadata"]["uid"]:
                found = JobObject.read(found.kind, changed, found.record, found.job.name)
        return found


def _stoppable(found: JobObject) -> JobObject:
    """Return the job, or raise if it is a server's replica whose controller would start another job in its place."""
    if found.kind == POD and (why := why_not_stoppable(found.manifest)):
        raise InvalidInputError(f"{found.job.name} {why}")
    return found
