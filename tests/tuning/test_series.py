"""Which of a trial's points count, and what a study does when it cannot tell."""

import itertools

import msgspec
import pytest

from shunter.core.tuning.events import JobEnded, TrialSeen
from shunter.core.tuning.progress import Progress
from shunter.core.tuning.search.history import cost_of
from shunter.model.errors import ConflictError
from shunter.model.state import JobState
from shunter.model.studies.study import Algorithm, Objective
from shunter.model.studies.trials import Point, StudyStatus, Suggestion, Trial
from tests.tuning.searching import add_trial
from tests.tuning.test_progress import begin, ending, give, rebuilt, run, started
from tests.tuning.test_restarts import restart

ASHA = Algorithm("asha")


def complete(progress, **series):
    """Each keyword is a series, `val_loss` for "val loss", with its one value."""
    number = begin(progress)
    for name, value in series.items():
        give(progress, number, value, series=name.replace("_", " "))
    progress.handle(JobEnded(number, JobState.COMPLETE), 99)
    return progress.view(progress.trials.values()).trials[number]


@pytest.mark.parametrize("order", list(itertools.permutations(["train_loss", "val_loss", "loss"])))
def test_the_exact_name_wins_whenever_it_comes(order):
    progress = started()
    trial = complete(progress, **{name: 0.5 if name == "loss" else 0.1 for name in order})
    assert (trial.state, trial.metrics["loss"], trial.reports, trial.message) == ("Complete", 0.5, 1, "")
    assert progress.best.number == 0


def test_a_lone_series_is_taken_and_named():
    progress = started()
    complete(progress, val_loss=2), complete(progress, val_loss=1)
    best = progress.view().best
    assert (best.number, best.metrics, best.series) == (1, {"loss": 1}, {"loss": "val loss"})


def test_a_trials_own_value_before_the_name_does_not_make_its_series_differ_from_the_others():
    progress = started()
    for loss, optimizer in enumerate(["sgd", "adam"]):
        number = add_trial(progress, Suggestion({"optimizer": optimizer}), 1).number
        give(progress, number, -loss, series=f"{optimizer} loss")
        progress.handle(JobEnded(number, JobState.COMPLETE), 99)
    assert (progress.best.number, progress.status.end) == (1, None)


def test_nor_does_the_fold_that_is_its_parameter():
    progress = started()
    for fold in range(2):
        number = add_trial(progress, Suggestion({"fold": fold}), 1).number
        give(progress, number, -fold, series=f"Fold {fold} loss")
        progress.handle(JobEnded(number, JobState.COMPLETE), 99)
    assert (progress.best.number, progress.status.end) == (1, None)


def test_nor_does_a_field_unless_it_names_a_split():
    progress = started()
    complete(progress, **{"seed=7_loss": 2}), complete(progress, **{"seed=8_loss": 1})
    assert (progress.best.number, progress.status.end) == (1, None)
    assert complete(progress, **{"stage=fit_loss": 0}).state == "MetricsUnavailable"
    assert progress.best.number == 1


def test_several_series_in_one_trial_end_the_study_with_no_best():
    progress = started()
    other = begin(progress)
    give(progress, other, 3, series="train loss"), give(progress, other, 4, series="val loss")
    assert ending(progress) == ("Running", "AmbiguousObjective")
    trial = complete(progress, train_loss=0.01, val_loss=0.9)
    assert (trial.state, trial.metrics) == ("MetricsUnavailable", {"train loss": 0.01, "val loss": 0.9})
    for each in (progress, rebuilt(progress)):
        assert ending(each) == ("Failed", "AmbiguousObjective") and each.best is None and not each.trials_wanted()
        assert each.desired_state(each.trials[other]) == "cancel"
        with pytest.raises(ConflictError, match=r"'train loss', 'val loss'.* --minimize 'val loss'"):
            each.extended_max_trials(1, None)


def test_different_series_in_different_trials_leave_no_best_even_after_the_goal():
    progress = started(objective=Objective("loss", goal=1))
    late = begin(progress)
    complete(progress, train_loss=0.1)
    give(progress, late, 0.5, series="val loss")
    progress.handle(JobEnded(late, JobState.COMPLETE), 99)
    assert ending(progress) == ("Failed", "AmbiguousObjective") and progress.best is rebuilt(progress).best is None


def test_a_trial_that_lacks_the_exact_name_which_others_gave_has_no_result():
    progress = started()
    complete(progress, loss=0.5)
    assert complete(progress, train_loss=0.1).message.endswith("it did give train loss")
    assert complete(progress, train_loss=0.1, val_loss=0.2).state == "MetricsUnavailable"
    for each in (progress, rebuilt(progress)):
        assert (each.best.number, ending(each)) == (0, ("Running", "Running"))


def test_another_metric_that_fits_several_series_shows_each_and_the_study_goes_on():
    progress = started(objective=Objective("loss", others=("acc",)))
    number = begin(progress)
    for value, series in enumerate(["train acc", "val acc"] * 2):
        give(progress, number, value, name="acc", series=series)
    give(progress, number, 1)
    progress.handle(JobEnded(number, JobState.COMPLETE), 99)
    best = progress.view().best
    assert best.metrics == {"train acc": 2, "val acc": 3, "loss": 1}
    assert best.message == "acc fits several series: 'train acc', 'val acc'"


