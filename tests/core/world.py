"""A shell for the Controller on virtual time. It checks the invariants after every event."""

import hashlib

import msgspec

from shunter.control import events
from shunter.control.actions import Launch, Record, ReservePort, Stop
from shunter.control.controller import Controller
from shunter.model.job import Job, Role, TraceContext
from shunter.model.resources import Card, Node, Resources
from shunter.model.status import fold
from shunter.model.transitions import Transition
from shunter.placement.room import total
from shunter.telemetry.spans import job_spans

GI = 2**30


def machine(cpu=4, memory=16, gpus=0):
    return Node("box", cpu * 1000, memory * GI, tuple(Card(f"GPU-{n}", "A100", 40 * GI) for n in range(gpus)))


def make_job(name, nodes=1, cpu=1, memory=0, gpus=0, **settings):
    uid = hashlib.md5(name.encode()).hexdigest()
    role = Role("node", nodes, 1, Resources(round(cpu * 1000), memory * GI, gpus))
    return Job(uid=uid, name=name, runtime="python", roles=(role,), trace=TraceContext(uid), **settings)


class World:
    """Ports are reserved and steps come up at once, unless `automatic` is off. Steps end when told to."""

    def __init__(self, node=None):
        self.controller = Controller(node or machine())
        self.now = 1000.0
        self.automatic = True
        self.jobs, self.records, self.launches, self.stops = {}, {}, [], []

    def handle(self, event):
        actions = self.controller.handle(event, self.now)
        for record in (action for action in actions if isinstance(action, Record)):
            self.jobs[record.job.name] = record.job
            self.records.setdefault(record.job.name, []).append(msgspec.json.encode(record.transition))
        self._check()
        for action in actions:
            if isinstance(action, Stop):
                self.stops.append(action)
            elif isinstance(action, Launch):
                self.launches += [(action.job.name, action.status.attempt, step) for step in action.steps]
                for step in action.steps if self.automatic else ():
                    self.handle(events.StepUp(action.job.uid, action.status.attempt, step, self.now, 4242))
            elif isinstance(action, ReservePort) and self.automatic:
                self.handle(events.PortReserved(action.uid, action.attempt, 29000))
        return actions

    def submit(self, name, suspended=False, **settings):
        self.handle(events.Submit(make_job(name, **settings), suspended))

    def ask(self, request, name, **settings):
        self.handle(request(self.jobs[name].uid, **settings))

    def exit(self, name, code=0, step=None, stopped=False, at=None):
        status = self.status(name)
        for each in [step] if step else status.live_steps():
            self.handle(events.StepDown(self.jobs[name].uid, status.attempt, each, at or self.now, code, stopped))

    def obey(self, name):
        self.exit(name, 143, stopped=True)

    def advance(self, seconds):
        end = self.now + seconds
        while (due := self.controller.next_wakeup()) is not None and due <= end:
            self.now = max(self.now, due)
            self.handle(events.Tick())
        self.now = end

    def rebuild(self):
        stored = [(job, self.status(name)) for name, job in self.jobs.items()]
        unfinished = [(job, status) for job, status in stored if not status.state.finished]
        self.controller = Controller(self.controller.node, unfinished, self.now)

    def transitions(self, name):
        return [msgspec.json.decode(text, type=Transition) for text in self.records[name]]

    def status(self, name):
        return fold(self.transitions(name))

    def state(self, name):
        return self.status(name).state

    def running(self):
        return {name for name in self.jobs if self.state(name).active}

    def why(self, name):
        return self.controller.explain(self.jobs[name], self.status(name), self.now)

    def spans(self, name):
        return job_spans(self.jobs[name], self.transitions(name), self.now)

    def _check(self):
        statuses = {name: self.status(name) for name in self.jobs}
        plan = tuple(place for status in statuses.values() if status.state.active for place in status.plan)
        cards = [card for place in plan for card in place.cards]
        assert len(cards) == len(set(cards)), "a card is held twice"
        assert total(plan) == self.controller.used
        for name, status in statuses.items():
            if status.state.active:
                assert len(status.plan) == self.jobs[name].replica_count, "a partial gang"
            else:
                assert not status.live_steps(), "a process outside an attempt"
