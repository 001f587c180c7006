"""Turns a request's volumes, Secrets, node selector and tolerations into parts of its pods, and checks them."""

import contextlib
from typing import TYPE_CHECKING

from shunter.client.jobs import RuntimeView
from shunter.client.request import JobRequest, Volume, parse_volume
from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError
from shunter.manifests.k8s.flags import checked, parse_toleration
from shunter.manifests.k8s.kinds import POD, SECRET, VOLUME_CLAIM
from shunter.manifests.k8s.meta import read_labels, read_name
from shunter.manifests.kubeflow.trainjob.names import NODE
from shunter.model.errors import InvalidInputError, NotFoundError, did_you_mean
from shunter.model.workloads import Object

if TYPE_CHECKING:
    from shunter.client.kubernetes.session import Session


def pod_spec_patch(request: JobRequest, runtime: RuntimeView) -> Object:
    """Return what the request adds to the spec of each trainer's pod. A field that it leaves alone is empty."""
    volumes = {f"shunter-volume-{number}": each for number, each in enumerate(_volumes(request))}
    mounts = [{"name": name, "mountPath": each.target, "readOnly": each.read_only} for name, each in volumes.items()]
    tolerations = list(map(parse_toleration, request.tolerations))
    return {
        "volumes": [{"name": name} | _source(each) for name, each in volumes.items()],
        "containers": mounts and [{"name": NODE, "volumeMounts": mounts}],
        "nodeSelector": checked("--node-selector", dict(request.node_selector), read_labels),
        # A patch replaces the whole list.
        "tolerations": tolerations and [*runtime.tolerations, *tolerations],
    }


def secret_variables(request: JobRequest) -> list[Object]:
    """Return the variables whose values come from the namespace's Secrets."""
    variables = []
    for variable, reference in request.secret_env.items():
        name, _, key = reference.partition(":")
        if variable in request.env:
            raise InvalidInputError(f"{variable} is given both a value and a Secret; leave one out")
        source = {"name": checked("--env-secret", name, read_name), "key": key or variable}
        variables.append({"name": variable, "valueFrom": {"secretKeyRef": source}})
    return variables


def check_in_cluster(session: "Session", request: JobRequest) -> None:
    """Raise if the job's pods could never start for want of a claim, a Secret or the right to a host path.

    What the caller may not read is taken on trust.
    """
    for volume in _volumes(request):
        if volume.is_claim:
            _check_claim(session, volume.source)
        else:
            _check_host_path(session, volume)
    for variable in secret_variables(request):
        _check_secret(session, **variable["valueFrom"]["secretKeyRef"])


def _volumes(request: JobRequest) -> list[Volume]:
    volumes = list(map(parse_volume, request.volumes))
    for volume in volumes:
        if volume.is_claim:
            checked("--volume", volume.source, read_name)
        elif not volume.source.startswith("/"):
            raise InvalidInputError(
                f"--volume: a cluster cannot see your {volume.source}; write claim:NAME:{volume.target} for a "
                "PersistentVolumeClaim, or give an absolute path of the nodes"
            )
        if [each.target for each in volumes].count(volume.target) > 1:
            raise InvalidInputError(f"--volume: two volumes are to be mounted at {volume.target}")
    return volumes


def _source(volume: Volume) -> Object:
    if volume.is_claim:
        return {"persistentVolumeClaim": {"claimName": volume.source}}
    return {"hostPath": {"path": volume.source}}


def _check_claim(session: "Session", name: str) -> None:
    claims = session.list_if_allowed(VOLUME_CLAIM, session.namespace)
    if claims is not None and name not in (known := [each["metadata"]["name"] for each in claims]):
        raise NotFoundError(
            f"there is no PersistentVolumeClaim {name!r} in namespace {session.namespace}{did_you_mean(name, known)}; "
            "`kubectl get pvc` lists them"
        )


def _check_host_path(session: "Session", volume: Volume) -> None:
    """Raise if the namespace's Pod Security level forbids host paths, as a dry run of a pod shows."""
    spec = {"containers": [{"name": NODE, "image": "none"}], "volumes": [{"name": "probe"} | _source(volume)]}
    pod = {"metadata": {"generateName": "shunter-"}, "spec": spec}
    try:
        session.api.request("POST", requests.path_of(POD, session.namespace), {"dryRun": "All"}, pod)
    except ApiError as error:
        if "violates PodSecurity" in str(error) and "hostPath" in str(error):
            raise InvalidInputError(
                f"the Pod Security level of namespace {session.namespace} forbids the host path {volume.source}; "
                f"put the files on a PersistentVolumeClaim, and write claim:NAME:{volume.target}"
            ) from None


def _check_secret(session: "Session", name: str, key: str) -> None:
    with contextlib.suppress(ApiError):
        secret = session.api.get(SECRET, session.namespace, name)
        if secret is None:
            raise NotFoundError(
                f"there is no Secret {name!r} in namespace {session.namespace}; `kubectl create secret` makes one"
            )
        if key not in (keys := secret.get("data") or {}):
            raise NotFoundError(
                f"the Secret {name} has no key {key!r}; write {name}:KEY, with one of {', '.join(keys)}"
            )
