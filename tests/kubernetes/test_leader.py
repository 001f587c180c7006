"""Moments in the leader's work that a real API server cannot bring about at will."""

import asyncio
from unittest.mock import Mock

import pytest

from shunter.control import events
from shunter.control.controller import Controller
from shunter.kubernetes.driver import Key, Tracked
from shunter.kubernetes.leader.core import Core, CoreError
from shunter.kubernetes.pods import Pods
from shunter.kubernetes.record import FORMAT, JobRecord
from shunter.kubernetes.training.driver import TrainingDriver
from shunter.model.queues import Catalog, Defaults
from shunter.model.status import JobStatus
from shunter.telemetry.metrics import Metrics
from tests.core.builders import machine, make_job


def tracked_job(name):
    manifest = {"metadata": {"uid": name, "generation": 1, "resourceVersion": "1"}}
    record = JobRecord(format=FORMAT, job=make_job(name))
    return Tracked(Key("kubeflow.org/PyTorchJob", "default", name), manifest, None, record, JobStatus())


def test_a_job_that_the_controller_fails_on_is_not_in_the_one_that_is_built_next(monkeypatch):
    bad, good, records, handle = tracked_job("bad"), tracked_job("good"), [], Controller.handle

    def failing(controller, event, now):
        if event == events.Submit(bad.job):
            raise ZeroDivisionError
        return handle(controller, event, now)

    async def submit_both():
        jobs = {}
        core = Core(jobs, Metrics(Mock()), records.append)
        core.start((machine(cpu=1),), events.Configure(Catalog(), Defaults()), {})
        core.apply(events.Recover())
        jobs[bad.job.uid] = bad
        with pytest.raises(CoreError, match="ZeroDivisionError"):
            core.apply(events.Submit(bad.job))
        core.apply(events.Submit(good.job))

    monkeypatch.setattr(Controller, "handle", failing)
    asyncio.run(submit_both())
    assert {each.job.name: each.status.state for each in records} == {"good": "Starting"}


@pytest.mark.parametrize("write", ["record", "status"])
def test_an_order_that_overtakes_the_answer_to_a_write_is_kept(write):
    tracked = tracked_job("job")
    metadata = tracked.manifest["metadata"]
    ordered = {"metadata": metadata | {"resourceVersion": "3", "annotations": {"shunter/cancel": "force"}}}

    async def overtaken(*_, **__):
        tracked.manifest = ordered
        return {"metadata": metadata | {"resourceVersion": "2"}}

    around = Mock(api=Mock(patch=overtaken, write_status=overtaken), pods=Pods())
    driver = TrainingDriver(Mock(), around, {}, None)
    if write == "record":
        asyncio.run(driver.commit(tracked, tracked.status, lambda: "{}"))
    else:
        asyncio.run(driver.carry_out(tracked, tracked.status, 0))
    assert tracked.manifest is ordered
