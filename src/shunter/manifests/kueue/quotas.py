"""Reads the resource groups and fair-sharing weights that ClusterQueues and Cohorts both have."""

import math
import re
from decimal import Decimal
from difflib import get_close_matches

from shunter.manifests.hami.resources import GPU_MEMORY_PERCENT
from shunter.manifests.k8s.containers import is_standard_resource
from shunter.manifests.k8s.meta import check_key, check_unique, read_name
from shunter.manifests.k8s.requests import LARGEST
from shunter.manifests.parsing.fields import Field, near_miss
from shunter.manifests.parsing.problems import clip
from shunter.model.queues import (
    CPU,
    GPU,
    GPU_CORES,
    GPU_MEMORY,
    MEMORY,
    PODS,
    TOTAL_GPU_CORES,
    TOTAL_GPU_MEMORY,
    Quota,
    ResourceGroup,
)
from shunter.model.resources import MIB

_COUNTED = (CPU, MEMORY, PODS, GPU, GPU_MEMORY, GPU_CORES, TOTAL_GPU_MEMORY, TOTAL_GPU_CORES)
_TYPO_SIMILARITY = 0.9
"""How alike two names are when a letter or two are wrong. The names of two makers' cards are less alike."""
_MOST_IN_ALL_GROUPS = 256
_MOST_QUOTAS_IN_A_GROUP = 512
_LEAST_WEIGHT = Decimal("1e-9")


def read_groups(field: Field, parent: Field, *, lends_only_its_own: bool) -> tuple[ResourceGroup, ...]:
    """Read and check `resourceGroups`.

    `parent` is the field that names the cohort above, which borrowing and lending limits need. With
    `lends_only_its_own`, as for a ClusterQueue, a lending limit above the nominal quota is an error. A Cohort may lend
    more, since it has its children's quota too.
    """
    groups, resources_seen, flavors_seen = [], set[str](), set[str]()
    for group in field.items(most=16):
        covered = group["coveredResources"].required()
        resources = tuple(_read_covered_resource(entry, resources_seen) for entry in covered.items(1, 64))
        flavors, quotas = [], []
        for flavor in group["flavors"].required().items(1, 64):
            name = read_name(flavor["name"].required())
            check_unique(flavor["name"], name, flavors_seen)
            listed = flavor["resources"].required()
            own = [_read_quota(entry, name, parent, lends_only_its_own) for entry in listed.items(1, 64)]
            named = tuple(quota.resource for quota in own)
            if named and resources and all((*named, *resources)) and named != resources:
                listed.error(
                    f"must list coveredResources in the same order ({clip(', '.join(resources))}), "
                    f"but lists {clip(', '.join(named))}"
                )
            flavors.append(name)
            quotas += own
        if len(quotas) > _MOST_QUOTAS_IN_A_GROUP:
            group.error(f"has {len(quotas)} pairs of flavor and resource; the most is {_MOST_QUOTAS_IN_A_GROUP}")
        groups.append(ResourceGroup(resources, tuple(flavors), tuple(quotas)))
    for noun, seen in (("resources", resources_seen), ("flavors", flavors_seen)):
        if len(seen) > _MOST_IN_ALL_GROUPS:
            field.error(f"has {len(seen)} {noun}; the most is {_MOST_IN_ALL_GROUPS}")
    return tuple(groups)


def read_weight(spec: Field) -> float:
    """Read `fairSharing.weight`, which is 1 by default."""
    field = spec["fairSharing"]["weight"]
    weight = field.quantity()
    if weight and weight <= _LEAST_WEIGHT:
        field.error("must be 0, or more than 1e-9")
    return 1 if weight is None else float(weight)


def check_resource_name(field: Field, name: str) -> str:
    """Report the name on `field` if it is not valid, and return it."""
    return check_key(field, name, "resource name")


def read_resource_name(field: Field) -> str:
    return check_resource_name(field, field.text()) if field else ""


def read_amount(field: Field, resource: str) -> Decimal | None:
    """Read a quantity in the resource's whole units: cores, bytes, or MiB of GPU memory."""
    amount = field.quantity()
    if amount is None or resource not in (GPU_MEMORY, TOTAL_GPU_MEMORY):
        return amount
    # Kubernetes writes 3000 as 3k and 2000000 as 2M, so those are still counts of MiB. 40960M is a size.
    written = str(field.value).strip()
    is_size = re.search(r"[iGTPE]$", written) or (written.endswith("M") and amount >= 10**9)
    return amount / MIB if is_size else amount


def _read_covered_resource(field: Field, seen: set[str]) -> str:
    """Read one entry of `coveredResources`, and warn if no job would ask for it."""
    name = read_resource_name(field)
    check_unique(field, name, seen)
    if not (field.failed or _may_be_asked_for(name)):
        prefixed = f"nvidia.com/{name.lower().removesuffix('s')}"
        hint = f" (did you mean {prefixed!r}?)" if prefixed in _COUNTED else near_miss(name, _COUNTED)
        field.warn(f"jobs never ask for {name!r}, so only a transformation can use it{hint}")
    return name


def _may_be_asked_for(name: str) -> bool:
    """Tell whether a pod could request this resource.

    Pods may ask for any maker's device, so such a name is doubted only if it looks like a typo of one that Shunter
    counts.
    """
    if name in _COUNTED or "/" not in name:
        return name in _COUNTED or is_standard_resource(name)
    return name != GPU_MEMORY_PERCENT and not get_close_matches(name.lower(), _COUNTED, 1, _TYPO_SIMILARITY)


def _read_quota(entry: Field, flavor: str, parent: Field, lends_only_its_own: bool) -> Quota:
    """Read the quota and the limits for one resource of one flavor."""
    resource = entry["name"].required().text()
    nominal, borrowing, lending = entry["nominalQuota"].required(), entry["borrowingLimit"], entry["lendingLimit"]
    amounts = [_read_units(each, resource) for each in (nominal, borrowing, lending)]
    quota = Quota(flavor, resource, amounts[0] or 0, amounts[1], amounts[2])
    for limit in (borrowing, lending):
        if limit and parent.value in (None, ""):
            limit.error(f"needs a cohort to borrow from or lend to; set {parent.path}")
    if lends_only_its_own and nominal and not nominal.failed and (quota.lending_limit or 0) > quota.nominal:
        lending.error(f"{lending.shown} is more than the nominalQuota of {nominal.shown}")
    return quota


def _read_units(field: Field, resource: str) -> int | None:
    """Read an amount in the units that quota is counted in, rounded up as Kueue does."""
    amount = read_amount(field, resource)
    if amount is None:
        return None
    if resource == MEMORY and 0 < amount < MIB:
        field.warn(f"{field.shown} is less than 1Mi, as memory is counted in bytes; write a unit, as in 64Gi")
    elif resource in (GPU, PODS) and amount != math.ceil(amount):
        field.warn(f"{field.shown} is rounded up to {math.ceil(amount)}")
    return min(LARGEST, math.ceil(amount * 1000 if resource == CPU else amount))
