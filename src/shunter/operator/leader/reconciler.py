"""Stores each job's record, and then has the job's adapter carry out what the core has decided."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Container, Iterator

from msgspec.structs import replace

from shunter.core.control.actions import Record
from shunter.core.explain.job_views import describe_transition
from shunter.core.explain.not_waiting import explain_state
from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import ApiError
from shunter.kube.record import JobRecord, annotations_of, read_record
from shunter.manifests.k8s import names
from shunter.manifests.k8s.names import ASKED
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.parsing.paths import with_value
from shunter.model import transitions as facts
from shunter.model.state import JobState
from shunter.model.views import Explanation, Reason
from shunter.operator.jobs.interface import JobAdapter, JobKey, OperatorContext, TrackedJob, places_on_lost_nodes
from shunter.operator.leader.tracker import JobTracker
from shunter.operator.logging import log_context

_log = logging.getLogger(__name__)
_NOTEWORTHY = (
    facts.Admitted,
    facts.Reserved,
    facts.QuotaReserved,
    facts.NodeReplaced,
    facts.Evicted,
    facts.FailureSeen,
    facts.Suspended,
    facts.Finished,
)
_EVICTION_WAIT_SECONDS = 10
"""How long admissions wait for an eviction to be stored. One job that cannot be written must not stop all others."""
_EVICTION_POLL_SECONDS = 0.05
_CHECKED_PER_ROUND = 50
_REWRITTEN_PER_ROUND = 10
_MOST_WAITING_REASONS = 5
_TRANSIENT_REASONS = ("BehindOthers", "NearestNode")
"""These reasons come and go with other jobs, so a change in them alone is not worth a write."""


class JobReconciler:
    """Writes to the cluster what the core has decided for each job."""

    def __init__(
        self,
        context: OperatorContext,
        tracker: JobTracker,
        export: Callable[[JobRecord, int], None],
        quiet: Container[str],
        on_stored: Callable[[TrackedJob], None],
    ) -> None:
        """Make a reconciler. `export` is given a record with its number of new transitions.

        Jobs of the `quiet` frameworks have a controller of their own, which emits the Events of their start and end.
        `on_stored` is given each job once its record is stored.
        """
        self._api, self._tracker, self._recorder = context.api, tracker, context.recorder
        self._export, self._quiet, self._on_stored = export, quiet, on_stored
        self._timers: dict[JobKey, asyncio.TimerHandle] = {}
        self._evicted: dict[TrackedJob, float] = {}
        """The jobs whose eviction has yet to be stored, each with the monotonic time until which others wait for it."""
        self.why_writer = WhyWriter(tracker, context.lost_nodes)
        tracker.scheduler.on_eviction = self.note_eviction

    def note_eviction(self, tracked: TrackedJob) -> None:
        """Make admissions wait, for a while, until this job's eviction has been stored."""
        self._evicted.setdefault(tracked, time.monotonic() + _EVICTION_WAIT_SECONDS)

    async def reconcile(self, key: JobKey) -> None:
        """Reconcile one job, or keep an object that was refused from running."""
        tracked, adapter = self._tracker.jobs.get(key), self._tracker.adapters[key.framework]
        trace_id = tracked.job.trace.trace_id if tracked else ""
        with log_context(job=key.name, namespace=key.namespace, framework=key.framework, trace_id=trace_id):
            try:
                if tracked:
                    await self._reconcile(tracked, adapter)
                elif (reason := self._tracker.refused.get(key)) and (manifest := adapter.find(key)):
                    await adapter.hold(manifest, reason)
            except ApiError as error:
                if error.status != 404 or adapter.find(key) is not None:
                    raise

    async def _reconcile(self, tracked: TrackedJob, adapter: JobAdapter) -> None:
        """Update the job's `why`, commit its record, announce what is new, and have the adapter carry it out."""
        if self._would_overtake_an_eviction(tracked):
            self._wake_at(tracked.key, time.time() + _EVICTION_POLL_SECONDS)
            return
        has_new_reason = self.why_writer.update(tracked, time.time())
        record, status, new = tracked.record, tracked.status, list(tracked.uncommitted)
        await self._commit(tracked, adapter, record, len(new))
        self._announce(tracked, record, new)
        if has_new_reason and record.why:
            first = record.why.reasons[0]
            self._recorder.emit(tracked.manifest, first.code, first.message, warning=status.state.has_processes)
        if status.state is JobState.SUSPENDED and tracked.status is status and not tracked.memo.suspended:
            # It is marked as if its user had suspended it, so that it is resumed as any other is.
            await set_suspended(self._api, adapter, tracked, True)
        self._on_stored(tracked)
        self._wake_at(tracked.key, await adapter.carry_out(tracked, status, time.time()))

    async def _commit(self, tracked: TrackedJob, adapter: JobAdapter, record: JobRecord, new: int) -> None:
        """Have the adapter store the record, whose last `new` transitions have not been stored before.

        If the API server refuses it, admissions stop waiting for this job's eviction.
        """

        def annotation() -> str | None:
            wanted = replace(record, memo=tracked.memo.as_stored())
            if annotations_of(tracked.manifest).get(names.RECORD) == (text := wanted.encode()):
                return None
            # One that was read back may be spelt another way, as 30.0 for 30, and a restart is to write nothing.
            return None if not new and read_record(tracked.manifest, record.job.uid) == wanted else text

        try:
            await adapter.commit(tracked, tracked.status, annotation)
        except ApiError as error:
            if error.is_refusal and tracked in self._evicted:
                self._evicted[tracked] = 0
            if error.is_refusal and tracked.key.framework not in self._quiet:
                self._recorder.emit(tracked.manifest, "NotRecorded", f"cannot store its record: {error}", warning=True)
            raise
        del tracked.uncommitted[:new]
        if not _has_transition(tracked.uncommitted, facts.Evicted):
            self._evicted.pop(tracked, None)

    def _announce(self, tracked: TrackedJob, record: JobRecord, committed: list[Record]) -> None:
        """Emit the Events and export the spans of the transitions that have just been committed."""
        for each in committed:
            self._emit_event(tracked, each)
        if committed:
            self._export(record, len(committed))

    def _would_overtake_an_eviction(self, tracked: TrackedJob) -> bool:
        """Tell whether the job may have been admitted to room that, by the stored records, a victim still holds.

        A leader that died between the two writes would leave both jobs running. A victim itself never waits, so no two
        jobs wait for each other.
        """
        if not self._evicted or tracked in self._evicted or not _has_transition(tracked.uncommitted, facts.Admitted):
            return False
        self._evicted = {each: until for each, until in self._evicted.items() if not each.gone}
        return any(time.monotonic() < until and not each.status.stopping for each, until in self._evicted.items())

    def _emit_event(self, tracked: TrackedJob, record: Record) -> None:
        """Log a noteworthy transition, and emit it as an Event unless the job's own controller does."""
        fact = record.transition
        if not isinstance(fact, _NOTEWORTHY):
            return
        reason, message = describe_transition(record.job, record.status, fact)
        _log.info("%s: %s", reason, message)
        if tracked.key.framework in self._quiet:
            started_at_once = isinstance(fact, facts.Admitted) and fact.at - record.before.queued_at < 1
            if started_at_once or isinstance(fact, facts.FailureSeen) or record.status.state is JobState.COMPLETE:
                return
        bad = isinstance(fact, facts.Evicted | facts.FailureSeen) or record.status.state is JobState.FAILED
        self._recorder.emit(tracked.manifest, reason, message, warning=bad)

    def _wake_at(self, key: JobKey, due: float | None) -> None:
        """Replace the job's timer with one for this time, or with none."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if due is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(max(0, due - time.time()), self._on_timer, key)

    def _on_timer(self, key: JobKey) -> None:
        """Forget the job's timer, which has fired, and wake the job."""
        del self._timers[key]
        self._tracker.wake(key)


