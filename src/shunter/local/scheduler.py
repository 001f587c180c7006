"""Drives the Controller: commits what it decides, then carries that out.

`apply` is synchronous and runs on the event loop, so there is one writer and no lock. Nothing is started
before the decision to start it is on disk, and nothing is acknowledged before it is.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from shunter.control import events
from shunter.control.actions import Action, Launch, Record, ReservePort, Stop
from shunter.control.controller import Controller
from shunter.local.home import Home
from shunter.local.orders import Orders
from shunter.local.ports import free_port
from shunter.local.runner import Runner, StepKey
from shunter.local.store import Store
from shunter.model.errors import ShunterError
from shunter.model.resources import Node
from shunter.model.submission import Submission

_log = logging.getLogger(__name__)

_RECOVER_AFTER_SECONDS = 1.0
_LONGEST_SLEEP_SECONDS = 30.0
"""Timers run on the monotonic clock and deadlines are wall time, so a long sleep is taken in parts."""


class Scheduler:
    def __init__(self, home: Home, store: Store, node: Node, on_record: Callable[[Record], None]) -> None:
        self._home = home
        self._store = store
        self._on_record = on_record
        self._loop = asyncio.get_running_loop()
        self._runner = Runner(home, self._apply_or_log)
        self._alarm: asyncio.TimerHandle | None = None
        self._recovery: asyncio.TimerHandle | None = None
        self.controller = self._restore(node)

    def recover(self) -> None:
        """Catch up with what the supervisors did unobserved, in the order in which it happened."""
        self._recovery = None
        missed = [
            event
            for job, status in self.controller.active()
            for step in status.live_steps()
            for event in self._runner.adopt(StepKey(job.uid, status.attempt, step))
        ]
        for event in (*sorted(missed, key=lambda event: event.at), events.Recover()):
            self._apply_or_log(event)

    def apply(self, event: events.Event, submission: Submission | None = None) -> None:
        """Raises if the event is refused or cannot be stored; either way nothing has changed."""
        try:
            actions = self.controller.handle(event, time.time())
        except ShunterError:
            raise
        except Exception:
            self._start_over()
            raise
        records = [action for action in actions if isinstance(action, Record)]
        try:
            if records:
                self._store.commit(records, submission)
        except Exception:
            self._start_over()
            raise
        self._set_alarm()
        for record in records:
            self._on_record(record)
        for action in actions:
            self._carry_out(action)

    def close(self) -> None:
        self._runner.close()
        for timer in filter(None, (self._alarm, self._recovery)):
            timer.cancel()

    def _carry_out(self, action: Action) -> None:
        match action:
            case ReservePort():
                self._loop.call_soon(self._reserve_port, action)
            case Launch(job, status):
                orders = Orders(self._home, self.controller.node, action, self._store.submission(job.uid))
                for step in action.steps:
                    self._runner.start(StepKey(job.uid, status.attempt, step), orders)
            case Stop():
                self._runner.stop(action)

    def _reserve_port(self, request: ReservePort) -> None:
        port = free_port({status.port for _, status in self.controller.active()})
        self._apply_or_log(events.PortReserved(request.uid, request.attempt, port))

    def _apply_or_log(self, event: events.Event) -> None:
        # After a failed commit, going on would put later events before the lost one. `recover` replays them.
        if self._recovery is not None:
            return
        try:
            self.apply(event)
        except Exception:
            _log.exception("could not apply %s; trying again shortly", type(event).__name__)
            self._start_over()

    def _start_over(self) -> None:
        """The Controller may be ahead of the store, so build it again from there."""
        if self._recovery is None:
            self._recovery = self._loop.call_later(_RECOVER_AFTER_SECONDS, self.recover)
        self.controller = self._restore(self.controller.node)

    def _restore(self, node: Node) -> Controller:
        jobs = [(job, status) for job, status, *_ in self._store.unclosed() if not status.state.finished]
        return Controller(node, jobs, time.time())

    def _set_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if (due := self.controller.next_wakeup()) is not None:
            delay = min(due - time.time(), _LONGEST_SLEEP_SECONDS)
            self._alarm = self._loop.call_later(delay, self._apply_or_log, events.Tick())
