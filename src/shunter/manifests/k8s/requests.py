"""Adds up what a pod asks for, as kube-scheduler does."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from shunter.manifests.hami import resources as hami
from shunter.model.amounts import to_quantity
from shunter.model.queues import CPU, GPU, MEMORY, PODS
from shunter.model.resources import HOST_PORT, WHOLE_PORT, Resources
from shunter.model.units import parse_quantity
from shunter.model.workloads import Object

Amounts = dict[str, int]
"""Amounts by resource: CPU in thousandths, and the rest in whole units."""
_Reader = Callable[[Object], Amounts]
"""A function that turns quantities into thousandths."""
_SHARE_NAMES = frozenset(hami.RESOURCE_NAMES) - {GPU}
LARGEST = 2**63 - 1
_EVERY_ADDRESS = "0.0.0.0"


def pod_requests(spec: Object, status: Object | None = None, *, exact: bool = False) -> Amounts:
    """Return the pod's requests, without the shares of cards, which do not add up.

    `status` is a running pod's, which tells how far a resize has got. Whatever is malformed counts as nothing. With
    `exact`, only the sum is rounded up to whole bytes, as Kubernetes does. Without it each container's amount is
    rounded, as in jobs' stored records: a byte of difference there would count as a change to the job, and restart it.
    """
    read = _in_thousandths if exact else _in_rounded_thousandths
    total = _peak_of_containers(spec, status or {}, read)
    if spec.get("resources"):
        total |= read(whole_pod_requests(spec, read))
    _add_to(total, read(as_mapping(spec.get("overhead"))))
    return {name: min(amount if name == CPU else -(-amount // 1000), LARGEST) for name, amount in total.items()}


def whole_pod_requests(spec: Object, read: _Reader | None = None) -> Object:
    """Return `spec.resources.requests` as the API server fills it in."""
    resources = as_mapping(spec.get("resources"))
    limits, requests = as_mapping(resources.get("limits")), as_mapping(resources.get("requests"))
    if not limits:
        return requests
    # A missing request for CPU or memory is the containers' sum, if they ask for any. Otherwise it is the pod's limit,
    # as it always is for huge pages, which cannot be overcommitted.
    asked = _peak_of_containers(spec, {}, read or _in_thousandths)
    sums = {name: f"{amount}m" for name, amount in asked.items() if name in (CPU, MEMORY)}
    return limits | sums | requests


def host_ports(spec: Object, added: Iterable[int] = ()) -> Amounts:
    """Return the ports of its node that the pod takes, as resources.

    `added` are container ports to count beside those in the spec. They take a node's port only with `hostNetwork`.
    """
    lasting = (*mappings(spec.get("containers")), *filter(is_sidecar, mappings(spec.get("initContainers"))))
    ports = [port for container in lasting for port in mappings(container.get("ports"))]
    amounts: Amounts = {}
    for port in (*ports, *({"containerPort": number} for number in added)):
        if number := port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort")):
            name, address = f"{HOST_PORT}{number}/{port.get('protocol') or 'TCP'}", port.get("hostIP") or _EVERY_ADDRESS
            if address == _EVERY_ADDRESS:
                amounts[name] = WHOLE_PORT
            else:
                amounts.setdefault(name, 1)
                amounts[f"{name} on {address}"] = WHOLE_PORT
    return amounts


def containers_of(spec: Object) -> list[Object]:
    """Return a pod spec's init containers and then its others, which is the order of HAMi's annotations too."""
    return [*mappings(spec.get("initContainers")), *mappings(spec.get("containers"))]


def find_container(spec: Object, name: str) -> Object | None:
    """Return the pod spec's container of this name, or None. Init containers are not searched."""
    return next((each for each in mappings(spec.get("containers")) if each.get("name") == name), None)


def container_named(spec: Object, name: str) -> Object:
    """Return the pod spec's container of this name, which must exist. Init containers are not searched."""
    containers: list[Object] = spec["containers"]
    return next(container for container in containers if container["name"] == name)


def asked_by(container: Object) -> Object:
    """Return the container's requests. A limit stands in for a request that is not given."""
    resources = as_mapping(container.get("resources"))
    return as_mapping(resources.get("limits")) | as_mapping(resources.get("requests"))


