"""What the pod adapter needs to know of the StatefulSets whose pods it queues as groups."""

from collections.abc import Callable

from shunter.kube.informer import Watches
from shunter.manifests.integrations.common import NotQueuedError, is_gated, label_of
from shunter.manifests.integrations.pods import group_size, stateful_set_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import STATEFUL_SET
from shunter.manifests.parsing.paths import at
from shunter.model.workloads import Object


class StatefulSets:
    """The StatefulSets that have a queue label, looked up by their pods."""

    def __init__(self, watches: Watches, on_change: Callable[[str, str], None]) -> None:
        """Start watching. `on_change` is given the namespace and the name of a set that has changed."""

        def changed(old: Object | None, new: Object | None) -> None:
            metadata = (new or old or {})["metadata"]
            if new is None or old is None or _revision(old) != _revision(new):
                self._renewed.pop(metadata["uid"], None)
            on_change(metadata["namespace"], metadata["name"])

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


def _revision(stateful_set: Object) -> object:
    return at(stateful_set, ("status", "updateRevision"))
