"""The default reader, on what training scripts print."""

import io
import re
import subprocess
import sys

import pytest
from tqdm import tqdm

from shunter.collectors.lines import LineReader
from shunter.model.studies.trials import metric_value
from tests.harness import ROOT

NOW = 1_700_000_000.0


def read(text, *wanted):
    return LineReader(wanted).read(io.BytesIO(text if isinstance(text, bytes) else text.encode()), NOW)


def values(text, name="loss"):
    return [point.value for point in read(text, name)[0]]


def series(text, name="loss"):
    """The values by their full name, each of which must work as a name to ask for."""
    found = {}
    for point in read(text, name)[0]:
        found.setdefault(point.series or name, []).append(point.value)
    for full, numbers in found.items():
        assert [point.value for point in read(text, full)[0] if not point.series] == numbers
    return found


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("Score=-7.539458549707136e-05", "Score", -7.539458549707136e-05),
        ('{"acc": 0.9}', "acc", 0.9),
        ('{"acc":"0.9","step":3}', "acc", 0.9),
        (r'{"message": "{\"acc\": 0.9}"}', "acc", 0.9),
        ("10/10 - 1s - 12ms/step - loss: 0.3 - val_loss: 4.0000e-04", "val_loss", 0.0004),
        ("[3]\tvalidation_0-rmse:0.41\tvalidation_1-rmse:0.52", "validation_1-rmse", 0.52),
        ("[3]\ttrain-rmse:0.41+0.01\ttest-ndcg@5:0.52+0.02", "test-ndcg@5", 0.52),
        ("[3]\ttraining's l2: 0.21\tvalid_1's l2: 0.24", "valid_1's l2", 0.24),
        ("val/loss=0.3 loss=0.9", "val/loss", 0.3),
        ("val.loss=0.3 valxloss=0.9", "val.loss", 0.3),
        ("train loss: 0.3, val loss: 0.4", "val loss", 0.4),
        ("step 100: train loss 4.2, val loss 4.3", "val loss", 4.3),
        ("Test set: Average loss: 0.04, Accuracy: 9850/10000 (98.5%)", "Accuracy", 98.5),
        (" * Acc@1 76.130 Acc@5 92.862", "Acc@1", 76.13),
        ("F1 (macro) = 0.8", "F1 (macro)", 0.8),
        ("точность=0.8", "точность", 0.8),
        ("acc=93%", "acc", 93),
        ("epoch: 3/10", "epoch", 3),
        ("latency=12.5ms", "latency", 12.5),
    ],
)
def test_names(line, name, value):
    assert values(line, name) == [value]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("loss=5.e-3", 0.005),
        ("loss: 0.3", 0.3),
        ("loss = +.3", 0.3),
        ("loss:\t1E3.", 1000),
        ("loss=\u22120.3", -0.3),
        ("loss=tensor(0.5)", 0.5),
        ("loss=tensor(2., device='cuda:0', grad_fn=<NllLossBackward0>)", 2),
        ("loss: tensor([0.5000])", 0.5),
        ("loss: tf.Tensor(0.5, shape=(), dtype=float32)", 0.5),
        ("{'loss': np.float64(0.5)}", 0.5),
        ("{'loss': Array(0.5, dtype=float32)}", 0.5),
        ("{'loss': 0.3, 'eval_loss': 0.4, 'val loss': 0.5, 'epoch': 1.0}", 0.3),
        ("{'loss': '0.3', 'grad_norm': '1.2'}", 0.3),
        ("loss=nan", "NaN"),
        ("loss=tensor(nan, grad_fn=<X>)", "NaN"),
        ('{"loss": Infinity}', "Infinity"),
        ("loss=-inf", "-Infinity"),
        ("loss=1e999", "Infinity"),
        ("loss=1,234", 1234),
        ("loss=-1,234,567.5, lr=1", -1234567.5),
        ("loss=1_234", 1234),
        ("epoch=1,loss=2,lr=3", 2),
        ("epoch=1|loss=2|lr=3", 2),
        ("loss=0.5,123", 0.5),
        ("val/loss=0.3 loss=0.9", 0.9),
        ("- loss: 0.3 - val_loss: 0.4", 0.3),
        ("loss 31", 31),
        ("step 9 | loss nan | lr 1e-05", "NaN"),
        ("test loss=0.3", 0.3),
        ("mode=train loss: 0.3", 0.3),
        ("Epoch 3 loss: 0.3", 0.3),
        ("final loss: 0.3", 0.3),
        ("done...loss=0.3", 0.3),
        ("iter 10: loss 3.25, time 10ms", 3.25),
        ("INFO:train:loss: 0.3", 0.3),
        ("2030-01-02 03:04:05,678 - train - INFO - loss: 0.3", 0.3),
        ("I0102 03:04:05.678 140 train.py:12] loss=0.3", 0.3),
        ("\x1b[33ml\x1b[0moss\x1b[0m=\x1b[1;36m0\x1b[0m\x1b[1;36m.3\x1b[0m", 0.3),
        ("\ufeffloss=0.3\r\n", 0.3),
        (b"\xff\xfe\x00 loss=0.3 \xc3", 0.3),
    ],
)
def test_values(line, value):
    assert values(line) == [value]


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name}=0.3" for name in ("val/loss", "val_loss", "val.loss", "val-loss", "loss/val", "loss_2", "Loss")),
        "target loss=0.3",
        "python train.py --loss=0.3",
        "saved epoch=3-loss=0.32.ckpt",
        "Loaded checkpoint pre.pt (epoch 12, loss=0.05)",
        "12:00:01 INFO => Resuming from epoch 3, loss=0.05",
        "Loaded pre.pt (epoch 12, test loss=0.05)",
        "Loaded pre.pt. Best loss: 0.05",
        "Done. Loaded the model. Will stop at loss=0.01",
        "Using loss weights: loss=1.0 aux=0.4",
        "Will stop at loss=0.01",
        "Baseline (majority class) loss: 0.9",
        "Found inf in loss: 0 of 32 samples",
        "Early stopping on loss: 5 epochs",
        "patience for loss: 5 epochs",
        "train/val loss: 0.1/0.9",
        "loss: 0.9 -> 0.5",
        "loss=mse",
        "loss=\u0131nf",
        "loss: information",
        "loss=Huber(0.1)",
        "loss == 0.3",
        "loss 3 of 10",
        "loss=tensor([0.5, 0.6])",
        "loss=0,35",
        "loss=1,23456",
        "loss=1.2.3",
        "loss=1.2k",
        "loss: 12:30",
        "loss=0x7f",
        "loss=" + "1" * 500,
    ],
)
def test_what_is_not_the_metric(line):
    assert values(line) == []


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("train loss=0.01\nval loss=0.9", {"train loss": [0.01], "val loss": [0.9]}),
        ("train loss=0.3 Val   loss=0.4", {"train loss": [0.3], "val loss": [0.4]}),
        ("kl loss=0.1, loss=0.4, val loss=0.5", {"kl loss": [0.1], "loss": [0.4], "val loss": [0.5]}),
        ("generator loss: 0.3\ncritic loss: 0.4", {"generator loss": [0.3], "critic loss": [0.4]}),
        ("val loss: 0.3, best val loss: 0.2", {"val loss": [0.3], "best val loss": [0.2]}),
        ("train acc 0.9 loss 0.1 | val acc 0.8 loss 0.2", {"train loss": [0.1], "val loss": [0.2]}),
        ("[train] loss: 0.1\n[val] loss: 0.2", {"train loss": [0.1], "val loss": [0.2]}),
        ("loss: 0.1 (train)\nloss: 0.2 (val)", {"train loss": [0.1], "val loss": [0.2]}),
        ('{"loss": 0.1, "split": "train"}\nmode=val loss=0.2', {"train loss": [0.1], "val loss": [0.2]}),
        ("{'train': {'loss': 0.1}, 'test': {'loss': 0.2}}", {"train loss": [0.1], "test loss": [0.2]}),
        ("Test set: Average loss: 0.04", {"test loss": [0.04]}),
        ("INFO:root:val loss: 0.3\ndone...val:loss: 0.2", {"val loss": [0.3, 0.2]}),
        ("INFO:train:loss: 0.1\nINFO:val:loss: 0.2", {"loss": [0.1], "val loss": [0.2]}),
        ("valid_0's loss: 0.3", {"valid_0's loss": [0.3]}),
        ("INFO:train:loss: 0.3\n12:00 - train - INFO - loss: 0.2\ntrain.py:9] loss=0.1", {"loss": [0.3, 0.2, 0.1]}),
        ("optimizer: adam loss: 0.3\nended with a loss: 0.2\nfinal loss: 0.1", {"loss": [0.3, 0.2, 0.1]}),
        (
            "Training:\nloss: 0.1\nValidation:\nacc: 0.5\nloss: 0.2\n" * 2,
            {"training loss": [0.1] * 2, "validation loss": [0.2] * 2},
        ),
        (
            "step 1 loss 0.1\n== Test ==\nloss 0.2\nloss 0.3\nstep 2 loss 0.4",
            {"loss": [0.1, 0.4], "test loss": [0.2, 0.3]},
        ),
        ("step 1 loss 0.1\nEvaluating...\nstep 2 loss 0.4", {"loss": [0.1, 0.4]}),
        ("loss=0.1\nValidating...\nloss=0.2\nloss=0.3", {"loss": [0.1, 0.3], "validating loss": [0.2]}),
    ],
)
def test_series_are_kept_apart(text, found):
    assert series(text) == found


