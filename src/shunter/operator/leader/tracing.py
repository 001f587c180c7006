"""Exports jobs' spans to where the operator's own `OTEL_*` variables say.

Spans that are made inside pods are written to the pods' logs by the launcher, so a pod needs neither the OpenTelemetry
collector's address nor its credentials. A log is followed while its pod runs, since it is gone as soon as the pod is
deleted. Nothing is stored: a new leader sends the spans of running jobs again, with the same ids.
"""

import os
import re
import time
from collections.abc import Callable
from functools import partial

from shunter.injob import variables
from shunter.injob.marks import MARK
from shunter.injob.otel_settings import CONSOLE, OTLP, requested_exporters
from shunter.kube.api.async_client import Api
from shunter.kube.pods import containers
from shunter.kube.pods.cache import Pods
from shunter.kube.pods.log_format import STAMP
from shunter.kube.record import JobRecord, annotations_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.times import format_time, parse_time
from shunter.model import transitions as facts
from shunter.model.views import Span
from shunter.model.workloads import Object
from shunter.operator.jobs.interface import TrackedJob
from shunter.operator.studies.trial.log_stream import LogFollower
from shunter.telemetry.job_reports import end_as_cancelled, read_spans
from shunter.telemetry.spans import job_spans

_ENDINGS = (facts.Requeued, facts.Suspended, facts.Finished)
_MOST_STREAMS = 512
"""Further pods wait for a turn."""
_MOST_SPANS_PER_POD = 50_000
_LONGEST_LINE = 2**17
_SPAN_LINE = re.compile(re.escape(MARK) + rb'(\{"span":[^\n]*)\n')


class SpanSender:
    """Exports a job's spans whenever an attempt or the job ends. The record shows which spans were sent before."""

    def __init__(self) -> None:
        self.exporters = tuple(name for name in requested_exporters(os.environ) if name in (OTLP, CONSOLE))
        if self.exporters:
            from shunter.telemetry.exporters import background_provider

            self._provider = background_provider(self.exporters)

    def send(self, record: JobRecord, new: int) -> None:
        """Export the spans that were ended by the record's last `new` transitions, which have just been committed."""
        if not self.exporters or not record.job.trace.sampled:
            return
        sent, due = _count_until_last_end(record, new), _count_until_last_end(record, 0)
        if due > sent:
            now = min(time.time(), record.transitions[due - 1].at)
            self.send_spans(_unsent_spans(record, sent, due, now))

    def send_deleted(self, record: JobRecord, uncommitted: int) -> None:
        """End the trace of a job that has been deleted, whose last transitions may not have been committed."""
        if not self.exporters or not record.job.trace.sampled:
            return
        now = time.time()
        spans = _unsent_spans(record, _count_until_last_end(record, uncommitted), len(record.transitions), now)
        self.send_spans(
            [end_as_cancelled(each, now, "the job was deleted") if each.end is None else each for each in spans]
        )

    def send_span(self, span: Span) -> None:
        self.send_spans([span])

    def send_spans(self, spans: list[Span]) -> None:
        if self.exporters and spans:
            from shunter.telemetry.replay import replay

            replay(spans, self._provider)

    def close(self) -> None:
        if self.exporters:
            self._provider.shutdown()


def _count_until_last_end(record: JobRecord, left_out: int) -> int:
    """Count the transitions up to the last that ended an attempt or the job, leaving out so many of the newest."""
    counts = range(len(record.transitions) - left_out, 0, -1)
    return next((count for count in counts if isinstance(record.transitions[count - 1], _ENDINGS)), 0)


def _unsent_spans(record: JobRecord, sent: int, due: int, now: float) -> list[Span]:
    """Return the spans of the first `due` transitions, less those that the first `sent` had ended."""
    transitions = record.transitions
    earlier = job_spans(record.job, transitions[:sent], transitions[sent - 1].at, record.before) if sent else []
    done = {span.span_id for span in earlier if span.end is not None}
    return [span for span in job_spans(record.job, transitions[:due], now, record.before) if span.span_id not in done]


