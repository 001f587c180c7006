"""Decides what the admission webhooks do to batch Jobs, external frameworks and plain pods."""

from collections.abc import Sequence

from shunter.manifests.integrations import pods, serving
from shunter.manifests.integrations.common import (
    EXEMPT_NAMESPACE,
    GATED_BY,
    annotation_of,
    is_gated,
    job_owner,
    label_of,
    without_status,
)
from shunter.manifests.integrations.frameworks import TRAINING_APIS, Framework
from shunter.manifests.k8s import names
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import at, json_patch, with_value
from shunter.manifests.parsing.problems import ManifestError
from shunter.manifests.refusals import NO_MULTIKUEUE
from shunter.model.workloads import Object

JOB_CONTROLLERS = ("system:serviceaccount:kube-system:job-controller", "system:kube-controller-manager")
"""The names under which Kubernetes makes the pods of a batch Job."""


def hold_patch(manifest: Object, frameworks: Sequence[Framework], *, trusted: bool = True) -> list[Object]:
    """Return the JSON patch that makes a new object wait for its queue, by suspending or gating it.

    `trusted` says that the request comes from the operator or from one of `JOB_CONTROLLERS`. Only then is a pod of a
    queued job spared the gate, since anyone may write an owner or a label. Any other pod is gated whatever it claims,
    and is released later only if an admitted job has a free place for it.
    """
    if not _has_queue_label(manifest):
        return []
    owned = _is_owned_by_job(manifest, frameworks)
    if _is_pod(manifest):
        if (trusted and owned and label_of(manifest, names.JOB_UID)) or is_gated(manifest):
            return []
        gates = [*(at(manifest, ("spec", "schedulingGates")) or ()), {"name": names.GATE}]
        return json_patch(manifest, with_value(manifest, ("spec", "schedulingGates"), gates))
    framework = _framework_of(manifest, frameworks)
    if framework is None or owned:
        return []
    return json_patch(manifest, with_value(manifest, framework.suspend_path, True))


def check_new(manifest: Object, frameworks: Sequence[Framework], namespace: str) -> tuple[str, ...]:
    """Validate a new object, and return its warnings. Raises ManifestError if it could not be queued."""
    if not _has_queue_label(manifest):
        return ()
    if serving.is_serving(manifest) and (problems := serving.check_serving(manifest)):
        raise ManifestError(problems)
    framework = _framework_of(manifest, frameworks)
    if _is_pod(manifest):
        read = None if label_of(manifest, names.JOB_UID) and _is_owned_by_job(manifest, frameworks) else pods.read_pod
    else:
        read = framework.read if framework and not _is_owned_by_job(manifest, frameworks) else None
    if read is None:
        return ()
    ungated = with_value(without_status(manifest), ("metadata", "annotations", GATED_BY), None)
    workload, warnings = read_object(ungated, lambda root: read(root, namespace))
    if workload.managed_by:
        raise ManifestError([f"spec.managedBy: {NO_MULTIKUEUE}"])
    return warnings


def check_update(old: Object, new: Object, frameworks: Sequence[Framework]) -> list[str]:
    """Return what is wrong with a change that the operator did not make. Each line names a field."""
    framework = _framework_of(new, frameworks)
    if serving.is_serving(new):
        return serving.check_serving_update(old, new) if _has_queue_label(old) or _has_queue_label(new) else []
    if not (_has_queue_label(old) or _has_queue_label(new)) or not (framework or _is_pod(new)):
        return []
    if framework is None:
        waiting = is_gated(old) and is_gated(new)
        return [*_check_pod_update(old, new), *_check_metadata_update(old, new, frameworks, waiting)]
    if framework.end(old) or (_is_owned_by_job(old, frameworks) and _is_owned_by_job(new, frameworks)):
        return []
    was_held, is_held = framework.is_suspended(old), framework.is_suspended(new)
    problems = _check_metadata_update(old, new, frameworks, was_held and (is_held or not _has_queue_label(new)))
    if was_held and not is_held and _has_queue_label(new):
        problems.append(f"{'.'.join(framework.suspend_path)}: its queue will start it; `shunter why` tells when")
    for path, test, reason in () if was_held or is_held else framework.frozen:
        if at(old, path) != at(new, path) and test.holds(new):
            problems.append(f"{'.'.join(map(str, path))}: {reason}")
    return problems


