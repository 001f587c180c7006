"""The status of Kueue's objects, kept current in Kueue's own shape."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from shunter.core.admission.fair_share_usage import UsageRecord
from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import UNREACHABLE, ApiError
from shunter.kube.objects import KUEUE_FINALIZERS, without_finalizers
from shunter.manifests.k8s.times import format_time, parse_time
from shunter.model.amounts import to_quantity, whole_units
from shunter.model.queues import CPU, Catalog, StopPolicy
from shunter.model.units import parse_quantity
from shunter.model.views import LocalQueueView, QueueView, QuotaView
from shunter.model.workloads import ApiKind, Object
from shunter.operator.kueue.catalog import QueueObjects

_USAGE_PREFIX = "usage:"
_MOST_LISTED = 64
"""Flavors, and resources of each, by Kueue's CRDs."""
_LONGEST_MESSAGE = 8192
_log = logging.getLogger(__name__)


class _Written(NamedTuple):
    """The status that was last written to an object."""

    status: Object
    versions: tuple[str, str]
    """The resource versions before and after the write. While the cache shows either, nobody else has changed it."""


class QueueStatuses:
    """Writes the status of ClusterQueues, LocalQueues, Cohorts, and the AdmissionChecks that Shunter answers."""

    def __init__(self, api: Api, queue_objects: QueueObjects) -> None:
        self._api, self._objects = api, queue_objects
        self._written: dict[str, _Written] = {}
        self._complaints: set[str] = set()

    def remembered(self) -> dict[str, bytes]:
        """Return each LocalQueue's past use from its status, for the `Controller`.

        Figures that Kueue left carry over.
        """
        return {
            f"{_USAGE_PREFIX}{namespace}/{name}": msgspec.json.encode(record)
            for (namespace, name), manifest in self._objects.watches["LocalQueue"].objects.items()
            if (record := _read_usage(manifest))
        }

    async def publish(self, views: list[QueueView], usage: Mapping[str, msgspec.Struct]) -> None:
        """Write each status that differs from the views, and take Kueue's finalizer off objects being deleted.

        Call it regularly, but not while Kueue runs. What fails is left for the next call.
        """
        queues = {view.name: view for view in views if not view.built_in}
        complaints, present = set(), set()
        for watch in self._objects.watches.values():
            for key in list(watch.objects):
                if not (watch.kind and (manifest := watch.objects.get(key))):
                    continue
                present.add(manifest["metadata"]["uid"])
                try:
                    if manifest["metadata"].get("deletionTimestamp"):
                        await _remove_kueue_finalizer(self._api, watch.kind, manifest)
                    elif status := self._build_status(watch.kind, manifest, queues, usage):
                        await self._write(watch.kind, manifest, status)
                except ApiError as error:
                    if error.reason == UNREACHABLE:
                        return
                    if error.status not in (404, 409):
                        complaints.add(f"cannot update a {manifest['kind']}: {error}")
        for complaint in sorted(complaints - self._complaints):
            _log.warning("%s", complaint)
        self._complaints = complaints
        self._written = {uid: written for uid, written in self._written.items() if uid in present}

    def _build_status(
        self, kind: ApiKind, manifest: Object, queues: dict[str, QueueView], usage: Mapping[str, msgspec.Struct]
    ) -> Object | None:
        """Build an object's status. Return None if its kind has none, or the views do not show the object yet."""
        name, catalog = manifest["metadata"]["name"], self._objects.catalog()
        if kind.kind == "ClusterQueue" and (queue := queues.get(name)):
            conditions = self._conditions(manifest, *self._cluster_queue_activity(queue, catalog))
            return _cluster_queue_status(queue) | {"conditions": conditions}
        if kind.kind == "Cohort" and catalog.configuration.fair_strategies and kind.version != "v1alpha1":
            share = next((each.cohort_shares[name] for each in queues.values() if name in each.cohort_shares), 0)
            return {"fairSharing": {"weightedShare": int(share)}}
        if kind.kind == "AdmissionCheck" and name in catalog.checks and catalog.checks[name].config:
            fault = catalog.check_fault(name)
            activity = ("BadParametersRef", fault) if fault else ("Active", "The admission check is active")
            return {"conditions": self._conditions(manifest, *activity)}
        if kind.kind != "LocalQueue":
            return None
        namespace = manifest["metadata"]["namespace"]
        if not (local := catalog.local_queues.get((namespace, name))):
            return {"conditions": self._conditions(manifest, "InvalidSpec", self._objects.problem_of(manifest))}
        queue = queues.get(local.cluster_queue)
        local_queues = queue.local_queues if queue else ()
        view = next((each for each in local_queues if each.name == name and each.namespace == namespace), None)
        if not (queue and view):
            return None
        status = _local_queue_status(view, queue, kind.version)
        if isinstance(record := usage.get(f"{_USAGE_PREFIX}{namespace}/{name}"), UsageRecord):
            status["fairSharing"] = _usage_status(record)
        elif kept := self._current_status(manifest).get("fairSharing"):
            status["fairSharing"] = kept
        return status | {"conditions": self._conditions(manifest, *_local_queue_activity(view, queue, catalog))}

    def _cluster_queue_activity(self, view: QueueView, catalog: Catalog) -> tuple[str, str]:
        """Return the reason and the message of a ClusterQueue's `Active` condition."""
        spec = catalog.cluster_queues.get(view.name)
        if view.active or not spec:
            return ("Ready", "Can admit new workloads") if view.active else ("Unknown", view.message)
        if spec.problem or spec.stop_policy is not StopPolicy.NONE:
            return "InvalidSpec" if spec.problem else "Stopped", view.message
        for name in (name for group in spec.groups for name in group.flavors):
            if name not in catalog.flavors:
                unreadable = self._objects.watches["ResourceFlavor"].get("", name)
                return "FlavorNotFound", (unreadable and self._objects.problem_of(unreadable)) or view.message
            if catalog.flavors[name].topology not in (None, *catalog.topologies):
                return "TopologyNotFound", view.message
        for name in (rule.name for rule in spec.checks if catalog.check_fault(rule.name)):
            return "AdmissionCheckInactive" if name in catalog.checks else "AdmissionCheckNotFound", view.message
        return "Unknown", view.message

    def _conditions(self, manifest: Object, reason: str, message: str) -> list[Object]:
        """Build the `Active` condition, and a false `Accepted` while the object cannot be read."""
        wanted = [("Active", str(reason in ("Ready", "Active")), reason, message)]
        if problem := self._objects.problem_of(manifest):
            wanted.append(("Accepted", "False", "InvalidSpec", problem))
        since = {
            (each.get("type"), each.get("status")): each.get("lastTransitionTime")
            for each in self._current_status(manifest).get("conditions") or ()
        }
        return [
            {
                "type": name,
                "status": holds,
                "reason": why,
                "message": text[:_LONGEST_MESSAGE],
                "observedGeneration": manifest["metadata"].get("generation", 0),
                "lastTransitionTime": since.get((name, holds)) or format_time(time.time()),
            }
            for name, holds, why, text in wanted
        ]

    def _current_status(self, manifest: Object) -> Object:
        """Return the object's status, as we last wrote it if nobody else has since.

        The cache may lag behind our write, and an older CRD may have dropped some of its fields.
        """
        written = self._written.get(manifest["metadata"]["uid"])
        is_ours = written and manifest["metadata"]["resourceVersion"] in written.versions
        return written.status if written and is_ours else manifest.get("status") or {}

    async def _write(self, kind: ApiKind, manifest: Object, status: Object) -> None:
        """Write the object's status if it differs from the current one."""
        if status == self._current_status(manifest):
            return
        metadata = manifest["metadata"]
        change = [{"op": "add", "path": "/status", "value": status}]
        after = await self._api.patch(
            kind, metadata.get("namespace", ""), metadata["name"], change, style="json", subresource="status"
        )
        versions = metadata["resourceVersion"], after["metadata"]["resourceVersion"]
        self._written[metadata["uid"]] = _Written(status, versions)


