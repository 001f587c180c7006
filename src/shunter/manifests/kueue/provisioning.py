"""Builds the Cluster Autoscaler's ProvisioningRequest for a job, and reads its answer as the state of a check."""

import hashlib
from typing import NamedTuple

import msgspec
from msgspec import Struct

from shunter.manifests.k8s.conditions import conditions_in, true_conditions
from shunter.manifests.k8s.requests import mappings, pod_requests
from shunter.manifests.kueue.check_states import CONSUMES, PENDING, READY, REJECTED, RETRY
from shunter.manifests.parsing.paths import at
from shunter.model.queues import ProvisioningRequestConfig
from shunter.model.workloads import Object

_CLASS = "autoscaling.x-k8s.io/provisioning-class-name"
_PARAMETER_PREFIX = "provreq.kueue.x-k8s.io/"
_SCHEDULING_KEYS = ("resources", "nodeSelector", "tolerations", "affinity", "resourceClaims")
_LONGEST_NAME = 253


class RequestedPods(NamedTuple):
    """One pod set of a ProvisioningRequest, and the roles that it stands for."""

    roles: tuple[str, ...]
    template: Object
    replicas: int


class Answer(Struct, frozen=True):
    """The state and the message of a check, with the other fields of its entry in the Workload."""

    state: str
    message: str
    fields: Object = {}


def limited_name(name: str) -> str:
    """Return the name, shortened with a hash if it is too long for an object."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9].rstrip('.-')}-{hashlib.blake2b(name.encode(), digest_size=4).hexdigest()}"


def pods_to_request(roles: list[RequestedPods], config: ProvisioningRequestConfig) -> list[RequestedPods]:
    """Return the roles that need nodes under this config, with those merged that its policy counts as the same."""
    merged: dict[object, RequestedPods] = {}
    for each in roles:
        spec = each.template["spec"]
        if config.managed_resources and not any(map(pod_requests(spec).get, config.managed_resources)):
            continue
        containers = (*mappings(spec.get("initContainers")), *mappings(spec.get("containers")))
        needs = [*map(spec.get, _SCHEDULING_KEYS), *(container.get("resources") for container in containers)]
        compared = {"": each.roles, "IdenticalPodTemplates": each.template}.get(config.merge_policy, needs)
        key = msgspec.json.encode(compared, order="sorted")
        first = merged.get(key, each._replace(roles=(), replicas=0))
        merged[key] = first._replace(roles=first.roles + each.roles, replicas=first.replicas + each.replicas)
    return list(merged.values())


def template_to_request(template: Object) -> Object:
    """Return the template with each limit as a missing request, since the API server does that only for real pods."""

    def defaulted(container: Object) -> Object:
        resources = container.get("resources") or {}
        requests = (resources.get("limits") or {}) | (resources.get("requests") or {})
        return container | {"resources": resources | {"requests": requests}}

    spec = template["spec"]
    lists = {key: list(map(defaulted, mappings(spec[key]))) for key in ("containers", "initContainers") if key in spec}
    return template | {"spec": spec | lists}


def request_spec(config: ProvisioningRequestConfig, counts: dict[str, int], annotations: dict[str, str]) -> Object:
    """Return a ProvisioningRequest's spec. `counts` is by PodTemplate, and `annotations` are the job's."""
    own = {
        key.removeprefix(_PARAMETER_PREFIX): value
        for key, value in annotations.items()
        if key.startswith(_PARAMETER_PREFIX)
    }
    return {
        "provisioningClassName": config.provisioning_class,
        "parameters": config.parameters | own,
        "podSets": [{"podTemplateRef": {"name": name}, "count": count} for name, count in counts.items()],
    }


def read_answer(
    request: Object, config: ProvisioningRequestConfig, roles: list[str], retries: int, has_started: bool
) -> Answer:
    """Return what the autoscaler's conditions on a request mean for its check, after so many `retries`."""
    name, said = request["metadata"]["name"], true_conditions(request)
    # A booking is only kept until the pods come, so its end means nothing to a job that has started.
    if failure := said.get("Failed") or (None if has_started else said.get("BookingExpired")):
        message = f"ProvisioningRequest {name} is {failure['type']}: {failure.get('message', '')}"
        if retries >= config.most_retries:
            return Answer(REJECTED, message)
        delay = min(config.first_backoff_seconds * 2 ** min(retries, 32), config.longest_backoff_seconds)
        return Answer(RETRY, message, {"requeueAfterSeconds": delay})
    if revoked := said.get("CapacityRevoked"):
        return Answer(
            REJECTED, f"the nodes of ProvisioningRequest {name} were taken back: {revoked.get('message', '')}"
        )
    progress = str(conditions_in(request.get("status")).get("Provisioned", {}).get("message") or "")
    if not (has_started or "Provisioned" in said):
        return Answer(PENDING, progress or f"the autoscaler has yet to answer ProvisioningRequest {name}")
    details = at(request, ("status", "provisioningClassDetails")) or {}
    update: Object = {"annotations": {CONSUMES: name, _CLASS: request["spec"]["provisioningClassName"]}}
    if selector := {label: details[key] for label, key in config.node_selector.items() if key in details}:
        update["nodeSelector"] = selector
    return Answer(READY, progress, {"podSetUpdates": [{"name": role, **update} for role in roles]})
