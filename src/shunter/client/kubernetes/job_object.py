"""Reads a job from its Kubernetes object and the operator's record on it."""

import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from shunter.client.traces import parse_traceparent
from shunter.core.explain.job_views import view_job
from shunter.core.explain.not_waiting import explain_state
from shunter.injob.otel_settings import CONSOLE, requested_exporters
from shunter.kube.record import JobRecord, annotations_of, uid_of
from shunter.manifests.k8s import checkpoints, names
from shunter.manifests.k8s.times import parse_time
from shunter.manifests.parsing.paths import at
from shunter.model.job import DEFAULT_QUEUE, MOST_REPLICAS, Job, Role, TraceContext
from shunter.model.state import STOPPING, JobState
from shunter.model.status import JobStatus
from shunter.model.transitions import Finished
from shunter.model.views import Explanation, JobView, Reason, Reported
from shunter.model.workloads import ApiKind, Object

_SENDING = Reason("Sending", "its snapshot is still being sent; if that lasts, delete the job and submit it again")
UNSEEN = Reason("Unseen", "no operator has seen it yet; if that lasts, run `shunter doctor --backend kubernetes`")
_ENDINGS = dict.fromkeys(("Complete", "Completed", "Succeeded"), JobState.COMPLETE) | {"Failed": JobState.FAILED}
_LEFT_SUSPENDED = "LeftSuspended"
_INTERNAL_ANNOTATIONS = (names.RECORD, names.ASKED, "kubectl.kubernetes.io/last-applied-configuration")


class JobObject(NamedTuple):
    """A job's Kubernetes object, with the job and the status that its record holds. A new one has no record yet."""

    kind: ApiKind
    manifest: Object
    record: JobRecord | None
    job: Job
    status: JobStatus

    @classmethod
    def read(cls, kind: ApiKind, manifest: Object, record: JobRecord | None, name: str = "") -> "JobObject":
        """Build one from an object and its record. With no record, the job and status are guessed from the object.

        `name` is then the job's name, if that is not the object's, as for a pod group.
        """
        job = record.job if record else _unseen_job(kind, manifest, name or manifest["metadata"]["name"])
        annotations = {
            key: value for key, value in annotations_of(manifest).items() if key not in _INTERNAL_ANNOTATIONS
        }
        job = replace(job, labels=manifest["metadata"].get("labels") or {}, annotations=annotations)
        return cls(kind, manifest, record, job, record.status() if record else _unseen_status(manifest))

    @property
    def pending_request(self) -> str:
        """What the user asked for and the operator has yet to do: "cancelled", "suspended", or an empty string."""
        asked, status = self.job.annotations, self.status
        if status.state.finished or status.stopping:
            return ""
        if asked.get(names.CANCEL) in ("true", "force"):
            return "cancelled"
        return "suspended" if asked.get(names.SUSPEND) == "true" and status.state is not JobState.SUSPENDED else ""

    @property
    def ended_attempts(self) -> int:
        return self.status.attempt - 1 if self.status.state.has_processes else self.status.attempt

    @property
    def why_unseen(self) -> Reason:
        """The reason why the job has no record, unless the operator has refused it."""
        return _SENDING if names.SENDING in self.job.annotations else UNSEEN

    @property
    def has_called_hooks(self) -> bool:
        return bool(self.record and self.record.memo.get("hooksCalled"))

    def explanation(self) -> Explanation:
        """Say why the job is in its state, from what is stored, without asking the operator."""
        job, status, why = self.job, self.status, self.record and self.record.why
        if self.pending_request and self.record:
            reason = Reason(STOPPING, f"it is to be {self.pending_request}, and the operator has yet to act")
        elif why and why.reasons and why.state is status.state:
            return why
        elif status.state is not JobState.QUEUED:
            return self._with_suspended_note(explain_state(job, status))
        else:
            reason = Reason("Queued", f"waiting in queue {job.queue}") if self.record else self.why_unseen
        return Explanation(status.state, f"{job.name} is {status.state}", (reason,))

    def _with_suspended_note(self, explanation: Explanation) -> Explanation:
        """Add that the object of a finished job is left suspended, since to kubectl it looks as if it still waits."""
        if not (self.record and self.status.state.finished and self.record.memo.get("note")):
            return explanation
        message = f"its {self.kind.kind} object is left suspended, and will not run again"
        return replace(explanation, reasons=(*explanation.reasons, Reason(_LEFT_SUSPENDED, message)))

    def hindrance(self) -> Reason | None:
        """Return what keeps a queued or starting job from running, if there is more to say than its state."""
        if self.status.state not in (JobState.QUEUED, JobState.STARTING) or not (self.record and self.record.why):
            return None
        plain = {"Queued", STOPPING, *(each.code for each in explain_state(self.job, self.status).reasons)}
        return next((each for each in self.explanation().reasons if each.code not in plain), None)

    def view(self, reported: Reported | None = None, pods: dict[str, str] | None = None) -> JobView:
        """Return the job as users are shown it. `pods` has the name of each step's pod."""
        reason, *others = self.explanation().reasons
        claim = checkpoint_claim_of(self.manifest)
        folder = f"claim:{claim}/{checkpoints.folder_of(self.job.name, self.job.uid)}" if claim else None
        view = view_job(self.job, self.status, reason, reported or Reported(), folder, time.time())
        notes = [each.message for each in others if each.code == _LEFT_SUSPENDED]
        # Whether spans are printed to the console depends on the caller's variables, not on the operator's.
        exporters = ({*view.trace_exporters} - {CONSOLE}) | ({*requested_exporters(os.environ)} & {CONSOLE})
        view = replace(view, message="; ".join([view.message, *notes]), trace_exporters=tuple(sorted(exporters)))
        if not pods:
            return view
        return replace(view, replicas=tuple(replace(each, pod=pods.get(each.step)) for each in view.replicas))


