"""Shows a cluster's queues and nodes from their objects. What the caller may not read is left out, with a note."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from shunter.client.kubernetes.finding import JobFinder
from shunter.client.kubernetes.job_object import UNSEEN, JobObject
from shunter.client.kubernetes.session import Session
from shunter.core.admission.quota import Account, FlavorResource, build_accounts
from shunter.core.explain import queue_views
from shunter.core.explain.node_views import NodeViews
from shunter.core.explain.object_views import summarize
from shunter.core.placement.slots import as_plan
from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError
from shunter.kube.nodes import is_ready, read_node
from shunter.kube.operator_options import KindName
from shunter.kube.pods.cache import node_of, owners_of
from shunter.manifests.hami.allocation import held_slots
from shunter.manifests.hami.config import DeviceConfig
from shunter.manifests.k8s.kinds import NODE, POD
from shunter.manifests.k8s.pod_defaults import is_extended
from shunter.manifests.k8s.pods import pod_room
from shunter.manifests.kueue.served import QUEUE_KINDS, read_stored_queue_object
from shunter.manifests.parsing.paths import at
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.errors import InvalidInputError
from shunter.model.job import DEFAULT_QUEUE
from shunter.model.queues import CPU, Catalog, Quota
from shunter.model.resources import HOST_PORT, Plan, Resources, others_of
from shunter.model.state import JobState
from shunter.model.units import parse_quantity
from shunter.model.views import AppliedView, LocalQueueView, NodeView, QueueView, QuotaView
from shunter.model.workloads import ApiKind, Object

_GROUP = "kueue.x-k8s.io"
_HOLDING_ROOM = "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!="


class ClusterOverview:
    """Builds the views for `shunter queues` and `shunter nodes`."""

    def __init__(self, session: Session, finder: JobFinder) -> None:
        self._session, self._finder = session, finder

    def queues(self) -> list[QueueView]:
        listed = self._list_queue_objects(("ClusterQueue", "LocalQueue", "Cohort"))
        if listed["ClusterQueue"] == [] and not listed["LocalQueue"]:
            return [self._built_in_queue()]
        catalog = _read_catalog([*(listed["ClusterQueue"] or ()), *(listed["Cohort"] or ())])
        accounts, local_queues = build_accounts(catalog), dict[str, list[LocalQueueView]]()
        for each in listed["LocalQueue"] or ():
            local_queues.setdefault(at(each, ("spec", "clusterQueue")) or "", []).append(_local_queue_view(each))
        served = {each["metadata"]["name"]: each for each in listed["ClusterQueue"] or ()}
        for name, account in accounts.items():
            for flavor, resource, amount in _amounts(served[name], "flavorsReservation"):
                balance = account.balance(FlavorResource(flavor, resource))
                balance.add(round(amount * 1000 if resource == CPU else amount))
        return [
            _queue_view(name, served.get(name), catalog, accounts.get(name), local_queues.get(name, []))
            for name in sorted({*served, *local_queues})
        ]

    def applied_objects(self) -> list[AppliedView]:
        listed = self._list_queue_objects(QUEUE_KINDS)
        catalog = _read_catalog([each for objects in listed.values() for each in objects or ()])
        return [AppliedView(each.key, summarize(each)) for each in catalog]

    def nodes(self) -> list[NodeView]:
        return self._node_views(self._session.api.list(NODE), self._list_jobs())

    def _node_views(self, nodes: list[Object], jobs: list[JobObject]) -> list[NodeView]:
        """Return each node with what is allocated on it.

        A job holds its planned room from the moment of its admission, and any other pod holds what it asks for.
        """
        # The caller has listed these jobs, and so may see their names.
        active = [(replace(found.job, discreet=False), found.status) for found in jobs if found.status.state.holds_room]
        planned = {job.uid for job, status in active if all(place.node for place in status.plan)}
        others, shares = dict[str, Resources](), dict[str, Plan]()
        for pod in self._list_in_all_namespaces(POD, field_selector=_HOLDING_ROOM) or ():
            if planned.isdisjoint(owners_of(pod)):
                use = pod_room(pod)
                with contextlib.suppress(InvalidInputError):
                    if slots := held_slots(pod, DeviceConfig()):
                        name = "pod {namespace}/{name}".format_map(pod["metadata"])
                        shares[name], use = as_plan(node_of(pod), slots), replace(use, gpus=0)
                others[node_of(pod)] = others.get(node_of(pod), Resources()) + use
        placed = [each for each in active if each[0].uid in planned]
        for place in (place for _, status in placed for place in status.held()):
            # The views count only CPU, memory and cards.
            others[place.node] = others.get(place.node, Resources()) + Resources(others=place.resources.others)
        read = [read_node(each) for each in nodes]
        return [
            replace(
                view,
                ready=is_ready(manifest),
                capacity=_only_extended_others(view.capacity + Resources(others=others_of(node.others))),
                allocated=_only_extended_others(view.allocated + others.get(view.name, Resources())),
            )
            for manifest, node, view in zip(nodes, read, NodeViews().build(read, placed, shares), strict=True)
        ]

    def _built_in_queue(self) -> QueueView:
        """Return the queue of a cluster with no ClusterQueues, whose quota is the nodes' capacity."""
        jobs, nodes = self._list_jobs(), self._session.list_if_allowed(NODE)
        if nodes is None:
            self._session.notify("you may not list nodes, so the cluster's capacity is left out")
        views = self._node_views(nodes, jobs) if nodes else []
        has = sum((each.capacity for each in views), Resources())
        used = sum((each.allocated for each in views), Resources())
        states = Counter(found.status.state for found in jobs)
        return QueueView(
            name=DEFAULT_QUEUE,
            built_in=True,
            cohort=None,
            strategy="BestEffortFIFO",
            active=True,
            message="",
            waiting=states[JobState.QUEUED],
            running=states[JobState.STARTING] + states[JobState.RUNNING],
            share=None,
            quotas=queue_views.capacity_as_quota(has, used, used),
            local_queues=(),
        )

    def _list_jobs(self) -> list[JobObject]:
        """List the jobs of all namespaces, or else of ours, as far as the caller may."""
        for namespace in ("", self._session.namespace):
            try:
                return self._finder.search(namespace)
            except ApiError as error:
                if error.status != 403:
                    raise
                if not namespace:
                    self._session.notify("you may not list the jobs of other namespaces, so they are left out")
        return []

    def _list_queue_objects(self, kinds: tuple[str, ...]) -> dict[str, list[Object] | None]:
        """List the objects of each of these Kueue kinds. A kind that the caller may not list has None.

        If the caller may list none of the kinds, this raises the 403, which names the missing right.
        """
        api, served = self._session.api, dict[str, ApiKind]()
        for version in (api.look_up(requests.group_path(_GROUP, "")) or {}).get("versions") or ():
            resources = api.look_up(requests.group_path(_GROUP, version["version"])) or {}
            for name in kinds:
                if kind := requests.kind_among(resources, KindName(name, version["version"], _GROUP)):
                    served.setdefault(name, kind)
        listed: dict[str, list[Object] | None] = {name: [] for name in kinds}
        for name, kind in served.items():
            listed[name] = (
                self._list_in_all_namespaces(kind) if kind.namespaced else self._session.list_if_allowed(kind)
            )
        if hidden := [name for name in kinds if listed[name] is None]:
            if len(hidden) == len(served):
                api.list(served.get("LocalQueue") or served[hidden[0]], self._session.namespace)  # Raises the 403.
            self._session.notify(f"you may not list {' or '.join(f'{name}s' for name in hidden)}, so they are left out")
        return listed

    def _list_in_all_namespaces(self, kind: ApiKind, **selectors: str) -> list[Object] | None:
        """List a kind in all namespaces. If the caller may not, tell the user, and list it in ours alone.

        Return None if the caller may not do that either.
        """
        if (everywhere := self._session.list_if_allowed(kind, **selectors)) is not None:
            return everywhere
        self._session.notify(f"you may not list the {kind.kind}s of other namespaces, so they are left out")
        return self._session.list_if_allowed(kind, self._session.namespace, **selectors)


