"""Reconciles one trial, from when its Trial exists until its end is stored and its job holds no room."""

import hashlib
import time
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from msgspec import json
from msgspec.structs import replace

from shunter.core.tuning.events import Event, JobEnded, JobSubmitted, TrialSeen
from shunter.core.tuning.progress import DesiredState, Progress
from shunter.kube.pods import containers
from shunter.kube.pods.cache import has_ended
from shunter.kube.pods.disruptions import Disruption, overuse_of
from shunter.kube.pods.status import describe_failure, exit_code_of, is_live, is_terminating, phase_of
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.katib.injection import is_injected, is_primary
from shunter.manifests.katib.template import TrialTemplate, render
from shunter.model.errors import InvalidInputError, NotFoundError
from shunter.model.state import JobState
from shunter.model.studies.study import COLLECTOR_PATIENCE_SECONDS
from shunter.model.studies.trials import Point, Trial, TrialState
from shunter.model.views import Reason
from shunter.model.workloads import Object
from shunter.operator.studies.context import StudyContext
from shunter.operator.studies.job_kinds import JobKind, StalledError
from shunter.operator.studies.trial.completion import GRACE_SECONDS, DisruptedPods, Ending, PodCompletionWatch
from shunter.operator.studies.trial.cursor import Cursor, Rerun
from shunter.operator.studies.trial.job import TrialJob
from shunter.operator.studies.trial.logs import TrialLogs
from shunter.operator.studies.trial.store import TrialStore
from shunter.operator.studies.validation import StoredTrial
from shunter.telemetry.study_spans import trial_context

_LOOK_SECONDS, _POLL_SECONDS = 0.5, 3.0
"""How often to look for what no watch tells: the first while a trial ends, and the second while it waits."""
_CACHE_SECONDS = 3.0
"""How far the cache of pods may lag behind that of jobs."""
_OWNER_LOOKUP_SECONDS = 600.0
"""How long a new leader may take to find the owners of a namespace's pods."""
_FIRST_RERUN_SECONDS, _LONGEST_RERUN_SECONDS = 1, 300
_REMEMBERED_BATCHES = _REMEMBERED_RERUNS = 8
_RECENT_POINTS, _LONGEST_RECENT_TEXT = 1000, 4096
_READ_BY_THE_SIDECAR = ("File", "TensorFlowEvent", "PrometheusMetric", "Custom")


class Parent(Protocol):
    """What a trial's reconciler needs of its Experiment's."""

    progress: Progress
    template: TrialTemplate
    kind: JobKind

    @property
    def is_forced(self) -> bool:
        """Whether the Experiment was cancelled with no grace period."""

    def desired_state(self, trial: Trial) -> DesiredState:
        """Return whether a trial's job should run, be suspended or be cancelled."""

    def wake(self) -> None:
        """Queue a reconcile of the Experiment."""