async def set_suspended(api: Api, adapter: JobAdapter, tracked: TrackedJob, suspended: bool) -> None:
    """Patch the job's objects as `shunter suspend` or `shunter resume` would."""
    has_flag = not suspended and adapter.is_suspended_by_user(tracked)
    flag = with_value({}, TRAINING_KINDS[adapter.kind.kind].suspend_path, False) if has_flag else {}
    for metadata in (member["metadata"] for member in adapter.members(tracked.manifest)):
        marks = {"uid": metadata["uid"], "annotations": {names.SUSPEND: "true" if suspended else None}}
        await api.patch(adapter.kind, metadata["namespace"], metadata["name"], {"metadata": marks, **flag})


class WhyWriter:
    """Keeps the answer to `why` in each waiting job's record, with few writes."""

    def __init__(self, tracker: JobTracker, lost_nodes: Container[str]) -> None:
        self._tracker, self._lost_nodes = tracker, lost_nodes
        self._unchecked: deque[JobKey] = deque()
        self._checked_version = -1

    def update(self, tracked: TrackedJob, now: float) -> bool:
        """Refresh the `why` in the job's record, and return whether the job now waits for another reason.

        It also sets `tracked.reason`.
        """
        record, asked = tracked.record, annotations_of(tracked.manifest).get(ASKED, "")[:64]
        why = self._explain(tracked, now, exact=asked != record.asked)
        changed = _reason_codes(why) != _reason_codes(record.why)
        if changed or asked != record.asked or (why and tracked.uncommitted):
            record = tracked.record = replace(record, why=why, why_at=now if why else 0, asked=asked)
        tracked.reason = (record.why or explain_state(tracked.job, tracked.status)).reasons[0]
        return changed and why is not None

    def outdated(self, now: float) -> Iterator[JobKey]:
        """Yield a few queued jobs whose stored `why` is out of date.

        Each call checks the next few. A new round over all queued jobs begins only if the core has had an event since
        the last one began.
        """
        jobs, version = self._tracker.jobs, self._tracker.scheduler.version
        if not self._unchecked and self._checked_version != version:
            self._checked_version = version
            self._unchecked.extend(key for key, each in jobs.items() if each.status.state is JobState.QUEUED)
        found = 0
        for _ in range(min(_CHECKED_PER_ROUND, len(self._unchecked))):
            tracked = jobs.get(self._unchecked.popleft())
            if tracked and _reason_codes(self._explain(tracked, now)) != _reason_codes(tracked.record.why):
                yield tracked.key
                if (found := found + 1) == _REWRITTEN_PER_ROUND:
                    return

    def _explain(self, tracked: TrackedJob, now: float, *, exact: bool = False) -> Explanation | None:
        """Return why the job is held up, or None if a client can tell it all from the transitions."""
        job, status = tracked.job, tracked.status
        if status.state is JobState.QUEUED:
            why = self._tracker.scheduler.controller.explain(job, status, now, exact=exact)
            if status.waiting_hold and tracked.hold_reasons:
                return replace(why, reasons=(why.reasons[0], *tracked.hold_reasons, *why.reasons[1:]))
            return why
        outlook = "it is given up if that lasts" if status.stopping else "it stays there until Kubernetes evicts it"
        waiting_reasons = [
            Reason("NodeLost", f"{place.step} is on {place.node}, which has stopped answering; {outlook}")
            for place in places_on_lost_nodes(status, self._lost_nodes)
        ]
        if status.state.has_processes and not status.stopping:
            waiting_reasons += tracked.waiting_reasons
        if not waiting_reasons:
            return None
        plain = explain_state(job, status)
        return replace(plain, reasons=(*waiting_reasons[:_MOST_WAITING_REASONS], *plain.reasons))


def _reason_codes(why: Explanation | None) -> tuple[str, ...]:
    """Return the codes of an explanation's reasons, without the fleeting ones unless there are no others."""
    codes = tuple(dict.fromkeys(reason.code for reason in why.reasons)) if why else ()
    return tuple(code for code in codes if code not in _TRANSIENT_REASONS) or codes


def _has_transition(records: list[Record], kind: type[facts.Fact]) -> bool:
    return any(isinstance(each.transition, kind) for each in records)
