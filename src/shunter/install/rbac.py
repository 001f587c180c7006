"""RBAC: what the operator may do, worked out from its options, and the roles for its users."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from shunter.core.frameworks.runtimes import RUNTIMES
from shunter.install import db_manager
from shunter.install.crd_conversion import KUEUE_CRDS
from shunter.install.crds import DEFINITIONS, TRAINER, WORKLOAD
from shunter.install.endpoint import CERTIFICATE_SECRET
from shunter.install.labels import our_object
from shunter.install.namespaces import SHARED_NAMESPACES
from shunter.install.scope import Scope
from shunter.kube import autoscalers
from shunter.kube.operator_options import CONFIG_MAP, LAST_VALID_CONFIG_MAP, NAME, KindName, Options
from shunter.kube.upstream_controllers import LEASE_NAMES
from shunter.manifests.k8s import kinds
from shunter.model.workloads import ApiKind, Object

_RBAC = kinds.ROLE.group
WATCH = ("list", "watch")
READ = ("get", *WATCH)
WRITE = ("create", "update", "patch", "delete", "deletecollection")
_MANAGE = ("get", "create", "patch", "delete")
"""The verbs for the objects that the operator makes beside a job's pods, and keeps up to date."""
EVERYONE = {"apiGroup": _RBAC, "kind": "Group", "name": "system:authenticated"}
Resolver = Callable[[KindName], ApiKind]


class Rule(NamedTuple):
    """One RBAC rule."""

    group: str
    resources: tuple[str, ...]
    verbs: tuple[str, ...]
    names: tuple[str, ...] = ()

    def as_object(self) -> Object:
        rule = {"apiGroups": [self.group], "resources": list(self.resources), "verbs": list(self.verbs)}
        return rule | ({"resourceNames": list(self.names)} if self.names else {})


def allow(apis: Iterable[ApiKind], verbs: tuple[str, ...], subresource: str = "") -> list[Rule]:
    """Return the rules that allow these verbs on these kinds, one rule for each API group."""
    resources: dict[str, list[str]] = {}
    for api in apis:
        resources.setdefault(api.group, []).append(f"{api.plural}/{subresource}".rstrip("/"))
    return [Rule(group, tuple(dict.fromkeys(plurals)), verbs) for group, plurals in resources.items()]


def cluster_rules(options: Options, resolve: Resolver) -> list[Rule]:
    """Return the rules of the operator's ClusterRole. `resolve` finds the plural of a kind that an option names."""
    scope = Scope.of(options)
    frameworks = [each.api for each in scope.frameworks]
    with_status = [each.api for each in DEFINITIONS if each.api.group == WORKLOAD.group and each.has_status]
    # For HAMi's node lock and handshake, and the extender's binds.
    extender = [Rule("", ("nodes",), ("get", "patch")), Rule("", ("pods/binding",), ("create",))]
    return [
        Rule("", ("nodes", "namespaces", "resourcequotas"), WATCH),
        *allow([kinds.LIMIT_RANGE, kinds.RUNTIME_CLASS, kinds.MUTATING], WATCH),
        # To take our label off Kubeflow's namespaces.
        Rule("", ("namespaces",), ("get", "patch"), SHARED_NAMESPACES),
        *(extender if options.scheduler_name else ()),
        Rule("scheduling.k8s.io", ("priorityclasses",), WATCH),
        Rule("", ("events",), ("create", "patch")),
        # Without training kinds, `create` is only for placeholders, and for dry runs of a job's pods.
        Rule("", ("pods",), (*READ, "create", "patch", "delete")),
        *allow(scope.queues, (*WATCH, "patch")),
        *allow(with_status, ("patch",), "status"),
        *allow([WORKLOAD], (*WATCH, "create", "patch", "delete")),
        Rule(kinds.DEVICE_CLASS.group, ("deviceclasses", "resourceclaims", "resourceclaimtemplates"), WATCH),
        *allow([kinds.STATEFUL_SET] if kinds.POD in scope.queued else (), (*WATCH, "patch")),
        # To find an autoscaler, and to ask it for nodes.
        Rule("", ("configmaps",), WATCH, (autoscalers.STATUS_CONFIG_MAP,)),
        Rule(autoscalers.NODE_POOL.group, ("nodepools",), WATCH),
        *allow([kinds.PROVISIONING_REQUEST], (*WATCH, "create", "delete")),
        *allow([kinds.POD_TEMPLATE], ("create", "delete")),
        *allow(frameworks, (*READ, "patch")),
        *allow((each.api for each in scope.frameworks if each.is_batch_job or each.stops), ("patch",), "status"),
        *_training_rules(options, scope),
        *_tuning_rules(scope, map(resolve, options.trial_resources)),
        *allow(map(resolve, options.watched), WATCH),
        # To tell whether an upstream controller is still running, and to take over from Kueue.
        Rule("apps", ("deployments",), WATCH),
        *allow([kinds.CLUSTER_ROLE_BINDING], WATCH),
        Rule(kinds.LEASE.group, ("leases",), WATCH, LEASE_NAMES),
        Rule("", ("configmaps",), WATCH, ("kueue-manager-config",)),
        Rule(kinds.CRD.group, (kinds.CRD.plural,), (*WATCH, "patch"), KUEUE_CRDS),
        Rule(
            kinds.MUTATING.group,
            (kinds.MUTATING.plural, kinds.VALIDATING.plural),
            (*WATCH, "patch", "get", "update") if options.webhook_url else (*WATCH, "patch"),
            (NAME,),
        ),
    ]


