"""Series that only later lines show to be several, from the log to the study's verdict."""

import json

import pytest

from shunter.collectors.lines import LineReader, decode_contexts, encode_contexts
from shunter.collectors.printed import PrintedSeries
from shunter.core.tuning.events import JobEnded, TrialSeen
from shunter.model.state import JobState
from shunter.model.studies.study import Objective
from tests.collectors.test_text import NOW, values
from tests.tuning.test_progress import begin, ending, rebuilt, started


def study(log, name="loss", format="TEXT", stored=""):
    """A study whose one trial printed the log, with all that is stored read back after each line."""
    progress, reader = started(objective=Objective(name)), LineReader([name], format)
    number = begin(progress)
    for line in log.encode().split(b"\n"):
        points, _ = reader.read([line], NOW, contexts := decode_contexts(stored))
        progress.handle(TrialSeen(number, points=points), NOW)
        progress, stored = rebuilt(progress), encode_contexts(contexts)
    progress.handle(JobEnded(number, JobState.COMPLETE), NOW)
    return progress


def result(log, name="loss", format="TEXT"):
    return study(log, name, format).trials[0].result(Objective(name))


def two_runs(announcement, first, second):
    runs = (first, 0.213, 0.123), (second, 0.987, 0.876)
    return "".join(f"{announcement % label}\nepoch 1 loss={one}\nepoch 2 loss={two}\n" for label, one, two in runs)


FORKS = [
    ("cv=1 loss=0.123\ncv=2 loss=0.876", "cv=1", "cv=2"),
    ("loss=0.123 cv=0\nloss=0.876 cv=1", "cv=0", "cv=1"),
    ("outer_fold: 1, loss: 0.123\nouter_fold: 2, loss: 0.876", "outer_fold=1", "outer_fold=2"),
    ("horizon=96 loss=0.123\nhorizon=192 loss=0.876", "horizon=96", "horizon=192"),
    ("noise=0.1 loss=0.123\nnoise=0.25 loss=0.876", "noise=0.1", "noise=0.25"),
    ("{'k': 1, 'loss': 0.123}\n{'k': 5, 'loss': 0.876}", "k=1", "k=5"),
    ("epoch=1 k=1 loss=0.2\nepoch=1 k=5 loss=0.9\nepoch=2 k=1 loss=0.123\nepoch=2 k=5 loss=0.876", "k=1", "k=5"),
    ("Site 4 epoch 1 loss 0.2\nSite 4 epoch 2 loss 0.123\nSite 9 epoch 1 loss 0.876", "site=4", "site=9"),
    ("lr=0.1 epoch=1 loss=0.2\nlr=0.1 epoch=2 loss=0.123\nlr=0.01 epoch=1 loss=0.876", "lr=0.1", "lr=0.01"),
    ("k,epoch,loss\n1,1,0.123\n5,1,0.876", "k=1", "k=5"),
    ("=== Fold 1, seed 0 ===\nloss=0.123\n=== Fold 2, seed 0 ===\nloss=0.876", "fold=1", "fold=2"),
    (two_runs("INFO Seed 0 | Fold %d/5", 1, 2), "fold=1", "fold=2"),
    (two_runs("Training fold %d of 5 on 800 rows", 1, 2), "fold=1", "fold=2"),
    (two_runs("model=mlp dataset=%s", "mnist", "svhn"), "dataset=mnist", "dataset=svhn"),
    (two_runs("--- depth=%d, width=64 ---", 2, 4), "depth=2", "depth=4"),
    (two_runs("== noise=%s ==", 0.25, 0.5), "noise=0.25", "noise=0.5"),
    (two_runs("Subject %d", 3, 7), "subject=3", "subject=7"),
    (two_runs("seed: %d\nlr: 0.1", 1, 2), "seed=1", "seed=2"),
    (two_runs("Config:\n  lr: 0.1\n  seed: %d", 1, 2), "seed=1", "seed=2"),
    (two_runs("Namespace(lr=0.00123, resume=False, load_best=True, seed=%d)", 1, 2), "seed=1", "seed=2"),
    (two_runs("{'lr': 0.00123, 'save': True, 'seed': %d}", 1, 2), "seed=1", "seed=2"),
    (two_runs('Config: {\n  "lr": 0.1,\n  "seed": %d\n}', 1, 2), "seed=1", "seed=2"),
    (two_runs("TrainingArguments(\nlr=0.1,\nseed=%d,\n)", 1, 2), "seed=1", "seed=2"),
    (two_runs("Seed set to %d", 1, 2), "seed=1", "seed=2"),
    ("Namespace(seed=1)\nepoch 3 loss=0.123\nNamespace(seed=2)\nepoch 8 loss=0.876", "seed=1", "seed=2"),
    *(
        (two_runs(announcement, 0.1, 0.01), "initial_lr=0.1", "initial_lr=0.01")
        for announcement in (
            "{'lr': %s, 'batch_size': 32}",
            '{"learning_rate": %s, "epochs": 2, "seed": 0}',
            "Namespace(lr=%s, epochs=2, seed=0)",
            "Config:\n  lr: %s\n  seed: 0",
            'Config: {\n  "lr": %s,\n  "seed": 0\n}',
            "=== lr=%s ===",
            "Training with lr=%s",
            "INFO:root:Trying learning rate %s",
        )
    ),
    ("Training with lr=1e-3\nloss=0.123\nTraining with lr=3e-4\nloss=0.876", "initial_lr=1e-3", "initial_lr=3e-4"),
    (
        "{'lr': 0.1, 'batch_size': 32}\nepoch 1 lr=0.1 loss=0.2\nepoch 2 lr=0.05 loss=0.123\n"
        "{'lr': 0.2, 'batch_size': 32}\nepoch 1 lr=0.2 loss=0.9\nepoch 2 lr=0.1 loss=0.876",
        "initial_lr=0.1",
        "initial_lr=0.2",
    ),
    ("lr=0.1 final loss=0.123\nlr=0.01 final loss=0.876", "lr=0.1", "lr=0.01"),
    ("Final loss: 0.123 (lr=0.00372)\nFinal loss: 0.876 (lr=0.0519)", "lr=0.00372", "lr=0.0519"),
    ("{'lr': 0.1, 'epochs': 5, 'loss': 0.123}\n{'lr': 0.01, 'epochs': 5, 'loss': 0.876}", "lr=0.1", "lr=0.01"),
    ("[trainer] loss=0.123\n[evaluator] loss=0.876", "logger=train", "evaluator"),
    ("[evaluator] loss=0.123\n[trainer] loss=0.876", "evaluator", "logger=train"),
    ("INFO:train:loss: 0.123\nINFO:val:loss: 0.876", "logger=train", "val"),
    ("INFO:app.trainer:loss=0.123\nINFO:app.evaluator:loss=0.876", "logger=train", "logger=eval"),
    ("[train_loop] loss=0.123\n[eval_loop] loss=0.876", "logger=train", "logger=eval"),
]


