"""Moments in the leader's work that a real API server cannot bring about at will."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from shunter.core.control import events
from shunter.core.control.actions import Record
from shunter.core.control.controller import Controller
from shunter.kube.pods.cache import Pods
from shunter.kube.record import FORMAT, JobRecord
from shunter.model.queues import Catalog, Defaults
from shunter.model.resources import Resources
from shunter.model.status import JobStatus, advance
from shunter.model.transitions import Admitted, Cause, Evicted, Requeued
from shunter.operator.jobs.interface import JobKey, TrackedJob
from shunter.operator.jobs.training.adapter import TrainingAdapter
from shunter.operator.leader.reconciler import JobReconciler
from shunter.operator.leader.scheduler import Scheduler, SchedulerError
from shunter.operator.leader.tracker import JobTracker
from shunter.telemetry.metrics import Metrics
from tests.core.builders import machine, make_job


def tracked_job(name):
    manifest = {"metadata": {"uid": name, "generation": 1, "resourceVersion": "1"}}
    record = JobRecord(format=FORMAT, job=make_job(name))
    return TrackedJob(JobKey("kubeflow.org/PyTorchJob", "default", name), manifest, None, record, JobStatus())


def test_a_job_that_the_controller_fails_on_is_not_in_the_one_that_is_built_next(monkeypatch):
    bad, good, records, handle = tracked_job("bad"), tracked_job("good"), [], Controller.handle

    def failing(controller, event, now):
        if event == events.Submit(bad.job):
            raise ZeroDivisionError
        return handle(controller, event, now)

    async def submit_both():
        jobs = {}
        scheduler = Scheduler(jobs, Metrics(Mock()), records.append)
        scheduler.start((machine(cpu=1),), events.Configure(Catalog(), Defaults()), {})
        scheduler.apply(events.Recover())
        jobs[bad.job.uid] = bad
        with pytest.raises(SchedulerError, match="ZeroDivisionError"):
            scheduler.apply(events.Submit(bad.job))
        scheduler.apply(events.Submit(good.job))

    monkeypatch.setattr(Controller, "handle", failing)
    asyncio.run(submit_both())
    assert {each.job.name: each.status.state for each in records} == {"good": "Starting"}


def test_news_of_nodes_and_outside_pods_outlives_an_event_that_the_controller_fails_on(monkeypatch):
    job, records, handle = tracked_job("job"), [], Controller.handle
    nodes = events.NodesChanged((machine(cpu=1, name="x"), machine(cpu=1, name="y")))
    poison, outsider = (events.Occupied(key, "x", Resources(cpu_millis=1000)) for key in ("poison", "pod"))
    fails_once = [nodes]

    def failing(controller, event, now):
        if event in fails_once or poison in (event, *getattr(event, "reports", ())):
            fails_once.clear()
            raise ZeroDivisionError
        return handle(controller, event, now)

    async def tell():
        scheduler = Scheduler({}, Metrics(Mock()), records.append)
        scheduler.start((), events.Configure(Catalog(), Defaults()), {})
        scheduler.apply(events.Recover())
        for event in (nodes, events.Reports((poison, outsider))):
            with pytest.raises(SchedulerError):
                scheduler.apply(event)
        scheduler.apply(events.Submit(job.job))

    monkeypatch.setattr(Controller, "handle", failing)
    job.record = replace(job.record, job=make_job("job", cpu=1))
    asyncio.run(tell())
    assert [place.node for place in records[-1].status.plan] == ["y"]


def test_a_leader_that_is_stopping_drops_the_sync_that_was_on_its_way():
    hooks = Mock(cluster_changes=Mock(return_value=[]))

    async def stop():
        tracker = JobTracker(Mock(), Mock(room_changes=lambda **_: []), hooks)
        tracker.scheduler = Mock()
        tracker.recover()
        tracker.sync_soon()
        tracker.close()
        await asyncio.sleep(0)

    asyncio.run(stop())
    assert hooks.cluster_changes.call_count == 1


def test_an_admission_is_not_stored_before_the_eviction_that_made_room_for_it():
    victim, newcomer, stored = tracked_job("victim"), tracked_job("newcomer"), []
    for tracked, facts in (
        (victim, [Admitted(0, ()), Evicted(1, Cause.IN_QUEUE, "preempted", by="newcomer"), Requeued(1)]),
        (newcomer, [Admitted(1, ())]),
    ):
        for fact in facts:
            before, tracked.status = tracked.status, advance(tracked.status, fact)
            tracked.uncommitted.append(Record(tracked.job, fact, before, tracked.status))

    async def commit(tracked, *_):
        stored.append(tracked.job.name)

    adapter = Mock(commit=commit, carry_out=AsyncMock(return_value=None))
    jobs = {each.key: each for each in (victim, newcomer)}
    tracker = Mock(jobs=jobs, adapters={victim.key.framework: adapter})
    reconciler = JobReconciler(Mock(), tracker, Mock(), (), Mock())
    reconciler.why_writer = Mock(update=Mock(return_value=False))

    async def reconcile():
        tracker.scheduler.on_eviction(victim)
        for tracked in (newcomer, victim, newcomer):
            await reconciler.reconcile(tracked.key)

    asyncio.run(reconcile())
    assert stored == ["victim", "newcomer"]


@pytest.mark.parametrize("write", ["record", "status"])
def test_an_order_that_overtakes_the_answer_to_a_write_is_kept(write):
    tracked = tracked_job("job")
    metadata = tracked.manifest["metadata"]
    ordered = {"metadata": metadata | {"resourceVersion": "3", "annotations": {"shunter/cancel": "force"}}}

    async def overtaken(*_, **__):
        tracked.manifest = ordered
        return {"metadata": metadata | {"resourceVersion": "2"}}

    context = Mock(api=Mock(patch=overtaken, write_status=overtaken), pods=Pods())
    adapter = TrainingAdapter(Mock(), context, Mock(), {}, None)
    if write == "record":
        asyncio.run(adapter.commit(tracked, tracked.status, lambda: "{}"))
    else:
        asyncio.run(adapter.carry_out(tracked, tracked.status, 0))
    assert tracked.manifest is ordered