def _only_extended_others(amounts: Resources) -> Resources:
    """Drop from `others` all but the extended resources, such as amd.com/gpu."""
    kept = (each for each in amounts.others if is_extended(each[0]) and not each[0].startswith(HOST_PORT))
    return replace(amounts, others=tuple(kept))


def _read_catalog(objects: list[Object]) -> Catalog:
    """Read queue objects into a catalog. An invalid one is skipped, since its own status says why."""
    read = []
    for each in objects:
        with contextlib.suppress(ManifestError):
            read.append(read_stored_queue_object(each)[0])
    return Catalog(read)


def _queue_view(
    name: str, manifest: Object | None, catalog: Catalog, account: Account | None, local_queues: list[LocalQueueView]
) -> QueueView:
    """Return a ClusterQueue's view. With no manifest, its state and counts come from its LocalQueues."""
    spec, status = catalog.cluster_queues.get(name), (manifest or {}).get("status") or {}
    active, message = _active_condition(manifest) if manifest else (any(each.active for each in local_queues), "")
    quotas = [quota for group in spec.groups for quota in group.quotas] if spec else []
    return QueueView(
        name=name,
        built_in=False,
        cohort=spec.cohort if spec else None,
        strategy="StrictFIFO" if spec and spec.strict else "BestEffortFIFO",
        active=active,
        message=message,
        waiting=status.get("pendingWorkloads", 0) + _holding(status)
        if manifest
        else sum(each.waiting for each in local_queues),
        running=status.get("admittedWorkloads", 0) if manifest else sum(each.running for each in local_queues),
        share=at(status, ("fairSharing", "weightedShare")),
        quotas=tuple(_quota_view(quota, account) for quota in quotas if account),
        local_queues=tuple(local_queues),
    )