def _training_rules(options: Options, scope: Scope) -> list[Rule]:
    """Return the cluster-wide rules that the enabled kinds of training job need."""
    if not scope.training:
        return []
    rules = [
        *allow(scope.training, (*READ, "patch", "delete")),
        *allow(scope.training, ("patch",), "status"),
        Rule("", ("services",), (*WATCH, *_MANAGE)),
        # The Secrets hold the ends of pods' logs, and MPI jobs' SSH keys. Neither verb lets it read one.
        Rule("", ("pods/log",), ("get",)),
        Rule("", ("secrets",), ("create", "update")),
    ]
    if options.handles("TrainJob") or options.handles("MPIJob"):
        rules.append(Rule("", ("configmaps",), _MANAGE))
    if options.handles("TrainJob"):
        rules += [
            *allow(scope.runtimes, READ),
            # The JobSets that Kubeflow Trainer made before the cut-over.
            Rule("jobset.x-k8s.io", ("jobsets",), (*WATCH, "delete")),
            Rule(TRAINER, ("clustertrainingruntimes",), ("create",)),
            Rule(TRAINER, ("clustertrainingruntimes",), ("update",), tuple(RUNTIMES)),
            # The initializers' volume.
            Rule("", ("persistentvolumeclaims",), ("get", "create")),
        ]
    if options.handles("PyTorchJob"):
        rules.append(Rule("autoscaling", ("horizontalpodautoscalers",), _MANAGE))
    if options.handles("MPIJob"):
        rules += [
            Rule("", ("serviceaccounts",), _MANAGE),
            Rule(_RBAC, ("roles", "rolebindings"), _MANAGE),
            # The operator lets a launcher exec into its workers, and may grant only a right that it has itself.
            Rule("", ("pods/exec",), ("get", "create")),
        ]
    if options.pod_group:
        rules += allow([options.pod_group], (*WATCH, *_MANAGE))
    return rules


def _tuning_rules(scope: Scope, further: Iterable[ApiKind]) -> list[Rule]:
    """Return the cluster-wide rules that Experiments need. `further` are the other kinds that trials may be."""
    if not scope.tuning:
        return []
    experiment, trial = scope.tuning
    templates = [
        *scope.training,
        *(each.api for each in scope.frameworks if each.succeeded and not each.wraps),
        *further,
    ]
    return [
        *allow([experiment], (*READ, "patch")),
        *allow([trial, *templates], (*WATCH, *_MANAGE)),
        *allow(scope.tuning, ("patch",), "status"),
        # Many kinds own their pods through a Job.
        Rule("batch", ("jobs",), ("get",)),
        # Printed metrics, trial templates, and pbt's checkpoints.
        Rule("", ("pods/log", "configmaps"), ("get",)),
        Rule("", ("persistentvolumeclaims",), ("get", "create")),
    ]


