"""Finds what would behave differently once the upstream controllers that still run have stopped."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain

from shunter.install.doctor.configuration import find_kueue_config_map, find_own_config_map
from shunter.install.doctor.survey import served_kind
from shunter.install.leftovers import WORKLOAD
from shunter.install.scope import Scope
from shunter.kube.api.client import BlockingApi
from shunter.kube.kueue_configuration import read_configuration
from shunter.kube.operator_options import CONFIGURATION_KEY, KindName, Options
from shunter.kube.upstream_controllers import KUEUE
from shunter.manifests.integrations.common import job_owner, label_of, without_status
from shunter.manifests.integrations.webhook import check_new
from shunter.manifests.k8s import kinds
from shunter.manifests.k8s.conditions import true_conditions
from shunter.manifests.k8s.names import QUEUE
from shunter.manifests.katib.experiment import read_experiment
from shunter.manifests.katib.names import COMPONENT_LABEL, EXPERIMENT, TRIAL_TEMPLATES
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.kubeflow.trainjob import RUNTIME_KINDS
from shunter.manifests.kueue.configuration import CONTROLLER_SETTINGS_WARNING
from shunter.manifests.kueue.served import QUEUE_KINDS, read_stored_queue_object
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import at, with_value
from shunter.manifests.parsing.problems import ManifestError
from shunter.manifests.reading import read_manifests
from shunter.model.findings import Finding
from shunter.model.workloads import ApiKind, Object

_CHECK = "cut-over"
_QUEUED_BY_POD = (ApiKind("apps", "v1", "ReplicaSet", "replicasets"), kinds.STATEFUL_SET, kinds.LEADER_WORKER_SET)


class CutOver:
    """Finds what a cut-over would change, by reading the cluster's queues and unfinished jobs as the operator would."""

    def __init__(self, api: BlockingApi, options: Options, running: Container[str]) -> None:
        """Prepare the checks. `running` has the frameworks whose upstream controllers run."""
        self._api, self._options, self._running, self._scope = api, options, running, Scope.of(options)
        self._refused_queues: set[str] = set()

    def findings(self) -> Iterator[Finding]:
        """Yield a warning for each object that Shunter would treat differently, or one finding that all is well."""
        checks = []
        if KUEUE in self._running:
            checks += [self._check_settings(), self._check_queues(), self._check_queued_jobs(), self._check_workloads()]
        checks += [self._check_training_jobs(), self._check_experiments()]
        is_clear = True
        for finding in chain(*checks):
            is_clear = False
            yield finding
        if is_clear:
            yield Finding(_CHECK, "ok", "Shunter can take over every queue and unfinished job as it is written")

    def _check_settings(self) -> Iterator[Finding]:
        """Warn if Shunter would refuse Kueue's Configuration, or ignore a part of it."""
        if found := find_own_config_map(self._api, self._options.system_namespace) or find_kueue_config_map(self._api):
            read = partial(_read_settings, found)
            yield from _check_readable(found, "would be ignored in favour of the default settings", read)

    def _check_queues(self) -> Iterator[Finding]:
        """Warn of each of Kueue's queue objects that Shunter would refuse, or ignore a part of.

        It notes the refused ClusterQueues for `_check_workloads`, which must run after it.
        """
        for kind in QUEUE_KINDS:
            for each in self._list_if_served(KindName(kind, "", WORKLOAD.group)):
                try:
                    if warnings := read_stored_queue_object(each)[1]:
                        yield _warning_about(each, "would be read in part", warnings)
                except ManifestError as error:
                    if kind == "ClusterQueue":
                        self._refused_queues.add(each["metadata"]["name"])
                    consequence = "would admit nothing" if kind == "ClusterQueue" else "would count as absent"
                    yield _warning_about(each, consequence, error.problems)

    def _check_queued_jobs(self) -> Iterator[Finding]:
        """Warn of each unfinished job or pod with a queue label that Shunter would refuse, or ignore a part of."""
        frameworks = self._scope.frameworks
        for api in self._scope.queued:
            framework = next((each for each in frameworks if each.api == api), None)
            for job in self._list_if_served(api, QUEUE):
                is_over = framework.end(job) if framework else at(job, ("status", "phase")) in ("Succeeded", "Failed")
                if not is_over:
                    consequence = "would be suspended, and never start" if framework else "would not be queued"
                    # A pod that has started names its node, which a new one may not.
                    as_new = job if framework else with_value(job, ("spec", "nodeName"), None)
                    read = partial(check_new, as_new, frameworks, job["metadata"]["namespace"])
                    yield from _check_readable(job, consequence, read)

    def _check_workloads(self) -> Iterator[Finding]:
        """Warn of each unfinished Workload whose kind Shunter does not queue, or whose ClusterQueue it would refuse.

        Kueue keeps a Workload for each job that it manages, so this finds jobs of kinds that Shunter does not know.
        """
        handled = [*self._scope.training, *self._scope.queued, *_QUEUED_BY_POD]
        routes = {
            (each["metadata"]["namespace"], each["metadata"]["name"]): at(each, ("spec", "clusterQueue"))
            for each in self._list_if_served(KindName("LocalQueue", "", WORKLOAD.group))
        }
        for workload in self._list_if_served(WORKLOAD):
            conditions, metadata = true_conditions(workload), workload["metadata"]
            if "Finished" in conditions:
                continue
            owner = next(iter(metadata.get("ownerReferences") or ()), {"kind": "Workload", "name": metadata["name"]})
            name = f"{owner['kind']} {metadata['namespace']}/{owner['name']}"
            queue = routes.get((metadata["namespace"], at(workload, ("spec", "queueName"))))
            consequence = "would hold no quota" if "Admitted" in conditions else "would never start"
            is_pod = owner["kind"] == kinds.POD.kind and kinds.POD in handled
            if not (is_pod or job_owner(workload, handled)):
                message = f"{name} {consequence}, since Shunter does not queue its kind"
                yield Finding(_CHECK, "warning", message, "describe the kind with --framework, or let it finish first")
            elif queue in self._refused_queues:
                message = f"{name} {consequence}, since its ClusterQueue is {queue}"
                yield Finding(_CHECK, "warning", message, "mend that queue")

    def _check_training_jobs(self) -> Iterator[Finding]:
        """Warn of each unfinished training job that Shunter would refuse, or ignore a part of."""
        for api in (each for each in self._scope.training if each.framework in self._running):
            for job in self._list_if_served(api):
                if not TRAINING_KINDS[api.kind].is_over(job):
                    read = partial(self._read_training, job)
                    yield from _check_readable(job, "would be neither started nor adopted", read)

    def _read_training(self, job: Object) -> Sequence[str]:
        """Read a training job as the operator would, and return the warnings."""
        kind, namespace = TRAINING_KINDS[job["kind"]], job["metadata"]["namespace"]

        def find_runtime(runtime_kind: str, name: str) -> Object | None:
            return self._runtimes.get((runtime_kind, namespace, name)) or self._runtimes.get((runtime_kind, "", name))

        return read_object(without_status(job), lambda root: kind.read(root, namespace, find_runtime))[1]

    @cached_property
    def _runtimes(self) -> dict[tuple[str, str, str], Object]:
        """The cluster's runtimes, by kind, namespace and name."""
        listed = (each for kind in RUNTIME_KINDS for each in self._list_if_served(kind))
        return {(it["kind"], it["metadata"].get("namespace", ""), it["metadata"]["name"]): it for it in listed}

    def _check_experiments(self) -> Iterator[Finding]:
        """Warn of each unfinished Experiment that Shunter would refuse, or ignore a part of."""
        takes_over = self._scope.tuning and EXPERIMENT.framework in self._running
        for each in self._list_if_served(EXPERIMENT) if takes_over else ():
            if not at(each, ("status", "completionTime")):
                yield from _check_readable(each, "would start no more trials", partial(self._read_experiment, each))

    def _read_experiment(self, manifest: Object) -> Sequence[str]:
        """Read an Experiment as the operator would, and return the warnings."""
        own = manifest["metadata"]["namespace"]

        def find_template(namespace: str, name: str, key: str) -> str | None:
            found = self._api.get(kinds.CONFIG_MAP, namespace, name)
            if found and namespace != own and label_of(found, COMPONENT_LABEL) != TRIAL_TEMPLATES:
                label = f"{COMPONENT_LABEL}: {TRIAL_TEMPLATES}"
                raise ManifestError([f"its template is in another namespace, so {namespace}/{name} needs `{label}`"])
            text: str | None = at(found, ("data", key))
            return text

        return read_object(without_status(manifest), lambda root: read_experiment(root, own, find_template))[1]

    def _list_if_served(self, kind: ApiKind | KindName, selector: str = "") -> list[Object]:
        """Return the kind's objects, or none if the cluster lacks it. Kueue's are read in their newest version."""
        found = served_kind(self._api, kind)
        return self._api.list(found, selector=selector) if found else []


