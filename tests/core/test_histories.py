"""Properties of seeded random histories. The World checks for over-commitment and partial gangs at every step."""

import random
from collections import Counter

import pytest

from shunter.core.control import events
from shunter.core.explain import job_views
from shunter.model.queues import Cohort, Configuration
from shunter.model.state import JobState
from shunter.model.transitions import Cause, Evicted, Reserved
from tests.core.builders import FAIR, cohort, machine, queue
from tests.core.histories import History
from tests.core.world import World

MOVES = 80


@pytest.fixture(params=range(4))
def seeds(request):
    """A quarter of them. A failure names the one that it was on."""
    return range(request.param, request.config.getoption("--histories"), 4)


@pytest.fixture
def for_each(seeds):
    def check(prove):
        for seed in seeds:
            try:
                prove(seed)
            except BaseException as error:  # A time-out too.
                error.add_note(f"the history's seed is {seed}")
                raise

    return check


def facts(world, kind):
    return [(name, fact) for name in world.jobs for fact in world.transitions(name) if isinstance(fact, kind)]


def test_a_core_rebuilt_from_the_record_decides_the_same(for_each):
    """A rebuilt core tries every waiting job afresh, so this also shows that none was left asleep that could start."""

    def prove(seed):
        steady, restarted = History(seed), History(seed)
        for _ in range(MOVES):
            restarted.world.rebuild()
            restarted.world.automatic = False
            restarted.world.handle(events.Recover())
            restarted.world.automatic = True
            assert restarted.world.records == steady.world.records
            steady.move()
            restarted.move()
        assert restarted.world.records == steady.world.records
        assert len(steady.world.launches) == len(set(steady.world.launches))

    for_each(prove)


def test_preemption_settles_and_every_eviction_is_for_a_job_that_then_starts(for_each):
    """The World checks that a reservation ends in its start, unless it is outranked or its queue or nodes change."""

    def prove(seed):
        play = History(seed)
        world = play.world
        for move in range(MOVES):
            play.move()
            if move % 20 == 19:
                world.settle()
                waiting = [name for name in world.jobs if world.status(name).reservation]
                assert not waiting or world.codes(waiting[0])[0] == "WaitingForPodsReady"
        for name, eviction in facts(world, Evicted):
            if eviction.cause.is_preemption:
                reservations = [fact for fact in world.transitions(eviction.by) if isinstance(fact, Reserved)]
                assert any(each.at == eviction.at and name in each.victims for each in reservations)

    for_each(prove)


