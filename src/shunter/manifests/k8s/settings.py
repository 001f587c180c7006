"""The annotations in which a client gives a job or a study its prerequisites, hooks and stall limits, as JSON."""

import contextlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from shunter.manifests.k8s import names
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.paths import at
from shunter.model.job import Hex32, StallLimits
from shunter.model.transitions import Prerequisite
from shunter.model.workloads import Object

HookKind = Literal["command", "webhook"]
STUDY_FRAMEWORK = "kubeflow.org/Experiment"
_Setting = TypeVar("_Setting")


class Reference(Struct, frozen=True, forbid_unknown_fields=True):
    """A job or a study of the same namespace that must be Complete first. `framework` is its GROUP/KIND."""

    framework: str
    name: Annotated[str, Meta(pattern=r"\A[a-z0-9][-a-z0-9.]{0,252}\Z")]
    uid: Hex32

    @property
    def prerequisite(self) -> Prerequisite:
        return Prerequisite(self.uid, self.name, is_study=self.framework == STUDY_FRAMEWORK)


class HookSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Which hooks there are, and how long each may take. What they do is known only to the pod's launcher."""

    kinds: tuple[HookKind, ...] = ()
    seconds: Annotated[float, Meta(gt=0, le=10**8)] = 1


_TYPES: dict[str, Any] = {names.AFTER: list[Reference], names.HOOKS: HookSettings, names.STALL_LIMITS: StallLimits}


def check_settings(annotations: Field) -> None:
    """Report each of these annotations that cannot be read."""
    for key, kind in _TYPES.items():
        if field := annotations.peek(key):
            try:
                msgspec.json.decode(field.text(), type=kind)
            except (msgspec.DecodeError, UnicodeEncodeError) as error:
                field.error(f"is not as `shunter run` writes it ({error}); remove it")


def encode(setting: object) -> str:
    return msgspec.json.encode(setting).decode()


def references_of(manifest: Object) -> list[Reference]:
    """Return the prerequisites that were not yet Complete when the job or the study was submitted."""
    return _decode(manifest, names.AFTER, list[Reference]())


def hooks_of(manifest: Object) -> HookSettings:
    return _decode(manifest, names.HOOKS, HookSettings())


def stall_limits_in(annotations: dict[str, str]) -> StallLimits | None:
    return _decode({"metadata": {"annotations": annotations}}, names.STALL_LIMITS, None)


def hook_pod_name(manifest: Object, kind: HookKind) -> str:
    """Return the name of the pod that calls this hook of a job or a study. It is fixed, so that none is made twice."""
    metadata = manifest["metadata"]
    return f"{metadata['name'][:45].rstrip('-.')}-{metadata['uid'][:8]}-{kind}"


def _decode(manifest: Object, key: str, default: _Setting) -> _Setting:
    """Return an annotation's value, or `default` if it is absent. `check_settings` has refused a bad one."""
    if text := at(manifest, ("metadata", "annotations", key)):
        with contextlib.suppress(msgspec.DecodeError, TypeError, UnicodeEncodeError):
            setting: _Setting = msgspec.json.decode(text, type=_TYPES[key])
            return setting
    return default