def _read_settings(config_map: Object) -> Sequence[str]:
    """Read the Configuration in a ConfigMap, and return the warnings. Raises ManifestError.

    Warnings about Kueue's own ports and the like are left out: every Configuration sets them, and no job is affected.
    """
    read_configuration(config_map)
    warnings = read_manifests([(CONFIGURATION_KEY, config_map["data"][CONFIGURATION_KEY].encode())]).warnings
    return [each for each in warnings if CONTROLLER_SETTINGS_WARNING not in each]


def _check_readable(manifest: Object, consequence: str, read: Callable[[], Sequence[str]]) -> Iterator[Finding]:
    """Call `read`, and yield a warning about the object if that returns warnings or raises ManifestError.

    `consequence` says what would happen to an object that is refused, such as "would start no more trials".
    """
    try:
        if warnings := read():
            yield _warning_about(manifest, "would be read in part", warnings)
    except ManifestError as error:
        yield _warning_about(manifest, consequence, error.problems)


def _warning_about(manifest: Object, consequence: str, causes: Sequence[str]) -> Finding:
    """Return the warning that names the object, the consequence for it, and the causes."""
    metadata = manifest["metadata"]
    name = "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))
    details = (cause.removeprefix(f"{manifest['kind']} {metadata['name']}: ") for cause in causes)
    return Finding(_CHECK, "warning", f"{manifest['kind']} {name} {consequence}: {'; '.join(details)}")
