"""Seeded random clusters, queues and histories."""

import contextlib
import random

from msgspec.structs import replace

from shunter.core.control import events
from shunter.model import queues
from shunter.model.constraints import CardRules, Constraints, Policy, TopologyRequest
from shunter.model.errors import ConflictError, InvalidInputError
from shunter.model.resources import CardShare
from tests.core.builders import GI, group, local_queue, machine, make_role, queue
from tests.core.world import World

_QUEUES = "abcd"
_CHECKS = (), (queues.CheckRule("budget"),), (queues.CheckRule("budget", ("f",)),)


class History:
    """Draws each move from the seed and from the jobs' states, so two worlds that agree are dealt the same."""

    def __init__(self, seed, make_world=World):
        self.random = pick = random.Random(seed)
        self.flavors = ["f", "g"][: pick.choice([1, 1, 2])]
        self.resources = pick.choice([["cpu"], ["cpu", "gpu"], ["cpu", "memory", "gpu"], ["cpu", "memory", "gpumem"]])
        self.names = _QUEUES[: pick.choice([0, 1, 2, 3, 3, 4, 4])]
        nodes = [self._node(index) for index in range(pick.choice([1, 1, 2, 4]))]
        self._absent = None
        self.has_holds = len(nodes) > 1 and seed % 3 == 2
        """Whether jobs may get their quota before their room, for admission checks or for an autoscaler."""
        self.world = make_world(
            nodes[0] if len(nodes) == 1 else nodes,
            *[queues.AdmissionCheck(name="budget", controller="test", active=True)] * self.has_holds,
            self._configuration(),
            *self._cohorts(),
            *map(self._queue, self.names),
            policy=pick.choice(list(Policy)),
            min_run_seconds=pick.choice([0, 0, 0, 8]),
            backfill_wait_seconds=pick.choice([0, 15, 15, 600]),
            autoscaler="Karpenter" if self.has_holds and seed % 2 else "",
        )

    def move(self):
        pick, world = self.random, self.world
        moves = {self._submit: 40, self._finish: 18, self._obey: 18, self._wait: 10, self._request: 5, self._fail: 2}
        moves |= {self._change_queue: 2, self._change_node: 2, self._start_slowly: 2, self._stop_entrance: 1}
        if world.one_machine:
            moves |= {self._submit_dependent: 6, self._reprioritize: 4}
        else:
            moves |= {self._swap_node: 1, self._outsider: 3, self._displace: 1, self._amend: 2}
        if self.has_holds:
            moves |= {self._pass_checks: 20, self._fail_check: 2}
        with contextlib.suppress(ConflictError, InvalidInputError):
            pick.choices(list(moves), list(moves.values()))[0]()
        world.automatic = True

    def _node(self, index):
        pick = self.random
        cards = pick.choice([[40, 40], [40] * 4, [16, 16, 40, 40]])
        labels = {"rack": f"r{index // 2}"}
        return machine(cpu=pick.choice([6, 8, 24]), memory=24, gpus=cards, name=f"n{index}", labels=labels)

    def _configuration(self):
        pick = self.random
        strategies = ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]
        return queues.Configuration(
            fair_strategies=tuple(pick.choice([[], [], [], strategies, strategies[:1], strategies[1:]])),
            usage_sharing=queues.UsageSharing(30, 5),
            ready=queues.ReadyTimeout(12, pick.random() < 0.1, pick.random() < 0.5, pick.choice([None, 1]), 3),
        )

    def _quota(self, limits=True):
        def amount(resource):
            pick, scale = self.random, 20 if resource == "gpumem" else 1
            nominal = pick.choice([0, 2, 3, 4, 6]) * scale
            if not limits:
                return nominal
            return nominal, pick.choice([None, None, None, 2 * scale]), pick.choice([None, None, None, nominal // 2])

        return {flavor: {resource: amount(resource) for resource in self.resources} for flavor in self.flavors}

    def _cohorts(self):
        root = queues.Cohort(name="all", groups=(group(self._quota(limits=False)),) * self.random.choice([0, 1]))
        return [
            root,
            queues.Cohort(name="org", parent="all", groups=(group(self._quota()),) * self.random.choice([0, 1])),
        ]

    def _queue(self, name):
        pick = self.random
        cohort, reclaim = (
            pick.choice(["all"] * 5 + ["org"] * 2 + [None]),
            pick.choice(["Never", "LowerPriority", "Any", "Any"]),
        )
        objects = queue(
            name,
            self._quota(limits=cohort is not None),
            cohort=cohort,
            within=pick.choice(["Never", "LowerPriority", "LowerPriority", "LowerOrNewerEqualPriority"]),
            reclaim=reclaim,
            borrowing=reclaim != "Never" and pick.random() < 0.3,
            up_to=pick.choice([None, 0]),
            strict=pick.random() < 0.2,
            weight=pick.choice([1, 1, 3, 0]),
            order_by_usage=pick.random() < 0.2,
            fungibility=queues.Fungibility(*(pick.random() < 0.5 for _ in range(3))),
            checks=pick.choice(_CHECKS) if self.has_holds else (),
        )
        return [*objects, local_queue(f"{name}2", name, weight=2)]

    def _role(self, name, elastic):
        pick = self.random
        nodes = pick.choice([1, 1, 1, 2, 3])
        role = {"nodes": nodes, "cpu": pick.choice([0, 1, 1, 2, 3]), "min_nodes": 1 if elastic else None}
        if "memory" in self.resources:
            role["memory"] = pick.choice([0, 1, 3])
        if len(self.resources) > 1 and pick.random() < 0.7:
            role["gpus"] = pick.choice([1, 1, 1, 2, 4])
            role["share"] = pick.choice([None, None, CardShare(12 * GI), CardShare(0, 50, 40)])
        constraints = Constraints(
            topology=pick.choice(
                [None] * 6 + [TopologyRequest("required", "rack"), TopologyRequest("preferred", "rack")]
            ),
            cards=pick.choice([CardRules()] * 6 + [CardRules(use_types=("a100",))]),
        )
        return make_role(name, constraints=constraints, **role)

    def _submit(self, after=(), **settings):
        pick = self.random
        roles = (self._role("node", pick.random() < 0.15), *[self._role("helper", False)] * (pick.random() < 0.1))
        self.world.submit(
            f"j{len(self.world.jobs)}",
            roles=roles,
            queue=pick.choice(self.names) + pick.choice(["", "", "2"]) if self.names else "default",
            priority=pick.choice([0, 0, 1, 2]),
            retries=pick.choice([0, 1]),
            timeout_seconds=pick.choice([None] * 5 + [20]),
            needs_setup=pick.random() < 0.1,
            suspended=pick.random() < 0.03,
            after=after,
            **settings,
        )

    def _submit_dependent(self):
        self._submit(dict.fromkeys(name for _ in "ab" for name in self._some(lambda status: not status.end)))

    def _reprioritize(self):
        for name in self._some(lambda status: not status.end):
            self.world.ask(events.Reprioritize, name, priority=self.random.choice([-1, 0, 1, 3]))

    def _some(self, condition):
        names = [name for name in self.world.jobs if condition(self.world.status(name))]
        return self.random.sample(names, min(1, len(names)))

    def _finish(self, code=0):
        for name in self._some(lambda status: status.live_steps() and not status.stopping):
            self.world.exit(name, code, self.random.choice([None, None, self.world.status(name).live_steps()[0]]))

    def _fail(self):
        self._finish(1)

    def _obey(self):
        for name in self._some(lambda status: status.stopping):
            self.world.obey(name)

    def _pass_checks(self):
        for name in self._some(lambda status: status.awaits_checks):
            self.world.pass_checks(name)

    def _fail_check(self):
        for name in self._some(lambda status: status.hold and status.hold.checks):
            self.world.fail_check(name, self.random.choice([None, 2]))

    def _wait(self):
        self.world.advance(self.random.choice([1, 4, 11]))

    def _request(self):
        for name in self._some(lambda status: not status.state.finished):
            self.world.ask(self.random.choice([events.Cancel, events.Suspend, events.Resume, events.Resume]), name)

    def _start_slowly(self):
        """Whatever is admitted now gets its port, and its replicas never come up."""
        world = self.world
        world.automatic = False
        self._submit()
        for name, job in list(world.jobs.items()):
            if world.status(name).awaits_launch:
                world.handle(events.ReadyToLaunch(job.uid, world.status(name).attempt, 29000))

    def _change_queue(self):
        for name in self.random.sample(self.names, min(1, len(self.names))):
            existing, how = self.world.catalog.cluster_queues.get(name), self.random.random()
            if existing and how < 0.15:
                self.world.apply(delete=[existing.key])
            elif existing and how < 0.4:
                self.world.apply(replace(existing, stop_policy=self.random.choice(list(queues.StopPolicy))))
            else:
                self.world.apply(self._queue(name))

    def _stop_entrance(self):
        for name in self.random.sample(self.names, min(1, len(self.names))):
            self.world.apply(local_queue(f"{name}2", name, stop_policy=self.random.choice(list(queues.StopPolicy))))

    def _swap_node(self):
        """A node leaves, or the one that left comes back."""
        nodes = list(self.world.controller.nodes.values())
        if self._absent:
            nodes, self._absent = [*nodes, self._absent], None
        else:
            self._absent = nodes.pop(self.random.randrange(len(nodes)))
        self.world.set_nodes(*nodes)

    def _outsider(self):
        pick = self.random
        amounts = pick.choice([{}, {"cpu_millis": 1000}, {"cpu_millis": 4000}])
        self.world.occupy(pick.choice("pq"), pick.choice(list(self.world.controller.nodes)), **amounts)

    def _displace(self):
        for name in self._some(lambda status: status.live_steps()):
            status = self.world.status(name)
            faulty = tuple(place.node for place in status.plan[:1] if place.node and status.attempt % 2)
            self.world.report(events.StepDisplaced, name, status.live_steps()[0], "its node is gone", False, faulty)

    def _amend(self):
        for name in self._some(lambda status: not status.state.finished):
            changes = self.random.choice([{"priority": 2}, {"priority": 0}, {"roles": (self._role("node", False),)}])
            self.world.amend(name, **changes)

    def _change_node(self):
        pick, nodes = self.random, list(self.world.controller.nodes.values())
        index = pick.randrange(len(nodes))
        cards = tuple(replace(card, cordoned=pick.random() < 0.2) for card in nodes[index].cards)
        nodes[index] = replace(nodes[index], cards=cards, cpu_millis=pick.choice([6000, 8000, 24000]))
        self.world.set_nodes(*nodes)
        if pick.random() < 0.5:
            self.world.handle(events.Drain(nodes[index].name, tuple(card.id for card in cards if card.cordoned)))
