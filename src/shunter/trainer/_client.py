"""`TrainerClient`, the public client for training jobs."""

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec.structs import replace
from opentelemetry import trace

from shunter.client.backend import open_jobs
from shunter.client.daemon.containers import EngineChoice
from shunter.client.instrumentation import Instrumentation, as_parent_span
from shunter.client.jobs import RuntimeView, SupportsKeptFiles
from shunter.client.lines import split_lines
from shunter.client.request import TORCHTUNE, JobRequest
from shunter.client.resource_options import parse_priority
from shunter.client.shipping.bundle import function_name, pack_call
from shunter.injob.inventory import package_names, print_package_names
from shunter.model.errors import InvalidInputError, UnavailableError
from shunter.model.units import parse_duration
from shunter.model.views import Explanation, HookView, JobView, MetricPoint, Span
from shunter.trainer import _results, _waiting
from shunter.trainer._extras import parse_names
from shunter.trainer._requests import Option, Trainer, request_for, runtime_name
from shunter.trainer.options import ProcsPerNode
from shunter.trainer.types.backends import BackendConfig, ContainerBackendConfig, KubernetesBackendConfig
from shunter.trainer.types.initializers import Initializer
from shunter.trainer.types.types import UNKNOWN, CustomTrainer, Event, Runtime, TrainJob

_log = logging.getLogger("shunter")


