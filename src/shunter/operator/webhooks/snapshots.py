"""Holds the snapshots that are kept in Secrets, and so in etcd, to one cap for the whole cluster."""

from collections.abc import Iterable

from shunter.kube.api.async_client import Api
from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.k8s import names
from shunter.model.units import format_memory
from shunter.model.workloads import ApiKind, Object


async def check_snapshot_cap(api: Api, kinds: Iterable[ApiKind], new: Object, namespace: str, cap: int) -> list[str]:
    """Return why a new job or study is refused, if its snapshot would pass the cap, and otherwise an empty list.

    It goes by what the objects of these `kinds` declare, since the operator may read no Secret.
    """
    if not (size := _size_of(new)):
        return []
    users = [each for kind in kinds for each in await api.list_metadata(kind, selector=names.SNAPSHOT)]
    sizes = {
        (each["metadata"]["namespace"], label_of(each, names.SNAPSHOT)): _size_of(each)
        for each in users
        if _size_of(each)
    }
    if (namespace, label_of(new, names.SNAPSHOT)) in sizes or (used := sum(sizes.values())) + size <= cap:
        return []
    return [
        f"its snapshot takes {format_memory(size)}, and the cluster's Secrets hold {format_memory(used)} of the "
        f"{format_memory(cap)} allowed for snapshots; delete finished jobs, or add --checkpoint-claim to use a claim"
    ]


def _size_of(manifest: Object) -> int:
    """Return how many bytes of Secrets the object's snapshot takes, which is 0 if it is on a claim."""
    text = annotation_of(manifest, names.SNAPSHOT_BYTES)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 9 else 0
