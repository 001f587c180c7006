"""What the leader keeps of the cluster's Workload objects, and of the objects that they own."""

import contextlib
from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec import Struct

from shunter.install.leftovers import WORKLOAD
from shunter.kube.informer import Watches
from shunter.kube.objects import version_of
from shunter.kube.record import annotations_of
from shunter.manifests.integrations.common import label_of
from shunter.manifests.k8s.conditions import true_conditions
from shunter.manifests.k8s.names import JOB_UID, WRITTEN
from shunter.manifests.k8s.requests import mappings
from shunter.manifests.kueue import workloads
from shunter.manifests.kueue.conversion import OLD, to_new
from shunter.model.workloads import ApiKind, Object

WorkloadKey = tuple[str, str]
"""A Workload's namespace and name."""
_KEPT_METADATA = ("name", "namespace", "uid", "resourceVersion", "finalizers")


class Settings(Struct, frozen=True, gc=False):
    """The fields of a Workload's spec that an administrator may set."""

    active: bool
    priority: int


class StoredWorkload(Struct, frozen=True, gc=False):
    """A Workload, cut down to what is read back from it, and to hashes of the rest."""

    metadata: Object
    job_uid: str
    settings: Settings
    written: Settings | None
    """The settings as Shunter last wrote them, or None if the Workload is one that Kueue left."""
    spec_hash: int
    status_hash: int
    reservation: str
    """The message of its `QuotaReserved` condition, if that is true."""
    is_finished: bool
    checks: tuple[Object, ...]
    other_conditions: tuple[Object, ...]
    paused_owners: tuple[str, ...]
    """The uids of its owners, if it was left inactive by Kueue, which keeps that fact nowhere else."""

    @classmethod
    def read(cls, workload: Object) -> "StoredWorkload":
        """Cut a Workload down. Shunter's CRD is open, so any field may be absent or of the wrong type."""
        workload = to_new(workload) if workload["apiVersion"] == OLD else workload
        metadata, spec, status = workload["metadata"], workload.get("spec") or {}, workload.get("status") or {}
        settings, written = Settings(spec.get("active") is not False, spec.get("priority") or 0), None
        with contextlib.suppress(msgspec.DecodeError):
            written = msgspec.json.decode(annotations_of(workload).get(WRITTEN, ""), type=Settings)
        conditions, said = list(mappings(status.get("conditions"))), true_conditions(workload)
        ours = [each for each in conditions if each.get("type") in workloads.CONDITIONS]
        owners = () if settings.active or written else metadata.get("ownerReferences") or ()
        return cls(
            {key: metadata[key] for key in _KEPT_METADATA if key in metadata},
            label_of(workload, JOB_UID),
            settings,
            written,
            hash_of(spec, workloads.SPEC_KEYS),
            hash_of(status | {"conditions": ours}, ("conditions", *workloads.STATUS_KEYS)),
            str(said.get(workloads.QUOTA_RESERVED, {}).get("message", "")),
            workloads.FINISHED in said,
            tuple(each for each in mappings(status.get("admissionChecks")) if "name" in each),
            tuple(each for each in conditions if each not in ours),
            tuple(owner["uid"] for owner in owners),
        )

    @property
    def key(self) -> WorkloadKey:
        return self.metadata["namespace"], self.metadata["name"]

    def reference(self, kind: ApiKind) -> Object:
        """Return an owner reference to this Workload."""
        named = {key: self.metadata[key] for key in ("name", "uid")}
        return {"apiVersion": kind.api_version, "kind": kind.kind, "controller": True, **named}


def hash_of(fields: Object, keys: tuple[str, ...]) -> int:
    """Return a hash of the values under these keys. It holds only within this process."""
    return hash(msgspec.json.encode([fields.get(key) for key in keys], order="sorted"))


class StoredWorkloads:
    """The newest known version of each Workload, from the watch or from the answer to a write."""

    def __init__(self, watches: Watches, on_change: Callable[[WorkloadKey], None]) -> None:
        self._on_change = on_change
        self.by_key: dict[WorkloadKey, StoredWorkload] = {}
        self._paused = Counter[tuple[str, str]]()
        self.watch = watches.add(WORKLOAD, self._changed, keep=_cut_down)

    def was_paused_under_kueue(self, job: Object) -> bool:
        """Tell whether Kueue left an inactive Workload for the job, or for an owner of it such as a StatefulSet."""
        metadata = job["metadata"]
        family = (metadata, *(metadata.get("ownerReferences") or ()))
        return any((metadata["namespace"], each["uid"]) in self._paused for each in family)

    def put(self, stored: StoredWorkload) -> bool:
        """Keep this version of a Workload, and return True, unless it or a later one is known."""
        known = self.by_key.get(stored.key)
        if known and version_of({"metadata": known.metadata}) >= version_of({"metadata": stored.metadata}):
            return False
        self.by_key[stored.key] = stored
        return True

    def _changed(self, old: Object | None, new: Object | None) -> None:
        """Take in a change from the watch, and pass it on unless it is the echo of a write."""
        for cached, sign in ((old, -1), (new, 1)):
            if cached and (owners := cached["stored"].paused_owners):
                self._paused += Counter({(cached["metadata"]["namespace"], uid): sign for uid in owners})
        if new is None and old:
            self.by_key.pop(old["stored"].key, None)
            self._on_change(old["stored"].key)
        elif new and self.put(new["stored"]):
            self._on_change(new["stored"].key)


def _cut_down(workload: Object) -> Object:
    """Return what the informer caches of a Workload, since a cluster may hold one for every past job."""
    stored = StoredWorkload.read(workload)
    return {"apiVersion": workload["apiVersion"], "metadata": stored.metadata, "stored": stored}


class Children:
    """The objects of one kind that Workloads own, by Workload and by name."""

    def __init__(self, on_change: Callable[[WorkloadKey], None]) -> None:
        self._on_change = on_change
        self._by_owner: dict[WorkloadKey, dict[str, Object]] = {}

    def of(self, key: WorkloadKey) -> dict[str, Object]:
        return self._by_owner.get(key, {})

    def changed(self, old: Object | None, new: Object | None) -> None:
        """Take in a change from a watch, and pass on the key of the Workload that owns the object."""
        for child in filter(None, (old, new)):
            metadata = child["metadata"]
            for owner in metadata.get("ownerReferences") or ():
                key = metadata["namespace"], owner["name"]
                siblings = self._by_owner.setdefault(key, {})
                siblings[metadata["name"]] = child
                if child is old:
                    del siblings[metadata["name"]]
                if not siblings:
                    del self._by_owner[key]
                self._on_change(key)
