"""Notices running jobs that have gone silent, or leave their cards idle."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from shunter.core.control.stalls import Activity, StallEvent, check_idleness, check_silence
from shunter.daemon.scheduler import Scheduler
from shunter.executor.job_handle import JobHandle
from shunter.host import clock
from shunter.host.home import Home
from shunter.model.job import Job, StallLimits
from shunter.model.state import JobState
from shunter.model.status import JobStatus

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class StallWatch:
    """Checks each running job once a second, and tells the scheduler when it stalls or revives."""

    def __init__(
        self, home: Home, scheduler: Scheduler, activity: Mapping[str, Activity], defaults: Callable[[], StallLimits]
    ) -> None:
        self._home, self._scheduler, self._activity, self._defaults = home, scheduler, activity, defaults
        self.job_changed = asyncio.Event()

    async def run(self) -> None:
        """Check the admitted jobs once a second, and sleep while there is none."""
        while True:
            self.job_changed.clear()
            if not self._scheduler.controller.admitted_jobs():
                await self.job_changed.wait()
            await asyncio.sleep(_POLL_SECONDS)
            if clock.corrected_frame():
                continue  # The clock has jumped, and files' times mislead until the scheduler has allowed for that.
            try:
                for job, status in self._scheduler.controller.admitted_jobs():
                    for event in self.check_job(job, status, clock.now()):
                        self._scheduler.report(event)
            except Exception:
                _log.exception("could not look for stalled jobs")

    def check_job(self, job: Job, status: JobStatus, now: float) -> Iterator[StallEvent]:
        """Yield an event for each way in which a running job has newly stalled or revived."""
        if status.state is JobState.RUNNING and not status.stopping:
            defaults, last_output = self._defaults(), partial(self._last_output_time, job, status, now)
            yield from check_silence(job, status, defaults, now, last_output, clock.frame().disturbed_at)
            places = {card.id: str(place) for place, card in enumerate(self._scheduler.node.cards)}
            held = (card for place in status.held() for card in place.cards)
            cards = {places.get(card, card): self._activity.get(card, Activity()) for card in held}
            yield from check_idleness(job, status, defaults, now, cards)

    def _last_output_time(self, job: Job, status: JobStatus, now: float) -> float:
        """Return when the job last printed or reported anything.

        It goes by the files' times, so that it counts while no daemon runs. Times in the future, which a jump of the
        clock leaves, are ignored.
        """
        handle = JobHandle(self._home.of(job.owner), job.uid)
        times = [status.launched_at, *handle.output_times(status.attempt, status.steps)]
        return max((at for at in times if at <= now + 2 * _POLL_SECONDS), default=now)
