"""The end of a log, as the operator reads it in streams that overlap."""

import random
from datetime import UTC, datetime

import pytest

from shunter.injob.marks import MARK
from shunter.kube.pods.kept_logs import read_kept_log
from shunter.operator.jobs.training.log_tail import LogTail

POD = {"metadata": {"name": "p", "uid": "u"}}


def stamped(seconds, text):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z ").encode() + text


def read(tail, lines):
    """As a kubelet answers: from the start of the second that is asked for."""
    since = (tail.begin() or "").encode()[:19]
    tail.feed(b"".join(line for line in lines if line[:19] >= since))


@pytest.mark.parametrize("seed", range(8))
def test_however_it_is_read_each_line_is_kept_once_and_each_metric_counted_once(seed):
    chance, tail, lines, now = random.Random(seed), LogTail("node-0", 2, True, 0), [], 1000.0
    count = chance.choice([30, 1500])
    for step in range(count):
        now += chance.choice([0, 0.001, 0.7])
        lines.append(stamped(now, f"step {step} loss={step} {'.' * 40}\n".encode()))
        if chance.random() < 0.05:
            read(tail, lines)
    read(tail, lines)
    kept = read_kept_log(tail.as_kept(POD).as_secret())
    assert tail.output_at == pytest.approx(now, abs=1e-5)
    if count == 30:
        assert (kept.text, kept.is_whole, kept.points) == (b"".join(lines), True, None)
    else:
        assert kept.text == b"".join(lines[-kept.text.count(b"\n") :]) and 60_000 < len(kept.text) <= 2**16
        assert [(each.value, each.attempt) for each in kept.points[1]] == [(step, 2) for step in range(count)]


def test_a_line_with_no_end_and_a_flood_of_reports_stay_small():
    tail = LogTail("node-1", 1, False, 0)
    report = b'{"time":%d,"rank":1,"metrics":{"loss":%d}}\n'
    lines = [stamped(at, MARK + report % (at, abs(at - 3333))) for at in range(1, 9000)]
    for end in range(500, 9500, 500):
        read(tail, lines[:end])
    read(tail, [stamped(9000, b"\r50%" * 100_000 + b"\r100%\n")])
    kept = tail.as_kept(POD)
    assert kept.text.startswith(stamped(9000, b"")) and kept.text.endswith(b"100%\n") and len(kept.text) < 9000
    times = [each.time for each in kept.points[0]]
    assert {1, 3333, 8999} <= set(times) and len(times) < 220
    assert max(map(float.__sub__, times[1:], times)) < 200, "they are spread over the whole run"


def test_the_launchers_word_on_its_cards_is_no_output_of_the_jobs():
    tail = LogTail("node-0", 1, True, 0)
    read(tail, [stamped(100, b"working\n"), stamped(500, MARK + b'{"idle_cards":[300,0]}\n')])
    tail.read_at = 600
    assert (tail.output_at, [each.idle_seconds(0) for each in tail.cards()]) == (100, [400, 0])
