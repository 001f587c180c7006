"""Reads the metadata that every kind of job has: its name, queue, priority, retries and trace."""

import hashlib
import re
from typing import Any

from msgspec.structs import replace

from shunter.manifests.k8s import names
from shunter.manifests.k8s.meta import METADATA_KEYS, read_annotations, read_labels, read_name, read_namespace_name
from shunter.manifests.k8s.settings import check_settings, stall_limits_in
from shunter.manifests.k8s.topology import check_groups
from shunter.manifests.parsing.fields import INT32, Field, near_miss
from shunter.model.job import DEFAULT_PRIORITY_CLASS, DEFAULT_QUEUE, MOST_REPLICAS, Job, Role, TraceContext
from shunter.model.workloads import ApiKind

_LABELS = (names.QUEUE, names.PRIORITY_CLASS, names.MAX_EXEC_TIME)
_SETTINGS = (names.TRACEPARENT, names.TRACESTATE, names.TITLE, names.PRIORITY, names.RETRIES, names.AUTOSCALED)
_COMMANDS = (names.SUSPEND, names.CANCEL, names.ASKED)
_LEFT_OUT = (names.RECORD, "kubectl.kubernetes.io/last-applied-configuration", *_COMMANDS)
"""These annotations are not copied into the model's Job, since they change while the job stays the same."""
_KNOWN_KEYS = frozenset(value for key, value in vars(names).items() if key.isupper() and isinstance(value, str))
_KUEUE = "kueue.x-k8s.io/"
_UNSUPPORTED = tuple(_KUEUE + name for name in ("prebuilt-workload-name", "elastic-job", "admission-gated-by"))
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_GENERATED_SUFFIX = "xxxxx"
_LONGEST_PREFIX = 58


def read_job(root: Field, api: ApiKind, namespace: str, roles: tuple[Role, ...], **job_fields: Any) -> Job:
    """Build a Job from an object's metadata, its roles, and the `job_fields` that its kind's spec gave.

    Shunter's annotations override `job_fields`, except that the shorter time limit holds. A name that the server has
    yet to generate ends in `xxxxx`, and a uid that it has yet to give is derived from the name.
    """
    root.ignore("apiVersion", "kind", "status")
    metadata = root["metadata"]
    metadata.allow(METADATA_KEYS)
    name, namespace = _read_name(metadata), read_namespace_name(metadata["namespace"], namespace)
    uid = metadata["uid"].text().replace("-", "")
    if not re.fullmatch(r"[0-9a-f]{32}", uid):
        uid = hashlib.blake2b(ascii((api.framework, namespace, name, uid)).encode(), digest_size=16).hexdigest()
    labels, annotations = read_labels(metadata["labels"]), read_annotations(metadata["annotations"])
    _warn_of_ignored_keys(metadata, labels, annotations)
    if (count := sum(role.replicas for role in roles)) > MOST_REPLICAS:
        root["spec"].error(f"asks for {count} pods, and a job may have {MOST_REPLICAS}")

    check_groups(root, roles)

    label, annotation = metadata["labels"].peek, metadata["annotations"].peek
    asked: dict[str, Any] = {"runtime": "", "priority_class": DEFAULT_PRIORITY_CLASS} | job_fields
    if names.PRIORITY in annotations:
        asked |= {"priority": _read_integer_text(annotation(names.PRIORITY), -INT32 - 1), "priority_class": ""}
    if labels.get(names.PRIORITY_CLASS):
        asked["priority_class"] = labels[names.PRIORITY_CLASS]
    if names.RETRIES in annotations:
        asked["retries"] = _read_integer_text(annotation(names.RETRIES), 0)
    if names.MAX_EXEC_TIME in labels:
        limit = _read_integer_text(label(names.MAX_EXEC_TIME), 1)
        asked["timeout_seconds"] = min(limit, asked.get("timeout_seconds") or limit)
    check_settings(metadata["annotations"])
    if stalls := stall_limits_in(annotations):
        asked["stalls"] = stalls
    if names.TITLE in annotations:
        asked["title"] = annotations[names.TITLE]
    if names.AUTOSCALED in annotations and annotation(names.AUTOSCALED).choice("false", "true") == "true":
        roles = tuple(replace(role, placed=False) for role in roles)
    own: dict[str, Any] = {
        "uid": uid,
        "name": name,
        "namespace": namespace,
        "framework": api.framework,
        "roles": roles,
        "queue": labels.get(names.QUEUE) or DEFAULT_QUEUE,
        "labels": labels,
        "annotations": {key: value for key, value in annotations.items() if key not in _LEFT_OUT},
        "trace": _read_trace(metadata["annotations"], annotations) or TraceContext(uid),
    }
    return Job(**(own | asked))


def generated_name(prefix: str) -> str:
    """Return a stand-in for the name that a server will make from this `generateName`. It has the same length."""
    return prefix[:_LONGEST_PREFIX] + _GENERATED_SUFFIX


def _read_name(metadata: Field) -> str:
    """Return the object's name, or a stand-in for the one that its `generateName` will give."""
    if metadata["name"].value not in (None, ""):
        return read_name(metadata["name"])
    if prefix := metadata["generateName"].text():
        return generated_name(prefix)
    metadata["name"].error("is required")
    return ""


def _read_integer_text(field: Field, least: int) -> int:
    """Read a whole number from a label or an annotation, which is always text. A bad value gives `least`."""
    text = str(field.value).strip()
    if re.fullmatch(r"[+-]?[0-9]{1,10}", text) and least <= int(text) <= INT32:
        return int(text)
    if isinstance(field.value, str):
        field.error(f"must be a whole number from {least} to {INT32}, not {field.shown}")
    return least


def _read_trace(field: Field, annotations: dict[str, str]) -> TraceContext | None:
    """Return the trace that the annotations tell the job to join, or None if they name no valid one."""
    if names.TRACEPARENT not in annotations:
        return None
    match = _TRACEPARENT.fullmatch(annotations[names.TRACEPARENT].strip())
    if match is None:
        field.peek(names.TRACEPARENT).warn("ignored: it is not a W3C traceparent, so the job starts a trace of its own")
        return None
    state = annotations.get(names.TRACESTATE, "")
    return TraceContext(match[1], match[2], bool(int(match[3], 16) & 1), state if state.isprintable() else "")


def _warn_of_ignored_keys(metadata: Field, labels: dict[str, str], annotations: dict[str, str]) -> None:
    """Warn of labels and annotations of Shunter's or Kueue's that are misplaced, misspelt or unsupported.

    They are not errors, since a newer client may have written them on a job that is already running.
    """
    for part, keys, supported, other, misplaced in (
        ("labels", labels, _LABELS, "annotations", (*_SETTINGS, *_COMMANDS)),
        ("annotations", annotations, (*_SETTINGS, *_COMMANDS), "labels", _LABELS),
    ):
        for key in keys:
            if key in misplaced:
                metadata[part].peek(key).warn(f"ignored: it belongs under metadata.{other}")
            elif key in _UNSUPPORTED:
                metadata[part].peek(key).warn("ignored: a job has one Workload, which Shunter makes from the job")
            elif key.startswith(("shunter/", _KUEUE)) and key not in _KNOWN_KEYS:
                prefix, _, name = key.partition("/")
                hint = near_miss(name, tuple(each.partition("/")[2] for each in supported if each.startswith(prefix)))
                if hint or prefix == "shunter":
                    metadata[part].peek(key).warn(f"ignored: unknown {part[:-1]}{hint}")