def own_namespace_rules(options: Options) -> list[Rule]:
    """Return the rules of the operator's Role in its own namespace."""
    # The Lease of each pod's kube-scheduler is named after the pod.
    of_schedulers = ("get", "update", "patch") if options.scheduler_name else ()
    return [
        Rule(kinds.LEASE.group, ("leases",), ("create", *of_schedulers)),
        Rule(kinds.LEASE.group, ("leases",), ("get", "update"), (NAME,)),
        Rule("", ("secrets",), ("create",)),
        Rule("", ("secrets",), (*READ, "update"), (CERTIFICATE_SECRET,)),
        Rule("", ("configmaps",), WATCH, (CONFIG_MAP,)),
        Rule("", ("configmaps",), ("create",)),
        Rule("", ("configmaps",), (*WATCH, "patch"), (LAST_VALID_CONFIG_MAP,)),
        # For a dry run, which shows whether the API server adds tolerations.
        Rule("", ("pods",), ("create",)),
        *(_db_manager_rules() if options.handles("Experiment") else ()),
    ]


def _db_manager_rules() -> list[Rule]:
    """Return the rules that let the leader make itself the endpoint of the DB manager's Service."""
    slices = kinds.ENDPOINT_SLICE
    return [
        Rule("", ("services",), ("get",), (db_manager.SERVICE,)),
        Rule(slices.group, (slices.plural,), ("create",)),
        Rule(slices.group, (slices.plural,), ("get", "patch"), (db_manager.SERVICE,)),
    ]


def role_and_binding(name: str, namespace: str, rules: Iterable[Rule], subject: Object) -> list[Object]:
    """Return a role with these rules and its binding to the subject. With no namespace they span the cluster."""
    role, binding = (kinds.ROLE, kinds.ROLE_BINDING) if namespace else (kinds.CLUSTER_ROLE, kinds.CLUSTER_ROLE_BINDING)
    reference = {"apiGroup": _RBAC, "kind": role.kind, "name": name}
    return [
        our_object(role, name, namespace, rules=[rule.as_object() for rule in rules]),
        our_object(binding, name, namespace, roleRef=reference, subjects=[dict(subject)]),
    ]


def operator_roles(options: Options, resolve: Resolver) -> list[Object]:
    """Return the operator's service account, with its roles and their bindings."""
    namespace = options.system_namespace
    account = {"kind": kinds.SERVICE_ACCOUNT.kind, "name": NAME, "namespace": namespace}
    return [
        our_object(kinds.SERVICE_ACCOUNT, NAME, namespace),
        *role_and_binding(NAME, "", cluster_rules(options, resolve), account),
        *role_and_binding(NAME, namespace, own_namespace_rules(options), account),
    ]


def user_roles(options: Options) -> list[Object]:
    """Return the ClusterRoles for users, and the binding that lets everyone read ClusterTrainingRuntimes.

    The roles are aggregated into Kubernetes' own `view` and `edit`, and so into `admin`. They let nobody write a
    status, a queue, a Workload or a Trial. One more role, bound to nobody, is for admission checks' controllers.
    """
    scope = Scope.of(options)
    scaled = [each.api for each in DEFINITIONS if each.scaled and each.api in scope.training]
    viewing = allow([*scope.training, *scope.tuning, *scope.runtimes, *scope.queues, WORKLOAD], READ)
    viewing += allow(scaled, ("get",), "scale")
    editing = allow([*scope.submitted, *(api for api in scope.runtimes if api.namespaced)], WRITE)
    editing += allow(scaled, ("update", "patch"), "scale")
    roles = [
        our_object(
            kinds.CLUSTER_ROLE,
            f"{NAME}-{verb}",
            labels={f"{_RBAC}/aggregate-to-{verb}": "true"},
            rules=[rule.as_object() for rule in rules],
        )
        for verb, rules in (("view", viewing), ("edit", viewing + editing))
    ]
    checked = [WORKLOAD, *(api for api in scope.queues if api.kind == "AdmissionCheck")]
    answering = [*allow(checked, READ), *allow(checked, ("get", "update", "patch"), "status")]
    roles.append(
        our_object(kinds.CLUSTER_ROLE, f"{NAME}-check-controller", rules=[rule.as_object() for rule in answering])
    )
    # A RoleBinding cannot grant these, and no SDK can submit a job without them.
    public = allow((api for api in scope.runtimes if not api.namespaced), READ)
    return roles + (role_and_binding(f"{NAME}-runtimes", "", public, EVERYONE) if public else [])
