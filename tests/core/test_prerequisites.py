import pytest

from shunter.core.control import events
from shunter.core.explain import job_views
from shunter.model.state import JobState
from shunter.model.transitions import Prerequisite
from tests.core.builders import machine, make_job, queue
from tests.core.world import World


def test_a_job_starts_only_once_all_its_prerequisites_are_complete():
    world = World()
    world.submit("data")
    world.submit("model")
    world.submit("train", after=["data", "model"])
    assert world.why("train").blocked_by == ("data", "model")
    world.exit("data")
    assert str(world.why("train")) == "train is waiting for model\n  it starts once model is Complete"
    world.advance(60)
    world.exit("model")
    assert world.running() == {"train"}
    (wait,) = (span for span in world.spans("train") if span.name == "wait for prerequisites")
    assert (wait.end - wait.start, wait.status, world.status("train").queued_at) == (60, "ok", world.now)


def test_it_takes_the_room_of_its_prerequisite_ahead_of_later_jobs():
    world = World(machine(cpu=1))
    world.submit("first")
    world.submit("second", after=["first"])
    world.submit("later")
    world.exit("first")
    assert world.running() == {"second"}


def test_while_it_waits_it_holds_nobody_up_and_evicts_nobody():
    world = World(machine(), queue("a", 4, strict=True, within="LowerPriority"), backfill_wait_seconds=0)
    world.submit("first", queue="a")
    world.submit("big", queue="a", cpu=4, priority=9, after=["first"])
    world.advance(10**6)
    world.submit("small", queue="a", cpu=3)
    world.submit("last", queue="a")
    assert world.running() == {"first", "small"} and not world.stopping()
    assert "big" not in world.why("last").blocked_by


def test_a_retry_or_a_suspension_of_the_prerequisite_is_waited_out():
    world = World()
    world.submit("first", retries=1)
    world.submit("second", after=["first"])
    world.exit("first", 1)
    world.ask(events.Suspend, "first")
    world.ask(events.Resume, "first")
    assert world.codes("second") == ["WaitingForPrerequisites"]
    world.exit("first")
    assert world.running() == {"second"}


@pytest.mark.parametrize("end", ["Failed", "Cancelled"])
def test_any_other_end_cancels_a_chain_of_any_length(end):
    world = World()
    world.submit("j0", suspended=end == "Cancelled")
    for number in range(1, 1200):
        world.submit(f"j{number}", after=[f"j{number - 1}"], suspended=number == 7)
    world.exit("j0", 1) if end == "Failed" else world.ask(events.Cancel, "j0")
    assert world.why("j1").reasons[0].message == f"it was to run after j0, which is {end}"
    assert (world.state("j1199"), world.codes("j1199")) == (JobState.CANCELLED, ["PrerequisiteFailed"])
    assert all(span.end for span in world.spans("j7"))


def test_a_suspended_dependent_stays_so_and_a_resumed_one_still_waits():
    world = World()
    world.submit("first")
    for name in ("held", "resumed"):
        world.submit(name, after=["first"], suspended=True)
    world.ask(events.Resume, "resumed")
    assert world.running() == {"first"}
    world.exit("first")
    assert world.running() == {"resumed"}
    world.ask(events.Resume, "held")
    assert world.running() == {"resumed", "held"}


def test_an_end_that_no_shell_saw_releases_it():
    world = World()
    world.submit("first")
    world.submit("second", after=["first"])
    world.rebuild()
    world.exit("first")
    world.handle(events.Recover())
    told = job_views.job_events(world.jobs["second"], world.transitions("second"))
    assert [event.message for event in told[1:3]] == ["to run after first", "first is Complete"]
    assert world.running() == {"second"}


@pytest.mark.parametrize(
    ("end", "message"),
    [(JobState.COMPLETE, "1 of 1 replica running"), (None, "it was to run after study sweep, which was deleted")],
)
def test_the_end_of_a_study_is_told_by_the_shell(end, message):
    world = World()
    world.handle(events.Submit(make_job("final"), after=(Prerequisite("u", "sweep", is_study=True),)))
    assert not world.running()
    for _ in range(2):
        world.handle(events.PrerequisiteEnded("u", end))
    assert world.why("final").reasons[0].message == message
