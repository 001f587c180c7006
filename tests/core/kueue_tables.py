"""Kueue's scheduler tables, dumped as JSON, read into cases and played through the Controller.

A table gives the result of one scheduling cycle, and the corpus also has where Kueue ends when it runs until nothing
changes. Victims leave at once and do not come back, on both sides.
"""

import copy
import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from shunter.core.control import events
from shunter.core.control.actions import PrepareLaunch, Record
from shunter.core.control.controller import Controller
from shunter.kube.nodes import read_node
from shunter.manifests.k8s.pods import pod_room, read_pod_set
from shunter.manifests.kinds import KINDS
from shunter.manifests.parsing.fields import Field, Origin
from shunter.manifests.parsing.objects import node_of, read_leniently
from shunter.manifests.parsing.paths import at
from shunter.manifests.parsing.problems import Report
from shunter.model import queues, transitions
from shunter.model.job import StoredPod
from shunter.model.resources import Assignment, Charge, Grant
from shunter.model.status import fold
from shunter.model.units import parse_quantity
from tests.core.builders import FAIR, make_job

HOST = "kubernetes.io/hostname"
_NOW = 1000
_DISPLACED = transitions.Cause.DISPLACED
_PLACINGS = transitions.Admitted | transitions.NodeReplaced
_DEPARTMENTS = {"eng-alpha": "eng", "eng-beta": "eng", "eng-gamma": "eng", "sales": "sales", "lend": "lend"}
_NAME_KEYS = {"name", "cohortName", "parentName", "clusterQueue", "queueName", "targetCQ"}
_UNSUPPORTED_KEYS = {
    *("admissionError", "patchStatusErr", "preemptionGates", "reclaimablePods", "resourceClaims"),
    *("previousAssignment", "priorFlavorUsage", "priorOwnUsage", "aggregatedDomainUsages", "objects"),
}
_UNSUPPORTED_WORDS = ("workload-slice", "elastic-job", "priority-boost")
_GATES = {
    **dict.fromkeys(("TASBalancedPlacement", "TASRespectNodeAffinityPreferred"), False),
    **dict.fromkeys(("SchedulerLibraryIntegration", "PrioritizePreemptorWorkloads"), False),
    **dict.fromkeys(("FlavorFungibility", "PrioritySortingWithinCohort", "TASProfileMixed"), True),
    **dict.fromkeys(("FairSharingPreemptWithinNominal", "FairSharingPrioritizeNonBorrowing"), True),
    **dict.fromkeys(("TopologyAwareScheduling", "TASHandleOverlappingFlavors"), True),
    "SkipReassignmentForPodOwnedWorkloads": True,
}
"""Shunter behaves as Kueue does with its feature gates set so."""


@dataclass
class Outcome:
    admitted: dict = field(default_factory=dict)
    """By job and role, a `Placed`."""
    evicted: dict = field(default_factory=dict)
    """By job, the reason."""


@dataclass
class Placed:
    count: int | None
    flavors: dict
    domains: list
    """The labels of each pod's topology domain, or of its node."""


@dataclass
class Case:
    name: str
    objects: list
    """Pairs of a kind and a manifest."""
    configuration: queues.Configuration
    workloads: list
    nodes: list
    pods: list
    cycle: Outcome
    end: Outcome | None = None
    """None if the table tests one function, whose result is then the end."""


def read_cases(folder):
    """Return the cases that use only features which Shunter has, and the number of all cases."""
    ends = {each["name"]: each for each in map(json.loads, (folder / "kueue.jsonl").read_text().splitlines())}
    cases, total = [], 0
    for path in sorted((folder / "dumped").glob("*.json")):
        table = _with_valid_names(json.loads(path.read_text()))
        for title, given in table["cases"].items():
            total += 1
            if _is_supported(given):
                name, shared = f"{path.stem}/{title}", copy.deepcopy(table.get("shared", {}))
                case = _placement_case(name, given) if "podSets" in given else _queue_case(name, given, shared)
                if end := ends.get(name):
                    case.end = _outcome(case.workloads, end["admitted"], end["evicted"], new_only=False)
                cases.append(case)
    return cases, total


