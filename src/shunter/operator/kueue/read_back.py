"""Passes on what administrators and check controllers have set in a Workload. Nothing else in it is ever read."""

from shunter.core.control import events
from shunter.manifests.integrations.pods import why_not_stoppable
from shunter.manifests.kueue import check_states
from shunter.manifests.kueue.workloads import reservation_message
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.state import JobState
from shunter.model.transitions import Intent
from shunter.operator.jobs.interface import OperatorContext, TrackedJob
from shunter.operator.jobs.memo import PriorityEdit
from shunter.operator.kueue.stored_workloads import Settings, StoredWorkload
from shunter.operator.leader.reconciler import set_suspended
from shunter.operator.leader.tracker import JobTracker


class ReadBack:
    """Turns edits of `spec.active` and `spec.priority`, and the states of checks, into changes to the job."""

    def __init__(self, context: OperatorContext, tracker: JobTracker) -> None:
        self._api, self._recorder, self._tracker = context.api, context.recorder, tracker

    def settings_of(self, tracked: TrackedJob) -> Settings:
        """Return `spec.active` and `spec.priority` as they follow from the job."""
        status = tracked.status
        is_suspended = status.state is JobState.SUSPENDED or status.intent is Intent.SUSPEND
        return Settings(not is_suspended, tracked.job.priority)

    async def pass_on(self, tracked: TrackedJob, stored: StoredWorkload) -> bool:
        """Pass on what is new in the Workload, and return whether anything is.

        The Workload must then not be written until the job has changed, or the edit would be undone.
        """
        if stored.written is None or stored.job_uid != tracked.job.uid or tracked.status.state.finished:
            return False
        is_edited = await self._pass_on_settings(tracked, stored.settings, stored.written)
        return self._pass_on_checks(tracked, stored) or is_edited

    async def _pass_on_settings(self, tracked: TrackedJob, asked: Settings, written: Settings) -> bool:
        """Suspend, resume or reprioritize the job, where the Workload differs from what was last written to it."""
        present, is_edited = self.settings_of(tracked), False
        job, taken = tracked.workload.job if tracked.workload else None, tracked.memo.priority
        # An edit that the job has overtaken is remembered until the Workload is rewritten, or it would be taken twice.
        if job and taken and not taken.applies_to(job) and written.priority == present.priority:
            taken = tracked.memo.priority = None
        if job and asked.priority not in (written.priority, present.priority, taken and taken.priority):
            tracked.memo.priority, is_edited = PriorityEdit(asked.priority, job.priority, job.priority_class), True
            self._tracker.recount_job(tracked.key)
        is_ending = tracked.status.intent in (Intent.CANCEL, Intent.COMPLETE)
        if asked.active not in (written.active, present.active) and not is_ending:
            if not asked.active and tracked.status.state.holds_room and (why := why_not_stoppable(tracked.manifest)):
                message = f"its Workload's spec.active is set back to true, since it {why}"
                self._recorder.emit(tracked.manifest, "NotSuspended", message, warning=True)
                return is_edited
            await set_suspended(self._api, self._tracker.adapters[tracked.key.framework], tracked, not asked.active)
            self._tracker.wake(tracked.key)
            # One that is being deleted stays suspended.
            is_edited |= "deletionTimestamp" not in tracked.manifest["metadata"]
        return is_edited

    def _pass_on_checks(self, tracked: TrackedJob, stored: StoredWorkload) -> bool:
        """Tell the core if a check has failed, or all are Ready. States set for an earlier hold are ignored."""
        status, uid = tracked.status, tracked.job.uid
        if not (status.hold and status.hold.checks) or stored.reservation != reservation_message(status):
            return False
        entries = [each for each in stored.checks if each["name"] in status.hold.checks]
        ready = {each["name"] for each in entries if each.get("state") == check_states.READY}
        if failure := check_states.failure_among(entries):
            self._tracker.scheduler.apply(events.CheckFailed(uid, status.holds, *failure))
        elif status.awaits_checks and ready == set(status.hold.checks):
            try:
                updates = check_states.read_updates(entries, tracked.templates())
                self._tracker.scheduler.apply(events.ChecksReady(uid, status.holds, updates))
            except ManifestError as error:
                self._tracker.scheduler.apply(events.CheckFailed(uid, status.holds, str(error), None))
        return tracked.status is not status
