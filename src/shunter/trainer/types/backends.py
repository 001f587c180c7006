"""Backend configs."""

from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass(kw_only=True)
class LocalProcessBackendConfig:
    """`cleanup_venv` has no effect: a job has no environment of its own, only a shared cached one."""

    _backend: ClassVar[str] = "local"
    cleanup_venv: bool = True
    namespace: str | None = None


@dataclass(kw_only=True)
class KubernetesBackendConfig:
    """`client_configuration` is refused: it belongs to a Kubernetes client that Shunter does not use."""

    _backend: ClassVar[str] = "kubernetes"
    namespace: str | None = None
    config_file: str | None = None
    context: str | None = None
    client_configuration: Any = None


@dataclass(kw_only=True)
class TrainingRuntimeSource:
    sources: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class ContainerBackendConfig:
    """`runtime_source` and the initializers' images have no effect: the runtimes are built in, and Shunter fetches.

    `volumes` are as `docker run --volume` takes them, and every job of the client gets them.
    """

    _backend: ClassVar[str] = "container"
    pull_policy: str = "IfNotPresent"
    auto_remove: bool = True
    container_host: str | None = None
    container_runtime: str | None = None
    runtime_source: TrainingRuntimeSource = field(default_factory=TrainingRuntimeSource)
    dataset_initializer_image: str | None = None
    model_initializer_image: str | None = None
    initializer_timeout: int = 600
    volumes: list[str] = field(default_factory=list)
    namespace: str | None = None


BackendConfig = LocalProcessBackendConfig | KubernetesBackendConfig | ContainerBackendConfig
