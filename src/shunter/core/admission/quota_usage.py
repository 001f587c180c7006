"""Works out how much quota one replica uses."""

import math
from decimal import Decimal
from typing import NamedTuple

from shunter.model import queues
from shunter.model.amounts import GPU_CORES_NAMES, GPU_MEMORY_NAMES
from shunter.model.job import Role
from shunter.model.queues import CPU, GPU, GPU_CORES, GPU_MEMORY, MEMORY, PODS, Configuration
from shunter.model.resources import HOST_PORT, MIB

GPU_MEASURES = {GPU, *GPU_MEMORY_NAMES, *GPU_CORES_NAMES}


class QuotaUsage(NamedTuple):
    """What one replica uses of a ClusterQueue's quota."""

    amounts: dict[str, int]
    """The amount of each resource that the queue covers."""
    uncovered: tuple[str, ...]
    """The resources that were asked for, and that this queue has no quota for."""


def replica_usage(
    role: Role, cpu_millis: int, card_bytes: int, covered: set[str], configuration: Configuration
) -> QuotaUsage:
    """Return the quota that one replica of the role uses, after the configuration's resource transformations.

    `cpu_millis` may be more than the role asked for. `card_bytes` is the memory of the cards that it gets. A GPU can be
    counted by cards, memory or cores, and a queue that covers any of the three may give it out.
    """
    cards, share = role.resources.gpus, role.share
    requests = {CPU: cpu_millis, MEMORY: role.resources.memory_bytes, PODS: 1}
    requests |= {name: amount for name, amount in role.resources.others if not name.startswith(HOST_PORT)}
    if cards:
        memory = share.memory_on(card_bytes) if share else card_bytes
        requests |= {GPU: cards, GPU_MEMORY: math.ceil(memory / MIB), GPU_CORES: share.cores if share else 100}
    devices = [(name, requests.pop(name)) for name in list(requests) if name.startswith(queues.DEVICE_CLASS_PREFIX)]
    extras = [(configuration.resource_for(name), amount) for name, amount in (*role.extras, *devices)]
    for name, amount in extras:
        requests[name] = requests.get(name, 0) + amount
    requests = {
        name: amount for name, amount in requests.items() if not name.startswith(configuration.excluded_prefixes)
    }
    unasked = {PODS, GPU_MEMORY, GPU_CORES} | (set() if role.resources.cpu_millis else {CPU})

    amounts = requests | {name: requests[name] * cards for name in (GPU_MEMORY, GPU_CORES) if name in requests}
    outputs: dict[str, Decimal] = {}
    needed = set(requests) - unasked
    for rule in configuration.transformations:
        if not requests.get(rule.input):
            continue
        units = _whole_units(rule.input, requests)
        if rule.multiply_by in requests:
            units *= _whole_units(rule.multiply_by, requests)
        for name, factor in rule.outputs.items():
            outputs[name] = outputs.get(name, Decimal(0)) + units * Decimal(repr(factor))
        if rule.input not in unasked:
            needed.update(rule.outputs)
        if rule.replace:
            amounts.pop(rule.input, None)
    for total, each in ((queues.TOTAL_GPU_MEMORY, GPU_MEMORY), (queues.TOTAL_GPU_CORES, GPU_CORES)):
        if total not in outputs and each in requests:
            amounts[total] = requests[each] * cards
    for name, units in outputs.items():
        amounts[name] = amounts.get(name, 0) + math.ceil(units * 1000 if name == CPU else units)

    charged = {name: amount for name, amount in amounts.items() if amount and name in covered}
    if charged.keys() & GPU_MEASURES:
        needed -= GPU_MEASURES.difference(name for name, _ in extras)
    uncovered = () if configuration.ignore_uncovered else sorted(name for name in needed - covered if amounts.get(name))
    return QuotaUsage(charged, tuple(uncovered))


def _whole_units(resource: str, requests: dict[str, int]) -> Decimal:
    """Return the requested amount of the resource, with CPU in cores."""
    return Decimal(requests[resource]) / (1000 if resource == CPU else 1)