@pytest.mark.parametrize(
    ("text", "first", "second"),
    [
        ("Epoch 1 [TRAIN] loss=0.1 [VALID] loss=0.9", "train", "valid"),
        ("lr=0.5 (train) acc: 0.99 loss: 0.1 (val) acc: 0.6 loss: 0.9", "train", "val"),
        ("(train) loss: 0.1 acc: 0.99 (val) loss: 0.9 acc: 0.60", "train", "val"),
        ("loss: 0.1 (train) loss: 0.9 (val)", "train", "val"),
        ("loss: 0.1 (train) loss: 0.9 (val) lr: 0.5", "train", "val"),
        ("loss: 0.1 acc: 0.9 (train) loss: 0.9 acc: 0.6 (val)", "train", "val"),
        ("loss=0.1 on train, loss=0.9 on val", "train", "val"),
        ("loss (train): 0.1 loss (val): 0.9", "train", "val"),
        ("loss on train set: 0.1\nloss on the test set: 0.9", "train", "test"),
        ("loss: 0.1 - train\nloss: 0.9 - val", "train", "val"),
        ("train_acc=0.99 loss=0.1 val_acc=0.6 loss=0.9", "train", "val"),
        ("loss: 0.1 on training set\nloss: 0.9 on validation set", "training", "validation"),
        ("Results on the training set:\nloss: 0.1\nResults on the test set:\nloss: 0.9", "training", "test"),
        ("Running validation\nloss: 0.1\nComputing train loss\nloss: 0.9", "validation", "train"),
        ("Evaluating on mnist\nloss: 0.1\nEvaluating on svhn\nloss: 0.9", "eval mnist", "eval svhn"),
        ("Fold 0 loss: 0.1\nMean loss: 0.9", "Fold 0", "Mean"),
        ("[Fold 1/5] epoch 3 loss: 0.1\nfold=2 loss: 0.9", "Fold 1", "fold 2"),
        ("top 1 loss: 0.1\ntop 5 loss: 0.9", "top 1", "top 5"),
        ("[G] loss: 0.1\n[D] loss: 0.9", "G", "D"),
        ("[cifar10] val loss: 0.1\n[svhn] val loss: 0.9", "cifar10 val", "svhn val"),
        ("Epoch 1 Generator: loss=0.1 Discriminator: loss=0.9", "Generator", "Discriminator"),
        ("class 0 loss: 0.1\nloss: 0.9", "class 0", ""),
        ("loss=0.1 loss=0.9", "#1", "#2"),
        ("seed=0 epoch=1 loss=0.1\nseed=1 epoch=1 loss=0.9", "seed=0", "seed=1"),
        ("loss=0.1 seed=0\nloss=0.9 seed=1", "seed=0", "seed=1"),
        ("seed=0 loss=0.1 seed=1 loss=0.9", "seed=0", "seed=1"),
        ("[Seed 0] loss: 0.1\n[Seed 1] loss: 0.9", "Seed=0", "Seed=1"),
        ("Run 1/2, loss: 0.1\nRun 2/2, loss: 0.9", "Run=1", "Run=2"),
        ("loss=0.1 fold=0\nloss=0.9 fold=1", "fold 0", "fold 1"),
        ("train=True loss=0.1\ntrain=False loss=0.9", "train=True", "train=False"),
        ("{'loss': 0.1, 'train': True}\n{'loss': 0.9, 'train': False}", "train=True", "train=False"),
        ("stage=fit loss=0.1\nstage=validate loss=0.9", "stage=fit", "validate"),
        ("Model: mlp, loss: 0.1\nModel: cnn, loss: 0.9", "Model=mlp", "Model=cnn"),
        ('{"loss": 0.1, "domain": "art"}\n{"loss": 0.9, "domain": "photo"}', "domain=art", "domain=photo"),
        ("net=test_a [train] loss=0.1\nnet=test_a [val] loss=0.9", "train net=test_a", "val net=test_a"),
        ("Fold 1\nepoch 1 loss=0.1\nFold 2\nepoch 1 loss=0.9", "Fold 1", "Fold 2"),
        ("INFO === Fold 1/2 ===\nloss=0.1\nINFO === Fold 2/2 ===\nloss=0.9", "Fold 1", "Fold 2"),
        ("Fold 1 (800 rows)\nloss=0.1\nFold 2 (801 rows)\nloss=0.9", "Fold 1", "Fold 2"),
        ("Model: mlp\nloss=0.1\nModel: cnn\nloss=0.9", "Model=mlp", "Model=cnn"),
        ("train=1 loss=0.1\ntrain=0 loss=0.9", "train=1", "train=0"),
        ("seed: 0\nloss: 0.1\nseed: 1\nloss: 0.9", "seed=0", "seed=1"),
        ("Seed 7\nFold 1\nloss=0.1\nFold 2\nloss=0.9", "Seed=7 Fold 1", "Seed=7 Fold 2"),
        ("Fold 1\nepoch  loss\n1  0.1\nFold 2\nepoch  loss\n1  0.9", "Fold 1", "Fold 2"),
        ("seed,epoch,loss\n0,1,0.1\n1,1,0.9", "seed=0", "seed=1"),
        ("Results for mnist:\nloss: 0.1\nResults for svhn:\nloss: 0.9", "eval mnist", "eval svhn"),
    ],
)
def test_two_series_have_two_names(text, first, second):
    expected = {f"{first} loss": [0.1], f"{second} loss".lstrip(): [0.9]}
    assert series(text) == expected
    shown = LineReader(None).read(text.encode().splitlines(), NOW)[0]
    assert {point.name: [point.value] for point in shown if point.name.endswith("loss")} == expected


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "[INFO] ",
        "[12:00:01] [main] ",
        "[2030-01-02 03:04:05,678][__main__][INFO] - ",
        "2030-01-02 03:04:05 [MainThread] INFO ",
        "INFO:trainer:",
        "[rank0]: ",
        "[sweep-3] ",
        "[trainer] ",
        "12:00:01 INFO [Engine] ",
        "level=info device=cpu ",
    ],
)
def test_an_ordinary_log_has_one_curve(prefix):
    lines = "Loading the validation set", "Epoch 1 loss=4", "[ep2] loss=3", "Epoch 3 summary: loss=2", "Final loss=1"
    assert series("".join(f"{prefix}{line}\n" for line in lines)) == {"loss": [4, 3, 2, 1]}


