"""The limit on a priority that a job gives as a number.

Administrators control priority with policies on the names of classes. A number names no class, so on a cluster that
has classes it may lower a job's priority but not raise it.
"""

from collections.abc import Collection, Mapping

from shunter.manifests.k8s import placeholders
from shunter.manifests.k8s.names import PRIORITY, PRIORITY_CLASS
from shunter.model.job import DEFAULT_PRIORITY_CLASS
from shunter.model.units import name_some
from shunter.model.workloads import Object

_BUILT_IN_PREFIXES = ("system-", placeholders.CLASS_NAME)


def default_pod_priority(pod_classes: Collection[Object]) -> int:
    """Return the priority of a pod that names no class. Of several defaults the lowest holds, as in Kubernetes."""
    return int(min((each.get("value", 0) for each in pod_classes if each.get("globalDefault")), default=0))


class PriorityLimit:
    """The highest priority that a job may ask for as a number on this cluster."""

    def __init__(self, workload_classes: Mapping[str, int], pod_classes: Collection[Object]) -> None:
        """Work out the limit. `workload_classes` has the value of each WorkloadPriorityClass, by name."""
        self._classes = workload_classes
        self._applies = bool(workload_classes) or any(
            not each["metadata"]["name"].startswith(_BUILT_IN_PREFIXES) for each in pod_classes
        )
        self._most = workload_classes.get(DEFAULT_PRIORITY_CLASS, default_pod_priority(pod_classes))

    def allowed(self, number: int) -> int:
        """Return the number, lowered to the priority of a job that names no class if the cluster has classes."""
        return min(number, self._most) if self._applies else number

    def objection(self, number: int) -> str | None:
        """Return why a job may not ask for this number and what to write, or None if it may."""
        if self.allowed(number) == number:
            return None
        problem = f"this cluster has priority classes, so a number may be at most {self._most}, not {number}"
        higher = sorted(((value, name) for name, value in self._classes.items() if value > self._most), reverse=True)
        if higher:
            choices = name_some([f"{name} ({value})" for value, name in higher])
            fix = f"name a class with `--priority CLASS` or the label {PRIORITY_CLASS}: {choices}"
        else:
            fix = "for more, set the pods' priorityClassName, or ask an administrator for a WorkloadPriorityClass"
        return f"metadata.annotations[{PRIORITY}]: {problem}; {fix}"
