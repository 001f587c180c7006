"""The Kubernetes backend's `Studies`.

A study is an Experiment, and is changed through its annotations and its counts.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from shunter.client.jobs import RuntimeView
from shunter.client.kubernetes import writes
from shunter.client.kubernetes.files.job_files import before_deleting
from shunter.client.kubernetes.hooks import hook_views, wait_for_hooks
from shunter.client.kubernetes.job_object import JobObject, checkpoint_claim_of
from shunter.client.kubernetes.session import Session
from shunter.client.kubernetes.studies.watch import StudyWatch, require_same_experiment, with_unseen_note
from shunter.client.kubernetes.trainjob import train_job_in
from shunter.client.kubernetes.writes import (
    BEFORE_DELETING_SECONDS,
    OPERATOR_SECONDS,
    cancel_annotation,
    missing_crd_message,
)
from shunter.client.request import NONE, JobRequest
from shunter.client.studies import Studies, StudyRequest
from shunter.client.traces import ParentSpan, inherited_parent
from shunter.core.tuning.checks import check_study
from shunter.core.tuning.progress import BROKEN
from shunter.core.tuning.settings import hands_over_checkpoints
from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError
from shunter.kube.record import read_record
from shunter.manifests.integrations.common import annotation_of
from shunter.manifests.k8s.names import ASKED, CANCEL, SUSPEND
from shunter.manifests.katib.experiment_status import (
    StudySummary,
    limits_of,
    listed_view,
    read_study_status,
    read_study_summary,
)
from shunter.manifests.katib.names import EXPERIMENT, EXPERIMENT_LABEL
from shunter.manifests.katib.study import COUNTS, read_stored_study
from shunter.manifests.kubeflow.trainjob.names import TRAIN_JOB
from shunter.model.errors import ConflictError, InvalidInputError, NotFoundError, UnavailableError, no_such_study
from shunter.model.job import check_name
from shunter.model.studies.views import StudyView
from shunter.model.views import HookView
from shunter.model.workloads import Object
from shunter.operator.studies.statuses import read_memo


class ClusterStudies(Studies):
    def __init__(self, session: Session) -> None:
        self._session = session

    def start(self, request: StudyRequest, parent: ParentSpan | None) -> StudyView:
        from shunter.client.kubernetes.studies.experiment import build_experiment
        from shunter.client.kubernetes.submitting import submit

        session, job = self._session, request.job
        if hands_over_checkpoints(request.algorithm):
            if job.checkpoint_claim not in (None, NONE):
                raise InvalidInputError("pbt keeps its checkpoints on a claim of its own; leave --checkpoint-claim out")
            job = dataclasses.replace(job, checkpoint_claim=NONE)

        def build(prepared: JobRequest, runtime: RuntimeView) -> Object:
            asked = dataclasses.replace(request, job=prepared)
            return build_experiment(asked, runtime, session.namespace, parent or inherited_parent(), session.notify)

        created = submit(session, EXPERIMENT, job, build)
        return listed_view(created, read_stored_study(created))

    def hooks(self, name: str) -> list[HookView]:
        """Return the hooks that the study calls at its end, with the outcome of each."""
        experiment = self._find(name)
        return hook_views(self._session, experiment, read_memo(experiment).hooks_called)

    def search(self, *, everywhere: bool = False) -> list[StudyView]:
        try:
            listed = self._session.api.list(EXPERIMENT, "" if everywhere else self._session.namespace)
        except ApiError as error:
            raise UnavailableError(missing_crd_message(EXPERIMENT)) if error.status == 404 else error from None
        views = [with_unseen_note(listed_view(each, read_stored_study(each)), each) for each in listed]
        return sorted(views, key=lambda view: (view.created_at, view.name))

    def get(self, name: str) -> StudyView:
        return StudyWatch(self._session, self._find(name)).current_view()

    def follow(self, name: str, seconds: float = 1) -> Iterator[StudyView]:
        return StudyWatch(self._session, self._find(name)).follow(seconds)

    def wait_until_settled(self, name: str) -> StudyView:
        experiment = self._find(name)
        if annotation_of(experiment, CANCEL):
            self._wait_for_operator(experiment, "cancelled", lambda now: bool(now.status.end))
        elif annotation_of(experiment, SUSPEND) == "true":
            self._wait_for_operator(experiment, "suspended", lambda now: now.status.suspended or bool(now.status.end))
        return super().wait_until_settled(name)

    def cancel(self, name: str, *, force: bool = False) -> None:
        experiment = self._find(name)
        self._patch(experiment, cancel_annotation(experiment, force))

    def suspend(self, name: str) -> None:
        self._patch(self._find_unfinished(name, "suspended"), {SUSPEND: "true"})

    def resume(self, name: str) -> None:
        experiment = self._patch(self._find_unfinished(name, "resumed"), {SUSPEND: None})
        if read_study_status(experiment).suspended:
            self._wait_for_operator(experiment, "resumed", lambda now: not now.status.suspended)

    def extend(self, name: str, trials: int, parallel: int | None = None, max_failed: int | None = None) -> None:
        experiment = self._find(name)
        progress = StudyWatch(self._session, experiment).progress()
        study, end = progress.study, progress.status.end
        study = replace(
            study,
            parallel=study.parallel if parallel is None else parallel,
            max_trials=progress.extended_max_trials(trials, max_failed),
            max_failed=study.max_failed if max_failed is None else max_failed,
        )
        check_study(study)
        annotations: dict[str, str | None] = dict.fromkeys((CANCEL, SUSPEND) if end else (CANCEL,))
        if end and end.reason == BROKEN:
            # The counts may be unchanged, so a new token is what shows the operator that this is a new request.
            annotations[ASKED] = os.urandom(8).hex()
        changed = self._patch(
            experiment, annotations, {"spec": {key: getattr(study, own) for own, key in COUNTS.items()}}
        )

        def is_extended(summary: StudySummary) -> bool:
            return summary.limits == limits_of(study) and not (trials and end and summary.status.end == end)

        self._wait_for_operator(changed, "extended", is_extended)

    def delete(self, name: str, *, force: bool = False, checkpoints: bool = False) -> None:
        """Cancel the study, wait a moment for it to stop, and delete its Experiment.

        The cancel lets the operator end the trials' processes and spans first. If the cancel is refused, the study is
        deleted all the same, since some users may delete Experiments but not patch them.
        """
        experiment = self._find(name)
        if not checkpoints:
            writes.keep_claims(self._session, experiment)
        with contextlib.suppress(ApiError, UnavailableError, NotFoundError):
            if read_study_summary(experiment) and not listed_view(experiment, read_stored_study(experiment)).settled:
                self._patch(experiment, cancel_annotation(experiment, force))
                self._wait_for_operator(experiment, "cancelled", _has_stopped, BEFORE_DELETING_SECONDS)
                experiment = require_same_experiment(experiment, self._find(name))
        session, own = self._session, experiment["metadata"]
        if read_study_status(experiment).end and not force:
            wait_for_hooks(session, experiment, read_memo(experiment).hooks_called)
        has_claim = checkpoint_claim_of(train_job_in(experiment))
        trials = (
            session.api.list(TRAIN_JOB, session.namespace, selector=f"{EXPERIMENT_LABEL}={name}") if has_claim else []
        )
        before_deleting(
            session, [experiment], [JobObject.read(TRAIN_JOB, each, read_record(each)) for each in trials], checkpoints
        )
        session.api.delete(EXPERIMENT, own["namespace"], own["name"], uid=own["uid"])

    def _find(self, name: str) -> Object:
        """Return the study's Experiment, or raise if it or its CRD is missing."""
        session = self._session
        with contextlib.suppress(InvalidInputError):
            if found := session.api.get(EXPERIMENT, session.namespace, check_name(name)):
                return found
        served = session.api.look_up(requests.group_path(EXPERIMENT.group, EXPERIMENT.version)) or {}
        if not any(each["name"] == EXPERIMENT.plural for each in served.get("resources", ())):
            raise NotFoundError(f"there is no study {name!r}: {missing_crd_message(EXPERIMENT)}")
        raise no_such_study(name, f" in namespace {session.namespace}")

    def _find_unfinished(self, name: str, verb: str) -> Object:
        """Return the Experiment, or raise if it has ended and so cannot be suspended or resumed, as `verb` says."""
        experiment = self._find(name)
        if end := read_study_status(experiment).end:
            raise ConflictError(f"study {name!r} is {end.state}, so it cannot be {verb}; extend it instead")
        return experiment

    def _patch(self, experiment: Object, annotations: dict[str, str | None], rest: Object | None = None) -> Object:
        """Set annotations, and merge `rest`, on the Experiment. Return it as it then is."""
        subject = f"study {experiment['metadata']['name']!r}"
        return writes.annotate(self._session, EXPERIMENT, experiment, annotations, rest, subject=subject)

    def _wait_for_operator(
        self, experiment: Object, verb: str, is_done: Callable[[StudySummary], bool], seconds: float | None = None
    ) -> None:
        """Watch the Experiment until its status passes `is_done`, or raise if the operator does not act in time."""
        own, seconds = experiment["metadata"], seconds or OPERATOR_SECONDS
        which = f"metadata.name={own['name']}"
        for objects in self._session.watch(EXPERIMENT, own["namespace"], seconds, field_selector=which):
            summary = read_study_summary(require_same_experiment(experiment, objects.get(own["name"])))
            if summary and is_done(summary):
                return
        raise UnavailableError(
            f"study {own['name']} is to be {verb}, but no operator has acted on that in {seconds:g}s; "
            "run `shunter doctor --backend kubernetes`"
        )


def _has_stopped(summary: StudySummary) -> bool:
    """Tell whether the study and all its trials have ended."""
    return bool(summary.status.end) and all(state.finished for state in summary.counts)
