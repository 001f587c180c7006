"""Builds placeholder pods, which ask for the room of a waiting job's pods so that an autoscaler adds nodes for it.

Any other pod preempts them, so they keep nothing from running.
"""

from msgspec import to_builtins

from shunter.manifests.k8s.names import PLACEHOLDER
from shunter.manifests.k8s.requests import mappings, resource_list
from shunter.model.constraints import NODE_NAME_FIELD, Requirement, Selector
from shunter.model.job import Role
from shunter.model.workloads import Object

CLASS_NAME = "shunter-placeholder"
CLASS_FIELDS: Object = {
    "value": -10,  # The lowest for which the Cluster Autoscaler adds nodes by default.
    "preemptionPolicy": "Never",
    "description": "For the pods that ask an autoscaler for the nodes of a job that waits in Shunter.",
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_COPIED = ("imagePullSecrets", "serviceAccountName", "securityContext", "hostNetwork", "os")
"""With these a placeholder can pull its job's image, and passes the same policies."""


def is_placeholder(pod: Object) -> bool:
    """Tell whether the pod is a placeholder. It goes by the class too, so no pod can hide behind the label."""
    return pod["spec"].get("priorityClassName") == CLASS_NAME and PLACEHOLDER in (pod["metadata"].get("labels") or ())


def placeholder_pod(role: Role, template: Object, group: str) -> Object:
    """Return a pod that needs what one pod of the role does, and only sleeps.

    `role` must have all the constraints of its flavors and checks. `group` is a label value for the role's pods alone.
    """
    spec, role = template["spec"], role.effective()
    containers, amounts = list(mappings(spec.get("containers"))), resource_list(role.resources)
    main = {key: containers[0][key] for key in ("image", "imagePullPolicy", "securityContext") if key in containers[0]}
    ports = [port for each in containers for port in mappings(each.get("ports"))]
    container = main | {"name": "placeholder", "command": ["sleep", "2147483647"]}
    container |= {
        "ports": [port | {"name": None} for port in ports],
        "resources": {"requests": amounts, "limits": amounts},
    }
    constraints, affinity = role.constraints, Object()
    levels = constraints.topology.required_labels if constraints.topology else ()
    selector = (*constraints.node_selector, *(Requirement(level, "Exists") for level in levels))
    terms = [_node_term(selector + term) for term in constraints.node_affinity or [()]]
    if any(terms):
        affinity["nodeAffinity"] = {_REQUIRED: {"nodeSelectorTerms": terms}}
    if (topology := constraints.topology) and topology.mode == "required":
        together = {"labelSelector": {"matchLabels": {PLACEHOLDER: group}}, "topologyKey": topology.level}
        affinity["podAffinity"] = {_REQUIRED: [together]}
    own = {
        "containers": [container],
        "affinity": affinity,
        "tolerations": to_builtins(constraints.tolerations),
        "priorityClassName": CLASS_NAME,
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
    }
    return {
        "metadata": {"labels": {PLACEHOLDER: group}},
        "spec": {key: spec[key] for key in _COPIED if key in spec} | own,
    }


def _node_term(selector: Selector) -> Object:
    """Return the selector as one term of a node affinity."""
    term: Object = {}
    for each in selector:
        if each.key != NODE_NAME_FIELD:
            term.setdefault("matchExpressions", []).append(to_builtins(each))
        elif len(each.values) == 1 or each.operator == "NotIn":
            # Kubernetes takes only one value for a field.
            term.setdefault("matchFields", []).extend(to_builtins(each) | {"values": [name]} for name in each.values)
    return term
