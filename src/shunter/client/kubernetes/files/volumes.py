"""Stores, fetches and removes files on a job's volumes, through a short-lived pod that mounts them."""

import contextlib
import time
from collections.abc import Iterator
from importlib.resources import files
from typing import Self

import msgspec

from shunter.client.kubernetes.files.archive import SNAPSHOTS
from shunter.client.kubernetes.session import Session
from shunter.client.kubernetes.writes import reference_to
from shunter.kube.api.errors import ApiError
from shunter.kube.pods.cache import has_ended
from shunter.kube.pods.status import phase_of, terminated_states, waiting_reason
from shunter.manifests.k8s import checkpoints
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.side_pods import build_side_pod, leading_pod_set
from shunter.manifests.parsing.paths import with_value
from shunter.model.errors import UnavailableError
from shunter.model.workloads import Object, Workload

CLAIM = "/shunter/claim"
"""Where the pod has the folders of the job's checkpoint claim."""
_START_SECONDS = 900
_HINDRANCE_SECONDS = 30
"""How long the pod may be kept from starting by something other than the pull of its image."""
_EAGER_SECONDS, _QUIET_SECONDS = 2, 5
_LIFE_SECONDS = 86400
_PYTHON = "python3"
_PASSING_SOURCES = ("emptyDir", "ephemeral", "projected", "secret", "configMap", "downwardAPI")
# It ends by itself once no command has run in it for a while, in case its client has died.
_WAIT = """import os, time
idle = 0
while idle < 60:
    time.sleep(1)
    idle = 0 if sum(name.isdigit() for name in os.listdir("/proc")) > 1 else idle + 1
"""


class VolumePod:
    """A pod with a job's image, user and lasting volumes. It exists for the length of a `with` block."""

    def __init__(
        self, session: Session, workload: Workload, owner: Object | None = None, *, as_the_job: bool = False
    ) -> None:
        """With `as_the_job` it has the volumes where the job has them, and otherwise only the checkpoint claim.

        If its client dies, it goes with `owner`, which is the job's or the study's object once that exists.
        """
        self._session, job = session, workload.job
        folder = checkpoints.folder_of(job.name, job.uid)
        self._pod = pod = build_side_pod(workload, folder, "files", _LIFE_SECONDS, {})
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        lasting = {each["name"] for each in spec["volumes"] if each.keys().isdisjoint(_PASSING_SOURCES)}
        mounts = [each for each in container["volumeMounts"] if each["name"] in lasting]
        if not as_the_job:
            parts = (SNAPSHOTS, folder.partition("/")[0])
            mounts = [{"name": checkpoints.VOLUME, "mountPath": f"{CLAIM}/{part}", "subPath": part} for part in parts]
        self.mount_paths: list[str] = [each["mountPath"] for each in mounts]
        spec["volumes"] = [each for each in spec["volumes"] if any(it["name"] == each["name"] for it in mounts)]
        container |= {
            "command": [_PYTHON, "-I", "-c", _WAIT],
            "env": container["env"][-1:],
            "envFrom": [],
            "volumeMounts": mounts,
        }
        pod["metadata"]["generateName"] = f"{job.name[:45].rstrip('-.')}-files-"
        if owner:
            pod["metadata"]["ownerReferences"] = [reference_to(owner)]

    def __enter__(self) -> Self:
        # A pod that asks for nothing waits in no queue. A LimitRange may refuse it.
        free = with_value(self._pod, ("spec", "containers", 0, "resources", "requests"), {"cpu": "0", "memory": "0"})
        try:
            self._pod = self._session.api.create(POD, free)
        except ApiError as error:
            if error.status != 403:
                raise
            self._pod = self._session.api.create(POD, self._pod)
        return self

    def __exit__(self, *_: object) -> None:
        own = self._pod["metadata"]
        with contextlib.suppress(ApiError):
            self._session.api.delete(POD, own["namespace"], own["name"], uid=own["uid"], grace_seconds=0)

    def do(self, function: str, data: bytes = b"", **arguments: object) -> None:
        """Call a function of `injob.pod.files` that does no harm if it is called twice.

        At first it just tries, since a kubelet takes up to a second to say that the pod has started.
        """
        deadline = time.monotonic() + _EAGER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            with contextlib.suppress(ApiError):
                list(self._execute(function, data, arguments))
                return
        list(self.output_of(function, data, **arguments))

    def output_of(self, function: str, data: bytes = b"", **arguments: object) -> Iterator[bytes]:
        """Call a function of `injob.pod.files` once the pod runs, and yield its output."""
        self._wait_until_running()
        return self._execute(function, data, arguments)

    def _execute(self, function: str, data: bytes, arguments: dict[str, object]) -> Iterator[bytes]:
        own, script = self._pod["metadata"], (files("shunter.injob.pod") / "files.py").read_text()
        given = msgspec.json.encode({"call": function} | arguments) + b"\n" + data
        return self._session.api.execute(own["namespace"], own["name"], [_PYTHON, "-I", "-c", script], given)

    def _wait_until_running(self) -> None:
        """Wait for the pod to start, and raise if it cannot. The user is told if it takes long."""
        own, began, is_told = self._pod["metadata"], time.monotonic(), False
        image, which = self._pod["spec"]["containers"][0]["image"], f"metadata.name={own['name']}"
        while (waited := time.monotonic() - began) < _START_SECONDS:
            if waited > _QUIET_SECONDS and not is_told:
                self._session.notify(f"waiting for pod {own['name']}, which reaches the volume, to start from {image}")
                is_told = True
            for pods in self._session.watch(POD, own["namespace"], _QUIET_SECONDS, field_selector=which):
                if (pod := pods.get(own["name"])) and phase_of(pod) == "Running":
                    return
                if pod is None or has_ended(pod):
                    raise UnavailableError(_describe_end(pod, image))
                if (reason := waiting_reason(pod)) and ("Image" in reason.code or waited > _HINDRANCE_SECONDS):
                    raise UnavailableError(f"cannot reach the volume, since {reason.message}")
        raise UnavailableError(
            f"cannot reach the volume, since pod {own['name']} has not started; see `kubectl get events`"
        )


def claim_of(workload: Workload) -> str:
    """Return the name of the claim on which the job keeps its checkpoints, or ""."""
    return checkpoints.claim_in(leading_pod_set(workload).template["spec"])


def _describe_end(pod: Object | None, image: str) -> str:
    """Say why a pod that was to reach a volume has ended instead."""
    if pod and terminated_states(pod):
        return f"cannot reach the volume, since that takes `{_PYTHON}` in the job's image {image}"
    cause = pod["status"].get("message", "it failed") if pod else "it was deleted"
    return f"cannot reach the volume, since the pod for that has ended: {cause}"