class TrainerClient:
    """Submits and follows training jobs. It takes the calls of Kubeflow's client, and a few more.

        def train(epochs):
            print(f"training for {epochs} epochs")

        client = TrainerClient()
        name = client.train(trainer=CustomTrainer(func=train, func_args={"epochs": 3}))
        for line in client.get_job_logs(name, follow=True):
            print(line)

    `backend_config` says where the jobs run: `LocalProcessBackendConfig`, `ContainerBackendConfig` or
    `KubernetesBackendConfig`. Without one, the client uses the backend that the `shunter` command would.

    Jobs belong to the backend, not to the client: they outlive it, and every client sees them all. One client may be
    shared by threads. Each call is a span on `tracer_provider`, or else on the global provider.
    """

    def __init__(
        self, backend_config: BackendConfig | None = None, tracer_provider: trace.TracerProvider | None = None
    ) -> None:
        if backend_config is not None and not isinstance(backend_config, BackendConfig):
            kind = type(backend_config).__name__
            raise InvalidInputError(f"backend_config must be a backend config from shunter.trainer, not a {kind}")
        self._notes: set[str] = set()
        self._runtimes: dict[str, RuntimeView] = {}
        backend, namespace = (backend_config._backend, backend_config.namespace) if backend_config else (None, None)
        cluster = backend_config if isinstance(backend_config, KubernetesBackendConfig) else KubernetesBackendConfig()
        if cluster.client_configuration is not None:
            raise InvalidInputError("client_configuration is not supported; name a kubeconfig with config_file")
        self._containers = own = backend_config if isinstance(backend_config, ContainerBackendConfig) else None
        self._jobs = open_jobs(
            backend,
            namespace,
            self._notify,
            kubeconfig=cluster.config_file,
            context=cluster.context,
            train_jobs_only=True,
            engine=EngineChoice(own.container_host, own.container_runtime, bool(own.auto_remove)) if own else None,
        )
        self._tracing = Instrumentation("shunter.trainer", tracer_provider, self._jobs.backend)

    def train(
        self,
        runtime: str | Runtime | None = None,
        initializer: Initializer | None = None,
        trainer: Trainer | None = None,
        options: Iterable[Option] | None = None,
    ) -> str:
        """Queue a job and return its name, once it is safely stored. Bad input raises ValueError.

        Args:
            runtime: The runtime that starts the processes, or its name. The default is `torch-distributed`.
            initializer: A dataset and a model to download before the job starts.
            trainer: What to run and with which resources, such as `CustomTrainer(func=train, num_nodes=2)`.
            options: Further settings from `shunter.trainer.options`, such as `[Name("my-job"), Retries(2)]`.
        """
        with self._span("train") as span:
            request = self._build_request(runtime, initializer, trainer, options or ())
            job = self._jobs.start(request, as_parent_span(span))
            span.set_attributes(
                {"shunter.job.name": job.name, "shunter.runtime": job.runtime, "shunter.nodes": job.nodes}
            )
            return job.name

    def list_runtimes(self) -> list[Runtime]:
        """Return the runtimes that a job can use."""
        with self._span("list_runtimes"):
            return list(map(_results.as_runtime, self._jobs.runtimes()))

    def get_runtime(self, name: str) -> Runtime:
        """Return the runtime with this name."""
        with self._span("get_runtime"):
            return _results.as_runtime(self._jobs.runtime(runtime_name(name)))

    def get_runtime_packages(self, runtime: str | Runtime) -> list[str]:
        """Return the names of the packages that a job of this runtime can import.

        On the local backend these are the packages of this interpreter. Elsewhere a short job is run in the runtime's
        image to list them.
        """
        with self._span("get_runtime_packages"):
            found = self._jobs.runtime(runtime_name(runtime))
            if not self._jobs.uses_images:
                return package_names()
            if found.framework == TORCHTUNE:
                raise InvalidInputError(f"runtime {found.name} runs no function, so its packages cannot be listed")
            asking = CustomTrainer(print_package_names, num_nodes=1)
            name = self.train(found.name, trainer=asking, options=[ProcsPerNode(1)])
            try:
                self.wait_for_job_status(name)
                lines = (line.partition("package: ") for line in self.get_job_logs(name))
                return list(dict.fromkeys(package for before, _, package in lines if package and not before))
            finally:
                self.delete_job(name, checkpoints=True)

    def list_jobs(self, runtime: str | Runtime | None = None) -> list[TrainJob]:
        """Return the jobs in the client's namespace, oldest first. With `runtime`, return only those that use it."""
        with self._span("list_jobs"):
            found = self._jobs.search(runtime=None if runtime is None else runtime_name(runtime))
            self._cache_runtimes(job.runtime for job in found.jobs)
            return list(map(self._as_train_job, found.jobs))

    def get_job(self, name: str) -> TrainJob:
        """Return the job as it is now."""
        with self._span("get_job", name):
            return self._as_train_job(self._jobs.get(name))

    def get_job_logs(self, name: str, step: str = "node-0", follow: bool | None = False) -> Iterator[str]:
        """Return an iterator over the lines of one step's log, from all attempts and without their line endings.

        Each frame of a progress bar is a line. With `follow`, lines are yielded as they come until the job has
        finished.
        """

        def lines() -> Iterator[str]:
            with self._tracing.span("TrainerClient.get_job_logs", name, current=False):
                job = self._jobs.wait_until_seen(self._jobs.get(name))
                pages = self._jobs.logs(name, _results.backend_step_name(job, step), follow=bool(follow))
                first = next(pages)
                yield ""
                yield from map(str, split_lines(itertools.chain([first], pages)))
                if follow:
                    self._tracing.replay_job_spans(self._jobs, self._jobs.get(name))

        started = lines()
        next(started)  # So that a wrong name raises here, and the span ends even if nothing is read.
        return started

    def get_job_events(self, name: str) -> list[Event]:
        """Return what has happened to the job, oldest first."""
        with self._span("get_job_events", name):
            return _results.as_events(self._jobs.get(name), self._jobs.events(name))

    def wait_for_job_status(
        self,
        name: str,
        status: str | Collection[str] = frozenset({"Complete"}),
        timeout: float = 600,
        polling_interval: float | None = None,
        callbacks: Iterable[Callable[[TrainJob], None]] | None = None,
    ) -> TrainJob:
        """Wait until the job has one of the given statuses or states, and return it.

        It raises JobFailedError, which is a RuntimeError, as soon as the job ends in another way, and TimeoutError
        after `timeout` seconds. Each callback gets the job at every change, and at least every `polling_interval`
        seconds (2 by default).
        """
        with self._span("wait_for_job_status", name) as span:
            awaited, listeners = _waiting.awaited_statuses(status), list(callbacks or ())
            _waiting.check_times(timeout, polling_interval)
            deadline, pause = time.monotonic() + timeout, polling_interval or _waiting.CALLBACK_SECONDS
            job, state = self._jobs.get(name), None
            try:
                while True:
                    if job.state is not state:
                        state = job.state
                        span.add_event("status_change", {"shunter.job.state": str(state)})
                    for listener in listeners:
                        listener(self._as_train_job(job))
                    if _waiting.has_reached(job.state, awaited):
                        return self._as_train_job(job)
                    if job.state.finished:
                        raise _waiting.failure_of(self._jobs, job, awaited)
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError(f"after {timeout}s job {name} is still {job.state}: {job.message}")
                    job = self._jobs.next_change(job, min(left, pause) if listeners else left)
            finally:
                self._tracing.replay_job_spans(self._jobs, job)

    def cancel_job(self, name: str, *, force: bool = False) -> TrainJob:
        """Stop the job, and return it when none of its processes is left. Its record and its logs are kept.

        `force` kills the processes without their grace period.
        """
        with self._span("cancel_job", name):
            job = self._jobs.wait_until_settled(self._jobs.cancel(name, force=force))
            self._tracing.replay_job_spans(self._jobs, job)
            return self._as_train_job(job)

    def suspend_job(self, name: str) -> TrainJob:
        """Stop the job and free its resources until `resume_job`. Return it when its processes have stopped."""
        with self._span("suspend_job", name):
            return self._as_train_job(self._jobs.wait_until_settled(self._jobs.suspend(name)))

    def resume_job(self, name: str) -> TrainJob:
        """Put a suspended job back in its old place in the queue, and return it. Starting again uses up no retry."""
        with self._span("resume_job", name):
            return self._as_train_job(self._jobs.resume(name))

    def rerun_job(self, name: str, *, new_name: str | None = None, after: str | list[str] | None = None) -> str:
        """Submit a finished job again as it was, and return the new one's name. `after` replaces its prerequisites."""
        with self._span("rerun_job", name):
            prerequisites = None if after is None else parse_names(after, "after")
            return self._jobs.rerun(name, new_name, prerequisites).name

    def set_job_priority(self, name: str, priority: int | str) -> TrainJob:
        """Set a queued or suspended job's priority to a number or a WorkloadPriorityClass, and return the job."""
        with self._span("set_job_priority", name):
            return self._as_train_job(self._jobs.prioritize(name, parse_priority(priority, "priority")))

    def get_job_hooks(self, name: str) -> list[HookView]:
        """Return the outcome of each of the job's `OnEnd` and `Webhook` hooks."""
        with self._span("get_job_hooks", name):
            return self._jobs.hooks(name)

    def copy_job_files(self, name: str, path: str, local: str | os.PathLike[str]) -> Path:
        """Copy a file or a folder in the job's `SHUNTER_CHECKPOINT_DIR` to `local`, and return where the copy is.

        If `local` is a folder, the copy goes into it. On Kubernetes, `path` may also be absolute, on any volume.
        """
        with self._span("copy_job_files", name):
            return self._jobs.copy_files(name, path, os.fspath(local))

    def delete_job(self, name: str, *, checkpoints: bool = False) -> None:
        """Cancel the job if it has not ended, and then remove its record and its logs.

        Its checkpoints are kept unless `checkpoints` is true, which also removes those of a job deleted earlier.
        """
        with self._span("delete_job", name):
            if checkpoints and isinstance(self._jobs, SupportsKeptFiles) and (kept := self._jobs.find_kept(name)):
                self._jobs.delete_kept(kept)
                return
            before_removal = functools.partial(self._tracing.replay_job_spans, self._jobs)
            list(self._jobs.delete([name], False, before_removal, checkpoints=checkpoints))

    def explain_job(self, name: str) -> Explanation:
        """Return why the job is waiting, or how it ended. The result prints as a few plain lines."""
        with self._span("explain_job", name):
            return self._jobs.explain(name)

    def get_job_trace(self, name: str) -> list[Span]:
        """Return the job's spans, including those that have not ended. This needs no OpenTelemetry collector."""
        with self._span("get_job_trace", name):
            return self._jobs.trace(name).spans

    def get_job_metrics(self, name: str) -> list[MetricPoint]:
        """Return every metric value that the job has reported, in order.

        After those come the values that it has printed, for metrics that it did not report.
        """
        with self._span("get_job_metrics", name):
            return [replace(point, value=_results.metric_value(point.value)) for point in self._jobs.points(name)]

    def _build_request(
        self,
        runtime: str | Runtime | None,
        initializer: Initializer | None,
        trainer: Trainer | None,
        options: Iterable[Option],
        searched: Sequence[str] = (),
    ) -> JobRequest:
        """Return the request for the arguments of `train`, with the function packed.

        `searched` are the function's parameters for which each trial of a study has its own values.
        """
        request = request_for(runtime, initializer, trainer, options, self, self._jobs.backend)
        if self._containers:
            self._apply_container_config(request, self._containers)
        if isinstance(trainer, CustomTrainer):
            with self._tracing.span("pack function") as packing:
                arguments = {} if trainer.func_args is None else trainer.func_args
                if searched and isinstance(arguments, Mapping):
                    arguments = {**arguments, **dict.fromkeys(searched)}
                request.function = pack_call(
                    trainer.func, arguments, request.env, self._notify, elsewhere=self._jobs.uses_images
                )
                packing.set_attribute("shunter.function.bytes", len(request.function))
            request.title = f"{function_name(trainer.func)}()"
        return request

    def _apply_container_config(self, request: JobRequest, config: ContainerBackendConfig) -> None:
        """Copy the container backend's volumes, pull policy and download timeout into the request."""
        if isinstance(config.volumes, str):
            raise InvalidInputError("volumes must be a list, such as ['./data:/data']")
        seconds = parse_duration(config.initializer_timeout, "initializer_timeout")
        request.volumes, request.pull_policy = [*config.volumes, *request.volumes], config.pull_policy
        request.downloads = [replace(each, timeout_seconds=seconds) for each in request.downloads]
        if config.runtime_source.sources or config.dataset_initializer_image or config.model_initializer_image:
            self._notify("runtime_source and the initializers' images are ignored; name an image in the trainer")

    def _as_train_job(self, job: JobView) -> TrainJob:
        if job.runtime not in self._runtimes:
            self._cache_runtimes([job.runtime])
        return _results.as_train_job(job, self._runtimes[job.runtime])

    def _cache_runtimes(self, needed: Iterable[str]) -> None:
        """Fetch all the runtimes into `_runtimes`, with a placeholder for each `needed` name that is not among them.

        A job's runtime may have been deleted since, or the caller may not be allowed to read runtimes.
        """
        known = {name: RuntimeView(name, UNKNOWN, UNKNOWN) for name in needed}
        with contextlib.suppress(UnavailableError):
            known |= {runtime.name: runtime for runtime in self._jobs.runtimes()}
        self._runtimes |= known

    def _span(self, method: str, job: str | None = None) -> AbstractContextManager[trace.Span]:
        """Return a context that traces one call of this client."""
        return self._tracing.span(f"TrainerClient.{method}", job)

    def _notify(self, note: str) -> None:
        """Log a warning for the user, once for each text."""
        if note not in self._notes:
            self._notes.add(note)
            _log.warning("shunter: %s", note)
