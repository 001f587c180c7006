"""The daemon's watch for silence and idle cards, driving the core on virtual time."""

import os
from types import SimpleNamespace

import pytest

from shunter.core.control import events
from shunter.core.control.stalls import Activity
from shunter.core.explain import job_views
from shunter.daemon.stalls import StallWatch
from shunter.host.home import Home
from shunter.model.job import StallLimit, StallLimits
from shunter.model.transitions import FailureKind
from tests.core.builders import machine
from tests.core.world import World


class Watched(World):
    def __init__(self, folder):
        super().__init__(machine(gpus=2))
        self.home, self.activity = Home(folder, folder), {}
        self.usual = StallLimits(StallLimit(600, 0), StallLimit(300, 0))
        self.watch = StallWatch(self.home, SimpleNamespace(node=machine(gpus=2)), self.activity, lambda: self.usual)

    def spend(self, seconds, busy=(None, None)):
        for _ in range(seconds // 10):
            self.advance(10)
            for number, percent in enumerate(busy):
                card = f"GPU-{number}"
                self.activity[card] = self.activity.get(card, Activity()).after_reading(percent, self.now)
            for job, status in self.controller.admitted_jobs():
                for news in self.watch.check_job(job, status, self.now):
                    self.handle(news)

    def speak(self, name, file="node-0.log"):
        path = self.home.job(self.jobs[name].uid).step(self.status(name).attempt, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (self.now, self.now))

    def told(self, name):
        return [event.reason for event in job_views.job_events(self.jobs[name], self.transitions(name))][4:]


@pytest.fixture
def world(tmp_path):
    return Watched(tmp_path)


@pytest.mark.parametrize("file", ["node-0.log", "reports.jsonl"])
def test_silence_is_warned_of_once_and_until_there_is_output(world, file):
    world.submit("job")
    world.spend(500)
    world.speak("job", file)
    world.spend(590)
    assert world.codes("job") == ["Running"]
    world.spend(5000)
    assert world.why("job").reasons[1].message == "it has given no output for over 10m00s"
    world.speak("job", file)
    world.spend(10)
    assert (world.codes("job"), world.told("job")) == (["Running"], ["Silent", "Revived"])


def test_a_stop_spends_a_retry_and_the_next_attempt_has_its_own_time(world):
    world.submit("job", retries=1, stalls=StallLimits(StallLimit(stop=900)))
    for attempt in (1, 2):
        world.spend(890)
        assert not world.stopping() and world.status("job").attempt == attempt
        world.spend(20)
        world.obey("job")
        assert "Silent" not in world.codes("job")[1:]
    end = world.status("job").end
    assert (end.state, end.reason, end.exit_code) == ("Failed", "Silent", 124)


def test_a_job_may_turn_off_the_warning_but_not_the_machines_stop(world):
    world.usual = StallLimits(StallLimit(600, 1200), StallLimit(0, 0))
    for name, stop in (("never", 0), ("later", 9999)):
        world.submit(name, stalls=StallLimits(StallLimit(0, stop)))
    world.spend(1190)
    assert world.told("never") == []
    world.spend(10)
    assert world.stopping() == {"never", "later"}


def test_one_idle_card_is_a_warning_and_only_all_of_them_a_stop(world):
    world.submit("job", gpus=2, stalls=StallLimits(StallLimit(0), StallLimit(stop=600)))
    world.spend(2000, busy=(80, 0))
    assert world.why("job").reasons[1].message == "it has left GPU 1 idle for over 5m00s"
    world.activity.clear()  # As after a restart.
    world.spend(100, busy=(80, 0))
    assert world.told("job") == ["GpuIdle"]
    world.spend(10, busy=(80, 1))
    world.spend(600, busy=(0, 0))
    assert world.told("job") == ["GpuIdle", "Revived", "GpuIdle"]
    world.spend(10, busy=(0, 0))
    assert world.status("job").failure.kind is FailureKind.IDLE


def test_only_idleness_that_was_seen_during_the_attempt_counts(world):
    world.spend(1000, busy=(0, 0))
    world.submit("job", gpus=2, stalls=StallLimits(StallLimit(0), StallLimit(stop=300)))
    world.submit("cardless", stalls=StallLimits(StallLimit(0), StallLimit(stop=300)))
    world.spend(200, busy=(0, 0))
    world.spend(1000, busy=())  # The driver hangs.
    world.spend(200, busy=(0, 0))
    world.spend(1000, busy=(None, None))
    assert world.told("job") == world.told("cardless") == []


def test_news_of_another_attempt_is_ignored(world):
    world.submit("job")
    world.ask(events.Stalled, "job", attempt=0, kind=FailureKind.SILENT, message="", stop=True)
    assert world.told("job") == []
