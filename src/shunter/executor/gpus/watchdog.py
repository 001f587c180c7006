"""Watches the cards: their health, what others hold of them, and whether each step keeps to its share."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from shunter.core.control import events
from shunter.core.control.stalls import Activity
from shunter.executor.gpus import lineage, nvml
from shunter.executor.gpus.nvml_thread import nvml_thread
from shunter.host import clock
from shunter.model.job import Job
from shunter.model.resources import MIB, Node
from shunter.model.status import JobStatus
from shunter.model.transitions import Failure, FailureKind
from shunter.model.units import format_memory

_log = logging.getLogger(__name__)

_BUSY_SECONDS = 1.0
_IDLE_SECONDS = 5.0
_ANSWER_SECONDS = 2.0
_OVER_SECONDS = 3.0
"""How long a step may be over its share. A shorter peak, such as cuDNN's trial of a large workspace, is let pass."""
_OUTSIDE_STEP = 256 * MIB
_KILLED = 137


class CardReading(Struct, frozen=True):
    """The health and memory use of one GPU."""

    healthy: bool = True
    outside_bytes: int = 0
    """The memory held by processes of no job that was given the card. It is rounded down, and slow to change."""
    used_bytes: int = 0


class _Tenant(NamedTuple):
    """A step on a card. `share` is None if it has the card whole."""

    uid: str
    attempt: int
    step: str
    card: str
    share: int | None
    owner: int | None = None


class _Sample(NamedTuple):
    """What NVML said of one GPU, and where each process on it comes from."""

    usage: nvml.Usage | str | None
    lineages: dict[int, lineage.Lineage | None]