@pytest.mark.parametrize(("log", "first", "second"), FORKS, ids=range(len(FORKS)))
def test_the_study_cannot_tell_and_each_name_that_it_offers_gives_that_curve(log, first, second):
    progress, names = study(log), (f"{first} loss", f"{second} loss")
    assert ending(progress) == ("Failed", "AmbiguousObjective") and progress.best is None
    assert progress.trials[0].ambiguous == {"loss": names}
    assert [result(log, name) for name in names] == [0.123, 0.876]


@pytest.mark.parametrize(("log", "first", "second"), FORKS, ids=range(len(FORKS)))
def test_any_jobs_metrics_show_the_curves_apart(log, first, second):
    printed = PrintedSeries()
    printed.add(LineReader(None).read(log.encode().split(b"\n"), NOW)[0])
    latest = {point.name: point.value for point in printed.points(1) if point.name.endswith("loss")}
    assert latest == {f"{first} loss": 0.123, f"{second} loss": 0.876}


@pytest.mark.parametrize(
    "line",
    [
        "round={n} loss={loss}",
        "gen {n} loss={loss}",
        "epoch=1 i={n}00 loss={loss}",
        "epoch=1 batch_idx={n} loss={loss}",
        "[1,  {n}000] loss: {loss}",
        "Training {n}/3 loss={loss}",
        "tokens={n}000 lr=0.{n} elapsed={n} loss={loss}",
        "lr=0.00{n} loss={loss}",
        "{{'lr': {n}e-05, 'momentum': 0.9, 'batch_size': 32, 'loss': {loss}}}",
        "{{'lr': 0.{n}, 'batch_size': 32, 'acc': 0.5}}\nloss={loss}",
        "{{'lr': 0.{n}, 'momentum': 0.9}}\nepoch {n} loss={loss}",
        "{{'lr': 0.{n}, 'momentum': 0.9}}\nloss={loss}",
        "{{'epochs': 3, 'step': {n}, 'lr': 0.{n}, 'loss': {loss}}}",
        "Epoch {n}/3\nTraining with lr=0.{n}\nloss={loss}",
        "Training with lr=0.{n}\nepoch {n} loss={loss}",
        "=== Epoch {n}, lr=0.{n} ===\nbatch 0 loss=0.999\nbatch 9 loss={loss}",
        "Adjusting learning rate to 0.{n}\nloss={loss}",
        "lr: 0.{n}\nloss: {loss}",
        "acc=9{n} loss={loss}",
        "dice=0.7{n} loss={loss}",
        "loss={loss} hits=9{n} patience={n}",
        "batch 0 lr=0.{n} loss=0.999\nbatch 9 lr=0.{n} loss={loss}",
        "step=0 epoch={n} temp=0.{n} loss=0.999\nstep=9 epoch={n} temp=0.{n} loss={loss}",
        "Processed {n}00 loss={loss}",
        "k={n} step={n} loss={loss}",
        "episode={n} alpha=0.{n} loss={loss}",
        "Mon Jan {n} 03:04:05 2030 [train:4{n}] loss={loss}",
        "I0102 03:04:05.678 14{n} train.py:1{n}] loss={loss}",
        "=== Round {n} ===\nloss={loss}",
        "--- Epoch {n}, lr 0.{n} ---\nloss={loss}",
        "Saved model: ckpt{n}\nloss={loss}",
        "seed=0 dice=0.7{n}\nloss={loss}",
        "Namespace(seed=1, port=2950{n})\nloss={loss}",
        "sampler seed={n}\nepoch {n} loss={loss}",
        "[trainer] loss={loss} val loss=0.01",
    ],
)
def test_what_changes_along_one_curve_does_not_fork_it(line):
    log = "\n".join(line.format(n=n, loss=loss) for n, loss in enumerate((0.312, 0.123, 0.234), 1))
    summary = study(log).trials[0].metrics["loss"]
    assert (summary.min, summary.latest) == (0.123, 0.234) and "=" not in summary.series


