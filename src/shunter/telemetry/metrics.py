"""Prometheus metrics, derived from transitions as they are committed."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shunter.control.actions import Record
from shunter.model.job import DEFAULT_QUEUE, TRAIN_JOB
from shunter.model.state import JobState
from shunter.model.transitions import Admitted, Submitted

_WAIT_BUCKETS = (0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400, 7 * 86400)

JobCounts = Mapping[tuple[str, str, str], int]
"""Jobs by queue, framework and state."""


class Metrics:
    def __init__(self, count_jobs: Callable[[], JobCounts]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        labels = ("queue", "framework")
        self._submitted = Counter("shunter_workloads", "Jobs submitted.", labels, registry=self._registry)
        self._waits = Histogram(
            "shunter_admission_wait_seconds",
            "Time from joining the queue to being admitted.",
            labels,
            buckets=_WAIT_BUCKETS,
            registry=self._registry,
        )
        self._submitted.labels(DEFAULT_QUEUE, TRAIN_JOB)
        self._waits.labels(DEFAULT_QUEUE, TRAIN_JOB)
        self._registry.register(_JobsByState(count_jobs))
        ProcessCollector(registry=self._registry)

    def observe(self, record: Record) -> None:
        job, fact, before = record.job, record.transition, record.before
        if isinstance(fact, Submitted):
            self._submitted.labels(job.queue, job.framework).inc()
        elif isinstance(fact, Admitted):
            waited = fact.at - (before.retry_at or before.changed_at)
            self._waits.labels(job.queue, job.framework).observe(max(0.0, waited))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def samples(self) -> list[dict[str, object]]:
        return [
            {"name": sample.name, "labels": sample.labels, "value": sample.value}
            for family in self._registry.collect()
            for sample in family.samples
        ]


class _JobsByState(Collector):
    def __init__(self, count_jobs: Callable[[], JobCounts]) -> None:
        self._count_jobs = count_jobs

    def collect(self) -> Iterator[Metric]:
        counts = {(DEFAULT_QUEUE, TRAIN_JOB, str(state)): 0 for state in JobState} | dict(self._count_jobs())
        family = GaugeMetricFamily("shunter_workloads", "Jobs by state.", labels=("queue", "framework", "state"))
        for labels, count in counts.items():
            family.add_metric(labels, count)
        yield family
