"""Decides one study's progress: how many trials it wants, what each has shown, which to stop, and when it is over.

It is synchronous, reads no clock, and can be rebuilt from what was stored. A shell passes each event to `handle`,
stores what `take_changes` returns, and then carries out the actions. Only the rebuilding gets slower as trials pile up.
"""

import functools
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from shunter.core.tuning import events
from shunter.core.tuning.curves import migrate_trial, position_after_restart
from shunter.core.tuning.events import Action
from shunter.core.tuning.search.searcher import Pause
from shunter.core.tuning.series import with_held_points, with_points, without_objective
from shunter.core.tuning.settings import hands_over_checkpoints, search_settings
from shunter.core.tuning.stopping import EarlyStopping
from shunter.model.errors import ConflictError, did_you_mean
from shunter.model.state import JobState
from shunter.model.studies.study import Study
from shunter.model.studies.trials import Position, StudyEnd, StudyStatus, Suggestion, Trial, TrialState
from shunter.model.studies.views import AMBIGUOUS, StudyView, TrialView, describe_series
from shunter.model.transitions import AWAITING, PREREQUISITE_FAILED, describe_awaited
from shunter.model.units import plural

GOAL_REACHED = "GoalReached"
MAX_TRIALS_REACHED = "MaxTrialsReached"
EXHAUSTED = "SearchExhausted"
TOO_MANY_FAILURES = "TooManyFailures"
NO_RESULT = "NoResult"
CANCELLED = "Cancelled"
BROKEN = "Broken"

DesiredState = Literal["run", "suspend", "cancel"]
_LONGEST_MESSAGE = 1000
_MOST_DIGESTS = 4
_MOST_REFUSALS = 3
"""The study fails once this many jobs in a row are refused. One refusal may be due only to that trial's values."""
_NOT_JUDGED = "early stopping cannot judge it since its restart; print a rising step or epoch with each value"
_FAILURES = (TrialState.FAILED, TrialState.METRICS_UNAVAILABLE)


