"""Converts Kueue's objects between v1beta1 and v1beta2.

What the other version cannot express travels in an annotation, so that a round trip gives the object back as it was.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from shunter.model.errors import InvalidInputError
from shunter.model.workloads import Object

OLD, NEW = VERSIONS = "kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"
KEPT = "conversion.shunter/kept"

_MOST_KEPT_BYTES = 64 * 2**10
_MOST_KEPT_FIELDS = 64
_PAST_USE = "status.fairSharing.admissionFairSharingStatus"
_RENAMED = {
    "ClusterQueue": [("spec", "cohort", "cohortName")],
    "LocalQueue": [("status", "flavorUsage", "flavorsUsage")],
    "Workload": [("status", "accumulatedPastExexcutionTimeSeconds", "accumulatedPastExecutionTimeSeconds")],
}
_ONLY_OLD = {
    "ClusterQueue": (_PAST_USE, "status.pendingWorkloadsStatus"),
    "LocalQueue": ("status.flavors",),
    "Cohort": (_PAST_USE,),
    "AdmissionCheck": ("spec.retryDelayMinutes",),
}
_ONLY_NEW = {
    "ClusterQueue": ("spec.concurrentAdmissionPolicy",),
    "Workload": (
        "spec.preemptionGates",
        "status.preemptionGates",
        "spec.podSets.topologyRequest.podsetSliceRequiredTopologyConstraints",
    ),
}
_PRIORITY_SOURCES = {
    "kueue.x-k8s.io/workloadpriorityclass": {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass"},
    "scheduling.k8s.io/priorityclass": {"group": "scheduling.k8s.io", "kind": "PriorityClass"},
}
_ASSIGNMENTS = "status.admission.podSetAssignments.topologyAssignment"
DIFFERING_KINDS = frozenset({*_RENAMED, *_ONLY_OLD, *_ONLY_NEW})

_Path = tuple[str | int, ...]
_Kept = tuple[_Path, Any]
"""A field's path and its value. None stands for a field that was absent."""


def convert(manifest: Object, api_version: str) -> Object:
    """Return the object in the given API version, with the fields that this loses kept in an annotation."""
    if manifest.get("apiVersion") not in VERSIONS or api_version not in VERSIONS:
        raise InvalidInputError(f"cannot convert {manifest.get('apiVersion')} to {api_version}: only {OLD} and {NEW}")
    if manifest["apiVersion"] == api_version:
        return manifest
    there, back = (to_new, to_old) if api_version == NEW else (to_old, to_new)
    source = copy.deepcopy(manifest)
    annotations = source["metadata"].get("annotations") or {}
    kept = annotations.pop(KEPT, "")
    if kept and not annotations:
        del source["metadata"]["annotations"]
    result = _restore_kept_fields(there(source), kept, back)
    lost = sorted(_differences(source, back(result), ()), key=lambda each: each[1] is None)
    text = msgspec.json.encode(lost).decode()
    if lost and len(lost) <= _MOST_KEPT_FIELDS and len(text) <= _MOST_KEPT_BYTES:
        result["metadata"]["annotations"] = {**annotations, KEPT: text}
    return result


def to_new(manifest: Object) -> Object:
    """Convert an object to v1beta2.

    This also mends one that was stored as v1beta2 with v1beta1's field names, while nothing converted them.
    """
    result, kind = copy.deepcopy(manifest) | {"apiVersion": NEW}, manifest.get("kind", "")
    for parent, old, new in _RENAMED.get(kind, ()):
        _rename_key(result, parent, old, new)
    _drop_paths(result, _ONLY_OLD.get(kind, ()))
    for spec in _mappings_at(result, "spec"):
        if kind == "ClusterQueue":
            _upgrade_cluster_queue(spec)
        elif kind == "Workload":
            name, source = spec.pop("priorityClassName", ""), spec.pop("priorityClassSource", "")
            if name and source in _PRIORITY_SOURCES:
                spec["priorityClassRef"] = _PRIORITY_SOURCES[source] | {"name": name}
    for assignment in _mappings_at(result, _ASSIGNMENTS):
        if "domains" in assignment:
            assignment["slices"] = domains_to_slices(assignment.pop("domains"))
    return result


def to_old(manifest: Object) -> Object:
    """Convert an object to v1beta1."""
    result, kind = copy.deepcopy(manifest) | {"apiVersion": OLD}, manifest.get("kind", "")
    for parent, old, new in _RENAMED.get(kind, ()):
        _rename_key(result, parent, new, old)
    _drop_paths(result, _ONLY_NEW.get(kind, ()))
    if kind == "Workload":
        for spec in _mappings_at(result, "spec"):
            spec["priorityClassSource"] = ""
            if named := spec.pop("priorityClassRef", None):
                spec["priorityClassName"] = named["name"]
                spec["priorityClassSource"] = f"{named['group']}/{named['kind'].lower()}"
    for assignment in _mappings_at(result, _ASSIGNMENTS):
        if "slices" in assignment:
            assignment["domains"] = [domain for each in assignment.pop("slices") for domain in _slice_to_domains(each)]
    return result


