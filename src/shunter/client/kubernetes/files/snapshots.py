"""Sends a project's snapshot to a cluster: onto the job's checkpoint claim, or else into Secrets.

Either way it is named by its digest, so that the jobs of a namespace that have the same files share one copy.
"""

import base64

from shunter.client.kubernetes.files.archive import PART_BYTES, SECRET_PREFIX, SNAPSHOTS, Archive
from shunter.client.kubernetes.files.volumes import CLAIM, VolumePod
from shunter.client.kubernetes.session import Session
from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError
from shunter.manifests.integrations.common import label_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import SECRET
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.kubeflow.trainjob.names import TRAIN_JOB
from shunter.model.workloads import Object


def store_in_secrets(session: Session, archive: Archive, owner: Object) -> None:
    """Create the archive's Secrets for this owner, or add it to the owners of those that exist."""

    def store(part: tuple[str, int], may_exist: bool) -> None:
        key, start = part
        if may_exist and share_secret(session, SECRET_PREFIX + key, owner):
            return
        data = base64.b64encode(archive.data[start : start + PART_BYTES]).decode()
        metadata = {"name": SECRET_PREFIX + key, "ownerReferences": [owner], "labels": {names.SNAPSHOT: archive.digest}}
        secret = {"metadata": metadata, "type": names.SNAPSHOT, "immutable": True, "data": {key: data}}
        try:
            session.api.send(
                requests.request("POST", requests.path_of(SECRET, session.namespace), None, secret).metadata_only()
            )
        except ApiError as error:
            if error.reason != "AlreadyExists" or not share_secret(session, SECRET_PREFIX + key, owner):
                raise

    try:
        parts = list(archive.parts().items())
        is_known = share_secret(session, SECRET_PREFIX + parts[0][0], owner)
        # Each connection costs a handshake, and a kubelet that finds a part missing waits before it looks again.
        session.for_each(lambda part: store(part, is_known), parts[1:] if is_known else parts, most=2)
    except ApiError as error:
        raise ApiError(f"cannot keep the snapshot in Secrets: {error}", error.status, error.reason) from None


def share_secret(session: Session, name: str, owner: Object) -> bool:
    """Add an owner to a Secret, which is kept until all its owners are gone. Return False if it is absent."""
    path, patch = requests.path_of(SECRET, session.namespace, name), {"metadata": {"ownerReferences": [owner]}}
    try:
        session.api.send(requests.request("PATCH", path, None, patch, "strategic").metadata_only())
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    return True


def store_on_claim(session: Session, pod: VolumePod, archive: Archive) -> None:
    """Upload the archive, and sweep away those of jobs that were deleted without `shunter delete`."""
    in_use = digests_in_use(session, set())
    arguments = {"folder": f"{CLAIM}/{SNAPSHOTS}", "name": archive.digest, "size": len(archive.data)}
    try:
        pod.do("store", archive.data, **arguments, in_use=None if in_use is None else list(in_use))
    except ApiError as error:
        raise ApiError(f"cannot put the snapshot on the claim: {error}", error.status, error.reason) from None


def digests_in_use(session: Session, leaving: set[str]) -> set[str] | None:
    """Return the digests that the namespace's jobs and studies use, or None if the caller may not list them all.

    The objects whose uids are in `leaving` do not count.
    """
    users = []
    for kind in (TRAIN_JOB, EXPERIMENT):
        try:
            users += session.api.list_metadata(kind, session.namespace, selector=names.SNAPSHOT)
        except ApiError as error:
            if error.status != 404:
                return None
    return {label_of(each, names.SNAPSHOT) for each in users if each["metadata"]["uid"] not in leaving}
