"""Reads the logs of a job's pods, with no line twice after a broken stream, and without Shunter's marked lines.

A marked line is one in which a pod sends a report or a span to Shunter through its log.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from shunter.client.kubernetes.job_object import JobObject
from shunter.client.kubernetes.session import Session
from shunter.kube.api import requests
from shunter.kube.api.client import BlockingApi
from shunter.kube.api.errors import ApiError
from shunter.kube.api.hangup import Hangup
from shunter.kube.pods import kept_logs
from shunter.kube.pods.cache import has_ended
from shunter.kube.pods.kept_logs import KeptLog, read_kept_log
from shunter.kube.pods.log_format import LogDeduplicator, MarkFilter
from shunter.kube.record import annotations_of
from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.integrations.frameworks import TRAINING_APIS
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD, SECRET
from shunter.model.views import MetricPoint
from shunter.model.workloads import Object

_INDEX = "batch.kubernetes.io/job-completion-index"
_JOB_INDEX = "jobset.sigs.k8s.io/job-index"
_JOB_COUNT = "jobset.sigs.k8s.io/replicatedjob-replicas"


class PodLog:
    """The log of one pod's main container, which remembers how far it has been read."""

    def __init__(self, api: BlockingApi, pod: Object, step: str, attempt: int) -> None:
        self.pod, self.step, self.attempt = pod, step, attempt
        self.has_output = False
        """Whether any of it has been read."""
        self._api = api
        self._deduplicator, self._mark_filter = LogDeduplicator(), MarkFilter()

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.pod["metadata"]["uid"])

    @property
    def exists(self) -> bool:
        """Whether the container has ever started."""
        return bool(self._container_status.get("containerID"))

    @property
    def is_complete(self) -> bool:
        """Whether the container has ended for good, so that its log cannot grow."""
        ending = self._container_status.get("state", {}).get("terminated")
        return has_ended(self.pod) or bool(ending and self.pod["spec"].get("restartPolicy") == "Never")

    def read(self, *, follow: bool = False, hangup: Hangup | None = None) -> Iterator[bytes]:
        """Yield the output that has not been read yet."""
        query = {"timestamps": True, "follow": follow, "sinceTime": self._deduplicator.begin()}
        for chunk in self._stream(query, hangup):
            if data := self._mark_filter.feed(self._deduplicator.feed(chunk)):
                self.has_output = True
                yield data

    def finish(self) -> bytes:
        """Return the last bytes, which were held back in case they began a marked line."""
        return self._mark_filter.finish()

    def read_tail(self, count: int) -> bytes:
        """Return the last lines that the job wrote itself. `read` goes on after them."""
        asked, self.has_output = count + 50, True
        while True:
            raw = b"".join(self._stream({"timestamps": True, "tailLines": asked}))
            self._deduplicator, self._mark_filter = LogDeduplicator(), MarkFilter()
            self._deduplicator.begin(at_tail=True)
            lines = re.findall(rb"[^\n]*\n|[^\n]+", self._mark_filter.feed(self._deduplicator.feed(raw)))
            if len(lines) > count or raw.count(b"\n") < asked or not count:
                return b"".join(lines[-count:] if count else ())
            asked *= 8

    def records(self, tail: int | None = None) -> list[bytes]:
        """Return the marked lines, in which the pod sends its reports and spans."""
        mark_filter = MarkFilter(keep=True)
        for chunk in self._stream({"tailLines": tail}):
            mark_filter.feed(chunk)
        return mark_filter.records

    def points(self) -> tuple[list[MetricPoint], list[MetricPoint]]:
        """Return the metrics that the pod has reported, and those that it has printed."""
        # These are imported here, since their patterns take a while to compile and few commands need them.
        from shunter.collectors.printed import ALL_METRICS, PrintedSeries
        from shunter.operator.studies.trial.cursor import LogPosition
        from shunter.operator.studies.trial.log_points import LogPoints

        reader, reported, printed = LogPoints(ALL_METRICS, LogPosition()), list[MetricPoint](), PrintedSeries()
        for chunk in chain(self._stream({"timestamps": True}), [None]):
            batch = reader.feed(chunk or b"", last=chunk is None and self.is_complete)
            reported += (replace(each, attempt=self.attempt) for each in batch.reported)
            printed.add(batch.printed)
        return reported, printed.points(self.attempt)

    @property
    def _container_name(self) -> str:
        containers = [each["name"] for each in self.pod["spec"]["containers"]]
        named = annotations_of(self.pod).get(names.CONTAINER)
        return str(named if named in containers else containers[0])

    @property
    def _container_status(self) -> Object:
        statuses = self.pod.get("status", {}).get("containerStatuses") or ()
        return next((each for each in statuses if each["name"] == self._container_name), {})

    def _stream(self, query: requests.Query, hangup: Hangup | None = None) -> Iterator[bytes]:
        """Yield the raw log. There is none if the pod is gone, or its container has not started or was cleared away."""
        path = requests.path_of(POD, self.pod["metadata"]["namespace"], self.name, "log")
        try:
            yield from self._api.stream(path, {"container": self._container_name, **query}, hangup)
        except ApiError as error:
            if error.status not in (400, 404):
                raise


