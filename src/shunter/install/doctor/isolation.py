"""Finds out, by dry runs, what a namespace lets its users do to the nodes and to other people.

Dry runs see every source of rules: a namespace's label, the cluster's default level, and policy engines.
"""

from typing import NamedTuple

from shunter.kube.api.client import BlockingApi
from shunter.kube.api.errors import ApiError
from shunter.kube.api.requests import path_of
from shunter.manifests.k8s.kinds import POD, SERVICE
from shunter.model.workloads import ApiKind, Object

_CONTAINER = {"name": "probe", "image": "none"}
_CONFINED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_HARMLESS: dict[ApiKind, Object] = {
    POD: {"containers": [_CONTAINER | {"securityContext": _CONFINED}]},
    SERVICE: {"ports": [{"port": 80}]},
}
"""For each kind, a spec that even the level `restricted` allows."""


class Probe(NamedTuple):
    """One thing that a namespace should refuse."""

    action: str
    kind: ApiKind
    fields: Object
    """What it changes in the harmless spec of its kind."""


ROOT_ON_NODE = (
    Probe("mount a host path", POD, {"volumes": [{"name": "probe", "hostPath": {"path": "/probe"}}]}),
    Probe("run a privileged container", POD, {"containers": [_CONTAINER | {"securityContext": {"privileged": True}}]}),
)
"""Ways to become root on a node, which Pod Security's level `baseline` refuses."""
BEYOND_BASELINE = (
    Probe("mount any NFS folder", POD, {"volumes": [{"name": "probe", "nfs": {"server": "localhost", "path": "/"}}]}),
    Probe("take a system priority", POD, {"priorityClassName": "system-node-critical"}),
    Probe("take over an IP address", SERVICE, {"externalIPs": ["192.0.2.1"]}),
    Probe("open a port on the nodes", SERVICE, {"type": "NodePort"}),
)
"""Ways to get at other people's files, jobs and traffic, which `baseline` allows."""


def allowed_actions(api: BlockingApi, namespace: str, probes: tuple[Probe, ...]) -> list[str]:
    """Return the action of each probe that the namespace admits.

    Raise ApiError if it refuses even a harmless object, since the refusal of a probe would then prove nothing.
    """

    def dry_run(kind: ApiKind, fields: Object) -> None:
        manifest = {"metadata": {"generateName": "doctor-"}, "spec": _HARMLESS[kind] | fields}
        api.request("POST", path_of(kind, namespace), {"dryRun": "All"}, manifest)

    for kind in dict.fromkeys(probe.kind for probe in probes):
        dry_run(kind, {})
    allowed = []
    for probe in probes:
        try:
            dry_run(probe.kind, probe.fields)
            allowed.append(probe.action)
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
    return allowed
