"""Jobs that get their quota before their room: to wait for admission checks, or for an autoscaler's nodes."""

import pytest
from msgspec.structs import replace

from shunter.core.control import events
from shunter.model import queues
from shunter.model.transitions import PodSetUpdate
from tests.core.builders import machine, queue
from tests.core.world import World

BUDGET = queues.AdmissionCheck(name="budget", controller="example.com/budget", active=True)
CHECKED = {"checks": (queues.CheckRule("budget"),)}
TIMEOUT = queues.ReadyTimeout().seconds


def nodes(*names, cpu=4, **settings):
    return [machine(cpu=cpu, name=name, **settings) for name in names]


def places(world, name):
    return sorted(place.node for place in world.status(name).plan)


def test_a_job_holds_quota_but_no_room_until_its_checks_pass():
    world = World(nodes("x"), BUDGET, queue("a", 4, cohort=None, **CHECKED), queue("b", 4, cohort=None))
    world.submit("checked", queue="a", cpu=4)
    world.submit("behind", queue="a")
    world.submit("other", queue="b", cpu=4)
    world.advance(10 * TIMEOUT)
    assert world.running() == {"other"}
    assert world.codes("checked") == ["WaitingForAdmissionChecks"]
    assert world.why("behind").blocked_by == ("checked",)

    world.pass_checks("checked")
    world.advance(5)
    assert world.codes("checked")[:2] == ["WaitingForNodes", "InsufficientResources"]
    world.exit("other")
    assert world.running() == {"checked"}
    assert world.status("checked").run_seconds(world.now) == 0
    waits = {span.name: span.end - span.start for span in world.spans("checked") if span.end}
    assert (waits["admission checks"], waits["wait for nodes"]) == (10 * TIMEOUT, 5)


def test_a_check_on_one_flavor_leaves_the_others_alone():
    rule = queues.CheckRule("budget", ("rented",))
    world = World(nodes("x"), BUDGET, queue("a", {"own": {"cpu": 1}, "rented": {"cpu": 1}}, checks=(rule,)))
    world.submit("first", queue="a")
    world.submit("second", queue="a")
    assert world.running() == {"first"}
    world.pass_checks("second")
    assert world.status("second").grant.flavors == ("rented",)


@pytest.mark.parametrize("has_started", [False, True])
def test_retry_frees_the_quota_and_asks_again_later_with_no_retry_spent(has_started):
    world = World(nodes("x"), BUDGET, queue("a", 1, **CHECKED))
    world.submit("job", queue="a")
    if has_started:
        world.pass_checks("job")
    world.fail_check("job", 30)
    world.settle()
    assert world.codes("job") == ["Backoff", "AdmissionCheck"]
    assert world.controller.queues()[0].quotas[0].used == 0
    world.advance(30)
    world.handle(events.ChecksReady(world.jobs["job"].uid, 1))
    assert world.codes("job")[0] == "WaitingForAdmissionChecks", "the earlier answer does not count"
    world.pass_checks("job")
    assert (world.running(), world.status("job").failures) == ({"job"}, 0)


def test_a_rejected_job_is_suspended_and_is_checked_again_once_resumed():
    world = World(nodes("x"), BUDGET, queue("a", 1, **CHECKED))
    world.submit("job", queue="a")
    world.fail_check("job")
    assert (world.state("job"), world.why("job").reasons[1].message) == ("Suspended", "no budget")
    world.ask(events.Resume, "job")
    assert world.status("job").awaits_checks


def test_losing_a_hold_gives_no_retry_back():
    world = World(nodes("x"), BUDGET, queue("a", 1, **CHECKED))
    world.submit("job", queue="a", retries=1)
    world.pass_checks("job")
    world.exit("job", 1)
    world.advance(1)
    world.fail_check("job", 1)
    world.advance(1)
    world.pass_checks("job")
    world.exit("job", 1)
    assert world.state("job") == "Failed"


def test_a_job_is_placed_on_the_nodes_that_its_checks_name():
    world = World([*nodes("x"), *nodes("y", labels={"pool": "new"})], BUDGET, queue("a", 4, **CHECKED))
    world.submit("job", queue="a", nodes=2)
    world.pass_checks("job", node=PodSetUpdate(node_selector={"pool": "new"}))
    assert places(world, "job") == ["y", "y"]


def test_a_provisioned_gang_starts_only_when_all_its_nodes_have_come():
    world = World([], BUDGET, queue("a", 8, **CHECKED))
    world.submit("gang", queue="a", nodes=2, cpu=4)
    world.pass_checks("gang", node=PodSetUpdate(provisioned=True))
    world.set_nodes(*nodes("x"))
    assert world.codes("gang") == ["WaitingForNodes", "InsufficientResources"]
    world.set_nodes(*nodes("x", "y"))
    assert places(world, "gang") == ["x", "y"]