def play(case):
    """Return where the Controller ends."""
    failed = {node for each in case.workloads for node in _unhealthy_nodes(each)}
    nodes = list(map(read_node, case.nodes))
    failed |= {node.name for node in nodes if node.labels.get(HOST) in failed}
    nodes = [replace(node, cordoned=node.cordoned or node.name in failed) for node in nodes]
    jobs = [_job(each, place, case.workloads, nodes) for place, each in enumerate(_oldest_first(case.workloads), 1)]
    objects = [queues.Namespace(name=name, labels={"dep": value}) for name, value in _DEPARTMENTS.items()]
    objects += [_queue_object(*each) for each in case.objects]
    objects += [queues.ProvisioningRequestConfig(name="nodes", provisioning_class="any")]
    catalog = queues.Catalog([*objects, case.configuration])
    configure = events.Configure(catalog, queues.Defaults())
    controller = Controller(nodes, one_machine=False, configuration=configure, unfinished=jobs, now=_NOW)
    for pod in case.pods:
        if at(pod, ("spec", "nodeName")) and at(pod, ("status", "phase")) not in ("Succeeded", "Failed"):
            controller.handle(events.Occupied(pod["metadata"]["name"], pod["spec"]["nodeName"], pod_room(pod)), _NOW)
    labels = {node.name: {HOST: node.name} | dict(node.labels) for node in nodes}
    outcome, leaving = Outcome(), [job.uid for job, status in jobs if status.stopping]
    pending = [events.Recover()]
    for job, status in jobs:
        if lost := [place.step for place in status.held() if place.node in failed]:
            outcome.admitted[job.name] = _placed(status, labels)
            if not any(_is_lone_pod(each) for each in case.workloads):
                pending.insert(0, events.StepRestarting(job.uid, 1, lost[0], _NOW))
    while pending:
        for action in controller.handle(pending.pop(0), _NOW):
            if isinstance(action, PrepareLaunch):
                pending.append(events.ReadyToLaunch(action.uid, action.attempt, 1))
            elif isinstance(action, Record) and isinstance(action.transition, transitions.Evicted):
                outcome.evicted[action.job.name] = action.transition.cause
                if action.transition.cause == _DISPLACED:
                    del outcome.admitted[action.job.name]
                leaving.append(action.job.uid)
            elif isinstance(action, Record) and isinstance(action.transition, transitions.QuotaReserved):
                outcome.admitted[action.job.name] = _placed(action.transition, labels)
                # Kueue chooses the nodes before a check has passed, unless that check makes nodes.
                if not any(catalog.checks[name].config for name in action.transition.checks):
                    pending.append(events.ChecksReady(action.job.uid, 1))
            elif isinstance(action, Record) and isinstance(action.transition, _PLACINGS):
                outcome.admitted[action.job.name] = _placed(action.status, labels)
        if leaving and not pending:
            pending, leaving = [events.Reports(tuple(map(events.Forget, leaving)))], []
    return outcome


def _placed(admission, labels):
    placed = {}
    for role, charges in admission.grant.charges.items():
        domains = [labels.get(place.node, {}) for place in admission.plan if place.role == role]
        placed[role] = Placed(len(domains), {charge.resource: charge.flavor for charge in charges}, domains)
    return placed


def differences(case, ours):
    """Return in which respects an outcome is not Kueue's."""
    found = _compare(case.cycle, ours, is_whole=case.end is None)
    return found | (_compare(case.end, ours, is_whole=True) if case.end else set())


