"""Reads and resets the entries of a Workload's `status.admissionChecks`, which check controllers write."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shunter.manifests.k8s.meta import read_annotations, read_labels, read_tolerations
from shunter.manifests.k8s.times import format_time
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import at
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.transitions import PodSetUpdate
from shunter.model.workloads import Object

PENDING, READY, RETRY, REJECTED = STATES = "Pending", "Ready", "Retry", "Rejected"
CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"
"""The annotation by which a pod claims the nodes of a ProvisioningRequest."""
_LEAST_RETRY_SECONDS = 1
"""A controller that says Retry at once every time must not keep the operator busy."""
_LONGEST_MESSAGE = 1000
_LARGEST_UPDATES_BYTES = 16 * 2**10
"""The updates are kept in the job's record, whose size is limited."""


class CheckFailure(NamedTuple):
    """Why a job loses its quota, and after how many seconds it queues again. With None it is suspended."""

    message: str
    retry_seconds: float | None


def check_state(name: str, state: str, message: str, now: float, **fields: object) -> Object:
    """Return one entry of `status.admissionChecks`."""
    return {"name": name, "state": state, "message": message, "lastTransitionTime": format_time(now), **fields}


def retry_count(entry: Object) -> int:
    count = entry.get("retryCount")
    return count if isinstance(count, int) else 0


def reset(entry: Object, now: float) -> Object:
    """Return the entry as it must be once the job has lost its quota: Pending, and with a Retry counted."""
    state = entry.get("state")
    count = 0 if state == REJECTED else retry_count(entry) + (state == RETRY)
    message = f"Reset to Pending after eviction. Previously: {state}"
    return check_state(entry["name"], PENDING, message, now, **({"retryCount": count} if count else {}))


def describe_check(entry: Object) -> str:
    """Return words such as `admission check budget is Pending: no answer yet`."""
    message = str(entry.get("message") or "")[:_LONGEST_MESSAGE]
    verb = "answered" if entry.get("state") in (RETRY, REJECTED) else "is"
    return f"admission check {entry['name']} {verb} {entry.get('state')}" + (f": {message}" if message else "")


def failure_among(entries: Iterable[Object]) -> CheckFailure | None:
    """Return what the checks' states ask for, if any is Rejected or Retry. Of several delays the longest holds."""
    failures = []
    for entry in entries:
        if entry.get("state") == REJECTED:
            return CheckFailure(describe_check(entry), None)
        if entry.get("state") == RETRY:
            delay = entry.get("requeueAfterSeconds")
            failures.append((max(delay if isinstance(delay, int) else 0, _LEAST_RETRY_SECONDS), describe_check(entry)))
    return CheckFailure(*max(failures)[::-1]) if failures else None


def read_updates(entries: Iterable[Object], templates: Mapping[str, Object]) -> dict[str, PodSetUpdate]:
    """Return what the checks add to the pods of each role, given the roles' templates.

    Raise ManifestError if an update is invalid, or contradicts a template or another check.
    """
    updates: dict[str, PodSetUpdate] = {}

    def read(root: Field) -> None:
        for field in root["podSetUpdates"].items():
            if (role := field["name"].required().choice(*templates)) == field["name"].value:
                updates[role] = _add_update(updates.get(role, PodSetUpdate()), field, templates[role])
        if len(msgspec.json.encode(updates)) > _LARGEST_UPDATES_BYTES:
            root["podSetUpdates"].error(f"must take at most {_LARGEST_UPDATES_BYTES >> 10} KiB")

    for entry in entries:
        try:
            read_object({"kind": "AdmissionCheck", "metadata": {"name": entry["name"]}, **entry}, read)
        except ManifestError as error:
            raise ManifestError([f"admission check {entry['name']} is Ready, but {error.problems[0]}"]) from None
    return updates


def _add_update(update: PodSetUpdate, field: Field, template: Object) -> PodSetUpdate:
    """Return the update with one more entry of `podSetUpdates` added, and report the values that contradict."""

    def merged(part: str, key: str, earlier: dict[str, str]) -> dict[str, str]:
        added = read_annotations(field[key]) if key == "annotations" else read_labels(field[key])
        present = (at(template, (part, key)) or {}) | earlier
        for name, value in added.items():
            if present.get(name, value) != value:
                field[key].peek(name).error(f"is {value!r}, and the pods have {present[name]!r} already")
        return earlier | added

    update = PodSetUpdate(
        merged("metadata", "labels", update.labels),
        merged("metadata", "annotations", update.annotations),
        merged("spec", "nodeSelector", update.node_selector),
        update.tolerations + read_tolerations(field["tolerations"], of_pod=True),
    )
    return replace(update, provisioned=CONSUMES in update.annotations)
