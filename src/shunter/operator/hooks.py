"""Calls the hooks of a job or a study that has ended, each in a pod of its own with the job's image and rights."""

import asyncio
import contextlib
import math
import time

from shunter.core.explain.end_event import end_variables
from shunter.injob import variables
from shunter.injob.pod.output import LINES_BETWEEN_SUMMARIES
from shunter.kube.api import requests
from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import ApiError
from shunter.kube.pods.log_format import MarkFilter
from shunter.manifests.integrations.common import annotation_of
from shunter.manifests.k8s import checkpoints, names
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.settings import hook_pod_name, hooks_of
from shunter.manifests.k8s.side_pods import build_side_pod
from shunter.model.studies.views import StudyView
from shunter.model.views import JobView, Reported
from shunter.model.workloads import Object, Workload
from shunter.operator.event_recorder import EventRecorder
from shunter.telemetry.job_reports import read_latest

RETRY_SECONDS = 10
_PATIENCE_SECONDS = 3600
"""For how long after the end a hook's pod is tried again, if it is refused."""
_START_SECONDS = 900
"""The time that a hook's pod has beyond its timeout, in which to pull the image."""
_LOG_SECONDS = 3


async def call_hooks(
    api: Api, recorder: EventRecorder, manifest: Object, workload: Workload, ended: JobView | StudyView
) -> bool:
    """Create the pods of the object's hooks, and return whether that is done with, or must be tried again.

    For a study, `workload` is what its trials run.
    """
    hooks, metadata = hooks_of(manifest), manifest["metadata"]
    folder = checkpoints.folder_of(ended.name, ended.uid) if isinstance(ended, JobView) else None
    owner = {key: manifest[key] for key in ("apiVersion", "kind")} | {key: metadata[key] for key in ("name", "uid")}
    for kind in hooks.kinds:
        env = end_variables(ended) | {variables.HOOK: kind}
        pod = build_side_pod(workload, folder, kind, math.ceil(hooks.seconds) + _START_SECONDS, env)
        pod["metadata"] |= {"name": hook_pod_name(manifest, kind), "ownerReferences": [owner]}
        # Without our launcher, the container's command would run the whole job again.
        if not any(each["name"].startswith(variables.PARCEL) for each in pod["spec"]["containers"][0]["env"]):
            recorder.emit(manifest, "HookNotCalled", "only `shunter run` and `tune` can give hooks", warning=True)
            return True
        try:
            await api.create(POD, pod)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                recorder.emit(manifest, "HookNotCalled", f"cannot make the pod of its {kind}: {error}", warning=True)
                return time.time() > (ended.ended_at or 0) + _PATIENCE_SECONDS
    return True


async def latest_reports(api: Api, pod: Object | None) -> Reported:
    """Return the latest metrics that a pod has reported, or none if its log cannot be read soon."""
    marks = MarkFilter(keep=True)
    if pod:
        path = requests.path_of(POD, pod["metadata"]["namespace"], pod["metadata"]["name"], "log")
        query: requests.Query = {
            "container": annotation_of(pod, names.CONTAINER),
            "tailLines": 2 * LINES_BETWEEN_SUMMARIES,
        }
        with contextlib.suppress(ApiError, TimeoutError):
            async with (
                asyncio.timeout(_LOG_SECONDS),
                contextlib.aclosing(api.stream(path, query, _LOG_SECONDS, once=True)) as chunks,
            ):
                async for chunk in chunks:
                    marks.feed(chunk)
    return read_latest(marks.records)
