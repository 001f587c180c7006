"""Watches for the end of the studies that a job or a hook is waiting for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from shunter.api.requests import FollowQuery, JobRef
from shunter.core.control import events
from shunter.daemon.hooks.calls import HookRunner
from shunter.daemon.scheduler import Scheduler
from shunter.daemon.store.store import Store
from shunter.daemon.studies.records import StudyRecords
from shunter.model.errors import NotFoundError
from shunter.model.studies.views import StudyPage, StudyView

_log = logging.getLogger(__name__)

_LONG_POLL_SECONDS = 60

_FollowStudy = Callable[[JobRef, FollowQuery], Awaitable[StudyPage]]


class StudyEndWatch:
    """Calls a study's hooks when it ends, and tells the scheduler, for the jobs that are to run after it.

    It looks at a study's present state, and needs no event of its end. So watching the study again finishes whatever a
    crash or a full disk cut short.
    """

    def __init__(self, store: Store, scheduler: Scheduler, hooks: HookRunner, follow_study: _FollowStudy) -> None:
        self._store, self._scheduler, self._hooks, self._follow_study = store, scheduler, hooks, follow_study
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def watch_prerequisites(self) -> None:
        """Watch every study that a waiting job is to run after."""
        for each in self._scheduler.controller.prerequisites():
            if each.is_study and not each.met:
                self.watch(each.uid)

    def watch(self, uid: str) -> None:
        """Start to wait for the end of a study, unless that is under way."""
        if uid not in self._tasks:
            self._tasks[uid] = asyncio.create_task(self._report_end(uid))

    async def wait_for_hooks_called(self, uid: str) -> None:
        """Return once the hooks of a study that has stopped have been called."""
        self.watch(uid)
        await asyncio.shield(self._tasks[uid])

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _report_end(self, uid: str) -> None:
        """Wait for a study to end, and then call its hooks and tell the scheduler.

        If the study has been deleted, its hooks are removed instead. An error is only logged.
        """
        try:
            study = await self._wait_until_settled(uid)
            if study is None:
                self._hooks.forget(uid)
            elif self._hooks.waiting_kinds(uid) and (template := StudyRecords(self._store).submission(uid).template):
                self._hooks.call(template, study)
            self._scheduler.report(events.PrerequisiteEnded(uid, study.state if study else None))
        except Exception:
            _log.exception("cannot pass on the end of study %s; will try again", uid)
        finally:
            del self._tasks[uid]

    async def _wait_until_settled(self, uid: str) -> StudyView | None:
        """Wait until a study and its trials have ended, and return it. Return None if it is gone."""
        cursor = ""
        while name := self._store.study_name(uid):
            try:
                page = await self._follow_study(JobRef(*name), FollowQuery(cursor, _LONG_POLL_SECONDS))
            except NotFoundError:
                break
            if page.study.settled and page.study.uid == uid:
                return page.study
            cursor = page.cursor
        return None
