"""Kueue's objects in the cluster, read into a `Catalog`."""

import contextlib
import logging
from collections.abc import Callable

import msgspec

from shunter.install.crds import KUEUE
from shunter.install.labels import our_object
from shunter.kube.api.async_client import Api, ApiError
from shunter.kube.informer import Watch, Watches
from shunter.kube.kueue_configuration import KUEUE_CONFIG_MAP, read_configuration
from shunter.kube.operator_options import CONFIG_MAP, CONFIGURATION_KEY, LAST_VALID_CONFIG_MAP, KindName, Options
from shunter.manifests.k8s import kinds
from shunter.manifests.kueue.served import QUEUE_KINDS, read_stored_queue_object, without_server_fields
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.queues import NAMESPACE_NAME_LABEL, Catalog, ClusterQueue, Configuration, Namespace, QueueObject
from shunter.model.workloads import Object
from shunter.operator.event_recorder import EventRecorder
from shunter.operator.priorities import PriorityLimit, default_pod_priority

_CONFIGURATION = "configuration"
"""It stands for the Configuration where the other objects go by their uids."""
_STAYS = "; its last valid form stays in force"
_log = logging.getLogger(__name__)


class QueueObjects:
    """The queue objects that are in force.

    One that cannot be read keeps the last form that could, which is stored for the next leader. A ClusterQueue with no
    such form is there but inactive.
    """

    def __init__(
        self, watches: Watches, options: Options, on_change: Callable[[], None], recorder: EventRecorder
    ) -> None:
        self._on_change, self._recorder = on_change, recorder
        self._read: dict[str, QueueObject] = {}
        self._problems: dict[str, str] = {}
        self._last_valid: dict[str, Object] = {}
        """The last form of each object that could be read. It is by uid, as are the two above."""
        self._complaint = ""
        self._catalog: Catalog | None = None
        self._configuration: QueueObject | None = None
        self.watches: dict[str, Watch] = {
            kind: watches.add(KindName(kind, "", KUEUE), self._queue_object_changed) for kind in QUEUE_KINDS
        }
        watches.add(kinds.NAMESPACE, self._namespace_changed)
        self._priority_classes = watches.add(kinds.PRIORITY_CLASS)
        self._store = watches.add(
            kinds.CONFIG_MAP,
            namespace=options.system_namespace,
            field_selector=f"metadata.name={LAST_VALID_CONFIG_MAP}",
            required=False,
        )
        self._config_maps = [
            watches.add(
                kinds.CONFIG_MAP,
                self._config_map_changed,
                namespace=namespace,
                field_selector=f"metadata.name={name}",
                required=name == CONFIG_MAP,
            )
            for namespace, name in ((options.system_namespace, CONFIG_MAP), KUEUE_CONFIG_MAP)
        ]

    def catalog(self) -> Catalog:
        """Return the queues in force. It is the same object until `on_change` is called."""
        if self._catalog is None:
            self._catalog = Catalog([*self._read.values(), *filter(None, [self._configuration])])
        return self._catalog

    def recall(self) -> None:
        """Put the stored forms of the unreadable objects back in force. Call it once the watches have synced."""
        for uid, text in self._stored_forms().items():
            # A form that this release cannot read is as good as none.
            with contextlib.suppress(ManifestError, msgspec.DecodeError):
                if uid in self._problems:
                    manifest = msgspec.json.decode(text)
                    if uid == _CONFIGURATION:
                        self._configuration = read_configuration(manifest)
                        self._changed()
                    else:
                        self._put_in_force(uid, read_stored_queue_object(manifest)[0])
                    self._last_valid[uid] = manifest
                    self._problems[uid] = self._problems[uid].removesuffix(_STAYS) + _STAYS

    async def store(self, api: Api) -> None:
        """Store the forms that `recall` will need, if they have changed. What fails is left for the next call.

        The Configuration is stored even while it is valid. Unlike the queue objects, it can be edited, and so broken,
        while no replica is up.
        """
        wanted = {
            uid: msgspec.json.encode(self._last_valid[uid], order="sorted").decode()
            for uid in (*self._problems, _CONFIGURATION)
            if uid in self._last_valid
        }
        if wanted == self._stored_forms():
            return
        namespace = self._store.namespace
        try:
            if self._store.objects:
                change = [{"op": "add", "path": "/data", "value": wanted}]
                await api.patch(kinds.CONFIG_MAP, namespace, LAST_VALID_CONFIG_MAP, change, style="json")
            else:
                config_map = our_object(kinds.CONFIG_MAP, LAST_VALID_CONFIG_MAP, namespace, data=wanted)
                await api.create(kinds.CONFIG_MAP, config_map)
        except ApiError as error:
            if error.status != 409 and str(error) != self._complaint:
                _log.warning("cannot store the last valid form of the queues: %s", error)
            self._complaint = str(error)

    def problem_of(self, manifest: Object) -> str:
        """Return why the object as it now stands is not in force, or "" if it is."""
        return self._problems.get(manifest["metadata"]["uid"], "")

    def priority_of(self, pod_priority_class: str) -> int:
        """Return the value of a pod PriorityClass: the cluster's default for "", and 0 for one that does not exist."""
        if pod_priority_class:
            return int((self._priority_classes.get("", pod_priority_class) or {}).get("value", 0))
        return default_pod_priority(self._priority_classes.objects.values())

    def priority_limit(self) -> PriorityLimit:
        values = {name: each.value for name, each in self.catalog().priority_classes.items()}
        return PriorityLimit(values, self._priority_classes.objects.values())

    def _stored_forms(self) -> dict[str, str]:
        """Return the last valid forms that the ConfigMap holds, as JSON by uid."""
        return (self._store.get(self._store.namespace, LAST_VALID_CONFIG_MAP) or {}).get("data") or {}

    def _queue_object_changed(self, old: Object | None, new: Object | None) -> None:
        """Put a changed queue object in force, or keep its last valid form if it cannot be read."""
        uid = (new or old or {})["metadata"]["uid"]
        if not new or new["metadata"].get("deletionTimestamp"):
            self._problems.pop(uid, None)
            self._last_valid.pop(uid, None)
            self._put_in_force(uid, None)
        elif not old or without_server_fields(old) != without_server_fields(new) or new["kind"] == "AdmissionCheck":
            try:
                read, warnings = read_stored_queue_object(new)
            except ManifestError as error:
                problem = self._refuse(uid, new, error)
                if new["kind"] == "ClusterQueue" and uid not in self._last_valid:
                    # With no ClusterQueue at all, the built-in queue would admit anything.
                    inactive = ClusterQueue(name=new["metadata"]["name"], namespaces=None, problem=problem)
                    self._put_in_force(uid, inactive)
            else:
                self._problems.pop(uid, None)
                self._last_valid[uid] = without_server_fields(new)
                self._put_in_force(uid, read)
                for warning in warnings:
                    _log.info("%s", warning)

    def _namespace_changed(self, old: Object | None, new: Object | None) -> None:
        """Keep a namespace's labels in the catalog, for the queues' namespace selectors."""
        metadata = (new or old or {})["metadata"]
        labels = {key: value for key, value in metadata.get("labels", {}).items() if key != NAMESPACE_NAME_LABEL}
        self._put_in_force(metadata["uid"], Namespace(name=metadata["name"], labels=labels) if new and labels else None)

    def _config_map_changed(self, old: Object | None, new: Object | None) -> None:
        """Read the Configuration again: from Shunter's ConfigMap, or else from Kueue's."""
        found = (each for watch in self._config_maps for each in watch.objects.values())
        chosen = next((each for each in found if each.get("data", {}).get(CONFIGURATION_KEY, "").strip()), None)
        try:
            configuration = chosen and read_configuration(chosen)
        except ManifestError as error:
            self._refuse(_CONFIGURATION, chosen or {}, error)
            return
        self._problems.pop(_CONFIGURATION, None)
        self._last_valid.pop(_CONFIGURATION, None)
        if chosen:
            self._last_valid[_CONFIGURATION] = without_server_fields(chosen)
        before, self._configuration = self._configuration, configuration or None
        if (before or Configuration()) != (configuration or Configuration()):
            self._changed()

    def _refuse(self, uid: str, manifest: Object, error: ManifestError) -> str:
        """Note, log and emit why an object cannot be read, and return that message."""
        problem = self._problems[uid] = "; ".join(error.problems) + (_STAYS if uid in self._last_valid else "")
        _log.warning("%s", problem)
        self._recorder.emit(manifest, "InvalidSpec", problem, warning=True)
        return problem

    def _put_in_force(self, uid: str, read: QueueObject | None) -> None:
        """Put an object in force, or take it out if `read` is None."""
        before = self._read.pop(uid, None)
        if read:
            self._read[uid] = read
        if read != before:
            self._changed()

    def _changed(self) -> None:
        """Drop the cached catalog, and call `on_change`."""
        self._catalog = None
        self._on_change()
