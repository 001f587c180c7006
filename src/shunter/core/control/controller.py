"""The Controller, which is the only writer of scheduling state.

`Controller.handle` is synchronous and deterministic, and reads no clock, file or socket. Its shell calls it
from one thread. If the shell cannot commit an answer, it throws the Controller away and builds a new one
from what it has stored.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import json
from msgspec.structs import replace

from shunter.core.admission import flavors
from shunter.core.admission.card_quotas import CardQuotas
from shunter.core.admission.fair_share_usage import UsageRecord
from shunter.core.admission.manager import QueueManager
from shunter.core.admission.nominate import Stopwatch, untimed
from shunter.core.admission.queue import combined_plan
from shunter.core.admission.scheduler import Decision, schedule
from shunter.core.control import events, prerequisites
from shunter.core.control.actions import Action, Remember
from shunter.core.control.lifecycle import Lifecycle
from shunter.core.control.pod_queries import PodQueries
from shunter.core.control.timers import Timers
from shunter.core.control.validation import accept, with_priority
from shunter.core.explain import eviction_messages, not_waiting, queue_views
from shunter.core.explain.node_views import NodeViews
from shunter.core.explain.waiting import Explainer
from shunter.core.placement.cluster import Cluster
from shunter.core.placement.demand import DemandRecord
from shunter.core.placement.pods import container_requests
from shunter.core.placement.requests import Gang, PodSetRequest
from shunter.model.errors import ConflictError, NotFoundError, priority_is_fixed
from shunter.model.job import Job
from shunter.model.queues import Catalog, Defaults
from shunter.model.resources import Assignment, Node
from shunter.model.state import JobState
from shunter.model.status import JobStatus
from shunter.model.transitions import Cause, Evicted, Prerequisite, Reserved, Submitted
from shunter.model.units import format_duration
from shunter.model.views import Explanation, NodeView, QueueView

_DEMAND_KEY = "demand"
_USAGE_PREFIX = "usage:"
_EXPLAINER_SECONDS = 1
_FEW_ADMITTED_JOBS = 200


class Controller:
    """Turns events into actions for the unfinished jobs. A finished job lives on only in the shell's store."""

    def __init__(
        self,
        nodes: Iterable[Node],
        *,
        one_machine: bool,
        configuration: events.Configure | None = None,
        unfinished: Iterable[tuple[Job, JobStatus]] = (),
        remembered: Mapping[str, str | bytes] = {},
        now: float = 0,
        stopwatch: Stopwatch = untimed,
        paused: bool = False,
    ) -> None:
        """Build the Controller from the nodes and from what the shell has stored.

        With `one_machine` no node will come, so a job that can never fit is refused. If `paused`, or given unfinished
        jobs, which may have ended unobserved, it decides nothing until `Recover`.
        """
        self._one_machine, self._stopwatch = one_machine, stopwatch
        demand = json.decode(remembered[_DEMAND_KEY], type=DemandRecord) if _DEMAND_KEY in remembered else None
        self._cluster = Cluster(nodes, demand=demand)
        self._card_quotas = CardQuotas(self._cluster)
        self._usage = {
            key.removeprefix(_USAGE_PREFIX): json.decode(value, type=UsageRecord)
            for key, value in remembered.items()
            if key.startswith(_USAGE_PREFIX)
        }
        in_order = sorted(unfinished, key=lambda stored: stored[1].sequence)
        self._jobs = {job.uid: Lifecycle(job, status) for job, status in in_order}
        """The unfinished jobs by uid, in the order of their sequence numbers."""
        self._recovering = paused or bool(self._jobs)
        self._starting: dict[str, Lifecycle] = {}
        self._missing_cards: dict[str, None] = {}
        """The jobs with a step that was bound to a node whose cards were all booked."""
        self._dependents = prerequisites.Dependents()
        for life in self._jobs.values():
            self._dependents.add(life.job.uid, life.status)
        self._ended: list[tuple[str, JobState | None]] = []
        """The jobs and studies that have ended in this event, and whose dependents have yet to be told."""
        self._timers = Timers()
        self._node_views = NodeViews()
        self._actions: list[Action] = []
        self._explainer: Explainer | None = None
        self._recent: Explainer | None = None
        self._configure(configuration or events.Configure(Catalog(), Defaults()), now)

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Apply one event, admit what can start, and return the actions for the shell to carry out.

        A `ShunterError` means that the event was refused and nothing has changed.
        """
        self._explainer = None
        self._manager.set_time(now)
        self._apply(event, now)
        self._notify_dependents(now)
        if not self._recovering:
            self._fire_timers(now)
            self._run_admission(now)
        actions, self._actions = self._actions, []
        return actions

    def next_wakeup(self) -> float | None:
        """Return the time at which the shell must next send a `Tick`, or None."""
        due = math.inf if self._recovering else min(self._timers.earliest(), self._manager.next_wakeup())
        return None if due == math.inf else due

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self._cluster.nodes

    def job(self, uid: str) -> Job:
        return self._lifecycle(uid).job

    def job_as_amended(self, uid: str) -> Job:
        """Return the job with its latest changes, even those that take effect only once this attempt has stopped."""
        life = self._lifecycle(uid)
        return life.next_job or life.job

    def admitted_jobs(self) -> list[tuple[Job, JobStatus]]:
        """Return the jobs that hold room, with their statuses. Those that have yet to start are left out."""
        lives = (self._jobs[uid] for uid, admitted in self._manager.cache.jobs.items() if admitted.has_started)
        return [(life.job, life.status) for life in lives]

    def prerequisites(self) -> set[Prerequisite]:
        """Return the prerequisites of every unfinished job, met or not."""
        return {each for life in self._jobs.values() for each in life.status.prerequisites}

    def explain(self, job: Job, status: JobStatus, now: float, *, exact: bool = True) -> Explanation:
        """Return why the job is in its state, as `shunter why` shows it.

        Finding what a queued job lacks means looking at every admitted job. So unless `exact`, that part of the answer
        may be up to a second old when there are many.
        """
        if status.state is not JobState.QUEUED:
            return not_waiting.explain_state(job, status)
        if status.awaited:
            return prerequisites.explain(job, status)
        if self._explainer is None or abs(now - self._explainer.made_at) > _EXPLAINER_SECONDS:
            blocking = [life.job for life in self._starting.values()] if self._blocks_admission() else []
            self._explainer = Explainer(self._manager, blocking, now)
        if exact or len(self._manager.cache.jobs) <= _FEW_ADMITTED_JOBS:
            return self._explainer.explain(job, status, now)
        if self._recent is None or abs(now - self._recent.made_at) > _EXPLAINER_SECONDS:
            self._recent = self._explainer
        return self._explainer.explain(job, status, now, trusting=self._recent)

    def queues(self) -> list[QueueView]:
        """Return a view of each ClusterQueue, with its quota and usage."""
        return queue_views.view_queues(self._manager, [(life.job, life.status) for life in self._jobs.values()])

    def node_views(self) -> list[NodeView]:
        """Return a view of each node, with what is allocated on it."""
        return self._node_views.build(self.nodes.values(), self.admitted_jobs(), self._cluster.foreign_pods.slots)

    def pod_queries(self) -> PodQueries:
        """Return an object that answers the scheduler extender's questions. It is valid until the next event."""
        return PodQueries(self._manager)

    def _apply(self, event: events.Event, now: float) -> None:
        """Change the state as the event says, without admitting anything."""
        match event:  # The commonest come first, since each case that is tried takes time.
            case events.StepBound():
                if life := self._jobs.get(event.uid):
                    self._bind(life, event, now)
            case events.StepRestarting():
                if life := self._jobs.get(event.uid):
                    self._replace_failed_node(life, event, now)
            case events.StepReport() | events.ReadyToLaunch():
                if life := self._jobs.get(event.uid):
                    life.report(event, now)
                    self._sync(life, now)
            case events.Reports():
                for report in event.reports:
                    self._apply(report, now)
            case events.Submit() | events.Adopt():
                self._submit(event, now)
            case events.Occupied():
                self._cluster.occupy(event.key, event.node, event.resources, event.slots)
                self._card_quotas.count_pod(event.key, event.namespace, event.slots)
                self._manager.foreign_pods_changed()
            case events.CardsRequested():
                self._learn_demand(tuple(container_requests(event.pod)))
            case events.Forget():
                if life := self._jobs.get(event.uid):
                    life.status = JobStatus(JobState.CANCELLED)
                    self._sync(life, now)
            case events.Amend():
                self._amend(event.job, now)
            case events.Cancel() | events.Suspend() | events.Resume():
                life = self._lifecycle(event.uid)
                life.request(event, now)
                self._sync(life, now)
            case events.Reprioritize():
                self._reprioritize(event, now)
            case events.ChecksReady() | events.CheckFailed():
                if life := self._jobs.get(event.uid):
                    life.hear_checks(event, now)
                    self._sync(life, now)
            case events.PrerequisiteEnded():
                self._ended.append((event.uid, event.state))
            case events.Stalled() | events.Revived():
                if life := self._jobs.get(event.uid):
                    life.handle_stall(event, now)
                    self._sync(life, now)
            case events.NodesChanged():
                self._cluster.set_nodes(event.nodes)
                self._manager.nodes_changed()
            case events.Drain():
                for life in self._jobs_with_room():
                    if message := eviction_messages.describe_drain(life.status, event):
                        self._evict(life, Evicted(now, Cause.DRAINED, message))
            case events.Configure():
                self._cluster.release(combined_plan(self._manager.cache.jobs.values()))
                self._configure(event, now)
                self._manager.settle_usage()
                self._obey_stop_policies(now)
            case events.Recover():
                self._recovering = False
                for life in self._jobs_with_room():
                    life.check_deadline(now)
                    life.recover()
                    self._missing_cards[life.job.uid] = None
                    self._sync(life, now)
                self._obey_stop_policies(now)

    def _lifecycle(self, uid: str) -> Lifecycle:
        """Return the job's lifecycle, or raise NotFoundError if it is not an unfinished job."""
        if uid not in self._jobs:
            raise NotFoundError(f"no unfinished job has the uid {uid}")
        return self._jobs[uid]

    def _amend(self, asked: Job, now: float) -> None:
        """Replace a job's spec, and drop its reservation if it has one.

        If it holds room and its roles or queue have changed, it is restarted.
        """
        life, job = self._lifecycle(asked.uid), accept(asked, self._manager)
        # A claim's template can be swapped for a larger one, and new pods would then get what was never admitted.
        written = [
            [(replace(role, stored=None), role.stored.devices if role.stored else ()) for role in each.roles]
            for each in (job, life.job)
        ]
        same_claim = written[0] == written[1] and job.queue == life.job.queue
        if life.status.state.holds_room and not same_claim:
            life.next_job = job
            life.evict(Evicted(now, Cause.RESIZED, "restarted, as its replicas, resources or queue were changed"))
        else:
            if life.status.reservation:
                life.unreserve("it was changed", now)
            elif life.status.waiting_hold and (job.roles, job.queue) != (life.job.roles, life.job.queue):
                life.evict(Evicted(now, Cause.RESIZED, "gave up its quota, as it was changed"))
            self._manager.update(life.job, life.status, is_pending=False)
            if life.status.state.holds_room and job.roles != life.job.roles:
                # Only the cluster's defaults have changed. Pods that exist keep theirs, so the next attempt gets them.
                life.job, life.next_job = replace(job, roles=life.job.roles), job
            else:
                life.job, life.next_job = job, None
        self._sync(life, now)

    def _reprioritize(self, asked: events.Reprioritize, now: float) -> None:
        """Change the priority of a job that holds no room, or raise ConflictError if it does.

        Lowering the priority drops the job's reservation.
        """
        life = self._lifecycle(asked.uid)
        job = replace(life.job, priority=asked.priority, priority_class=asked.priority_class)
        job = with_priority(job, self.configuration.catalog)
        if job == life.job:
            return
        if life.status.state.holds_room:
            raise priority_is_fixed(job.name)
        if life.status.reservation and job.priority < life.job.priority:
            life.unreserve("its priority was lowered", now)
        self._manager.update(life.job, life.status, is_pending=False)
        life.reprioritize(job, now, asked.caller)
        self._sync(life, now)

    def _notify_dependents(self, now: float) -> None:
        """Tell the jobs that wait for others that those have ended. It loops, since a chain may have any length."""
        while self._ended:
            uid, end = self._ended.pop()
            for dependent in self._dependents.take(uid):
                if life := self._jobs.get(dependent):
                    life.prerequisite_ended(uid, end, now)
                    self._sync(life, now)

    def _bind(self, life: Lifecycle, bound: events.StepBound, now: float) -> None:
        """Record the node that a step's pod was bound to, and move its room there if that is not as planned."""
        status = life.status
        step = status.steps.get(bound.step) if status.state.has_processes and bound.attempt == status.attempt else None
        place = next((each for each in status.plan if each.step == bound.step), None)
        if step is None or place is None or step.state.ended:
            return
        stays = place.node == bound.node and bound.place in (None, place)
        if stays and step.bound:
            return
        moved = bound.place or self._cluster.with_vacant_cards(Assignment(place.step, bound.node, place.resources))
        life.place(bound.step, None if stays else moved, bound.at)
        self._missing_cards[life.job.uid] = None
        self._sync(life, now)

    def _replace_failed_node(self, life: Lifecycle, report: events.StepRestarting, now: float) -> None:
        """Move the job's steps off the node of this step, if that node can no longer take it."""
        status, site = life.status, self._manager.site
        place = next((each for each in status.held() if each.step == report.step), None)
        if place is None or not place.node or report.attempt != status.attempt or status.stopping:
            return
        roles = flavors.roles_to_place(life.job, status)
        requests = (each for each in flavors.granted_gang(roles, status.grant, site) if each.role == place.role)
        if not any(self._cluster.is_open_to(each, place.node) for each in requests):
            gang = flavors.granted_gang(flavors.without_nodes(roles, (place.node,)), status.grant, site)
            moved = self._cluster.replace_node(gang, status.held(), place.node)
            life.replace_node(place.node, moved, report)
            self._sync(life, now)

    def _give_missing_cards(self, now: float) -> None:
        """Book cards that have come free for the pods that already run on a node without enough booked cards.

        This comes before admission, so that no waiting job is given those cards.
        """
        self._cluster.give_cards_to_foreign_pods()
        for uid in list(self._missing_cards):
            life = self._jobs.get(uid)
            places = life.status.held() if life else ()
            lacking = [place for place in places if place.node and place.missing_cards]
            for place in lacking:
                if life and (moved := self._cluster.with_vacant_cards(place)) is not place:
                    life.place(place.step, moved, now)
                    self._sync(life, now)
            if not lacking:
                del self._missing_cards[uid]

    def _submit(self, event: events.Submit | events.Adopt, now: float) -> None:
        """Validate a new job and queue it, or admit it at once if it is being adopted.

        Placement also learns the job's requests, as demand to leave room for.
        """
        if event.job.uid in self._jobs:
            raise ConflictError(f"job {event.job.name!r} has already been submitted")
        job, sequence = accept(event.job, self._manager), self._next_sequence()
        life = self._jobs[job.uid] = Lifecycle(job, JobStatus())
        asked = event if isinstance(event, events.Submit) else events.Submit(job)
        under_quota = self._manager.directory.replaces_built_in(job.namespace, job.queue)
        life.submit(Submitted(now, sequence, under_quota, asked.caller), asked.suspended, asked.after)
        self._dependents.add(job.uid, life.status)
        if isinstance(event, events.Adopt):
            life.admit(*self._manager.plan_adoption(job, event.nodes), now)
        self._learn_demand(tuple(map(PodSetRequest.for_role, job.roles)))
        self._sync(life, now)

    def _learn_demand(self, gang: Gang) -> None:
        """Tell placement what a new job asks for, and have the shell store the demand record if it has changed."""
        known = self._cluster.demand
        self._cluster.learn(gang)
        if self._cluster.demand is not known:
            self._actions.append(Remember(_DEMAND_KEY, self._cluster.demand))

    def _configure(self, configuration: events.Configure, now: float) -> None:
        """Take on a new set of queues and settings, by building the `QueueManager` anew, just as a restart does.

        Every job's room is booked again, so the caller must first release what is booked.
        """

        def remember_usage(key: str, record: UsageRecord) -> None:
            self._actions.append(Remember(_USAGE_PREFIX + key, record))

        self.configuration = configuration
        self._ready = configuration.catalog.configuration.ready
        self._cluster.policy = configuration.defaults.policy
        site = flavors.Site(configuration.catalog, self._cluster, self._one_machine, configuration.defaults.autoscaler)
        self._card_quotas.limits = configuration.card_quotas
        self._manager = QueueManager(
            site, self._card_quotas, configuration.defaults, self._usage, remember_usage, self._stopwatch, now
        )
        for life in list(self._jobs.values()):
            self._sync(life, now, restoring=True)

    def _obey_stop_policies(self, now: float) -> None:
        """Evict the jobs of queues that are being drained, and drop the reservations and holds that are outdated."""
        directory = self._manager.directory
        for life in self._jobs_with_room():
            job, reservation = life.job, life.status.reservation
            if reservation:
                if directory.route_job(job, life.status) is not directory.named(reservation.grant.queue):
                    life.unreserve("its queue was stopped, changed or deleted", now)
                    self._sync(life, now)
            elif hold := life.status.waiting_hold:
                route = directory.route_job(job, life.status)
                if eviction := eviction_messages.outdated_hold_eviction(hold, route, now):
                    self._evict(life, eviction)
            elif eviction := eviction_messages.stop_policy_eviction(job, life.status, self.configuration.catalog, now):
                self._evict(life, eviction)

    def _fire_timers(self, now: float) -> None:
        """Check the deadline and the ready timeout of each job whose timer is due."""
        while (uid := self._timers.pop_due(now)) is not None:
            life = self._jobs[uid]
            life.check_deadline(now)
            sequence = life.status.sequence
            life.check_readiness(self._ready, self._next_sequence(), now)
            if life.status.waiting_hold and not self._manager.fits_present_nodes(uid):
                message = f"gave up its quota, as no nodes for it came in {format_duration(self._ready.seconds)}"
                life.time_out(message, self._ready, self._next_sequence(), now)
            if life.status.sequence != sequence:
                self._jobs[uid] = self._jobs.pop(uid)
            self._sync(life, now)

    def _run_admission(self, now: float) -> None:
        """Run admission cycles, and carry out each decision, until no more jobs can start."""
        if self._missing_cards or self._cluster.foreign_pods.missing_cards:
            self._give_missing_cards(now)
        while True:
            self._notify_dependents(now)
            if self._blocks_admission() or not (decision := schedule(self._manager)):
                return
            self._carry_out(decision, now)

    def _carry_out(self, decision: Decision, now: float) -> None:
        """Admit the decision's job, give it quota, preempt for it and reserve its room, or drop its reservation."""
        uid, plan, grant, victims, checks = decision
        life = self._jobs[uid]
        if plan is None:
            life.unreserve("the quota or the room that it held was taken away", now)
        elif victims is None and checks is None:
            life.admit(plan, grant, now)
        elif victims is None:
            life.hold_quota(plan, grant, checks or (), now)
        else:
            for victim, cause in victims:
                message = eviction_messages.describe_preemption(life.job, victim.job, cause, grant)
                by, newer = life.job.name_from(victim.job.namespace), life.status.submitted_at > victim.since
                self._evict(self._jobs[victim.job.uid], Evicted(now, cause, message, by, newer))
            names = tuple(victim.job.name_from(life.job.namespace) for victim, _ in victims)
            across = any(cause is not Cause.IN_QUEUE for _, cause in victims)
            life.reserve(Reserved(now, plan, grant, names, across, checks))
        self._sync(life, now)

    def _evict(self, life: Lifecycle, eviction: Evicted) -> None:
        """Stop a job to requeue it, or take away its reservation if that is all that it has."""
        if life.status.reservation:
            life.unreserve(f"lost the room that it held: {eviction.message}", eviction.at)
        else:
            life.evict(eviction)
        self._sync(life, eviction.at)

    def _sync(self, life: Lifecycle, now: float, *, restoring: bool = False) -> None:
        """Collect the job's actions, and bring the queues, the cache and the timers into agreement with its status.

        A finished job is forgotten, and noted in `_ended` for its dependents. `restoring` is for `QueueManager.update`.
        """
        job, status, state = life.job, life.status, life.status.state
        self._actions += life.collect()
        timer, is_pending = None, False
        if state is JobState.QUEUED and status.retry_at is not None and status.retry_at > now:
            timer = status.retry_at
        elif state is JobState.QUEUED:
            timer = life.next_review_of_hold(self._ready, now) if status.hold else None
            is_pending = status.reservation is None and not status.awaited and not status.awaits_checks
        elif state.clock_runs:
            timer = life.next_timer(self._ready)
        self._timers.set(job.uid, timer)
        if state is JobState.STARTING:
            self._starting[job.uid] = life
        else:
            self._starting.pop(job.uid, None)
        self._manager.update(job, status, is_pending, restoring=restoring)
        if state.finished:
            del self._jobs[job.uid]
            self._ended.append((job.uid, state))

    def _blocks_admission(self) -> bool:
        """Return whether `blockAdmission` is set and some job has yet to get all its replicas running."""
        return self._ready.block_admission and bool(self._starting)

    def _jobs_with_room(self) -> list[Lifecycle]:
        """Return the jobs that hold or have reserved room, in the order of submission."""
        return sorted((self._jobs[uid] for uid in self._manager.cache.jobs), key=lambda life: life.status.sequence)

    def _next_sequence(self) -> int:
        """Return a sequence number that puts a job behind all the others."""
        newest = next(reversed(self._jobs.values()), None)
        return newest.status.sequence + 1 if newest else 1