def _compare(kueues, ours, is_whole):
    found = set()
    for word, wanted, got in (("admitted", kueues.admitted, ours.admitted), ("victims", kueues.evicted, ours.evicted)):
        if wanted.keys() - got.keys() or (is_whole and got.keys() - wanted.keys()):
            found.add(word)
    if any(ours.evicted.get(name, reason) != reason for name, reason in kueues.evicted.items()):
        found.add("reason")
    for name, roles in ours.admitted.items():
        for role in roles.keys() & kueues.admitted.get(name, {}).keys():
            wanted, got = kueues.admitted[name][role], roles[role]
            if wanted.count not in (None, got.count):
                found.add("count")
            if any(got.flavors.get(resource, flavor) != flavor for resource, flavor in wanted.flavors.items()):
                found.add("flavor")
            if wanted.domains:
                counts = [
                    Counter(tuple(map(labels.get, wanted.domains[0])) for labels in each.domains)
                    for each in (wanted, got)
                ]
                if counts[0] != counts[1]:
                    found.add("nodes" if sorted(counts[0].values()) == sorted(counts[1].values()) else "spread")
    return found


def _valid(name):
    return name.lower().replace("_", "-")


def _with_valid_names(value, key=None):
    """The tables pass no API server, so they have nulls, and names that one would refuse."""
    if isinstance(value, list):
        return list(map(_with_valid_names, value))
    if isinstance(value, dict) and "nominalQuota" not in value:
        return {name: _with_valid_names(each, name) for name, each in value.items() if each is not None}
    return _valid(value) if isinstance(value, str) and key in _NAME_KEYS else value


def _mappings(value):
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _mappings(each)


def _is_supported(given):
    gates, inputs = given.get("featureGates", {}), {k: v for k, v in given.items() if not k.startswith("want")}
    for mapping in _mappings(inputs):
        if "podsetSliceRequiredTopologyConstraints" in mapping and not gates.get("TASMultiLayerTopology"):
            return False
        if any(key in _UNSUPPORTED_KEYS or any(word in key for word in _UNSUPPORTED_WORDS) for key in mapping):
            return False
        elastic = sum("minCount" in each for each in mapping.get("podSets", ()))
        if elastic > (1 if gates.get("PartialAdmission", True) else 0):
            return False
        limits, requests = mapping.get("limits", {}), mapping.get("requests", {})
        if any(parse_quantity(requests.get(name, 0)) > parse_quantity(limits[name]) for name in limits):
            return False
    return all(_GATES.get(gate, value) == value for gate, value in gates.items())


def _named(name, **spec):
    return {"metadata": {"name": name, "namespace": "default"}, "spec": spec}


def _one_flavor(flavor, resources, quota):
    quotas = [{"name": name, "nominalQuota": quota(name)} for name in resources]
    return [{"coveredResources": list(resources), "flavors": [{"name": flavor, "resources": quotas}]}]


def _queue_case(name, given, shared):
    def gather(*keys):
        return [each for table in (shared, given) for key in keys for each in table.get(key, ())]

    cluster_queues = gather("clusterQueues", "additionalClusterQueues")
    local_queues, workloads = gather("queues", "additionalLocalQueues"), gather("workloads", "admitted")
    for spec in (each["spec"] for each in cluster_queues):
        # Two groups for the same resources, which Kueue's webhook would refuse, act as one.
        groups = spec.get("resourceGroups", [])
        if len(groups) == 2 and groups[0].get("coveredResources") == groups[1].get("coveredResources"):
            groups[0]["flavors"] += groups.pop()["flavors"]
    if incoming := given.get("incoming"):
        # These tables call preemption directly: the job has no LocalQueue, and its queue may list no flavor.
        workloads.append({"metadata": incoming["metadata"], "spec": incoming["spec"] | {"queueName": "in"}})
        local_queues = [_named("in", clusterQueue=given["targetCQ"])]
        spec = next(each["spec"] for each in cluster_queues if each["metadata"]["name"] == given["targetCQ"])
        if not any(group.get("coveredResources") for group in spec.get("resourceGroups", ())):
            asked = at(incoming["spec"]["podSets"][0], ("template", "spec", "containers", 0, "resources", "requests"))
            spec["resourceGroups"] = _one_flavor("default", asked, lambda _: "0")
    own_flavors = given.get("flavors") or given.get("resourceFlavors")
    by_kind = {
        "ResourceFlavor": own_flavors or gather("flavors", "resourceFlavors"),
        "ClusterQueue": cluster_queues,
        "LocalQueue": local_queues,
        "Cohort": gather("cohorts"),
        "Topology": gather("topologies"),
        "AdmissionCheck": gather("admissionChecks"),
    }
    is_fair = given.get("enableFairSharing") or name.startswith("TestFairPreemptions")
    configuration = queues.Configuration(
        fair_strategies=tuple(given.get("strategies") or FAIR.fair_strategies) if is_fair else (),
        transformations=tuple(map(_transformation, gather("resourceTransformations"))),
    )
    preempted = ((each, _condition(each, "Preempted")) for each in gather("wantWorkloads"))
    evicted = {_key(each): condition["reason"] for each, condition in preempted if condition}
    if isinstance(given.get("wantPreempted"), dict):
        pairs = (each.split(":") for each in given["wantPreempted"])
        evicted = {f"default{_valid(key)}": reason for key, reason in pairs}
    admitted = given.get("wantAssignments") or given.get("wantNewAssignments") or {}
    objects = [(kind, each) for kind, manifests in by_kind.items() for each in manifests]
    cycle = _outcome(workloads, admitted, evicted, new_only=True)
    return Case(name, objects, configuration, workloads, gather("nodes"), gather("pods"), cycle)


