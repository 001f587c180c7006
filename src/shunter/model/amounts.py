"""Formats amounts of quota for people to read, and as Kubernetes writes them."""

from shunter.model.queues import CPU, GPU, GPU_CORES, GPU_MEMORY, PODS, TOTAL_GPU_CORES, TOTAL_GPU_MEMORY
from shunter.model.resources import MIB, is_in_bytes
from shunter.model.units import format_cpu, format_memory, plural

GPU_MEMORY_NAMES = (GPU_MEMORY, TOTAL_GPU_MEMORY)
GPU_CORES_NAMES = (GPU_CORES, TOTAL_GPU_CORES)
_NOUNS = {CPU: "CPU"} | dict.fromkeys(GPU_MEMORY_NAMES, "GPU memory") | dict.fromkeys(GPU_CORES_NAMES, "GPU cores")


def whole_units(resource: str, amount: float) -> float:
    """Return the amount with CPU in cores, not thousandths. Every other resource is in whole units already."""
    return amount / 1000 if resource == CPU else amount


def format_amount(resource: str, amount: int) -> str:
    """Return an amount of quota in its resource's usual unit, such as `0.5` or `8Gi`."""
    if resource == CPU:
        return format_cpu(amount)
    if resource in GPU_MEMORY_NAMES:
        return format_memory(amount * MIB)
    return format_memory(amount) if is_in_bytes(resource) else str(amount)


def describe_amount(resource: str, amount: int) -> str:
    """Return an amount of quota with its resource's name, such as `2 GPUs` or `8Gi memory`."""
    if resource in (GPU, PODS):
        return plural(amount, "GPU" if resource == GPU else "pod")
    return f"{format_amount(resource, amount)} {_NOUNS.get(resource, resource)}"


def to_quantity(resource: str, amount: float) -> str:
    """Format an amount in whole units exactly, as Kubernetes would write the quantity."""
    if amount != int(amount):
        return f"{round(amount * 1000)}m"
    for suffix, power in (("Ti", 40), ("Gi", 30), ("Mi", 20), ("Ki", 10)):
        if is_in_bytes(resource) and amount and amount % 2**power == 0:
            return f"{int(amount) >> power}{suffix}"
    return str(int(amount))