def _check_metadata_update(old: Object, new: Object, frameworks: Sequence[Framework], waiting: bool) -> list[str]:
    """Return a message for each forbidden change to the queue, owner and gating annotation of a job or a pod.

    `waiting` says that the object has not started, and so may still change its queue.
    """
    problems = []
    if label_of(old, names.QUEUE) != label_of(new, names.QUEUE) and not waiting:
        problems.append(f"metadata.labels[{names.QUEUE}]: can change only while the job waits")
    problems += check_priority_class(old, new)
    if _is_owned_by_job(new, frameworks) and not _is_owned_by_job(old, frameworks):
        problems.append("metadata.ownerReferences: a queued job cannot become part of another")
    if not _gatekeepers(new) <= _gatekeepers(old):
        problems.append(f"metadata.annotations[{GATED_BY}]: names can only be removed from it")
    return problems


def check_priority_class(old: Object, new: Object) -> list[str]:
    """Return why the write is refused, if it takes a job's priority class away, which could raise its priority.

    A number may take the class's place, since that is held to the limit on numbers.
    """
    is_replaced = label_of(new, names.PRIORITY_CLASS) or annotation_of(new, names.PRIORITY)
    if label_of(old, names.PRIORITY_CLASS) and not is_replaced:
        return [f"metadata.labels[{names.PRIORITY_CLASS}]: cannot be removed; name another class"]
    return []


def _check_pod_update(old: Object, new: Object) -> list[str]:
    """Return the forbidden changes to a queued pod's job, group and gate."""
    problems = [
        f"metadata.{part}[{key}]: cannot change on a queued pod"
        for part, key in (("labels", names.JOB_UID), ("labels", pods.GROUP_NAME), ("annotations", pods.GROUP_NAME))
        if at(old, ("metadata", part, key)) != at(new, ("metadata", part, key))
    ]
    if not is_gated(old) and pods.group_size(old) != pods.group_size(new):
        problems.append(f"metadata.annotations[{pods.GROUP_COUNT}]: can change only while the group waits")
    if is_gated(old) and not is_gated(new):
        problems.append("spec.schedulingGates: its queue will lift the gate; `shunter why` tells when")
    return problems


def _gatekeepers(manifest: Object) -> set[str]:
    """Return the names in the `admission-gated-by` annotation."""
    return {name.strip() for name in annotation_of(manifest, GATED_BY).split(",")} - {""}


def _has_queue_label(manifest: Object) -> bool:
    """Tell whether the object names a queue, outside the exempt namespace."""
    return bool(label_of(manifest, names.QUEUE)) and at(manifest, ("metadata", "namespace")) != EXEMPT_NAMESPACE


def _is_pod(manifest: Object) -> bool:
    return (manifest.get("apiVersion"), manifest.get("kind")) == ("v1", "Pod")


def _is_owned_by_job(manifest: Object, frameworks: Sequence[Framework]) -> bool:
    """Tell whether the object's controller is a job of a kind that Shunter queues."""
    # No training kind makes anything but pods.
    kinds = [*(each.api for each in frameworks), *(TRAINING_APIS if _is_pod(manifest) else ())]
    return job_owner(manifest, kinds) is not None


def _framework_of(manifest: Object, frameworks: Sequence[Framework]) -> Framework | None:
    """Return the framework for the object's apiVersion and kind, if there is one."""
    named = manifest.get("apiVersion"), manifest.get("kind")
    return next((each for each in frameworks if (each.api.api_version, each.api.kind) == named), None)