@pytest.mark.parametrize("between", [". ", "... ", ", ", " - ", " (epoch 3, val acc=0.5). "])
def test_a_result_after_a_status_message_is_read(between):
    assert series(f"Loaded best model{between}Test acc: 0.9", "acc") == {"test acc": [0.9]}


def test_fields_that_change_along_a_curve_do_not_split_it():
    log = "loss=3 improved=True acc=None tokens=10 v_num=abc\nloss=4 improved=False acc=0.5 tokens=20 v_num=xyz"
    assert series(log) == {"loss": [3, 4]}


def test_a_heading_holds_however_far_behind_it_lies():
    log = "".join(f"Fold {fold}\n" + "busy\n" * 1000 + f"loss={fold}\n" for fold in (1, 2))
    assert series(log) == {"Fold 1 loss": [1], "Fold 2 loss": [2]}


def test_a_heading_at_the_end_of_a_very_long_line_holds_too():
    assert series("busy\r" * 100_000 + "Fold 1\n" + "busy\n" * 1000 + "loss=1") == {"Fold 1 loss": [1]}


def test_a_seed_among_settings_names_a_series_only_when_it_changes():
    log = "".join(f"seed: {seed}\nlr: 0.1\nepoch 1 loss={seed}\n" for seed in (1, 2))
    assert series(log) == {"loss": [1], "seed=2 loss": [2]}