def test_a_job_preempts_for_its_quota_before_its_checks_and_for_its_room_after_them():
    world = World(nodes("x"), BUDGET, queue("a", 6, within="LowerPriority", **CHECKED))
    for name in ("low-1", "low-2"):
        world.submit(name, queue="a", cpu=2)
        world.pass_checks(name)
    world.submit("high", queue="a", cpu=4, priority=1)
    assert world.settle() == ["low-2"]
    assert world.status("high").awaits_checks
    world.pass_checks("high")
    assert world.settle() == ["low-1"]
    assert world.running() == {"high"}


def test_a_job_that_only_holds_quota_is_preempted_before_one_that_runs():
    world = World(nodes("x"), BUDGET, queue("a", 2, within="LowerPriority", **CHECKED))
    world.submit("holds", queue="a")
    world.submit("runs", queue="a")
    world.pass_checks("runs")
    world.submit("high", queue="a", priority=2)
    assert (world.running(), world.stopping()) == ({"runs"}, set())
    assert world.status("high").awaits_checks
    assert "Preempted" in world.codes("holds")


def test_a_strict_queue_does_not_keep_back_a_job_whose_quota_its_head_needs():
    world = World(nodes("x"), BUDGET, queue("a", 2, strict=True, **CHECKED))
    world.submit("holds", queue="a")
    world.submit("head", queue="a", cpu=2, priority=1)
    world.pass_checks("holds")
    assert world.running() == {"holds"}


def test_a_queue_admits_nothing_while_its_check_is_absent_or_inactive():
    world = World(nodes("x"), queue("a", 1, **CHECKED))
    world.submit("job", queue="a")
    assert "there is no AdmissionCheck budget" in world.why("job").reasons[0].message
    world.apply(BUDGET)
    assert world.status("job").awaits_checks
    world.apply(replace(BUDGET, active=False))
    assert world.status("job").hold is None
    assert "example.com/budget has not marked" in world.why("job").reasons[0].message
    world.apply(queue("a", 1))
    assert world.running() == {"job"}


def test_a_job_goes_ahead_when_the_check_that_it_waits_for_is_taken_off_its_queue():
    world = World(nodes("x"), BUDGET, queue("a", 1, **CHECKED))
    world.submit("job", queue="a")
    world.apply(queue("a", 1))
    assert world.running() == {"job"}


@pytest.mark.parametrize("present", [(), ("x",)])
def test_under_an_autoscaler_a_gang_holds_its_quota_and_starts_whole(present):
    world = World(nodes(*present), queue("a", 12), autoscaler="Karpenter")
    world.submit("gang", queue="a", nodes=3, cpu=4)
    world.submit("next", queue="a", nodes=3, cpu=4)
    assert "Karpenter" in world.why("gang").reasons[0].message
    assert (world.codes("next")[0], world.status("next").hold) == ("WaitingForQuota", None)
    world.set_nodes(*nodes("x", "y"))
    assert not world.running()
    world.set_nodes(*nodes("x", "y", "z"))
    assert places(world, "gang") == ["x", "y", "z"]


def test_nodes_that_exist_go_before_new_ones_in_any_flavor():
    pools = [queues.ResourceFlavor(name=name, node_labels={"pool": name}) for name in "fg"]
    present = [*nodes("x", labels={"pool": "f"}), *nodes("y", labels={"pool": "g"})]
    world = World(present, queue("a", {"f": {"cpu": 8}, "g": {"cpu": 8}}), pools, autoscaler="Karpenter")
    for name in ("first", "second", "third"):
        world.submit(name, queue="a", cpu=4)
    assert (places(world, "second"), world.status("third").hold.grant.flavors) == (["y"], ("f",))
    world.exit("second")
    assert (places(world, "third"), world.status("third").grant.flavors) == (["y"], ("g",))


def test_quota_is_given_up_if_no_nodes_come_unless_the_present_ones_will_do():
    world = World(nodes("x"), queue("a", 20), autoscaler="Karpenter")
    world.submit("runs", queue="a", cpu=4)
    world.submit("fits", queue="a", cpu=4)
    world.submit("too-large", queue="a", cpu=5)
    world.advance(TIMEOUT)
    assert world.codes("fits")[0] == "WaitingForNodes"
    assert world.codes("too-large") == ["Backoff", "PodsReadyTimeout"]


def test_a_flavor_that_is_marked_as_fixed_does_not_grow():
    world = World(nodes("x"), queue("a", 20), queues.ResourceFlavor(name="f", fixed=True), autoscaler="Karpenter")
    world.submit("job", queue="a", cpu=5)
    assert (world.codes("job"), world.status("job").hold) == (["ExceedsCapacity"], None)
