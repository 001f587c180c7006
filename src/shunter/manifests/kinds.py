"""Lists the kinds that can be applied. To add a kind of queue object, write its reader and add a row here."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from shunter.manifests.integrations.frameworks import MPI_JOB_V2, read_frameworks
from shunter.manifests.k8s.kinds import CONFIG_MAP, POD
from shunter.manifests.k8s.meta import read_namespace
from shunter.manifests.k8s.names import AUTOSCALED
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.kubeflow.trainjob import RUNTIME_KINDS
from shunter.manifests.kueue import checks, configuration, queue_kinds
from shunter.manifests.parsing.fields import Field
from shunter.model.queues import QueueObject


class Kind(Struct, frozen=True):
    """A kind of queue object, such as ClusterQueue, with its versions and its reader."""

    api_versions: tuple[str, ...]
    """The newest comes first."""
    read: Callable[[Field, str, str], QueueObject]
    """The reader takes the object, its name and its namespace. It returns an object even if it reports problems."""
    scope: Literal["cluster", "namespace", "unnamed"] = "cluster"
    annotations: tuple[str, ...] = ()
    """The `shunter/` annotations that the kind accepts."""


_KUEUE = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
_KUEUE_SINCE_ALPHA = (*_KUEUE, "kueue.x-k8s.io/v1alpha1")

KINDS = {
    "ClusterQueue": Kind(_KUEUE, queue_kinds.read_cluster_queue, annotations=queue_kinds.CLUSTER_QUEUE_ANNOTATIONS),
    "LocalQueue": Kind(_KUEUE, queue_kinds.read_local_queue, scope="namespace"),
    "ResourceFlavor": Kind(_KUEUE, queue_kinds.read_resource_flavor, annotations=(AUTOSCALED,)),
    "Cohort": Kind(_KUEUE_SINCE_ALPHA, queue_kinds.read_cohort),
    "WorkloadPriorityClass": Kind(_KUEUE, queue_kinds.read_priority_class),
    "Topology": Kind(_KUEUE_SINCE_ALPHA, queue_kinds.read_topology),
    "AdmissionCheck": Kind(_KUEUE, checks.read_admission_check),
    "ProvisioningRequestConfig": Kind(_KUEUE, checks.read_provisioning_config),
    "Namespace": Kind(("v1",), read_namespace),
    "Configuration": Kind(
        tuple(f"config.{version}" for version in _KUEUE), configuration.read_configuration, scope="unnamed"
    ),
}

FRAMEWORKS = {framework.api.kind: framework for framework in read_frameworks(())}
JOB_KINDS = {kind: each.api for kinds in (TRAINING_KINDS, FRAMEWORKS) for kind, each in kinds.items()} | {"Pod": POD}
WORK_KINDS = JOB_KINDS | {api.kind: api for api in (*RUNTIME_KINDS, EXPERIMENT)}
"""The kinds of jobs, runtimes and studies. Their readers are in `workloads`, `kubeflow` and `katib`."""
API_VERSIONS = {name: kind.api_versions for name, kind in KINDS.items()}
API_VERSIONS |= {name: (api.api_version,) for name, api in WORK_KINDS.items()}
API_VERSIONS[MPI_JOB_V2.kind] += (MPI_JOB_V2.api_version,)


def is_runtime(kind: str) -> bool:
    """Tell whether the kind is TrainingRuntime or ClusterTrainingRuntime."""
    return any(kind == api.kind for api in RUNTIME_KINDS)


def is_namespaced(kind: str) -> bool:
    if kind == CONFIG_MAP.kind:
        return True
    return WORK_KINDS[kind].namespaced if kind in WORK_KINDS else KINDS[kind].scope == "namespace"


def key_of(kind: str, namespace: str, name: str) -> str:
    """Return the key that identifies an object, such as `clusterqueue/research` or `pytorchjob/default/mnist`."""
    name = "default" if kind == "Configuration" else name
    return f"{kind.lower()}/{namespace}/{name}" if is_namespaced(kind) else f"{kind.lower()}/{name}"
