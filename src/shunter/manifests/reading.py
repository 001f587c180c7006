"""Reads files of manifests into the model's objects. `shunter apply` starts here."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from shunter.manifests.hami.resources import MIG_PREFIX, NO_MIG
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import CONFIG_MAP
from shunter.manifests.k8s.meta import SERVER_METADATA, read_metadata, read_name
from shunter.manifests.katib.experiment import Experiment, quoted_spec, read_experiment
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.katib.trial_template import config_map_of
from shunter.manifests.kinds import JOB_KINDS, KINDS, WORK_KINDS, is_runtime, key_of
from shunter.manifests.kubeflow.trainjob import read_runtime
from shunter.manifests.kueue.served import CHECK_KINDS
from shunter.manifests.parsing.fields import Field, near_miss
from shunter.manifests.parsing.files import FoundObject, find_objects
from shunter.manifests.parsing.objects import plain
from shunter.manifests.parsing.problems import Report
from shunter.manifests.refusals import NO_CHECKS_HERE
from shunter.manifests.workloads import read_workload
from shunter.model.limits import excess, size_of
from shunter.model.queues import ClusterQueue, QueueObject
from shunter.model.submission import JobManifest
from shunter.model.workloads import Object, Workload

_SET_BY_A_SERVER = frozenset(SERVER_METADATA) - {"generateName", "finalizers", "ownerReferences"}
_BARE_CONFIGURATION = (
    "cannot be applied to a cluster by itself; put it into the operator's ConfigMap shunter-config, "
    "under the key controller_manager_config.yaml"
)


class ReadJob(Struct, frozen=True):
    """A job that was read from a file without errors."""

    key: str
    manifest: JobManifest
    workload: Workload


class ReadStudy(Struct, frozen=True):
    """An Experiment that was read from a file without errors."""

    key: str
    body: Object
    experiment: Experiment
    runtime: Object | None
    """The runtime that the template names, if the template is a TrainJob."""
    sample: ReadJob | None
    """The template, filled with sample values. It is None if Shunter does not know its kind or lacks its runtime."""


class Destination(Struct, frozen=True, kw_only=True):
    """What is known of the daemon or cluster to which the files will be applied."""

    runtimes: Callable[[], Mapping[str, Object]] = dict
    """Returns the runtimes that it has, by key. It is called only for a TrainJob."""
    may_have_more_runtimes: bool = False
    """Whether it may have runtimes that `runtimes` does not return, so that a missing one is no error."""
    is_cluster: bool = False
    check_job: Callable[[Field, ReadJob], None] | None = None
    """It is called with each job that has no errors, to report what keeps that job from running there."""
    check_study: Callable[[Field, ReadStudy], None] | None = None


class Manifests(Struct, frozen=True):
    """Everything that a set of files holds."""

    objects: tuple[QueueObject, ...]
    warnings: tuple[str, ...]
    runtimes: dict[str, Object]
    jobs: tuple[ReadJob, ...]
    """Jobs whose runtime is not available are left out."""
    everything: tuple[tuple[str, Object], ...]
    """Each object's key, and its body as an API server takes it. Jobs and studies come last."""
    studies: tuple[ReadStudy, ...] = ()
    unchecked: frozenset[str] = frozenset()
    """The keys of the ordinary objects, such as Services, which only a cluster can check."""


def read_manifests(
    sources: Iterable[tuple[str, bytes]], namespace: str = "default", destination: Destination | None = None
) -> Manifests:
    """Read and check every object in the files. Each source is a name to show and the file's bytes.

    Raises ManifestError, with all the problems, if any file has one.
    """
    destination = destination or Destination()
    reader = _Reader(destination)
    objects = find_objects(sources, namespace, reader.report, destination.is_cluster)
    # A job may come before the runtime that it names, and a study before its template.
    last = (*JOB_KINDS, EXPERIMENT.kind)
    for found in sorted(objects, key=lambda each: each.kind in last):
        reader.read(found)
    reader.report.raise_problems()
    return Manifests(
        tuple(reader.objects),
        reader.report.warnings,
        reader.runtimes,
        tuple(reader.jobs),
        tuple(reader.everything),
        tuple(reader.studies),
        frozenset(reader.unchecked),
    )


