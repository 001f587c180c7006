"""The options that describe a job, which `run` and `tune` share."""

from typing import Any

import click

from shunter.cli.options import Command, parsed_option, repeatable_option, text_option, with_options
from shunter.client.extras import Extras, shell_command
from shunter.client.request import JobRequest
from shunter.client.resource_options import parse_card_memory, parse_percent, parse_priority, resolve_gpu_request
from shunter.core.frameworks.runtimes import RUNTIMES
from shunter.model.errors import InvalidInputError
from shunter.model.job import DEFAULT_GRACE_SECONDS, StallLimit, StallLimits
from shunter.model.resources import CardShare, Resources
from shunter.model.submission import DEFAULT_HOOK_SECONDS
from shunter.model.units import format_duration, parse_count, parse_cpu, parse_duration, parse_memory


def _stall_option(flag: str, help: str) -> Any:
    """Return an option that takes the duration of a stall limit."""
    return parsed_option(flag, flag[2:].replace("-", "_"), parse_duration, "DURATION", help, allow_zero=True)


_OPTIONS = (
    parsed_option(
        "--nodes", "nodes", parse_count, "N", "How many copies of the command start together.  [default: 1]", least=1
    ),
    parsed_option(
        "--min-nodes", "min_nodes", parse_count, "N", "Start with as few nodes as this if no more fit.", least=1
    ),
    parsed_option("--procs-per-node", "processes", parse_count, "N", "How many processes each node starts.", least=1),
    click.option(
        "--runtime",
        metavar="NAME",
        shell_complete=lambda _context, _parameter, typed: [name for name in RUNTIMES if name.startswith(typed)],
        help=f"The framework whose variables the processes get: {', '.join(RUNTIMES)}, or one of the cluster's.",
    ),
    parsed_option("--cpu", "cpu", parse_cpu, "QUANTITY", "The CPU cores for each node, such as 4 or 500m."),
    parsed_option("--memory", "memory", parse_memory, "QUANTITY", "The memory for each node, such as 8Gi."),
    parsed_option(
        "--gpus", "gpus", parse_count, "N", "The GPUs for each node: whole ones, unless you ask for a share."
    ),
    parsed_option(
        "--gpu-memory",
        "gpu_memory",
        parse_card_memory,
        "QUANTITY",
        "Share a GPU, and get this much of its memory, such as 8Gi or 25%.",
    ),
    parsed_option("--gpu-cores", "gpu_cores", parse_percent, "PERCENT", "Share a GPU, and get this much compute."),
    repeatable_option("--gpu-type", "MODEL", "Use only GPUs with this in their model's name."),
    repeatable_option("--gpu-id", "ID", "Use only the GPU with this ID, as `shunter nodes` lists it."),
    text_option("--queue", "NAME", "The queue to wait in: a LocalQueue in `shunter queues`.  [default: default]"),
    parsed_option(
        "--priority", "priority", parse_priority, "N|CLASS", "Jobs with a higher one start first.  [default: 0]"
    ),
    parsed_option("--retries", "retries", parse_count, "N", "How often to start all nodes again after a failure.", "0"),
    parsed_option(
        "--timeout",
        "timeout_seconds",
        parse_duration,
        "DURATION",
        "The longest that the job may run in all, such as 2h.",
    ),
    parsed_option(
        "--grace",
        "grace_seconds",
        parse_duration,
        "DURATION",
        f"The grace period between SIGTERM and SIGKILL.  [default: {DEFAULT_GRACE_SECONDS:g}s, or the pod's]",
        allow_zero=True,
    ),
    click.option("-e", "--env", metavar="K=V", multiple=True, help="Set an environment variable. You can repeat it."),
    repeatable_option("--label", "K=V", "Label the job. Shunter obeys the labels of Kueue, a job queue."),
    repeatable_option("--annotation", "K=V", "Annotate the job. Shunter obeys those of HAMi, a GPU sharer."),
    click.option(
        "--own-launcher/--no-own-launcher",
        default=None,
        help="Whether COMMAND starts each node's processes itself, as torchrun does.  [default: detected]",
    ),
    text_option("--image", "IMAGE", "The image to run in, in a container or on Kubernetes.  [default: the runtime's]"),
    repeatable_option(
        "--volume",
        "SOURCE:TARGET[:ro]",
        "Mount a folder, or the volume claim NAME if SOURCE is claim:NAME.",
        name="volumes",
    ),
    text_option(
        "--checkpoint-claim",
        "NAME",
        "On Kubernetes, the volume claim for checkpoints, or none.  [default: the namespace's]",
    ),
    repeatable_option("--node-selector", "K=V", "On Kubernetes, use only the nodes with this label."),
    repeatable_option(
        "--toleration", "KEY[=VALUE][:EFFECT]", "On Kubernetes, also use the nodes with this taint.", name="tolerations"
    ),
    repeatable_option(
        "--env-secret", "K=SECRET[:KEY]", "On Kubernetes, set a variable from a Secret's key, by default K."
    ),
    text_option(
        "--workdir",
        "PATH",
        "The working directory in the image.  [default: the snapshot's, or the image's]",
        name="directory",
    ),
    text_option(
        "--pull",
        "POLICY",
        "When to pull the image: Always, IfNotPresent or Never.  [default: IfNotPresent]",
        name="pull_policy",
    ),
    click.option("--snapshot", is_flag=True, help="Run in a copy of your project as it is now, also in an image."),
    text_option(
        "--requirements",
        "FILE",
        "Install what this requirements file or pyproject.toml lists, or none.  [default: in an image, a snapshot's]",
    ),
    parsed_option("--on-end", "on_end", shell_command, "COMMAND", "A shell command to run once it has ended."),
    text_option("--webhook", "URL", "A URL that gets a POST when it ends, with the outcome as JSON."),
    parsed_option(
        "--hook-timeout",
        "hook_seconds",
        parse_duration,
        "DURATION",
        f"How long --on-end and --webhook may each take.  [default: {format_duration(DEFAULT_HOOK_SECONDS)}]",
    ),
    _stall_option("--warn-silent", "Warn after this long with no output; 0 is never.  [default: 1h]"),
    _stall_option("--stop-silent", "Fail the attempt after this long with no output."),
    _stall_option("--warn-idle", "Warn once one of its GPUs has been idle this long; 0 is never.  [default: 30m]"),
    _stall_option("--stop-idle", "Fail the attempt once all its GPUs have been idle this long."),
)


