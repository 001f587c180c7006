"""A shell for the Controller on virtual time. It checks the invariants after every event."""

import msgspec
from msgspec.structs import replace

from shunter.core.control import events
from shunter.core.control.actions import Launch, PrepareLaunch, Record, Remember, Stop
from shunter.core.control.catalog_changes import change_catalog
from shunter.core.control.controller import Controller
from shunter.model.queues import Defaults, QueueObject
from shunter.model.resources import Resources
from shunter.model.status import JobStatus, advance, fold
from shunter.model.transitions import Admitted, Prerequisite, QuotaReserved, Reserved, Transition, Unreserved
from shunter.telemetry.spans import job_spans
from tests.core import invariants
from tests.core.builders import machine, make_job


class World:
    """Ports are reserved and steps come up at once, unless `automatic` is off. Steps end when told to.

    One node is one machine, and a list of them is a cluster.
    """

    def __init__(self, nodes=None, *objects, **defaults):
        self.one_machine = not isinstance(nodes, list)
        self.controller = Controller([nodes or machine()] if self.one_machine else nodes, one_machine=self.one_machine)
        self.now = 1000.0
        self.automatic = True
        self.adopting = False
        self.jobs, self.records, self.remembered, self.launches, self.stops = {}, {}, {}, [], []
        self._statuses, self._promised = {}, set()
        self._outsiders, self._amended = {}, {}
        self.defaults = Defaults(**defaults)
        self.apply(*objects)

    @property
    def catalog(self):
        return self.controller.configuration.catalog

    def handle(self, event):
        actions = self.controller.handle(event, self.now)
        changes = events.Configure | events.NodesChanged | events.Drain | events.Occupied | events.Amend
        if isinstance(event, changes | events.Reprioritize):
            self._promised.clear()
        for action in actions:
            if isinstance(action, Record):
                self._store(action)
            elif isinstance(action, Remember):
                self.remembered[action.key] = msgspec.json.encode(action.value)
        for name in {action.job.name for action in actions if isinstance(action, Record)}:
            invariants.check_gang(self.jobs[name], self.status(name))
            invariants.check_prerequisites(self.status(name), self._statuses)
        self._carry_out(actions)
        return actions

    def _carry_out(self, actions):
        for action in actions:
            if isinstance(action, Stop):
                self.stops.append(action)
            elif isinstance(action, Launch):
                self.launches += [(action.job.name, action.status.attempt, step) for step in action.steps]
                for step in action.steps if self.automatic else ():
                    self.handle(events.StepUp(action.job.uid, action.status.attempt, step, self.now, 4242))
            elif isinstance(action, PrepareLaunch) and self.automatic:
                self.handle(events.ReadyToLaunch(action.uid, action.attempt, 29000))

    def apply(self, *objects, delete=()):
        flat = [each for given in objects for each in (given if isinstance(given, list) else [given])]
        stored = msgspec.json.decode(msgspec.json.encode(flat), type=list[QueueObject])
        self.handle(events.Configure(change_catalog(self.catalog, stored, delete)[0], self.defaults))

    def set_nodes(self, *nodes):
        self.handle(events.NodesChanged(nodes))

    def submit(self, name, suspended=False, after=(), **settings):
        named = (Prerequisite(self.jobs[each].uid, each, met=self.state(each) == "Complete") for each in after)
        self.handle(events.Submit(make_job(name, **settings), suspended, tuple(named)))

    def amend(self, name, **changes):
        asked = self._amended[name] = replace(self._amended.get(name, self.jobs[name]), **changes)
        self.handle(events.Amend(asked))
        if not self.state(name).finished:
            self.jobs[name] = self.controller.job(asked.uid)

    def occupy(self, key, node="", **amounts):
        self._outsiders[key] = events.Occupied(key, node, Resources(**amounts) if amounts else None)
        self.handle(self._outsiders[key])

    def report(self, kind, name, step, *details):
        self.handle(kind(self.jobs[name].uid, self.status(name).attempt, step, self.now, *details))

    def ask(self, request, name, **settings):
        self.handle(request(self.jobs[name].uid, **settings))

    def pass_checks(self, name, **updates):
        self.handle(events.ChecksReady(self.jobs[name].uid, self.status(name).holds, updates))

    def fail_check(self, name, retry_seconds=None):
        self.handle(events.CheckFailed(self.jobs[name].uid, self.status(name).holds, "no budget", retry_seconds))

    def exit(self, name, code=0, step=None, stopped=False, at=None):
        status = self.status(name)
        for each in [step] if step else status.live_steps():
            self.handle(events.StepDown(self.jobs[name].uid, status.attempt, each, at or self.now, code, stopped))

    def obey(self, name):
        self.exit(name, 143, stopped=True)

    def settle(self, most=200):
        """Every job that is told to stop does, until none is. Returns their names."""
        stopped = []
        while names := self.stopping():
            stopped.append(min(names))
            self.obey(stopped[-1])
            assert len(stopped) < most, "preemption does not settle"
        return sorted(stopped)

    def advance(self, seconds):
        end = self.now + seconds
        while (due := self.controller.next_wakeup()) is not None and due <= end:
            self.now = max(self.now, due)
            self.handle(events.Tick())
        self.now = end

    def new_controller(self):
        """From what a shell would have stored."""
        unfinished = (name for name in self.jobs if not self.state(name).finished)
        return Controller(
            self.controller.nodes.values(),
            one_machine=self.one_machine,
            configuration=self.controller.configuration,
            unfinished=[(self.jobs[name], fold(self.transitions(name))) for name in unfinished],
            remembered=self.remembered,
            now=self.now,
        )

    def rebuild(self):
        self.controller = self.new_controller()
        for event in self._outsiders.values():
            self.handle(event)
        for name, asked in self._amended.items():
            if asked != self.jobs[name] and self.state(name).holds_room:
                self.handle(events.Amend(asked))

    def transitions(self, name):
        return [msgspec.json.decode(text, type=Transition) for text in self.records[name]]

    def status(self, name):
        return self._statuses[name]

    def state(self, name):
        return self.status(name).state

    def running(self):
        return {name for name in self.jobs if self.state(name).holds_room}

    def stopping(self):
        return {name for name in self.jobs if self.status(name).stopping}

    def why(self, name):
        return self.controller.explain(self.jobs[name], self.status(name), self.now)

    def codes(self, name):
        return [reason.code for reason in self.why(name).reasons]

    def spans(self, name):
        return job_spans(self.jobs[name], self.transitions(name), self.now)

    def _store(self, record):
        name, text = record.job.name, msgspec.json.encode(record.transition)
        self.jobs[name] = record.job
        self.records.setdefault(name, []).append(text)
        fact = msgspec.json.decode(text, type=Transition)
        self._statuses[name] = advance(self._statuses.get(name, JobStatus()), fact)
        assert self._statuses[name] == record.status
        if isinstance(fact, Reserved):
            self._promised.add(name)
        elif isinstance(fact, Unreserved):
            assert name not in self._promised or "preempted by" in fact.message, "an eviction was for nothing"
        elif isinstance(fact, Admitted) and not self.adopting:
            outside = [each for each in self._outsiders.values() if each.resources]
            invariants.check_room(self.controller.nodes, self._statuses.values(), outside, fact)
            invariants.check_charges(self.catalog, self.controller.nodes, fact)
            invariants.check_checks(self.catalog, self._statuses[name])
            if not (record.status.hold and record.status.hold.grant.flavors == fact.grant.flavors):
                invariants.check_quota(self.catalog, self._statuses.values(), fact)
        elif isinstance(fact, QuotaReserved):
            invariants.check_quota(self.catalog, self._statuses.values(), fact)