def checkpoint_claim_of(job: Object) -> str:
    """Return the claim that a client has given a TrainJob for its checkpoints, or ""."""
    parts = ("trainingRuntimeSpec", "template", "spec", "replicatedJobs")
    patched = (each for patch in at(job, ("spec", "runtimePatches")) or () for each in at(patch, parts) or ())
    specs = (at(each, ("template", "spec", "template", "spec")) or {} for each in patched)
    return next(filter(None, map(checkpoints.claim_in, specs)), "")


def _unseen_job(kind: ApiKind, manifest: Object, name: str) -> Job:
    """Return what can be told of a job from its object alone, before an operator has recorded it."""
    metadata, annotations, uid = manifest["metadata"], annotations_of(manifest), uid_of(manifest)
    nodes, parent = at(manifest, ("spec", "trainer", "numNodes")), parse_traceparent(annotations.get(names.TRACEPARENT))
    return Job(
        uid=uid,
        name=name,
        namespace=metadata["namespace"],
        framework=kind.framework,
        runtime=str(at(manifest, ("spec", "runtimeRef", "name")) or ""),
        title=annotations.get(names.TITLE, ""),
        roles=(Role(replicas=nodes if isinstance(nodes, int) and 0 < nodes <= MOST_REPLICAS else 1),),
        queue=at(metadata, ("labels", names.QUEUE)) or DEFAULT_QUEUE,
        trace=TraceContext(parent.trace_id, parent.span_id, parent.sampled) if parent else TraceContext(uid),
    )


def _unseen_status(manifest: Object) -> JobStatus:
    """Return the status of a job with no record: Queued, unless it had ended under another controller."""
    created = parse_time(manifest["metadata"].get("creationTimestamp")) or 0
    status = JobStatus(submitted_at=created, queued_at=created, changed_at=created)
    for condition in at(manifest, ("status", "conditions")) or ():
        if condition.get("status") == "True" and (state := _ENDINGS.get(condition.get("type"))):
            ended = parse_time(condition.get("lastTransitionTime")) or created
            reason, message = condition.get("reason") or state, condition.get("message") or "it ended without Shunter"
            return replace(status, state=state, end=Finished(ended, state, str(reason), message, None))
    return status
