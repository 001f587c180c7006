"""Where the operator's pods run and what they ask for, as the flags of `shunter install` say it."""

from collections.abc import Iterable

from msgspec import Struct

from shunter.manifests.k8s.flags import checked, format_toleration, parse_toleration
from shunter.manifests.k8s.meta import read_labels, read_name
from shunter.manifests.parsing.fields import Field
from shunter.model.errors import InvalidInputError
from shunter.model.units import parse_quantity
from shunter.model.workloads import Object

# There is no limit by default, since the operator's memory grows with the cluster's pods.
_REQUESTS = {"cpu": "100m", "memory": "256Mi"}
_RESOURCES = ("cpu", "memory", "ephemeral-storage")


class PodSettings(Struct, frozen=True):
    """The parts of the operator's pods that are the administrator's to choose."""

    fields: Object
    """The fields of the pod's spec, such as `tolerations`. Those that were not set are empty."""
    resources: Object
    """The requests and limits of the operator's container."""

    @classmethod
    def from_flags(
        cls,
        tolerations: Iterable[str],
        node_selector: Iterable[str],
        priority_class: str,
        pull_secrets: Iterable[str],
        requests: Iterable[str],
        limits: Iterable[str],
    ) -> "PodSettings":
        """Build the settings from the values of the flags. It raises InvalidInputError, which names a bad one."""
        labels = _pairs("--node-selector", node_selector)
        fields = {
            "tolerations": [parse_toleration(text) for text in tolerations],
            "nodeSelector": checked("--node-selector", labels, read_labels),
            "priorityClassName": priority_class and checked("--priority-class", priority_class, read_name),
            "imagePullSecrets": [{"name": checked("--image-pull-secret", name, read_name)} for name in pull_secrets],
        }
        return cls(fields, _resources(_REQUESTS | _amounts("--requests", requests), _amounts("--limits", limits)))


def pod_flags(pod: Object) -> list[str]:
    """Return the flags that give the settings of this pod spec, whose first container is the operator."""
    resources = pod["containers"][0].get("resources", {})
    requests = {name: amount for name, amount in resources.get("requests", {}).items() if amount != _REQUESTS.get(name)}
    return [
        *(f"--toleration={format_toleration(each)}" for each in pod.get("tolerations", ())),
        *(f"--node-selector={key}={value}" for key, value in pod.get("nodeSelector", {}).items()),
        *([f"--priority-class={pod['priorityClassName']}"] if pod.get("priorityClassName") else []),
        *(f"--image-pull-secret={each['name']}" for each in pod.get("imagePullSecrets", ())),
        *(f"--requests={name}={amount}" for name, amount in requests.items()),
        *(f"--limits={name}={amount}" for name, amount in resources.get("limits", {}).items()),
    ]


def _pairs(flag: str, values: Iterable[str]) -> dict[str, str]:
    """Return the K=V pairs in a flag's values. As with kubectl, one value may hold several, between commas."""
    pairs = {}
    for text in (word.strip() for value in values for word in value.split(",")):
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InvalidInputError(f"{flag}: {text!r} is not KEY=VALUE")
        pairs[key] = value
    return pairs


def _amounts(flag: str, values: Iterable[str]) -> dict[str, str]:
    """Return the quantities in the values of --requests or --limits, by resource."""
    amounts = _pairs(flag, values)
    for name, amount in amounts.items():
        if name not in _RESOURCES:
            raise InvalidInputError(f"{flag}: {name!r} is not one of {', '.join(_RESOURCES)}")
        checked(flag, amount, Field.quantity)
    return amounts


def _resources(requests: dict[str, str], limits: dict[str, str]) -> Object:
    """Return a container's `resources`, and raise if a limit is under its request."""
    for name in limits.keys() & requests.keys():
        if (parse_quantity(limits[name]) or 0) < (parse_quantity(requests[name]) or 0):
            raise InvalidInputError(
                f"--limits: {name}={limits[name]} is less than the request, {requests[name]}; lower it with --requests"
            )
    return {"requests": requests, "limits": limits} if limits else {"requests": requests}
