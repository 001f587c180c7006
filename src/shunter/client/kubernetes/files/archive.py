"""A snapshot as a cluster keeps it, and what a job's manifest says of it."""

import hashlib
from typing import NamedTuple

from shunter.injob.pod import ARCHIVE_FOLDER, PROJECT_FOLDER
from shunter.manifests.k8s import checkpoints, names
from shunter.model.errors import InvalidInputError
from shunter.model.units import format_memory
from shunter.model.workloads import Object

SNAPSHOTS = "snapshots"
"""The folder of a claim that holds them."""
SECRET_PREFIX = "shunter-snapshot-"
_MOST_IN_SECRETS = 32 * 2**20
PART_BYTES = 1_000_000
"""A Secret holds at most 1 MiB."""


class Archive(NamedTuple):
    """A project's packed files, and where the cluster is to keep them."""

    data: bytes
    digest: str
    on_claim: bool

    @classmethod
    def of(cls, data: bytes, on_claim: bool) -> "Archive":
        """Return the archive of these bytes, or raise if they are too many for Secrets."""
        if not on_claim and len(data) > _MOST_IN_SECRETS:
            raise InvalidInputError(
                f"the snapshot takes {format_memory(len(data))} once packed, and Secrets may hold "
                f"{format_memory(_MOST_IN_SECRETS)} of it; list data in .gitignore or .shunterignore, "
                "or add --checkpoint-claim"
            )
        return cls(data, hashlib.sha256(data).hexdigest()[:32], on_claim)

    def parts(self) -> dict[str, int]:
        """Return where in the data each part starts, by its key, which is also the end of its Secret's name."""
        return {
            f"{self.digest}-{number:02d}": start for number, start in enumerate(range(0, len(self.data), PART_BYTES))
        }

    def volumes_and_mounts(self) -> tuple[list[Object], list[Object]]:
        """Return what a pod needs to find the archive, and to unpack it."""
        volumes: list[Object] = [{"name": "shunter-project", "emptyDir": {}}]
        source = {"name": checkpoints.VOLUME, "subPath": SNAPSHOTS} if self.on_claim else {"name": "shunter-snapshot"}
        if not self.on_claim:
            sources = [{"secret": {"name": SECRET_PREFIX + key}} for key in self.parts()]
            volumes.append(source | {"projected": {"sources": sources}})
        project = {"name": "shunter-project", "mountPath": PROJECT_FOLDER}
        return volumes, [project, source | {"mountPath": ARCHIVE_FOLDER, "readOnly": True}]

    def mark(self, manifest: Object) -> None:
        """Label a TrainJob or an Experiment, in place, as a user of the archive."""
        where = "on its checkpoint claim" if self.on_claim else "in Secrets"
        metadata = manifest["metadata"]
        metadata.setdefault("labels", {})[names.SNAPSHOT] = self.digest
        notes = {names.SNAPSHOT: f"{self.digest[:12]}, {format_memory(len(self.data))} {where}"}
        metadata.setdefault("annotations", {}).update(
            notes, **{} if self.on_claim else {names.SNAPSHOT_BYTES: str(len(self.data))}
        )
