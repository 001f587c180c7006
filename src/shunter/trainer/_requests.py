"""Turns the arguments of `train` into a request. What cannot be honoured is refused by name."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from shunter.client.daemon.initializers import read_downloads
from shunter.client.jobs import CONTAINER, KUBERNETES
from shunter.client.request import TORCHTUNE_COMMAND, JobRequest
from shunter.client.resource_options import parse_card_memory, parse_percent, parse_priority, resolve_gpu_request
from shunter.core.frameworks.runtimes import TORCH, find_runtime
from shunter.manifests.hami import resources
from shunter.model.errors import InvalidInputError, did_you_mean
from shunter.model.queues import GPU
from shunter.model.resources import CardShare, Resources
from shunter.model.units import parse_count, parse_cpu, parse_duration, parse_memory, parse_quantity
from shunter.trainer import _specs
from shunter.trainer._extras import take_extras
from shunter.trainer.types.initializers import Initializer
from shunter.trainer.types.torchtune import TorchTuneConfig
from shunter.trainer.types.types import BuiltinTrainer, CustomTrainer, CustomTrainerContainer, Runtime

Trainer = CustomTrainer | CustomTrainerContainer | BuiltinTrainer
Option = Callable[[dict[str, Any], Any, Any], None]

_RESOURCE_NAMES = ("cpu", "memory", "gpu", "gpu_memory", "gpu_cores")
_SYNONYMS = {"gpus": "gpu", GPU: "gpu", "storage": "ephemeral-storage"}

_Amount = TypeVar("_Amount")


def request_for(
    runtime: str | Runtime | None,
    initializer: Initializer | None,
    trainer: Trainer | None,
    options: Iterable[Option],
    client: object,
    backend: str,
) -> JobRequest:
    """Check the arguments of `train`, and return the job's request, which lacks only the packed function.

    `client` is only passed on to each option, as its `backend` argument. `backend` is the backend's name.
    """
    has_initializer, on_cluster = initializer not in (None, Initializer()), backend == KUBERNETES
    if isinstance(trainer, BuiltinTrainer) and not on_cluster:
        raise InvalidInputError(f"the {backend} backend has no runtime for a BuiltinTrainer; use a CustomTrainer")
    if trainer is not None and not isinstance(trainer, Trainer):
        raise InvalidInputError(f"trainer must be a CustomTrainer from shunter.trainer, not a {type(trainer).__name__}")
    request = JobRequest(runtime=runtime_name(runtime or os.environ.get("DEFAULT_TRAINING_RUNTIME") or TORCH))
    if not on_cluster:
        find_runtime(request.runtime or TORCH)
    if has_initializer and on_cluster:
        request.spec["initializer"] = _specs.initializer_spec(initializer)
    elif has_initializer:
        request.downloads = list(read_downloads(_specs.initializer_spec(initializer)))
    if isinstance(trainer, BuiltinTrainer):
        arguments = _specs.torchtune_arguments(trainer.config, initializer)
        request.spec["trainer"] = {"command": list(TORCHTUNE_COMMAND), "args": arguments}
        _apply_size(request, trainer.config, on_cluster)
    elif trainer is not None:
        _apply_size(request, trainer, on_cluster)
        request.env = _text_map(trainer.env or {}, "env")
        request.image = _text(trainer.image, "image") if trainer.image else None
    if isinstance(trainer, CustomTrainer):
        request.packages = _text_list(trainer.packages_to_install or [], "packages_to_install")
        request.index_urls = _text_list(trainer.pip_index_urls or [], "pip_index_urls")
    settings = _collect_settings(options, trainer, client)
    _apply_options(request, settings)
    command = _text_list(settings.pop("spec.trainer.command", []), "TrainerCommand")
    arguments = _text_list(settings.pop("spec.trainer.args", []), "TrainerArgs")
    if (command or arguments) and isinstance(trainer, CustomTrainer | BuiltinTrainer):
        what = "a function; use func_args" if isinstance(trainer, CustomTrainer) else "a BuiltinTrainer; use its config"
        raise InvalidInputError(f"TrainerCommand and TrainerArgs cannot go with {what}")
    if on_cluster:
        given = {"spec.trainer.command": command, "spec.trainer.args": arguments}
        _copy_into_spec(request, settings | {path: words for path, words in given.items() if words})
    elif settings:
        what = "RuntimePatch" if "spec.runtimePatches" in settings else f"the setting {min(settings)}"
        raise InvalidInputError(f"the {backend} backend cannot honour {what}; leave that option out")
    elif not isinstance(trainer, CustomTrainer):
        command = command or [*(runtime.trainer.command if isinstance(runtime, Runtime) else ())]
        request.keeps_entrypoint = backend == CONTAINER and bool(request.image) and not command
        if not (request.keeps_entrypoint or (command and command[0])):
            raise InvalidInputError("there is nothing to run; pass trainer=CustomTrainer(func=...) or a TrainerCommand")
        request.command = [*command, *arguments]
    return request


def runtime_name(runtime: object) -> str:
    """Return the name of a runtime that is given as a `Runtime` or as a name."""
    if not isinstance(runtime, str | Runtime):
        raise InvalidInputError(
            f"runtime must be a name or a Runtime, not a {type(runtime).__name__}; pass a trainer as trainer=..."
        )
    return runtime if isinstance(runtime, str) else runtime.name


def _apply_size(
    request: JobRequest, size: CustomTrainer | CustomTrainerContainer | TorchTuneConfig, on_cluster: bool
) -> None:
    """Copy the trainer's `num_nodes` and `resources_per_node` into the request."""
    request.nodes = None if size.num_nodes is None else parse_count(size.num_nodes, "num_nodes", least=1)
    given = size.resources_per_node or {}
    if not isinstance(given, Mapping):
        raise InvalidInputError("resources_per_node must be a dict, such as {'cpu': 2, 'memory': '8Gi'}")
    ours = {}
    for key, amount in given.items():
        name = _SYNONYMS.get(str(key).lower(), str(key).lower())
        if name.startswith("mig-"):
            key = name = resources.MIG_PREFIX + name.removeprefix("mig-")
        if on_cluster and _is_cluster_resource(name):
            if (number := parse_quantity(amount)) is None or number < 0:
                raise InvalidInputError(f"resources_per_node[{key!r}]: {amount!r} is not an amount, such as 2 or 20Gi")
            request.other_resources[key if "/" in name or name.startswith("hugepages-") else name] = str(amount)
        else:
            ours[name] = amount
    request.resources, request.share = _parse_resources(ours)
    if on_cluster and "gpu" in ours and not request.resources.gpus:
        request.other_resources[GPU] = "0"  # This overrides the GPUs that the runtime asks for.


