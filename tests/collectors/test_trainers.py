"""Lines in the formats of the common trainers, and lines that only look like results."""

import io
import pprint
import random
import re
import subprocess
import sys
from argparse import Namespace
from dataclasses import make_dataclass

import pytest
import yaml

from shunter.collectors import lines
from shunter.collectors.lines import LineReader, decode_contexts, encode_contexts
from shunter.collectors.text import reader as text_reader
from tests.collectors.test_text import NOW, read, series, values

TIMM = """\
Train: 0 [   0/4 ( 25%)]  Loss: 6.91 (6.91)  Time: 2.100s,   60.95/s  (2.100s,   60.95/s)  LR: 1.000e-05
Train: 0 [   3/4 (100%)]  Loss: 6.10 (6.50)  Time: 0.100s, 1280.00/s  (0.600s,  213.33/s)  LR: 1.000e-05
Test: [   0/78]  Time: 0.900 (0.900)  Loss:   0.120 ( 0.120)  Acc@1: 100.000 (100.000)  Acc@5: 100.000 (100.000)
Test: [  77/78]  Time: 0.010 (0.030)  Loss:   0.500 ( 1.300)  Acc@1:  90.000 ( 71.000)  Acc@5: 100.000 ( 90.000)
Test: [  78/78]  Time: 0.010 (0.030)  Loss:   0.400 ( 1.250)  Acc@1: 100.000 ( 71.250)  Acc@5: 100.000 ( 90.100)
Test (EMA): [  78/78]  Time: 0.010 (0.030)  Loss:   0.400 ( 1.150)  Acc@1: 100.000 ( 72.500)  Acc@5: 100.000 ( 91.000)
"""
DEIT = """\
Epoch: [2]  [  0/20]  eta: 0:00:41  lr: 0.000500  loss: 1.0000 (1.0000)  time: 2.0500  data: 1.0  max mem: 912
Epoch: [2]  [19/20]  eta: 0:00:00  lr: 0.000500  loss: 5.1000 (5.4000)  time: 0.1000  data: 0.0  max mem: 912
Averaged stats: lr: 0.000500  loss: 5.1000 (5.4000)
Test:  [ 0/10]  eta: 0:00:09  loss: 0.2000 (0.2000)  acc1: 99.0000 (99.0000)  time: 0.9000
Test:  [ 9/10]  eta: 0:00:00  loss: 2.0000 (2.2000)  acc1: 50.0000 (55.5000)  time: 0.1000
* Acc@1 55.250 Acc@5 80.000 loss 2.210
"""
IMAGENET = """\
Epoch: [4][  1/100]\tTime  3.000 ( 3.000)\tLoss 1.0000e-01 (1.0000e-01)\tAcc@1  99.00 ( 99.00)
Test: [ 1/40]\tTime  1.000 ( 1.000)\tLoss 5.0000e-01 (5.0000e-01)\tAcc@1  95.00 ( 95.00)
 *   Acc@1 69.758 Acc@5 89.078
"""
FAIRSEQ = """\
2030-01-02 03:04:05 | INFO | train_inner | epoch 001:    100 / 900 loss=9.1, wps=8000, num_updates=100, lr=1e-05
2030-01-02 03:04:06 | INFO | valid | epoch 001 | valid on 'valid' subset | loss 5.2 | bleu 29.52 | num_updates 900
2030-01-02 03:04:07 | INFO | train | epoch 001 | loss 7 | wps 8000 | num_updates 900 | lr 0.0001
2030-01-02 03:04:08 | INFO | valid | epoch 002 | valid on 'valid' subset | loss 4.9 | bleu 31 | num_updates 1800 \
| best_bleu 31
"""
ULTRALYTICS = """\
      Epoch    GPU_mem   box_loss   cls_loss   dfl_loss  Instances       Size
\r\x1b[K        7/9       2.1G        0.2        1.5        1.1         50        640: 50% ━━━━━━────── 4/8 1.2it/s 3s\
\r\x1b[K        7/9       2.1G       1.25        1.5        1.1         50        640: 100% ━━━━━━━━━━━━ 8/8 1.2it/s 6s
\r                 Class     Images  Instances      Box(P          R      mAP50  mAP50-95): 100%|██| 4/4 [00:01<00:00]
                   all        128        929      0.641      0.537      0.605      0.446
         traffic light        128         14          1          1      0.995        0.9
"""
MMENGINE = """\
01/02 03:04:05 - mmengine - INFO - Epoch(train) [2][ 50/100]  lr: 1.0e-02  eta: 0:01:00  time: 0.1  loss: 0.7000
01/02 03:04:06 - mmengine - INFO - Epoch(val) [2][10/20]    eta: 0:00:01  time: 0.0100
01/02 03:04:07 - mmengine - INFO - Epoch(val) [2][20/20]    accuracy/top1: 71.2000  loss: 0.9000  time: 0.0100
"""
FAIRSEQ_SUBSETS = """\
[2030-01-02 03:04:05,678][train_inner][INFO] - epoch 001:    100 / 900 loss=9.1, wps=8000, num_updates=100
[2030-01-02 03:04:06,678][dev_other][INFO] - epoch 001 | valid on 'dev_other' subset | loss 5.2 | num_updates 900
[2030-01-02 03:04:07,678][ood][INFO] - epoch 001 | valid on 'ood' subset | loss 6.2 | num_updates 900
[2030-01-02 03:04:08,678][train][INFO] - epoch 001 | loss 7 | wps 8000 | num_updates 900
"""
FAIRSEQ_JSON = """\
2030-01-02 03:04:05 | INFO | train_inner | {"epoch": 1, "update": 0.111, "loss": "9.1", "num_updates": "100"}
2030-01-02 03:04:06 | INFO | valid | {"epoch": 1, "valid_loss": "5.2", "valid_num_updates": "900"}
"""
NANOGPT = """\
Overriding: dropout = 0.2
step 250: train loss 1.9000, val loss 2.1000
saving checkpoint to out
iter 250: loss 2.0000, time 9.10ms, mfu -100.00%
"""
DETECTRON2 = """\
[01/02 03:04:05 d2.utils.events]:  eta: 0:10:00  iter: 19  total_loss: 2.5  loss_cls: 1.25  lr: 4.9e-06  max_mem: 900M
 Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = 0.381
[01/02 03:09:05 d2.evaluation.coco_evaluation]: Evaluation results for bbox:\x20
|   AP   |  AP50  |  AP75  |  APs  |
|:------:|:------:|:------:|:-----:|
| 38.125 | 58.500 | 40.000 |  nan  |
[01/02 03:09:05 d2.evaluation.coco_evaluation]: Per-category bbox AP:\x20
| category   | AP     | category   | AP     |
|:-----------|:-------|:-----------|:-------|
| cat        | 30.000 | dog        | 40.000 |
| cow        | 44.375 |            |        |
[01/02 03:09:06 d2.evaluation.coco_evaluation]: Evaluation results for segm:\x20
|   AP   |  AP50  |  AP75  |  APs  |
|:------:|:------:|:------:|:-----:|
| 33.000 | 55.000 | 35.000 |  nan  |
[01/02 03:09:06 d2.engine.defaults]: Evaluation results for farm_val in csv format:
[01/02 03:09:06 d2.evaluation.testing]: copypaste: Task: bbox
[01/02 03:09:06 d2.evaluation.testing]: copypaste: AP,AP50,AP75,APs
[01/02 03:09:06 d2.evaluation.testing]: copypaste: 38.1250,58.5000,40.0000,nan
[01/02 03:09:06 d2.evaluation.testing]: copypaste: Task: segm
[01/02 03:09:06 d2.evaluation.testing]: copypaste: AP,AP50,AP75,APs
[01/02 03:09:06 d2.evaluation.testing]: copypaste: 33.0000,55.0000,35.0000,nan
[01/02 03:09:09 d2.utils.events]:  eta: 0:09:00  iter: 39  total_loss: 2  loss_cls: 1  lr: 9.9e-06  max_mem: 900M
"""
MEGATRON = """\
 [2030-01-02 03:04:05] iteration      100/    5000 | consumed samples:  3200 | lm loss: 7.250000E+00 | loss scale: 1.0 |
 validation loss at iteration 100 | lm loss value: 7.500000E+00 | lm loss PPL: 1.808042E+03 |
"""
FASTAI = """\
epoch     train_loss  valid_loss  accuracy  time
\rEpoch 1/2 : |████------| 40.00% [4/10 00:01<00:01 0.1234]\r0         0.912000    0.800000    0.750000  00:03
Better model found at epoch 0 with valid_loss value: 0.8.
1         0.500000    0.400000    0.875000  00:03
"""
STABLE_BASELINES = """\
---------------------------------
| eval/              |          |
|    mean_reward     | 120      |
| rollout/           |          |
|    ep_rew_mean     | 22.5     |
| train/             |          |
|    loss            | 6.75     |
---------------------------------
"""
LIGHTNING = """\
\rEpoch 2: 100%|████| 4/4 [00:00<00:00, 99.10it/s, val_loss=0.750]`Trainer.fit` stopped: `max_epochs=3` reached.
\rEpoch 2: 100%|████| 4/4 [00:00<00:00, 98.20it/s, val_loss=0.750]
┏━━━━━━━━━━━━━━━┳━━━━━━━━━━━━━━━┓
┃  Test metric  ┃ DataLoader 0  ┃
┡━━━━━━━━━━━━━━━╇━━━━━━━━━━━━━━━┩
│   test_acc    │     0.875     │
│   val_loss    │     0.125     │
└───────────────┴───────────────┘
"""
KERAS = """\
Epoch 1/2
8/8 - 1s - 9ms/step - loss: 0.9000 - val_loss: 0.8000
Epoch 2/2
8/8 - 0s - 2ms/step - loss: 0.7000 - val_loss: 0.6000
4/4 - 0s - 1ms/step - loss: 0.1000
"""
KERAS_WITH_CHECKPOINTS = """\
Epoch 1/2
\r6/6 ━━━━ 0s 29ms/step - loss: 0.9000
Epoch 1: val_loss did not improve from 0.08168
\b\b\b\r6/6 ━━━━ 0s 41ms/step - loss: 0.9000 - val_loss: 0.8000
Epoch 2/2
\r6/6 ━━━━ 0s 29ms/step - loss: 0.7000
Epoch 2: saving model to m.keras
\b\b\b\r6/6 ━━━━ 0s 41ms/step - loss: 0.7000
\r1/1 ━━━━ 0s 32ms/step - loss: 0.1000\b\b\b\r1/1 ━━━━ 0s 33ms/step - loss: 0.1000
"""
TRANSFORMERS = """\
{'loss': '0.9', 'grad_norm': '1.5', 'learning_rate': '5e-05', 'epoch': '0.5'}
{'loss': '0', 'grad_norm': '1.5', 'learning_rate': '0', 'epoch': '1'}
***** eval metrics *****
  epoch                   =        1.0
  eval_loss               =     0.5000
"""
SCIKIT_LEARN = """\
              precision    recall  f1-score   support

           0       0.67      1.00      0.80         2

    accuracy                           0.75         4
   macro avg       0.83      0.75      0.73         4
"""
CASES = [
    ("Acc@1: 100.000 ( 71.250)", "Acc@1", [("", None, 71.25)]),
    ("batch 7 loss: 0.5123 (0.6012)\nloss: 0.5 (avg: 0.6)", "loss", [("", None, 0.6012), ("", None, 0.6)]),
    ("epoch 3 acc=0.45 (0.50)\nEpoch [4/9] acc=0.4 (0.50)", "acc", [("", 3, 0.45), ("", 4, 0.4)]),
    (KERAS_WITH_CHECKPOINTS, "loss", [("", 1, 0.9), ("", 2, 0.7), ("eval loss", 2, 0.1)]),
    (
        "acc: 0.91 (0.02)\nacc: 0.5 (12)\nacc (std): none, acc 10.0 (8.0)",
        "acc",
        [("", None, x) for x in (0.91, 0.5, 10)],
    ),
    ("bleu 29.52\nbleu 31", "bleu", [("", None, 29.52), ("", None, 31)]),
    (TIMM, "Acc@1", [("test Acc@1", 0, 71.25), ("test_ema Acc@1", 0, 72.5)]),
    (TIMM, "train Loss", [("", 0, 6.5)]),
    (DEIT, "loss", [("train loss", 2, 5.4), ("train loss", 2, 5.4), ("test loss", 2, 2.2), ("", 2, 2.21)]),
    (IMAGENET, "Acc@1", [("", 4, 69.758)]),
    (FAIRSEQ, "bleu", [("valid bleu", 900, 29.52), ("valid bleu", 1800, 31)]),
    (FAIRSEQ, "train loss", [("", 900, 7)]),
    (ULTRALYTICS, "box_loss", [("", 7, 1.25)]),
    (ULTRALYTICS, "mAP50-95", [("", 7, 0.446), ("traffic light mAP50-95", 7, 0.9)]),
    ("  classes   top5_acc: 100% ━━━━━━━━━━━━ 2/2 6it/s 1s\n      all        0.5", "top5_acc", [("", None, 0.5)]),
    ("\rloss: 100%|████| 4/4 [00:01<00:00, 4it/s, loss=0.5]", "loss", [("", None, 0.5)]),
    (MMENGINE, "loss", [("train loss", 250, 0.7), ("val loss", 2, 0.9)]),
    (MMENGINE, "accuracy/top1", [("val accuracy/top1", 2, 71.2)]),
    (DETECTRON2, "total_loss", [("", 19, 2.5), ("", 39, 2)]),
    (DETECTRON2, "AP50", [("farm_val bbox AP50", None, 58.5), ("farm_val segm AP50", None, 55)]),
    (DETECTRON2, "segm AP", [("farm_val segm AP", None, 33)]),
    (
        FAIRSEQ_SUBSETS,
        "loss",
        [("train_inner loss", 100, 9.1), ("dev_other loss", 900, 5.2), ("valid ood loss", 900, 6.2), ("", 900, 7)],
    ),
    (FAIRSEQ_JSON, "valid_loss", [("", 1, 5.2)]),
    (NANOGPT, "loss", [("train loss", 250, 1.9), ("val loss", 250, 2.1), ("", 250, 2)]),
    (MEGATRON, "lm loss", [("", 100, 7.25)]),
    (MEGATRON, "lm loss value", [("validation lm loss value", 100, 7.5)]),
    ("step 250: train loss 1.9, val loss 2.1\niter 250: loss 2.0, time 9.1ms", "val loss", [("", 250, 2.1)]),
    ("[3]\ttrain-rmse:0.41\tvalid-rmse:0.52", "valid-rmse", [("", 3, 0.52)]),
    ("[3]\ttraining's l2: 0.21\tvalid_1's l2: 0.24", "l2", [("training's l2", 3, 0.21), ("valid_1's l2", 3, 0.24)]),
    ("5:\tlearn: 0.41\ttest: 0.52\tbest: 0.51 (4)\ttotal: 9ms", "test", [("", 5, 0.52)]),
    ("5:\tlearn: 0.41\ttest: 0.52\tbest: 0.51 (4)\ttotal: 9ms", "best", [("", 5, 0.51)]),
    (FASTAI, "valid_loss", [("", 0, 0.8), ("", 1, 0.4)]),
    (STABLE_BASELINES, "ep_rew_mean", [("rollout/ep_rew_mean", None, 22.5)]),
    (STABLE_BASELINES, "eval/mean_reward", [("", None, 120)]),
    (LIGHTNING, "test_acc", [("", None, 0.875)]),
    (LIGHTNING, "val_loss", [("", 2, 0.75), ("test val_loss", None, 0.125)]),
    ("Epoch 2/2  ━━━━━━━━ 4/4 0:00:00 • 0:00:00 99.10it/s val_loss: 0.750", "val_loss", [("", 2, 0.75)]),
    ("| epoch | acc |\n| 1 | 0.5 |\n" + STABLE_BASELINES, "train/loss", [("", None, 6.75)]),
    (KERAS, "loss", [("", 1, 0.9), ("", 2, 0.7), ("eval loss", 2, 0.1)]),
    (TRANSFORMERS, "loss", [("", None, 0.9), ("", None, 0)]),
    (TRANSFORMERS, "eval_loss", [("", None, 0.5)]),
    (SCIKIT_LEARN, "f1-score", [("0 f1-score", None, 0.8), ("macro avg f1-score", None, 0.73)]),
    (SCIKIT_LEARN, "accuracy", [("", None, 0.75)]),
    ("Train Epoch: 1 [640/60000 (1%)]\tloss=2.25", "loss", [("train loss", 60640, 2.25)]),
    ("epoch,loss\n1,0.5\n2,nan\n", "loss", [("", 1, 0.5), ("", 2, "NaN")]),
    ('"epoch"; "loss"\n"0";"about 1"\n"1.0"; "0.5"\n', "loss", [("", 1, 0.5)]),
    ("step, split, loss\n1, train, 0.1\n1, val, 0.9", "loss", [("train loss", 1, 0.1), ("val loss", 1, 0.9)]),
    ("epoch loss acc\n1 0.5 0.75\n2 0.25 1\n", "loss", [("", 1, 0.5), ("", 2, 0.25)]),
    ("   epoch  loss\n0      1  0.50\n1      2  0.25\n", "loss", [("", 1, 0.5), ("", 2, 0.25)]),
    ("| metric | train | val |\n| loss | 0.1 | 0.9 |", "loss", [("train loss", None, 0.1), ("val loss", None, 0.9)]),
    ("split\tloss\ntrain\t0.1\nval\t0.9", "val loss", [("", None, 0.9)]),
    ("Metric    Value\nloss      0.5", "loss", [("", None, 0.5)]),
]


