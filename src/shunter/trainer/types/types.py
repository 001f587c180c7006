"""What `TrainerClient` takes and returns. Names, fields and their order are Kubeflow's; ours come last."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import Any

from shunter.trainer.types.initializers import (
    DataCacheInitializer,
    HuggingFaceDatasetInitializer,
    HuggingFaceModelInitializer,
    Initializer,
    S3DatasetInitializer,
    S3ModelInitializer,
)
from shunter.trainer.types.torchtune import (
    DataFormat,
    DataType,
    LoraConfig,
    Loss,
    TorchTuneConfig,
    TorchTuneInstructDataset,
)

__all__ = [
    "BuiltinTrainer",
    "CustomTrainer",
    "CustomTrainerContainer",
    "DataCacheInitializer",
    "DataFormat",
    "DataType",
    "Event",
    "HuggingFaceDatasetInitializer",
    "HuggingFaceModelInitializer",
    "Initializer",
    "LoraConfig",
    "Loss",
    "Runtime",
    "RuntimeKind",
    "RuntimeTrainer",
    "S3DatasetInitializer",
    "S3ModelInitializer",
    "Step",
    "TorchTuneConfig",
    "TorchTuneInstructDataset",
    "TrainJob",
    "TrainJobTemplate",
    "TrainerType",
]

UNKNOWN = "Unknown"


def _default_index_urls() -> list[str]:
    return [url for url in os.environ.get("DEFAULT_PIP_INDEX_URLS", "").split(",") if url]


@dataclass
class CustomTrainer:
    """A Python function, called with `func_args` as keywords in every process of the job.

    `resources_per_node` takes `cpu`, `memory` and `gpu`. With no `pip_index_urls`, pip's own settings apply.
    """

    func: Callable[..., Any]
    func_args: dict[str, Any] | None = None
    image: str | None = None
    packages_to_install: list[str] | None = None
    pip_index_urls: list[str] = field(default_factory=_default_index_urls)
    num_nodes: int | None = None
    resources_per_node: dict[str, Any] | None = None
    env: dict[str, str] | None = None


@dataclass
class CustomTrainerContainer:
    """An image. The local backend uses no images, so there it needs a `TrainerCommand`."""

    image: str
    num_nodes: int | None = None
    resources_per_node: dict[str, Any] | None = None
    env: dict[str, str] | None = None


@dataclass
class BuiltinTrainer:
    config: TorchTuneConfig


class TrainerType(Enum):
    CUSTOM_TRAINER = "CustomTrainer"
    BUILTIN_TRAINER = "BuiltinTrainer"


class RuntimeKind(Enum):
    CLUSTER_TRAINING_RUNTIME = "ClusterTrainingRuntime"
    TRAINING_RUNTIME = "TrainingRuntime"


@dataclass
class RuntimeTrainer:
    trainer_type: TrainerType
    framework: str
    image: str
    num_nodes: int = 1
    device: str = UNKNOWN
    device_count: str = UNKNOWN
    _command: tuple[str, ...] = field(default=(), init=False, repr=False, compare=False)

    @property
    def command(self) -> tuple[str, ...]:
        """What a job with no function and no `TrainerCommand` runs."""
        return self._command

    def set_command(self, command: tuple[str, ...]) -> None:
        self._command = tuple(command)


@dataclass
class Runtime:
    name: str
    trainer: RuntimeTrainer
    kind: RuntimeKind
    pretrained_model: str | None = None


@dataclass
class Step:
    """One replica. `status` is a pod phase: Pending, Running, Succeeded or Failed."""

    name: str
    status: str | None
    pod_name: str
    device: str = UNKNOWN
    device_count: str = UNKNOWN
    exit_code: int | None = None


@dataclass
class TrainJob:
    """`status` is Created, Running, Complete or Failed. `state` also tells Queued, Suspended and the rest."""

    name: str
    runtime: Runtime
    steps: list[Step]
    num_nodes: int
    creation_timestamp: datetime
    status: str = UNKNOWN
    state: str = UNKNOWN
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    attempts: int = 0
    queue: str = ""
    priority: int = 0
    start_time: datetime | None = None
    end_time: datetime | None = None
    metrics: dict[str, float | str] = field(default_factory=dict)
    progress_percent: float | None = None
    estimated_remaining_seconds: float | None = None
    checkpoint_dir: str | None = None
    trace_id: str = ""


@dataclass
class Event:
    involved_object_kind: str
    involved_object_name: str
    message: str
    reason: str
    event_time: datetime


@dataclass
class TrainJobTemplate:
    """Arguments for `train`: `client.train(**template)`."""

    trainer: CustomTrainer
    runtime: str | Runtime | None = None
    initializer: Initializer | None = None

    def keys(self) -> list[str]:
        return ["trainer", "runtime", "initializer"]

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)
