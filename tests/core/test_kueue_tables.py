"""Shunter decides as Kueue does in the table tests of Kueue's scheduler, except where the manual says otherwise."""

import re
from pathlib import Path

from tests.core.kueue_tables import differences, play, read_cases

MANUAL = Path(__file__).parents[2] / "docs/reference/compatibility.md"
BY_DESIGN = {
    "no host label on node": ({"admitted"}, "A node without a hostname label"),
    "slice size is required": ({"admitted"}, "A slice level without a slice size"),
    "borrowing other resources in cohort, with cohort candidates": ({"victims"}, "Reclaiming one resource while"),
    "only eligible to do preemptions if it fits fully": ({"admitted", "victims"}, "A job above its queue's own quota"),
    "preempt workloads in ClusterQueue and cohort": ({"victims"}, "A victim that would start again at once"),
    "without targets reserves capacity .* enabled": ({"admitted"}, "Quota that a waiting job owns"),
    "preempting with partial admission": ({"count", "spread", "victims"}, "Partial admission with preemption"),
}
"""By a pattern for a case's name: how its result differs, and how the manual's row about that begins."""
TIES = (
    "a single pod fits into each host",
    "scheduling workload with multiple PodSets requesting",
    "does not allow to schedule last workload",
    "both get scheduled on different nodes",
)
"""These cases have equally good nodes, so it does not matter which are taken."""
FORCED_FLAVOR = "TestPreemption/only preempt workloads using the chosen flavor"
"""Its table gives the job a flavor that Kueue's scheduler would not choose, so only Kueue's own end counts."""


def test_only_the_cases_that_differ_by_design_differ(corpus):
    cases, total = read_cases(corpus / "kueue-tables")
    assert f"Of the {total} cases in the table tests of Kueue's scheduler, {len(cases)} " in MANUAL.read_text()
    found, expected = {}, {}
    for case in cases:
        if case.name == FORCED_FLAVOR:
            case.cycle = case.end
        ignored = {"nodes"} if any(words in case.name for words in TIES) else set()
        if respects := differences(case, play(case)) - ignored:
            found[case.name] = respects
        for pattern, (respects, _) in BY_DESIGN.items():
            if re.search(pattern, case.name):
                expected[case.name] = respects
    assert found == expected
    assert f"{len(cases) - len(found)} end as in Kueue" in MANUAL.read_text()


def test_the_manual_names_each_difference():
    assert [row for _, row in BY_DESIGN.values() if f"\n| {row}" not in MANUAL.read_text()] == []
