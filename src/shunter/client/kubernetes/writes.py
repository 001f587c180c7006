"""The writes that jobs and studies share on a cluster.

They are created with their credentials in a Secret, changed through annotations that the operator acts on, and parted
from their volume claims before they are deleted.
"""

import base64
import contextlib
import os
from collections.abc import Iterator

from shunter.client.kubernetes.session import Session, explain_refusal
from shunter.injob import variables
from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError
from shunter.kube.record import KEPT, JobRecord, read_record
from shunter.manifests.integrations.common import annotation_of
from shunter.manifests.k8s.credentials import is_credential
from shunter.manifests.k8s.kinds import SECRET, VOLUME_CLAIM
from shunter.manifests.k8s.names import CANCEL
from shunter.manifests.katib.names import KEPT_FROM, claim_name
from shunter.manifests.parsing.paths import at
from shunter.model.errors import ConflictError, ForbiddenError, NotFoundError, UnavailableError, did_you_mean
from shunter.model.workloads import ApiKind, Object

OPERATOR_SECONDS = 30
"""How long the operator has to act on an annotation. A new leader takes over in less."""
BEFORE_DELETING_SECONDS = 3
"""How long a delete waits for the operator to act on the cancel that comes first."""
_PRIORITY_CLASS = ApiKind("kueue.x-k8s.io", "v1beta2", "WorkloadPriorityClass", "workloadpriorityclasses", False)
_HOOKS = dict.fromkeys((variables.ON_END, variables.WEBHOOK), "its hooks")
CREDENTIALS_PREFIX = "shunter-credentials-"
OWNING_KINDS = ("Experiment", "TrainJob")


def missing_crd_message(kind: ApiKind) -> str:
    return f"the cluster has no {kind.kind}s; `shunter install` prints what it needs"


@contextlib.contextmanager
def creating(session: Session, kind: ApiKind, manifest: Object, job_spec: Object) -> Iterator[Object]:
    """Create a job or an Experiment, with the credentials in `job_spec` moved to a Secret that it owns, and yield it.

    `job_spec` is the TrainJob's spec inside `manifest`, and is changed in place. The owner is made before its Secrets,
    so that a client that dies halfway leaves none behind. That order is safe, since a kubelet waits for a Secret that
    its pod needs. If the Secret cannot be made, or the block raises, the owner is deleted again.
    """
    # The name is random, since the Secret of a deleted job of the same name may still be there.
    name = CREDENTIALS_PREFIX + os.urandom(8).hex()
    data = _take_credentials(job_spec, name)
    secret: Object = {"apiVersion": "v1", "kind": SECRET.kind, "metadata": {"name": name}, "data": data}
    if data:
        _create_secret(session, secret, {"dryRun": "All"})
    owner = reference_to(created := _post(session, kind, manifest))
    try:
        if data:
            _create_secret(session, secret | {"metadata": {"name": name, "ownerReferences": [owner]}}, None)
        yield created
    except BaseException:
        with contextlib.suppress(ApiError):
            session.api.delete(kind, session.namespace, owner["name"], uid=owner["uid"])
        raise


def reference_to(owner: Object) -> Object:
    """Return the owner reference with which an object is deleted together with this one."""
    return {key: owner[key] for key in ("apiVersion", "kind")} | {
        key: owner["metadata"][key] for key in ("name", "uid")
    }


def annotate(
    session: Session,
    kind: ApiKind,
    manifest: Object,
    annotations: dict[str, str | None],
    rest: Object | None,
    *,
    subject: str,
) -> Object:
    """Set annotations on an object, and merge `rest` in the same write. `subject` names it in an error.

    The patch carries the uid, so that it cannot reach another object that has taken the name.
    """
    own = manifest["metadata"]
    rest = rest or {}
    change = rest | {"metadata": rest.get("metadata", {}) | {"uid": own["uid"], "annotations": annotations}}
    try:
        return session.api.patch(kind, own["namespace"], own["name"], change)
    except ApiError as error:
        if error.status == 404 or "metadata.uid" in str(error):
            raise NotFoundError(f"{subject} was deleted") from None
        raise explain_refusal(error) from None


def check_priority_class(session: Session, name: str) -> None:
    """Raise if the cluster has no WorkloadPriorityClass of this name. It is taken on trust if they cannot be listed."""
    classes = session.list_if_allowed(_PRIORITY_CLASS)
    if classes is not None and name not in (known := [each["metadata"]["name"] for each in classes]):
        raise NotFoundError(
            f"there is no WorkloadPriorityClass {name!r}{did_you_mean(name, known)}; give a number instead"
        )


