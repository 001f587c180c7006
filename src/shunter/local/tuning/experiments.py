"""An Experiment's trials as processes. Where the template names a place in a pod, each gets its own on this machine."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from shunter.local.moving import with_places_moved
from shunter.local.tuning.places import Places, job_uid
from shunter.local.workloads import workload_of
from shunter.manifests.processes.limits import judge
from shunter.manifests.processes.pods import job_on_one_machine
from shunter.manifests.processes.programs import ContainerProgram, Place, program_of
from shunter.manifests.tuning import injection_containers, names
from shunter.manifests.tuning.experiment import Experiment
from shunter.manifests.tuning.template import is_expanded, render
from shunter.manifests.tuning.trials import TrialSpec
from shunter.model.errors import InvalidInputError
from shunter.model.resources import Node
from shunter.model.study import Study
from shunter.model.submission import JobManifest, StudySubmission, Submission
from shunter.model.trials import Trial
from shunter.model.workloads import Object
from shunter.tuning.settings import checkpoint_folder

KATIB_DB_MANAGER = "katib-db-manager.kubeflow:6789"


class LocalExperiment:
    def __init__(self, asked: StudySubmission, places: Places) -> None:
        assert asked.manifest is not None
        self._study, self._origin, self._runtime, self._places = (
            asked.study,
            asked.origin,
            asked.manifest.runtime,
            places,
        )
        self._containment = asked.containment
        self._experiment = msgspec.convert(asked.manifest.experiment, Experiment)

    def submission(self, trial: Trial) -> Submission:
        template = self._experiment.template
        spec = primary_first(_moved(template.spec, self._moves(trial)), template.primary_container)
        manifest = JobManifest(render(replace(template, spec=spec), self._study, trial), self._runtime)
        workload = workload_of(manifest, self._study.namespace)
        for limit in judge(manifest, workload, contained=bool(self._containment)).limits:
            if limit.refuses:
                raise InvalidInputError(limit.message)
        job = job_on_one_machine(manifest, workload)
        return Submission(job, {}, self._origin, manifest=manifest, containment=self._containment).with_setup()

    def collector(self, trial: Trial) -> ContainerProgram:
        experiment, study = self._experiment, self._study
        moved = replace(study.collector, path=str(self._places.metrics(trial.number) or ""))
        container = _moved(experiment.custom_collector, self._moves(trial))
        told = replace(study, collector=moved, uid=job_uid(study, trial.number))
        return collector_program(
            replace(experiment, study=told, custom_collector=container), trial, self._places.db_manager
        )

    def _moves(self, trial: Trial) -> dict[str, str]:
        study, places = self._study, self._places
        moves = {checkpoint_folder(study.algorithm): str(places.checkpoints(trial.number))}
        if metrics := places.metrics(trial.number):
            moves[study.collector.path] = str(metrics)
        if places.has_db_manager:
            moves[KATIB_DB_MANAGER] = places.db_manager
        return {old.rstrip("/"): new for old, new in moves.items() if old.strip("/")}


def collector_program(experiment: Experiment, trial: Trial, db_manager: str) -> ContainerProgram:
    """It is told just what it would be in a pod."""
    study = experiment.study
    told = TrialSpec(
        name=trial.name,
        study=study.name,
        parameters=trial.parameters,
        parent="",
        objective=study.objective,
        collector=study.collector,
        custom_collector=experiment.custom_collector,
        katib_arguments=experiment.katib_arguments,
        primary_container="",
        primary_pod_labels={},
        checkpoint_folder="",
        checkpoint_claim="",
    )
    container = injection_containers.custom(experiment.custom_collector or {}, told, db_manager)
    labels = {names.EXPERIMENT_LABEL: study.name, names.TRIAL_LABEL: trial.name}
    pod = {"metadata": {"name": trial.name, "labels": labels, "annotations": {}}, "spec": {"containers": [container]}}
    return program_of(pod, container["name"], Place(study.namespace, study.uid, Node("", 1000, 0)), {})


def primary_first(value: Any, name: str) -> Any:
    """Only a pod's first container runs on one machine."""
    if isinstance(value, list):
        return [primary_first(each, name) for each in value]
    if not isinstance(value, dict):
        return value
    changed = {key: primary_first(each, name) for key, each in value.items()}
    if isinstance(changed.get("containers"), list):
        changed["containers"].sort(key=lambda each: not isinstance(each, dict) or each.get("name") != name)
    return changed


def unnamed_places(study: Study, spec: Object) -> list[str]:
    """The paths that the trials' code must know by itself, so that they cannot be moved."""
    reads_path = study.collector.kind in ("File", "TensorFlowEvent", "Custom")
    paths = (path.rstrip("/") for path in (study.collector.path * reads_path, checkpoint_folder(study.algorithm)))
    return [path for path in paths if path and _moved(spec, {path: ""}) == spec]


def _moved(value: Any, moves: Mapping[str, str], path: tuple[str | int, ...] = ()) -> Any:
    """In commands and variables. It is done before the trial's values go in, to spare those."""
    if isinstance(value, dict):
        return {key: _moved(each, moves, (*path, key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, moves, (*path, index)) for index, each in enumerate(value)]
    return with_places_moved(value, moves) if isinstance(value, str) and is_expanded(path) else value