@pytest.mark.parametrize("before", [0, 499])
def test_a_seed_among_settings_far_behind_is_no_heading_either(before):
    assert series("busy\n" * before + "seed: 1\nlr: 0.1\n" + "busy\n" * 1000 + "loss=1") == {"loss": [1]}


def test_many_fields_give_short_names_that_differ():
    fields = " ".join(f"option_{letter}=something" for letter in "abcdefgh")
    found = series(f"{fields} last=a loss=0.125\n{fields} last=b loss=0.875")
    assert list(found.values()) == [[0.125], [0.875]] and max(map(len, found)) < 30


def test_a_field_may_itself_be_asked_for():
    assert series("seed=3 loss=1\nseed=4 loss=2", "seed") == {"seed": [3, 4]}


def test_lightnings_start_gives_no_metric():
    assert LineReader(None).read([b"Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/2"], NOW)[0] == []


def test_each_of_two_wanted_names_gets_all_that_it_fits():
    points, _ = read("loss: 1 val loss: 2", "loss", "val loss")
    expected = [("loss", "", 1), ("loss", "val loss", 2), ("val loss", "", 2)]
    assert [(point.name, point.series, point.value) for point in points] == expected


@pytest.mark.parametrize(
    ("line", "rank"),
    [
        ("loss=0.3", None),
        ("[rank1]: loss=0.3", 1),
        ("[default2]:loss=0.3", 2),
        ("[1,3]<stdout>:loss=0.3", 3),
        ("epoch 1 rank 1 loss=0.3", 1),
        ("loss=0.3 (RANK=4)", 4),
        ("[GPU1] loss=0.3", 1),
        ("rank1 loss=0.3", 1),
        ("mean rank: 12 loss=0.3", None),
        ("lora_rank=8 loss=0.3", None),
    ],
)
def test_a_line_may_give_its_rank(line, rank):
    assert [(point.series, point.rank) for point in read(line, "loss")[0]] == [("", rank)]