def _quota_view(quota: Quota, account: Account) -> QuotaView:
    balance = account.balance(FlavorResource(quota.flavor, quota.resource))
    return queue_views.quota_view(quota, balance.used, max(0, balance.used - quota.nominal), balance.available())


def _local_queue_view(manifest: Object) -> LocalQueueView:
    status, (active, message) = manifest.get("status") or {}, _active_condition(manifest)
    used, held = dict[str, dict[str, float]](), dict[str, dict[str, float]]()
    for flavor, resource, amount in _amounts(manifest, "flavorUsage" if "flavorUsage" in status else "flavorsUsage"):
        used.setdefault(flavor, {})[resource] = amount
    for flavor, resource, amount in _amounts(manifest, "flavorsReservation"):
        if more := amount - used.get(flavor, {}).get(resource, 0):
            held.setdefault(flavor, {})[resource] = more
    return LocalQueueView(
        name=manifest["metadata"]["name"],
        namespace=manifest["metadata"]["namespace"],
        active=active,
        message=message,
        waiting=status.get("pendingWorkloads", 0) + _holding(status),
        holding=_holding(status),
        running=status.get("admittedWorkloads", 0),
        usage=None,
        used=used,
        held=held,
    )


def _holding(status: Object) -> int:
    """Return how many of a queue's jobs have their quota and have not started."""
    return int(max(0, status.get("reservingWorkloads", 0) - status.get("admittedWorkloads", 0)))


def _active_condition(manifest: Object) -> tuple[bool, str]:
    """Return whether a queue's `Active` condition is true, and if not, why."""
    for condition in at(manifest, ("status", "conditions")) or ():
        if condition.get("type") == "Active":
            return (True, "") if condition.get("status") == "True" else (False, condition.get("message", ""))
    return False, UNSEEN.message


def _amounts(manifest: Object, key: str) -> Iterator[tuple[str, str, float]]:
    """Yield the flavor, resource and amount of each entry under this key of a queue's status."""
    for flavor in at(manifest, ("status", key)) or ():
        for resource in flavor.get("resources") or ():
            yield flavor["name"], resource["name"], float(parse_quantity(resource.get("total", 0)) or 0)
