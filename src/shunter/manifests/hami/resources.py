"""Reads HAMi's resource names and pod annotations. Clients import this, so it loads no YAML."""

import math
import re
from collections.abc import Mapping

from shunter.model.constraints import CardRules, Constraints, Policy
from shunter.model.errors import InvalidInputError, did_you_mean
from shunter.model.queues import GPU, GPU_CORES, GPU_MEMORY
from shunter.model.resources import MIB, CardShare
from shunter.model.units import parse_quantity

GPU_MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
RESOURCE_NAMES = (GPU, GPU_MEMORY, GPU_MEMORY_PERCENT, GPU_CORES)
CARD_PRIORITY = "nvidia.com/priority"
MIG_PREFIX = "nvidia.com/mig-"
NO_MIG = f"MIG profiles work only on a cluster, with NVIDIA's device plugin; here, share a card with {GPU_MEMORY}"
_NO_DYNAMIC_MIG = f"HAMi's dynamic MIG is not supported; ask for a profile, such as {MIG_PREFIX}1g.10gb"

NODE_POLICY = "hami.io/node-scheduler-policy"
CARD_POLICY = "hami.io/gpu-scheduler-policy"
_WEIGHTS = "hami.io/device-scoring-weights"
_NUMA_BIND = "nvidia.com/numa-bind"
_MODE = "nvidia.com/vgpu-mode"
_FILTERS = ("nvidia.com/use-gputype", "nvidia.com/nouse-gputype", "nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid")
ANNOTATIONS = (*_FILTERS, _NUMA_BIND, _MODE, NODE_POLICY, CARD_POLICY, _WEIGHTS)
_POLICIES = tuple(policy.value for policy in Policy)
_LARGEST = 2**31 - 1


def read_gpu_request(resources: Mapping[str, object], what: str) -> tuple[int, CardShare | None]:
    """Return how many cards one replica asks for, and its share of each. The share is None for whole cards.

    A bad amount raises InvalidInputError, whose message starts with `what` if that is given.
    """
    prefix = f"{what}: " if what else ""
    given = {name: resources[name] for name in RESOURCE_NAMES if resources.get(name) is not None}
    count = _parse_whole_number(given.get(GPU, 0), prefix + GPU, _LARGEST, "a whole number of cards, 0 or more")
    memory = memory_mib(given.get(GPU_MEMORY, 0), prefix + GPU_MEMORY) * MIB
    percent = _parse_percent(given.get(GPU_MEMORY_PERCENT, 0), prefix + GPU_MEMORY_PERCENT, 100)
    # As in HAMi, more than all of the cores is all of them.
    cores = min(100, _parse_percent(given.get(GPU_CORES, 0), prefix + GPU_CORES, _LARGEST))
    if not (memory or percent or cores):
        return count, None
    if GPU in given and not count:
        raise InvalidInputError(f"{prefix}{GPU} is 0, but a share of a card is asked for; write 1, or drop the share")
    if not memory and percent in (0, 100) and cores in (0, 100):
        return count or 1, None
    return count or 1, CardShare(memory, 0 if memory else percent, cores)


def read_constraints(annotations: Mapping[str, str]) -> Constraints:
    """Return the rules for nodes and cards that HAMi's annotations on a pod ask for. Others are ignored."""

    def listed(key: str) -> tuple[str, ...]:
        return tuple(filter(None, (entry.strip() for entry in str(annotations.get(key, "")).split(","))))

    def words(key: str, known: tuple[str, ...]) -> list[str]:
        chosen = [word.lower() for word in listed(key)]
        for word in chosen:
            if word not in known:
                raise InvalidInputError(f"{key}: {word!r} is not one of {', '.join(known)}{did_you_mean(word, known)}")
        return chosen

    if set(words(_MODE, ("hami-core", "mps", "mig"))) == {"mig"}:
        raise InvalidInputError(f"{_MODE}: {_NO_DYNAMIC_MIG}")
    card_words = words(CARD_POLICY, (*_POLICIES, "mutex", "numa", "topology-aware"))
    use_types, avoid_types, use_ids, avoid_ids = map(listed, _FILTERS)
    return Constraints(
        cards=CardRules(
            use_types=use_types,
            avoid_types=avoid_types,
            use_ids=use_ids,
            avoid_ids=avoid_ids,
            numa_bind=_parse_bool(annotations.get(_NUMA_BIND, ""), _NUMA_BIND),
            best_linked="topology-aware" in card_words,
            unused_only="mutex" in card_words,
            weights=_parse_weights(listed(_WEIGHTS)),
        ),
        node_policy=_first_policy(words(NODE_POLICY, _POLICIES)),
        card_policy=_first_policy(card_words),
    )


def _parse_whole_number(value: object, what: str, most: int, wanted: str) -> int:
    """Parse a number from 0 to `most`, or raise an error that says that `what` must be `wanted`."""
    number = parse_quantity(value)
    if number is None or not 0 <= number <= most or number != int(number):
        raise InvalidInputError(f"{what}: {value!r} must be {wanted}")
    return int(number)


def _parse_percent(value: object, what: str, most: int) -> int:
    """Parse a whole percentage from 0 to `most`, with or without its `%`."""
    number = value.strip().removesuffix("%") if isinstance(value, str) else value
    return _parse_whole_number(number, what, most, "a whole percentage from 0 to 100")


def is_size(value: object) -> bool:
    """Tell whether the quantity has a suffix that makes it a number of bytes, such as Gi or G."""
    return re.search(r"([KMGTPE]i|[MGTPE])$", str(value).strip()) is not None


def memory_mib(value: object, what: str) -> int:
    """Parse an amount of GPU memory into MiB.

    A bare number is MiB, and Kubernetes writes 3000 as `3k`. Any larger suffix makes it a size.
    """
    wanted = "a whole number of MiB, such as 3000, or a size, such as 16Gi"
    size = parse_quantity(value)
    if size is None or not is_size(value):
        return _parse_whole_number(value, what, _LARGEST, wanted)
    if size and not MIB <= size <= _LARGEST * MIB:
        raise InvalidInputError(f"{what}: {value!r} must be {wanted}")
    return math.ceil(size / MIB)


def _parse_bool(value: object, what: str) -> bool:
    """Parse a boolean in any of Go's spellings, as HAMi does."""
    word = str(value).strip().lower()
    if word not in ("", "0", "f", "false", "1", "t", "true"):
        raise InvalidInputError(f"{what}: {value!r} must be true or false")
    return word in ("1", "t", "true")


def _first_policy(words: list[str]) -> Policy | None:
    return next((Policy(word) for word in words if word in _POLICIES), None)


def _parse_weights(entries: tuple[str, ...]) -> tuple[int, int, int]:
    """Parse the scoring weights into those for slots, cores and memory."""
    if not entries:
        return CardRules().weights
    matches = [re.fullmatch(r"(slot|core|memory)\s*=\s*([0-9]{1,9})", entry) for entry in entries]
    weights = {match[1]: int(match[2]) for match in matches if match}
    if len(entries) != 3 or len(weights) != 3 or not any(weights.values()):
        raise InvalidInputError(
            f"{_WEIGHTS}: {','.join(entries)!r} must give three whole numbers, not all 0, "
            "such as slot=1,core=1,memory=3"
        )
    return weights["slot"], weights["core"], weights["memory"]
