"""Submits a job or a study to a cluster, or a copy of a finished job. A refusal leaves nothing behind."""

import contextlib
import copy
import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

import msgspec

from shunter.client import images
from shunter.client.jobs import RuntimeView
from shunter.client.kubernetes import writes
from shunter.client.kubernetes.files import snapshots
from shunter.client.kubernetes.files.archive import SECRET_PREFIX, Archive
from shunter.client.kubernetes.files.volumes import VolumePod
from shunter.client.kubernetes.job_object import JobObject
from shunter.client.kubernetes.pod_options import check_in_cluster
from shunter.client.kubernetes.prerequisites import find_earlier, set_prerequisites
from shunter.client.kubernetes.runtimes import read_workload, resolve_runtime, view_runtime
from shunter.client.kubernetes.session import Session
from shunter.client.kubernetes.trainjob import train_job_in
from shunter.client.request import JobRequest, warn_of_unread_input
from shunter.kube.api.errors import ApiError
from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.integrations.frameworks import TRAINING_APIS
from shunter.manifests.k8s import names
from shunter.manifests.katib.names import EXPERIMENT, EXPERIMENT_LABEL
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.parsing.paths import at, with_value
from shunter.model.errors import ConflictError, InvalidInputError
from shunter.model.job import check_can_rerun, check_name, rerun_names
from shunter.model.workloads import ApiKind, Object

Build = Callable[[JobRequest, RuntimeView], Object]
_NOT_COPIED = (
    *(
        names.RECORD,
        names.ASKED,
        names.CANCEL,
        names.SUSPEND,
        names.FIRST_PRIORITY,
        names.TRACEPARENT,
        names.TRACESTATE,
    ),
    "kubectl.kubernetes.io/last-applied-configuration",
)
_OWN_SECRET = re.compile(rf'"name":"((?:{writes.CREDENTIALS_PREFIX}|{SECRET_PREFIX})[-0-9a-f]+)"')
_MOST_RERUNS = 1000


def submit(session: Session, kind: ApiKind, request: JobRequest, build: Build) -> Object:
    """Create the TrainJob or the Experiment that `build` makes of the request, send its snapshot, and return it."""
    request = dataclasses.replace(images.with_project(request), name=request.resolve_name())
    request, runtime = resolve_runtime(session, check_in_cluster(session, request))
    earlier = find_earlier(session, request.extras.after)
    data = request.project.pack() if request.project else None

    def build_with(archive: Archive | None) -> Object:
        manifest = build(dataclasses.replace(request, archive=archive), runtime)
        set_prerequisites(manifest, earlier, runtime.trainer_jobs)
        if archive:
            archive.mark(manifest)
        return manifest

    archive = None if data is None else Archive.of(data, on_claim=bool(request.checkpoint_claim and runtime.manifest))
    manifest, uploader = build_with(archive), None
    with contextlib.ExitStack() as stack:
        # The uploader's pod starts while the job's do, which wait for the file.
        if archive and archive.on_claim:
            try:
                uploader = stack.enter_context(VolumePod(session, read_workload(manifest, runtime.manifest)))
            except ApiError as error:
                if error.status != 403:
                    raise
                manifest = build_with(archive := Archive.of(archive.data, on_claim=False))
        if is_held := bool(archive and not uploader and kind != EXPERIMENT):
            manifest["metadata"]["annotations"][names.SENDING] = "true"
        with writes.creating(session, kind, manifest, train_job_in(manifest)["spec"]) as created:
            if archive and uploader:
                snapshots.store_on_claim(session, uploader, archive)
            elif archive:
                snapshots.store_in_secrets(session, archive, writes.reference_to(created))
            if is_held:
                created = writes.annotate(session, kind, created, {names.SENDING: None}, None, subject="the new job")
    warn_of_unread_input(request, session.notify)
    for note in images.submit_notes(request, on_cluster=True):
        session.notify(note)
    return created


def rerun(session: Session, found: JobObject, name: str | None, after: Sequence[str] | None) -> Object:
    """Create a copy of a finished job, which shares its Secrets, and return it. `after` replaces its prerequisites."""
    if found.kind not in TRAINING_APIS:
        raise InvalidInputError(
            f"a {found.kind.kind} is changed as it runs, so it cannot be rerun; apply its manifest again"
        )
    check_can_rerun(found.job.name, found.status.state, label_of(found.manifest, EXPERIMENT_LABEL))
    manifest, awaited = _fresh_copy(found), found.status.awaited
    runtime = found.record and found.record.memo.get("runtime")
    earlier = find_earlier(session, [each.name for each in awaited] if after is None else after)
    set_prerequisites(manifest, earlier, view_runtime(runtime).trainer_jobs if runtime else (), awaited)
    for candidate in (
        [check_name(name)] if name is not None else itertools.islice(rerun_names(found.job.name), _MOST_RERUNS)
    ):
        if name is None and _is_taken(session, found.kind, candidate):
            continue
        manifest["metadata"]["name"] = candidate
        with writes.creating(session, found.kind, manifest, {}) as created:
            for secret in set(_OWN_SECRET.findall(msgspec.json.encode(manifest["spec"]).decode())):
                if not snapshots.share_secret(session, secret, writes.reference_to(created)):
                    raise InvalidInputError(
                        f"the Secret {secret} of job {found.job.name!r} is gone; submit the job again"
                    )
        return created
    raise ConflictError(f"job {found.job.name!r} has {_MOST_RERUNS} reruns; delete some, or add --name")


def _is_taken(session: Session, kind: ApiKind, name: str) -> bool:
    """Tell whether a job of this kind or a study has the name."""
    for each in (kind, EXPERIMENT):
        with contextlib.suppress(ApiError):
            if session.api.get(each, session.namespace, name):
                return True
    return False


def _fresh_copy(found: JobObject) -> Object:
    """Return the job's manifest as it was submitted, not suspended and with no name."""
    source = found.manifest
    labels = dict(source["metadata"].get("labels") or {})
    annotations = {key: value for key, value in found.job.annotations.items() if key not in _NOT_COPIED}
    if first := annotation_of(source, names.FIRST_PRIORITY):
        number, _, class_name = first.partition("/")
        labels = {
            key: value
            for key, value in (labels | {names.PRIORITY_CLASS: class_name}).items()
            if value or key != names.PRIORITY_CLASS
        }
        annotations = {
            key: value
            for key, value in (annotations | {names.PRIORITY: number}).items()
            if value or key != names.PRIORITY
        }
    metadata = {"namespace": found.job.namespace, "labels": labels, "annotations": annotations}
    manifest = {
        "apiVersion": found.kind.api_version,
        "kind": found.kind.kind,
        "metadata": metadata,
        "spec": copy.deepcopy(source["spec"]),
    }
    path = TRAINING_KINDS[found.kind.kind].suspend_path
    return dict(with_value(manifest, path, False)) if at(manifest, path) else manifest
