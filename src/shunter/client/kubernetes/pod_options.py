"""Turns a request's volumes, Secrets, node selector and tolerations into parts of its pods, and checks them."""

import contextlib
import dataclasses
import zlib
from typing import TYPE_CHECKING

from shunter.client.jobs import RuntimeView
from shunter.client.request import NONE, JobRequest, Volume, parse_volume
from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError
from shunter.manifests.integrations.common import label_of
from shunter.manifests.k8s import checkpoints, names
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
    volumes, mounts = request.archive.volumes_and_mounts() if request.archive else ([], [])
    own = request.checkpoint_claim or ""
    volumes += [claim_volume(own, own)] if own else []
    for number, each in enumerate(_volumes(request)):
        host_path = {"name": f"shunter-volume-{number}", "hostPath": {"path": each.source}}
        volume = claim_volume(each.source, own) if each.is_claim else host_path
        volumes += [] if volume in volumes else [volume]
        mounts.append({"name": volume["name"], "mountPath": each.target, "readOnly": each.read_only})
    tolerations = list(map(parse_toleration, request.tolerations))
    return {
        "volumes": volumes,
        "containers": mounts and [{"name": NODE, "volumeMounts": mounts}],
        "nodeSelector": checked("--node-selector", dict(request.node_selector), read_labels),
        # A patch replaces the whole list.
        "tolerations": tolerations and [*runtime.tolerations, *tolerations],
    }


def claim_volume(claim: str, checkpoint_claim: str) -> Object:
    """Return the pod's volume for a claim. Each claim has one, since a kubelet may never start a pod that has two."""
    name = checkpoints.VOLUME if claim == checkpoint_claim else f"shunter-claim-{zlib.crc32(claim.encode()):08x}"
    return {"name": name, "persistentVolumeClaim": {"claimName": claim}}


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


def check_in_cluster(session: "Session", request: JobRequest) -> JobRequest:
    """Return the request with its checkpoint claim, which is the namespace's default unless it names one.

    Raise if its pods could never start for want of a claim, a Secret or the right to a host path. What the caller may
    not read is taken on trust.
    """
    volumes, listed = _volumes(request), session.list_if_allowed(VOLUME_CLAIM, session.namespace)
    claims = {each["metadata"]["name"]: each for each in listed or () if "deletionTimestamp" not in each["metadata"]}
    own = _default_claim(claims) if request.checkpoint_claim is None else request.checkpoint_claim
    own = "" if own in ("", NONE) else checked("--checkpoint-claim", own, read_name)
    used = list(dict.fromkeys(filter(None, [own, *(each.source for each in volumes if each.is_claim)])))
    if listed is not None and (missing := next((name for name in used if name not in claims), None)):
        raise NotFoundError(
            f"there is no PersistentVolumeClaim {missing!r} in namespace {session.namespace}"
            f"{did_you_mean(missing, claims)}; `kubectl get pvc` lists them"
        )
    for volume in volumes:
        if not volume.is_claim:
            _check_host_path(session, volume)
    for variable in secret_variables(request):
        _check_secret(session, **variable["valueFrom"]["secretKeyRef"])
    shared = [
        name
        for name in used
        if name in claims and any(mode.endswith("Many") for mode in claims[name]["spec"]["accessModes"])
    ]
    if own in claims and own not in shared and (request.nodes or 1) > 1:
        session.notify(f"the claim {own} is not ReadWriteMany, so the job can start only if all its pods get one node")
    return dataclasses.replace(request, checkpoint_claim=own, shared_claims=shared)


def _default_claim(claims: dict[str, Object]) -> str:
    """Return the name of the claim that is labelled as the namespace's default, or ""."""
    labelled = [name for name, each in claims.items() if label_of(each, names.DEFAULT_CLAIM) == "true"]
    if len(labelled) > 1:
        raise InvalidInputError(
            f"the claims {' and '.join(labelled)} all have the label {names.DEFAULT_CLAIM}; "
            "leave it on one, or choose with --checkpoint-claim"
        )
    return "".join(labelled)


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


def _check_host_path(session: "Session", volume: Volume) -> None:
    """Raise if the namespace's Pod Security level forbids host paths, as a dry run of a pod shows."""
    spec = {
        "containers": [{"name": NODE, "image": "none"}],
        "volumes": [{"name": "probe", "hostPath": {"path": volume.source}}],
    }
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
