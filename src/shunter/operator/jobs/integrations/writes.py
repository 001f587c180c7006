"""The writes to jobs whose pods others make, and to their pods, and a limit on how often a record is stored."""

import time

from shunter.kube.api.async_client import Api, ApiError
from shunter.kube.pods.status import is_terminating
from shunter.kube.record import annotations_of
from shunter.manifests.integrations.admitted import Merge, avoid_nodes, pin_to_node
from shunter.manifests.integrations.batch import JOB
from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.integrations.pods import without_gates
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.kubeflow.trainjob.names import JOB_SET_NAME
from shunter.manifests.parsing.paths import at, escape_pointer, json_patch, with_value
from shunter.model.status import JobStatus
from shunter.model.workloads import ApiKind, Object
from shunter.operator.jobs.interface import TrackedJob

_STEP_NEWS_SECONDS = 10
_FAILED_TEST = "rejected our request due to an error in our request"
"""All that the API server says of a JSON patch that does not apply."""
_TEMPLATE = ("spec", "template")


async def patch_changes(api: Api, kind: ApiKind, old: Object, new: Object) -> Object:
    """Patch an object from `old` to `new`, and raise a conflict if it has changed meanwhile.

    It goes by the generation and not the resourceVersion, which each write of the status would outdate.
    """
    metadata = old["metadata"]
    operations = json_patch(old, new, guarded=True)
    if not operations:
        return old
    same = {"/metadata/uid": metadata["uid"]}
    if any(not each["path"].startswith("/metadata/") for each in operations):
        same["/metadata/generation"] = metadata.get("generation")
        same[f"/metadata/labels/{escape_pointer(names.QUEUE)}"] = label_of(old, names.QUEUE)
    tests = [{"op": "test", "path": path, "value": value} for path, value in same.items() if value]
    try:
        return await api.patch(kind, metadata["namespace"], metadata["name"], [*tests, *operations], style="json")
    except ApiError as error:
        if error.status == 422 and _FAILED_TEST in str(error):
            raise ApiError(f"{kind.kind} {metadata['name']} has changed meanwhile", 409, "Conflict") from None
        raise


async def clear_start_time(api: Api, job: Object, wanted: Object) -> None:
    """Clear a batch Job's start time if its template is to change, which is allowed only without one."""
    if at(job, ("status", "startTime")) and job["spec"]["template"] != wanted["spec"]["template"]:
        metadata = job["metadata"]
        patch = {"metadata": {"uid": metadata["uid"]}, "status": {"startTime": None}}
        await api.patch(JOB, metadata["namespace"], metadata["name"], patch, subresource="status")


async def unmerge_jobs(api: Api, job_set: Object, merge: Merge) -> None:
    """Take a flavor out of the Jobs that a suspended JobSet keeps.

    When a JobSet is resumed, its controller merges each template's selector and tolerations into those of its Jobs and
    removes nothing. So the labels of the last flavor would stay beside those of the next.
    """
    if not any(each.steers or each.annotations for each in merge.roles.values()):
        return
    metadata = job_set["metadata"]
    for job in await api.list(JOB, metadata["namespace"], selector=f"{JOB_SET_NAME}={metadata['name']}"):
        is_its_own = any(each["uid"] == metadata["uid"] for each in job["metadata"].get("ownerReferences") or ())
        template = at(job, _TEMPLATE)
        additions = merge.roles.get(label_of(template, names.ROLE))
        if is_its_own and additions and job["spec"].get("suspend"):
            wanted = with_value(job, _TEMPLATE, additions.remove_from(template))
            await clear_start_time(api, job, wanted)
            await patch_changes(api, JOB, job, wanted)


async def delete_pod(api: Api, pod: Object, job: Object) -> None:
    """Delete a job's pod, with a grace of one second if the job is cancelled by force."""
    metadata, grace = pod["metadata"], 1 if annotation_of(job, names.CANCEL) == "force" else None
    if not is_terminating(pod) or (grace and metadata.get("deletionGracePeriodSeconds", 0) > grace):
        await api.delete(POD, metadata["namespace"], metadata["name"], uid=metadata["uid"], grace_seconds=grace)


def with_annotations(manifest: Object, annotations: dict[str, str]) -> Object:
    return dict(with_value(manifest, ("metadata", "annotations"), annotations_of(manifest) | annotations))


def released_pod(pod: Object, step: str, attempt: int, node: str, avoid: tuple[str, ...] = ()) -> Object:
    """Return the pod without its gates, marked with its step and attempt, and pinned to `node` if that is given."""
    pod = with_annotations(without_gates(avoid_nodes(pod, avoid)), {names.STEP: step, names.ATTEMPT: str(attempt)})
    return pin_to_node(pod, node) if node else pod


class RecordThrottle:
    """Puts off storing a record whose only news is of single steps, which can be learnt again from the pods."""

    def __init__(self) -> None:
        self._summary: object = None
        self._version = 0
        self._stored_at = 0.0
        self._behind = False

    def can_wait(self, tracked: TrackedJob, status: JobStatus) -> bool:
        """Tell whether storing the record can be put off, and note if the stored one is then behind."""
        is_unchanged = self._summary == self.summary(tracked, status)
        waits = status.state.has_processes and is_unchanged and self._seconds_left() > 0
        self._behind = waits and status.version != self._version
        return waits

    def note_stored(self, summary: object, status: JobStatus) -> None:
        """Note that the record has been stored with this summary and status."""
        if (summary, status.version) != (self._summary, self._version):
            self._stored_at = time.monotonic()
        self._summary, self._version, self._behind = summary, status.version, False

    def due(self, now: float) -> float | None:
        """Return when a write that was put off is due, or None if there is none."""
        return now + max(0, self._seconds_left()) if self._behind else None

    @staticmethod
    def summary(tracked: TrackedJob, status: JobStatus) -> object:
        """Return the parts of a job's record whose change must be stored at once."""
        record = tracked.record
        progress = status.state, status.attempt, status.port, status.intent, status.failure
        reasons = record.why and [each.code for each in record.why.reasons]
        return progress, record.job, record.asked, reasons, frozenset(tracked.memo.unmended)

    def _seconds_left(self) -> float:
        """Return how much longer a write may be put off."""
        return self._stored_at + _STEP_NEWS_SECONDS - time.monotonic()
