"""Lists the kinds and features that Shunter refuses, each with the message that says why."""

from shunter.manifests.k8s.names import QUEUE
from shunter.manifests.parsing.fields import Field

NO_CHECKS_HERE = "admission checks need a cluster, since their controllers answer in Workload objects"
NO_MULTIKUEUE = "MultiKueue is not supported: jobs run where they are submitted"
NO_DRA_HERE = "DRA works only on a cluster; here, ask for nvidia.com/gpu"
NOT_QUEUED = f"Shunter does not queue this kind; on a cluster, put the label {QUEUE} on its pods, and not on it"

UNQUEUED_KINDS = ("CronJob", "DaemonSet", "ReplicaSet", "SparkApplication")
"""Well-known kinds that run pods, and that Shunter does not queue as a whole."""
_SERVING_KINDS = ("Deployment", "StatefulSet", "LeaderWorkerSet")
REFUSED_HERE = {
    **dict.fromkeys(UNQUEUED_KINDS, NOT_QUEUED),
    **dict.fromkeys(_SERVING_KINDS, "this kind runs only on a cluster"),
    **dict.fromkeys(("ResourceClaim", "ResourceClaimTemplate", "DeviceClass", "ResourceSlice"), NO_DRA_HERE),
}
"""The kinds that one machine refuses, and a cluster takes."""
REFUSED_KINDS = {
    "Workload": "Workloads are not applied: Shunter makes one for each job; apply the job",
    **dict.fromkeys(("MultiKueueConfig", "MultiKueueCluster"), NO_MULTIKUEUE),
    "Trial": "Trials are not applied: an Experiment makes its own; apply the Experiment",
    "Suggestion": "there are no Suggestions: Shunter runs the algorithm itself; apply the Experiment",
}


def expects_a_queue(root: Field, kind: str) -> bool:
    """Tell whether an object that is none of Shunter's kinds runs pods, and names a queue in vain."""
    has_label = bool(root.peek("metadata").peek("labels").peek(QUEUE)) and kind not in _SERVING_KINDS
    return has_label and (kind in UNQUEUED_KINDS or any(key == "containers" for key, _ in root.walk()))