def mappings(listed: Any) -> Iterator[Object]:
    """Yield the entries of a list that are mappings. Any other value has none."""
    return (entry for entry in (listed if isinstance(listed, list) else ()) if isinstance(entry, dict))


def extras_of(amounts: Amounts) -> tuple[tuple[str, int], ...]:
    """Return the amounts other than CPU, memory and cards, sorted by name and without zeros."""
    return tuple(sorted(entry for entry in amounts.items() if entry[1] and entry[0] not in (CPU, MEMORY, GPU)))


def _peak_of_containers(spec: Object, status: Object, read: _Reader) -> Amounts:
    """Return the most that the pod's containers ask for at any one time, in thousandths."""
    total: Amounts = {}
    for container in mappings(spec.get("containers")):
        _add_to(total, _held_during_resize(read(asked_by(container)), container, status, "containerStatuses"))
    sidecars: Amounts = {}
    peak: Amounts = {}
    for container in mappings(spec.get("initContainers")):
        if is_sidecar(container):
            own = _held_during_resize(read(asked_by(container)), container, status, "initContainerStatuses")
            _add_to(total, own)
            _add_to(sidecars, own)
        else:
            own = read(asked_by(container))
            _add_to(own, sidecars)
            _raise_to(peak, own)
    _raise_to(total, peak)
    return total


def _held_during_resize(amounts: Amounts, container: Object, status: Object, listed_under: str) -> Amounts:
    """Return what a container holds while it is resized: the larger of its old and new sizes.

    `amounts` is the size in its spec, which may be changed in place. `listed_under` is the key of the pod's `status`
    that lists the container. A size that its node has refused does not count.
    """
    for own in mappings(status.get(listed_under)):
        if own.get("name") == container.get("name") and own.get("resources") is not None:
            conditions = ((each.get("type"), each.get("reason")) for each in mappings(status.get("conditions")))
            if ("PodResizePending", "Infeasible") in conditions:
                amounts = {}
            _raise_to(amounts, _in_thousandths(as_mapping(as_mapping(own["resources"]).get("requests"))))
            _raise_to(amounts, _in_thousandths(as_mapping(own.get("allocatedResources"))))
    return amounts


def is_sidecar(init_container: Object) -> bool:
    """Tell whether an init container keeps running beside the others."""
    return init_container.get("restartPolicy") == "Always"


def as_mapping(value: Any) -> Object:
    """Return the value if it is a mapping, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def _in_thousandths(asked: Object) -> Amounts:
    """Turn quantities into thousandths, leaving out shares of cards. A share with no count counts as one card."""
    amounts = {
        name: _parse_thousandths(str(value))
        for name, value in asked.items()
        if name not in _SHARE_NAMES and name != hami.CARD_PRIORITY
    }
    if GPU not in asked and any(
        _parse_thousandths(str(asked[name]).rstrip("%")) for name in _SHARE_NAMES & asked.keys()
    ):
        amounts[GPU] = 1000
    return amounts


def _in_rounded_thousandths(asked: Object) -> Amounts:
    """Turn quantities into thousandths, with each one but CPU rounded up to a whole unit."""
    amounts = _in_thousandths(asked)
    return {name: amount if name == CPU else -(-amount // 1000) * 1000 for name, amount in amounts.items()}


@lru_cache(maxsize=1024)
def _parse_thousandths(quantity: str) -> int:
    """Parse one quantity into thousandths. A bad or negative one gives 0."""
    return max(0, math.ceil(min(parse_quantity(quantity) or 0, LARGEST) * 1000))


def _add_to(total: Amounts, more: Amounts) -> None:
    """Add `more` to `total`, in place."""
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


def _raise_to(amounts: Amounts, least: Amounts) -> None:
    """Raise each of `amounts` to at least its value in `least`, in place."""
    for name, amount in least.items():
        amounts[name] = max(amount, amounts.get(name, 0))


def resource_list(resources: Resources) -> dict[str, str]:
    """Return the resources as a container's `requests`, without the pod's slot and host ports."""
    amounts = {CPU: resources.cpu_millis / 1000, MEMORY: resources.memory_bytes, GPU: resources.gpus}
    amounts |= {name: amount for name, amount in resources.others if name != PODS and not name.startswith(HOST_PORT)}
    return {name: to_quantity(name, amount) for name, amount in amounts.items() if amount}