def with_job_options(command: Command) -> Command:
    """Add the options that describe a job. The command passes their values to `build_request`."""
    return with_options(_OPTIONS, command)


def build_request(
    *,
    cpu: int | None,
    memory: int | None,
    gpus: int | None,
    gpu_memory: CardShare | None,
    gpu_cores: int | None,
    gpu_type: tuple[str, ...],
    gpu_id: tuple[str, ...],
    env: tuple[str, ...],
    label: tuple[str, ...],
    annotation: tuple[str, ...],
    node_selector: tuple[str, ...],
    env_secret: tuple[str, ...],
    **settings: Any,
) -> JobRequest:
    """Return the `JobRequest` that the values of the job options describe."""
    cards, share = resolve_gpu_request(1 if gpus is None and (gpu_type or gpu_id) else gpus, gpu_memory, gpu_cores)
    filters = {"nvidia.com/use-gputype": ",".join(gpu_type), "nvidia.com/use-gpuuuid": ",".join(gpu_id)}
    extras = _pop_extras(settings)
    return JobRequest(
        extras=extras,
        resources=Resources(cpu or 0, memory or 0, cards),
        share=share,
        labels=parse_pairs("--label", label),
        env=parse_pairs("--env", env),
        secret_env=parse_pairs("--env-secret", env_secret),
        node_selector=parse_pairs("--node-selector", node_selector),
        annotations=parse_pairs("--annotation", annotation) | {key: value for key, value in filters.items() if value},
        **settings,
    )


def _pop_extras(settings: dict[str, Any]) -> Extras:
    """Remove the prerequisites, snapshot, hooks and stall limits from a command's settings, and return them."""
    silent, idle = (
        StallLimit(settings.pop(f"warn_{kind}"), settings.pop(f"stop_{kind}")) for kind in ("silent", "idle")
    )
    return Extras(
        after=settings.pop("after"),
        snapshot=settings.pop("snapshot"),
        on_end=settings.pop("on_end") or (),
        webhook=settings.pop("webhook"),
        hook_seconds=settings.pop("hook_seconds"),
        stalls=StallLimits(silent, idle),
    )


def parse_pairs(flag: str, settings: tuple[str, ...]) -> dict[str, str]:
    """Return the KEY=VALUE values of a repeatable option as a dictionary."""
    for setting in settings:
        if "=" not in setting:
            raise InvalidInputError(f"{flag} {setting!r} has no value; write {flag} {setting}=VALUE")
    return {name: value for name, _, value in (setting.partition("=") for setting in settings)}
