"""Builds the short-lived pods that work beside a job, with its image, account and volumes but without its GPUs."""

from shunter.manifests.k8s import checkpoints, names
from shunter.manifests.k8s.requests import container_named, mappings
from shunter.model.job import leading_step
from shunter.model.queues import GPU
from shunter.model.workloads import Object, PodSet, Workload

CONTAINER = "main"
_SPEC_KEYS = (
    *("serviceAccountName", "automountServiceAccountToken", "securityContext", "runtimeClassName", "hostUsers"),
    *("imagePullSecrets", "nodeSelector", "dnsPolicy", "dnsConfig", "hostAliases"),
)
_CONTAINER_KEYS = ("image", "imagePullPolicy", "securityContext", "workingDir", "command", "envFrom")
_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}


def leading_pod_set(workload: Workload) -> PodSet:
    """Return the pods of the role whose first step stands for the whole job."""
    return workload.pod_sets[leading_step([f"{role.name}-0" for role in workload.job.roles]).rpartition("-")[0]]


def build_side_pod(workload: Workload, folder: str | None, purpose: str, seconds: int, env: dict[str, str]) -> Object:
    """Return a pod, still with no name, that is like the job's leading one and is stopped after `seconds`.

    `folder` is the job's checkpoint folder, if the pod is to have it. `env` is added to the job's variables.
    """
    pod_set = leading_pod_set(workload)
    source = checkpoints.with_folders(pod_set.template["spec"], pod_set.container, folder)
    main, volumes = container_named(source, pod_set.container), list(mappings(source.get("volumes")))
    mounts = [each for each in main.get("volumeMounts") or () if any(it["name"] == each["name"] for it in volumes)]
    # NVIDIA's runtime gives every card to a container whose image asks for them.
    added = {"NVIDIA_VISIBLE_DEVICES": "void"} | env
    container = {key: main[key] for key in _CONTAINER_KEYS if key in main} | {
        "name": CONTAINER,
        "env": [
            *(each for each in main.get("env") or () if each["name"] not in added),
            *({"name": name, "value": value.replace("$", "$$")} for name, value in added.items()),
        ],
        "volumeMounts": mounts,
        "resources": _RESOURCES,
    }
    spec = {key: source[key] for key in _SPEC_KEYS if key in source} | {
        "containers": [container],
        "volumes": [each for each in volumes if any(it["name"] == each["name"] for it in mounts)],
        # In a small cluster, every node may be one that is kept for GPU jobs.
        "tolerations": [*(source.get("tolerations") or ()), {"key": GPU, "operator": "Exists"}],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": seconds,
        "terminationGracePeriodSeconds": 1,
    }
    metadata = {"namespace": workload.job.namespace, "labels": {names.SIDE_POD: purpose}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
