"""The parts of a `RuntimePatch`, from the innermost outwards."""

from dataclasses import dataclass
from typing import Any

_Object = dict[str, Any]


@dataclass
class ContainerPatch:
    name: str
    env: list[_Object] | None = None
    volume_mounts: list[_Object] | None = None
    security_context: _Object | None = None


@dataclass
class PodSpecPatch:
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
    metadata: _Object | None = None
    spec: PodSpecPatch | None = None


@dataclass
class JobSpecPatch:
    template: PodTemplatePatch | None = None


@dataclass
class JobTemplatePatch:
    metadata: _Object | None = None
    spec: JobSpecPatch | None = None


@dataclass
class ReplicatedJobPatch:
    name: str
    template: JobTemplatePatch | None = None


@dataclass
class JobSetSpecPatch:
    replicated_jobs: list[ReplicatedJobPatch] | None = None


@dataclass
class JobSetTemplatePatch:
    metadata: _Object | None = None
    spec: JobSetSpecPatch | None = None


@dataclass
class TrainingRuntimeSpecPatch:
    template: JobSetTemplatePatch | None = None
