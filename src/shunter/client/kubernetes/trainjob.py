"""Builds a TrainJob from a request. Nothing of the caller's environment goes into it."""

import base64
import copy
import dataclasses
import json
import math
import os
import pickle
import shlex
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import shunter
from shunter.client import commands, kueue_metadata
from shunter.client.encoding import encode_json
from shunter.client.extras import build_hooks
from shunter.client.images import python_path
from shunter.client.jobs import RuntimeView
from shunter.client.kubernetes.pod_options import pod_spec_patch, secret_variables
from shunter.client.request import (
    TORCHTUNE,
    TORCHTUNE_COMMAND,
    JobRequest,
    check_min_nodes,
    check_request_text,
    parse_volume,
)
from shunter.client.traces import ParentSpan
from shunter.injob import variables
from shunter.injob.pod import FUNCTION_FILE, PROJECT_FOLDER, SPEC_FILE
from shunter.injob.pod.beside import package_init_source
from shunter.injob.processes import launchers
from shunter.manifests.hami import resources as hami
from shunter.manifests.k8s import names as k8s_names
from shunter.manifests.k8s import settings
from shunter.manifests.k8s.credentials import is_credential
from shunter.manifests.kubeflow.trainjob import names
from shunter.manifests.parsing.paths import at
from shunter.model.errors import InvalidInputError
from shunter.model.job import DEFAULT_GRACE_SECONDS, USUAL_STALLS, StallLimits, effective_limits
from shunter.model.queues import CPU, GPU, GPU_CORES, GPU_MEMORY, MEMORY
from shunter.model.resources import MIB
from shunter.model.submission import unescape_os_text
from shunter.model.units import format_cpu, format_memory, parse_quantity
from shunter.model.workloads import Object

_PYTHON = "python3"
"""More images have this name than `python`."""
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "horovodrun")
_PATCH_MANAGER = "shunter/client"
LARGEST_BYTES = 768 * 2**10
"""The limit on a pod's payload: half of what etcd takes in one object, and well under Linux's limit on variables."""
_PART_BYTES = 120 * 2**10
"""Linux allows one variable 128 KiB."""
_UNPACK = "lib/shunter/injob/pod/unpack.py"

# The working directory is left out of the path, since a file of the user's there might hide a standard module.
_BOOTSTRAP = (
    "import sys;sys.path[:]=filter(None,sys.path);import base64,os,pickle,zlib;e=os.environ;"
    f"t=''.join(e[k] for k in sorted(e) if k.startswith({variables.PARCEL!r}));"
    f"f=pickle.loads(zlib.decompress(base64.b64decode(t)));exec(f[{_UNPACK!r}]);main(f)"
)


def starts_own_processes(request: JobRequest) -> bool:
    """Tell whether the command starts its own ranks, through torchrun, mpirun or their like."""
    if request.own_launcher is not None or not request.command:
        return bool(request.own_launcher)
    return os.path.basename(request.command[0]) in _MPI_LAUNCHERS or commands.has_own_launcher(request.command)


def build_train_job(
    request: JobRequest, runtime: RuntimeView, namespace: str, parent: ParentSpan | None, notify: Callable[[str], None]
) -> Object:
    """Check a request, and return it as a TrainJob manifest."""
    check_request_text(request, on_cluster=True)
    hami.read_constraints(request.annotations)
    for warning in kueue_metadata.ineffective_key_warnings(request.labels, request.annotations):
        notify(warning)
    check_min_nodes(request.min_nodes or kueue_metadata.min_nodes(request.annotations), request.nodes or runtime.nodes)
    commands.check_launcher(request.command, request.nodes or runtime.nodes, request.resources.gpus)
    spec = copy.deepcopy(request.spec)
    trainer = _build_trainer(request, runtime, spec.pop("trainer", {}))
    for source in spec.get("initializer", {}).values():
        source["env"] = [_escape_variable(each) for each in source.get("env", ())]
    kind = names.RUNTIME if runtime.namespaced else names.CLUSTER_RUNTIME
    spec |= _non_empty(
        runtimeRef={"name": runtime.name, "kind": kind.kind},
        trainer=trainer,
        runtimePatches=[*spec.get("runtimePatches", ()), *_runtime_patches(request, runtime)],
        activeDeadlineSeconds=request.timeout_seconds and math.ceil(request.timeout_seconds),
    )
    own = {"name": request.resolve_name(), "namespace": namespace}
    own |= _non_empty(labels=_labels(request), annotations=_annotations(request, parent))
    manifest = {"apiVersion": names.TRAIN_JOB.api_version, "kind": names.TRAIN_JOB.kind, "metadata": own, "spec": spec}
    try:
        encode_json(manifest, "a label, variable or argument is not valid Unicode, which Kubernetes needs")
    except TypeError as error:
        raise InvalidInputError(f"an option holds a value that JSON cannot: {error}") from None
    return manifest


