"""The parts of the operator that every Experiment's and Trial's reconciler uses."""

from collections.abc import Callable
from typing import NamedTuple

from shunter.kube.api.async_client import Api
from shunter.kube.informer import Watch
from shunter.model.views import Span
from shunter.model.workloads import Object, Workload
from shunter.operator.event_recorder import EventRecorder
from shunter.operator.leader.prerequisites import PrerequisiteWatch
from shunter.operator.studies.job_kinds import JobKinds
from shunter.operator.studies.trial.pods import TrialPodIndex
from shunter.telemetry.study_metrics import StudyMetrics


class StudyContext(NamedTuple):
    """The API client, the caches and the callbacks that the study controller shares with its reconcilers."""

    api: Api
    kinds: JobKinds
    pods: TrialPodIndex
    trials: Watch
    """The watch of Trials, which holds only their metadata."""
    recorder: EventRecorder
    metrics: StudyMetrics
    send_span: Callable[[Span], None]
    wake_study: Callable[[tuple[str, str]], None]
    """Queues a reconcile of the Experiment with this namespace and name."""
    wake_trial: Callable[[str], None]
    """Queues a reconcile of the Trial with this uid."""
    register_trial: Callable[[str, str, tuple[str, str]], None]
    """Registers a Trial that has work left, given its uid, its name and its Experiment's key."""
    prerequisites: PrerequisiteWatch
    read_train_job: Callable[[Object], Workload]
    """Reads a TrainJob with the runtime that it names, or raises a ShunterError."""
