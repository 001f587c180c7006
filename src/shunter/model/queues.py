"""The objects that an administrator applies: queues, their quota, and how they share.

They are stored as JSON under their class names: renaming a class or a field needs a store migration.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Literal, TypeVar

from msgspec import Struct

from shunter.model.constraints import Policy, Selector, Taint, Toleration, selects

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"
CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
GPU = "nvidia.com/gpu"
GPU_MEMORY = "nvidia.com/gpumem"
GPU_CORES = "nvidia.com/gpucores"
TOTAL_GPU_MEMORY = "nvidia.com/total-gpumem"
TOTAL_GPU_CORES = "nvidia.com/total-gpucores"
DEVICE_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
"""With the name of a DeviceClass after it, this is Kubernetes' own name for the class's devices as a resource."""
PROVISIONING_CONTROLLER = "kueue.x-k8s.io/provisioning-request"
"""The `controllerName` of the admission checks that Shunter itself answers."""


class StopPolicy(StrEnum):
    NONE = "None"
    HOLD = "Hold"
    HOLD_AND_DRAIN = "HoldAndDrain"


class Quota(Struct, frozen=True):
    """The quota of one resource on one flavor.

    CPU is in thousandths, GPU memory in MiB, and the rest in whole units. A limit of None is no limit.
    """

    flavor: str
    resource: str
    nominal: int
    borrowing_limit: int | None = None
    lending_limit: int | None = None


class ResourceGroup(Struct, frozen=True):
    """Resources that one flavor must serve together. `quotas` has an entry for each pair of flavor and resource."""

    resources: tuple[str, ...]
    flavors: tuple[str, ...]
    quotas: tuple[Quota, ...]


class Fungibility(Struct, frozen=True):
    """Kueue's `flavorFungibility`: when to look past a flavor that would do."""

    try_next_before_borrowing: bool = False
    try_next_before_preempting: bool = True
    prefer_preempting_to_borrowing: bool = False


class Preemption(Struct, frozen=True):
    """A ClusterQueue's preemption policy: Kueue's withinClusterQueue, reclaimWithinCohort and borrowWithinCohort."""

    within_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"] = "Never"
    reclaim: Literal["Never", "LowerPriority", "Any"] = "Never"
    while_borrowing: bool = False
    while_borrowing_up_to: int | None = None
    """The highest priority that may be evicted for a job that borrows."""


class CheckRule(Struct, frozen=True):
    """One of a ClusterQueue's admission checks, and the flavors whose jobs must pass it. With none, all jobs must."""

    name: str
    flavors: tuple[str, ...] = ()