def train_job_in(manifest: Object) -> Object:
    """Return the job that is an Experiment's template for its trials, or any other manifest as it is."""
    job: Object = at(manifest, ("spec", "trialTemplate", "trialSpec")) or manifest
    return job


def runtime_patch(manager: str, trainer_jobs: Sequence[str], pod: Object) -> Object:
    """Return the entry of `runtimePatches` that merges `pod` into the pod template of each of these replicated jobs."""
    jobs = [{"name": name, "template": {"spec": {"template": pod}}} for name in trainer_jobs]
    return {"manager": manager, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}


def escape_dollars(text: str) -> str:
    """Double each `$`, since the kubelet expands `$(NAME)` in commands, arguments and variables."""
    return text.replace("$", "$$")


def _escape_variable(variable: Object) -> Object:
    return variable | {"value": escape_dollars(variable["value"])} if "value" in variable else variable


def _build_trainer(request: JobRequest, runtime: RuntimeView, given: Object) -> Object:
    """Return the TrainJob's `spec.trainer`: what is `given` for it, with the request's command, size and variables."""
    tunes = given.get("command") == list(TORCHTUNE_COMMAND)
    if runtime.framework == TORCHTUNE and request.function:
        raise InvalidInputError(f"runtime {runtime.name} is for a BuiltinTrainer; choose another for a function")
    if tunes and runtime.framework not in (TORCHTUNE, ""):
        raise InvalidInputError(f"runtime {runtime.name} cannot run a BuiltinTrainer; choose a torchtune runtime")
    env, resources = dict(request.env), _resource_requests(request)
    if option := _option_for_pod_launcher(request):
        # A command of the spec's own is run as it is, unless an option needs the launcher.
        own = [*given.get("command", ()), *given.get("args", ())] if "command" in given and not tunes else []
        request = dataclasses.replace(request, command=request.command or own)
        if not (request.command or request.function):
            raise InvalidInputError(f"{option} needs a function or a TrainerCommand, and cannot go with an image's own")
    if request.function or option or (request.command and _needs_pod_launcher(request, runtime)):
        launcher_spec = _launcher_spec(request, runtime, {**runtime.limits, **resources})
        if is_credential(variables.PACKAGES, packages := json.dumps(launcher_spec["packages"])):
            env[variables.PACKAGES] = packages
            launcher_spec |= {"packages": None, "env": [*env, *request.secret_env]}
        if hooks := build_hooks(request.extras):
            command = json.dumps(list(map(unescape_os_text, hooks.command))) if hooks.command else ""
            env |= _non_empty(**{variables.ON_END: command, variables.WEBHOOK: hooks.url})
        env |= _pack_payload(launcher_spec, request.function, request.title)
        python = request.command[0] if request.command and launchers.is_python(request.command[0]) else _PYTHON
        given |= {"command": [python, "-c", _BOOTSTRAP], "args": list(request.command)}
    elif request.command:
        given |= {"command": list(request.command), "args": []}
    words = {key: list(map(escape_dollars, given[key])) for key in ("command", "args") if key in given}
    ours = _non_empty(
        image=request.image,
        numNodes=request.nodes,
        numProcPerNode=request.processes,
        resourcesPerNode=resources and {"requests": resources, "limits": resources},
        env=[
            *given.get("env", ()),
            *({"name": name, "value": escape_dollars(value)} for name, value in env.items()),
            *secret_variables(request),
        ],
    )
    return given | words | ours


