"""Reads what a pod's status says of one of its containers."""

from shunter.kube.pods.cache import has_ended
from shunter.model.workloads import Object


def status_of(pod: Object, container: str) -> Object:
    """Return the container's entry in the pod's status, or an empty one."""
    status = pod.get("status") or {}
    statuses = (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ()))
    return next((each for each in statuses if each["name"] == container), {})


def exit_of(pod: Object, container: str) -> Object:
    """Return the container's `terminated` state, or an empty one while it runs, waits, or is to be started again."""
    ended: Object = status_of(pod, container).get("state", {}).get("terminated") or {}
    policy = pod["spec"].get("restartPolicy")
    for_good = has_ended(pod) or policy == "Never" or (policy == "OnFailure" and not ended.get("exitCode"))
    return ended if for_good else {}


def is_over(pod: Object, container: str) -> bool:
    """Return whether the pod has ended, or the container has exited for good."""
    return has_ended(pod) or bool(exit_of(pod, container))


def has_started(pod: Object, container: str) -> bool:
    """Return whether the container runs or has run."""
    status = status_of(pod, container)
    return bool(status.get("lastState") or status.get("state", {}).keys() & {"running", "terminated"})
