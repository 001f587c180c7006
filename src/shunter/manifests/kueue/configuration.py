"""Reads the parts of Kueue's controller Configuration that decide admission."""

import sys

from shunter.manifests.k8s.meta import check_unique, read_name, read_selector
from shunter.manifests.kueue.quotas import check_resource_name, read_amount, read_resource_name
from shunter.manifests.parsing.fields import Field, only_in
from shunter.manifests.refusals import NO_MULTIKUEUE
from shunter.model.queues import Configuration, FairStrategy, ReadyTimeout, Transformation, UsageSharing
from shunter.model.units import format_duration

_STRATEGIES: tuple[FairStrategy, ...] = ("LessThanOrEqualToFinalShare", "LessThanInitialShare")
_V1BETA1_READY_SECONDS = 300
_CONTROLLER_SETTINGS = (
    "clientConnection",
    "controller",
    "health",
    "internalCertManagement",
    "leaderElection",
    "metrics",
    "namespace",
    "objectRetentionPolicies",
    "pprofBindAddress",
    "queueVisibility",
    "tls",
    "visibilityServer",
    "webhook",
)
CONTROLLER_SETTINGS_WARNING = "ignored, as settings of Kueue's own controller"
_INTEGRATIONS = {
    "pods": {"pod", "deployment", "statefulset", "leaderworkerset.x-k8s.io/leaderworkerset"},
    "jobs.batch": {"batch/job"},
    "jobsets.jobset.x-k8s.io": {"jobset.x-k8s.io/jobset"},
    "rayjobs.ray.io": {"ray.io/rayjob"},
    "rayclusters.ray.io": {"ray.io/raycluster"},
    "rayservices.ray.io": {"ray.io/rayservice"},
    "appwrappers.workload.codeflare.dev": {"workload.codeflare.dev/appwrapper"},
}
"""For each built-in kind whose pods others make, the names in `integrations.frameworks` that make Kueue manage it."""


def read_configuration(root: Field, name: str, namespace: str) -> Configuration:
    """Read Kueue's Configuration. It has no name or namespace; those arguments are for `Kind.read`'s signature."""
    ignored = [key for key in _CONTROLLER_SETTINGS if root[key]]
    if ignored:
        root.warn(f"{CONTROLLER_SETTINGS_WARNING}: {', '.join(ignored)}")
    for gate in root["featureGates"].entries().values():
        gate.warn("ignored: Shunter has no feature gates")
    root["multiKueue"].refuse(NO_MULTIKUEUE)
    resources = root["resources"]
    excluded, check = resources["excludeResourcePrefixes"], only_in("v1beta2", resources, "quotaCheckStrategy")
    configuration = Configuration(
        fair_strategies=_read_fair_strategies(root["fairSharing"]),
        usage_sharing=_read_usage_sharing(root["admissionFairSharing"]),
        ready=_read_ready_timeout(root["waitForPodsReady"]),
        transformations=_read_transformations(resources["transformations"]),
        excluded_prefixes=tuple(_read_resource_prefix(entry) for entry in excluded.items()),
        ignore_uncovered=check.choice("BlockUndeclared", "IgnoreUndeclared") == "IgnoreUndeclared",
        manage_unlabelled=root["manageJobsWithoutQueueName"].flag(),
        managed_namespaces=read_selector(root["managedJobsNamespaceSelector"]),
        unmanaged_resources=_read_unmanaged_resources(root["integrations"]),
        device_classes=_read_device_classes(resources["deviceClassMappings"]),
    )
    if configuration.ignore_uncovered and configuration.excluded_prefixes:
        excluded.error("cannot be used with quotaCheckStrategy IgnoreUndeclared")
    return configuration


def _read_unmanaged_resources(block: Field) -> tuple[str, ...]:
    """Return the built-in kinds that `integrations.frameworks` leaves out, if that list is given."""
    for key in block.names():
        if key != "frameworks" and block.peek(key):
            block.peek(key).warn("ignored: of the integrations, only frameworks is read")
    listed = block.peek("frameworks")
    names = {entry.text() for entry in listed.items()}
    return tuple(resource for resource, own in _INTEGRATIONS.items() if listed and names.isdisjoint(own))


