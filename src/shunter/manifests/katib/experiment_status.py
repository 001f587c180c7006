"""Builds and reads an Experiment's status. Neither its size nor its cost grows with the number of trials."""

from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from shunter.core.tuning.progress import EXHAUSTED, GOAL_REACHED, MAX_TRIALS_REACHED, TOO_MANY_FAILURES, Progress
from shunter.manifests.k8s.conditions import conditions_in, true_conditions
from shunter.manifests.k8s.settings import references_of
from shunter.manifests.k8s.times import format_time
from shunter.manifests.katib import names, statuses
from shunter.manifests.katib.statuses import Condition
from shunter.manifests.katib.trials import read_trial
from shunter.manifests.parsing.paths import at
from shunter.model.state import JobState
from shunter.model.studies.study import Study
from shunter.model.studies.trials import StudyEnd, StudyStatus, TrialState
from shunter.model.studies.views import StudyView, TrialView
from shunter.model.workloads import Object

MOST_LISTED = 50
"""Each list of names holds at most this many, the newest. The counts still cover every trial."""

_RECENT = 4 * MOST_LISTED
_GROUPS = (
    ("trialsPending", "pendingTrialList", (TrialState.QUEUED, TrialState.SUSPENDED)),
    ("trialsRunning", "runningTrialList", (TrialState.RUNNING,)),
    ("trialsSucceeded", "succeededTrialList", (TrialState.COMPLETE,)),
    ("trialsFailed", "failedTrialList", (TrialState.FAILED,)),
    ("trialsKilled", "killedTrialList", (TrialState.CANCELLED,)),
    ("trialsEarlyStopped", "earlyStoppedTrialList", (TrialState.EARLY_STOPPED,)),
    ("trialMetricsUnavailable", "metricsUnavailableTrialList", (TrialState.METRICS_UNAVAILABLE,)),
)
_REASONS = {
    GOAL_REACHED: "ExperimentGoalReached",
    MAX_TRIALS_REACHED: "ExperimentMaxTrialsReached",
    EXHAUSTED: "ExperimentSuggestionEndReached",
    TOO_MANY_FAILURES: "ExperimentFailed",
}

Limits = tuple[int, int | None, int | None]


class StudySummary(Struct, frozen=True):
    """Shunter's part of the status: what the operator needs after a restart, and a listing needs without Trials."""

    status: StudyStatus
    limits: Limits
    """The spec's three trial counts as the operator last read them. If they differ now, the user has edited them."""
    counts: dict[TrialState, int]
    best: TrialView | None
    state: JobState
    reason: str
    message: str


def limits_of(study: Study) -> Limits:
    """Return the study's parallel, maximum and maximum failed trial counts."""
    return study.parallel, study.max_trials, study.max_failed


def experiment_status(progress: Progress, earlier_status: Object | None = None) -> Object:
    """Build the Experiment's whole `status`.

    `earlier_status` is the one that it has now, from which conditions keep their times and lists keep older trials.
    Given its own result there, it returns that result again.
    """
    view, best = progress.view(), progress.best
    status: Object = {
        "startTime": format_time(view.created_at),
        "conditions": statuses.conditions_object(_build_conditions(progress, view, earlier_status), earlier_status),
        "trials": len(progress.trials),
        **_trial_counts_and_lists(progress, earlier_status),
    }
    if view.ended_at is not None:
        status["completionTime"] = format_time(view.ended_at)
    if best:
        status["currentOptimalTrial"] = {
            "bestTrialName": best.name,
            "parameterAssignments": statuses.assignments_object(best),
            "observation": statuses.observation_object(best, view.objective),
        }
    limits = limits_of(progress.study)
    summary = StudySummary(progress.status, limits, view.counts, view.best, view.state, view.reason, view.message)
    return status | statuses.encode_own_part(summary)


def read_study_summary(manifest: Object) -> StudySummary | None:
    """Return Shunter's part of an Experiment's status, or None until the operator has written it."""
    return statuses.read_own_part(manifest, StudySummary)