class KeptPodLog(PodLog):
    """The log of a pod that is gone, as far as the operator has kept it."""

    def __init__(self, api: BlockingApi, kept: KeptLog) -> None:
        super().__init__(api, {"metadata": {"name": kept.pod, "uid": kept.uid}}, kept.step, kept.attempt)
        self.kept = kept

    @property
    def exists(self) -> bool:
        return True

    @property
    def is_complete(self) -> bool:
        return True

    def points(self) -> tuple[list[MetricPoint], list[MetricPoint]]:
        return self.kept.points or super().points()

    def _stream(self, query: requests.Query, hangup: Hangup | None = None) -> Iterator[bytes]:
        lines = re.findall(rb"[^\n]*\n|[^\n]+", self.kept.text)[-(query.get("tailLines") or 0) :]
        yield b"".join(lines if query.get("timestamps") else (line.partition(b" ")[2] for line in lines))


class StepLogs:
    """Finds a job's pods, and gives each a `PodLog` with its step and attempt.

    A pod keeps the step that it first got.
    """

    def __init__(self, session: Session, found: JobObject) -> None:
        self._session, self.found = session, found
        self._logs: dict[str, PodLog] = {}
        self._kept: dict[str, PodLog] = {}
        self.may_read_kept = True
        self._unnumbered = Counter[tuple[str, int]]()

    @property
    def selector(self) -> str:
        """The label selector that lists the job's pods."""
        # A waiting pod group's uid may yet change, so this selects every queued pod, and `for_pods` filters them.
        return names.QUEUE if self.found.kind == POD else f"{names.JOB_UID}={self.found.job.uid}"

    def fetch(self) -> list[PodLog]:
        """List the job's pods, and return their logs with those that are kept of pods that are gone."""
        job, status = self.found.job, self.found.status
        pods = self._session.api.list(POD, job.namespace, selector=self.selector)
        if self.found.kind in TRAINING_APIS and (status.attempt > 1 or len(pods) < len(status.steps)):
            secrets = self._session.list_if_allowed(
                SECRET, job.namespace, selector=self.selector, field_selector=f"type={kept_logs.TYPE}"
            )
            self.may_read_kept, present = secrets is not None, {pod["metadata"]["uid"] for pod in pods}
            for kept in filter(None, map(read_kept_log, secrets or ())):
                if kept.uid not in present and not (kept.uid in self._logs and self._logs[kept.uid].has_output):
                    self._kept.setdefault(kept.uid, KeptPodLog(self._session.api, kept))
        return self.for_pods(pods)

    def for_pods(self, pods: Iterable[Object]) -> list[PodLog]:
        """Return the logs of those pods that are the job's, by attempt and then in the order of the job's steps."""
        own = [pod for pod in pods if label_of(pod, names.JOB_UID) == self.found.job.uid]
        logs = list(self._kept.values())
        for pod in sorted(own, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])):
            if (uid := pod["metadata"]["uid"]) not in self._logs:
                attempt = _read_number(pod, names.ATTEMPT) or max(1, self.found.status.attempt)
                self._logs[uid] = PodLog(self._session.api, pod, self._assign_step(pod, attempt), attempt)
            self._logs[uid].pod = pod
            if uid not in self._kept:
                logs.append(self._logs[uid])
        order = {step: index for index, step in enumerate(self.found.job.steps())}
        return sorted(logs, key=lambda log: (log.attempt, order.get(log.step, len(order))))

    def _assign_step(self, pod: Object, attempt: int) -> str:
        """Return the pod's step. Pods that another controller made with no index take their role's steps in turn."""
        if step := _annotation_or_label(pod, names.STEP):
            return step
        roles = self.found.job.sized_to(self.found.status.plan).roles
        role = next((role for role in roles if role.name == label_of(pod, names.ROLE)), roles[0])
        if _annotation_or_label(pod, _INDEX):
            index = _read_number(pod, _JOB_INDEX) * role.replicas // (
                _read_number(pod, _JOB_COUNT) or 1
            ) + _read_number(pod, _INDEX)
        else:
            index = self._unnumbered[role.name, attempt]
            self._unnumbered[role.name, attempt] += 1
        return f"{role.name}-{index % max(1, role.replicas)}"


def _annotation_or_label(pod: Object, key: str) -> str:
    return annotation_of(pod, key) or label_of(pod, key)


def _read_number(pod: Object, key: str) -> int:
    """Return the number in a pod's annotation or label, or 0 if there is none."""
    text = _annotation_or_label(pod, key)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else 0