def _placement_case(name, given):
    """These tables have nodes and no queue, so the case gets one whose quota is ample."""
    pod_sets, placed, resources = [], {}, {"cpu", "memory"}
    for index, each in enumerate(given["podSets"]):
        requests = {key: f"{value}m" if key == "cpu" else str(value) for key, value in each.get("requests", {}).items()}
        resources |= requests.keys()
        spec = {key: each[key] for key in ("tolerations", "nodeSelector") if key in each}
        spec["containers"] = [{"resources": {"requests": requests}}]
        if "nodeAffinity" in each:
            spec["affinity"] = {"nodeAffinity": each["nodeAffinity"]}
        role = _valid(each.get("podSetName") or f"set{index}")
        pod_sets.append(each | {"name": role, "template": {"spec": spec}})
        wanted = each.get("wantAssignment", {})
        domains = [
            dict(zip(wanted["Levels"], domain["Values"], strict=True))
            for domain in wanted.get("Domains", ())
            for _ in range(domain["Count"])
        ]
        placed[role] = Placed(each.get("count"), {}, domains)
    groups = _one_flavor("f", sorted(resources), lambda resource: "1M" if resource == "cpu" else "1P")
    objects = [
        ("Topology", _named("t", levels=[{"nodeLabel": level} for level in given["levels"]])),
        ("ResourceFlavor", _named("f", topologyName="t", nodeLabels=given.get("nodeLabels", {}))),
        ("ClusterQueue", _named("q", namespaceSelector={}, resourceGroups=groups)),
        ("LocalQueue", _named("q", clusterQueue="q")),
    ]
    fits = not any(each.get("wantReason") for each in given["podSets"])
    workloads, wanted = [_named("w", queueName="q", podSets=pod_sets)], Outcome({"default/w": placed} if fits else {})
    if running := given.get("workload"):
        reserved = {"type": "QuotaReserved", "status": "True", "lastTransitionTime": "2000-01-01T00:00:00Z"}
        for each in running["status"]["admission"]["podSetAssignments"]:
            each |= {"flavors": {"cpu": "f"}, "resourceUsage": {"cpu": "1"}}
        running["status"]["admission"]["clusterQueue"] = "q"
        metadata = running["metadata"] | workloads[0]["metadata"]
        workloads[0] |= {"metadata": metadata, "status": running["status"] | {"conditions": [reserved]}}
    return Case(name, objects, queues.Configuration(), workloads, given.get("nodes", []), given.get("pods", []), wanted)


def _unhealthy_nodes(workload):
    return [each["name"] for each in at(workload, ("status", "unhealthyNodes")) or ()]


def _is_lone_pod(workload):
    """No pod ever comes to replace such a job's."""
    metadata = workload["metadata"]
    is_group = "kueue.x-k8s.io/is-group-workload" in metadata.get("annotations", ())
    return [each["kind"] for each in metadata.get("ownerReferences", ())] == ["Pod"] and not is_group