class Applied(Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    """The base of every queue object that an administrator applies."""

    name: str = ""

    @property
    def key(self) -> str:
        """Return what the object is known by, such as `clusterqueue/research`. Applying replaces the same key."""
        return f"{type(self).__name__.lower()}/{self.name}"


class ClusterQueue(Applied, frozen=True, kw_only=True):
    groups: tuple[ResourceGroup, ...] = ()
    cohort: str | None = None
    namespaces: Selector | None = ()
    """The selector of the namespaces that may use it. None selects no namespace."""
    strict: bool = False
    stop_policy: StopPolicy = StopPolicy.NONE
    weight: float = 1
    fungibility: Fungibility = Fungibility()
    preemption: Preemption = Preemption()
    order_by_usage: bool = False
    min_run_seconds: float | None = None
    backfill_wait_seconds: float | None = None
    """This and `min_run_seconds` override the `Defaults`, unless they are None."""
    problem: str = ""
    """Why its manifest in a cluster cannot be read. It then admits nothing."""
    checks: tuple[CheckRule, ...] = ()

    def checks_for(self, flavors: Iterable[str]) -> tuple[str, ...]:
        """Return the names of the admission checks that a job on these flavors must pass."""
        return tuple(each.name for each in self.checks if not (each.flavors and set(each.flavors).isdisjoint(flavors)))


class LocalQueue(Applied, frozen=True, kw_only=True):
    namespace: str
    cluster_queue: str
    stop_policy: StopPolicy = StopPolicy.NONE
    weight: float = 1

    @property
    def key(self) -> str:
        return f"localqueue/{self.namespace}/{self.name}"


class ResourceFlavor(Applied, frozen=True, kw_only=True):
    node_labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: str | None = None
    autoscaled: bool = False
    """Its nodes are made on demand, so jobs are admitted to it on quota alone."""
    fixed: bool = False
    """The cluster's autoscaler adds no node to it."""


class Cohort(Applied, frozen=True, kw_only=True):
    parent: str | None = None
    groups: tuple[ResourceGroup, ...] = ()
    weight: float = 1


class WorkloadPriorityClass(Applied, frozen=True, kw_only=True):
    value: int


class Topology(Applied, frozen=True, kw_only=True):
    levels: tuple[str, ...]
    """Node labels, the widest first."""


class AdmissionCheck(Applied, frozen=True, kw_only=True):
    """A condition that a job must meet once it has its quota, and the controller that says whether it does."""

    controller: str
    config: str = ""
    """The name of its ProvisioningRequestConfig, if Shunter is its controller."""
    active: bool = False
    """Whether another controller has said, in its status, that it answers this check."""


class ProvisioningRequestConfig(Applied, frozen=True, kw_only=True):
    """How a job's nodes are asked of the Cluster Autoscaler."""

    provisioning_class: str
    parameters: dict[str, str] = {}
    managed_resources: tuple[str, ...] = ()
    """Nodes are asked for only for the roles that request one of these. With none, they are for every role."""
    most_retries: int = 3
    first_backoff_seconds: int = 60
    longest_backoff_seconds: int = 1800
    node_selector: dict[str, str] = {}
    """By node label, the key in the request's `provisioningClassDetails` whose value the pods must select."""
    merge_policy: Literal["", "IdenticalPodTemplates", "IdenticalWorkloadSchedulingRequirements"] = ""


class Namespace(Applied, frozen=True, kw_only=True):
    labels: dict[str, str] = {}


class UsageSharing(Struct, frozen=True):
    """Kueue's `admissionFairSharing`: how past usage fades and is weighed."""

    half_life_seconds: float = 86400
    interval_seconds: float = 300
    weights: dict[str, float] = {}


class ReadyTimeout(Struct, frozen=True):
    """Kueue's `waitForPodsReady`: how long an admitted job may take to start, and how it is requeued if it does not."""

    seconds: float = 1800
    block_admission: bool = False
    keep_place: bool = False
    most_requeues: int | None = None
    first_backoff_seconds: float = 60
    longest_backoff_seconds: float = 3600


class Transformation(Struct, frozen=True):
    """A rule that turns a requested resource into others for quota.

    Each output is the input times its factor, in whole units of both: cores, bytes, MiB of GPU memory.
    """

    input: str
    outputs: dict[str, float] = {}
    replace: bool = False
    multiply_by: str | None = None


FairStrategy = Literal["LessThanOrEqualToFinalShare", "LessThanInitialShare"]


class Configuration(Applied, frozen=True, kw_only=True):
    """The settings that hold for all queues, as in Kueue's Configuration. There is only one, and it has no name."""

    fair_strategies: tuple[FairStrategy, ...] = ()
    """Empty when fair sharing between queues is off."""
    usage_sharing: UsageSharing = UsageSharing()
    ready: ReadyTimeout = ReadyTimeout()
    transformations: tuple[Transformation, ...] = ()
    excluded_prefixes: tuple[str, ...] = ()
    ignore_uncovered: bool = False
    manage_unlabelled: bool = False
    """On a cluster, a job that names no queue waits for the LocalQueue `default` even where there is none."""
    managed_namespaces: Selector = ()
    """The namespaces in which jobs that name no queue are queued."""
    unmanaged_resources: tuple[str, ...] = ()
    """The kinds that are queued only if they name a queue, as kubectl writes them: `pods`, `jobs.batch`."""
    device_classes: dict[str, str] = {}
    """By DeviceClass, the resource that its devices are charged as."""

    def resource_for(self, name: str) -> str:
        """Return the resource that is charged for a request of this name. Only that of a DeviceClass may differ."""
        if not name.startswith(DEVICE_CLASS_PREFIX):
            return name
        return ({"gpu.nvidia.com": GPU} | self.device_classes).get(name.removeprefix(DEVICE_CLASS_PREFIX), name)

    @property
    def key(self) -> str:
        return "configuration/default"


QueueObject = (
    ClusterQueue
    | LocalQueue
    | ResourceFlavor
    | Cohort
    | WorkloadPriorityClass
    | Topology
    | Namespace
    | Configuration
    | AdmissionCheck
    | ProvisioningRequestConfig
)


class Defaults(Struct, frozen=True):
    """The scheduling settings that come from the daemon's or the operator's own configuration."""

    policy: Policy = Policy.LEAST_WASTE
    min_run_seconds: float = 0
    backfill_wait_seconds: float = 600
    by_user: bool = False
    """Queues that have no order of their own serve first the owner who has used least."""
    autoscaler: str = ""
    """What adds nodes to the cluster for pods that cannot be scheduled, such as `Karpenter`, if anything does."""


_Kind = TypeVar("_Kind", bound=Applied)


class Catalog:
    """All the queue objects that have been applied, by kind and name. It never changes: a change makes a new one."""

    def __init__(self, objects: Iterable[QueueObject] = ()) -> None:
        self.by_key = dict(sorted({each.key: each for each in objects}.items()))
        self.cluster_queues = self._named(ClusterQueue)
        self.cohorts = self._named(Cohort)
        self.flavors = self._named(ResourceFlavor)
        self.priority_classes = self._named(WorkloadPriorityClass)
        self.topologies = self._named(Topology)
        self.checks = self._named(AdmissionCheck)
        self.provisioning_configs = self._named(ProvisioningRequestConfig)
        self.namespaces = self._named(Namespace)
        self.configuration = self._named(Configuration).get("", Configuration())
        self.local_queues = {(each.namespace, each.name): each for each in self if isinstance(each, LocalQueue)}

    def __iter__(self) -> Iterator[QueueObject]:
        return iter(self.by_key.values())

    def changed(self, applied: Iterable[QueueObject], deleted: Iterable[str] = ()) -> "Catalog":
        """Return a new catalog with these objects applied, and those with these keys deleted."""
        gone = set(deleted)
        return Catalog([*(each for each in self if each.key not in gone), *applied])

    def selects_namespace(self, selector: Selector, namespace: str) -> bool:
        """Return whether the selector matches the namespace's labels, which always include its name."""
        declared = self.namespaces.get(namespace)
        return selects(selector, (declared.labels if declared else {}) | {NAMESPACE_NAME_LABEL: namespace})

    def check_fault(self, name: str) -> str:
        """Return why no job could pass the admission check of this name, or "" if the check is active."""
        check = self.checks.get(name)
        if check is None:
            return f"there is no AdmissionCheck {name}; apply it"
        if check.controller != PROVISIONING_CONTROLLER:
            return "" if check.active else f"{check.controller} has not marked AdmissionCheck {name} as Active"
        if check.config not in self.provisioning_configs:
            return f"AdmissionCheck {name} needs the ProvisioningRequestConfig {check.config}; apply it"
        return ""

    def _named(self, kind: type[_Kind]) -> dict[str, _Kind]:
        """Return the objects of one kind, by name."""
        return {each.name: each for each in self if isinstance(each, kind)}
