"""Finds out how the prerequisites of jobs and studies have ended.

The core passes on the end of a job that it holds. This covers the rest: studies, and jobs that ended or were deleted
before their dependents came, or while no leader watched.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from shunter.core.control import events
from shunter.kube.api.async_client import Api
from shunter.kube.record import read_record, uid_of
from shunter.manifests.k8s.settings import STUDY_FRAMEWORK, Reference, references_of
from shunter.manifests.katib.experiment_status import listed_view
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.katib.study import read_stored_study
from shunter.model.errors import ShunterError
from shunter.model.state import JobState
from shunter.model.transitions import Prerequisite
from shunter.model.workloads import Object
from shunter.operator.jobs.interface import JobKey
from shunter.operator.leader.tracker import JobTracker

POLL_SECONDS = 1
_FETCH_SECONDS = 2


class PrerequisiteWatch:
    """Looks up prerequisites: among the tracked jobs, and otherwise at the API server, since a cache may lag."""

    def __init__(self, api: Api, tracker: JobTracker) -> None:
        self._api, self._tracker = api, tracker
        self._fetched: dict[tuple[str, Reference], JobState | None] = {}
        """The states that were fetched lately, since many jobs may wait for one study."""

    async def run(self) -> None:
        """Tell the core, every second, of the ended prerequisites that jobs still wait for."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for tracked in [each for each in self._tracker.jobs.values() if each.status.awaited]:
                if not tracked.status.state.finished:
                    async for prerequisite, state in self.ends(tracked.manifest, tracked.status.awaited):
                        with contextlib.suppress(ShunterError):
                            self._tracker.scheduler.apply(events.PrerequisiteEnded(prerequisite.uid, state))

    async def ends(
        self, manifest: Object, awaited: Iterable[Prerequisite]
    ) -> AsyncIterator[tuple[Prerequisite, JobState | None]]:
        """Yield each of an object's awaited prerequisites that has ended, with its state, or None if it is gone."""
        references = {each.uid: each for each in references_of(manifest)}
        for each in awaited:
            if reference := references.get(each.uid):
                with contextlib.suppress(ShunterError):
                    state = await self._state_of(manifest["metadata"]["namespace"], reference)
                    if state is None or state.finished:
                        yield each, state

    async def _state_of(self, namespace: str, reference: Reference) -> JobState | None:
        """Return the state of a job or a study, or None if it is gone."""
        tracked = self._tracker.jobs.get(JobKey(reference.framework, namespace, reference.name))
        if tracked and tracked.job.uid == reference.uid:
            return tracked.status.state
        if (key := (namespace, reference)) not in self._fetched:
            self._fetched[key] = await self._fetch_state(namespace, reference)
            asyncio.get_running_loop().call_later(_FETCH_SECONDS, self._fetched.pop, key, None)
        return self._fetched[key]

    async def _fetch_state(self, namespace: str, reference: Reference) -> JobState | None:
        """Ask the API server for the state. A study counts as running until its last trial has ended too."""
        adapter = self._tracker.adapters.get(reference.framework)
        kind = EXPERIMENT if reference.framework == STUDY_FRAMEWORK else adapter.kind if adapter else None
        found = await self._api.get(kind, namespace, reference.name) if kind else None
        if found is None or uid_of(found) != reference.uid:
            return None
        if kind == EXPERIMENT:
            study = listed_view(found, read_stored_study(found))
            return study.state if study.settled else JobState.RUNNING
        record = read_record(found)
        return record.status().state if record else JobState.QUEUED
