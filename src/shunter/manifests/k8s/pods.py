"""Reads pod templates: what their pods need, and where they may run.

Keys that no pod has are reported by `Field.finish`. A reader of objects that an API server has validated need not call
it, and so accepts the fields that Kubernetes gains later.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from shunter.manifests.hami import resources
from shunter.manifests.k8s import names
from shunter.manifests.k8s.containers import check_containers, check_resources, read_share
from shunter.manifests.k8s.devices import read_claims
from shunter.manifests.k8s.meta import (
    METADATA_KEYS,
    read_annotations,
    read_label_key,
    read_labels,
    read_tolerations,
)
from shunter.manifests.k8s.requests import Amounts, extras_of, host_ports, mappings, pod_requests
from shunter.manifests.k8s.topology import read_topology
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.objects import plain
from shunter.model.constraints import NODE_NAME_FIELD, Constraints, Requirement, Selector, selector_of
from shunter.model.errors import InvalidInputError
from shunter.model.job import Role
from shunter.model.limits import size_of
from shunter.model.queues import CPU, GPU, MEMORY, PODS
from shunter.model.resources import Resources, others_of
from shunter.model.workloads import Object, PodSet

DEFAULT_GRACE_SECONDS = 30
MOST_VALUES_OF_PODS = 5_000_000
_SPEC_KEYS = frozenset(
    """activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy enableServiceLinks
    ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname hostnameOverride imagePullSecrets
    initContainers nodeName nodeSelector os overhead preemptionPolicy priority priorityClassName readinessGates
    resourceClaims resources restartPolicy runtimeClassName schedulerName schedulingGates schedulingGroup
    securityContext serviceAccount serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
    terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes workloadRef""".split()  # noqa: SIM905
)
_OWN_SCHEDULERS = ("", "default-scheduler", "hami-scheduler")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def read_pod_set(
    template: Field, role: str, replicas: int, container: str = "", *, slice_size: int = 0
) -> tuple[Role, PodSet]:
    """Read a pod template into the Role that is queued and the PodSet from which its pods are made.

    The main container is the one that `container` names, or else the template's default one, or else the first.
    `slice_size` is the size of the role's topology slices, if the kind gives one and the template does not.
    """
    metadata, spec = template["metadata"], template["spec"]
    for part in (template, spec, spec["containers"]):
        if not part or part.value == []:
            part.error("is required")
            break
    metadata.allow(METADATA_KEYS)
    spec.allow(_SPEC_KEYS)
    read_labels(metadata["labels"])
    annotations = read_annotations(metadata["annotations"])
    containers = check_containers(spec)
    _check_spec(spec)

    body = plain(spec) if isinstance(spec.value, dict) else {}
    amounts = pod_requests(body)
    extras = extras_of(amounts)
    constraints = _read_constraints(metadata["annotations"], annotations, spec)
    if topology := read_topology(metadata["annotations"], replicas, slice_size):
        constraints = replace(constraints, topology=topology)
    # A topology request is kept by pinning the pods, and a node that lacks the devices then has the job planned anew.
    unmodelled = _unmodelled_constraint(body, annotations) or (
        "its claims" if constraints.claims and not topology else ""
    )
    if unmodelled and topology and topology.levels:
        metadata["annotations"].warn(
            f"because of {unmodelled}, kube-scheduler chooses the nodes, so the topology may not hold"
        )
    main = next((name for name in (container, annotations.get(names.CONTAINER), *containers) if name in containers), "")
    own_metadata = plain(metadata) if isinstance(metadata.value, dict) else {}
    return (
        Role(role, replicas, 1, _to_resources(amounts), read_share(spec), constraints, extras=extras),
        PodSet({"metadata": own_metadata, "spec": body}, main or "", pinned=not unmodelled),
    )


def check_size_of_pods(spec: Field, roles: Sequence[Role], pod_sets: dict[str, PodSet]) -> None:
    """Report an error on `spec` if the manifests of all the job's pods would hold too many values together.

    It is for the kinds whose pods Shunter makes, each as a copy of its template.
    """
    values = sum(role.replicas * size_of(pod_sets[role.name].template).values for role in roles)
    if values > MOST_VALUES_OF_PODS:
        spec.error(f"its pods have {values:,} values in all, and the most is {MOST_VALUES_OF_PODS:,}")


def pod_use(spec: Object) -> Resources:
    """Return the CPU, memory and cards that the spec asks for. It never raises."""
    return _to_resources(pod_requests(spec))


def pod_room(pod: Object, ignored: Collection[str] = (), added_ports: Iterable[int] = ()) -> Resources:
    """Return the room that kube-scheduler counts against the pod's node, host ports and the pod itself included.

    `ignored` names resources to leave out, other than CPU, memory and cards. `added_ports` are container ports to count
    beside those in the spec. It never raises.
    """
    amounts = pod_requests(pod["spec"], pod.get("status"), exact=True)
    others = {name: amount for name, amount in extras_of(amounts) if name not in ignored}
    return replace(_to_resources(amounts), others=others_of(others | host_ports(pod["spec"], added_ports) | {PODS: 1}))


def grace_seconds(pod_sets: dict[str, PodSet]) -> int:
    """Return the longest time that any of these pods may take to stop."""
    asked = [pod_set.template["spec"].get("terminationGracePeriodSeconds") for pod_set in pod_sets.values()]
    return max((max(0, each) if isinstance(each, int) else DEFAULT_GRACE_SECONDS for each in asked), default=0)


def _to_resources(amounts: Amounts) -> Resources:
    return Resources(amounts.get(CPU, 0), amounts.get(MEMORY, 0), amounts.get(GPU, 0))


def _check_spec(spec: Field) -> None:
    """Check the types of a pod spec's fields, only as deep as Shunter reads or adds to them."""
    for key in spec.names():
        if key in ("volumes", "schedulingGates", "imagePullSecrets", "topologySpreadConstraints"):
            for entry in spec[key].items():
                entry.names()
                entry.peek("name").text()
        elif key in ("nodeName", "schedulerName", "priorityClassName", "runtimeClassName", "serviceAccountName"):
            spec[key].text()
        elif key == "terminationGracePeriodSeconds":
            spec[key].integer(0, 0)
        elif key == "resources":
            check_resources(spec[key])