@pytest.mark.parametrize(
    ("text", "step"),
    [
        ("loss=0.3", None),
        ("epoch 3 loss=0.3", 3),
        ("ep 3 loss=0.3", 3),
        ("[3/10] loss: 0.3", 3),
        ("12:00:01 INFO [10/10] val loss: 0.3", 10),
        ("Test: [78/78] loss: 0.3", None),
        ("Epoch [3/10] loss=0.3", 3),
        ("Epoch 3/10\n----\nloss=0.3", 3),
        ("loss=0.3 step=1,200", 1200),
        ("epoch 3 step 1200 loss=0.3", 1200),
        ("epoch 3 step 500/500 loss=0.3", 3),
        ("Epoch: 3 [20/100] loss=0.3", 320),
        ("{'loss': 0.3, 'epoch': 0.5}", None),
        ("loss=0.3, best epoch 2, 5 ms/step 4", None),
    ],
)
def test_a_line_may_give_its_step(text, step):
    assert [point.step for point in read(text, "loss")[0]] == [step]


@pytest.mark.parametrize(
    ("prefix", "time"),
    [
        ("2001-09-09T01:46:40Z", 1e9),
        ("2001-09-09T03:46:40.500000000+02:00", 1e9 + 0.5),
        ("2001-09-09T01:46:40", NOW),
        ("2001-19-09T01:46:40Z", NOW),
        ("0001-01-01T00:00:00Z", NOW),
    ],
)
def test_a_line_may_start_with_its_time(prefix, time):
    assert [(point.value, point.time) for point in read(f"{prefix} loss=1", "loss")[0]] == [(1, time)]