def test_a_script_that_resumes_with_a_new_seed_and_other_readings_has_one_curve():
    before = "Namespace(seed=8191)\n" + "".join(f"epoch {n} mem=912 k=1 loss=0.{9 - n}\n" for n in (1, 2, 3))
    assert result(f"{before}Namespace(seed=127)\nepoch 2 mem=900 k=1 loss=0.7\nepoch 4 mem=900 k=1 loss=0.2") == 0.2


def test_a_script_that_resumes_with_a_lower_learning_rate_has_one_curve():
    before = "Namespace(lr=0.1, seed=0)\n" + "".join(f"epoch {n} loss=0.{9 - n}\n" for n in (1, 2, 3))
    assert result(f"{before}Namespace(lr=0.01, seed=0)\nepoch 3 loss=0.5\nepoch 4 loss=0.2") == 0.2


def test_a_schedule_that_announces_each_rate_may_start_over():
    run = "".join(f"Training with lr=0.{4 - n}\nepoch {n} loss=0.{9 - n}\n" for n in (1, 2, 3))
    assert result(run * 2) == 0.6


def test_a_mean_that_is_printed_without_the_field_is_the_result():
    assert result("k=1 loss=0.1\nk=2 loss=0.9\nloss=0.5") == 0.5


def test_values_without_the_field_from_before_the_fork_are_not_lost_silently():
    log = "loss=0.2\nk=1 loss=0.1\nk=2 loss=0.9\nloss=0.5"
    assert study(log).trials[0].ambiguous == {"loss": ("k=1 loss", "k=2 loss", "k=none loss")}
    assert values(log, "k=none loss") == [0.2, 0.5]


def test_a_branch_forks_again():
    runs = [(1, 0), (2, 0), (1, 1), (2, 1)]
    log = "".join(f"== fold {fold}, seed {seed} ==\nloss={fold}.{seed}\n" for fold, seed in runs)
    assert study(log, "fold=2 loss").trials[0].ambiguous == {
        "fold=2 loss": ("seed=0 fold=2 loss", "seed=1 fold=2 loss")
    }
    assert values(log, "seed=1 fold=2 loss") == [2.1]


def test_ranks_do_not_fork_each_others_series():
    assert result("[rank0]: shard=0 loss=0.5\n[rank1]: shard=1 loss=0.1") == 0.5


@pytest.mark.parametrize(
    "announcement",
    ["Namespace(seed=%d)", "{'seed': %d, 'lr': 0.1}", "== k=%d ==", "Site %d", "Trying lr=%d", "Namespace(lr=%d)"],
)
def test_what_is_announced_holds_however_far_behind_it_lies(announcement):
    log = "".join("busy\n" * 1000 + f"{announcement % n}\n" + "busy\n" * 1000 + f"loss={n}\n" for n in (1, 2))
    first, second = LineReader(["loss"]).read(log.encode().split(b"\n"), NOW)[0]
    assert first.series == "" and second.series.endswith("=2 loss")


def test_json_lines_fork_too():
    log = "\n".join(json.dumps({"step": 1, "k": k, "loss": loss}) for k, loss in ((1, 0.1), (5, 0.9)))
    assert study(log, format="JSON").trials[0].ambiguous == {"loss": ("k=1 loss", "k=5 loss")}
    assert result(log, "k=5 loss", "JSON") == 0.9


def test_a_stored_context_with_dumped_settings_is_read_on():
    stored = '{"0":{"headings":[["fold","Fold 2"]],"dumped":{"seed":"seed=1"}}}'
    assert study("loss=0.5", stored=stored).trials[0].metrics["loss"].series == "Fold 2 loss"


def test_the_stored_context_stays_small():
    log = "".join(f"k={n} key{n}=1 loss=0.5\n== key{n}=1 ==\n" for n in range(2000))
    LineReader(["loss"]).read(log.encode().split(b"\n"), NOW, contexts := {})
    assert len(encode_contexts(contexts)) < 8000