def _read_constraints(field: Field, annotations: dict[str, str], spec: Field) -> Constraints:
    """Read where the pod may run: its selectors, affinity, tolerations and rules for cards."""
    constraints = Constraints()
    if not annotations.keys().isdisjoint(resources.ANNOTATIONS):
        try:
            constraints = resources.read_constraints(annotations)
        except InvalidInputError as error:
            field.error(str(error))
    selector = selector_of(read_labels(spec["nodeSelector"]))
    if node := spec["nodeName"].text():
        selector += (Requirement(NODE_NAME_FIELD, "In", (node,)),)
    return replace(
        constraints,
        node_selector=selector,
        node_affinity=_read_node_affinity(spec["affinity"]),
        tolerations=read_tolerations(spec["tolerations"], of_pod=True),
        claims=read_claims(spec["resourceClaims"]),
    )


def _read_node_affinity(affinity: Field) -> tuple[Selector, ...]:
    if not affinity:
        return ()
    affinity.ignore("podAffinity", "podAntiAffinity")
    affinity["nodeAffinity"].ignore(_PREFERRED)
    required = affinity["nodeAffinity"][_REQUIRED]
    for part in (affinity, affinity["nodeAffinity"], required):
        part.names()
    return tuple(_read_term(term) for term in required["nodeSelectorTerms"].items(least=1))


def _read_term(term: Field) -> Selector:
    """Read one term of a required node affinity."""
    requirements = [
        *(_read_requirement(each, read_label_key(each["key"].required())) for each in term["matchExpressions"].items()),
        *(_read_requirement(each, each["key"].choice(NODE_NAME_FIELD)) for each in term["matchFields"].items()),
    ]
    # To Kubernetes an empty term selects no node.
    return tuple(requirements) or (Requirement(NODE_NAME_FIELD, "DoesNotExist"),)


def _read_requirement(expression: Field, key: str) -> Requirement:
    values, operator = tuple(value.text() for value in expression["values"].items()), expression["operator"].required()
    return Requirement(key, operator.choice("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"), values)


def _unmodelled_constraint(spec: Object, annotations: dict[str, str]) -> str:
    """Name the first thing in the spec that bears on the choice of node and that placement does not model, or ""."""
    for key in ("topologySpreadConstraints", "schedulingGroup", "workloadRef"):
        if spec.get(key):
            return key
    if (spec.get("schedulerName") or "") not in _OWN_SCHEDULERS:
        return "schedulerName"
    if any(gate.get("name") != names.GATE for gate in mappings(spec.get("schedulingGates"))):
        return "schedulingGates"
    shared = annotations.get(names.SHARED_CLAIMS, "").split(",")
    for volume in mappings(spec.get("volumes")):
        claims = mappings([volume.get("persistentVolumeClaim")])
        if volume.get("ephemeral") or any(claim.get("claimName") not in shared for claim in claims):
            return "a volume claim"
    for affinity in mappings([spec.get("affinity")]):
        if affinity.get("podAffinity") or affinity.get("podAntiAffinity"):
            return "affinity to other pods"
        if any(each.get(_PREFERRED) for each in mappings([affinity.get("nodeAffinity")])):
            return "a preferred node affinity"
    return ""