def read_study_status(manifest: Object) -> StudyStatus:
    """Return the study's status from its Experiment, even one that is new or that Katib ran."""
    if standing := read_study_summary(manifest):
        return standing.status
    created = statuses.time_at(manifest, "metadata", "creationTimestamp") or 0.0
    holding = true_conditions(manifest)
    for name, state in (("Failed", JobState.FAILED), ("Succeeded", JobState.COMPLETE)):
        if name in holding:
            theirs = str(holding[name].get("reason") or name)
            reason = next((ours for ours, each in _REASONS.items() if each == theirs), theirs)
            ended = statuses.time_at(manifest, "status", "completionTime") or created
            return StudyStatus(created, end=StudyEnd(state, reason, str(holding[name].get("message") or ""), ended))
    return StudyStatus(created, awaited=tuple(each.prerequisite for each in references_of(manifest)))


def listed_view(manifest: Object, study: Study) -> StudyView:
    """Return the view of a study for a listing, from its Experiment alone and without its Trials."""
    view = Progress(study, read_study_status(manifest)).view()
    if ours := read_study_summary(manifest):
        view = replace(view, state=ours.state, reason=ours.reason, message=ours.message)
        return with_stall(replace(view, counts=ours.counts, best=ours.best), manifest)
    given = ((states[0], at(manifest, ("status", key))) for key, _, states in _GROUPS)
    view = replace(view, counts={state: count for state, count in given if count and isinstance(count, int)})
    if view.counts.keys() - {TrialState.QUEUED} and not view.state.finished:
        view = replace(view, state=JobState.RUNNING, reason="Running", message="")
    best = at(manifest, ("status", "currentOptimalTrial"))
    if name := at(best, ("bestTrialName",)):
        trial = read_trial({"metadata": {"name": str(name)}, "spec": best, "status": best}, study)
        view = replace(view, best=TrialView.of(replace(trial, state=TrialState.COMPLETE), study.objective))
    return with_stall(view, manifest)


def with_stall(view: StudyView, manifest: Object) -> StudyView:
    """Return the view with the reason why the operator cannot go on, if the Experiment has a Stalled condition."""
    stall = true_conditions(manifest).get(names.STALLED)
    if stall is None or view.state.finished:
        return view
    return replace(view, reason=names.STALLED, message=str(stall.get("message") or stall.get("reason")))


def _build_conditions(progress: Progress, view: StudyView, earlier_status: Object | None) -> list[Condition]:
    """Return the Experiment's conditions, of which the last is its state."""
    conditions = [Condition("Created", True, "ExperimentCreated", "Experiment is created", view.created_at)]
    end, earlier = progress.status.end, conditions_in(earlier_status)
    newest = next(reversed(progress.trials.values()), None)
    now = end.at if end else newest.created_at if newest else view.created_at
    if not end and earlier.keys() & {"Succeeded", "Failed", "Restarting"}:
        conditions.append(Condition("Restarting", True, "ExperimentRestarting", "Experiment is restarted", now))
    running = not end and not progress.status.suspended
    message = "Experiment is running" if running else "Experiment is not running"
    conditions.append(Condition("Running", running, "ExperimentRunning", message, now))
    if end:
        name = "Succeeded" if end.state is JobState.COMPLETE else "Failed"
        reason = _REASONS.get(end.reason) or f"Experiment{end.reason.removeprefix('Experiment')}"
        conditions.append(Condition(name, True, reason, end.message, now))
    elif not running:
        conditions.append(Condition("Suspended", True, "ExperimentSuspended", "Experiment is suspended", now))
    return conditions


def _trial_counts_and_lists(progress: Progress, earlier_status: Object | None) -> Object:
    """Return the status fields that count and name the trials in each state."""
    recent, groups = list(islice(reversed(progress.trials.values()), _RECENT))[::-1], dict[str, object]()
    for count_key, list_key, states in _GROUPS:
        if not (count := sum(progress.counts[state] for state in states)):
            continue
        if states[0].finished:
            listed, earlier = [each.name for each in recent if each.state in states], at(earlier_status, (list_key,))
            listed[:0] = [name for name in (earlier if isinstance(earlier, list) else ()) if name not in listed]
        else:
            listed = [each.name for each in progress.unfinished.values() if each.state in states]
        groups |= {count_key: count, list_key: listed[-min(count, MOST_LISTED) :]}
    return groups
