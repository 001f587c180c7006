import random
from collections import Counter

import pytest

from shunter.core.placement.cluster import Cluster
from shunter.model.constraints import HOSTNAME_LABEL, TopologyRequest
from tests.placement.builders import node, pod_set, where

LEVELS = ("block", "rack", HOSTNAME_LABEL)
# Rack names repeat across blocks, as they do in real clusters.
RACKS = Cluster(
    [
        node(name, cards, labels={"block": name[0], "rack": name[1], "power": power})
        for name, cards, power in [("a1x", 4, "p"), ("a1y", 2, "q"), ("a2x", 3, "q"), ("b1x", 4, "q"), ("b1y", 1, "p")]
    ]
)


def asking(mode, level, count):
    return pod_set(count=count, levels=LEVELS, topology=TopologyRequest(mode, level))


def counts(cluster, asked):
    places = where(cluster, asked)
    return places and dict(Counter(place.partition(":")[0] for place in places))


@pytest.mark.parametrize(
    ("mode", "level", "expected"),
    [("required", "rack", [3, 3, 0, 1]), ("preferred", "rack", [3, 3, 0, 1]), ("unconstrained", "", [3, 1, 2, 1])],
)
def test_kueues_example(mode, level, expected):
    cluster = Cluster(node(name, room, labels={"rack": "r"}) for name, room in zip("abcd", (3, 3, 2, 1), strict=True))
    found = counts(cluster, asking(mode, level, 7))
    assert [found.get(name, 0) for name in "abcd"] == expected


@pytest.mark.parametrize(
    ("mode", "level", "count", "expected"),
    [
        ("required", HOSTNAME_LABEL, 2, {"a1y": 2}),
        ("required", HOSTNAME_LABEL, 5, None),
        ("required", "rack", 2, {"a2x": 2}),
        ("required", "rack", 5, {"b1x": 4, "b1y": 1}),
        ("required", "rack", 7, None),
        ("preferred", "rack", 7, {"a1x": 4, "a2x": 3}),
        ("preferred", "rack", 10, {"a1x": 4, "b1x": 4, "a1y": 2}),
        ("preferred", "rack", 15, None),
        ("required", "power", 9, {"b1x": 4, "a2x": 3, "a1y": 2}),
        ("required", "power", 10, None),
        ("required", "unknown", 1, None),
        ("preferred", "unknown", 5, {"a1x": 4, "b1y": 1}),
    ],
)
def test_domains(mode, level, count, expected):
    assert counts(RACKS, asking(mode, level, count)) == expected


def test_a_shortfall_says_when_only_the_topology_is_in_the_way():
    split, too_many = (RACKS.shortfall((asking("required", "rack", count),)) for count in (7, 15))
    assert (split.topology, split.replicas_fitting, split.nearest) == ("in one rack", 6, "a1x")
    assert too_many.topology == ""


def test_the_preferred_nodes_that_first_complete_a_domain_are_used():
    plan = RACKS.plan_if_empty((asking("required", "rack", 5),), prefer=["b1x", "a1y", "a2x", "a1x", "b1y"])
    assert [each.node for each in plan] == ["a1y", "a1y", "a1x", "a1x", "a1x"]


@pytest.mark.parametrize("mode", ["required", "preferred", "unconstrained"])
def test_no_nodes(mode):
    assert where(Cluster([]), asking(mode, "rack", 1)) is None


def random_racks(rng):
    names = [f"{block}{rack}{host}" for block in "ab" for rack in "123" for host in "xyz"]
    return [node(name, rng.randint(0, 6), labels={"block": name[0], "rack": name[1]}) for name in rng.sample(names, 10)]


def sliced(count, size, **fields):
    return pod_set(
        count=count, levels=LEVELS, topology=TopologyRequest("required", "block", (("rack", size),)), **fields
    )


def assert_slices_are_whole(plan, size):
    racks = {int(place.step.rpartition("-")[2]): place.node[:2] for place in plan}
    assert len({rack[0] for rack in racks.values()}) == 1
    assert all(rack == racks[rank // size * size] for rank, rack in racks.items())


@pytest.mark.parametrize("seed", range(60))
def test_slices_are_placed_whenever_they_can_be_and_stay_whole_when_a_node_is_replaced(seed):
    rng = random.Random(seed)
    nodes, size, slices = random_racks(rng), rng.randint(1, 4), rng.randint(1, 4)
    rooms = Counter()
    for each in nodes:
        rooms[each.name[:2]] += len(each.cards)
    most = max(sum(room // size for rack, room in rooms.items() if rack[0] == block) for block in "ab")
    cluster, asked = Cluster(nodes), sliced(slices * size, size)
    plan = cluster.plan((asked,))
    assert (plan is not None) == (most >= slices)
    if plan is None:
        return
    assert_slices_are_whole(plan, size)
    cluster.take(plan)
    failed = rng.choice(plan).node
    cluster.set_nodes(each for each in nodes if each.name != failed)
    if moved := cluster.replace_node((asked,), plan, failed):
        assert sorted(place.step for place in moved) == sorted(place.step for place in plan if place.node == failed)
        assert cluster.accepts(moved)
        assert_slices_are_whole([*moved, *(place for place in plan if place.node != failed)], size)


def test_a_replica_is_replaced_only_inside_the_rack_of_its_slice():
    nodes = [node(name, 1, labels={"block": "a", "rack": name[1]}) for name in ("a1x", "a1y", "a2x", "a2y", "a2z")]
    cluster, asked = Cluster(nodes), sliced(4, 2)
    cluster.take(plan := cluster.plan((asked,)))
    for failed, expected in (("a1x", None), ("a2x", ["a2z"])):
        cluster.set_nodes(each for each in nodes if each.name != failed)
        moved = cluster.replace_node((asked,), plan, failed)
        assert (moved and [place.node for place in moved]) == expected


@pytest.mark.parametrize(("workers", "rack"), [(2, "a2"), (3, "b1"), (5, "a1"), (6, None)])
def test_a_leader_goes_into_the_rack_of_its_workers(workers, rack):
    together = TopologyRequest("required", "rack", group="g")
    gang = [
        pod_set(count=count, role=role, levels=LEVELS, topology=together)
        for role, count in (("leader", 1), ("worker", workers))
    ]
    places = where(RACKS, *gang)
    assert (places and {place[:2] for place in places}) == (rack and {rack})


def test_a_slice_level_that_no_node_has_is_named():
    asked = pod_set(count=2, levels=LEVELS, topology=TopologyRequest("unconstrained", slices=(("rak", 2),)))
    assert where(RACKS, asked) is None
    assert RACKS.shortfall((asked,)).node_causes == {("NodeSelectorMismatch", "rak"): 5}