def _option_for_pod_launcher(request: JobRequest) -> str:
    """Name an option of the request that only our launcher in the pod can honour, or return ""."""
    asked = {
        "a snapshot": request.archive,
        "a working directory": request.directory,
        "a list of packages": request.packages,
        "a hook": build_hooks(request.extras),
        "a limit on idle GPUs": any(request.extras.stalls.idle),
    }
    return next((name for name, given in asked.items() if given), "")


def _needs_pod_launcher(request: JobRequest, runtime: RuntimeView) -> bool:
    """Tell whether the command must start through our launcher in the pod.

    A single process that is not Python is left to itself, so that its image needs no Python.
    """
    several = (request.processes or 1) > 1 or runtime.policy in ("torch", "mpi", "xgboost")
    return several or starts_own_processes(request) or commands.runs_python(request.command)


def _launcher_spec(request: JobRequest, runtime: RuntimeView, limits: Mapping[str, object]) -> Object:
    """Return the settings for our launcher in the pod: how to start the ranks, and what to install first."""

    def whole(resource: str) -> int:
        return math.ceil(parse_quantity(limits.get(resource, 0)) or 0)

    packages = {
        "requirements": list(request.packages),
        "index_urls": list(request.index_urls),
        "file": request.requirements_file,
    }
    snapshot, hooks = None, build_hooks(request.extras)
    if request.archive and request.project:
        covered = [parse_volume(each).target for each in request.volumes if f":{PROJECT_FOLDER}/" in each]
        snapshot = {"digest": request.archive.digest, "covered": covered, "python_path": python_path(request.project)}
    idle_seconds = min(effective_limits(request.extras.stalls.idle, USUAL_STALLS.idle))
    return {
        "framework": runtime.policy,
        "own_launcher": starts_own_processes(request),
        "cpus": whole(CPU),
        "gpus": whole(GPU),
        "env": [*request.env, *request.secret_env],
        "packages": packages if request.packages or request.requirements_file else None,
        "snapshot": snapshot,
        "directory": request.directory,
        "hook_seconds": hooks and hooks.timeout_seconds,
        "idle_seconds": None if idle_seconds == math.inf else idle_seconds,
        "grace_seconds": DEFAULT_GRACE_SECONDS if request.grace_seconds is None else request.grace_seconds,
    }


def _resource_requests(request: JobRequest) -> dict[str, str]:
    """Return each pod's resources by Kubernetes' and HAMi's names."""
    asked, share = request.resources, request.share
    in_mib = asked.memory_bytes % MIB == 0
    amounts = {
        CPU: asked.cpu_millis and format_cpu(asked.cpu_millis),
        MEMORY: asked.memory_bytes and (f"{asked.memory_bytes // MIB}Mi" if in_mib else asked.memory_bytes),
        GPU: asked.gpus,
    }
    if share:
        amounts |= {
            GPU_MEMORY: math.ceil(share.memory_bytes / MIB),
            hami.GPU_MEMORY_PERCENT: share.memory_percent,
            GPU_CORES: share.cores,
        }
    return {name: str(amount) for name, amount in amounts.items() if amount} | request.other_resources


def _runtime_patches(request: JobRequest, runtime: RuntimeView) -> list[Object]:
    """Return the patches for what must be on the pods, such as HAMi's annotations, volumes and the grace period."""
    annotations = {key: value for key, value in request.annotations.items() if key in hami.ANNOTATIONS}
    annotations |= _non_empty(**{k8s_names.SHARED_CLAIMS: ",".join(request.shared_claims)})
    spec = _non_empty(**pod_spec_patch(request, runtime))
    if request.grace_seconds is not None:
        spec["terminationGracePeriodSeconds"] = math.ceil(request.grace_seconds)
    pod = _non_empty(metadata=_non_empty(annotations=annotations), spec=spec)
    return [runtime_patch(_PATCH_MANAGER, runtime.trainer_jobs, pod)] if pod else []


