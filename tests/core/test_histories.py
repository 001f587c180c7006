"""Properties of random histories."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from shunter.control import events, history
from shunter.model.errors import ConflictError
from tests.core.world import World, machine

_job = st.fixed_dictionaries(
    {
        "nodes": st.integers(1, 2),
        "cpu": st.sampled_from([0, 0.5, 1, 2]),
        "gpus": st.integers(0, 1),
        "priority": st.integers(0, 2),
        "retries": st.integers(0, 2),
        "timeout_seconds": st.sampled_from([None, 3, 20]),
        "needs_setup": st.booleans(),
        "suspended": st.sampled_from([False, False, True]),
    }
)
_verbs = ["succeed", "succeed", "fail", "obey", "cancel", "suspend", "resume", "wait"]
_moves = st.lists(
    st.one_of(_job, *[st.tuples(st.sampled_from(_verbs), st.integers(0, 7))] * 3), min_size=8, max_size=40
)
_settings = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def play(world, move):
    unfinished = [name for name in world.jobs if not world.state(name).finished]
    if isinstance(move, dict):
        world.submit(f"j{len(world.jobs)}", **move)
    elif move[0] == "wait":
        world.advance(move[1])
    elif unfinished:
        verb, name = move[0], unfinished[move[1] % len(unfinished)]
        requests = {"cancel": events.Cancel, "suspend": events.Suspend, "resume": events.Resume}
        if verb in requests:
            with contextlib.suppress(ConflictError):
                world.ask(requests[verb], name)
        elif live := world.status(name).live_steps():
            world.exit(name, int(verb != "succeed"), live[move[1] % len(live)], stopped=verb == "obey")


@_settings
@given(_moves)
def test_the_machine_is_never_overcommitted_nor_idle_while_the_head_fits(moves):
    world = World(machine(cpu=4, gpus=2))
    for move in moves:
        play(world, move)
        assert not world.controller.used.beyond(world.controller.node.capacity)
        assert all(world.why(name).reasons for name in world.jobs), "every waiting job has a reason to wait"
    assert len(world.launches) == len(set(world.launches))


@_settings
@given(_moves)
def test_a_core_rebuilt_from_the_record_decides_the_same(moves):
    steady, restarted = World(machine(cpu=4, gpus=2)), World(machine(cpu=4, gpus=2))
    for move in moves:
        restarted.rebuild()
        restarted.handle(events.Recover())
        play(steady, move)
        play(restarted, move)
    assert restarted.records == steady.records


@_settings
@given(_moves)
def test_ended_spans_never_change_and_a_finished_trace_is_one_closed_tree(moves):
    world, ended = World(machine(cpu=4, gpus=2)), {}
    for move in moves:
        play(world, move)
        for span in (span for name in world.jobs for span in world.spans(name) if span.end is not None):
            assert ended.setdefault(span.span_id, span) == span
    for name in (name for name in world.jobs if world.state(name).finished):
        root, *rest = world.spans(name)
        by_id = {span.span_id: span for span in (root, *rest)}
        for span in rest:
            assert by_id[span.parent_id].start <= span.start <= span.end <= by_id[span.parent_id].end
        assert history.job_events(world.jobs[name], world.transitions(name))[-1].reason == world.state(name)
