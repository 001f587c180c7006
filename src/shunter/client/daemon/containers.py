"""The container backend. It is the local daemon, given jobs that name an engine."""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from shunter.client.daemon.connection import Connection
from shunter.client.daemon.jobs import LocalJobs
from shunter.client.encoding import encode_json
from shunter.client.jobs import CONTAINER, RuntimeView, Sources
from shunter.executor.containers.mounting import resolve_source
from shunter.model import views
from shunter.model.containers import PULL_POLICIES, ContainerSpec, Mount, PullPolicy
from shunter.model.errors import InvalidInputError

if TYPE_CHECKING:
    from shunter.client.request import JobRequest


class EngineChoice(NamedTuple):
    """Which container engine to use, and whether a job's containers are removed when it ends."""

    host: str | None = None
    runtime: str | None = None
    auto_remove: bool = True


class ContainerJobs(LocalJobs):
    """The daemon's jobs in one namespace, with new ones run in Docker or Podman containers."""

    backend = CONTAINER
    uses_images = True

    def __init__(self, connection: Connection, namespace: str, choice: EngineChoice | None) -> None:
        super().__init__(connection, namespace)
        self._choice = choice or EngineChoice()

    def runtime(self, name: str) -> RuntimeView:
        from shunter.core.frameworks.runtimes import find_runtime

        return super().runtime(name)._replace(image=find_runtime(name).image)

    def apply_manifests(self, sources: Sources) -> views.ChangeReport:
        from shunter.client.daemon.apply import apply_files

        return apply_files(self.connection, self.namespace, sources, self._check_engine)

    def _check_engine(self, images: Iterable[tuple[str, PullPolicy]]) -> ContainerSpec:
        """Return how a job is to use the engine, having checked that it answers and can get these images.

        A fault raises here, at submit, instead of failing the job after it has waited in its queue.
        """
        from shunter.executor.containers.client import connect, find_engine
        from shunter.executor.containers.images import must_pull

        engine = find_engine(self._choice.host, self._choice.runtime)
        with connect(engine) as api:
            pulls = [must_pull(api, image, policy) for image, policy in images]
        return ContainerSpec(engine=engine, pulls=any(pulls), auto_remove=self._choice.auto_remove)

    def _prepare(self, request: "JobRequest") -> "JobRequest":
        """Check the request's container options, and return it with the container spec that they describe."""
        from shunter.client import images
        from shunter.client.daemon.submitting import choose_runtime

        request = images.with_project(request)
        policies = {each.lower(): each for each in PULL_POLICIES}
        if (policy := policies.get(str(request.pull_policy or "IfNotPresent").lower())) is None:
            raise InvalidInputError(f"the pull policy {request.pull_policy!r} is not one of {', '.join(PULL_POLICIES)}")
        image, mounts = request.image or choose_runtime(request).image, tuple(map(_parse_volume, request.volumes))
        paths = (request.directory or "", *(each.source + each.target for each in mounts))
        texts = [*request.command, *request.env, *request.env.values(), *paths]
        encode_json(texts, "an argument, variable or path is not valid Unicode, which an engine needs")
        containment = replace(
            self._check_engine([(image, policy)]),
            image=image,
            keeps_entrypoint=request.keeps_entrypoint,
            directory=request.directory or "",
            python_path=images.python_path(request.project) if request.project else (),
            pull_policy=policy,
            mounts=mounts,
        )
        return dataclasses.replace(request, image=None, containment=containment)


def _parse_volume(text: str) -> Mount:
    """Return the mount that a value of --volume asks for."""
    from shunter.client.request import parse_volume

    source, target, read_only, is_claim = parse_volume(text)
    is_name = re.fullmatch(r"[A-Za-z0-9][\w.-]*", source, re.ASCII)
    if is_claim and not is_name:
        raise InvalidInputError(f"--volume: {source!r} cannot be the name of a claim")
    if is_claim or (is_name and len(source) > 1 and not os.path.exists(source)):
        return Mount(source, target, read_only, "volume")
    mount = Mount(os.path.abspath(os.path.expanduser(source)), target, read_only)
    resolve_source(mount)  # This only checks the source. Its symbolic links are resolved again at each start.
    return mount
