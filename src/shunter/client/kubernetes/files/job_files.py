"""What a client does with the files that a job has on its volumes: copying them out, and keeping or removing them."""

import io
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from shunter.client.kubernetes.files import snapshots
from shunter.client.kubernetes.files.archive import SNAPSHOTS
from shunter.client.kubernetes.files.volumes import CLAIM, VolumePod, claim_of
from shunter.client.kubernetes.job_object import JobObject, checkpoint_claim_of
from shunter.client.kubernetes.runtimes import read_workload, runtime_manifest_of
from shunter.client.kubernetes.session import Session
from shunter.client.kubernetes.trainjob import train_job_in
from shunter.kube.api.errors import ApiError
from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.integrations.frameworks import TRAINING_APIS
from shunter.manifests.k8s import checkpoints, names
from shunter.model.errors import InvalidInputError, NotFoundError, ShunterError, UnavailableError
from shunter.model.workloads import Object


def fetch(session: Session, found: JobObject, path: str, target: Path) -> None:
    """Copy a job's file or folder to `target`, which must not exist. A relative path is among its checkpoints."""
    name = found.job.name
    if found.kind not in TRAINING_APIS:
        raise InvalidInputError(f"{name} is a {found.kind.kind}, and only a training job's files can be copied")
    workload = read_workload(found.manifest, runtime_manifest_of(session, found.manifest))
    if not path.startswith("/") and not claim_of(workload):
        raise NotFoundError(
            f"job {name!r} has no checkpoint claim; give the absolute path of a file on one of its volumes"
        )
    pod, inside = (
        VolumePod(session, workload, found.manifest, as_the_job=True),
        posixpath.normpath(posixpath.join(checkpoints.MOUNT, path)),
    )
    if not any(map(Path(inside).is_relative_to, pod.mount_paths)):
        raise NotFoundError(f"{inside} is on none of the volumes of job {name!r}, so it does not outlive its pod")
    with pod:
        output = io.BufferedReader(_Reader(pod.output_of("fetch", path=inside)), 2**20)
        try:
            with tarfile.open(fileobj=output, mode="r|", bufsize=2**20) as archive:
                # The pod runs the job's image, so its answer is not trusted.
                archive.extractall(target.parent / "unpacked", filter="data")
            output.read()  # Its exit code comes last.
        except tarfile.TarError as error:
            raise UnavailableError(f"cannot copy {name}:{path}: its archive is damaged ({error})") from None
        except ApiError as error:
            kind = NotFoundError if "No such file" in str(error) else UnavailableError
            raise kind(f"cannot copy {name}:{path}: {error}") from None
    (target.parent / "unpacked" / "top").rename(target)


def before_deleting(session: Session, owners: Sequence[Object], jobs: Sequence[JobObject], remove: bool) -> None:
    """Deal with what these TrainJobs or Experiments have on claims, once they have stopped.

    The snapshots that nothing else uses are removed. The checkpoints of `jobs`, which are the owners or their trials,
    are removed too if `remove`, and otherwise the user is told where they stay.
    """
    paths, users = defaultdict[str, list[str]](list), dict[str, Object]()
    stored = [
        each for each in owners if label_of(each, names.SNAPSHOT) and not annotation_of(each, names.SNAPSHOT_BYTES)
    ]
    in_use = snapshots.digests_in_use(session, {each["metadata"]["uid"] for each in owners}) if stored else None
    for each in stored if in_use is not None else ():
        if (digest := label_of(each, names.SNAPSHOT)) not in (in_use or ()):
            claim = checkpoint_claim_of(train_job_in(each))
            paths[claim].append(f"{SNAPSHOTS}/{digest}")
            users[claim] = each
    saving = [(claim, each) for each in jobs if each.status.attempt and (claim := checkpoint_claim_of(each.manifest))]
    for claim, (_, manifest, _, job, status) in saving if remove else ():
        paths[claim] += checkpoints.paths_of(job.name, job.uid, status.attempt)
        users[claim] = manifest
    for claim, manifest in users.items():
        try:
            with VolumePod(session, read_workload(manifest, runtime_manifest_of(session, manifest)), manifest) as pod:
                pod.do("remove", paths=[f"{CLAIM}/{path}" for path in paths[claim]])
        except ShunterError as error:
            if remove and saving:
                raise UnavailableError(f"nothing was deleted, as the checkpoints could not be: {error}") from None
            session.notify(f"a snapshot stays on the claim {claim} until a later one is sent: {error}")
    if saving and not remove:
        claim, (_, _, _, job, _) = saving[0]
        folder = checkpoints.folder_of(job.name, job.uid)
        others = f", beside those of {len(saving) - 1} more" if len(saving) > 1 else ""
        session.notify(f"any checkpoints of {job.name} stay in {folder} of the claim {claim}{others}")


class _Reader(io.RawIOBase):
    """A file that reads from an iterator of bytes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
