"""Wires the watches, the tracker and the reconciler together, and runs them."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace
from prometheus_client import Counter as CounterMetric

from shunter.core.admission.card_quotas import CardQuota
from shunter.core.control import events
from shunter.install.runtimes import BuiltInRuntimes
from shunter.install.scope import Scope
from shunter.kube.api.async_client import Api
from shunter.kube.gpu_sharing import terms_of
from shunter.kube.informer import Watches
from shunter.kube.operator_options import Options
from shunter.kube.pods.cache import Pods
from shunter.kube.upstream_controllers import HAMI, KUEUE, UpstreamControllers
from shunter.kube.workqueue import WorkQueue
from shunter.manifests.integrations.frameworks import TRAINING_APIS
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.names import QUEUE
from shunter.manifests.k8s.placeholders import is_placeholder
from shunter.model.constraints import Policy
from shunter.model.job import TRAIN_JOB
from shunter.model.queues import Defaults
from shunter.model.workloads import Object
from shunter.operator.event_recorder import EventRecorder
from shunter.operator.extender.extender import Extender
from shunter.operator.extender.quotas import CardQuotas
from shunter.operator.extender.scheduler_lease import SchedulerLease
from shunter.operator.jobs import integrations
from shunter.operator.jobs.integrations.owners import JobIndex
from shunter.operator.jobs.interface import JobAdapter, JobKey, OperatorContext
from shunter.operator.jobs.training.adapter import training_adapters
from shunter.operator.jobs.training.log_keeper import LogKeeper
from shunter.operator.kueue.catalog import QueueObjects
from shunter.operator.kueue.placeholders import Autoscaler
from shunter.operator.kueue.status import QueueStatuses
from shunter.operator.kueue.workloads import WorkloadWriter
from shunter.operator.leader.default_queue import DefaultQueueWebhook
from shunter.operator.leader.defaults import JobDefaults
from shunter.operator.leader.devices import Devices
from shunter.operator.leader.dry_runs import DryRuns
from shunter.operator.leader.nodes import NodeInventory
from shunter.operator.leader.pod_defaults import PodDefaults
from shunter.operator.leader.pod_usage import PodUsage
from shunter.operator.leader.prerequisites import PrerequisiteWatch
from shunter.operator.leader.reconciler import JobReconciler
from shunter.operator.leader.tracing import PodSpans, SpanSender
from shunter.operator.leader.tracker import JobTracker, TrackerHooks
from shunter.operator.studies.controller import StudyController
from shunter.telemetry.gauges import Snapshot
from shunter.telemetry.metrics import Metrics

_log = logging.getLogger(__name__)
_WORKERS = 8
_SLOW_SECONDS = 1.0
"""A write that takes longer, as for a large gang or behind a webhook that hangs, gives its turn to the next."""
_MOST_WORKERS = 64
_ROUND_SECONDS = 1.0
_BUSY_ROUNDS = 5
"""While jobs wait to be written, queue status is written only every so many rounds."""
_COUNTING_SHARE = 0.01
"""The share of a CPU core for counting queue status. The more jobs there are, the less often it is counted."""
_LAST_WRITES_SECONDS = 5


class Leader:
    """All that the elected replica runs."""

    def __init__(self, api: Api, options: Options, metrics: Metrics, scheduler_lease: SchedulerLease) -> None:
        self._options, self._watches, self._recorder = options, Watches(api), EventRecorder(api)
        self._api, self._spans, self._pods = api, SpanSender(), Pods()
        self._scheduler_lease, sharing = scheduler_lease, terms_of(options)
        self._inventory = NodeInventory(self._watches, options, sharing.config, self._recorder, self._on_nodes)
        self._nodes, self._lost_nodes = self._inventory.nodes, set[str]()
        self._nodes_changed = self._queues_changed = self._started = False
        self._queues = QueueObjects(self._watches, options, self._on_queues, self._recorder)
        self._statuses = QueueStatuses(api, self._queues)
        self._upstream = UpstreamControllers(self._watches, options, self._on_upstream_change)
        self._work = WorkQueue[JobKey](self._reconcile, _MOST_WORKERS)
        self._turns = asyncio.Semaphore(_WORKERS)
        self._reconciles = CounterMetric(
            "shunter_reconciles", "Times that a job was woken.", ("framework",), registry=metrics.registry
        )
        context = OperatorContext(
            api,
            self._watches,
            self._pods,
            options,
            self._queues.catalog,
            sharing,
            self._needs_extender,
            lambda key: self._tracker.wake(key),
            self._upstream.owner_of,
            self._inventory.lost,
            self._recorder,
            metrics,
            lambda pod: self._logs.keep(pod),
        )
        self._default_queue = DefaultQueueWebhook(context)
        self._dry_runs = DryRuns(
            context, lambda name: self._tracker.recount_namespace(name), lambda key: self._tracker.recount_job(key)
        )
        self._pod_defaults = PodDefaults(self._watches, self._nodes, sharing.config, self._dry_runs)
        devices = Devices(self._watches, self._on_devices)
        defaults = JobDefaults(context, self._queues, self._spans.exporters, self._pod_defaults, devices)
        hooks = TrackerHooks(
            defaults,
            self._upstream_for,
            self._cluster_changes,
            self._work.add,
            self._spans.send_deleted,
            self._is_deactivated,
            lambda tracked: self._workloads.job_changed(tracked),
        )
        pod_usage = PodUsage(context, self._nodes)
        self._tracker = tracker = JobTracker(context, pod_usage, hooks)
        self._logs = LogKeeper(api, self._recorder, tracker.jobs_of, tracker.scheduler.apply)
        self._prerequisites = PrerequisiteWatch(api, tracker)

        self._autoscaler = Autoscaler(context, self._nodes, self._on_settings)
        self._workloads = WorkloadWriter(context, tracker, lambda: self._configured.defaults.autoscaler)
        self._watches.add(POD, self._on_pod)
        self._quotas = CardQuotas(self._watches, sharing.config, self._on_settings)
        self.extender = Extender(context, tracker, self._inventory, self._quotas)
        index = JobIndex(context, Scope.of(options).frameworks)
        others = integrations.adapters(context, index)
        training = training_adapters(context, index, tracker.wake_unqueued, self._on_owned)
        tracker.adapters = {adapter.kind.framework: adapter for adapter in (*training, *others)}
        quiet = {adapter.kind.framework for adapter in others}
        self._reconciler = JobReconciler(context, tracker, self._spans.send, quiet, self._workloads.job_changed)
        self._studies: StudyController | None = None
        if options.handles("Experiment"):
            self._studies = StudyController(
                context,
                tracker,
                self._prerequisites,
                self._upstream,
                self._upstream_for,
                self._recorder,
                metrics.registry,
                self._spans.send_span,
            )
        for name in options.watched:
            self._watches.add(name, self._on_owned, required=False)

    async def run(self, on_started: Callable[[], None]) -> None:
        """Fill the caches, restore the jobs, and schedule until cancelled.

        It decides nothing until every cache has filled.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watches.run())
            tasks.create_task(self._recorder.run())
            await self._watches.synced()
            self._queues.recall()
            if self._options.handles("TrainJob"):
                runtimes = BuiltInRuntimes(self._api, lambda: self._upstream.owner_of(TRAIN_JOB))
                await runtimes.provide()
                tasks.create_task(runtimes.retry_until_provided())
            self._tracker.restore()
            if self._spans.exporters:
                PodSpans(self._api, self._tracker.jobs_of, self._spans.send_spans).watch(self._pods)
            self._nodes_changed = self._queues_changed = False
            self._lost_nodes = set(self._inventory.lost)
            nodes = tuple(self._nodes.values())
            self._tracker.scheduler.start(nodes, self._configuration(), self._statuses.remembered())
            self._tracker.recover()
            self._logs.watch(self._pods)
            self._started = True
            _log.info("scheduling, with %d jobs and %d nodes", len(self._tracker.jobs), len(self._nodes))
            on_started()
            self._scheduler_lease.allow(not self._hami_runs())
            tasks.create_task(self.extender.run())
            tasks.create_task(self._inventory.run(self._api, self._hami_runs))
            tasks.create_task(self._pod_defaults.run(self._api, self._options.system_namespace))
            tasks.create_task(self._dry_runs.run())
            tasks.create_task(self._work.run())
            tasks.create_task(self._workloads.run())
            tasks.create_task(self._default_queue.run())
            tasks.create_task(self._prerequisites.run())
            if self._studies:
                tasks.create_task(self._studies.run())
            await self._housekeeping_loop()

    async def finish(self) -> None:
        """Stop deciding, and give what has been decided a moment to be written."""
        self._tracker.close()
        self._logs.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITES_SECONDS if self._started else 0):
                await self._work.drained()
                await self._recorder.drained()
        await asyncio.to_thread(self._spans.close)

    def snapshot(self) -> Snapshot:
        """Return the counts of jobs, and the views of queues and nodes, for the Prometheus gauges."""
        frameworks = tuple(self._tracker.adapters)
        if not self._started:
            return Snapshot({}, [], [], frameworks)
        controller, jobs = self._tracker.scheduler.controller, self._tracker.jobs.values()
        counts = Counter(
            (each.job.namespace, each.job.queue, each.job.framework, str(each.status.state)) for each in jobs
        )
        return Snapshot(counts, controller.queues(), controller.node_views(), frameworks)

    async def _reconcile(self, key: JobKey) -> None:
        """Reconcile one job of the work queue, when one of the few turns is free.

        A reconcile that is slow gives its turn to the next job, and goes on.
        """
        self._reconciles.labels(key.framework).inc()
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, turn.close)
            try:
                await self._reconciler.reconcile(key)
            finally:
                timer.cancel()

    async def _housekeeping_loop(self) -> None:
        """Every second, store the queues' last valid forms, refresh outdated `why`s and publish the queues' status."""
        scheduler, skipped, seen, views, count_at = self._tracker.scheduler, 0, -1, [], 0.0
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            await self._queues.store(self._api)
            if len(self._work) > _WORKERS and (skipped := skipped + 1) < _BUSY_ROUNDS:
                continue
            skipped = 0
            for key in self._reconciler.why_writer.outdated(time.time()):
                self._work.add(key)
            if seen != scheduler.version and time.monotonic() >= count_at:
                began = time.thread_time()
                seen, views = scheduler.version, scheduler.controller.queues()
                count_at = time.monotonic() + (time.thread_time() - began) / _COUNTING_SHARE
            if not self._upstream.owner_of(KUEUE):
                await self._statuses.publish(views, scheduler.remembered)

    def _cluster_changes(self) -> Iterator[events.Event]:
        """Yield the core's events for the nodes and queues that have changed since the last call.

        It also wakes the jobs on nodes that were lost or have come back.
        """
        if self._nodes_changed:
            self._nodes_changed = False
            self._tracker.wake_jobs_on(self._lost_nodes ^ self._inventory.lost)
            self._lost_nodes = set(self._inventory.lost)
            self._queues_changed |= self._card_quotas() != self._configured.card_quotas
            self._queues_changed |= self._autoscaler_name() != self._configured.defaults.autoscaler
            yield events.NodesChanged(tuple(self._nodes.values()))
        if self._queues_changed:
            self._queues_changed = False
            yield self._configuration()

    def _configuration(self) -> events.Configure:
        """Return the event that gives the core the current queues, defaults and card quotas."""
        options, catalog = self._options, self._queues.catalog()
        defaults = Defaults(Policy(options.policy), options.min_run_seconds, options.backfill_wait_seconds)
        if self._upstream.owner_of(KUEUE):
            # Kueue lets a job go only once it has passed its checks.
            catalog = catalog.changed(replace(each, checks=()) for each in catalog.cluster_queues.values())
        return events.Configure(catalog, replace(defaults, autoscaler=self._autoscaler_name()), self._card_quotas())

    @property
    def _configured(self) -> events.Configure:
        return self._tracker.scheduler.controller.configuration

    def _autoscaler_name(self) -> str:
        """Return the autoscaler to ask for nodes, or "". Asking takes Workloads, which are Kueue's while that runs."""
        can_ask = self._workloads.stored.watch.kind and not self._upstream.owner_of(KUEUE)
        return self._autoscaler.name() if can_ask else ""

    def _card_quotas(self) -> dict[str, tuple[CardQuota, ...]]:
        """Return the card quotas in force, by namespace.

        Where no node has HAMi's plugin there are none, since no pod passes an extender.
        """
        return self._quotas.by_namespace() if self._inventory.registered else {}

    def _upstream_for(self, adapter: JobAdapter, manifest: Object) -> str | None:
        """Describe the upstream controller that runs this object, or return None.

        Kueue does not count as running a training job. It only lifts the suspend flag, and Shunter makes the pods.
        """
        is_kueues = adapter.kind not in TRAINING_APIS and QUEUE in (manifest["metadata"].get("labels") or ())
        owner_of = self._upstream.owner_of
        return owner_of(adapter.kind.framework) or (owner_of(KUEUE) if is_kueues else None)

    def _is_deactivated(self, manifest: Object) -> bool:
        """Tell whether a Kueue that has since stopped left this job's Workload inactive."""
        return self._workloads.stored.was_paused_under_kueue(manifest) and not self._upstream.owner_of(KUEUE)

    def _on_pod(self, old: Object | None, new: Object | None) -> None:
        """Pass on a change to a pod. Placeholders are kept apart, since any pod can take their room."""
        for is_wanted, changed in ((False, self._pods.changed), (True, self._workloads.placeholders.pods.changed)):
            before, after = (pod if pod and is_placeholder(pod) is is_wanted else None for pod in (old, new))
            if before or after:
                changed(before, after)

    def _on_owned(self, old: Object | None, new: Object | None) -> None:
        """Wake the jobs that own an object that has changed."""
        self._tracker.wake_owners(old, new, owned_changed=True)

    def _on_queues(self) -> None:
        self._queues_changed = True
        self._default_queue.wake()
        self._tracker.wake_unqueued()
        self._tracker.sync_soon()

    def _on_devices(self, namespace: str) -> None:
        self._tracker.recount_namespace(namespace)
        self._tracker.wake_unqueued()

    def _on_settings(self) -> None:
        self._queues_changed = True
        self._tracker.sync_soon()

    def _on_nodes(self) -> None:
        self._nodes_changed = True
        self._tracker.sync_soon()

    def _on_upstream_change(self) -> None:
        """Look at every job and study again, since an upstream controller has started or stopped."""
        self._scheduler_lease.allow(self._started and not self._hami_runs())
        self._queues_changed = True
        self._tracker.wake_all()
        self._default_queue.wake()
        if self._studies:
            self._studies.wake_all()

    def _hami_runs(self) -> bool:
        """Tell whether HAMi's own scheduler runs in the cluster."""
        return bool(self._upstream.owner_of(HAMI))

    def _needs_extender(self, shares: bool) -> bool:
        """Tell whether a pod with cards must pass our extender.

        It must if it `shares` a card, or if HAMi's device plugin runs on any node. None must while HAMi's
        scheduler runs.
        """
        return (shares or bool(self._inventory.registered)) and not self._hami_runs()
