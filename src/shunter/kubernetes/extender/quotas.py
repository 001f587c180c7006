"""The limits that a namespace's ResourceQuotas set on the memory and the cores of cards."""

import contextlib
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from shunter.kubernetes.watches import Watches
from shunter.manifests.paths import at
from shunter.manifests.sharing.asks import memory_bytes
from shunter.manifests.sharing.config import DeviceConfig
from shunter.model.errors import InvalidInputError
from shunter.model.units import format_memory, parse_quantity
from shunter.model.workloads import ApiKind, Object

RESOURCE_QUOTA = ApiKind("", "v1", "ResourceQuota", "resourcequotas")


class _Limits(NamedTuple):
    memory_bytes: float
    cores: float


class Quotas:
    """All of a namespace's hold at once. Kubernetes itself ignores `limits.` for such resources."""

    def __init__(self, watches: Watches, config: DeviceConfig, on_change: Callable[[], None] = lambda: None) -> None:
        self._config, self._on_change = config, on_change
        self._limits: dict[str, dict[str, _Limits]] = {}
        watches.add(RESOURCE_QUOTA, self._changed, required=False)

    def bound(self, namespace: str) -> bool:
        return namespace in self._limits

    def excess(self, namespace: str, asked: tuple[int, int], used: tuple[int, int] = (0, 0)) -> str:
        """In words, if that memory and those cores are too much beside what is used."""
        for name, limits in self._limits.get(namespace, {}).items():
            for more, taken, most, words in zip(asked, used, limits, (_memory, _cores), strict=True):
                if more and taken + more > most:
                    free = max(0, int(most) - taken)
                    return f"needs {words(more)} and ResourceQuota {name} has {words(free)} free, of {words(int(most))}"
        return ""

    def _changed(self, old: Object | None, new: Object | None) -> None:
        metadata = (new or old or {})["metadata"]
        quotas = self._limits.pop(metadata["namespace"], {})
        before = quotas.pop(metadata["name"], None)
        if new and min(limits := self._read(at(new, ("spec", "hard")) or {})) < math.inf:
            quotas[metadata["name"]] = limits
        if quotas:
            self._limits[metadata["namespace"]] = quotas
        if before != quotas.get(metadata["name"]):
            self._on_change()

    def _read(self, hard: Object) -> _Limits:
        config, memory = self._config, math.inf
        if (given := hard.get(f"limits.{config.resource_memory_name}")) is not None:
            if millions := re.fullmatch(r"([0-9]{1,3})M", str(given)):
                given = int(millions[1]) * 10**6  # As the API server stores that many MiB.
            memory = float(parse_quantity(given) or 0)  # A size beyond what a pod may ask for is in bytes too.
            with contextlib.suppress(InvalidInputError):
                memory = memory_bytes(given, config, "")
        cores = parse_quantity(hard.get(f"limits.{config.resource_core_name}", ""))
        return _Limits(memory, math.inf if cores is None else float(cores))


def _memory(size: int) -> str:
    return f"{format_memory(size)} of GPU memory"


def _cores(cores: int) -> str:
    return f"{cores}% of a GPU's cores"
