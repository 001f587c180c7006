"""What a pod asks for in all, as kube-scheduler adds it up."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from shunter.manifests import hami
from shunter.model.queues import CPU, GPU, MEMORY
from shunter.model.units import parse_quantity
from shunter.model.workloads import Object

Amounts = dict[str, int]
"""CPU in thousandths, and the rest in whole units."""
_SHARE_NAMES = frozenset(hami.RESOURCE_NAMES) - {GPU}
LARGEST = 2**63 - 1


def pod_requests(spec: Object) -> Amounts:
    """Without the shares of cards, which do not add up. Whatever is malformed counts as nothing."""
    total: Amounts = {}
    for container in mappings(spec.get("containers")):
        _add(total, _amounts(asked_by(container)))
    sidecars: Amounts = {}
    peak: Amounts = {}
    for container in mappings(spec.get("initContainers")):
        own = _amounts(asked_by(container))
        if container.get("restartPolicy") == "Always":
            _add(total, own)
            _add(sidecars, own)
        else:
            _add(own, sidecars)
            peak |= {name: amount for name, amount in own.items() if amount > peak.get(name, 0)}
    total |= {name: amount for name, amount in peak.items() if amount > total.get(name, 0)}
    if whole_pod := _mapping(spec.get("resources")):
        # The pod's own limit stands in for its request only where no container asks.
        total = _amounts(_mapping(whole_pod.get("limits"))) | total | _amounts(_mapping(whole_pod.get("requests")))
    _add(total, _amounts(_mapping(spec.get("overhead"))))
    return total


def asked_by(container: Object) -> Object:
    """Its requests, for which its limits stand in."""
    resources = _mapping(container.get("resources"))
    return _mapping(resources.get("limits")) | _mapping(resources.get("requests"))


def mappings(listed: Any) -> Iterator[Object]:
    return (entry for entry in (listed if isinstance(listed, list) else ()) if isinstance(entry, dict))


def extras_of(amounts: Amounts) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(entry for entry in amounts.items() if entry[1] and entry[0] not in (CPU, MEMORY, GPU)))


def _mapping(value: Any) -> Object:
    return value if isinstance(value, dict) else {}


def _amounts(asked: Object) -> Amounts:
    amounts = {
        name: _amount(str(value), name == CPU)
        for name, value in asked.items()
        if name not in _SHARE_NAMES and name != hami.CARD_PRIORITY
    }
    if GPU not in asked and any(_amount(str(asked[name]).rstrip("%"), False) for name in _SHARE_NAMES & asked.keys()):
        amounts[GPU] = 1
    return amounts


@lru_cache(maxsize=1024)
def _amount(quantity: str, in_thousandths: bool) -> int:
    number = parse_quantity(quantity) or 0
    return min(max(0, math.ceil(number * 1000 if in_thousandths else number)), LARGEST)


def _add(total: Amounts, more: Amounts) -> None:
    for name, amount in more.items():
        total[name] = min(total.get(name, 0) + amount, LARGEST)