async def _remove_kueue_finalizer(api: Api, kind: ApiKind, manifest: Object) -> None:
    """Remove Kueue's finalizer from an object, if it has one. Only Kueue would have done so, and it is gone."""
    if change := without_finalizers(manifest, KUEUE_FINALIZERS):
        await api.patch(kind, manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"], change)


def _local_queue_activity(view: LocalQueueView, queue: QueueView, catalog: Catalog) -> tuple[str, str]:
    """Return the reason and the message of a LocalQueue's `Active` condition."""
    if view.active:
        return "Ready", "Can submit new workloads to localQueue"
    if catalog.local_queues[view.namespace, view.name].stop_policy is not StopPolicy.NONE:
        return "Stopped", view.message
    if queue.name not in catalog.cluster_queues:
        return "ClusterQueueDoesNotExist", view.message
    return "NamespaceMismatch" if queue.active else "ClusterQueueIsInactive", view.message


def _counts(view: QueueView | LocalQueueView, holding: int) -> Object:
    """Return a queue's counts of Workloads, of which `holding` have their quota and wait for checks or nodes."""
    counts = {"pendingWorkloads": view.waiting - holding, "reservingWorkloads": view.running + holding}
    return counts | {"admittedWorkloads": view.running}


def _amount(amounts: Mapping[str, Mapping[str, float]], quota: QuotaView) -> float:
    return amounts.get(quota.flavor, {}).get(quota.resource, 0)


def _cluster_queue_status(view: QueueView) -> Object:
    def flavors(left_out: list[LocalQueueView]) -> list[Object]:
        totals = ((each, each.used - sum(_amount(it.held, each) for it in left_out)) for each in view.quotas)
        return _by_flavor((each, {"total": used, "borrowed": max(0, used - each.nominal)}) for each, used in totals)

    holding = [each for each in view.local_queues if each.holding]
    status = _counts(view, sum(each.holding for each in holding))
    status |= {"flavorsReservation": flavors([]), "flavorsUsage": flavors(holding)}
    return status if view.share is None else status | {"fairSharing": {"weightedShare": int(view.share)}}


def _local_queue_status(view: LocalQueueView, queue: QueueView, version: str) -> Object:
    used = _by_flavor((each, {"total": _amount(view.used, each)}) for each in queue.quotas)
    reserved = _by_flavor(
        (each, {"total": _amount(view.used, each) + _amount(view.held, each)}) for each in queue.quotas
    )
    usage_key = "flavorUsage" if version == "v1beta1" else "flavorsUsage"
    return _counts(view, view.holding) | {"flavorsReservation": reserved, usage_key: used}


def _by_flavor(rows: Iterable[tuple[QuotaView, dict[str, float]]]) -> list[Object]:
    """Group pairs of a quota and its amounts into the list of flavors that Kueue's status has."""
    flavors: dict[str, list[Object]] = {}
    for quota, amounts in rows:
        quantities = {key: to_quantity(quota.resource, amount) for key, amount in amounts.items()}
        flavors.setdefault(quota.flavor, []).append({"name": quota.resource, **quantities})
    return [{"name": name, "resources": listed[:_MOST_LISTED]} for name, listed in flavors.items()][:_MOST_LISTED]


def _usage_status(record: UsageRecord) -> Object:
    """Build a LocalQueue's `fairSharing` status from its past use.

    It is kept in the status, where those who may edit the LocalQueue cannot reset it.
    """
    consumed = {
        name: f"{whole_units(name, amount):.9f}".rstrip("0").rstrip(".") for name, amount in record.amounts.items()
    }
    usage = {"consumedResources": consumed, "lastUpdate": format_time(record.at, micro=True)}
    return {"weightedShare": 0, "admissionFairSharingStatus": usage}


def _read_usage(local_queue: Object) -> UsageRecord | None:
    """Read a LocalQueue's past use from its status, or return None if it has none."""
    usage = local_queue.get("status", {}).get("fairSharing", {}).get("admissionFairSharingStatus") or {}
    if (at := parse_time(usage.get("lastUpdate"))) is None:
        return None
    amounts = {
        name: float(max(0, parse_quantity(text) or 0) * (1000 if name == CPU else 1))
        for name, text in (usage.get("consumedResources") or {}).items()
    }
    return UsageRecord(at, amounts)