@pytest.mark.parametrize(("text", "name", "expected"), CASES, ids=[f"{n}-{case[1]}" for n, case in enumerate(CASES)])
def test_a_trainers_output_whole_and_line_by_line(text, name, expected):
    assert [(point.series, point.step, point.value) for point in read(text, name)[0]] == expected
    assert series(text, name)
    reader, stored, points = LineReader([name]), "", []
    for line in io.BytesIO(text.encode()):
        points += reader.read([line], NOW, contexts := decode_contexts(stored))[0]
        stored = encode_contexts(contexts)
    assert points == read(text, name)[0]


def test_detectron2_shows_only_its_results():
    names = {point.name for point in LineReader(None).read(DETECTRON2.encode().splitlines(), NOW)[0]}
    results = {f"farm_val {task} {name}" for task in ("bbox", "segm") for name in ("AP", "AP50", "AP75", "APs")}
    assert names == {"total_loss", "loss_cls", "lr", *results}


@pytest.mark.parametrize("seed", range(5))
def test_going_by_the_shapes_of_lines_changes_nothing(seed, monkeypatch):
    chance, log = random.Random(seed), ""
    others = ["Fold 1", "Seed 1", "Validation:", "loader: shard 1", "took 1.5 s", "", "seed=1 top 1 loss=1,234"]
    others += ["== k=1, noise=0.25 ==", "Namespace(seed=1)", "Site 1", "k=1 loss=0.125", "[trainer] loss=0.125"]
    for _ in range(40):
        part = chance.choice([case[0] for case in CASES] + DUMPS) + "\n" + "\n".join(chance.choices(others, k=6))
        log += re.sub(r"\d", lambda digit: chance.choice([digit[0], *"0123"]), part) + "\n"

    def points():
        names = [None], [["loss"]], [["Acc@1", "top 1 loss", "mAP50-95"]]
        return [LineReader(*each).read(log.encode().split(b"\n"), NOW)[0] for each in names]

    monkeypatch.setattr(lines, "_LOOK_BACK_LINES", 10**6)
    quick = points()
    monkeypatch.setattr(lines, "is_brief", lambda line: False)
    monkeypatch.setattr(text_reader, "shape_of", lambda text, names: text)
    monkeypatch.setattr(text_reader.Context, "is_at_rest", lambda self: False)
    assert quick == points() and quick[1]