def _upgrade_cluster_queue(spec: Object) -> None:
    """Rewrite a ClusterQueue's fungibility and admission checks in v1beta2's form, in place."""
    for fungibility in _mappings_at(spec, "flavorFungibility"):
        for key, old_word in (("whenCanBorrow", "Borrow"), ("whenCanPreempt", "Preempt")):
            if fungibility.get(key) == old_word:
                fungibility[key] = "MayStopSearch"
    names = spec.pop("admissionChecks", None)
    if names and isinstance(names, list) and isinstance(spec.setdefault("admissionChecksStrategy", {}), dict):
        checks = list(_mappings_at(spec, "admissionChecksStrategy.admissionChecks"))
        added = [{"name": name} for name in names if {"name": name} not in checks]
        spec["admissionChecksStrategy"]["admissionChecks"] = checks + added


def domains_to_slices(domains: list[Object]) -> list[Object]:
    """Turn the domains of a v1beta1 topology assignment into v1beta2's slices."""
    if not domains:
        return []
    levels = zip(*(domain["values"] for domain in domains), strict=False)
    return [
        {
            "domainCount": len(domains),
            "valuesPerLevel": [{"individual": {"roots": list(values)}} for values in levels],
            "podCounts": {"individual": [domain["count"] for domain in domains]},
        }
    ]


def _slice_to_domains(part: Object) -> Iterator[Object]:
    """Turn one slice of a v1beta2 topology assignment into v1beta1's domains."""

    def value(level: Object, at: int) -> str:
        each = level.get("individual")
        return str(each.get("prefix", "") + each["roots"][at] + each.get("suffix", "") if each else level["universal"])

    counts = part["podCounts"]
    for at in range(part["domainCount"]):
        yield {
            "values": [value(level, at) for level in part["valuesPerLevel"]],
            "count": counts["individual"][at] if counts.get("individual") else counts["universal"],
        }


def _mappings_at(value: Any, path: str) -> Iterator[Object]:
    """Yield the mappings at a dotted path, which passes through every entry of a list.

    Open schemas store anything, so other types are skipped.
    """
    if isinstance(value, list):
        for each in value:
            yield from _mappings_at(each, path)
    elif isinstance(value, dict):
        key, _, rest = path.partition(".")
        yield from _mappings_at(value.get(key), rest) if key else (value,)


def _rename_key(manifest: Object, parent: str, old: str, new: str) -> None:
    """Rename a key in each mapping at the path `parent`, in place."""
    for mapping in _mappings_at(manifest, parent):
        if old in mapping:
            mapping.setdefault(new, mapping.pop(old))


def _drop_paths(manifest: Object, paths: tuple[str, ...]) -> None:
    """Remove the fields at these dotted paths, in place."""
    for parent, _, key in (path.rpartition(".") for path in paths):
        for mapping in _mappings_at(manifest, parent):
            mapping.pop(key, None)


def _differences(wanted: Any, found: Any, path: _Path) -> Iterator[_Kept]:
    """Yield the path and the wanted value of each place where `found` differs from `wanted`."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        for key in wanted | found:
            yield from _differences(wanted.get(key), found.get(key), (*path, key))
    elif isinstance(wanted, list) and isinstance(found, list) and path[-1] != "slices" and len(wanted) == len(found):
        for at, pair in enumerate(zip(wanted, found, strict=True)):
            yield from _differences(*pair, (*path, at))
    elif wanted != found:
        yield path, wanted


def _restore_kept_fields(result: Object, kept: str, back: Callable[[Object], Object]) -> Object:
    """Return the converted object with the fields from `kept`, the text of the `KEPT` annotation, put back.

    `back` converts to the version that the object came from. A field is put back only if that does not change what
    `back` gives. So an edit made in that version wins, and a forged annotation has no effect.
    """
    try:
        fields = msgspec.json.decode(kept or "[]", type=list[_Kept])[:_MOST_KEPT_FIELDS]
    except msgspec.DecodeError:
        return result
    shown = back(result) if fields else None
    for path, value in fields:
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            candidate = parent = copy.deepcopy(result)
            for step in path[:-1]:
                parent = parent[step]  # type: ignore[index]
            if value is None:
                del parent[path[-1]]  # type: ignore[arg-type]
            else:
                parent[path[-1]] = value  # type: ignore[index]
            if path[0] in ("spec", "status") and back(candidate) == shown:
                result = candidate
    return result