def _read_device_classes(field: Field) -> dict[str, str]:
    """Read `deviceClassMappings` as the resource that each DeviceClass is charged as."""
    resources, seen = {}, set[str]()
    for entry in field.items():
        resource = read_resource_name(entry["name"].required())
        entry["sources"].refuse("devices are charged by their number, and not by their counters or capacity")
        for named in entry["deviceClassNames"].required().items(least=1):
            check_unique(named, name := read_name(named), seen)
            resources[name] = resource
    return resources


def _is_enabled(block: Field) -> bool:
    """Tell whether a block is turned on: by `enable: true` in v1beta1, and by its presence in later versions."""
    if block.origin.version == "v1beta1":
        return block["enable"].flag()
    if block.peek("enable").node is not None:
        block["enable"].error(f"exists only in v1beta1; in {block.origin.version} the block's presence turns it on")
    return bool(block)


def _read_fair_strategies(block: Field) -> tuple[FairStrategy, ...]:
    """Read the preemption strategies of fair sharing. There are none if it is off."""
    listed = block["preemptionStrategies"]
    entries = listed.items()
    strategies = tuple(entry.choice(*_STRATEGIES) for entry in entries)
    if not _is_enabled(block):
        if block and not block["enable"]:
            block.warn("is off, since v1beta1 needs 'enable: true'")
        return ()
    if not strategies and block.origin.version == "v1beta1":
        return _STRATEGIES
    is_valid = len(strategies) == 1 or strategies == _STRATEGIES
    if not is_valid and isinstance(block.value, dict) and not any(entry.failed for entry in entries):
        listed.error(f"must list {_STRATEGIES[0]}, {_STRATEGIES[1]}, or both in that order")
    return strategies


def _read_usage_sharing(block: Field) -> UsageSharing:
    """Read the `admissionFairSharing` block."""
    half_life = block["usageHalfLifeTime"].duration(0)
    interval = block["usageSamplingInterval"].duration(0) or UsageSharing().interval_seconds
    given = block["resourceWeights"].entries()
    weights = {check_resource_name(each, name): _read_resource_weight(each) for name, each in given.items()}
    if block and not half_life:
        block["usageHalfLifeTime"].warn("is absent or 0, so the default of a day applies")
    return UsageSharing(half_life or UsageSharing().half_life_seconds, interval, weights)


def _read_resource_weight(field: Field) -> float:
    weight = field.value
    if isinstance(weight, int | float) and not isinstance(weight, bool) and 0 <= weight <= sys.float_info.max:
        return float(weight)
    field.error(f"must be a number, 0 or more, not {field.shown}")
    return 0


def _read_ready_timeout(block: Field) -> ReadyTimeout:
    """Read the `waitForPodsReady` block."""
    default, is_old, requeuing = ReadyTimeout(), block.origin.version == "v1beta1", block["requeuingStrategy"]
    ready = ReadyTimeout(
        seconds=block["timeout"].duration(0) or (_V1BETA1_READY_SECONDS if is_old else default.seconds),
        block_admission=block["blockAdmission"].flag(default=is_old),
        keep_place=requeuing["timestamp"].choice("Eviction", "Creation") == "Creation",
        most_requeues=requeuing["backoffLimitCount"].integer(None, least=0),
        first_backoff_seconds=requeuing["backoffBaseSeconds"].integer(default.first_backoff_seconds, least=0),
        longest_backoff_seconds=requeuing["backoffMaxSeconds"].integer(default.longest_backoff_seconds, least=0),
    )
    if block["recoveryTimeout"].duration(None) is not None:
        block["recoveryTimeout"].warn("ignored: a gang that loses a replica is restarted whole")
    if _is_enabled(block):
        return ready
    if block:
        block.warn(f"is not enabled, so the default timeout of {format_duration(default.seconds)} applies")
    return default


def _read_transformations(field: Field) -> tuple[Transformation, ...]:
    transformations, seen = [], set[str]()
    for entry in field.items():
        source = read_resource_name(entry["input"].required())
        check_unique(entry["input"], source, seen)
        outputs = {
            check_resource_name(factor, name): float(read_amount(factor, name) or 0)
            for name, factor in entry["outputs"].entries().items()
        }
        replace = entry["strategy"].choice("Retain", "Replace") == "Replace"
        multiplier = read_resource_name(entry["multiplyBy"]) or None
        transformations.append(Transformation(source, outputs, replace, multiplier))
    return tuple(transformations)


def _read_resource_prefix(field: Field) -> str:
    prefix = field.text()
    if not (prefix.isascii() and prefix[:1].isalnum()):
        field.error(f"{field.shown} is not the start of a resource's name")
    return prefix
