"""Sound objects of every kind, for the properties to damage."""

import yaml

from tests.manifests import queued_samples as queued
from tests.manifests.samples import EVERYTHING
from tests.manifests.training_jobs import group, manifest
from tests.manifests.trainjob.builders import GPUS, mpi_runtime, part, patch, runtime, train_job
from tests.manifests.tuning.samples import EXPERIMENT

HAMI = {
    "hami.io/gpu-scheduler-policy": "binpack,numa",
    "hami.io/device-scoring-weights": "slot=1,core=1,memory=3",
    "nvidia.com/use-gputype": "A100,T4",
    "nvidia.com/numa-bind": "true",
}
SHARE = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": "3k", "nvidia.com/gpucores": 30}
_CONTAINER = {
    "command": ["true", "$(A)"],
    "env": [
        {"name": "A", "value": "b"},
        {"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['a']"}}},
        {"name": "C", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}}},
    ],
    "envFrom": [{"secretRef": {"name": "s", "optional": True}}],
    "ports": [{"name": "p", "containerPort": 80}],
    "volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": "s"}],
    "resources": {"limits": {"cpu": "500m", "memory": "1Gi", **SHARE}},
}
_POD = {
    "volumes": [{"name": "v", "emptyDir": {}}],
    "tolerations": [{"key": "a", "operator": "Exists"}],
    "nodeSelector": {"a": "b"},
    "schedulingGates": [{"name": "a"}],
    "affinity": {"podAffinity": {}},
}
_RICH = group(2, "OnFailure", {"labels": {"a": "b"}, "annotations": HAMI}, _POD, **_CONTAINER)
_PLAIN = group(command=["true"])
_RUNTIME = runtime(
    part("data", "dataset-initializer"),
    part(container=_CONTAINER, pod=_POD, dependsOn=[{"name": "data", "status": "Complete"}]),
    policy={"numNodes": 2, "torch": {"numProcPerNode": "auto"}},
    volumeClaimPolicies=[{"templates": [{"metadata": {"name": "w"}, "spec": {"accessModes": ["ReadWriteOnce"]}}]}],
)
_TRAINER = {"command": ["true"], "numNodes": 2, "resourcesPerNode": GPUS, "env": [{"name": "A", "value": "c"}]}
_BATCH_JOB = queued.job(parallelism=2, completionMode="Indexed", backoffLimit=1, activeDeadlineSeconds=9)
_BATCH_JOB["spec"]["template"]["spec"]["containers"][0]["command"] = ["true"]

QUEUE_OBJECTS = list(yaml.safe_load_all(EVERYTHING))
FILES = [
    *([each] for each in QUEUE_OBJECTS),
    [manifest("PyTorchJob", {"Worker": _RICH}, elasticPolicy={"minReplicas": 1, "maxReplicas": 3}, nprocPerNode="2")],
    [manifest("TFJob", {"Chief": _PLAIN, "PS": _PLAIN}, runPolicy={"schedulingPolicy": {"minAvailable": 2}})],
    [manifest("MPIJob", {"Launcher": _PLAIN, "Worker": _RICH}, slotsPerWorker=2)],
    [_RUNTIME, train_job(_RUNTIME, trainer=_TRAINER, runtimePatches=[patch(**_POD)])],
    [mpi_runtime(numProcPerNode=2), train_job(mpi_runtime(), trainer=_TRAINER)],
    [yaml.safe_load(EXPERIMENT)],
    [_BATCH_JOB],
    [queued.job_set()],
    [queued.ray_job()],
    [queued.pod(group="g")],
]
"""Each is a list of objects."""