def cancel_annotation(manifest: Object, force: bool) -> dict[str, str | None]:
    """Return the annotation that cancels a job or a study. A cancel that was forced before stays forced."""
    return {CANCEL: "force" if force or annotation_of(manifest, CANCEL) == "force" else "true"}


def _post(session: Session, kind: ApiKind, manifest: Object) -> Object:
    """Create the object, and turn the server's refusal into an error for the user."""
    name, is_study = manifest["metadata"]["name"], kind.kind == "Experiment"
    # Strict, or an older CRD would drop in silence what it does not know.
    query = None if is_study else {"fieldValidation": "Strict"}
    try:
        return session.api.request("POST", requests.path_of(kind, session.namespace), query, manifest)
    except ApiError as error:
        if error.reason == "AlreadyExists":
            noun, extend = ("study", f"`shunter extend {name}` or ") if is_study else ("job", "")
            fix = f"choose another name, or run {extend}`shunter delete {name}`"
            raise ConflictError(f"a {noun} named {name!r} already exists; {fix}") from None
        if error.status == 404 and "namespace" not in str(error):
            raise UnavailableError(missing_crd_message(kind)) from None
        raise explain_refusal(error) from None


def _take_credentials(job_spec: Object, secret_name: str) -> dict[str, str]:
    """Point each variable that holds a credential at the Secret, and return the Secret's data."""
    data = {}
    for part, section in {"trainer": job_spec.get("trainer", {}), **job_spec.get("initializer", {})}.items():
        for index, variable in enumerate(section.get("env", ())):
            name, value = variable.get("name", ""), str(variable.get("value", ""))
            # A `$` that is not doubled is for the kubelet or a study to fill in, which neither does in a Secret.
            if is_credential(name, value) and "$" not in value.replace("$$", ""):
                key = f"{part}.{name}"
                data[key] = base64.b64encode(value.replace("$$", "$").encode()).decode()
                section["env"][index] = {"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name, "key": key}}}
    return data


def _create_secret(session: Session, secret: Object, query: requests.Query | None) -> None:
    try:
        session.api.request("POST", requests.path_of(SECRET, session.namespace), query, secret)
    except ApiError as error:
        names = ", ".join(
            dict.fromkeys(_HOOKS.get(name, name) for _, _, name in (key.partition(".") for key in secret["data"]))
        )
        raise ApiError(f"cannot keep {names} in a Secret: {error}", error.status, error.reason) from None


def keep_claims(session: Session, owner: Object) -> None:
    """Detach the volume claims of an Experiment or a job from it, since Kubernetes would delete them with it.

    The user is told where the files are kept. This covers the checkpoints of a PBT study, and the claims of a job that
    got past its initializers.
    """
    if at(owner, ("spec", "algorithm", "algorithmName")) == "pbt":
        _orphan_claim(session, owner, claim_name(owner["metadata"]["name"]), "study", "checkpoints")
    elif (record := read_record(owner)) and not _only_ran_initializers(record):
        for kind, _, name in (each.partition("/") for each in record.memo.get(KEPT, ())):
            if kind == VOLUME_CLAIM.kind:
                _orphan_claim(session, owner, name, "job", "files")


def _only_ran_initializers(record: JobRecord) -> bool:
    """Tell whether the job's only attempt started only its initializers, so that it has written nothing itself."""
    status, awaited = record.status(), {name for role in record.job.roles for name in role.after}
    launched = {step.rpartition("-")[0] for step in status.steps}
    return status.attempt == 1 and bool(launched) and launched <= awaited


def _orphan_claim(session: Session, manifest: Object, name: str, noun: str, contents: str) -> None:
    """Remove `manifest` from the owners of the claim `name`, and tell the user where the files are kept.

    `noun` and `contents` are words for the messages, such as "study" and "checkpoints".
    """
    namespace, owner_name, uid = (manifest["metadata"][key] for key in ("namespace", "name", "uid"))
    try:
        claim = session.api.get(VOLUME_CLAIM, namespace, name)
        owners = at(claim, ("metadata", "ownerReferences")) or []
        others = [owner for owner in owners if owner["uid"] != uid]
        if others == owners:
            return
        change = {"metadata": {"ownerReferences": others, "annotations": {KEPT_FROM: uid}}}
        session.api.patch(VOLUME_CLAIM, namespace, name, change)
    except ApiError as error:
        if error.status != 403:
            raise
        raise ForbiddenError(
            f"{noun} {owner_name} was not deleted, since keeping its {contents} takes the rights to get and patch the "
            f"claim {name}; ask for those, or add --checkpoints to remove the {contents} too"
        ) from None
    command = f"kubectl -n {namespace} delete pvc {name}"
    session.notify(f"the {contents} of {owner_name} are kept in the claim {name}; `{command}` removes them")
