"""Lists the kinds and features that Shunter refuses, each with the message that says why."""

from shunter.manifests.hami.resources import MIG_PREFIX, NO_MIG
from shunter.manifests.k8s.names import QUEUE
from shunter.manifests.parsing.fields import Field

NO_CHECKS_HERE = "admission checks need a cluster, since their controllers answer in Workload objects"
NO_MULTIKUEUE = "MultiKueue is not supported: jobs run where they are submitted"
NO_DRA = "DRA is not supported, since its claims would slip past GPU quota; ask for nvidia.com/gpu instead"
NOT_QUEUED = f"Shunter does not queue this kind; on a cluster, put the label {QUEUE} on its pods, and not on it"

UNQUEUED_KINDS = (
    *("CronJob", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "LeaderWorkerSet"),
    *("RayCluster", "RayService", "AppWrapper", "SparkApplication"),
)
"""Well-known kinds that run pods, and that Shunter does not queue as a whole."""
REFUSED_KINDS = {
    "Workload": "Workloads are not applied: Shunter makes one for each job; apply the job",
    **dict.fromkeys(("MultiKueueConfig", "MultiKueueCluster"), NO_MULTIKUEUE),
    **dict.fromkeys(("ResourceClaim", "ResourceClaimTemplate", "DeviceClass", "ResourceSlice"), NO_DRA),
    "Trial": "Trials are not applied: an Experiment makes its own; apply the Experiment",
    "Suggestion": "there are no Suggestions: Shunter runs the algorithm itself; apply the Experiment",
}


def expects_a_queue(root: Field, kind: str) -> bool:
    """Tell whether an object that is none of Shunter's kinds runs pods and names a queue for itself."""
    has_label = bool(root.peek("metadata").peek("labels").peek(QUEUE))
    return has_label and (kind in UNQUEUED_KINDS or any(key == "containers" for key, _ in root.walk()))


def refuse_devices(workload: Field) -> None:
    """Report an error on each DRA claim and MIG profile, anywhere in the object."""
    for key, field in workload.walk():
        if key == "resourceClaims":
            field.refuse(NO_DRA)
        elif key.startswith(MIG_PREFIX) or (key, field.value) == ("nvidia.com/vgpu-mode", "mig"):
            field.refuse(NO_MIG)