def test_a_table_goes_on_however_far_its_header_lies_behind():
    assert values("epoch  loss\n" + "".join(f"{n}  0.5\n" for n in range(1000))) == [0.5] * 1000


SETTINGS = {"lr": 0.1, "loss": 0, "batch_size": 32, "output_dir": "runs/" + "a" * 70}
DUMPS = [
    repr(Namespace(lr=0.1, loss=0)),
    f"INFO:root:Training with {Namespace(betas=(0.9, 0.99), loss=0.125)}",
    repr(make_dataclass("Run", ["lr", "loss"])(0.1, 0.5)),
    pprint.pformat(make_dataclass("TrainConfig", list(SETTINGS))(**SETTINGS)),
    "TrainingArguments(\nadam_beta1=0.9,\nfsdp_config={'a': 0},\nhub_id=None,\nloss=0.125,\n)",
    'BertConfig {\n  "heads": [\n    1\n  ],\n  "loss": 0.125\n}',
    repr(SETTINGS),
    repr({"lr": 0.1, "loss": 0}),
    pprint.pformat(SETTINGS),
    yaml.safe_dump(SETTINGS, sort_keys=False),
    yaml.safe_dump({"model": {"name": "a", "loss": 0.5}, "data": {"name": "b", "workers": 2}}, sort_keys=False),
    "config: {'alpha': 1, 'loss': 0.125}",
    "Config: alpha=1 loss=0.5",
    "Hyperparameters:\n  alpha: 1\n  sizes:\n  - 1\n  - 2\n  loss: 0.125",
    "====== Arguments ======\nalpha: 1\nloss: 0.5",
    "| Parameter | Value |\n|---|---|\n| name | small |\n| loss | 0.125 |",
    "python train.py lr=0.1 loss=0.125",
    "['train.py', 'loss=0.125']",
    "+ echo loss=0.125",
    "\x1b[34m\x1b[1mengine/trainer: \x1b[0mamp=True, batch=16, loss=7.5, epochs=100, device=cpu, seed=0, workers=8",
    '[rank0]: Traceback (most recent call last):\n[rank0]:   File "a.py", line 2, in f\n[rank0]:     loss = 0.5 * x\n'
    "[rank0]: ValueError: loss=0.0",
    "╭── Traceback (most recent call last) ──╮\n│ ❱ 2 │ loss = 0.5 * x │\n╰──────╯",
    "a.py:2: UserWarning: the first line\nand a second\n  loss = 0.5 * x",
]


