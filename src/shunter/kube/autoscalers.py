"""Tells whether the cluster has something that adds nodes for pods that cannot be scheduled."""

from collections.abc import Iterable, Mapping

from shunter.kube.operator_options import KindName
from shunter.model.workloads import Object

STATUS_CONFIG_MAP = "cluster-autoscaler-status"
NODE_POOL = KindName("NodePool", "", "karpenter.sh")
_NODE_POOL_LABEL = "karpenter.sh/nodepool"
_USUAL_NAMESPACES = ("kube-system", "openshift-machine-api")


def find_autoscaler(
    config_maps: Iterable[Object], has_node_pools: bool, node_labels: Iterable[Mapping[str, str]]
) -> str:
    """Return the name of the cluster's autoscaler, as it stands in a sentence, or "" if there is no sign of one.

    `config_maps` are those named `STATUS_CONFIG_MAP`. Any user can make one, so only some namespaces are believed.
    """
    for namespace in (each["metadata"]["namespace"] for each in config_maps):
        if namespace in _USUAL_NAMESPACES or "autoscaler" in namespace:
            return "the Cluster Autoscaler"
    return "Karpenter" if has_node_pools or any(_NODE_POOL_LABEL in each for each in node_labels) else ""
