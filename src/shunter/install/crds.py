"""Our own definitions of Kubeflow's and Kueue's kinds, for a cluster that lacks theirs.

The schemas are open, so that no field is pruned in silence: the webhook judges fields, and names the bad one. They
hold only the defaults that upstream's clients expect to read back, and the main fields' descriptions.
"""

from functools import cache
from importlib import resources
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from shunter.install.labels import never_pruned, our_object
from shunter.kube.operator_options import Options
from shunter.manifests.integrations.frameworks import MPI_JOB_V2
from shunter.manifests.k8s.kinds import CRD
from shunter.manifests.kubeflow.trainjob.names import EARLY_CONDITIONS
from shunter.manifests.kubeflow.v1 import mpi_over_ssh
from shunter.manifests.kueue import check_states
from shunter.model.workloads import ApiKind, Object

KUBEFLOW, TRAINER, KUEUE = GROUPS = "kubeflow.org", "trainer.kubeflow.org", "kueue.x-k8s.io"

_TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object"}
_KEEPS_UNKNOWN = "x-kubernetes-preserve-unknown-fields"


class Column(Struct, frozen=True):
    """A column that `kubectl get` prints for a kind."""

    name: str
    path: str
    type: str = "string"
    wide: bool = False


class Definition(Struct, frozen=True):
    """The description of one kind, from which `crd` builds its CustomResourceDefinition."""

    api: ApiKind
    """The kind, in the version that is stored."""
    description: str
    short_names: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    defaults: dict[str, Any] = {}
    """The default values, by dotted path under `spec`."""
    other_versions: dict[str, dict[str, Any]] = {}
    """The versions that are served besides, with no conversion, each with the defaults that it adds."""
    has_status: bool = True
    scaled: str = ""
    """The key under `spec` of the replica specs whose Workers `kubectl scale` changes. Empty if it cannot scale."""
    scheme: str = ""
    """The kind of job that needs this kind, as `--enable-scheme` names it. It is empty if every job does."""
    status_schema: Object = {}
    """The schemas of the fields of `status` that others write, or select by."""

    @property
    def name(self) -> str:
        return f"{self.api.plural}.{self.api.group}"

    @property
    def versions(self) -> tuple[str, ...]:
        return (self.api.version, *(["v1beta1"] if self.api.group == KUEUE else self.other_versions))

    @property
    def is_job(self) -> bool:
        """Whether this is a kind of training job, as opposed to a runtime, a queue or one of Katib's kinds."""
        return self.scheme == self.api.kind and not self.is_tuning

    @property
    def is_tuning(self) -> bool:
        """Whether this is Katib's Experiment or Trial."""
        return self.scheme == "Experiment"


_LAST_CONDITION = f".status['conditions','{EARLY_CONDITIONS}'][-1:]"
_STATE = Column("State", f"{_LAST_CONDITION}.type")
_MESSAGE = Column("Message", f"{_LAST_CONDITION}.message", wide=True)
_JOB_COLUMNS = (
    _STATE,
    Column("Queue", r".metadata.labels.kueue\.x-k8s\.io/queue-name"),
    Column("Reason", f"{_LAST_CONDITION}.reason"),
    _MESSAGE,
)
_QUEUE_COLUMNS = (
    Column("Active", '.status.conditions[?(@.type=="Active")].status'),
    Column("Pending Workloads", ".status.pendingWorkloads", "integer"),
    Column("Admitted Workloads", ".status.admittedWorkloads", "integer"),
    Column("Message", '.status.conditions[?(@.type=="Active")].message', wide=True),
)


def _v1_job_definition(kind: str, framework: str, scaled: str = "") -> Definition:
    """Return the definition of one of the training operator's v1 kinds, such as PyTorchJob."""
    return Definition(
        ApiKind(KUBEFLOW, "v1", kind, f"{kind.lower()}s"),
        f"A distributed {framework} job.",
        columns=_JOB_COLUMNS,
        defaults={"runPolicy": {}, "runPolicy.suspend": False} | ({f"{scaled}.Worker.replicas": 1} if scaled else {}),
        scaled=scaled,
        scheme=kind,
    )


def _runtime_definition(kind: str, whose: str, *, namespaced: bool) -> Definition:
    return Definition(
        ApiKind(TRAINER, "v1alpha1", kind, f"{kind.lower()}s", namespaced),
        f"The pods and the framework's settings that {whose} TrainJobs can start from.",
        columns=(
            Column("Framework", r".metadata.labels.trainer\.kubeflow\.org/framework"),
            Column("Nodes", ".spec.mlPolicy.numNodes", "integer"),
        ),
        defaults={
            "mlPolicy.mpi.numProcPerNode": 1,
            "mlPolicy.mpi.mpiImplementation": "OpenMPI",
            "mlPolicy.mpi.sshAuthMountPath": "/root/.ssh",
            "mlPolicy.mpi.runLauncherAsNode": False,
            "podGroupPolicy.coscheduling.scheduleTimeoutSeconds": 60,
        },
        has_status=False,
        scheme="TrainJob",
    )