class Progress:
    """The state of one study and its trials, which changes through `handle`."""

    def __init__(self, study: Study, status: StudyStatus, trials: Iterable[Trial] = (), next_number: int = 0) -> None:
        self.study, self.status = study, status
        self.trials: dict[int, Trial] = {}
        self.unfinished: dict[int, Trial] = {}
        self.counts = Counter[TrialState]()
        self._best: Trial | None = None
        self._series: set[str] = set()
        """The full names of the objective in the trials whose results count."""
        self._unchosen: set[str] = set()
        """The full names that matched the objective, in trials that ended with none of them chosen for it."""
        self._code: set[str] = set()
        self.next_number, self._refusals = next_number, 0
        self._last_failure: Trial | None = None
        self._rule = EarlyStopping(study) if study.stopping else None
        self._changes: dict[int, Trial] = {}
        self._news: dict[int, Trial] = {}
        for trial in sorted(map(migrate_trial, trials), key=lambda each: each.number):
            self._record(trial)
            if self._rule and not trial.state.finished:
                self._rule.learn(trial)
        self._changes.clear()

    @property
    def best(self) -> Trial | None:
        """The best finished trial, or None if there is none or the objective is ambiguous."""
        return None if self._ambiguous_series() else self._best

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Apply one event, and return what must be done to the jobs of the trials that it bears on."""
        match event:
            # The study may have been cancelled or suspended while its algorithm was being asked.
            case events.Suggested(Suggestion() as suggestion) if self.trials_wanted():
                return [Action("create", self._add_trial(suggestion, now))]
            case events.Suggested(Pause.EXHAUSTED):
                self.status = replace(self.status, exhausted=True)
                self._check_end(now)
            case events.TrialSeen() if event.number in self.unfinished:
                return self._actions([self._update_trial(event, now)])
            case events.JobEnded() if event.number in self.unfinished:
                self._finish_trial(event, now)
                self._check_end(now)
            case events.JobSubmitted(refusal):
                self._refusals = self._refusals + 1 if refusal else 0
                if self._refusals >= _MOST_REFUSALS:
                    message = f"the jobs of {self._refusals} trials in a row were refused: {refusal}"
                    return self.handle(events.Broke(message), now)
            case events.Broke(message):
                self._end(JobState.FAILED, BROKEN, message[:_LONGEST_MESSAGE], now)
            case events.Edited():
                self._edit(event, now)
                return self._actions(self.unfinished.values(), event.cancelled)
            case events.PrerequisiteEnded(prerequisite, JobState.COMPLETE):
                awaited = tuple(each for each in self.status.awaited if each != prerequisite)
                self.status = replace(self.status, awaited=awaited)
            case events.PrerequisiteEnded(prerequisite, state):
                self.status = replace(self.status, awaited=())
                self._end(JobState.CANCELLED, PREREQUISITE_FAILED, prerequisite.describe_failure(state), now)
            case events.ClockJumped(seconds):
                self.status = replace(self.status, created_at=self.status.created_at + seconds)
                for trial in list(self.unfinished.values()):
                    started_at = trial.started_at and trial.started_at + seconds
                    self._record(replace(trial, created_at=trial.created_at + seconds, started_at=started_at))
        return []

    def trials_wanted(self) -> int:
        """Return how many more trials the study would begin now."""
        study, status = self.study, self.status
        if status.end or status.suspended or status.exhausted or status.awaited:
            return 0
        room = study.parallel - len(self.unfinished)
        return max(0, room if study.max_trials is None else min(room, study.max_trials - len(self.trials)))

    def desired_state(self, trial: Trial, cancelled: bool = False) -> DesiredState:
        """Return whether an unfinished trial's job should run, be suspended or be cancelled.

        When a study ends by itself, trials that have started are left to finish if they can be ranked, unless the user
        has `cancelled` the study since.
        """
        end = self.status.end
        is_cut_short = end and (end.reason in (CANCELLED, AMBIGUOUS) or trial.state is not TrialState.RUNNING)
        if cancelled or trial.stop or is_cut_short:
            return "cancel"
        return "suspend" if self.status.suspended and not end else "run"

    def possible_parents(self) -> list[Trial]:
        """Return the trials whose checkpoints pbt may yet give to a new trial. Other algorithms have none.

        They are the trials with a result, from the newest generation back to the last one that has wholly ended.
        """
        if not hands_over_checkpoints(self.study.algorithm):
            return []
        generations = defaultdict[int, list[Trial]](list)
        for trial in self.trials.values():
            generations[int(trial.notes.get("generation", 0))].append(trial)
        size, parents = search_settings(self.study.algorithm)["n_population"], list[Trial]()
        for _, members in sorted(generations.items(), reverse=True):
            parents += (fit := [each for each in members if each.state.counts])
            if fit and len(members) >= size and all(each.state.finished for each in members):
                break
        return parents

    def take_changes(self) -> list[Trial]:
        """Return the trials that have changed since the last call, to be stored.

        Compare `study` and `status` with those stored as well.
        """
        changes, self._changes = self._changes, {}
        return list(changes.values())

    def take_news(self) -> list[Trial]:
        """Return the trials that have begun or ended since the last call, for the search algorithm."""
        news, self._news = self._news, {}
        return list(news.values())

    def extended_max_trials(self, trials: int, max_failed: int | None) -> int:
        """Return the `max_trials` that allows `trials` more, or raise ConflictError if they would not be run."""
        if reason := self.why_not_extendable(self.study.max_failed if max_failed is None else max_failed):
            raise ConflictError(f"study {self.study.name!r} cannot be extended: {reason}")
        if not self.status.end and self.study.max_trials is None:
            raise ConflictError(f"study {self.study.name!r} has no limit on its trials, so there is none to raise")
        return trials + (len(self.trials) if self.status.end else self.study.max_trials or 0)

    def why_not_extendable(self, max_failed: int | None) -> str:
        """Return why a study that has ended cannot be extended under this `max_failed`, or "" if it can."""
        if self.status.end is None:
            return ""
        if not self.study.resumable:
            return "its resumePolicy is Never; LongRunning or FromVolume would allow it"
        if ambiguous := self._ambiguous_series():
            return f"{self._ambiguity_message(ambiguous)}, in a new study"
        if self.status.end.reason == GOAL_REACHED:
            return "it has reached its goal"
        if self.status.exhausted and self.status.end.reason in (EXHAUSTED, NO_RESULT):
            return f"{self.study.algorithm.name} has nothing more to try"
        if self._failed_too_often(max_failed):
            return f"{plural(self._failure_count(), 'trial')} failed, which is its limit; raise that too"
        return ""

    def view(self, trials: Iterable[Trial] = ()) -> StudyView:
        """Return the study as users see it, with these trials listed."""
        study, end = self.study, self.status.end
        state, reason, message = (end.state, end.reason, end.message) if end else self._unfinished_status()
        if len(self._code) > 1:
            message += "; the code changed between its trials"
        return StudyView(
            name=study.name,
            namespace=study.namespace,
            uid=study.uid,
            title=study.title,
            state=state,
            reason=reason,
            message=message,
            space=study.space,
            objective=study.objective,
            algorithm=study.algorithm,
            early_stopping=study.stopping,
            parallel=study.parallel,
            max_trials=study.max_trials,
            max_failed=study.max_failed,
            counts={state: self.counts[state] for state in TrialState if self.counts[state]},
            best=TrialView.of(self.best, study.objective) if self.best else None,
            trials=[TrialView.of(trial, study.objective) for trial in trials],
            created_at=self.status.created_at,
            ended_at=end.at if end else None,
            owner=study.owner,
            trace_id=study.trace.trace_id,
            parent_span_id=study.trace.parent_id,
            trace_sampled=study.trace.sampled,
            trace_exporters=study.trace.exporters,
        )

    def _actions(self, trials: Iterable[Trial], cancelled: bool = False) -> list[Action]:
        """Return an action for each of these trials whose job should not run."""
        return [Action(verb, trial) for trial in trials if (verb := self.desired_state(trial, cancelled)) != "run"]

    def _add_trial(self, suggestion: Suggestion, now: float) -> Trial:
        """Record a new trial with the next number and the suggested parameters."""
        trial = Trial(
            number=self.next_number,
            name=self.study.trial_name(self.next_number),
            parameters=suggestion.parameters,
            parent=suggestion.parent,
            notes=suggestion.notes,
            created_at=now,
        )
        return self._record(trial)

    def _update_trial(self, seen: events.TrialSeen, now: float) -> Trial:
        """Record what was seen of a trial, and return the trial.

        A restart is noted before the points are added. The stopping rule judges those, and may set the trial's `stop`.
        """
        before = trial = self.unfinished[seen.number]
        if seen.code and seen.code not in trial.code:
            trial = replace(trial, code=(*trial.code, seen.code)[-_MOST_DIGESTS:])
        if seen.state and seen.state.has_processes:
            trial = replace(trial, state=TrialState.RUNNING, started_at=trial.started_at or now)
        elif seen.state:
            trial = replace(trial, state=TrialState(str(seen.state)))
        if trial.curve and (seen.follows_gap or 0 < trial.attempt < seen.attempt):
            trial = replace(trial, position=position_after_restart(trial.position or Position()))
        if seen.attempt > trial.attempt:
            trial = replace(trial, attempt=seen.attempt)
        if seen.points is not None and self.study.collector.kind != "None":
            objective, rule = self.study.objective, self._rule
            judge = functools.partial(rule.judge, trial) if rule else None
            trial = with_points(trial, objective, seen.points, seen.names, judge)
            if rule:
                rule.track_origin(trial, trial.metrics.get(objective.metric))
                is_lost = trial.position is not None and trial.position.phase == "lost"
                trial = replace(trial, message=_NOT_JUDGED if is_lost else "")
            trial = trial if seen.cursor is None else replace(trial, cursor=seen.cursor)
        return before if trial == before else self._record(trial)

    def _finish_trial(self, ended: events.JobEnded, now: float) -> None:
        """Give a trial whose job has ended its final state and message."""
        objective, message = self.study.objective, ended.message
        trial = with_held_points(self.unfinished[ended.number], objective)
        summary = trial.metrics.get(objective.metric)
        series = trial.common_name(summary.series) if summary else ""
        if series not in ("", objective.metric) and objective.metric in self._series:
            trial = without_objective(trial, objective)  # Other trials have given the exact name.
        if trial.stop:
            # This holds even if the job ended first. Otherwise its state would depend on how fast metrics were read.
            state, message = TrialState.EARLY_STOPPED, trial.stop
        elif ended.outcome is not JobState.COMPLETE:
            state = TrialState(ended.outcome)
        elif objective.metric in trial.metrics or self.study.collector.kind == "None":
            state, message = TrialState.COMPLETE, trial.message
        else:
            state, message = TrialState.METRICS_UNAVAILABLE, self._why_no_objective(trial, message)
        if ended.caveat and state in (TrialState.COMPLETE, TrialState.EARLY_STOPPED):
            message = "; ".join(filter(None, (ended.caveat, message)))
        interrupted = state is TrialState.CANCELLED and self.status.end is not None
        trial = replace(trial, interrupted=interrupted, left_checkpoints=ended.left_checkpoints)
        self._record(replace(trial, state=state, message=message[:_LONGEST_MESSAGE], ended_at=now, cursor=""))

    def _edit(self, edit: events.Edited, now: float) -> None:
        """Apply a user's changes in order: the limits, then a cancel, then a suspension.

        New limits may reopen a study that has ended, or end one that runs.
        """
        if edit.limits and (not isinstance(edit, events.Declared) or self._should_amend(edit)):
            parallel, max_trials, max_failed = edit.limits
            self.study = replace(self.study, parallel=parallel, max_trials=max_trials, max_failed=max_failed)
            self.status, self._refusals = replace(self.status, extension=edit.extension or self.status.extension), 0
            has_room = max_trials is None or max_trials > len(self.trials)
            if self.status.end and has_room and not self.why_not_extendable(max_failed):
                self.status = replace(self.status, end=None, suspended=False, exhausted=False)
            self._check_end(now)
        if edit.cancelled:  # A study that has ended already keeps its outcome.
            self._end(JobState.CANCELLED, CANCELLED, "it was cancelled", now)
        if edit.suspended is not None:
            self.status = replace(self.status, suspended=edit.suspended and not self.status.end)
        self._check_end(now)

    def _should_amend(self, declared: events.Declared) -> bool:
        """Return whether to apply a manifest's limits now: they are new, or it extends or uncancels the study.

        It is false while an ended study still has trials to cancel.
        """
        study, end = self.study, self.status.end
        # Trials that the study's end cuts short must finish before it reopens. Only then are they marked as
        # interrupted, without which a grid would take their parameters for tried.
        if end and self._actions(self.unfinished.values(), declared.cancelled):
            return False
        is_resumed = end is not None and end.reason == CANCELLED and not declared.cancelled
        is_extended = declared.extension not in ("", self.status.extension)
        return is_resumed or is_extended or declared.limits != (study.parallel, study.max_trials, study.max_failed)

    def _check_end(self, now: float) -> None:
        """End the study if its objective is ambiguous, its goal is met, too many trials failed, or none is left."""
        study, objective, best = self.study, self.study.objective, self.best
        result = best.result(objective) if best and not best.diverged(objective) else None
        if ambiguous := self._ambiguous_series():
            if self.status.end and self.status.end.state is JobState.COMPLETE:  # A late trial showed it.
                self.status = replace(self.status, end=None)
            self._end(JobState.FAILED, AMBIGUOUS, self._ambiguity_message(ambiguous), now)
        elif (
            best and result is not None and objective.goal is not None and objective.cost(result - objective.goal) <= 0
        ):
            message = f"{best.name} reached the goal of {objective.goal:g} with {objective.metric} {result:.6g}"
            self._end(JobState.COMPLETE, GOAL_REACHED, message, now)
        elif self._failed_too_often(study.max_failed):
            message = (
                f"{plural(self._failure_count(), 'trial')} failed, which is its limit{self._last_failure_suffix()}"
            )
            self._end(JobState.FAILED, TOO_MANY_FAILURES, message, now)
        elif not self.unfinished and (self.status.exhausted or len(self.trials) >= (study.max_trials or 2**63)):
            ran = plural(len(self.trials), "trial")
            if best is None and not (study.collector.kind == "None" and self.counts[TrialState.COMPLETE]):
                subject = "its only trial gave no" if len(self.trials) == 1 else f"none of its {ran} gave a"
                message = f"{subject} number for {objective.metric}{self._last_failure_suffix()}"
                self._end(JobState.FAILED, NO_RESULT, message, now)
            elif self.status.exhausted:
                self._end(JobState.COMPLETE, EXHAUSTED, f"after {ran} there is nothing more to try", now)
            else:
                self._end(JobState.COMPLETE, MAX_TRIALS_REACHED, f"it has run its {ran}", now)

    def _unfinished_status(self) -> tuple[JobState, str, str]:
        """Return the state, the reason and the message of a study that has not ended."""
        limit = "" if self.study.max_trials is None else f" of {self.study.max_trials}"
        done = f"{len(self.trials) - len(self.unfinished)}{limit} trials have ended"
        if self.status.suspended:
            return JobState.SUSPENDED, "Suspended", f"it is suspended; {done}"
        if self.status.awaited:
            return JobState.QUEUED, AWAITING, describe_awaited(self.status.awaited)
        if self.counts[TrialState.QUEUED] == len(self.trials):
            return JobState.QUEUED, "Queued", "no trial has started yet"
        metric = self.study.objective.metric
        for trial in self.unfinished.values() if metric not in self._series else ():
            if series := trial.ambiguous.get(metric):
                outlook = f"unless {trial.name} gives {metric} itself before it ends, the study will fail"
                return JobState.RUNNING, AMBIGUOUS, f"{self._ambiguity_message(series)}; {outlook}"
        return JobState.RUNNING, "Running", done

    def _ambiguous_series(self) -> set[str]:
        """Return the full names that match the objective in ended trials if there are several, or else an empty set."""
        names = self._series if self.study.objective.metric in self._series else self._series | self._unchosen
        return names if len(names) > 1 else set()

    def _ambiguity_message(self, series: Iterable[str]) -> str:
        """Return the message that asks the user to make one of these series the objective."""
        objective = self.study.objective
        example = f"--{objective.direction} {shlex.quote(max(set(series) - {objective.metric}))}"
        return f"{describe_series(objective.metric, series)}; make one of them the objective, as in {example}"

    def _record(self, trial: Trial) -> Trial:
        """Keep a new version of a trial, update the counts and the best trial, and return it.

        It is also kept for `take_changes`, and for `take_news` if it has begun or ended. The stopping rule learns from
        an ended one.
        """
        number, before = trial.number, self.trials.get(trial.number)
        if before:
            self.counts[before.state] -= 1
        self.counts[trial.state] += 1
        self.trials[number] = self._changes[number] = trial
        self.next_number = max(self.next_number, number + 1)
        self._code.update(trial.code)
        if before is None or trial.state.finished:
            self._news[number] = trial
        if not trial.state.finished:
            self.unfinished[number] = trial
            return trial
        self.unfinished.pop(number, None)
        if self._rule:
            self._rule.learn(trial)
        metric = self.study.objective.metric
        if trial.state is TrialState.METRICS_UNAVAILABLE:
            self._unchosen.update(trial.ambiguous.get(metric, ()))
        elif trial.state.counts and (summary := trial.metrics.get(metric)) and summary.source:
            self._series.add(trial.common_name(summary.series) or metric)
        if trial.state in _FAILURES:
            self._last_failure = trial
        elif (rank := self._rank(trial)) and (self._best is None or rank < (self._rank(self._best) or rank)):
            self._best = trial
        return trial

    def _rank(self, trial: Trial) -> tuple[bool, bool, float, int] | None:
        """Return a key by which trials sort from best to worst, or None for one that can never be best.

        A result that is text, such as darts gives, is best only when no trial has a number.
        """
        objective = self.study.objective
        if not trial.state.counts or objective.metric not in trial.metrics:
            return None
        if (result := trial.result(objective)) is not None:
            return trial.diverged(objective), False, objective.cost(result), trial.number
        return None if trial.diverged(objective) else (False, True, 0, trial.number)

    def _why_no_objective(self, trial: Trial, detail: str) -> str:
        """Return the message for a trial that completed without giving the objective."""
        metric = self.study.objective.metric
        if len(trial.ambiguous.get(metric, ())) > 1:
            return f"it gave no {metric} by that very name"
        names = list(dict.fromkeys([*(name for name in trial.metrics), *trial.seen]))
        if names:
            return f"it gave no {metric}{did_you_mean(metric, names)}; it did give {', '.join(names)}"
        hint = f"print {metric}=VALUE, or call shunter.report" if self.study.collector.kind == "StdOut" else ""
        lack = f"it gave no {metric}" if detail else f"it gave no {metric}, nor any other metric"
        return "; ".join(filter(None, (lack, detail, hint)))

    def _failure_count(self) -> int:
        """Return how many trials failed or gave no objective."""
        return sum(self.counts[state] for state in _FAILURES)

    def _failed_too_often(self, limit: int | None) -> bool:
        """Return whether as many trials have failed as the limit allows. A limit of 0 counts as 1."""
        return limit is not None and self._failure_count() >= max(1, limit)

    def _last_failure_suffix(self) -> str:
        """Return the last failed trial's name and message, to be appended to the study's message."""
        return f"; {self._last_failure.name}: {self._last_failure.message}" if self._last_failure else ""

    def _end(self, state: JobState, reason: str, message: str, now: float) -> None:
        """Set the study's end, unless it has one already."""
        if self.status.end is None:
            self.status = replace(self.status, end=StudyEnd(state, reason, message, now))
