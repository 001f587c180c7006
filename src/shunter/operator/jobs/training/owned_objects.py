"""Makes and removes the objects that a job's pods need. It touches none that the job does not own."""

import asyncio
from collections.abc import Coroutine, Iterable

from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import ApiError
from shunter.kube.operator_options import VOLCANO_POD_GROUP
from shunter.kube.record import annotations_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import VOLUME_CLAIM
from shunter.manifests.katib.names import KEPT_FROM
from shunter.manifests.kubeflow.kind import Companion
from shunter.manifests.parsing.paths import with_value
from shunter.model.errors import ConflictError
from shunter.model.state import StepState
from shunter.model.workloads import ApiKind, Object
from shunter.operator.jobs.interface import TrackedJob
from shunter.operator.jobs.training.attempt import Attempt, is_owned

_AT_ONCE = 16


class NameTakenError(ConflictError):
    def __init__(self, kind: ApiKind, name: str) -> None:
        super().__init__(f"the {kind.kind} {name} exists and is not this job's; delete it, or rename the job")


async def run_concurrently(calls: Iterable[Coroutine[None, None, object]], *, until_error: bool = False) -> None:
    """Await the calls, a few at a time, and raise the first error once all have ended, so that none is still writing.

    With `until_error`, none is started after an error.
    """
    slots, errors = asyncio.Semaphore(_AT_ONCE), dict[int, Exception]()

    async def in_turn(index: int, call: Coroutine[None, None, object]) -> None:
        async with slots:
            try:
                if not (errors and until_error):
                    await call
            except Exception as error:
                errors[index] = error
            call.close()

    await asyncio.gather(*(in_turn(index, call) for index, call in enumerate(calls)))
    if errors:
        raise errors[min(errors)]


def with_owner(body: Object, tracked: TrackedJob) -> Object:
    """Return the object with the job's namespace, its uid label and an owner reference to it."""
    given, job = body["metadata"], tracked.manifest
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {key: job["metadata"][key] for key in ("name", "uid")}
    metadata = {
        "name": given["name"],
        "namespace": tracked.key.namespace,
        "labels": (given.get("labels") or {}) | {names.JOB_UID: tracked.job.uid},
        "annotations": given.get("annotations") or {},
        "ownerReferences": [owner | {"controller": True}],
    }
    return body | {"metadata": metadata}


async def ensure_object(api: Api, tracked: TrackedJob, attempt: Attempt, companion: Companion) -> bool:
    """Create or update an object that the job's pods need.

    Return False if another object has the name, and may be about to be deleted with an earlier job of this name.
    """
    kind, body = companion.kind, with_owner(companion.body, tracked)
    name = body["metadata"]["name"]
    written = attempt.companions.get((kind.kind, name))
    if written is not None and (companion.kept or written == body):
        return True
    if companion.retained:
        if not await api.get(kind, tracked.key.namespace, name):
            await api.create(kind, with_value(body, ("metadata", "ownerReferences"), None))
    elif companion.kept:
        if not await _create_once(api, tracked, kind, body):
            return False
    # Look before creating: if the existing object fills a ResourceQuota, a create fails on that, and not on the name.
    elif existing := await api.get(kind, tracked.key.namespace, name):
        await _update(api, tracked, kind, existing, body)
    else:
        await api.create(kind, body)
    attempt.companions[kind.kind, name] = body
    return True


async def delete_object(api: Api, tracked: TrackedJob, companion: Companion) -> None:
    """Delete one of the job's objects, if it exists and the job owns it."""
    namespace, name = tracked.key.namespace, companion.body["metadata"]["name"]
    if (existing := await api.get(companion.kind, namespace, name)) and is_owned(existing, tracked):
        await api.delete(companion.kind, namespace, name, uid=existing["metadata"]["uid"])


async def _check_unclaimed(api: Api, tracked: TrackedJob, name: str) -> None:
    """Raise NameTakenError if this volume claim was kept from a deleted job, whose files this job would overwrite."""
    claim, uid = await api.get(VOLUME_CLAIM, tracked.key.namespace, name), tracked.manifest["metadata"]["uid"]
    if claim and annotations_of(claim).get(KEPT_FROM, uid) != uid:
        raise NameTakenError(VOLUME_CLAIM, name)


async def _create_once(api: Api, tracked: TrackedJob, kind: ApiKind, body: Object) -> bool:
    """Create an object that outlives attempts, and note it in the memo.

    Return False if an object of that name exists already and may belong to an earlier job.
    """
    key = f"{kind.kind}/{body['metadata']['name']}"
    had = key in tracked.memo.kept
    if kind == VOLUME_CLAIM and not had:
        await _check_unclaimed(api, tracked, body["metadata"]["name"])
    try:
        await api.create(kind, body)
    except ApiError as error:
        if error.reason != "AlreadyExists" and not (had and "exceeded quota" in str(error)):
            raise
        if not had and all(step.state is StepState.PENDING for step in tracked.status.steps.values()):
            return False
    if not had:
        tracked.memo.kept.append(key)
    return True


async def _update(api: Api, tracked: TrackedJob, kind: ApiKind, existing: Object, body: Object) -> None:
    """Patch an existing object to hold all of `body`, or raise NameTakenError if it is not the job's."""
    namespace, name = tracked.key.namespace, body["metadata"]["name"]
    if not is_owned(existing, tracked) or "deletionTimestamp" in existing["metadata"]:
        raise NameTakenError(kind, name)
    if kind == VOLCANO_POD_GROUP and (queue := existing.get("spec", {}).get("queue")):
        # Volcano's webhook replaces the default queue with that of the namespace.
        body = body | {"spec": body["spec"] | {"queue": queue}}
    if not _covers(existing, body):
        metadata = body["metadata"] | {"uid": existing["metadata"]["uid"]}
        await api.patch(kind, namespace, name, body | {"metadata": metadata})


def _covers(existing: object, wanted: object) -> bool:
    """Tell whether `existing` has all that is wanted, whatever the server has added."""
    if isinstance(wanted, dict):
        existing = existing if isinstance(existing, dict) else {}
        return all(_covers(existing.get(key), each) for key, each in wanted.items())
    if isinstance(wanted, list):
        existing = existing if isinstance(existing, list) else []
        return len(existing) == len(wanted) and all(map(_covers, existing, wanted))
    return existing == wanted or not (existing or wanted)