class TrialReconciler:
    """Creates one trial's job, reads its metrics, tells `Progress` how it goes, and writes the Trial's status."""

    def __init__(self, context: StudyContext, parent: Parent, stored: StoredTrial) -> None:
        self._context, self._parent, self._template = context, parent, parent.template
        study, container = parent.progress.study, parent.template.primary_container
        self.uid: str = stored.head["metadata"]["uid"]
        self.number, self.name = stored.trial.number, stored.trial.name
        self._cursor = Cursor.decode(stored.trial.cursor)
        self.job = TrialJob(context.api, context.kinds, parent.kind, parent.template, stored.head, self._cursor)
        self.store = TrialStore(context.api, study, stored)
        self._logs = TrialLogs(context.api, study, container, self._cursor, self._add_points, self.wake)
        self._completion = PodCompletionWatch(
            container, GRACE_SECONDS if parent.kind.is_known else COLLECTOR_PATIENCE_SECONDS
        )
        self._disrupted = DisruptedPods()
        self.stall: Reason | None = None
        self.may_have_a_job = True
        self.done = False
        self._ending: Ending | None = None
        self._ending_since = self._refused_since = self._next_try = 0.0
        self._waits_for = ""
        self._recent = deque[Point](maxlen=_RECENT_POINTS)

    @property
    def trial(self) -> Trial:
        """The trial as it stands now, which may be ahead of what is stored."""
        return self._parent.progress.trials.get(self.number, self.store.trial)

    @property
    def pods(self) -> dict[str, Object]:
        """The trial's pods, by uid."""
        return self._context.pods.of(self.uid)

    @property
    def knows_its_pods(self) -> bool:
        """Whether the owners of the namespace's pods have all been looked up, so that `pods` lacks no cached pod."""
        return self._context.pods.is_complete(self._parent.progress.study.namespace)

    @property
    def is_training(self) -> bool:
        """Whether the trial's training has yet to end or be stopped."""
        primaries, container = self._primary_pods().values(), self._template.primary_container
        is_over = bool(primaries) and all(containers.is_over(pod, container) for pod in primaries)
        return not (is_over or self._ending or self.trial.stop or self.trial.state.finished)

    def wake(self) -> None:
        """Queue a reconcile of this trial."""
        self._context.wake_trial(self.uid)

    def abandon(self) -> None:
        """Stop reconciling the trial and reading its logs, and leave its job as it is."""
        self.done = True
        self._logs.abandon()
        self._context.pods.jobs.pop((self._parent.progress.study.namespace, self._cursor.job), None)

    async def report(self, points: list[Point]) -> None:
        """Take points that came over gRPC, and return once they are stored. A batch that is sent again counts once."""
        if self.done or self.trial.state.finished:
            raise NotFoundError(f"the trial {self.name!r} has ended, and takes no more metrics")
        self._completion.reported_at = time.time()
        if points and (digest := hashlib.sha256(json.encode(points)).hexdigest()[:12]) not in self._cursor.batches:
            self._cursor.batches = [*self._cursor.batches, digest][-_REMEMBERED_BATCHES:]
            # Mark the points that the sidecar has read, so that those which the code itself reports take precedence.
            was_written = self._parent.progress.study.collector.kind in _READ_BY_THE_SIDECAR
            self._add_points([replace(each, source="collector") for each in points] if was_written else points)
        self.wake()
        await self.store.next_write()

    def recent_points(self) -> list[Point]:
        """Return the points that this leader has seen lately, and the latest value of each other metric."""
        recent = {point.name for point in self._recent}
        latest = (Point(name, each.latest, each.time) for name, each in self.trial.metrics.items())
        return [*(point for point in latest if point.name not in recent), *self._recent]

    async def reconcile(self) -> float | None:
        """Move the trial on, store its status, and clean up its job once it has ended.

        Return the seconds until the next reconcile is needed even if nothing changes, or None.
        """
        before, pause = (self.trial.state, self.stall), None
        try:
            if not self.trial.state.finished:
                pause = await self._advance(time.time())
        finally:
            if before != (self.trial.state, self.stall):
                self._parent.wake()
            due = None if self.done else await self._write_status()
        if self.store.trial.state.finished and not self.done:
            self.done = await self._clean_up(time.time()) or self.done  # It may have been abandoned meanwhile.
            return None if self.done else _LOOK_SECONDS
        return min(filter(None, (pause, due)), default=None)

    async def _clean_up(self, now: float) -> bool:
        """Stop or delete an ended trial's job, and return whether nothing is left to do.

        A cancelled trial lasts as long as its pods, since `--force` may yet cut their grace period short.
        """
        force = self._parent.is_forced
        await self.job.refresh()
        is_tidy = await self.job.clean_up(now, force)
        left = [pod for pod in self.pods.values() if is_live(pod, now)]
        for metadata in (pod["metadata"] for pod in left if force):
            if metadata.get("deletionGracePeriodSeconds", 0) > 1:
                place = metadata["namespace"], metadata["name"]
                await self._context.api.delete(POD, *place, uid=metadata["uid"], grace_seconds=1)
        return is_tidy and (not left or self.trial.state is not TrialState.CANCELLED or self.job.is_overdue(now))

    async def _write_status(self) -> float | None:
        """Write the Trial's status with its cursor, or return the seconds until that write is due."""
        trial, had_ended = self.trial, self.store.trial.state.finished
        if not trial.state.finished:
            cursor = self._cursor.encode() if self._cursor.job or self._cursor.reruns else ""
            trial = replace(trial, message=self._waits_for, cursor=cursor)
        due = await self.store.write_if_due(trial)
        if trial.state.finished and not had_ended:
            self._context.metrics.trial_ended(trial.state)
            self._parent.wake()
        return due

    async def _advance(self, now: float) -> float | None:
        """Create, follow or end an unfinished trial's job, and return the seconds until the next look, if any."""
        await self.job.refresh(thoroughly=self.may_have_a_job)
        self.may_have_a_job = False
        if not (self._ending or self._cursor.job) and (pause := await self._start_job(now)):
            return pause
        if self.done:
            return None
        if self._cursor.job:
            self._context.pods.note_job(self._parent.progress.study.namespace, self._cursor.job, self.uid)
            self._disrupted.record(self.pods)
            if self.job.manifest and self._parent.kind.api == POD:  # Its watch may be ahead of that of all pods.
                self._disrupted.record({self._cursor.job: self.job.manifest})
            self._ending = self._ending or self._find_ending(now)
        if self._ending:
            return self._finish(self._ending, now)
        return await self._follow_job(now) if self._cursor.job else None

    async def _start_job(self, now: float) -> float | None:
        """Create the trial's job if the study wants it to run, and return the seconds to wait if it cannot be yet."""
        progress, desired = self._parent.progress, self._parent.desired_state(self.trial)
        if self._cursor.reruns and (pause := await self._delete_previous_job(now)):
            return pause
        if self.trial.started_at is not None and not self._cursor.reruns:
            self._ending = Ending(JobState.CANCELLED, f"its {self._template.kind} was deleted")
        elif desired == "cancel":
            self._ending = self._cancelled_ending()
        else:
            self._handle(TrialSeen(self.number, JobState.SUSPENDED if desired == "suspend" else JobState.QUEUED), now)
        if self._ending or desired != "run":
            self.stall, self._waits_for = None, ""
            return None
        if now < self._next_try:
            return self._next_try - now
        try:
            await self.job.create(render(self._template, progress.study, self.trial), trial_context(progress.study))
            self.stall, self._waits_for = None, ""
        except InvalidInputError as error:
            self._fail_as_refused(str(error))
        except StalledError as error:
            pause = min(max(_LOOK_SECONDS, (now - self.trial.created_at) / 4), 10 * _POLL_SECONDS)
            self.stall, self._waits_for, self._next_try = error.reason, str(error), now + pause
            self.may_have_a_job = True
            return pause
        return None

    def _prepare_rerun(self, disruptions: list[Disruption], now: float) -> None:
        """Give up a job whose pod the cluster ended, and queue the trial for a new one.

        The job's own controller will not start another pod.
        """
        nodes = tuple(sorted({each.node for each in disruptions if each.node}))
        rerun = Rerun(self._cursor.job, now, max(self.trial.attempt, 1), nodes, f"its pod {disruptions[0].words}")
        self._context.pods.jobs.pop((self._parent.progress.study.namespace, self._cursor.job), None)
        self._cursor.reruns = [*self._cursor.reruns, rerun][-_REMEMBERED_RERUNS:]
        self.job.give_up()
        self._disrupted, self._ending, self._ending_since = DisruptedPods(self.pods), None, 0
        self._completion.since, self._completion.reported_at = None, 0
        self._handle(TrialSeen(self.number, JobState.QUEUED), now)

    async def _delete_previous_job(self, now: float) -> float | None:
        """Delete the job that was given up, and return how long to wait before looking again, if at all."""
        last = self._cursor.reruns[-1]
        self._waits_for = f"{last.cause}, so it runs again"
        # Until that is stored, a new leader would take the deletion for somebody's wish to end the trial.
        if Cursor.decode(self.store.trial.cursor).reruns[-1:] != [last] or not await self.job.delete_previous():
            return _LOOK_SECONDS
        if self._parent.desired_state(self.trial) != "run":
            return None
        if any(not is_terminating(pod) or is_live(pod, now) for pod in self.pods.values()):
            return _LOOK_SECONDS
        due = last.at + min(_FIRST_RERUN_SECONDS * 3 ** (len(self._cursor.reruns) - 1), _LONGEST_RERUN_SECONDS)
        return due - now if now < due else None

    def _find_ending(self, now: float) -> Ending | None:
        """Return the trial's outcome by its job, its pods or its study's cancel, or None while it goes on.

        It also tells `Progress` of a job that has started or run, so that the trial counts as started.
        """
        ending, primaries = self.job.ending(), self._primary_pods().values()
        if ending is None or ending.outcome is JobState.FAILED:
            by_pods = None if self.job.is_interrupted else self._completion.ending(primaries, self.pods.values(), now)
            ending = (
                by_pods if ending is None or (by_pods and self._completion.has_failed_collector(primaries)) else ending
            )
        if ending is None and self._parent.desired_state(self.trial) == "cancel":
            # A trial that has just started must not be taken for one that never has.
            self._handle(TrialSeen(self.number, self.job.current_state()[0]), now)
            return self._cancelled_ending() if self._parent.desired_state(self.trial) == "cancel" else None
        if ending and ending.outcome is not JobState.CANCELLED:
            self._handle(TrialSeen(self.number, JobState.RUNNING, 1), now)
            self._handle(JobSubmitted(), now)
        return ending

    async def _follow_job(self, now: float) -> float | None:
        """Pass on the state of a job that goes on, follow its logs, and suspend or resume it with its study.

        Return the seconds until the next look, if no watch would tell of a change.
        """
        state, attempt, self._waits_for = self.job.current_state()
        primaries, self.stall = self._primary_pods(), self.job.refusal
        if self.stall and self.stall.code == "InvalidManifest":
            # Fail it, as the webhook would have. Wait a moment first, since a cache may lag behind what it needs.
            self._refused_since = self._refused_since or now
            if now >= self._refused_since + _POLL_SECONDS:
                self._fail_as_refused(f"its {self._template.kind} cannot run: {self.stall.message}")
                return _LOOK_SECONDS
        self._waits_for = self.stall.message if self.stall else self._waits_for
        is_new_pod = any(uid not in self._cursor.logs and not has_ended(pod) for uid, pod in primaries.items())
        caught_up = self._logs.catch_up(primaries)
        earlier = self._cursor.reruns[-1].attempts if self._cursor.reruns else 0
        attempt = (
            earlier + attempt + (self.job.failed_pods if is_new_pod else 0) if caught_up and state.has_processes else 0
        )
        verbs = self._handle(TrialSeen(self.number, state, attempt), now)
        if caught_up:
            self._logs.follow(primaries)
        await self.job.set_suspended("suspend" in verbs)
        if self._completion.since:
            return _LOOK_SECONDS
        return _POLL_SECONDS if state is JobState.QUEUED or not self.job.is_watched else None

    def _finish(self, ending: Ending, now: float) -> float | None:
        """End the trial once its collectors have reported and its logs are read, or run it again if it was disrupted.

        Return the seconds until the next look, if one is needed.
        """
        primaries, container = self._primary_pods(), self._template.primary_container
        self._ending_since, self.stall = self._ending_since or now, None
        if ending.outcome is not JobState.CANCELLED and self.trial.started_at is not None:
            shows_it = primaries and all(containers.is_over(pod, container) for pod in primaries.values())
            reads = self._parent.progress.study.collector.kind != "None"
            patience = _CACHE_SECONDS if primaries or self.knows_its_pods else _OWNER_LOOKUP_SECONDS
            lags = reads and not (shows_it and self.knows_its_pods) and now < self._ending_since + patience
            if lags or not self._completion.has_collected(primaries.values(), now):
                self._logs.catch_up(primaries)
                return _LOOK_SECONDS
        if not self._logs.finish(primaries):
            return None
        disruptions = self._disrupted.causes_of(ending.outcome, self._cursor.job, self.pods)
        if disruptions and self._parent.desired_state(self.trial) != "cancel":
            self._prepare_rerun(disruptions, now)
            return _LOOK_SECONDS
        if disruptions:
            ending = self._cancelled_ending()
        elif ending.outcome is JobState.COMPLETE:
            # A job's controller takes an exit with 0 for success, even when the pod was being evicted.
            evicted = (overuse_of(pod) for pod in primaries.values() if phase_of(pod) == "Succeeded")
            if overuse := next(filter(None, evicted), ""):
                ending = Ending(JobState.FAILED, f"its pod was evicted: {overuse}")
        message = self._ending_message(ending, primaries)
        self._handle(JobEnded(self.number, ending.outcome, message, caveat=self._logs.caveat))
        return None

    def _ending_message(self, ending: Ending, primaries: dict[str, Object]) -> str:
        """Return the message for a trial's end: why it failed, or why a complete one may lack its objective."""
        template = self._template
        if ending.outcome is JobState.FAILED and "exited with code" not in ending.message:
            failed = [pod for pod in self.pods.values() if exit_code_of(pod) and not is_terminating(pod)]
            return "; ".join([ending.message, *map(describe_failure, failed[-1:])])
        if ending.outcome is not JobState.COMPLETE:
            return ending.message
        if not primaries:
            labels = " and the primaryPodLabels" if template.primary_pod_labels else ""
            return f"no pod of its {template.kind} with the container {template.primary_container}{labels} was found"
        needs_one = self._parent.progress.study.collector.kind in _READ_BY_THE_SIDECAR
        if needs_one and not any(map(is_injected, primaries.values())):
            return "its pod has no collector, as Shunter's webhook did not see it; run `shunter doctor`"
        return self._logs.trouble or self._completion.collector_problem(primaries.values())

    def _cancelled_ending(self) -> Ending:
        """Return the outcome of a trial that is stopped because its study was cancelled or has ended."""
        end = self._parent.progress.status.end
        by_itself = end and end.state is not JobState.CANCELLED and self.trial.started_at is None
        return Ending(JobState.CANCELLED, "its study had ended" if by_itself else "its study was cancelled")

    def _fail_as_refused(self, message: str) -> None:
        """Fail the trial because its job was refused, and count the refusal against the study."""
        self._ending = Ending(JobState.FAILED, message)
        self._handle(JobSubmitted(message))

    def _add_points(self, points: list[Point], names: Iterable[str] = (), follows_gap: bool = False) -> None:
        """Give new points to `Progress`, keep the latest for the DB manager, and wake the trial."""
        if not self.done:
            self._recent.extend(filter(_is_small, points[-_RECENT_POINTS:]))
            self._handle(TrialSeen(self.number, points=points, names=names, follows_gap=follows_gap))
            self.wake()

    def _handle(self, event: Event, now: float | None = None) -> set[str]:
        """Pass an event to the study's `Progress`, and return the verbs of the actions that it calls for."""
        return {action.verb for action in self._parent.progress.handle(event, now or time.time())}

    def _primary_pods(self) -> dict[str, Object]:
        """Return the pods whose metrics count, by uid."""
        labels, container = self._template.primary_pod_labels, self._template.primary_container
        return {uid: pod for uid, pod in self.pods.items() if is_primary(pod, labels, container)}


def _is_small(point: Point) -> bool:
    """Return whether a point is short enough to be kept among the recent ones."""
    return len(point.name) + len(str(point.value)) <= _LONGEST_RECENT_TEXT
