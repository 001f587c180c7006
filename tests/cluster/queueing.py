"""Queues, nodes and records for the tests of the kinds whose pods others make."""

from shunter.kube.record import read_record
from tests.cluster.harness import wait_until
from tests.manifests.queued_samples import KUEUE

HIGH = {f"{KUEUE}priority-class": "queued-high"}
SPOT = {"key": "spot", "operator": "Exists"}
RACK = "example.com/rack"


def kueue(kind, name, **fields):
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, **fields}


def furnish(cluster, kubelet):
    """Flavors `steady` (node steady), `spot` (node spot, tainted) and `racked` (two racks of two small nodes)."""
    kubelet.add_node("steady", cpu=64, labels={"pool": "steady"})
    kubelet.add_node("spot", cpu=64, labels={"pool": "spot"}, taints=[{"key": "spot", "effect": "NoSchedule"}])
    for name in ("a1", "a2", "b1", "b2"):
        kubelet.add_node(name, cpu=2, labels={"pool": "racked", RACK: name[0]})
    cluster.create(
        [
            kueue("Topology", "racks", spec={"levels": [{"nodeLabel": RACK}, {"nodeLabel": "kubernetes.io/hostname"}]}),
            kueue("ResourceFlavor", "steady", spec={"nodeLabels": {"pool": "steady"}}),
            kueue("ResourceFlavor", "spot", spec={"nodeLabels": {"pool": "spot"}, "tolerations": [SPOT]}),
            kueue("ResourceFlavor", "racked", spec={"nodeLabels": {"pool": "racked"}, "topologyName": "racks"}),
            kueue("WorkloadPriorityClass", "queued-high", value=100),
        ]
    )


def make_queue(kube, cpus, **spec):
    """The LocalQueue `main`, with a ClusterQueue that is named after the namespace. `cpus` is by flavor."""
    flavors = [
        {"name": name, "resources": [{"name": "cpu", "nominalQuota": cpu}, {"name": "memory", "nominalQuota": "8Gi"}]}
        for name, cpu in cpus.items()
    ]
    groups = [{"coveredResources": ["cpu", "memory"], "flavors": flavors}]
    spec |= {"namespaceSelector": {}, "resourceGroups": groups, "preemption": {"withinClusterQueue": "LowerPriority"}}
    kube.apply(
        [
            kueue("ClusterQueue", kube.namespace, spec=spec),
            kueue("LocalQueue", "main", spec={"clusterQueue": kube.namespace}),
        ]
    )


def reaches(kube, kind, name, state, attempt=None):
    """The object, once its record has that state."""

    def has_state(manifest):
        status = (record := read_record(manifest)) and record.status()
        return status and status.state == state and attempt in (None, status.attempt)

    return kube.wait(kind, name, has_state, seconds=45)


def told(kube, name, text):
    """Whether an Event of the object says so."""
    return any(text in event["message"] for event in kube.events(name))


def workload_of(kube, name, test=bool):
    """The Workload that this object owns, once it passes the test: a function, or a condition that must be True."""

    def find():
        owned = (each for each in kube.list("Workload") if name in owner_names(each))
        return next(owned, None)

    return kube.wait("Workload", wait_until(find, f"the Workload of {name}", 45), test, seconds=45)


def owner_names(thing):
    return [owner["name"] for owner in thing["metadata"].get("ownerReferences", ())]


def open_crd(kind, plural, api_version, scope="Namespaced"):
    """A CRD that takes any object of another project's kind."""
    group, _, version = api_version.partition("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [served]}
    metadata = {"name": f"{plural}.{group}"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": spec,
    }
