"""Each mistake gives one line, which names the field and the fix."""

import pytest

from shunter.manifests.hami.resources import NO_MIG
from shunter.manifests.refusals import NO_CHECKS_HERE, NO_MULTIKUEUE
from tests.manifests.samples import cases, groups, manifest, problems, queue

QUOTA = "spec.resourceGroups[0].flavors[0].resources[0]"
LABEL_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"


def grid(*shapes):
    """Resource groups, each given as its resources and its flavors."""
    written = [
        {
            "coveredResources": list(resources),
            "flavors": [
                {"name": flavor, "resources": [{"name": name, "nominalQuota": 1} for name in resources]}
                for flavor in flavors
            ],
        }
        for resources, flavors in shapes
    ]
    return f"resourceGroups: {written}"


def names(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


@cases(
    ("spec", "problem"),
    {
        "a near miss": ("premption: {}", "spec.premption: unknown field (did you mean 'preemption'?)"),
        "wrong case": ("COHORTNAME: a", "spec.COHORTNAME: unknown field (did you mean 'cohortName'?)"),
        "wrong depth": (
            "withinClusterQueue: Never",
            "spec.withinClusterQueue: unknown field (it belongs under spec.preemption)",
        ),
        "the other version's field": (
            f"cohort: c, {groups(amounts='nominalQuota: 1, borrowingLimit: 1')}",
            "spec.cohort: is v1beta1's name; in v1beta2 write cohortName",
        ),
        "the other version's word": (
            "flavorFungibility: {whenCanBorrow: Borrow}",
            "spec.flavorFungibility.whenCanBorrow: 'Borrow' is v1beta1's word; in v1beta2 write MayStopSearch",
        ),
        "a word in the wrong case": (
            "queueingStrategy: strictfifo",
            "spec.queueingStrategy: 'strictfifo' is not one of BestEffortFIFO, StrictFIFO (did you mean 'StrictFIFO'?)",
        ),
        "text for a mapping": (
            "admissionScope: Any",
            "spec.admissionScope: must be a mapping of 'key: value' lines, not 'Any'",
        ),
        "a mapping for a list": (
            "resourceGroups: {}",
            "spec.resourceGroups: must be a list, with '- ' before each entry, not a mapping",
        ),
        "an empty entry": ("resourceGroups: [null]", "spec.resourceGroups[0]: has no value"),
        "no mode": ("admissionScope: {}", "spec.admissionScope.admissionMode: is required"),
        "a number for text": (
            "cohortName: 7",
            'spec.cohortName: must be text, but YAML reads 7 as a number; write "7"',
        ),
        "no quota": (groups(amounts=""), f"{QUOTA}.nominalQuota: is required"),
        "a misspelt required field": (
            groups(amounts="nominalquota: 1"),
            f"{QUOTA}.nominalquota: unknown field (did you mean 'nominalQuota'?)",
        ),
        "no quantity": (
            groups("memory", "nominalQuota: 64GB"),
            f"{QUOTA}.nominalQuota: '64GB' is not a quantity; write one such as 8, 0.5, 500m, 64G or 64Gi",
        ),
        "negative": (groups(amounts="nominalQuota: -1"), f"{QUOTA}.nominalQuota: must not be negative, but is -1"),
        "borrowing with no cohort": (
            groups(amounts="nominalQuota: 1, borrowingLimit: 0"),
            f"{QUOTA}.borrowingLimit: needs a cohort to borrow from or lend to; set spec.cohortName",
        ),
        "lending with no cohort": (
            groups(amounts="nominalQuota: 1, lendingLimit: 1"),
            f"{QUOTA}.lendingLimit: needs a cohort to borrow from or lend to; set spec.cohortName",
        ),
        "lending too much": (
            f"cohortName: c, {groups(amounts='nominalQuota: 1, lendingLimit: 1001m')}",
            f"{QUOTA}.lendingLimit: '1001m' is more than the nominalQuota of 1",
        ),
        "a resource in two groups": (
            grid((["cpu"], "a"), (["cpu"], "b")),
            "spec.resourceGroups[1].coveredResources[0]: 'cpu' is listed twice",
        ),
        "a flavor in two groups": (
            grid((["cpu"], "a"), (["pods"], "a")),
            "spec.resourceGroups[1].flavors[0].name: 'a' is listed twice",
        ),
        "another order": (
            grid((["cpu", "pods"], "a")).replace("['cpu', 'pods']", "[pods, cpu]"),
            "spec.resourceGroups[0].flavors[0].resources: "
            "must list coveredResources in the same order (pods, cpu), but lists cpu, pods",
        ),
        "no flavors": (grid((["cpu"], [])), "spec.resourceGroups[0].flavors: must list at least 1, but lists 0"),
        "too many groups": (
            grid(*(([name], [name]) for name in names("r", 17))),
            "spec.resourceGroups: must list at most 16, but lists 17",
        ),
        "too many pairs": (
            grid((names("r", 9), names("f", 57))),
            "spec.resourceGroups[0]: has 513 pairs of flavor and resource; the most is 512",
        ),
        "too many flavors": (
            grid(*(([name], names(name, 52)) for name in "abcde")),
            "spec.resourceGroups: has 260 flavors; the most is 256",
        ),
        "a vanishing weight": ("fairSharing: {weight: 1n}", "spec.fairSharing.weight: must be 0, or more than 1e-9"),
        "a preference that cannot apply": (
            "flavorFungibility: {preference: BorrowingOverPreemption}",
            "spec.flavorFungibility.preference: needs both whenCanBorrow and whenCanPreempt to be TryNextFlavor",
        ),
        "borrowing with no reclaim": (
            "preemption: {borrowWithinCohort: {policy: LowerPriority}}",
            "spec.preemption.borrowWithinCohort.policy: needs reclaimWithinCohort to be LowerPriority or Any",
        ),
        "admission checks": (
            "admissionChecksStrategy: {admissionChecks: [{name: a, onFlavor: [b]}]}",
            "spec.admissionChecksStrategy.admissionChecks[0].onFlavor: unknown field (did you mean 'onFlavors'?)",
        ),
        "concurrent admission": (
            "concurrentAdmissionPolicy: {migration: {}}",
            "spec.concurrentAdmissionPolicy: "
            "concurrent admission is not supported: a job is admitted to one flavor at a time",
        ),
    },
)
def test_cluster_queues(spec, problem):
    assert problems(queue(spec)) == [f"q.yaml:4: ClusterQueue x: {problem}"]


@cases(
    ("kind", "body", "problem"),
    {
        "In with no values": (
            "ClusterQueue",
            "spec: {namespaceSelector: {matchExpressions: [{key: a, operator: In}]}}",
            "spec.namespaceSelector.matchExpressions[0].values: must list a value for operator In",
        ),
        "labels with no matchLabels": (
            "ClusterQueue",
            "spec: {namespaceSelector: {team: a}}",
            "spec.namespaceSelector.team: unknown field",
        ),
        "no cluster queue": ("LocalQueue", "spec: {}", "spec.clusterQueue: is required"),
        "a misspelt spec": ("LocalQueue", "specs: {}", "specs: unknown field (did you mean 'spec'?)"),
        "v1alpha1's parent": (
            "Cohort",
            "spec: {parent: p}",
            "spec.parent: is v1alpha1's name; in v1beta2 write parentName",
        ),
        "a limit with no parent": (
            "Cohort",
            f"spec: {{{groups(amounts='nominalQuota: 1, lendingLimit: 1')}}}",
            f"{QUOTA}.lendingLimit: needs a cohort to borrow from or lend to; set spec.parentName",
        ),
        "on for a label": (
            "ResourceFlavor",
            "spec: {nodeLabels: {gpu: on}}",
            'spec.nodeLabels.gpu: must be text, but YAML reads on as a boolean; write "on"',
        ),
        "a space in a label": (
            "ResourceFlavor",
            "spec: {nodeLabels: {a.io/gpu: Tesla T4}}",
            f"spec.nodeLabels[a.io/gpu]: 'Tesla T4' is not a valid label value: use {LABEL_RULE}",
        ),
        "a topology of no nodes": (
            "ResourceFlavor",
            "spec: {topologyName: t}",
            "spec.topologyName: needs at least one label in spec.nodeLabels, to say which nodes it covers",
        ),
        "no effect": ("ResourceFlavor", "spec: {nodeTaints: [{key: k}]}", "spec.nodeTaints[0].effect: is required"),
        "a taint twice": (
            "ResourceFlavor",
            "spec: {nodeTaints: [{key: k, effect: NoExecute}, {key: k, value: v, effect: NoExecute}]}",
            "spec.nodeTaints[1]: 'k:NoExecute' is listed twice",
        ),
        "no key": (
            "ResourceFlavor",
            "spec: {tolerations: [{value: v}]}",
            "spec.tolerations[0].operator: must be Exists when there is no key",
        ),
        "Exists with a value": (
            "ResourceFlavor",
            "spec: {tolerations: [{operator: Exists, value: v}]}",
            "spec.tolerations[0].value: must be empty for operator Exists",
        ),
        "a priority in quotes": (
            "WorkloadPriorityClass",
            "value: '5'",
            "value: must be a number, not text; drop the quotes around '5'",
        ),
        "a priority too high": (
            "WorkloadPriorityClass",
            "value: 2147483648",
            "value: must be a whole number from -2147483648 to 2147483647, not 2147483648",
        ),
        "the host first": (
            "Topology",
            "spec: {levels: [nodeLabel: kubernetes.io/hostname, nodeLabel: rack]}",
            "spec.levels[0].nodeLabel: kubernetes.io/hostname must be the last level; list the widest first",
        ),
        "a level twice": (
            "Topology",
            "spec: {levels: [nodeLabel: a, nodeLabel: a]}",
            "spec.levels[1].nodeLabel: 'a' is listed twice",
        ),
        "enable": (
            "Configuration",
            "waitForPodsReady: {enable: true}",
            "waitForPodsReady.enable: exists only in v1beta1; in v1beta2 the block's presence turns it on",
        ),
        "no strategies": (
            "Configuration",
            "fairSharing: {}",
            "fairSharing.preemptionStrategies: "
            "must list LessThanOrEqualToFinalShare, LessThanInitialShare, or both in that order",
        ),
        "no duration": (
            "Configuration",
            "waitForPodsReady: {timeout: -5m}",
            "waitForPodsReady.timeout: "
            "'-5m' is not a usable duration; write a positive one, such as 90s, 15m, 1h30m or 2d",
        ),
        "an endless weight": (
            "Configuration",
            "admissionFairSharing: {resourceWeights: {cpu: .inf}}",
            "admissionFairSharing.resourceWeights.cpu: must be a number, 0 or more, not .inf",
        ),
        "an input twice": (
            "Configuration",
            "resources: {transformations: [input: cpu, input: cpu]}",
            "resources.transformations[1].input: 'cpu' is listed twice",
        ),
        "two ways to ignore": (
            "Configuration",
            "resources: {quotaCheckStrategy: IgnoreUndeclared, excludeResourcePrefixes: [a]}",
            "resources.excludeResourcePrefixes: cannot be used with quotaCheckStrategy IgnoreUndeclared",
        ),
        "MultiKueue": ("Configuration", "multiKueue: {origin: a}", f"multiKueue: {NO_MULTIKUEUE}"),
        "DRA": (
            "Configuration",
            "resources: {deviceClassMappings: [{name: a}]}",
            "resources.deviceClassMappings[0].deviceClassNames: is required",
        ),
    },
)
def test_other_kinds(kind, body, problem):
    assert problems(manifest(kind, body)) == [f"q.yaml:4: {kind} x: {problem}"]


@cases(
    ("text", "problem"),
    {
        "a kind's near miss": (
            manifest("Clusterqueue"),
            "2: Clusterqueue x: kind: 'Clusterqueue' is not supported (did you mean 'ClusterQueue'?)",
        ),
        "another version": (
            queue(version="v1"),
            "1: ClusterQueue x: apiVersion: "
            "'kueue.x-k8s.io/v1' is not one of kueue.x-k8s.io/v1beta2, kueue.x-k8s.io/v1beta1",
        ),
        "no name": (queue(metadata="generateName: a-"), "3: ClusterQueue: metadata.name: is required"),
        "a bad name": (
            queue(metadata="name: Team_A"),
            "3: ClusterQueue Team_A: metadata.name: 'Team_A' is not a valid name: "
            "use up to 253 lower-case letters, digits, '-' and '.', such as 'team-a'",
        ),
        "an annotation's near miss": (
            queue(metadata="name: x, annotations: {shunter/min-runtime: 1m}"),
            "3: ClusterQueue x: metadata.annotations[shunter/min-runtime]: "
            "unknown annotation (did you mean 'shunter/min-run-time'?)",
        ),
        "another kind's annotation": (
            manifest("ResourceFlavor", metadata="name: x, annotations: {shunter/min-run-time: 1m}"),
            "3: ResourceFlavor x: metadata.annotations[shunter/min-run-time]: "
            "unknown annotation; this kind takes shunter/autoscaled",
        ),
        "our annotation as a label": (
            queue(metadata="name: x, labels: {shunter/min-run-time: 1m}"),
            "3: ClusterQueue x: metadata.labels[shunter/min-run-time]: belongs under metadata.annotations",
        ),
        "an annotation with no quotes": (
            manifest("ResourceFlavor", metadata="name: x, annotations: {shunter/autoscaled: true}"),
            "3: ResourceFlavor x: metadata.annotations[shunter/autoscaled]: "
            'must be text, but YAML reads true as a boolean; write "true"',
        ),
        "admission checks on one machine": (
            queue("admissionChecks: [a]", version="v1beta1"),
            f"1: ClusterQueue x: {NO_CHECKS_HERE}",
        ),
        "v1beta2's name": (
            queue("cohortName: c", version="v1beta1"),
            "4: ClusterQueue x: spec.cohortName: is v1beta2's name; in v1beta1 write cohort",
        ),
    },
)
def test_headers(text, problem):
    assert problems(text) == [f"q.yaml:{problem}"]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        *[(kind, "MultiKueue") for kind in ("MultiKueueConfig", "MultiKueueCluster")],
        *[(kind, "DRA") for kind in ("ResourceClaim", "ResourceClaimTemplate", "DeviceClass")],
        ("Workload", "Workloads are not applied"),
        ("ConfigMap", "on one machine, only Kueue's own ConfigMap"),
        ("CronJob", "Shunter does not queue this kind"),
        ("Deployment", "this kind runs only on a cluster"),
    ],
)
def test_refused_kinds(kind, reason):
    (problem,) = problems(manifest(kind))
    assert problem.startswith(f"q.yaml:1: {kind} x: {reason}")


def test_one_machine_takes_no_quota_for_a_mig_profile():
    assert problems(queue(groups("nvidia.com/mig-1g.5gb"))) == [
        f"q.yaml:1: ClusterQueue x: nvidia.com/mig-1g.5gb: {NO_MIG}"
    ]