def read_identities(
    sources: Iterable[tuple[str, bytes]], namespace: str = "default", on_cluster: bool = False
) -> dict[str, Object]:
    """Return each object's apiVersion, kind, name and namespace, by key.

    As for `kubectl delete`, only those fields must be right.
    """
    report, identities = Report(), {}
    for found in find_objects(sources, namespace, report, on_cluster):
        if found.kind != "Configuration" and not found.name:
            found.root["metadata"]["name"].error("is required")
        body = _body_to_apply(found)
        metadata = {key: value for key, value in body["metadata"].items() if key in ("name", "namespace")}
        identities[found.key] = {"apiVersion": body["apiVersion"], "kind": body["kind"], "metadata": metadata}
    report.raise_problems()
    return identities


class _Reader:
    """Collects the objects of one set of files, and the problems with them."""

    def __init__(self, destination: Destination) -> None:
        self.report = Report()
        self.objects: list[QueueObject] = []
        self.runtimes: dict[str, Object] = {}
        self.jobs: list[ReadJob] = []
        self.studies: list[ReadStudy] = []
        self.everything: list[tuple[str, Object]] = []
        self.unchecked: set[str] = set()
        self._destination = destination
        self._firsts: dict[str, tuple[object, str]] = {}
        self._unreadable: set[str] = set()
        self._config_maps: dict[tuple[str, str], dict[str, Field]] = {}

    def read(self, found: FoundObject) -> None:
        """Check one object with its kind's reader, and keep it."""
        root, body, errors = found.root, _body_to_apply(found), self.report.errors
        if fault := excess(size_of(body)):
            root.error(fault)
            self._unreadable.add(found.key)
        elif found.is_ordinary:
            self.unchecked.add(found.key)
            self._register(found, body, body)
        elif found.kind in KINDS:
            read_metadata(root, KINDS[found.kind].annotations)
            read = KINDS[found.kind].read(root, found.name, found.namespace)
            root.finish()
            if found.kind == "Configuration" and self._destination.is_cluster and found.wrapper is None:
                root.error(_BARE_CONFIGURATION)
            if (
                not self._destination.is_cluster
                and self.report.errors == errors
                and (why := _needs_cluster(found.kind, read))
            ):
                root.error(why)
            if self._register(found, read, body):
                self.objects.append(read)
        elif is_runtime(found.kind):
            root["metadata"]["name"].required()
            read_runtime(root)
            if self.report.errors > errors:
                self._unreadable.add(found.key)
            if self._register(found, body, body):
                self.runtimes[found.key] = body
        elif found.kind == CONFIG_MAP.kind:
            read_metadata(root, ())
            root.ignore("immutable")
            self._config_maps[found.namespace, found.name] = texts = root["data"].entries()
            for text in texts.values():
                text.text()
            root.finish()
            self._register(found, body, body)
        elif found.kind == EXPERIMENT.kind:
            self._read_study(found, body)
        else:
            self._read_job(found, body)

    def _read_study(self, found: FoundObject, body: Object) -> None:
        """Check an Experiment and samples of its trial template, and keep it if it has no errors."""
        root, errors, samples = found.root, self.report.errors, list[ReadJob]()

        def read_sample(job: Field, kind: str, namespace: str) -> Workload | None:
            runtime, available = self._resolve_runtime(job, kind, namespace)
            workload = read_workload(job, kind, namespace, self._runtime_finder(namespace))
            if not available:
                return None
            key = key_of(kind, namespace, workload.job.name)
            samples.append(ReadJob(key, JobManifest(plain(job), runtime), workload))
            if runtime != samples[0].manifest.runtime and not self._destination.is_cluster:
                job["spec"]["runtimeRef"].error("must be the same for every trial on the local backend")
            return workload

        def find_template(namespace: str, name: str, key: str) -> Field | None:
            return self._config_maps.get((namespace, name), {}).get(key)

        # A cluster may have the ConfigMap already. If it does not, the operator's webhook says so.
        source = config_map_of(body | {"metadata": {"namespace": found.namespace}})
        is_elsewhere = self._destination.is_cluster and source and source[:2] not in self._config_maps
        experiment = read_experiment(root, found.namespace, None if is_elsewhere else find_template, read_sample)
        body["spec"] = quoted_spec(root["spec"])
        if self._register(found, body, body) and self.report.errors == errors:
            key, sample = key_of(found.kind, found.namespace, experiment.study.name), next(iter(samples), None)
            self.studies.append(ReadStudy(key, body, experiment, sample.manifest.runtime if sample else None, sample))
            if self._destination.check_study:
                self._destination.check_study(root, self.studies[-1])

    def _read_job(self, found: FoundObject, body: Object) -> None:
        """Check a job, and keep it if it has no errors and its runtime is available."""
        errors = self.report.errors
        runtime, available = self._resolve_runtime(found.root, found.kind, found.namespace)
        workload = read_workload(found.root, found.kind, found.namespace, self._runtime_finder(found.namespace))
        if self._register(found, body, body) and available and self.report.errors == errors:
            job = ReadJob(key_of(found.kind, found.namespace, workload.job.name), JobManifest(body, runtime), workload)
            self.jobs.append(job)
            if self._destination.check_job:
                self._destination.check_job(found.root, job)

    def _runtime_finder(self, namespace: str) -> Callable[[str, str], Object | None]:
        """Return a function that looks up a runtime, first in these files and then at the destination."""

        def find(kind: str, name: str) -> Object | None:
            key = key_of(kind, namespace, name)
            return None if key in self._unreadable else self.runtimes.get(key) or self._destination.runtimes().get(key)

        return find

    def _resolve_runtime(self, root: Field, job_kind: str, namespace: str) -> tuple[Object | None, bool]:
        """Return the runtime that a TrainJob names, and whether the job has the runtime that it needs.

        Other kinds need none, and give `(None, True)`. A missing runtime is an error, reported here or by the kind's
        reader, unless the destination may have it.
        """
        if job_kind != "TrainJob":
            return None, True
        reference = root["spec"]["runtimeRef"]
        kind, field = reference.peek("kind").value or "ClusterTrainingRuntime", reference["name"]
        name = read_name(field)
        if not (isinstance(kind, str) and is_runtime(kind) and name) or field.failed:
            return None, False
        if runtime := self._runtime_finder(namespace)(kind, name):
            return runtime, True
        key, destination = key_of(kind, namespace, name), self._destination
        siblings = (each.rpartition("/") for each in (*self.runtimes, *destination.runtimes()))
        hint = near_miss(name, tuple(other for prefix, _, other in siblings if f"{prefix}/{name}" == key))
        if key in self._unreadable or destination.may_have_more_runtimes:
            if key not in self._unreadable and not destination.is_cluster:
                field.warn(f"{kind} {name!r} is not in these files or built in, so the job is checked without it{hint}")
            field.failed = True  # So that the kind's reader does not report the runtime as missing.
        elif hint:
            field.error(f"there is no {kind} {name!r}{hint}")
        return None, False

    def _register(self, found: FoundObject, read: object, body: Object) -> bool:
        """Add the object's `body` to `everything` if it is the first with its key, and tell whether it is.

        `read` is what was read from it. A repeat whose `read` differs from the first one's is an error. An object with
        no name is never a repeat.
        """
        root, key = found.root, found.key
        if not found.name and found.kind != "Configuration":
            if found.kind in WORK_KINDS:
                key = key_of(found.kind, found.namespace, str(body["metadata"].get("generateName") or ""))
        elif key in self._firsts:
            first, place = self._firsts[key]
            if first != read:
                root.error(f"differs from the one at {place}; keep one of them")
            return False
        self._firsts[key] = read, f"{root.origin.source}:{root.line}"
        self.everything.append((key, body))
        return True


def _body_to_apply(found: FoundObject) -> Object:
    """Return the object as JSON, without what a server or the operator wrote on it if it came from `kubectl get`."""
    body: Object = plain(found.wrapper or found.root)
    body |= {"apiVersion": "v1", "kind": "ConfigMap"} if found.wrapper else {}
    given = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
    metadata = {key: value for key, value in given.items() if key not in _SET_BY_A_SERVER}
    if isinstance(metadata.get("annotations"), dict):
        metadata["annotations"].pop(names.RECORD, None)
    body.pop("status", None)
    return {"apiVersion": found.api_version, "kind": found.kind} | body | {"metadata": metadata}


def _needs_cluster(kind: str, read: object) -> str:
    """Return why a queue object is of no use on one machine, or ""."""
    queue = read if isinstance(read, ClusterQueue) else None
    if kind in CHECK_KINDS or (queue and queue.checks):
        return NO_CHECKS_HERE
    covered = (name for group in queue.groups for name in group.resources) if queue else ()
    return next((f"{name}: {NO_MIG}" for name in covered if name.startswith(MIG_PREFIX)), "")