@pytest.mark.parametrize("doubtful", [{"series": "train loss"}, {"rank": 1}])
def test_nobody_is_stopped_on_values_that_may_yet_give_way_until_a_whole_trial_has_had_no_better(doubtful):
    progress = started(stopping=ASHA)
    first, second = begin(progress), begin(progress)
    assert [give(progress, first, 1, **doubtful), give(progress, second, 2, **doubtful)] == ["run", "run"]
    progress.handle(JobEnded(first, JobState.COMPLETE), 99)
    assert give(progress, begin(progress), 3, **doubtful) == "cancel"


def test_values_that_gave_way_rank_nobody():
    progress = started(stopping=ASHA)
    first, second = begin(progress), begin(progress)
    give(progress, first, 0.01)
    give(progress, first, 0.9, source="report")
    assert [give(progress, second, 0.2), give(progress, second, 0.25, source="report")] == ["run", "run"]


@pytest.mark.parametrize("source", ["text", "report"])
@pytest.mark.parametrize("ranks", list(itertools.permutations([1, 2, 3])))
def test_the_lowest_rank_that_gives_a_metric_counts(source, ranks):
    progress = started(objective=Objective("loss", others=("acc",)))
    number = begin(progress)
    for rank, name in itertools.product(ranks * 2, ["loss", "acc"]):
        give(progress, number, 1 / rank, name=name, rank=rank, source=source)
    (trial,) = progress.view(progress.trials.values()).trials
    assert (trial.metrics, trial.reports) == ({"loss": 1, "acc": 1}, 2)


@pytest.mark.parametrize("sources", list(itertools.permutations(["lightning", "tensorboard", "text"])))
def test_only_the_most_trusted_source_counts(sources):
    progress = started()
    number = begin(progress)
    for source in sources * 2:
        give(progress, number, 2 if source == "lightning" else 1, source=source)
    assert [mark.value for mark in progress.trials[0].curve] == [2, 2]
    assert progress.trials[0].metrics["loss"].min == 2


@pytest.mark.parametrize("last", ["nan", "inf", "-inf"])
def test_a_trial_that_diverged_is_marked_and_never_beats_one_that_did_not(last):
    progress = started(objective=Objective("loss", goal=0.1))
    diverged = run(progress, 0.01, last)
    best = progress.view().best
    assert best.diverged and best.message.startswith("it diverged") and not progress.status.end
    assert cost_of(diverged, progress.study.objective) == float("inf")
    run(progress, last, 5)
    assert (progress.best.number, progress.view().best.diverged) == (1, False)


@pytest.mark.parametrize(("pushed", "source"), [(True, "report"), (False, "tensorboard")])
def test_a_trial_that_the_first_release_stored_goes_on(pushed, source):
    stored = {"number": 0, "name": "s-0", "parameters": {}, "state": "Running", "created_at": 1, "attempt": 1}
    stored |= {"metrics": {"loss": {"latest": 1, "time": 1, "min": 1, "max": 1, "pushed": pushed}}}
    trial = msgspec.convert(stored | {"curve": [[1, 1, 1, 1, 1]]}, Trial)
    progress = Progress(started().study, StudyStatus(0), [trial])
    progress.handle(TrialSeen(0, points=[Point("loss", 2.0, 2, source=source), Point("loss", 0.0, 3)]), 0)
    (view,) = progress.view(progress.trials.values()).trials
    assert (view.metrics, view.reports) == ({"loss": 1}, 2)


def test_a_curve_that_the_first_release_began_afresh_after_a_restart_ranks_nobody():
    stored = {"number": 0, "name": "s-0", "parameters": {}, "state": "Complete", "created_at": 1, "attempt": 2}
    stored |= {"metrics": {"loss": {"latest": 1, "time": 1, "min": 1, "max": 1}}, "curve": [[1, 1, 1, 1, 1]]}
    progress = Progress(started(stopping=ASHA).study, StudyStatus(0), [msgspec.convert(stored, Trial)])
    assert (progress.view().best.reports, give(progress, begin(progress), 9)) == (1, "run")


@pytest.mark.parametrize(
    ("attempts", "result"),
    [
        ([[(2, 1), (3, 5)]], 5),
        ([[(0, 1), (3, 5)]], 5),
        ([[(2, 1, ""), (2, 2, "test loss"), (3, 5)]], 5),
        ([[(2, 1)], [(2, 1), (3, 5)]], 5),
        ([[(2, 1)]], 7),
        ([[(2, 1), (None, 4)]], 4),
        ([[(2, 9), (2, 4), (3, 5)]], 4),
        ([[(1, 9), (2, 4), (3, 5)]], 4),
        ([[(3, 4), (4, 5)]], 4),
    ],
)
def test_a_numbered_evaluation_on_resuming_is_no_result_but_the_training_after_it_is(attempts, result):
    progress = started()
    number = begin(progress)
    give(progress, number, 8, step=1, series="val loss"), give(progress, number, 7, step=2, series="val loss")
    for attempt in attempts:
        restart(progress, number)
        for step, value, *series in attempt:
            give(progress, number, value, step=step, series=series[0] if series else "val loss")
            progress = rebuilt(progress)
    progress.handle(JobEnded(number, JobState.COMPLETE), 99)
    assert (progress.view().best.metrics, progress.view().best.series) == ({"loss": result}, {"loss": "val loss"})


def test_a_trial_of_one_step_that_runs_again_has_the_better_result():
    progress = started()
    number = begin(progress)
    give(progress, number, 8, step=1), restart(progress, number), give(progress, number, 5, step=1)
    progress.handle(JobEnded(number, JobState.COMPLETE), 99)
    assert progress.view().best.metrics == {"loss": 5}
