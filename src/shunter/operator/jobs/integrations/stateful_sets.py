"""What the pod adapter needs to know of the StatefulSets whose pods it queues as groups, and what it keeps on them."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from shunter.kube.api.async_client import Api
from shunter.kube.informer import Watches
from shunter.manifests.integrations.common import NotQueuedError, annotation_of, is_gated, label_of
from shunter.manifests.integrations.pods import group_size, stateful_set_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import STATEFUL_SET
from shunter.manifests.parsing.paths import at
from shunter.model.workloads import Object


@dataclass
class _Requests:
    """The requests to suspend or cancel a set, which must outlast its pods."""

    wanted: dict[str, str]
    stored: str | None
    """The text of the set's annotation, or None after a write whose outcome is not known."""

    @classmethod
    def read(cls, stateful_set: Object) -> "_Requests":
        """Read a set's annotation. Users can write it, so no other key is passed on to the pods."""
        text = annotation_of(stateful_set, names.REQUESTS)
        try:
            found = msgspec.json.decode(text, type=dict[str, str])
        except msgspec.DecodeError:
            found = {}
        return cls({key: found[key] for key in (names.CANCEL, names.SUSPEND) if key in found}, text)


class StatefulSets:
    """The StatefulSets that have a queue label, looked up by their pods."""

    def __init__(self, api: Api, watches: Watches, on_change: Callable[[str, str], None]) -> None:
        """Start watching. `on_change` is given the namespace and the name of a set that has changed."""

        def changed(old: Object | None, new: Object | None) -> None:
            metadata = (new or old or {})["metadata"]
            if new is None or old is None or _revision(old) != _revision(new):
                self._renewed.pop(metadata["uid"], None)
            if new is None:
                self._requests.pop(metadata["uid"], None)
            elif not new["spec"]["replicas"]:
                self._requests_of(new).wanted = {}
            on_change(metadata["namespace"], metadata["name"])

        self._api = api
        self._requests: dict[str, _Requests] = {}
        self._renewed: dict[str, set[str]] = {}
        """By a set's uid, the names of the pods that were deleted for being older than its present revision."""
        self._watch = watches.add(STATEFUL_SET, changed, selector=names.QUEUE, required=False)

    def of(self, pod: Object) -> Object | None:
        """Return the StatefulSet whose group the pod belongs to, if there is one and it still exists."""
        owner = stateful_set_of(pod)
        found = self._watch.get(pod["metadata"]["namespace"], owner["name"]) if owner else None
        return found if found and owner and found["metadata"]["uid"] == owner["uid"] else None

    def group_size(self, pod: Object) -> int:
        """Return how many pods the pod's group is to have. A StatefulSet's can change, even through `kubectl scale`."""
        if (owner := stateful_set_of(pod)) is None:
            return group_size(pod) or 1
        if (found := self.of(pod)) is None:
            raise NotQueuedError("GroupIncomplete", f"its StatefulSet {owner['name']!r} is gone, or names no queue")
        return int(max(1, found["spec"]["replicas"]))

    def will_replace(self, pod: Object) -> bool:
        """Tell whether a StatefulSet will make a new pod once this one is gone."""
        found = self.of(pod)
        return bool(found and found["spec"]["replicas"] and "deletionTimestamp" not in found["metadata"])

    def requests(self, pod: Object) -> dict[str, str]:
        """Return the requests to suspend or cancel that are kept on the pod's set, as annotations for its pods."""
        found = self.of(pod)
        return self._requests_of(found).wanted if found else {}

    async def store_requests(self, pod: Object, wanted: dict[str, str]) -> None:
        """Keep these requests on the pod's set, if it has one, so that the next leader can give them to new pods."""
        if (found := self.of(pod)) is None:
            return
        metadata, requests = found["metadata"], self._requests_of(found)
        requests.wanted = wanted if self.will_replace(pod) else {}
        text = msgspec.json.encode(requests.wanted).decode() if requests.wanted else ""
        if text != requests.stored:
            requests.stored = None
            marks = {"uid": metadata["uid"], "annotations": {names.REQUESTS: text or None}}
            await self._api.patch(STATEFUL_SET, metadata["namespace"], metadata["name"], {"metadata": marks})
            requests.stored = text

    def take_if_outdated(self, pod: Object) -> bool:
        """Tell whether a waiting pod must be deleted for its set's new template to take effect.

        A StatefulSet replaces only pods that are ready. It is true once for each revision, since a pod below a
        rollout's partition comes back as it was.
        """
        found = self.of(pod)
        if not (found and is_gated(pod)) or _revision(found) in (None, label_of(pod, "controller-revision-hash")):
            return False
        renewed, name = self._renewed.setdefault(found["metadata"]["uid"], set()), pod["metadata"]["name"]
        is_new = name not in renewed
        renewed.add(name)
        return is_new

    def _requests_of(self, stateful_set: Object) -> _Requests:
        """Return a set's requests. They are read from it only once, since the watch may lag behind our writes."""
        if (uid := stateful_set["metadata"]["uid"]) not in self._requests:
            self._requests[uid] = _Requests.read(stateful_set)
        return self._requests[uid]


def _revision(stateful_set: Object) -> object:
    return at(stateful_set, ("status", "updateRevision"))
