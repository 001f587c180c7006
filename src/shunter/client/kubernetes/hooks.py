"""Reads how the hooks of a job or a study went, from the pods in which the operator called them."""

import contextlib
import time

from shunter.client.kubernetes.podlog import PodLog
from shunter.client.kubernetes.session import Session
from shunter.kube.api.errors import ApiError
from shunter.kube.pods.cache import has_ended
from shunter.kube.pods.status import exit_code_of, phase_of, waiting_reason
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.settings import HookKind, hook_pod_name, hooks_of
from shunter.model.state import EXIT_TIMED_OUT
from shunter.model.views import HookView
from shunter.model.workloads import Object

_OUTPUT_LINES = 50
_OUTPUT_BYTES = 4096
_OPERATOR_SECONDS = 10
"""How long the operator has to make a hook's pod."""
_START_SECONDS = 60


def hook_views(session: Session, manifest: Object, were_called: bool) -> list[HookView]:
    """Return the state and the last output of each hook. `were_called` is what the operator has recorded."""
    return [_view(session, manifest, kind, were_called) for kind in hooks_of(manifest).kinds]


def wait_for_hooks(session: Session, manifest: Object, were_called: bool) -> None:
    """Wait for the hooks of an object that has ended, since deleting it deletes their pods."""
    hooks, began = hooks_of(manifest), time.monotonic()
    for kind in hooks.kinds:
        name = hook_pod_name(manifest, kind)
        with contextlib.suppress(ApiError):
            while (waited := time.monotonic() - began) < hooks.seconds + _START_SECONDS:
                pod = _look_for_end(session, name)
                if has_ended(pod) if pod else (were_called or waited > _OPERATOR_SECONDS):
                    break
                if pod and (reason := waiting_reason(pod)):
                    session.notify(f"its {kind} will not be called, since {reason.message}")
                    break


def _look_for_end(session: Session, name: str) -> Object | None:
    """Watch a pod for a second or until it has ended, and return it, or None if there is none."""
    pod = None
    for pods in session.watch(POD, session.namespace, 1, field_selector=f"metadata.name={name}"):
        if (pod := pods.get(name)) and has_ended(pod):
            break
    return pod


def _view(session: Session, manifest: Object, kind: HookKind, were_called: bool) -> HookView:
    pod = session.api.get(POD, session.namespace, hook_pod_name(manifest, kind))
    if pod is None:
        gone = "its pod was refused or has been deleted, so its outcome is not known"
        return HookView(kind, "Failed", gone, "") if were_called else HookView(kind, "Waiting", "", "")
    output = PodLog(session.api, pod, kind, 1).read_tail(_OUTPUT_LINES)[-_OUTPUT_BYTES:].decode(errors="replace")
    if not has_ended(pod):
        return HookView(kind, "Running", reason.message if (reason := waiting_reason(pod)) else "", output)
    if phase_of(pod) == "Succeeded":
        return HookView(kind, "Succeeded", "", output)
    code = exit_code_of(pod)
    if code == EXIT_TIMED_OUT or pod["status"].get("reason") == "DeadlineExceeded":
        return HookView(kind, "Failed", f"the {kind} did not finish in time, and was stopped", output)
    return HookView(
        kind, "Failed", f"the {kind} exited with code {code}" if code else pod["status"].get("message", ""), output
    )