def _labels(request: JobRequest) -> dict[str, str]:
    """Return the TrainJob's labels: the user's, with the queue and the priority class."""
    labels = dict(request.labels)
    if request.queue is not None:
        labels[k8s_names.QUEUE] = request.queue
    if request.priority:
        labels.pop(k8s_names.PRIORITY_CLASS, None)
        labels |= _non_empty(**{k8s_names.PRIORITY_CLASS: request.priority.class_name})
    return labels


def _annotations(request: JobRequest, parent: ParentSpan | None) -> dict[str, str]:
    """Return the TrainJob's annotations: the user's, and ours for what a TrainJob has no field for."""
    given = request.spec.get("trainer", {})
    title = request.display_title(shlex.join([*given.get("command", ()), *given.get("args", ())]))
    ours: Object = {
        k8s_names.TITLE: title,
        k8s_names.RETRIES: str(request.retries) if request.retries else None,
        k8s_names.PRIORITY: str(request.priority.value)
        if request.priority and not request.priority.class_name
        else None,
        k8s_names.SUSPEND: "true" if request.suspended else None,
        kueue_metadata.MINIMUM: request.min_nodes and str(request.min_nodes),
    }
    if request.extras.stalls != StallLimits():
        ours[k8s_names.STALL_LIMITS] = settings.encode(request.extras.stalls)
    if hooks := build_hooks(request.extras):
        given_hooks: dict[settings.HookKind, object] = {"command": hooks.command, "webhook": hooks.url}
        kinds = tuple(kind for kind, each in given_hooks.items() if each)
        ours[k8s_names.HOOKS] = settings.encode(settings.HookSettings(kinds, hooks.timeout_seconds))
    if parent:
        ours[k8s_names.TRACEPARENT] = f"00-{parent.trace_id}-{parent.span_id}-{parent.sampled:02d}"
        ours[k8s_names.TRACESTATE] = parent.state
    return request.annotations | _non_empty(**ours)


def _non_empty(**fields: object) -> Object:
    """Return the keywords that have a true value, as a dict."""
    return {name: value for name, value in fields.items() if value}


def _pack_payload(spec: Object, function: bytes = b"", title: str = "") -> dict[str, str]:
    """Pack our launcher, its settings and the function into the variables from which `_BOOTSTRAP` starts them.

    With variables, a user who may create only TrainJobs can send all that a pod needs besides Python, and nothing is
    left once the job is deleted. This raises if they are too large, and `title` names the function in that error.
    """
    spec = spec | {"function": bool(function), "bootstrap": _BOOTSTRAP}
    files = _injob_sources() | {SPEC_FILE: json.dumps(spec).encode(), FUNCTION_FILE: function}
    text = base64.b64encode(zlib.compress(pickle.dumps(files, 4), 9)).decode()
    if len(text) > LARGEST_BYTES:
        raise InvalidInputError(
            f"{title} with its arguments, globals and modules takes {format_memory(len(text))} once packed, and a "
            f"TrainJob can carry {format_memory(LARGEST_BYTES)}; put large data or code in the image or on a volume"
        )
    starts = range(0, len(text), _PART_BYTES)
    return {f"{variables.PARCEL}{number}": text[start : start + _PART_BYTES] for number, start in enumerate(starts)}


@cache
def _injob_sources() -> dict[str, bytes]:
    """Return the files of `shunter.injob`, by their paths in a pod's payload."""
    root = Path(shunter.__file__).parent
    sources = sorted(root.glob("injob/**/*.py"))
    files = {f"lib/shunter/{path.relative_to(root).as_posix()}": path.read_bytes() for path in sources}
    return files | {"lib/shunter/__init__.py": package_init_source()}