def _is_cluster_resource(name: str) -> bool:
    """Return whether only Kubernetes knows the resource, as with storage and extended resources other than GPUs."""
    if name.startswith(GPU):
        return False
    return "/" in name or name == "ephemeral-storage" or name.startswith("hugepages-")


def _copy_into_spec(request: JobRequest, settings: dict[str, Any]) -> None:
    """Copy the remaining settings into the TrainJob's spec unchecked, for the API server to judge."""
    for path, value in settings.items():
        if path.startswith("spec.trainer."):
            request.spec.setdefault("trainer", {})[path.removeprefix("spec.trainer.")] = value
        elif path.startswith("spec."):
            request.spec[path.removeprefix("spec.")] = value
        else:
            raise InvalidInputError(f"the setting {path} cannot be honoured; leave that option out")


def _collect_settings(options: Iterable[Option], trainer: Trainer | None, client: object) -> dict[str, Any]:
    """Call each option on an empty TrainJob, and return what they have set, by dotted path."""
    if not isinstance(options, Iterable):
        raise InvalidInputError("options must be a list, such as options=[Name('my-job')]")
    document: dict[str, Any] = {}
    for option in options:
        if not callable(option):
            raise InvalidInputError(
                f"an option must come from shunter.trainer.options, not be a {type(option).__name__}"
            )
        option(document, trainer, client)
    for section in ("metadata", "spec", "spec.trainer"):
        document |= {f"{section}.{key}": value for key, value in document.pop(section, {}).items()}
    return document