class SpanReader:
    """Turns one pod's log into the spans that have ended, each once, over any number of streams that overlap."""

    def __init__(self, trace_id: str) -> None:
        self._trace_id = trace_id
        self._open: dict[str, Span] = {}
        self._ended: set[str] = set()
        self._unfinished = self._stamp = b""

    def begin(self) -> str | None:
        """Start a new stream, and return the time from which to ask for it."""
        self._unfinished = b""
        # A second early, since stdout and stderr are stamped separately, and their lines may be out of order.
        return format_time((parse_time(self._stamp.decode()) or 1) - 1) if self._stamp else None

    def feed(self, chunk: bytes, *, last: bool = False) -> list[Span]:
        """Take the next chunk of the log, and return the spans that ended in it and have not been exported."""
        data = self._unfinished + chunk
        end = data.rfind(b"\n") + 1
        self._unfinished = data[end:][-_LONGEST_LINE:]
        if end and (stamp := STAMP.match(data, data.rfind(b"\n", 0, end - 1) + 1)):
            self._stamp = stamp[0].strip()
        fresh = []
        for span, exported in read_spans(_SPAN_LINE.findall(data, 0, end), self._trace_id):
            is_known = self._open.pop(span.span_id, None)
            has_room = is_known or len(self._open) + len(self._ended) < _MOST_SPANS_PER_POD
            if span.span_id in self._ended or not has_room:
                continue
            if span.end is None:
                self._open[span.span_id] = span
                continue
            self._ended.add(span.span_id)
            if not exported:
                fresh.append(span)
        return fresh

    def unfinished_spans(self, at: float) -> list[Span]:
        """Return the spans that were still open when the pod ended."""
        return [end_as_cancelled(span, at) for span in self._open.values()]


class PodSpans:
    """Follows the logs of traced jobs' pods, and exports the spans in them."""

    def __init__(
        self, api: Api, jobs_of: Callable[[Object], list[TrackedJob]], send: Callable[[list[Span]], None]
    ) -> None:
        self._api, self._jobs_of, self._send = api, jobs_of, send
        self._followers: dict[str, LogFollower] = {}
        self._waiting: dict[str, tuple[Object, str]] = {}
        """By uid, each pod that waits for a turn, with its trace's id."""
        self._seen: set[str] = set()

    def watch(self, pods: Pods) -> None:
        """Follow the pods that are there now, and those to come."""
        pods.listen(self._pod_changed)
        for pod in pods.by_uid.values():
            self._pod_changed(None, pod)

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        """Start or stop following a pod's log as the pod changes. It runs before the pod's job hears of the change."""
        uid = (new or old or {})["metadata"]["uid"]
        if follower := self._followers.get(uid):
            follower.pod, follower.gone = new or follower.pod, new is None
            if new is None or containers.is_over(new, _container_of(new)):
                follower.close()
        if new is None:
            self._seen.discard(uid)
            self._waiting.pop(uid, None)
        elif uid in self._waiting:
            self._waiting[uid] = new, self._waiting[uid][1]
        elif uid not in self._seen and (trace_id := self._trace_to_follow(new)):
            self._seen.add(uid)
            self._waiting[uid] = new, trace_id
            self._follow_more()

    def _trace_to_follow(self, pod: Object) -> str | None:
        """Return the id of the pod's trace if it is sampled and the pod has started Shunter's launcher."""
        traces = [each.job.trace for each in self._jobs_of(pod) if each.status.state.has_processes]
        if not (traces and traces[0].sampled and containers.has_started(pod, _container_of(pod))):
            return None
        given = (each["name"] for container in pod["spec"]["containers"] for each in container.get("env", ()))
        return traces[0].trace_id if any(name.startswith(variables.PARCEL) for name in given) else None

    def _follow_more(self) -> None:
        """Start following the logs of waiting pods, up to the limit on streams."""
        while self._waiting and len(self._followers) < _MOST_STREAMS:
            pod, trace_id = self._waiting.pop(uid := next(iter(self._waiting)))
            reader, container = SpanReader(trace_id), _container_of(pod)
            follower = self._followers[uid] = LogFollower(self._api, pod, container, reader, self._send)
            follower.task.add_done_callback(partial(self._on_log_end, uid, reader))
            if containers.is_over(pod, container):
                follower.close()

    def _on_log_end(self, uid: str, reader: SpanReader, _: object) -> None:
        """Export the spans that a pod left open, once its log has ended, and give its turn to another."""
        follower = self._followers.pop(uid)
        if not follower.task.cancelled():
            ended = containers.exit_of(follower.pod, _container_of(follower.pod)).get("finishedAt")
            self._send(reader.unfinished_spans(parse_time(ended) or time.time()))
            self._follow_more()


def _container_of(pod: Object) -> str:
    """Return the name of the pod's main container, from its annotation."""
    return str(annotations_of(pod).get(names.CONTAINER, ""))