def test_the_other_names_are_ones_that_can_be_asked_for():
    log = "Epoch 1 val loss: 0.3, Loss=2\n{'eval/f1': 0.5}\n[1]\tvalid_0's l2: 0.2\nkl term: 1, l1 term: 2\nmode=fast\n"
    points, names = read(log, "acc")
    assert (points, names) == ([], {"val loss", "val Loss", "eval/f1", "valid_0's l2", "kl term", "l1 term"})
    assert all(len(values(log, name)) == 1 for name in names)


def test_names_are_bounded_and_the_last_lines_go_first():
    _, names = read("".join(f"a{n}=1 b{n}=1 c{n}=1\n" for n in range(5000)), "loss")
    assert "a4999" in names and len(names) == 200


def bar(total, out, **options):
    return tqdm(total=total, file=out, mininterval=0, miniters=1, **options)


def fill(shown, count, **last):
    for _ in range(count):
        shown.set_postfix(loss=0.001)
        shown.update()
    shown.set_postfix(**last)


@pytest.mark.parametrize("options", [{}, {"ascii": True}, {"colour": "green"}, {"unit_scale": True}, {"ncols": 0}])
def test_a_bar_counts_once_when_it_is_full(options):
    out = io.StringIO()
    for loss in (0.9, 0.5, 0.5):
        with bar(5, out, desc="Epoch", **options) as shown:
            fill(shown, 5, loss=loss)
    assert values(out.getvalue()) == [0.9, 0.5, 0.5]


@pytest.mark.parametrize(("total", "count", "leave"), [(5, 3, True), (5, 5, False), (None, 5, True)])
def test_any_other_bar_is_named_and_not_counted(total, count, leave):
    out = io.StringIO()
    with bar(total, out, leave=leave) as shown:
        fill(shown, count, loss=0.5)
    assert read(out.getvalue(), "loss") == ([], {"loss (only on a progress bar that was not left full)"})


def test_what_is_printed_among_bars_counts():
    out = io.StringIO()
    with bar(2, out) as epochs:
        for loss in (0.9, 0.5):
            with bar(3, out, leave=False) as batches:
                fill(batches, 3, loss=0.002)
            print(f"loss={loss}", file=out)
            epochs.set_postfix(loss=0.003)
            print(f"loss={loss / 2}", file=out)
            tqdm.write(f"loss={loss / 4}", file=out)
            epochs.set_postfix()
            epochs.update()
    assert values(out.getvalue()) == [0.9, 0.45, 0.225, 0.5, 0.25, 0.125]


