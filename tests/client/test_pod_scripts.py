"""The parts of a pod's launcher that need no cluster: the fence, and the watch on idle cards."""

import json
import os
import subprocess
import sys
from importlib.resources import files

import pytest

from tests.conformance.options import write
from tests.harness import ROOT

POD = files("shunter.injob.pod")
FENCES = {"python": [sys.executable, "-I", str(POD / "fence.py")], "sh": ["sh", str(POD / "fence.sh")]}


@pytest.mark.parametrize("fence", FENCES.values(), ids=FENCES)
@pytest.mark.parametrize(
    "left",
    [
        {"j/a/model": "whole"},
        {"j/a/model": "whole", "j.copy/a/model": "ha"},
        {"j.cut-off-1.old/a/model": "whole", "j.copy/a/model": "whole"},
        {"j.cut-off-1.old/a/model": "later", "j/a/model": "whole"},
    ],
    ids=["fresh", "in mid-copy", "between the renames", "before the mark"],
)
def test_a_fence_finishes_from_wherever_it_was_cut_short_and_only_then_lets_the_others_go(tmp_path, fence, left):
    write(tmp_path, left)
    for each in tmp_path.rglob("model"):
        os.utime(each, (5, 5))
    command = [*fence, tmp_path / "j", tmp_path / "j.cut-off-1"]
    with open(tmp_path / next(iter(left)), "r+") as old_attempt, subprocess.Popen([*command, "wait"]) as other:
        with pytest.raises(subprocess.TimeoutExpired):
            other.wait(0.2)
        subprocess.run([*command, "lead"], check=True)
        old_attempt.write("stale")
    model = tmp_path / "j/a/model"
    assert (other.returncode, model.read_text(), model.stat().st_mtime) == (0, "whole", 5)
    assert sorted(os.listdir(tmp_path)) == ["j", "j.cut-off-1"]
    inode = model.stat().st_ino
    subprocess.run([*command, "lead"], check=True)
    assert model.stat().st_ino == inode


def test_a_card_is_reported_when_it_has_been_idle_for_long_and_when_it_is_busy_again(tmp_path):
    def set_cards(*cards):
        (tmp_path / "new").write_text(json.dumps(cards))
        (tmp_path / "new").replace(tmp_path / "cards.json")

    def next_record():
        return [seconds >= 0.2 for seconds in json.loads(next(filter(bytes.strip, watch.stdout)))["idle_cards"]]

    set_cards({"busy": 0}, {"busy": 50}, {"lost": True})
    program = (
        f"import ctypes, sys, nvml_library; ctypes.CDLL = lambda _: nvml_library.Library({str(tmp_path)!r})\n"
        "from shunter.injob.pod import cards; cards.watch_in_thread(1, 0.2); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT / "tests/daemon/standin", **pipes) as watch:
        assert next_record() == [True, False, False]
        set_cards({"busy": 1}, {"busy": 50}, {"lost": True})
        assert next_record() == [False, False, False]
