"""Hands the queue label of a Deployment, a StatefulSet or a LeaderWorkerSet down to its pods, which are queued."""

from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import DEPLOYMENT, LEADER_WORKER_SET, STATEFUL_SET
from shunter.manifests.k8s.requests import pod_requests
from shunter.manifests.parsing.paths import Path, at, with_value
from shunter.model.workloads import Object

SERVING_KINDS = (DEPLOYMENT, STATEFUL_SET, LEADER_WORKER_SET)
LWS_PREFIX = "leaderworkerset.sigs.k8s.io/"
_LWS_TEMPLATES: tuple[Path, ...] = tuple(
    ("spec", "leaderWorkerTemplate", key) for key in ("leaderTemplate", "workerTemplate")
)


def is_serving(manifest: Object) -> bool:
    """Tell whether the object is of one of `SERVING_KINDS`."""
    return any(
        (each.api_version, each.kind) == (manifest.get("apiVersion"), manifest.get("kind")) for each in SERVING_KINDS
    )


def hand_down(old: Object | None, new: Object) -> Object:
    """Return the object with its queue and priority class on its pod templates, and a mark of how the pods are grouped.

    A template that its user has labelled is left alone, and its pods are queued one by one.
    """
    kind, queue = new["kind"], label_of(new, names.QUEUE)
    for path in _LWS_TEMPLATES if kind == LEADER_WORKER_SET.kind else [("spec", "template")]:
        template = at(new, path)
        if not template or (label_of(template, names.QUEUE) and not annotation_of(template, names.QUEUED_BY)):
            continue
        for key in (names.QUEUE, names.PRIORITY_CLASS):
            if label_of(new, key) or label_of(old or {}, key):
                template = with_value(template, ("metadata", "labels", key), (queue and label_of(new, key)) or None)
        new = with_value(
            new, path, with_value(template, ("metadata", "annotations", names.QUEUED_BY), kind if queue else None)
        )
    return new


def check_serving(manifest: Object) -> list[str]:
    """Return why a labelled object of one of these kinds could not be queued, with one line for each field."""
    is_set, problems = manifest["kind"] == LEADER_WORKER_SET.kind, []
    for path in _LWS_TEMPLATES if is_set else [("spec", "template")]:
        template = at(manifest, path)
        if label_of(template, names.QUEUE) not in ("", label_of(manifest, names.QUEUE)):
            problems.append(
                f"{'.'.join(map(str, path))}.metadata.labels[{names.QUEUE}]: names another queue; remove it"
            )
    if label_of(manifest, key := "kueue.x-k8s.io/max-exec-time-seconds"):
        problems.append(f"metadata.labels[{key}]: a {manifest['kind']} makes its pods again, so it has no time limit")
    if is_set and at(manifest, ("spec", "leaderWorkerTemplate", "size")) not in (None, 1):
        cause = "the workers would not exist until their leader had started, and a group is queued whole"
        if at(manifest, ("spec", "startupPolicy")) == "LeaderReady":
            problems.append(f"spec.startupPolicy: with LeaderReady {cause}; use LeaderCreated")
        if annotation_of(manifest, key := f"{LWS_PREFIX}exclusive-topology"):
            problems.append(f"metadata.annotations[{key}]: {cause}; use kueue.x-k8s.io/podset-required-topology")
    return problems


def check_serving_update(old: Object, new: Object) -> list[str]:
    """Return the changes to a StatefulSet that would leave its pods half in one job and half in another."""
    if new["kind"] != STATEFUL_SET.kind or not at(old, ("status", "readyReplicas")):
        return []
    if label_of(old, names.QUEUE) != label_of(new, names.QUEUE):
        return [f"metadata.labels[{names.QUEUE}]: cannot change while its pods run; scale it to 0 first"]
    was, now = (pod_requests(each["spec"]["template"]["spec"]) for each in (old, new))
    if was != now and at(new, ("spec", "updateStrategy", "rollingUpdate", "partition")):
        return [
            "spec.updateStrategy.rollingUpdate.partition: all the pods of a queued set must ask for the same resources"
        ]
    return []
