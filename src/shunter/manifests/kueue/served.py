"""Reads Kueue's objects as an API server holds them."""

from msgspec.structs import replace

from shunter.manifests.k8s.conditions import has_condition
from shunter.manifests.k8s.meta import read_metadata
from shunter.manifests.kinds import KINDS
from shunter.manifests.kueue.conversion import NEW, to_new
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.queues import AdmissionCheck, QueueObject
from shunter.model.workloads import Object

CHECK_KINDS = ("AdmissionCheck", "ProvisioningRequestConfig")
QUEUE_KINDS = (
    "ClusterQueue",
    "LocalQueue",
    "ResourceFlavor",
    "Cohort",
    "WorkloadPriorityClass",
    "Topology",
    *CHECK_KINDS,
)


def read_queue_object(manifest: Object) -> tuple[QueueObject, tuple[str, ...]]:
    """Read a queue object from JSON, and return it with its warnings. Raises ManifestError."""
    kind, metadata = KINDS[manifest["kind"]], manifest["metadata"]
    if manifest["apiVersion"] not in kind.api_versions:
        known = ", ".join(kind.api_versions)
        raise ManifestError([f"{manifest['kind']} {metadata['name']}: {manifest['apiVersion']} is not one of {known}"])

    def read(root: Field) -> QueueObject:
        root.ignore("apiVersion", "kind")
        read_metadata(root, kind.annotations)
        result = kind.read(root, metadata["name"], metadata.get("namespace", ""))
        root.finish()
        if isinstance(result, AdmissionCheck) and not result.config:
            return replace(result, active=has_condition(manifest, "Active"))
        return result

    return read_object(without_server_fields(manifest), read)


def read_stored_queue_object(manifest: Object) -> tuple[QueueObject, tuple[str, ...]]:
    """Read a queue object that a cluster has stored, and return it with its warnings.

    Shunter's own CRDs convert nothing, so one that was written as v1beta1 still has that version's field names.
    """
    return read_queue_object(to_new(manifest) if manifest["apiVersion"] == NEW else manifest)


def without_server_fields(manifest: Object) -> Object:
    """Return the object without its status and the metadata that the server and the controllers write."""
    metadata = {key: manifest["metadata"].get(key) for key in ("name", "namespace", "labels", "annotations")}
    return manifest | {"metadata": metadata, "status": None}
