"""Moments that a real API server cannot be held at. Here nothing is stepped, or looked up, unless the test does it."""

import asyncio
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from shunter.core.tuning.events import JobEnded
from shunter.kube.api.errors import OUTCOME_UNKNOWN, ApiError
from shunter.kube.pods.cache import Pods
from shunter.manifests.kinds import JOB_KINDS
from shunter.model.state import JobState
from shunter.model.studies.trials import Point, Trial, TrialState
from shunter.operator.leader.prerequisites import PrerequisiteWatch
from shunter.operator.studies import validation
from shunter.operator.studies.context import StudyContext
from shunter.operator.studies.experiment import ExperimentReconciler
from shunter.operator.studies.job_kinds import JobKind
from shunter.operator.studies.statuses import ExperimentMemo
from shunter.operator.studies.trial.pods import TrialPodIndex
from tests.operator.trials import child_of, experiment, job, training

PLACE = {"namespace": "team", "generation": 1, "resourceVersion": "1"}
HEAD = {"apiVersion": "kubeflow.org/v1beta1", "kind": "Trial", "metadata": PLACE | {"name": "study-0", "uid": "t-0"}}


@pytest.fixture
def world():
    """As a new leader finds it: a grid of one point, whose trial was running."""
    manifest = experiment(metadata=PLACE | {"uid": "e" * 32}, resumePolicy="LongRunning")
    its_job = child_of(HEAD, job(training()) | {"metadata": PLACE | {"uid": "j-0"}}, "study-0")
    api, pods = AsyncMock(), Pods()
    api.create.side_effect = lambda kind, body: body | {"metadata": body["metadata"] | {"uid": "t-1"}}
    kinds = Mock(**{"tracked.return_value": None, "refusal.return_value": None, "is_over.return_value": False})
    context = StudyContext(
        api,
        kinds,
        TrialPodIndex(api, pods, Mock()),
        Mock(get=lambda *_: None),
        *(Mock() for _ in range(6)),
        PrerequisiteWatch(api, Mock()),
        Mock(),
    )
    kind = JobKind(JOB_KINDS["Job"], Mock(get=lambda *_: its_job), None)
    trial = Trial(number=0, name="study-0", parameters={"x": "1"}, state=TrialState.RUNNING, created_at=1, started_at=1)
    memo, stored = ExperimentMemo(validation.digest_of(manifest)), [validation.StoredTrial(trial, HEAD, {})]
    study = ExperimentReconciler(context, manifest, validation.read(manifest, None), kind, memo, stored)
    return SimpleNamespace(study=study, trial=study.trials["t-0"], job=its_job, pods=pods, context=context)


def add_pod(world, owner):
    pod = {"metadata": PLACE | {"uid": "p-0"}, "spec": {"containers": [training()]}}
    world.pods.changed(None, child_of(owner, pod, "pod"))
    world.context.pods.add_namespace("team")


def test_a_jobs_own_pods_are_known_before_the_namespaces_others_are_traced(world):
    add_pod(world, world.job)
    asyncio.run(world.trial.reconcile())
    assert list(world.trial.pods) == ["p-0"]


def test_a_trial_does_not_end_without_its_points_while_its_pods_are_being_traced(world, monkeypatch):
    add_pod(world, world.job | {"metadata": {"name": "step", "uid": "between"}})
    world.job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    for now, state in ((1000, "Running"), (1030, "Running"), (2000, "MetricsUnavailable")):
        monkeypatch.setattr("shunter.operator.studies.trial.reconciler.time", SimpleNamespace(time=lambda now=now: now))
        asyncio.run(world.trial.reconcile())
        assert world.trial.trial.state == state


def test_an_extension_right_after_a_cancel_repeats_the_point_that_was_cut_short(world):
    study, manifest = world.study, world.study.manifest
    cancelled = manifest | {"metadata": manifest["metadata"] | {"annotations": {"shunter/cancel": "true"}}}
    extended = {"metadata": manifest["metadata"] | {"generation": 2}, "spec": manifest["spec"] | {"maxTrialCount": 2}}
    asyncio.run(study.reconcile(cancelled))
    asyncio.run(study.reconcile(manifest | extended))
    study.progress.handle(JobEnded(0, JobState.CANCELLED, "its study was cancelled"), time.time())
    asyncio.run(study.reconcile(manifest | extended))
    assert study.progress.trials[0].interrupted
    assert [each.parameters for each in study.progress.unfinished.values()] == [{"x": "1"}]


def test_a_trial_that_is_deleted_while_its_job_is_tidied_stays_done(world):
    async def clean_up(now, force):
        world.study.forget("t-0")
        return False

    world.trial.job.clean_up = clean_up
    world.study.progress.handle(JobEnded(0, JobState.FAILED), 2)
    asyncio.run(world.trial.reconcile())
    assert world.trial.done


@pytest.mark.parametrize("error", [ApiError("etcd is full", 500), ApiError("etcd is full", 500, OUTCOME_UNKNOWN)])
def test_a_server_error_on_creating_a_trial_stalls_the_study_until_it_passes(world, error):
    api, manifest, create = world.context.api, world.study.manifest, world.context.api.create.side_effect
    study = ExperimentReconciler(
        world.context,
        manifest,
        validation.read(manifest, None),
        world.study.kind,
        ExperimentMemo(validation.digest_of(manifest)),
        [],
    )
    api.get.return_value, api.create.side_effect = None, error

    def stalls():
        asyncio.run(study.reconcile(study.manifest))
        conditions = api.write_status.call_args.args[2]["conditions"]
        return [each["message"] for each in conditions if each["type"] == "Stalled"]

    assert (stalls(), api.create.call_count) == (["cannot create the Trial study-0: etcd is full"], 1)
    api.create.side_effect = create
    assert (stalls(), [each.name for each in study.trials.values()]) == ([], ["study-0"])


def test_long_text_is_not_kept_among_the_recent_points(world):
    world.trial.store.next_write = AsyncMock()
    asyncio.run(world.trial.report([Point("loss", "a" * 10**6, 1), Point("b" * 10**6, 1.0, 1), Point("loss", 0.5, 2)]))
    assert [each.value for each in world.trial.recent_points()] == [0.5]