class Watchdog:
    """Polls NVML, publishes each card's reading, and fails the steps that exceed their share of its memory."""

    def __init__(
        self,
        active: Callable[[], list[tuple[Job, JobStatus]]],
        node: Callable[[], Node],
        emit: Callable[[events.StepFailing | events.Stalled], None],
        on_cards: Callable[[dict[str, CardReading]], None],
    ) -> None:
        self._active, self._node, self._emit, self._on_cards = active, node, emit, on_cards
        self.readings: dict[str, CardReading] = {}
        """The latest reading, by card id. A card that NVML does not know has none."""
        self.activity: dict[str, Activity] = {}
        self._reading: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._job_likely = asyncio.Event()
        self._over_since: dict[_Tenant, float] = {}
        self._published: dict[str, tuple[bool, int]] = {}
        self._warned: set[str] = set()

    async def run(self) -> None:
        """Take readings until cancelled, or until it is plain that there is no real card."""
        try:
            while not nvml_thread().has_found_nothing:
                # A job that ends during a reading hides what it leaves behind, so one more follows soon.
                was_busy = bool(self._tenants())
                self._job_likely.clear()
                await self._take_reading()
                if not (was_busy or self._tenants()):
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._job_likely.wait(), _IDLE_SECONDS - _BUSY_SECONDS)
                await asyncio.sleep(_BUSY_SECONDS)
        finally:
            if self._reading:
                self._reading.cancel()

    async def refresh(self) -> None:
        """Take one reading now, and wake `run` from its idle wait, since a job may be about to start.

        It waits only briefly for the driver. Until the driver answers, the last reading stands.
        """
        await self._take_reading()
        self._job_likely.set()

    async def _take_reading(self) -> None:
        """Start a reading of all cards, and wait briefly for it. If an earlier one hangs, start no other."""
        if self._reading and not self._reading.done() and not await self._wait_for_reading(self._reading):
            return
        # One that was under way may be older than what the caller has just done, so it does not count.
        if self._reading is None or self._reading.done():
            devices = {card.id: device for card in self._node().cards if (device := nvml_thread().find(card.id))}
            if not devices:
                self._publish({})
                return
            self._wait_until = time.monotonic() + _ANSWER_SECONDS
            self._reading = asyncio.create_task(self._read(devices))
        await self._wait_for_reading(self._reading)

    async def _wait_for_reading(self, reading: asyncio.Task[None]) -> bool:
        """Wait for the reading until its time is up, and return whether it is done."""
        await asyncio.wait([reading], timeout=max(0, self._wait_until - time.monotonic()))
        if not reading.done():
            self._warn_once("the NVIDIA driver is not answering; until it does, no share is enforced")
        return reading.done()

    async def _read(self, devices: dict[str, nvml.Device]) -> None:
        """Sample the cards on NVML's thread, and act on the samples."""
        try:
            tenants = self._tenants()
            samples = await asyncio.wrap_future(nvml_thread().submit(lambda: _sample_cards(devices)))
            self._process_samples(samples, tenants | self._tenants())
        except Exception:
            _log.exception("could not read the cards")

    def _process_samples(self, samples: dict[str, _Sample], tenants: set[_Tenant]) -> None:
        """Update each card's reading and activity, publish them, and enforce the shares."""
        readings, held = {}, dict[_Tenant, int]()
        for card, (usage, lineages) in samples.items():
            last = self.readings.get(card, CardReading())
            busy = usage.busy_percent if isinstance(usage, nvml.Usage) else None
            self.activity[card] = self.activity.get(card, Activity()).after_reading(busy, clock.now())
            if isinstance(usage, str):
                if last.healthy:
                    _log.warning("card %s is unhealthy: %s", card, usage)
                readings[card] = CardReading(healthy=False)
            elif usage is not None:
                on_card = [tenant for tenant in tenants if tenant.card == card]
                ours, outside = self._attribute_memory(usage, lineages, on_card, last.outside_bytes)
                readings[card] = CardReading(True, _round_outside_bytes(outside, last.outside_bytes), usage.used_bytes)
                held |= ours
                self._warn_wrong_gpu(card, lineages)
        self._publish(readings)
        self._enforce_shares(held)

    def _attribute_memory(
        self, usage: nvml.Usage, lineages: dict[int, lineage.Lineage | None], tenants: list[_Tenant], last_outside: int
    ) -> tuple[dict[_Tenant, int], int]:
        """Return the memory that each step is known to hold of the card, and what other processes hold.

        Where NVML's pids cannot all be traced, the outside memory is not allowed to rise above `last_outside`, the
        previous figure, while the card has steps.
        """
        by_pid = usage.by_pid or {}
        known = [(each, by_pid[pid]) for pid, each in lineages.items() if each]
        held = {it: sum(used for each, used in known if each.belongs_to(*it[:3], it.owner)) for it in tenants}
        rest = max(0, usage.used_bytes - sum(held.values()))
        has_unknown_pids = None in lineages.values()
        if by_pid and lineage.on_host():
            # An unknown pid here has only just exited, and may have been ours.
            return held, min(rest, last_outside) if has_unknown_pids and tenants else rest
        # Some drivers show a container its own processes, some the host's pids, and some nothing.
        if not tenants or (not has_unknown_pids and all(held.values())):
            return held, rest
        if has_unknown_pids or rest >= last_outside + _OUTSIDE_STEP:
            self._warn_once(
                "NVML does not tell which process here holds a card's memory, as in a container or under WSL; "
                "where it does not, shares are not enforced, and outside memory is measured only between jobs"
            )
        return {} if has_unknown_pids else held, min(rest, last_outside)

    def _warn_wrong_gpu(self, card: str, lineages: dict[int, lineage.Lineage | None]) -> None:
        """Warn each job that has a process on this card and was not given it, as by its own CUDA_VISIBLE_DEVICES."""
        of_jobs = {each for each in lineages.values() if each and (each.supervised_as or each.mark)}
        for job, status in self._active() if of_jobs else ():
            if any(card in place.cards for place in status.plan):
                continue
            for step in status.live_steps():
                if any(each.belongs_to(job.uid, status.attempt, step, job.owner) for each in of_jobs):
                    message = (
                        f"{step} is using GPU {self._card_label(card)}, which it was not given; "
                        "leave CUDA_VISIBLE_DEVICES as Shunter sets it"
                    )
                    self._emit(events.Stalled(job.uid, status.attempt, FailureKind.WRONG_GPU, message))

    def _enforce_shares(self, held: dict[_Tenant, int]) -> None:
        """Fail each running step that has held more than its share for some seconds."""
        now = time.monotonic()
        over = {tenant: used for tenant, used in held.items() if tenant.share is not None and used > tenant.share}
        self._over_since = {tenant: self._over_since.get(tenant, now) for tenant in over}
        for tenant, used in over.items():
            if now - self._over_since[tenant] >= _OVER_SECONDS and self._is_running(tenant):
                failure = Failure(FailureKind.OVER_SHARE, self._over_share_message(tenant, used), tenant.step, _KILLED)
                self._emit(events.StepFailing(tenant.uid, tenant.attempt, tenant.step, clock.now(), failure))

    def _over_share_message(self, tenant: _Tenant, used: int) -> str:
        share = tenant.share or 0
        amount = format_memory(used)
        if amount == format_memory(share):
            amount = f"{-(-used // MIB)}Mi"
        usage = f"{tenant.step} used {amount} of GPU {self._card_label(tenant.card)}"
        return f"{usage}, over its share of {format_memory(share)}; ask for more with --gpu-memory"

    def _card_label(self, card_id: str) -> str:
        """Return the number by which users know the card."""
        places = {card.id: str(place) for place, card in enumerate(self._node().cards)}
        return card_id if card_id.isdecimal() else places.get(card_id, card_id)

    def _publish(self, readings: dict[str, CardReading]) -> None:
        """Keep the readings, and pass them to `on_cards` if a card's health or outside memory has changed."""

        def summary(of: dict[str, CardReading]) -> dict[str, tuple[bool, int]]:
            states = {card: (reading.healthy, reading.outside_bytes) for card, reading in of.items()}
            return {card: state for card, state in states.items() if state != (True, 0)}

        self.readings = readings
        if summary(readings) != self._published:
            self._on_cards(readings)
            self._published = summary(readings)

    def _tenants(self) -> set[_Tenant]:
        """Return each pair of an active step and a card that it was given."""
        return {
            _Tenant(job.uid, status.attempt, place.step, card, share, job.owner)
            for job, status in self._active()
            for place in status.plan
            for card, share in itertools.zip_longest(place.cards, place.card_bytes or ())
        }

    def _is_running(self, tenant: _Tenant) -> bool:
        """Tell whether the tenant's step still runs, and is not being stopped."""
        return any(
            (job.uid, status.attempt) == tenant[:2] and not status.stopping and tenant.step in status.live_steps()
            for job, status in self._active()
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message)


def _sample_cards(devices: dict[str, nvml.Device]) -> dict[str, _Sample]:
    """Read each card's usage, and trace its processes to their steps. This runs on NVML's thread."""
    usages = {card: nvml.read_usage(device) for card, device in devices.items()}
    pids = {card: usage.by_pid or {} if isinstance(usage, nvml.Usage) else {} for card, usage in usages.items()}
    lineages = {pid: lineage.trace_pid(pid) for pid in set[int]().union(*pids.values())}
    return {card: _Sample(usage, {pid: lineages[pid] for pid in pids[card]}) for card, usage in usages.items()}


def _round_outside_bytes(outside: int, last: int) -> int:
    """Round outside memory down to a multiple of 256 MiB, or keep the last value if it is only a little lower."""
    return last if last - _OUTSIDE_STEP // 2 < outside < last else outside - outside % _OUTSIDE_STEP