@pytest.mark.parametrize("validation_bar", [True, False])
def test_one_bar_that_is_filled_in_each_epoch_as_by_lightning(validation_bar):
    out = io.StringIO()
    with bar(3, out) as shown:
        for epoch, loss in enumerate((0.9, 0.5, 0.4)):
            shown.reset()
            shown.set_description(f"Epoch {epoch}")
            for _ in range(3):
                shown.update()
            with bar(2, out, leave=False, disable=not validation_bar) as validation:
                validation.update(2)
            shown.set_postfix(v_num=0, val_loss=loss)
    assert values(out.getvalue(), "val_loss") == [0.9, 0.5, 0.4]


@pytest.mark.parametrize("between", ["\b" * 40 + "\r", "\n"])
def test_the_bars_of_keras(between):
    second = [" 9/10 [=========>.] - ETA: 0s - loss: 0.001", "10/10 [===========] - 1s 2ms/step - loss: 0.3"]
    third = [
        "\x1b[1m 9/10\x1b[0m \x1b[32m━━━━━━━━━\x1b[0m\x1b[37m━\x1b[0m \x1b[1m0s\x1b[0m 2ms/step - loss: 0.001",
        "\x1b[1m10/10\x1b[0m \x1b[32m━━━━━━━━━━\x1b[0m\x1b[37m\x1b[0m \x1b[1m1s\x1b[0m 2ms/step - loss: 0.3",
    ]
    unknown = ["      9/Unknown 1s 2ms/step - loss: 0.001", "     10/Unknown - 1s 2ms/step - loss: 0.002", second[1]]
    assert [values(between.join(drawn)) for drawn in (second, third, unknown)] == [[0.3]] * 3


def test_of_other_redrawn_text_the_last_counts():
    assert values("\rloss=0.1\rloss=0.2\rloss=0.3\r\r\nloss=0.1\rloss=0.4\r   \r\n") == [0.3, 0.4]


def test_what_xgboost_really_prints():
    program = """
import sys, numpy, xgboost
rows = xgboost.DMatrix(numpy.arange(40.0).reshape(20, 2), numpy.arange(20.0))
history = {}
xgboost.train({"nthread": 1}, rows, 3, evals=[(rows, "validation")], evals_result=history)
print(*history["validation"]["rmse"], file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    expected = [float(word) for word in done.stderr.split()[-3:]]
    assert values(done.stdout, "validation-rmse") == pytest.approx(expected, abs=1e-5)


def test_the_table_in_the_manual():
    section = (ROOT / "docs/reference/collectors.md").read_text().partition("## Text")[2].partition("\n#")[0]
    rows = re.findall(r"(?m)^\| `(.*)` \| (\S*) ?\|$", section)
    assert len(rows) > 10
    assert [values(line) for line, _ in rows] == [[metric_value(value)] if value else [] for _, value in rows]


@pytest.mark.parametrize(
    "config",
    [
        "lr: 0.1\nepochs: 3\nweights:\n  loss: 0.5",
        "lr: 0.1\nepochs: 3\nloss: 0.5\n",
        "seed: 1\nlayers:\n- 64\n- 64\nloss: 0.5\n",
        "lr: 0.1\nloss: 0.0\n",
    ],
)
def test_the_last_key_of_a_printed_yaml_config_is_no_result(config):
    points, _ = LineReader(["loss"]).read(f"{config}\nloss=0.25".encode().split(b"\n"), 0)
    assert [point.value for point in points] == [0.25]


@pytest.mark.parametrize("output", ["lr: 0.1\nepochs: 3\nloss: 0.5", "lr: 0.1\nepochs: 3\nresults:\n  loss: 0.5"])
def test_a_result_that_follows_settings_is_read(output):
    assert [point.value for point in LineReader(["loss"]).read(output.encode().split(b"\n"), 0)[0]] == [0.5]
