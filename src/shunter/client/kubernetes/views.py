"""Gathers a cluster job's status, explanation, events, trace and metrics from its record, Events and pod logs."""

import contextlib
import os
import threading
import time

from msgspec.structs import replace

from shunter.client.jobs import main_step
from shunter.client.kubernetes.finding import JobFinder
from shunter.client.kubernetes.job_object import JobObject
from shunter.client.kubernetes.podlog import KeptPodLog, PodLog, StepLogs
from shunter.client.kubernetes.session import Session
from shunter.core.explain.job_views import job_events
from shunter.injob.pod.output import LINES_BETWEEN_SUMMARIES
from shunter.kube.api.errors import ApiError
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import EVENT
from shunter.manifests.k8s.times import parse_time
from shunter.model.errors import ShunterError
from shunter.model.state import JobState
from shunter.model.units import format_duration, name_some
from shunter.model.views import Explanation, JobEvent, JobTrace, JobView, MetricPoint, Reason, Reported, most_trusted
from shunter.model.workloads import Object
from shunter.telemetry.ids import step_span_id
from shunter.telemetry.job_reports import read_latest, read_reports, read_step_spans
from shunter.telemetry.spans import job_spans

_ANSWER_SECONDS = 3
_LOG_SECONDS = 3
"""How long a node that does not answer may hold up a job's status."""
_MOST_PODS_TRACED = 64


