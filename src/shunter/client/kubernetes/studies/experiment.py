"""Builds an Experiment from a request for a study. Its trial template is the TrainJob that the job alone would be."""

import dataclasses
import os
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from shunter.client.encoding import encode_json
from shunter.client.jobs import RuntimeView
from shunter.client.kubernetes.trainjob import build_train_job, escape_dollars, train_job_in
from shunter.client.request import JobRequest
from shunter.client.studies import StudyRequest
from shunter.client.study_request import build_study, fit_space_to_script
from shunter.client.traces import ParentSpan
from shunter.core.tuning import placeholders
from shunter.core.tuning.settings import checkpoint_folder, hands_over_checkpoints
from shunter.injob import variables
from shunter.manifests.k8s import names as k8s_names
from shunter.manifests.katib import names
from shunter.manifests.katib.defaults import first_pod_labels
from shunter.manifests.katib.experiment import read_experiment
from shunter.manifests.katib.study import experiment_object
from shunter.manifests.katib.template import ALL_PARAMETERS, PLACEHOLDER_START, TRIAL_NAME, placeholder
from shunter.manifests.kubeflow.trainjob import names as trainjob
from shunter.manifests.parsing.objects import read_object
from shunter.model.errors import InvalidInputError
from shunter.model.job import TraceContext
from shunter.model.studies.study import Collector, Study
from shunter.model.workloads import Object

_CHECKPOINTS = "/var/lib/shunter/checkpoints"
_EVERY_PARAMETER = "shunter:parameters"
"""The name of the trial parameter that holds all of a trial's values. No placeholder of a command can have it."""


def build_experiment(
    request: StudyRequest,
    runtime: RuntimeView,
    namespace: str,
    parent: ParentSpan | None,
    notify: Callable[[str], None],
) -> Object:
    """Check a request for a study, and return it as an Experiment manifest."""
    job = dataclasses.replace(request.job, name=request.job.resolve_name())
    # With no parent the trace is named after the Experiment's uid.
    trace = TraceContext(parent.trace_id, parent.span_id, parent.sampled, parent.state) if parent else TraceContext("")
    study = _with_default_paths(build_study(dataclasses.replace(request, job=job), namespace, trace, notify))
    if job.project:
        study = replace(study, space=fit_space_to_script(study.space, job.command, os.getcwd()))
    manifest = experiment_object(study, _trial_template(study, job, runtime, notify))
    if hooks := train_job_in(manifest)["metadata"].get("annotations", {}).pop(k8s_names.HOOKS, None):
        manifest["metadata"]["annotations"][k8s_names.HOOKS] = hooks  # They are the study's, and not each trial's.
    if job.suspended:
        manifest["metadata"]["annotations"][k8s_names.SUSPEND] = "true"
    encode_json(manifest, "a parameter or metric is not valid Unicode, which Kubernetes needs")
    read_object(manifest, lambda root: read_experiment(root, namespace, None))  # The cluster may have no webhook.
    return manifest


def _with_default_paths(study: Study) -> Study:
    """Fill in the paths and the port for checkpoints and metrics. Each trial has its own pod, so all use the same."""
    algorithm, collector = study.algorithm, study.collector
    if hands_over_checkpoints(algorithm) and not checkpoint_folder(algorithm):
        algorithm = replace(algorithm, settings=algorithm.settings | {"suggestion_trial_dir": _CHECKPOINTS})
    if collector.kind == "File":
        collector = replace(collector, path=collector.path or names.METRICS_FILE)
    elif collector.kind == "TensorFlowEvent":
        collector = replace(collector, path=collector.path or names.EVENTS_FOLDER.rstrip("/"), is_folder=True)
    elif collector.kind == "PrometheusMetric":
        path, port = collector.path or names.PROMETHEUS_PATH, collector.port or names.PROMETHEUS_PORT
        collector = replace(collector, path=path, port=port)
    return replace(study, algorithm=algorithm, collector=collector)


def _trial_template(study: Study, request: JobRequest, runtime: RuntimeView, notify: Callable[[str], None]) -> Object:
    """Return the Experiment's `trialTemplate`: a TrainJob with Katib's placeholders for the parameters."""
    # These variables go into the request's `env`, since the pod's launcher passes those on to MPI's ranks.
    trial_variables = {variables.PARAMETERS: ""} | ({variables.TUNED: "1"} if request.function else {})
    plain = dataclasses.replace(request, env={**request.env, **trial_variables}, suspended=False)
    job = build_train_job(plain, runtime, study.namespace, None, notify)
    del job["metadata"]["name"], job["metadata"]["namespace"]
    if PLACEHOLDER_START.encode() in msgspec.json.encode(job):
        raise InvalidInputError(f"{placeholder('NAME')} is for an Experiment's template; here write {{NAME}}")
    references = {_EVERY_PARAMETER: ALL_PARAMETERS} | (
        {} if request.function else _convert_placeholders(job, study, request)
    )
    env = job["spec"]["trainer"]["env"]
    for variable in env:
        if variable["name"] == variables.PARAMETERS:
            variable["value"] = placeholder(_EVERY_PARAMETER)
    if folder := checkpoint_folder(study.algorithm):
        env.append({"name": variables.CHECKPOINT_DIR, "value": escape_dollars(folder)})
    has_launcher = runtime.policy == "mpi" and trainjob.LAUNCHER in runtime.trainer_jobs
    leader = trainjob.LAUNCHER if has_launcher else next(iter(runtime.trainer_jobs), trainjob.NODE)
    return {
        "retain": True,
        "primaryContainerName": trainjob.NODE,
        "primaryPodLabels": first_pod_labels(leader),
        "trialParameters": [{"name": name, "reference": reference} for name, reference in references.items()],
        "trialSpec": job,
    }


def _convert_placeholders(job: Object, study: Study, request: JobRequest) -> dict[str, str]:
    """Turn our placeholders in the TrainJob into Katib's, and return the parameter that each refers to."""
    known = {placeholders.TRIAL: TRIAL_NAME} | {each.name: each.name for each in study.space}
    used: dict[str, str] = {}

    def to_katib(name: str) -> str:
        if name not in known:
            return escape_dollars(_metrics_location(study.collector)) if name == placeholders.METRICS else f"{{{name}}}"
        used[name] = known[name]
        return placeholder(name)

    trainer, annotations = job["spec"]["trainer"], job["metadata"].get("annotations", {})
    for key in trainer.keys() & {"command", "args"}:
        trainer[key] = [placeholders.fill(word, to_katib) for word in trainer[key]]
    for variable in trainer["env"]:
        if variable["name"] in request.env and "value" in variable:
            variable["value"] = placeholders.fill(variable["value"], to_katib)
    if k8s_names.TITLE in annotations:
        annotations[k8s_names.TITLE] = placeholders.fill(annotations[k8s_names.TITLE], to_katib)
    return dict(sorted(used.items()))


def _metrics_location(collector: Collector) -> str:
    """Return the path or the port at which the collector reads a trial's metrics."""
    return str(collector.port) if collector.kind == "PrometheusMetric" else collector.path