def _awaits_nodes(workload):
    assignments = at(workload, ("status", "admission", "podSetAssignments")) or ()
    return any(each.get("delayedTopologyRequest") == "Pending" for each in assignments)


def _transformation(given):
    outputs = {name: float(parse_quantity(factor)) for name, factor in given.get("outputs", {}).items()}
    return queues.Transformation(given["input"], outputs, given.get("strategy") == "Replace", given.get("multiplyBy"))


def _queue_object(kind, manifest):
    """Problems are not raised, since the tables also pass by Kueue's own validation."""
    if kind == "AdmissionCheck":
        name, controller = manifest["metadata"]["name"], manifest["spec"]["controllerName"]
        config = "nodes" if controller == queues.PROVISIONING_CONTROLLER else ""
        return queues.AdmissionCheck(name=name, controller=controller, config=config, active=True)
    root = Field(Origin(Report(), "", "", "v1beta2"), node_of({"spec": {}} | manifest), 0)
    return KINDS[kind].read(root, manifest["metadata"]["name"], manifest["metadata"].get("namespace", ""))


def _outcome(workloads, admissions, evicted, new_only):
    """Less the admissions and evictions that the case begins with."""
    running = {_key(each) for each in workloads if new_only and _admitted_at(each)}
    running -= {_key(each) for each in workloads if _awaits_nodes(each) or _unhealthy_nodes(each)}
    leaving = {_key(each) for each in workloads if _condition(each, "Evicted")}
    admitted = {
        _valid(name): {
            each["name"]: Placed(len(_domains(each)) or each.get("count"), each.get("flavors", {}), _domains(each))
            for each in admission["podSetAssignments"]
        }
        for name, admission in admissions.items()
        if _valid(name) not in running
    }
    for name, failed in ((_key(each), node) for each in workloads for node in _unhealthy_nodes(each)):
        # Kueue leaves a node that it cannot replace in the assignment, and evicts the job then or later.
        if any(failed in domain.values() for role in admitted.get(name, {}).values() for domain in role.domains):
            del admitted[name]
            evicted = evicted | {name: _DISPLACED}
    return Outcome(admitted, {name: reason for name, reason in evicted.items() if name not in leaving})


def _domains(assignment):
    """Unpack a TopologyAssignment into the labels of each pod's domain."""

    def value(packed, index):
        if "universal" in packed:
            return packed["universal"]
        each = packed["individual"]
        return (
            each[index]
            if isinstance(each, list)
            else each.get("prefix", "") + each["roots"][index] + each.get("suffix", "")
        )

    topology, domains = assignment.get("topologyAssignment") or {}, []
    for part in topology.get("slices", ()):
        for index in range(part["domainCount"]):
            values = (value(level, index) for level in part["valuesPerLevel"])
            domains += [dict(zip(topology["levels"], values, strict=True))] * value(part["podCounts"], index)
    return domains


def _key(workload):
    return f"{workload['metadata'].get('namespace') or 'default'}/{workload['metadata']['name']}"


def _condition(workload, kind):
    conditions = at(workload, ("status", "conditions")) or ()
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, "True")), None)


def _admitted_at(workload):
    reserved = at(workload, ("status", "admission")) and _condition(workload, "QuotaReserved")
    return reserved and datetime.fromisoformat(reserved["lastTransitionTime"])


def _oldest_first(workloads):
    """Of running jobs that tie, Kueue evicts the lowest uid, and Shunter the one that was submitted last."""
    running = filter(_admitted_at, workloads)
    ordered = sorted(running, key=lambda each: (each["metadata"].get("uid", ""), each["metadata"]["name"]))[::-1]
    ordered += [each for each in workloads if not _admitted_at(each)]
    return sorted(ordered, key=lambda each: each["metadata"].get("creationTimestamp", ""))


