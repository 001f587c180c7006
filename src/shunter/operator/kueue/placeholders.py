"""Finds the cluster's autoscaler, and keeps placeholder pods for the jobs that wait for it to add nodes."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from shunter.core.admission import flavors
from shunter.kube import autoscalers
from shunter.kube.api.errors import ApiError
from shunter.manifests.k8s import kinds
from shunter.manifests.k8s.placeholders import CLASS_FIELDS, CLASS_NAME, placeholder_pod
from shunter.manifests.kueue.provisioning import limited_name
from shunter.model.resources import Node
from shunter.model.status import JobStatus
from shunter.model.workloads import ApiKind, Object
from shunter.operator.jobs.interface import OperatorContext, TrackedJob
from shunter.operator.jobs.training.owned_objects import run_concurrently
from shunter.operator.kueue.stored_workloads import Children, WorkloadKey


class Autoscaler:
    """Watches for the signs of an autoscaler, and calls `on_change` when they change."""

    def __init__(self, context: OperatorContext, nodes: Mapping[str, Node], on_change: Callable[[], None]) -> None:
        def changed(old: Object | None, new: Object | None) -> None:
            if not (old and new):
                on_change()

        self._nodes, add = nodes, context.watches.add
        named = f"metadata.name={autoscalers.STATUS_CONFIG_MAP}"
        self._config_maps = add(kinds.CONFIG_MAP, changed, field_selector=named, required=False)
        self._node_pools = add(autoscalers.NODE_POOL, changed, required=False)

    def name(self) -> str:
        """Return the autoscaler's name, or "" if the cluster has none."""
        labels = (node.labels for node in self._nodes.values())
        return autoscalers.find_autoscaler(self._config_maps.objects.values(), bool(self._node_pools.objects), labels)


class Placeholders:
    """Makes and deletes the placeholder pods of each Workload, which owns them."""

    def __init__(self, context: OperatorContext, wake: Callable[[WorkloadKey], None]) -> None:
        self._api, self._catalog = context.api, context.catalog
        self.pods = Children(wake)
        self._classes = context.watches.add(kinds.PRIORITY_CLASS)

    def wanted(self, tracked: TrackedJob, status: JobStatus, key: WorkloadKey) -> dict[str, Object]:
        """Return, by name, the placeholders that a job should have on a cluster with an autoscaler."""
        hold, pods = status.waiting_hold, dict[str, Object]()
        if hold is None or status.awaits_checks:
            return pods
        known, templates = self._catalog().flavors, tracked.templates()
        roles = flavors.without_nodes(flavors.roles_to_place(tracked.job, status), status.avoided_nodes(hold.at))
        for number, role in enumerate(roles):
            given = [known[each.flavor] for each in hold.grant.charges.get(role.name, ()) if each.flavor in known]
            if flavors.can_grow(role, given) and not status.update_for(role.name).provisioned:
                flavored = replace(role, constraints=flavors.on_flavors(role.constraints, given))
                pod = placeholder_pod(flavored, templates[role.name], f"{tracked.job.uid}-{number}")
                names = (f"{key[1]}-{status.holds}-{role.name}-{index}" for index in range(role.replicas))
                pods |= dict.fromkeys(map(limited_name, names), pod)
        return pods

    async def delete_others(self, key: WorkloadKey, wanted: Mapping[str, Object]) -> None:
        """Delete the Workload's placeholders that are not among those wanted."""
        unwanted = [pod["metadata"] for name, pod in self.pods.of(key).items() if name not in wanted]
        await run_concurrently(
            self._api.delete(kinds.POD, key[0], each["name"], uid=each["uid"], grace_seconds=0) for each in unwanted
        )

    async def create_missing(self, key: WorkloadKey, wanted: Mapping[str, Object], owner: Object) -> None:
        """Create those of the wanted placeholders that do not exist. `owner` is a reference to the Workload."""
        missing = [name for name in wanted if name not in self.pods.of(key)]
        if missing and not self._classes.get("", CLASS_NAME):
            await self._create(kinds.PRIORITY_CLASS, {"metadata": {"name": CLASS_NAME}, **CLASS_FIELDS})
        metadata = {"namespace": key[0], "ownerReferences": [owner]}
        pods = (wanted[name] | {"metadata": wanted[name]["metadata"] | metadata | {"name": name}} for name in missing)
        await run_concurrently((self._create(kinds.POD, pod) for pod in pods), until_error=True)

    async def _create(self, kind: ApiKind, body: Object) -> None:
        """Create the object, unless it exists and the cache has yet to show it."""
        try:
            await self._api.create(kind, body)
        except ApiError as error:
            if error.status != 409:
                raise