def _apply_options(request: JobRequest, settings: dict[str, Any]) -> None:
    """Move the settings that Shunter itself knows from `settings` into the request, and check them."""
    request.name = settings.pop("metadata.name", None)
    request.labels = _text_map(settings.pop("metadata.labels", {}), "Labels")
    request.annotations = _text_map(settings.pop("metadata.annotations", {}), "Annotations")
    if (queue := settings.pop("spec.queue", None)) is not None:
        request.queue = str(queue)
    if (priority := settings.pop("spec.priority", None)) is not None:
        request.priority = parse_priority(priority, "Priority")
    if (minimum := settings.pop("spec.trainer.minNodes", None)) is not None:
        request.min_nodes = parse_count(minimum, "MinNodes", least=1)
    request.volumes = _text_list(settings.pop("spec.volumes", []), "Volumes")
    request.node_selector = _text_map(settings.pop("spec.nodeSelector", {}), "NodeSelector")
    request.tolerations = _text_list(settings.pop("spec.tolerations", []), "Tolerations")
    request.secret_env = _text_map(settings.pop("spec.secretEnv", {}), "SecretEnv")
    if (claim := settings.pop("spec.checkpointClaim", None)) is not None:
        request.checkpoint_claim = _text(claim, "CheckpointClaim")
    if (listed := settings.pop("spec.requirements", None)) is not None:
        request.requirements = _text(listed, "Requirements")
    request.extras = take_extras(settings)
    request.retries = parse_count(settings.pop("spec.retries", 0), "Retries")
    request.suspended = bool(settings.pop("spec.suspend", False))
    if (grace := settings.pop("spec.gracePeriodSeconds", None)) is not None:
        request.grace_seconds = parse_duration(grace, "GracePeriodSeconds", allow_zero=True)
    if (deadline := settings.pop("spec.activeDeadlineSeconds", None)) is not None:
        request.timeout_seconds = parse_duration(deadline, "ActiveDeadlineSeconds")
    if (processes := settings.pop("spec.trainer.numProcPerNode", None)) is not None:
        request.processes = parse_count(processes, "ProcsPerNode", least=1)


def _parse_resources(amounts: dict[str, Any]) -> tuple[Resources, CardShare | None]:
    """Return the CPU, memory and GPUs in `resources_per_node`, and the share of a card if it asks for one."""
    for name in amounts:
        if name.startswith(resources.MIG_PREFIX):
            raise InvalidInputError(f"resources_per_node: {name}: {resources.NO_MIG}")
        if name not in (*_RESOURCE_NAMES, *resources.RESOURCE_NAMES):
            hint = did_you_mean(name, resources.RESOURCE_NAMES if "/" in name else _RESOURCE_NAMES)
            raise InvalidInputError(
                f"resources_per_node: there is no resource {name!r}{hint}; it takes {', '.join(_RESOURCE_NAMES)}, "
                "HAMi's names and, on Kubernetes, storage and extended resources"
            )

    def parse_amount(name: str, parse: Callable[[object, str], _Amount]) -> _Amount | None:
        return parse(amounts[name], f"resources_per_node[{name!r}]") if name in amounts else None

    count = parse_amount("gpu", parse_count)
    if amounts.keys() & resources.RESOURCE_NAMES:
        if amounts.keys() & {"gpu_memory", "gpu_cores"}:
            raise InvalidInputError("resources_per_node asks for a share both by HAMi's names and by ours; use one")
        gpus, share = resources.read_gpu_request(amounts | {GPU: count}, "resources_per_node")
    else:
        gpus, share = resolve_gpu_request(
            count, parse_amount("gpu_memory", parse_card_memory), parse_amount("gpu_cores", parse_percent)
        )
    return Resources(parse_amount("cpu", parse_cpu) or 0, parse_amount("memory", parse_memory) or 0, gpus), share


def _text_map(given: object, what: str) -> dict[str, str]:
    """Return the user's dict with its keys and values as text. `what` names it in an error."""
    if not isinstance(given, Mapping):
        raise InvalidInputError(f"{what} must be a dict, not a {type(given).__name__}")
    return {_text(key, what): _text(value, f"{what}[{key!r}]") for key, value in given.items()}


def _text_list(given: object, what: str) -> list[str]:
    """Return the user's list with its items as text. `what` names it in an error."""
    if not isinstance(given, list | tuple):
        raise InvalidInputError(f"{what} must be a list of strings, not a {type(given).__name__}")
    return [_text(word, what) for word in given]


def _text(value: object, what: str) -> str:
    """Return a string, a number or a path as text, and refuse anything else."""
    if not isinstance(value, str | int | float | os.PathLike):
        raise InvalidInputError(f"{what} must be text, not a {type(value).__name__}")
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