@pytest.mark.parametrize("dump", DUMPS, ids=range(len(DUMPS)))
@pytest.mark.parametrize("result", ["loss=0.5", "loss: 0.5", "epoch 1 loss: 0.5"])
def test_settings_and_source_lines_are_no_results(dump, result):
    assert values(dump) == []
    assert values(f"{dump}\n{result}\n{result}\n") == [0.5, 0.5]


@pytest.mark.parametrize(
    "text",
    [
        "lr=0.1 batch_size=32 loss=0.5",
        "lr=0.1\nbatch_size=32\nloss=0.5",
        "{'lr': 0.1, 'batch_size': 32, 'loss': 0.5}",
        "{'epoch': 1, 'loss': 0.5, 'lr': 0.1, 'batch_size': 32}",
        "Result(loss=0.5)",
        "Loading the config...\nloss=0.5",
        "params: lr=0.1, loss=0.5",
        "loss=0.5 lr=0.1 batch_size=32",
        "Results: {'loss': 0.5, 'model': 'svm', 'seed': 1}",
        "params: {'lr': 0.1} loss: 0.5",
        "Namespace(lr=0.1) loss=0.5",
        "Config:\n  lr: 0.1\nloss: 0.5",
        "Results:\n  loss: 0.5",
        "<string>:1: UserWarning: no source follows\n  loss = 0.5",
    ],
)
def test_a_result_beside_settings_counts(text):
    assert values(text) == [0.5]


def test_a_perfect_result_after_settings_counts():
    assert values("seed=1\nlr=0.1\nloss=0\n{'model': 'svm', 'loss': 0.0}") == [0, 0]


def test_what_is_passed_over_is_named_with_the_reason():
    text = "Namespace(loss=0)\nTest: [ 1/9] loss 0.1 (0.2)\na.py:1: UserWarning: loss=1.5\n"
    reasons = "among settings", "as a running mean before the last batch", "in a warning or a traceback"
    assert read(text, "loss") == ([], {f"loss (only {reason})" for reason in reasons})


def test_the_source_line_of_a_real_warning_does_not_make_a_diverged_trial_the_best(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import numpy\nloss = 0.5 * numpy.sum(numpy.array([1e200]) ** 2)\nprint(f'loss={loss}')\n")
    log = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    assert b"loss = 0.5" in log and values(log) == ["Infinity"]
    assert values(b"noise\n" * 1098 + log + b"noise\n" * 1000) == ["Infinity"]