class JobViews:
    """Builds the views of a job that need more requests than the one for its object."""

    def __init__(self, session: Session, finder: JobFinder) -> None:
        self._session, self._finder = session, finder

    def view(self, found: JobObject) -> JobView:
        """Return the job with its pods' names and its leading pod's latest reports, if the caller may read them."""
        if not found.status.attempt:
            return found.view()
        logs = self._logs_if_allowed(found)
        leader, reported = main_step(found.view()), [Reported()]

        def read(log: PodLog) -> None:
            with contextlib.suppress(ShunterError):
                reported.append(read_latest(log.records(tail=2 * LINES_BETWEEN_SUMMARIES)))

        if log := next((log for log in reversed(logs) if log.step == leader and log.exists), None):
            reading = threading.Thread(target=read, args=(log,), daemon=True)
            reading.start()
            reading.join(_LOG_SECONDS)
        return found.view(reported[-1], {log.step: log.name for log in logs if not isinstance(log, KeptPodLog)})

    def explain(self, found: JobObject, fresh: bool) -> Explanation:
        """Say why the job is in its state. With `fresh`, ask the operator; a stored answer says how old it is."""
        if found.status.state not in (JobState.QUEUED, JobState.STARTING):
            return found.explanation()
        if not found.record and (refusal := self._latest_warning(found)):
            return replace(found.explanation(), reasons=(refusal,))
        found, why_stale = (
            self._request_explanation(found) if fresh else (found, "`shunter why` asks for a fresh answer")
        )
        explanation = found.explanation()
        if not found.record:
            return replace(explanation, reasons=(self._latest_warning(found) or found.why_unseen,))
        if not why_stale or explanation is not found.record.why:
            return explanation
        age = format_duration(max(1, round(time.time() - found.record.why_at)))
        as_of = Reason("AsOf", f"this is as of {age} ago; {why_stale}")
        return replace(explanation, reasons=(*explanation.reasons, as_of))

    def events(self, found: JobObject) -> list[JobEvent]:
        """Return the job's recorded events, with the Warning Events about it and its pods."""
        own = recorded_events(found)
        pods = {log.uid: log for log in self._logs_if_allowed(found)} if found.status.attempt else {}
        recorded = {event.message for event in own}
        for warning in self._warning_events(found, of_pods=True):
            uid, message = warning["involvedObject"].get("uid"), warning.get("message", "")
            if (uid in pods or uid == found.manifest["metadata"]["uid"]) and message not in recorded:
                step, attempt = (pods[uid].step, pods[uid].attempt) if uid in pods else (None, found.status.attempt)
                own.append(JobEvent(_event_time(warning), warning.get("reason", ""), message, attempt, step))
        return sorted(own, key=lambda event: event.time)

    def trace(self, found: JobObject) -> JobTrace:
        """Return the spans of the job's record, and those that its pods wrote to their logs."""
        if not found.record:
            return JobTrace(found.view(), [])
        spans = job_spans(found.job, found.record.transitions, time.time(), before=found.record.before)
        by_id = {span.span_id: span for span in spans}
        try:
            logs = [log for log in StepLogs(self._session, found).fetch() if log.exists] if found.status.attempt else []
            if len(logs) > _MOST_PODS_TRACED:
                self._session.notify(f"only the spans made inside the first {_MOST_PODS_TRACED} pods are shown")
            traced = logs[:_MOST_PODS_TRACED]
            for log, records in zip(traced, self._session.for_each(PodLog.records, traced), strict=True):
                if step_span := by_id.get(step_span_id(found.job, log.attempt, log.step)):
                    spans += read_step_spans(records, step_span)[0]
        except ApiError as error:
            self._session.notify(f"the spans made inside the pods are left out: {error}")
        return JobTrace(found.view(), spans)

    def points(self, found: JobObject) -> list[MetricPoint]:
        """Return the metrics that the job's pods have reported, and those that its leading pod has printed."""
        logs = [log for log in StepLogs(self._session, found).fetch() if log.exists]
        leader = main_step(found.view())

        def read(log: PodLog) -> tuple[list[MetricPoint], list[MetricPoint]]:
            return log.points() if log.step == leader else (read_reports(log.records(), log.attempt, Reported())[0], [])

        if gaps := sorted({log.attempt for log in logs if isinstance(log, KeptPodLog) and log.kept.has_gaps}):
            self._session.notify(f"some values of attempt {name_some(list(map(str, gaps)))} came too fast to be kept")
        of_pods = self._session.for_each(read, logs)
        reported = [each for points, _ in of_pods for each in points]
        reported.sort(key=lambda each: (each.attempt, each.time))
        return most_trusted(reported, [each for _, points in of_pods for each in points])

    def _request_explanation(self, found: JobObject) -> tuple[JobObject, str]:
        """Ask the operator for a fresh explanation by annotating the job, and wait up to 3 s for it.

        Return the job, and why its explanation is still stale, or an empty string if it is fresh.
        """
        token, state = os.urandom(6).hex(), found.status.state
        own, change = found.manifest["metadata"], {"metadata": {"annotations": {names.ASKED: token}}}
        try:
            self._session.api.patch(found.kind, own["namespace"], own["name"], change)
            for found in self._finder.watch(found.kind, found.job.name, found.job.uid, _ANSWER_SECONDS):  # noqa: B020
                if found.record and (found.record.asked == token or found.status.state is not state):
                    return found, ""
        except ApiError as error:
            lacks_rights = error.status == 403
            return found, "a fresh answer takes the rights to patch and watch the job" if lacks_rights else str(error)
        return found, "the operator did not answer, so run `shunter doctor --backend kubernetes`"

    def _latest_warning(self, found: JobObject) -> Reason | None:
        """Return the newest Warning Event about the job, which says why the operator has not taken it."""
        latest = max(self._warning_events(found), key=_event_time, default=None)
        return Reason(latest.get("reason") or "Refused", latest.get("message", "")) if latest else None

    def _warning_events(self, found: JobObject, *, of_pods: bool = False) -> list[Object]:
        """List the job's Warning Events, or with `of_pods` all those of its namespace."""
        which = "type=Warning" + ("" if of_pods else f",involvedObject.uid={found.manifest['metadata']['uid']}")
        return self._session.list_if_allowed(EVENT, found.job.namespace, field_selector=which) or []

    def _logs_if_allowed(self, found: JobObject) -> list[PodLog]:
        """Return the logs of the job's pods, or none if the caller may not list pods."""
        try:
            return StepLogs(self._session, found).fetch()
        except ApiError as error:
            if error.status != 403:
                raise
            return []


def recorded_events(found: JobObject) -> list[JobEvent]:
    """Return the events of the job's own record, without Kubernetes' Events."""
    return job_events(found.job, found.record.transitions, found.record.before) if found.record else []


def _event_time(event: Object) -> float:
    stamps = (event.get("lastTimestamp"), event.get("eventTime"), event["metadata"].get("creationTimestamp"))
    return next(filter(None, map(parse_time, stamps)), 0)