def _kueue_kind(kind: str, plural: str, *, namespaced: bool = False) -> ApiKind:
    return ApiKind(KUEUE, "v1beta2", kind, plural, namespaced)


def _keyed_list(key: str, **others: Object) -> Object:
    """Return the schema of a list in which each entry can be applied by a controller of its own."""
    entry = {
        "type": "object",
        _KEEPS_UNKNOWN: True,
        "required": [key],
        "properties": {key: {"type": "string"}} | others,
    }
    return {"type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key], "items": entry}


def _condition(name: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{name}")].{field}'


WORKLOAD = _kueue_kind("Workload", "workloads", namespaced=True)
_RESERVED_IN = ".status.admission.clusterQueue"
DEFINITIONS = (
    _v1_job_definition("PyTorchJob", "PyTorch", "pytorchReplicaSpecs"),
    _v1_job_definition("TFJob", "TensorFlow"),
    _v1_job_definition("XGBoostJob", "XGBoost"),
    _v1_job_definition("JAXJob", "JAX", "jaxReplicaSpecs"),
    _v1_job_definition("PaddleJob", "PaddlePaddle", "paddleReplicaSpecs"),
    _v1_job_definition("MXJob", "MXNet"),
    replace(_v1_job_definition("MPIJob", "MPI"), other_versions={MPI_JOB_V2.version: mpi_over_ssh.DEFAULTS}),
    Definition(
        ApiKind(TRAINER, "v1alpha1", "TrainJob", "trainjobs"),
        "A training job, given as changes to a runtime.",
        columns=(*_JOB_COLUMNS, Column("Runtime", ".spec.runtimeRef.name")),
        defaults={
            "runtimeRef.apiGroup": TRAINER,
            "runtimeRef.kind": "ClusterTrainingRuntime",
            "suspend": False,
            "managedBy": f"{TRAINER}/trainjob-controller",
        },
        scheme="TrainJob",
    ),
    _runtime_definition("TrainingRuntime", "one namespace's", namespaced=True),
    _runtime_definition("ClusterTrainingRuntime", "all", namespaced=False),
    Definition(
        ApiKind(KUBEFLOW, "v1beta1", "Experiment", "experiments"),
        "A search for the best hyperparameters.",
        columns=(
            _STATE,
            Column("Trials", ".status.trials", "integer"),
            Column("Running", ".status.trialsRunning", "integer"),
            Column("Failed", ".status.trialsFailed", "integer"),
            Column("Best Trial", ".status.currentOptimalTrial.bestTrialName"),
            Column("Algorithm", ".spec.algorithm.algorithmName", wide=True),
            _MESSAGE,
        ),
        defaults={"parallelTrialCount": 3},
        scheme="Experiment",
    ),
    Definition(
        ApiKind(KUBEFLOW, "v1beta1", "Trial", "trials"),
        "One set of an Experiment's hyperparameters, and how it did.",
        columns=(
            _STATE,
            Column("Metric", ".status.observation.metrics[0].name"),
            Column("Latest", ".status.observation.metrics[0].latest"),
            Column("Kind", ".spec.runSpec.kind", wide=True),
            _MESSAGE,
        ),
        scheme="Experiment",
    ),
    Definition(
        _kueue_kind("ClusterQueue", "clusterqueues"),
        "Quota, and the rules for ordering, borrowing and preemption.",
        ("cq",),
        (
            Column("Cohort", ".spec['cohortName','cohort']"),
            Column("Strategy", ".spec.queueingStrategy", wide=True),
            *_QUEUE_COLUMNS,
        ),
        {"queueingStrategy": "BestEffortFIFO", "stopPolicy": "None"},
    ),
    Definition(
        _kueue_kind("LocalQueue", "localqueues", namespaced=True),
        "A namespace's way into a ClusterQueue.",
        ("lq", "queue", "queues"),
        (Column("ClusterQueue", ".spec.clusterQueue"), *_QUEUE_COLUMNS),
        {"stopPolicy": "None"},
    ),
    Definition(
        _kueue_kind("ResourceFlavor", "resourceflavors"),
        "A kind of node that quota is given on.",
        ("rf", "flavor", "flavors"),
        (Column("Topology", ".spec.topologyName"), Column("Node Labels", ".spec.nodeLabels", wide=True)),
        has_status=False,
    ),
    Definition(
        _kueue_kind("Cohort", "cohorts"),
        "ClusterQueues that lend quota to one another.",
        ("co",),
        (Column("Parent", ".spec.parentName"),),
    ),
    Definition(
        _kueue_kind("WorkloadPriorityClass", "workloadpriorityclasses"),
        "A named priority in the queue.",
        ("wpc",),
        (Column("Value", ".value", "integer"),),
        has_status=False,
    ),
    Definition(
        _kueue_kind("Topology", "topologies"),
        "The node labels that say how near nodes are to one another, widest first.",
        ("topo",),
        (Column("Widest Level", ".spec.levels[0].nodeLabel"),),
        has_status=False,
    ),
    Definition(
        _kueue_kind("AdmissionCheck", "admissionchecks"),
        "A condition that a job must meet once it has its quota, and the controller that answers for it.",
        ("ac",),
        (
            Column("Controller", ".spec.controllerName"),
            Column("Active", _condition("Active", "status")),
            Column("Message", _condition("Active", "message"), wide=True),
        ),
        status_schema={"conditions": _keyed_list("type")},
    ),
    Definition(
        _kueue_kind("ProvisioningRequestConfig", "provisioningrequestconfigs"),
        "How an admission check asks the Cluster Autoscaler for a job's nodes.",
        ("prc",),
        (Column("Class", ".spec.provisioningClassName"),),
        has_status=False,
    ),
    Definition(
        WORKLOAD,
        "A job's place in its queue. Shunter writes one for each job, and reads back only active, priority and checks.",
        ("wl", "kwl", "kueueworkload", "kueueworkloads"),
        (
            Column("Queue", ".spec.queueName"),
            Column("Reserved in", _RESERVED_IN),
            Column("Admitted", _condition("Admitted", "status")),
            Column("Finished", _condition("Finished", "status")),
            Column("Reason", ".status.conditions[-1:].reason"),
            Column("Message", ".status.conditions[-1:].message", wide=True),
        ),
        {"active": True},
        status_schema={
            "conditions": _keyed_list("type"),
            "admission": {"type": "object", _KEEPS_UNKNOWN: True, "properties": {"clusterQueue": {"type": "string"}}},
            "admissionChecks": _keyed_list(
                "name",
                state={"type": "string", "enum": list(check_states.STATES)},
                requeueAfterSeconds={"type": "integer", "format": "int32"},
            ),
        },
    ),
)


def definitions(options: Options) -> list[Definition]:
    """Return the definitions of the kinds that an operator with these options needs."""
    return [each for each in DEFINITIONS if not each.scheme or options.handles(each.scheme)]


def crd(definition: Definition) -> Object:
    """Return the CustomResourceDefinition for a definition."""
    api = definition.api
    names = {"kind": api.kind, "listKind": f"{api.kind}List", "plural": api.plural, "singular": api.kind.lower()}
    spec = {
        "group": api.group,
        "names": names | ({"shortNames": list(definition.short_names)} if definition.short_names else {}),
        "scope": "Namespaced" if api.namespaced else "Cluster",
        "versions": [_crd_version(definition, name) for name in definition.versions],
    }
    return never_pruned(our_object(CRD, definition.name, spec=spec))


def _crd_version(definition: Definition, name: str) -> Object:
    """Return one entry of a CRD's `versions`."""
    subresources: Object = {"status": {}} if definition.has_status else {}
    if definition.scaled:
        subresources["scale"] = {
            "specReplicasPath": f".spec.{definition.scaled}.Worker.replicas",
            "statusReplicasPath": ".status.replicaStatuses.Worker.active",
            "labelSelectorPath": ".status.replicaStatuses.Worker.selector",
        }
    selectable = [{"jsonPath": _RESERVED_IN}] if definition.api == WORKLOAD else []
    columns = [
        {"name": column.name, "type": column.type, "jsonPath": column.path} | ({"priority": 1} if column.wide else {})
        for column in (*definition.columns, Column("Age", ".metadata.creationTimestamp", "date"))
    ]
    return {
        "name": name,
        "served": True,
        "storage": name == definition.api.version,
        "schema": {"openAPIV3Schema": _schema(definition, name)},
        "additionalPrinterColumns": columns,
    } | {key: value for key, value in (("subresources", subresources), ("selectableFields", selectable)) if value}


def _schema(definition: Definition, version: str) -> Object:
    """Return a kind's OpenAPI schema, which accepts any field and holds only defaults and descriptions."""
    root: Object = _open_schema() | {"description": definition.description}
    for path, value in (definition.defaults | definition.other_versions.get(version, {})).items():
        _declare(root, path, _TYPES[type(value)])["default"] = value
    for kinds, fields in _described_fields().items():
        for path, text in fields.items() if definition.api.kind in kinds.split() else ():
            type_name, _, description = text.partition(" ")
            _declare(root, path, type_name)["description"] = description
    if definition.status_schema:
        root["properties"]["status"] = _open_schema() | {"properties": definition.status_schema}
    return root


@cache
def _described_fields() -> dict[str, dict[str, str]]:
    """Return the tables of crd_fields.yaml."""
    return dict(yaml.safe_load(resources.files(__package__).joinpath("crd_fields.yaml").read_bytes()))


def _declare(root: Object, path: str, type_name: str) -> Object:
    """Return the schema of the field at this dotted path under `spec`, and add it to `root` if it is new."""
    *parents, last = ("spec", *path.split("."))
    schema = root
    for name, its_type in (*((parent, "object") for parent in parents), (last, type_name)):
        schema = schema.setdefault("properties", {}).setdefault(name, _open_schema(its_type))
    return schema


def _open_schema(type_name: str = "object") -> Object:
    """Return the schema of a value of this type, which keeps unknown fields. An array's items are objects."""
    inner: dict[str, Object] = {
        "object": {_KEEPS_UNKNOWN: True},
        "array": {"items": {"type": "object", _KEEPS_UNKNOWN: True}},
    }
    return {"type": type_name} | inner.get(type_name, {})
