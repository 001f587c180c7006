"""Options for `TrainerClient.train`.

As in Kubeflow, an option is any callable that takes `(job_spec, trainer, backend)` and edits `job_spec`, a
dict in the shape of a TrainJob.
"""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from shunter.trainer._extras import parse_names
from shunter.trainer._specs import as_manifest

__all__ = [
    "ActiveDeadlineSeconds",
    "After",
    "Annotations",
    "CheckpointClaim",
    "ContainerPatch",
    "GracePeriodSeconds",
    "HookTimeout",
    "JobSetSpecPatch",
    "JobSetTemplatePatch",
    "JobSpecPatch",
    "JobTemplatePatch",
    "Labels",
    "MinNodes",
    "Name",
    "NodeSelector",
    "OnEnd",
    "PodSpecPatch",
    "PodTemplatePatch",
    "Priority",
    "ProcsPerNode",
    "Queue",
    "ReplicatedJobPatch",
    "Requirements",
    "Retries",
    "RuntimePatch",
    "SecretEnv",
    "Snapshot",
    "Suspend",
    "Tolerations",
    "TrainerArgs",
    "TrainerCommand",
    "TrainingRuntimeSpecPatch",
    "Volumes",
    "Webhook",
    "WhenIdle",
    "WhenSilent",
]

_PATCH_MANAGER = "trainer.kubeflow.org/kubeflow-sdk"


@dataclass
class _Option:
    """An option that sets one field of the TrainJob, at the dotted path `_path`."""

    _path: ClassVar[str]

    def __call__(self, job_spec: dict[str, Any], trainer: object = None, backend: object = None) -> None:
        value = self._value()
        *parents, key = self._path.split(".")
        for parent in parents:
            job_spec = job_spec.setdefault(parent, {})
        both_dicts = isinstance(value, dict) and isinstance(job_spec.get(key), dict)
        job_spec[key] = job_spec[key] | value if both_dicts else value

    def _value(self) -> Any:
        """Return the value to put into the TrainJob, which is by default the option's one field."""
        return getattr(self, fields(self)[0].name)


@dataclass
class Name(_Option):
    """Give the job this name, instead of a generated one."""

    name: str

    _path = "metadata.name"


@dataclass
class Labels(_Option):
    """Add these labels to the job."""

    labels: dict[str, str]

    _path = "metadata.labels"


@dataclass
class Annotations(_Option):
    """Add these annotations to the job."""

    annotations: dict[str, str]

    _path = "metadata.annotations"


@dataclass
class Queue(_Option):
    """Submit the job to this queue, instead of the default one."""

    name: str

    _path = "spec.queue"


@dataclass
class Priority(_Option):
    """Set the job's priority to a number, where higher starts first, or to the name of a WorkloadPriorityClass."""

    priority: int | str

    _path = "spec.priority"


@dataclass
class Retries(_Option):
    """Start all the job's processes again after a failure, up to this many times."""

    retries: int

    _path = "spec.retries"


@dataclass
class ActiveDeadlineSeconds(_Option):
    """Fail the job once it has run for this long, over all its attempts. Waiting does not count."""

    seconds: float

    _path = "spec.activeDeadlineSeconds"


@dataclass
class GracePeriodSeconds(_Option):
    """Allow this long between SIGTERM and SIGKILL when the job is stopped."""

    seconds: float

    _path = "spec.gracePeriodSeconds"


@dataclass
class Suspend(_Option):
    """Submit the job suspended, to be started by `resume_job`."""

    suspend: bool = True

    _path = "spec.suspend"


@dataclass
class After(_Option):
    """Start only once these jobs or studies are Complete. If one ends otherwise, the job is cancelled."""

    names: str | list[str]

    _path = "spec.after"

    def __call__(self, job_spec: dict[str, Any], trainer: object = None, backend: object = None) -> None:
        """Add the names to those of any earlier `After`."""
        earlier = job_spec.get("spec", {}).get("after", ())
        super().__call__(job_spec)
        job_spec["spec"]["after"] += tuple(earlier)

    def _value(self) -> tuple[str, ...]:
        return parse_names(self.names, "After")


@dataclass
class Snapshot(_Option):
    """Run the job in a copy of the project that is made at submit, so that later edits do not affect it."""

    snapshot: bool = True

    _path = "spec.snapshot"


@dataclass
class OnEnd(_Option):
    """Run this command once the job has ended. Text is run by a shell, and a list is run as it is."""

    command: str | list[str]

    _path = "spec.onEnd"


@dataclass
class Webhook(_Option):
    """POST how the job ended to this URL, as JSON."""

    url: str

    _path = "spec.webhook"


@dataclass
class HookTimeout(_Option):
    """Limit how long `OnEnd` may run, and for how long `Webhook` is tried."""

    seconds: float

    _path = "spec.hookTimeoutSeconds"


@dataclass(kw_only=True)
class _WhenStalled(_Option):
    """The two limits of `WhenSilent` and `WhenIdle`."""

    warn: float | str | None = None
    stop: float | str | None = None

    def _value(self) -> dict[str, float | str]:
        return {key: value for key, value in (("warn", self.warn), ("stop", self.stop)) if value is not None}