def _role(pod_set):
    request, spec = pod_set.get("topologyRequest", {}), pod_set["template"]["spec"]
    annotations = at(pod_set["template"], ("metadata", "annotations")) or {}
    for mode in filter(request.get, ("required", "preferred", "unconstrained")):
        annotations[f"kueue.x-k8s.io/podset-{mode}-topology"] = "true" if request[mode] is True else request[mode]
    layers = request.get("podsetSliceRequiredTopologyConstraints")
    for key, value in (
        ("group-name", request.get("podSetGroupName") or pod_set.get("podSetGroupName")),
        ("slice-required-topology", request.get("podSetSliceRequiredTopology")),
        ("slice-size", request.get("podSetSliceSize")),
        ("slice-required-topology-constraints", layers and json.dumps(layers)),
    ):
        annotations |= {f"kueue.x-k8s.io/podset-{key}": str(value)} if value else {}
    containers = [each | {"name": each.get("name") or "main", "image": "none"} for each in spec.get("containers", ())]
    template = {"metadata": {"annotations": annotations}, "spec": spec | {"containers": containers}}
    role = read_leniently(template, lambda root: read_pod_set(root, pod_set["name"], pod_set["count"]))[0]
    return replace(role, min_replicas=pod_set.get("minCount"), stored=StoredPod(pod_room(template)))


def _job(workload, place, workloads, nodes):
    """Return the job with its status. One that has an admission is running as that says."""
    spec, name = workload["spec"], _key(workload)
    roles = tuple(_role(each) for each in spec["podSets"] if each.get("count"))
    asked = {"queue": spec.get("queueName", "none"), "priority": spec.get("priority", 0)}
    job = replace(make_job(name, namespace=name.partition("/")[0], **asked), roles=roles)
    facts = [transitions.Submitted(_NOW - 200 + place, place)]
    if admitted_at := _admitted_at(workload):
        admission = workload["status"]["admission"]
        since = _NOW - 100 + sorted(set(filter(None, map(_admitted_at, workloads)))).index(admitted_at)
        plan, charges = [], {}
        for role, assignment in zip(roles, admission.get("podSetAssignments", ()), strict=False):
            places, charges[role.name] = _held(role, assignment, nodes)
            plan += places
        counts, steps = Counter(each.role for each in plan), tuple(each.step for each in plan)
        held = tuple(
            replace(role, replicas=counts[role.name], min_replicas=None) for role in roles if counts[role.name]
        )
        job = replace(job, roles=held or roles)
        if _awaits_nodes(workload):
            checks = tuple(each["name"] for each in workload["status"]["admissionChecks"])
            unplaced, grant = tuple(replace(each, node="") for each in plan), Grant(admission["clusterQueue"], charges)
            updates = {role.name: transitions.PodSetUpdate(provisioned=True) for role in roles}
            facts += [
                transitions.QuotaReserved(since, unplaced, grant, checks),
                transitions.ChecksPassed(since, updates),
            ]
            return job, fold(facts)
        facts.append(transitions.Admitted(since, tuple(plan), Grant(admission["clusterQueue"], charges)))
        facts += [transitions.Launched(since, steps, 1), *(transitions.StepStarted(since, each, 1) for each in steps)]
        if _condition(workload, "Evicted"):
            facts.append(transitions.Evicted(since, transitions.Cause.IN_QUEUE, "before the case began"))
    return job, fold(facts)


def _held(role, assignment, nodes):
    """Return a running role's places, and what each replica is charged."""
    flavors, usage = assignment.get("flavors", {}), assignment.get("resourceUsage", {})
    totals = {name: int(parse_quantity(text) * (1000 if name == "cpu" else 1)) for name, text in usage.items()}
    hosts = [
        next(
            (node.name for node in nodes if domain.items() <= ({HOST: node.name} | dict(node.labels)).items()),
            domain.get(HOST, ""),
        )
        for domain in _domains(assignment)
    ]
    if not hosts:
        count = assignment.get("count") or role.replicas
        hosts = [""] * (1 if any(total % count for total in totals.values()) else count)
    charged = (name for name in totals if totals[name] and name in flavors)
    places = [Assignment(f"{role.name}-{index}", host, role.stored.resources) for index, host in enumerate(hosts)]
    return places, tuple(Charge(flavors[name], name, totals[name] // len(hosts)) for name in charged)
