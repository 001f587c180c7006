"""Reads ClusterQueue, LocalQueue, Cohort, ResourceFlavor, WorkloadPriorityClass and Topology."""

from shunter.manifests.k8s.meta import (
    annotation,
    check_unique,
    read_label_key,
    read_labels,
    read_name,
    read_reference,
    read_selector,
    read_taints,
    read_tolerations,
)
from shunter.manifests.k8s.names import AUTOSCALED
from shunter.manifests.kueue.checks import read_check_rules
from shunter.manifests.kueue.quotas import read_groups, read_weight
from shunter.manifests.parsing.fields import Field, only_in, versioned_field
from shunter.model.constraints import HOSTNAME_LABEL
from shunter.model.queues import (
    ClusterQueue,
    Cohort,
    Fungibility,
    LocalQueue,
    Preemption,
    ResourceFlavor,
    StopPolicy,
    Topology,
    WorkloadPriorityClass,
)

CLUSTER_QUEUE_ANNOTATIONS = _MIN_RUN_TIME, _BACKFILL_WAIT = "shunter/min-run-time", "shunter/backfill-wait"
_STOP, _TRY_NEXT = "MayStopSearch", "TryNextFlavor"


def read_cluster_queue(root: Field, name: str, namespace: str) -> ClusterQueue:
    spec = root["spec"]
    only_in("v1beta2", spec, "concurrentAdmissionPolicy").refuse(
        "concurrent admission is not supported: a job is admitted to one flavor at a time"
    )
    cohort = versioned_field(spec, {"v1beta1": "cohort", "v1beta2": "cohortName"})
    selector = spec["namespaceSelector"]
    selected = read_selector(selector)
    if not selector:
        selector.warn("is absent, so no namespace may use this queue; write 'namespaceSelector: {}' to allow all")
    mode = spec["admissionScope"]["admissionMode"]
    if spec["admissionScope"]:
        mode.required()
    cohort_name, groups = read_reference(cohort), read_groups(spec["resourceGroups"], cohort, lends_only_its_own=True)
    return ClusterQueue(
        name=name,
        cohort=cohort_name,
        groups=groups,
        checks=read_check_rules(spec, groups),
        namespaces=selected if selector else None,
        strict=spec["queueingStrategy"].choice("BestEffortFIFO", "StrictFIFO") == "StrictFIFO",
        stop_policy=spec["stopPolicy"].choice(*StopPolicy),
        weight=read_weight(spec),
        fungibility=_read_fungibility(spec["flavorFungibility"]),
        preemption=_read_preemption(spec["preemption"]),
        order_by_usage=mode.choice("NoAdmissionFairSharing", "UsageBasedAdmissionFairSharing").startswith("Usage"),
        min_run_seconds=_read_duration_annotation(annotation(root, _MIN_RUN_TIME)),
        backfill_wait_seconds=_read_duration_annotation(annotation(root, _BACKFILL_WAIT)),
    )


def _read_duration_annotation(field: Field) -> float | None:
    field.text()  # A cluster refuses an annotation that is not text.
    return field.duration(None)


def _read_fungibility(field: Field) -> Fungibility:
    borrowing, preempting, preference = field["whenCanBorrow"], field["whenCanPreempt"], field["preference"]
    before_borrowing = _tries_next_flavor(borrowing, (_STOP, _TRY_NEXT), "Borrow")
    before_preempting = _tries_next_flavor(preempting, (_TRY_NEXT, _STOP), "Preempt")
    preferred = preference.choice("BorrowingOverPreemption", "PreemptionOverBorrowing")
    if preference and not (before_borrowing and before_preempting) and not (borrowing.failed or preempting.failed):
        preference.error(f"needs both whenCanBorrow and whenCanPreempt to be {_TRY_NEXT}")
    return Fungibility(before_borrowing, before_preempting, preferred == "PreemptionOverBorrowing")


def _tries_next_flavor(field: Field, words: tuple[str, str], old_word_for_stop: str) -> bool:
    """Tell whether `whenCanBorrow` or `whenCanPreempt` says TryNextFlavor. The first of `words` is the default.

    `old_word_for_stop` is v1beta1's word for MayStopSearch, which is an error in any other version.
    """
    if field.value != old_word_for_stop:
        return field.choice(*words) == _TRY_NEXT
    if field.origin.version != "v1beta1":
        field.error(f"{field.shown} is v1beta1's word; in {field.origin.version} write {_STOP}")
    return False


def _read_preemption(field: Field) -> Preemption:
    reclaim, borrowing = field["reclaimWithinCohort"], field["borrowWithinCohort"]
    preemption = Preemption(
        within_queue=field["withinClusterQueue"].choice("Never", "LowerPriority", "LowerOrNewerEqualPriority"),
        reclaim=reclaim.choice("Never", "LowerPriority", "Any"),
        while_borrowing=borrowing["policy"].choice("Never", "LowerPriority") != "Never",
        while_borrowing_up_to=borrowing["maxPriorityThreshold"].integer(None),
    )
    if preemption.while_borrowing and preemption.reclaim == "Never" and not reclaim.failed:
        borrowing["policy"].error("needs reclaimWithinCohort to be LowerPriority or Any")
    return preemption


def read_local_queue(root: Field, name: str, namespace: str) -> LocalQueue:
    spec = root["spec"]
    return LocalQueue(
        name=name,
        namespace=namespace,
        cluster_queue=read_name(spec["clusterQueue"].required()),
        stop_policy=spec["stopPolicy"].choice(*StopPolicy),
        weight=read_weight(spec),
    )


def read_cohort(root: Field, name: str, namespace: str) -> Cohort:
    spec = root["spec"]
    parent = versioned_field(spec, {"v1alpha1": "parent", "v1beta2": "parentName", "v1beta1": "parentName"})
    return Cohort(
        name=name,
        parent=read_reference(parent),
        groups=read_groups(spec["resourceGroups"], parent, lends_only_its_own=False),
        weight=read_weight(spec),
    )


def read_resource_flavor(root: Field, name: str, namespace: str) -> ResourceFlavor:
    spec, autoscaled = root["spec"], annotation(root, AUTOSCALED)
    autoscaled.text()  # A cluster refuses an annotation that is not text.
    flavor = ResourceFlavor(
        name=name,
        node_labels=read_labels(spec["nodeLabels"], most=8),
        taints=read_taints(spec["nodeTaints"], most=8),
        tolerations=read_tolerations(spec["tolerations"], most=8),
        topology=read_reference(spec["topologyName"]),
        autoscaled=autoscaled.choice("false", "true") == "true",
        fixed=autoscaled.value == "false",
    )
    if flavor.topology and not flavor.node_labels and not spec["nodeLabels"].failed:
        spec["topologyName"].error("needs at least one label in spec.nodeLabels, to say which nodes it covers")
    return flavor


def read_priority_class(root: Field, name: str, namespace: str) -> WorkloadPriorityClass:
    root["description"].text()
    if root.peek("spec"):
        root["spec"].error("this kind has no spec; write value and description at the top level")
    return WorkloadPriorityClass(name=name, value=root["value"].required().integer(0))


def read_topology(root: Field, name: str, namespace: str) -> Topology:
    labels = [level["nodeLabel"].required() for level in root["spec"]["levels"].required().items(1, 16)]
    levels, seen = tuple(read_label_key(label) for label in labels), set[str]()
    for label, level in zip(labels, levels, strict=True):
        check_unique(label, level, seen)
        if level == HOSTNAME_LABEL and label is not labels[-1]:
            label.error(f"{HOSTNAME_LABEL} must be the last level; list the widest first")
    return Topology(name=name, levels=levels)