class WhenSilent(_WhenStalled):
    """Warn, or fail the attempt, once the job has printed nothing for so long.

    Give each limit in seconds or as text, as in `WhenSilent(warn="30m", stop="2h")`.
    """

    _path = "spec.whenSilent"


class WhenIdle(_WhenStalled):
    """Warn once one of the job's GPUs has been idle for so long, or fail the attempt once all have.

    Give each limit in seconds or as text, as in `WhenIdle(warn="10m", stop="1h")`.
    """

    _path = "spec.whenIdle"


@dataclass
class Volumes(_Option):
    """Mount these in a container or on Kubernetes. Each is `SOURCE:TARGET[:ro]`, such as `claim:datasets:/data`."""

    volumes: list[str]

    _path = "spec.volumes"


@dataclass
class CheckpointClaim(_Option):
    """On Kubernetes, keep checkpoints and the snapshot on this volume claim, or with `"none"` on no claim."""

    name: str

    _path = "spec.checkpointClaim"


@dataclass
class Requirements(_Option):
    """Install the packages that this requirements file or pyproject.toml lists, or with `"none"` nothing."""

    path: str

    _path = "spec.requirements"


@dataclass
class NodeSelector(_Option):
    """On Kubernetes, use only the nodes that have these labels."""

    labels: dict[str, str]

    _path = "spec.nodeSelector"


@dataclass
class Tolerations(_Option):
    """On Kubernetes, also use the nodes with these taints. Each is `KEY[=VALUE][:EFFECT]`."""

    taints: list[str]

    _path = "spec.tolerations"


@dataclass
class SecretEnv(_Option):
    """On Kubernetes, set variables from Secrets. Each value is `SECRET:KEY`, or `SECRET` if the key is the name."""

    variables: dict[str, str]

    _path = "spec.secretEnv"


@dataclass
class MinNodes(_Option):
    """Start with as few nodes as this if `num_nodes` do not fit."""

    count: int

    _path = "spec.trainer.minNodes"


@dataclass
class ProcsPerNode(_Option):
    """Start this many processes on each node."""

    count: int

    _path = "spec.trainer.numProcPerNode"


@dataclass
class TrainerCommand(_Option):
    """Run this command. It cannot go with a trainer that has a function."""

    command: list[str]

    _path = "spec.trainer.command"


@dataclass
class TrainerArgs(_Option):
    """Pass these arguments to the job's command. They cannot go with a trainer that has a function."""

    args: list[str]

    _path = "spec.trainer.args"


_Object = dict[str, Any]


@dataclass
class ContainerPatch:
    """Changes to the container with this name. The dicts are written as in a Kubernetes manifest."""

    name: str
    env: list[_Object] | None = None
    volume_mounts: list[_Object] | None = None
    security_context: _Object | None = None


@dataclass
class PodSpecPatch:
    """Changes to the spec of a runtime's pods. The dicts are written as in a Kubernetes manifest."""

    service_account_name: str | None = None
    volumes: list[_Object] | None = None
    init_containers: list[ContainerPatch] | None = None
    containers: list[ContainerPatch] | None = None
    image_pull_secrets: list[_Object] | None = None
    security_context: _Object | None = None
    node_selector: dict[str, str] | None = None
    affinity: _Object | None = None
    tolerations: list[_Object] | None = None
    scheduling_gates: list[_Object] | None = None


@dataclass
class PodTemplatePatch:
    """Changes to the metadata and the spec of a runtime's pods."""

    metadata: _Object | None = None
    spec: PodSpecPatch | None = None


@dataclass
class JobSpecPatch:
    """Changes to the spec of one of a runtime's Jobs."""

    template: PodTemplatePatch | None = None


@dataclass
class JobTemplatePatch:
    """Changes to the metadata and the spec of one of a runtime's Jobs."""

    metadata: _Object | None = None
    spec: JobSpecPatch | None = None


@dataclass
class ReplicatedJobPatch:
    """Changes to the runtime's replicated job with this name, such as `node`."""

    name: str
    template: JobTemplatePatch | None = None


@dataclass
class JobSetSpecPatch:
    """Changes to the replicated jobs of a runtime's JobSet."""

    replicated_jobs: list[ReplicatedJobPatch] | None = None


@dataclass
class JobSetTemplatePatch:
    """Changes to the metadata and the spec of a runtime's JobSet."""

    metadata: _Object | None = None
    spec: JobSetSpecPatch | None = None


@dataclass
class TrainingRuntimeSpecPatch:
    """Changes to a runtime's spec, which is what `RuntimePatch` takes."""

    template: JobSetTemplatePatch | None = None


@dataclass
class RuntimePatch:
    """Change the runtime's pods for this job, as with a volume or a node selector. It works only on Kubernetes."""

    training_runtime_spec: TrainingRuntimeSpecPatch | None = None

    def __call__(self, job_spec: dict[str, Any], trainer: object = None, backend: object = None) -> None:
        patches = job_spec.setdefault("spec", {}).setdefault("runtimePatches", [])
        # Kubernetes keys this list by `manager`, so each patch needs a different one.
        patch = {"manager": _PATCH_MANAGER + (f"-{len(patches) + 1}" if patches else "")}
        if self.training_runtime_spec is not None:
            patch["trainingRuntimeSpec"] = as_manifest(self.training_runtime_spec)
        patches.append(patch)
