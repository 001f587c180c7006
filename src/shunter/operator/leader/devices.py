"""Looks up the DRA claims of jobs' pods, so that their devices are charged."""

from collections import Counter
from collections.abc import Callable

from shunter.kube.informer import Watches
from shunter.kube.operator_options import KindName
from shunter.manifests.integrations.common import NotQueuedError
from shunter.manifests.k8s.devices import CLAIM_KINDS, count_devices, device_requests
from shunter.manifests.k8s.kinds import DEVICE_CLASS
from shunter.manifests.parsing.paths import at
from shunter.model.errors import InvalidInputError
from shunter.model.job import Role
from shunter.model.queues import DEVICE_CLASS_PREFIX, GPU
from shunter.model.resources import Others, others_of
from shunter.model.workloads import Object


class Devices:
    """The cluster's ResourceClaims, their templates and its DeviceClasses, cut down to what quota needs."""

    def __init__(self, watches: Watches, on_change: Callable[[str], None]) -> None:
        """Start watching. `on_change` is given the namespace whose jobs must be counted again, or "" for all."""

        def changed(old: Object | None, new: Object | None) -> None:
            # A claim that was made for one pod is named by no job.
            if new and not old and at(new, ("metadata", "ownerReferences", 0, "kind")) != "Pod":
                on_change(new["metadata"].get("namespace", ""))

        self._claims = {
            kind: watches.add(KindName(kind, "", DEVICE_CLASS.group), changed, required=False, keep=_cut_down)
            for kind in CLAIM_KINDS.values()
        }
        self._classes = watches.add(KindName(DEVICE_CLASS.kind, "", DEVICE_CLASS.group), changed, required=False)

    def claimed_by(self, role: Role, namespace: str) -> Others:
        """Return the devices that each of the role's pods claims, or raise NotQueuedError if they cannot be counted."""
        total = Counter[str]()
        for kind, name in role.constraints.claims:
            if (claim := self._claims[kind].get(namespace, name)) is None:
                raise NotQueuedError(
                    "NoSuchClaim", f"{role.name}: it waits for the {kind} {name!r}, which does not exist"
                )
            try:
                total += count_devices(claim["requests"])
            except InvalidInputError as error:
                raise NotQueuedError(
                    "UncountedClaim", f"{role.name}: {kind} {name!r} cannot be charged: {error}"
                ) from None
        return others_of(total)

    def stand_behind(self, role: Role) -> bool:
        """Tell whether the role asks by name for a resource that DRA provides, and that nodes therefore do not list."""
        if not (role.extras or role.resources.gpus):
            return False
        asked = [name for name, _ in role.extras] + ([GPU] if role.resources.gpus else [])
        provided = {at(each, ("spec", "extendedResourceName")) for each in self._classes.objects.values()}
        return any(name in provided or name.startswith(DEVICE_CLASS_PREFIX) for name in asked)


def _cut_down(claim: Object) -> Object:
    metadata = {key: value for key, value in claim["metadata"].items() if key not in ("annotations", "labels")}
    return {"apiVersion": claim["apiVersion"], "metadata": metadata, "requests": device_requests(claim)}