def test_a_job_evicts_if_and_only_if_that_lets_it_start_and_needs_every_victim(for_each):
    """Against plain counting, for one queue of whole cards on some nodes."""

    def prove(seed):
        pick = random.Random(seed)
        sizes, quota = {name: pick.choice([2, 4, 8]) for name in "xyz"}, pick.randint(6, 20)
        nodes = [machine(cpu=64, gpus=count, name=name) for name, count in sizes.items()]
        world = World(nodes, queue("a", {"cpu": 999, "gpu": quota}), backfill_wait_seconds=1e9)
        for index in range(25):
            world.submit(f"j{index}", queue="a", gpus=pick.choice([1, 1, 2, 3]), priority=pick.choice([0, 1, 3]))
        running = world.running()
        for name in sorted(world.jobs.keys() - running):
            world.ask(events.Cancel, name)
        world.apply(queue("a", {"cpu": 999, "gpu": quota}, within="LowerPriority"))
        replicas, cards = pick.choice([1, 2, 3]), pick.choice([1, 2, 4])

        def starts_without(gone):
            used = Counter()
            for place in (world.status(name).plan[0] for name in running - gone):
                used[place.node] += place.resources.gpus
            room = sum((count - used[node]) // cards for node, count in sizes.items())
            return room >= replicas and used.total() + replicas * cards <= quota

        world.submit("new", queue="a", nodes=replicas, gpus=cards, priority=2)
        victims, weaker = world.stopping(), {name for name in running if world.jobs[name].priority < 2}
        assert victims <= weaker
        assert bool(victims) == (starts_without(weaker) and not starts_without(set()))
        assert not any(starts_without(victims - {spared}) for spared in victims)
        world.settle()
        assert ("new" in world.running()) == starts_without(weaker)

    for_each(prove)


class Contest:
    """A cohort whose CPU quota is nearly all in use, just after one more job was submitted. It counts for itself."""

    def __init__(self, pick, strategies):
        pool = pick.choice([0, 0, 10])
        self.quotas = {name: pick.choice([0, 0, 2] if pool else [3, 4, 6]) for name in "abc"[: pick.choice([2, 2, 3])]}
        self.weights = {name: pick.choice([1, 1, 2]) for name in self.quotas} | {"org": 1}
        self.in_org = set("ab") if len(self.quotas) == 3 and pick.random() < 0.5 else set()
        self.total = pool + sum(self.quotas.values())
        cohorts = [cohort("all", pool), Cohort(name="org", parent="all")]
        world = self.world = World(machine(cpu=64), cohorts, *self._queues(), Configuration(fair_strategies=strategies))
        for index in range(4):
            self._submit(pick, f"j{index}", pick.choice([0, 0, 1, 1, 3]))
        self.before = world.running()
        for name in sorted(world.jobs.keys() - self.before):
            world.ask(events.Cancel, name)
        world.apply(*self._queues(within="LowerPriority", reclaim="Any"))
        self._submit(pick, "new", 2)
        self.victims = world.stopping()
        self.after = self.before - self.victims | {"new"}

    def used(self, jobs, queues=None):
        jobs = (self.world.jobs[name] for name in jobs)
        return sum(job.roles[0].resources.cpu_millis // 1000 for job in jobs if job.queue in (queues or self.quotas))

    def share(self, jobs, name, beside):
        """Of the queue, or of its cohort if the queue `beside` is outside that."""
        is_org = name in self.in_org and beside not in self.in_org
        queues = self.in_org if is_org else {name}
        borrowed = self.used(jobs, queues) - sum(self.quotas[each] for each in queues)
        return max(0, borrowed) / self.weights["org" if is_org else name]

    def _queues(self, **policies):
        return [
            queue(name, quota, cohort="org" if name in self.in_org else "all", weight=self.weights[name], **policies)
            for name, quota in self.quotas.items()
        ]

    def _submit(self, pick, name, priority):
        cpu = pick.choice([1, 2, 3, 3, 4, 5, 6, 7])
        self.world.submit(name, queue=pick.choice(list(self.quotas)), cpu=cpu, priority=priority)


def contests(seed, *strategies):
    pick = random.Random(seed)
    return [Contest(pick, pick.choice(strategies)) for _ in range(10)]


SHARING = FAIR.fair_strategies, FAIR.fair_strategies, FAIR.fair_strategies[:1], FAIR.fair_strategies[1:]


def test_no_victim_in_a_cohort_could_have_been_spared(for_each):
    def prove(seed):
        for contest in contests(seed, (), *SHARING):
            assert all(contest.used(contest.after | {each}) > contest.total for each in contest.victims)

    for_each(prove)


def test_no_eviction_leaves_the_shares_less_fair(for_each):
    """The preemptor's queue ends within its own quota, or with no larger a share than each victim's had."""

    def prove(seed):
        for contest in contests(seed, *SHARING):
            ours = contest.world.jobs["new"].queue
            if contest.used(contest.after, {ours}) > contest.quotas[ours]:
                for theirs in {contest.world.jobs[name].queue for name in contest.victims} - {ours}:
                    assert contest.share(contest.after, ours, theirs) <= contest.share(contest.before, theirs, ours)

    for_each(prove)


def test_no_stream_of_small_jobs_starves_a_big_one_that_its_queue_owns_the_quota_for(for_each):
    def prove(seed):
        pick = random.Random(seed)
        nodes = [machine(cpu=64, gpus=4, name=name) for name in "xyz"[: pick.randint(1, 3)]]
        own, theirs = ({"cpu": 99, "gpu": count} for count in (4 * len(nodes), pick.choice([0, 2, 12])))
        queues = [queue("a", own), queue("b", theirs, cohort=pick.choice(["all", None]))]
        world = World(nodes, *queues, *[FAIR] * pick.randint(0, 1), backfill_wait_seconds=30)
        ends = {}
        for tick in range(14):
            if tick == 4:
                world.submit("big", queue="a", nodes=pick.randint(1, len(nodes)), gpus=pick.choice([3, 4]))
            for index in range(pick.randint(1, 4)):
                world.submit(f"s{tick}-{index}", queue=pick.choice("ab"), gpus=1)
            world.advance(15)
            for name in sorted(world.running() - {"big"}):
                if ends.setdefault(name, tick + pick.randint(0, 2)) <= tick:
                    world.exit(name)
        assert "big" in world.running()

    for_each(prove)


def test_every_waiting_job_has_a_reason_and_starts_once_the_others_end(for_each):
    def prove(seed):
        play = History(seed)
        world = play.world
        for move in range(MOVES):
            play.move()
            if move % 8 == 0:
                assert all("Pending" not in world.codes(name) for name in world.jobs)
        for key in "pq":
            world.occupy(key)
        while world.running() or world.controller.next_wakeup() or any(world.status(n).hold for n in world.jobs):
            before = sum(map(len, world.records.values()))
            world.settle()
            for name in sorted(world.running()):
                if not world.status(name).stopping:
                    world.exit(name)
            for name in world.jobs:
                if world.status(name).awaits_checks:
                    world.pass_checks(name)
                elif world.status(name).waiting_hold and world.status(name).ready_timeouts:
                    world.ask(events.Cancel, name)  # No autoscaler will add its nodes.
            world.advance(30)
            if before == sum(map(len, world.records.values())):
                break
        for name in (name for name in world.jobs if world.state(name) is JobState.QUEUED):
            explanation = world.why(name)
            assert not any(world.state(each.name).finished for each in world.status(name).awaited)
            behind_the_stuck = "strictly in order" in str(explanation)
            assert (
                behind_the_stuck
                or "cordoned" in str(explanation)
                or not explanation.summary.endswith(("turn", "quota", "room"))
            ), str(explanation)

    for_each(prove)


def test_ended_spans_never_change_and_a_finished_trace_is_one_closed_tree(for_each):
    def prove(seed):
        play, ended = History(seed), {}
        world = play.world
        for move in range(MOVES):
            play.move()
            for span in (span for name in world.jobs if move % 16 == 15 for span in world.spans(name) if span.end):
                assert ended.setdefault(span.span_id, span) == span
        for name in (name for name in world.jobs if world.state(name).finished):
            root, *rest = world.spans(name)
            by_id = {span.span_id: span for span in (root, *rest)}
            for span in rest:
                assert by_id[span.parent_id].start <= span.start <= span.end <= by_id[span.parent_id].end
            assert job_views.job_events(world.jobs[name], world.transitions(name))[-1].reason == world.state(name)

    for_each(prove)


def test_the_histories_reach_every_kind_of_eviction():
    causes = Counter()
    for seed in range(200):
        play = History(seed)
        for _ in range(MOVES):
            play.move()
        causes.update(eviction.cause for _, eviction in facts(play.world, Evicted))
    assert set(causes) == set(Cause)
