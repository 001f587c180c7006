"""Builds the runtimes that come with Shunter, as ClusterTrainingRuntimes."""

from shunter.core.frameworks.runtimes import PYTHON, RUNTIMES
from shunter.manifests.kubeflow.trainjob import names
from shunter.model.workloads import Object

_INITIALIZER_IMAGE = "ghcr.io/kubeflow/trainer/{}:v2.3.0"
_CLAIM_SIZE = "50Gi"
_SHARED_MEMORY = "shunter-shm"


def built_in_runtimes() -> list[Object]:
    """Return the manifests of the built-in runtimes.

    A job with no `spec.initializer` gets neither their initializers nor their volume claim.
    """
    return [_build_runtime(name, runtime.framework) for name, runtime in RUNTIMES.items()]


def _build_runtime(name: str, framework: str) -> Object:
    jobs = [_build_replicated_job(each, each, _INITIALIZER_IMAGE.format(each)) for each in names.INITIALIZERS.values()]
    waits = [{"name": job["name"], "status": "Complete"} for job in jobs]
    jobs.append(_build_replicated_job(names.NODE, names.TRAINER, RUNTIMES[name].image) | {"dependsOn": waits})
    claim = {
        "metadata": {"name": names.INITIALIZER_VOLUME},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": _CLAIM_SIZE}}},
    }
    return {
        "apiVersion": names.CLUSTER_RUNTIME.api_version,
        "kind": names.CLUSTER_RUNTIME.kind,
        "metadata": {"name": name, "labels": {names.FRAMEWORK_LABEL: framework}},
        "spec": {
            "mlPolicy": {"numNodes": 1} | ({} if name == PYTHON else {framework: {}}),
            "template": {"spec": {"volumeClaimPolicies": [{"templates": [claim]}], "replicatedJobs": jobs}},
        },
    }


def _build_replicated_job(name: str, purpose: str, image: str) -> Object:
    mounts = [{"name": names.INITIALIZER_VOLUME, "mountPath": "/workspace"}]
    pod: Object = {"spec": {"containers": [{"name": name, "image": image, "volumeMounts": mounts}]}}
    if purpose == names.TRAINER:
        # A container's own /dev/shm has 64 MiB, which one batch of a PyTorch DataLoader can exceed.
        mounts.append({"name": _SHARED_MEMORY, "mountPath": "/dev/shm"})
        pod["spec"]["volumes"] = [{"name": _SHARED_MEMORY, "emptyDir": {"medium": "Memory"}}]
    # As on one machine, a job is retried only if it asks to be.
    spec = {"backoffLimit": 0, "template": pod}
    return {"name": name, "template": {"metadata": {"labels": {names.PURPOSE_LABEL: purpose}}, "spec": spec}}
