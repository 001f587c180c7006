"""The local backend, which makes each call of `Jobs` a request to the daemon."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import msgspec

from shunter.api.wire import POINTS_IN_A_PAGE
from shunter.client.daemon.connection import Connection, long_poll_seconds, object_path
from shunter.client.encoding import encode_json
from shunter.client.jobs import (
    LOCAL,
    JobCallback,
    Jobs,
    RuntimeView,
    Sources,
    SupportsHostAdmin,
    SupportsKeptFiles,
)
from shunter.model import views
from shunter.model.errors import ForbiddenError, InvalidInputError, NotFoundError, job_replaced, no_such_job
from shunter.model.job import SNAPSHOT_ANNOTATION, check_name
from shunter.model.submission import Submission
from shunter.model.units import name_some

if TYPE_CHECKING:
    from shunter.client.request import JobRequest
    from shunter.client.resource_options import Priority
    from shunter.client.studies import Studies
    from shunter.client.traces import ParentSpan
    from shunter.manifests.reading import Manifests
    from shunter.model.workloads import Object
    from shunter.profiling.profile import Profile

_View = TypeVar("_View")


class LocalJobs(Jobs, SupportsKeptFiles, SupportsHostAdmin):
    """The daemon's jobs in one namespace, which run as processes of this machine."""

    backend = LOCAL
    uses_images = on_cluster = False

    def __init__(self, connection: Connection, namespace: str) -> None:
        self.connection, self._namespace = connection, namespace

    @property
    def namespace(self) -> str:
        return self._namespace

    @property
    def studies(self) -> "Studies":
        from shunter.client.daemon.studies import LocalStudies

        return LocalStudies(self.connection, self.namespace, self._prepare)

    def start(self, request: "JobRequest", parent: "ParentSpan | None") -> views.JobView:
        from shunter.client.daemon.submitting import build_submission, note_submitted
        from shunter.client.extras import with_extras

        request, notify = self._prepare(request), self.connection.notify
        submission = build_submission(request, self.namespace, parent, notify)
        with with_extras(submission, request.extras, request.project, notify) as made:
            receipt = self.submit(made)
        note_submitted(request, receipt.notes, "the job runs", notify)
        return receipt.job

    def submit(self, submission: Submission) -> views.Receipt:
        """Send the daemon a submission that is already built."""
        body = encode_json(submission, "a name, label, variable or argument of the job is not valid Unicode")
        return self.connection.call("POST", "/v1/jobs", views.Receipt, body=body)

    def runtimes(self) -> list[RuntimeView]:
        from shunter.core.frameworks.runtimes import RUNTIMES

        return [self.runtime(name) for name in RUNTIMES]

    def runtime(self, name: str) -> RuntimeView:
        from shunter.core.frameworks.runtimes import find_runtime

        return RuntimeView(name, find_runtime(name).framework)

    def search(
        self,
        *,
        runtime: str | None = None,
        states: Sequence[str] = (),
        most_finished: int | None = None,
        everywhere: bool = False,
    ) -> views.JobList:
        if runtime is not None:
            self.runtime(runtime)
        namespace = None if everywhere else self.namespace
        query = {"namespace": namespace, "runtime": runtime, "states": states, "most_finished": most_finished}
        pages: list[views.JobList] = []
        after: int | None = 0
        while after is not None:
            pages.append(self.connection.call("GET", "/v1/jobs", views.JobList, query | {"after": after}))
            after = pages[-1].next
        if note := next((note for page in pages for note in page.notes), None):
            self.connection.notify(note)
        return views.JobList([job for page in pages for job in page.jobs], pages[0].left_out)

    def get(self, name: str) -> views.JobView:
        return self._call_on_job("GET", name, "", views.JobView)

    def next_change(self, job: views.JobView, seconds: float = 30) -> views.JobView:
        latest = self._call_on_job(
            "GET", job.name, "", views.JobView, version=job.version, wait=long_poll_seconds(seconds)
        )
        if latest.uid != job.uid:
            raise job_replaced(job.name)
        return latest

    def cancel(self, name: str, *, force: bool = False, uid: str | None = None) -> views.JobView:
        return self._call_on_job("POST", name, "/cancel", views.JobView, force=force, uid=uid)

    def suspend(self, name: str, *, uid: str | None = None) -> views.JobView:
        return self._call_on_job("POST", name, "/suspend", views.JobView, uid=uid)

    def resume(self, name: str, *, uid: str | None = None) -> views.JobView:
        return self._call_on_job("POST", name, "/resume", views.JobView, uid=uid)

    def rerun(
        self,
        name: str,
        new_name: str | None = None,
        after: Sequence[str] | None = None,
        separate_stderr: bool = False,
        *,
        uid: str | None = None,
    ) -> views.JobView:
        asked = {
            "uid": os.urandom(16).hex(),
            "name": None if new_name is None else check_name(new_name),
            "after": after and [check_name(each, "the prerequisite") for each in after],
            "separate_stderr": separate_stderr,
        }
        with self._snapshot_for_rerun(name, str(asked["uid"])) as snapshots:
            body = msgspec.json.encode(asked | {"snapshots": snapshots})
            receipt = self.connection.call("POST", f"{self._path(name)}/rerun", views.Receipt, {"uid": uid}, body)
        for note in receipt.notes:
            self.connection.notify(note)
        return receipt.job

    def prioritize(self, name: str, priority: "Priority", *, uid: str | None = None) -> views.JobView:
        value, class_name = priority
        return self._call_on_job(
            "POST", name, "/priority", views.JobView, priority=value, priority_class=class_name, uid=uid
        )

    def fetch_files(self, name: str, path: str, target: Path) -> None:
        from shunter.client.copying import copy_here

        if (folder := self.get(name).checkpoint_dir) is None:
            raise ForbiddenError(f"job {name!r} is another user's, so its files cannot be copied")
        if os.path.isabs(path) and self.uses_images and not Path(path).is_relative_to(folder):
            raise InvalidInputError(f"{path} is outside $SHUNTER_CHECKPOINT_DIR; a volume's files are in its source")
        if not (source := Path(folder, path)).exists():
            raise NotFoundError(f"cannot copy {name}:{path}: there is no {source}")
        if target.resolve().is_relative_to(source.resolve()):
            raise InvalidInputError(f"cannot copy {source} into itself")
        copy_here(source, target)

    def hooks(self, name: str) -> list[views.HookView]:
        return self._call_on_job("GET", name, "/hooks", list[views.HookView])

    def delete(
        self,
        names: Sequence[str],
        force: bool,
        before_removal: JobCallback | None = None,
        *,
        checkpoints: bool = False,
        uids: Mapping[str, str] = {},
    ) -> Iterator[views.JobView]:
        for job in map(self.wait_until_settled, [self.cancel(name, force=force, uid=uids.get(name)) for name in names]):
            if before_removal:
                before_removal(job)
            with contextlib.suppress(NotFoundError):  # Someone else deleted it, or a repeated request did.
                self.connection.delete(self._path(job.name), job.name, {"checkpoints": checkpoints, "uid": job.uid})
            if snapshot := job.annotations.get(SNAPSHOT_ANNOTATION):
                self.connection.notify(
                    f"the snapshot of {job.name} stays, with the files that it wrote there: {snapshot}"
                )
            yield job

    def kept_files(self, *, everywhere: bool = False) -> list[views.KeptFiles]:
        query = {"namespace": None if everywhere else self.namespace}
        return self.connection.call("GET", "/v1/kept", list[views.KeptFiles], query)

    def find_kept(self, name: str) -> views.KeptFiles | None:
        for ask in (self.get, lambda name: self.studies.get(name)):
            with contextlib.suppress(NotFoundError):
                ask(name)
                return None
        found = [each for each in self.kept_files() if name in (each.id, each.name)]
        if len(found) > 1:
            ids = name_some([each.id for each in found])
            raise InvalidInputError(f"several deleted jobs were named {name!r}; give the ID of one: {ids}")
        return found[0] if found else None

    def delete_kept(self, files: views.KeptFiles) -> None:
        self.connection.delete("/v1/kept", files.name, {"namespace": files.namespace, "id": files.id})

    def events(self, name: str) -> list[views.JobEvent]:
        return self._call_on_job("GET", name, "/events", list[views.JobEvent])

    def events_between(self, name: str, after: int, until: int) -> list[views.JobEvent]:
        return self.events(name)[after:until]

    def explain(self, name: str, *, fresh: bool = True) -> views.Explanation:
        return self._call_on_job("GET", name, "/why", views.Explanation)

    def trace(self, name: str) -> views.JobTrace:
        return self._call_on_job("GET", name, "/trace", views.JobTrace)

    def points(self, name: str) -> list[views.MetricPoint]:
        # The output is asked for first, so a value that was reported and then printed never counts as printed.
        printed = self._call_on_job("GET", name, "/printed", views.PrintedPoints)
        if printed.unread_bytes:
            self.connection.notify(
                f"the output of {name} is long, and its middle is not yet searched for metrics; ask again to read on"
            )
        points: list[views.MetricPoint] = []
        while True:
            points += (page := self._call_on_job("GET", name, "/points", list[views.MetricPoint], skip=len(points)))
            if len(page) < POINTS_IN_A_PAGE:
                return views.most_trusted(points, printed.points)

    def profile(self, name: str, seconds: float, step: str | None, idle: bool) -> "Profile":
        from shunter.profiling.profile import Profile

        query = {"seconds": seconds, "step": step, "idle": idle}
        return self.connection.call("GET", f"{self._path(name)}/profile", Profile, query, takes=seconds)

    def control_plane_profile(self, seconds: float, system_namespace: str | None = None) -> "Profile":
        from shunter.profiling.profile import Profile

        return self.connection.call("GET", "/v1/profile", Profile, {"seconds": seconds})

    def logs(
        self, name: str, step: str | None, *, follow: bool, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[views.LogPage]:
        return self._log_pages(name, follow, step=step, attempt=attempt, tail=tail)

    def log_tail(
        self, name: str, step: str, lines: int, most_bytes: int, attempt: int | None = None
    ) -> Iterator[views.LogPage]:
        return self._log_pages(name, False, step=step, attempt=attempt, tail=lines, tail_bytes=most_bytes)

    def queues(self) -> list[views.QueueView]:
        return self.connection.call("GET", "/v1/queues", list[views.QueueView])

    def nodes(self) -> list[views.NodeView]:
        return self.connection.call("GET", "/v1/nodes", list[views.NodeView])

    def applied_objects(self) -> list[views.AppliedView]:
        return self.connection.call("GET", "/v1/objects", list[views.AppliedView])

    def check_manifests(self, sources: Sources) -> "Manifests":
        from shunter.client.daemon.apply import check_files

        return check_files(sources, self.namespace, self.uses_images)

    def apply_manifests(self, sources: Sources) -> views.ChangeReport:
        from shunter.client.daemon.apply import apply_files

        return apply_files(self.connection, self.namespace, sources)

    def delete_objects(self, identities: Mapping[str, "Object"], force: bool, checkpoints: bool) -> views.ChangeReport:
        from shunter.client.daemon.apply import delete_objects

        def jobs_in(namespace: str | None) -> Jobs:
            return LocalJobs(self.connection, namespace or self.namespace)

        return delete_objects(self.connection, jobs_in, identities, force, checkpoints)

    def cordon(self, action: Literal["cordon", "uncordon", "drain"], cards: Iterable[str]) -> list[views.NodeView]:
        body = encode_json({"action": action, "cards": list(cards)}, "a name is not valid Unicode")
        return self.connection.call("POST", "/v1/cordons", list[views.NodeView], body=body)

    def daemon_metrics(self, as_json: bool) -> bytes:
        return self.connection.request("GET", "/metrics", {"format": "json" if as_json else None})

    def _prepare(self, request: "JobRequest") -> "JobRequest":
        """Return the request as the daemon is to get it. The container backend adds its engine and image here."""
        from shunter.client.requirements import with_requirements

        return with_requirements(request, in_image=False)

    def _snapshot_for_rerun(self, name: str, uid: str) -> contextlib.AbstractContextManager[tuple[str, str] | None]:
        """Return a context that copies a finished job's snapshot for the rerun whose uid is `uid`.

        It yields the old and the new snapshot's folders, or None if there is nothing to copy.
        """
        with contextlib.suppress(NotFoundError):  # The name may be a study's, and the daemon's error says so.
            job = self.get(name)
            if SNAPSHOT_ANNOTATION in job.annotations and job.state.finished:
                from shunter.client.daemon.snapshots import copy_snapshot_for_rerun

                return copy_snapshot_for_rerun(job, uid, self.connection.notify)
        return contextlib.nullcontext()

    def _log_pages(self, name: str, follow: bool, **query: object) -> Iterator[views.LogPage]:
        """Yield pages of the job's log until its present end, or with `follow` until the job ends."""
        while True:
            page = self._call_on_job("GET", name, "/logs", views.LogPage, **query)
            yield page
            if page.done or (page.caught_up and not follow):
                return
            query.update(cursor=page.cursor, version=page.version, wait=long_poll_seconds() if follow else 0)

    def _call_on_job(self, method: str, name: str, part: str, kind: type[_View], **query: object) -> _View:
        """Send a request to the job's path with `part` added, and decode the answer as `kind`."""
        return self.connection.call(method, self._path(name) + part, kind, query)

    def _path(self, name: str) -> str:
        return object_path(self.namespace, "jobs", name, no_such_job)
