"""Builds the specs of a job that runs in containers. Each has the supervisor run `step.py` with a plan."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from shunter import injob
from shunter.core.frameworks.runtimes import find_runtime
from shunter.core.frameworks.variables import node_of
from shunter.executor import helper_programs
from shunter.executor.containers.plan import INJOB, LIBRARY, LONGEST_LABEL, PYTHON, START, Container, Plan, Site
from shunter.executor.launch_spec import LaunchSpec, process_attributes
from shunter.executor.supervisor import protocol
from shunter.host.home import open_private
from shunter.host.users import open_plain
from shunter.injob import places, variables
from shunter.injob.pod.beside import package_init_source
from shunter.injob.processes import launchers, ranks
from shunter.model.containers import ContainerSpec, Mount
from shunter.model.job import SETUP_STEP, Job, Replica, leading_step
from shunter.model.resources import Assignment
from shunter.model.submission import Program

if TYPE_CHECKING:
    from shunter.executor.containers.pods import Pods

_NAME_IN_NETWORK = 16
_FUNCTION = "/shunter/function"
_ENVIRONMENTS, _SETUP = "/shunter/environments", "/shunter/setup"
_ENVIRONMENT = f"{_SETUP}/environment"
_OUR_INJOB = str(Path(injob.__file__).parent)
_PYTHON_PATH = f"{INJOB}/startup:{LIBRARY}"


class ContainerLaunchSpec(LaunchSpec):
    """The launch spec of a job in containers.

    A container is given only its own files of the job's folder, at the paths that they have outside.
    """

    @property
    def _container_spec(self) -> ContainerSpec:
        assert self._submission.containment is not None
        return self._submission.containment

    def _setup_spec(self) -> dict[str, Any]:
        """Return the spec of `setup`, which pulls images, downloads data and installs packages."""
        wanted, containers = self._container_spec, []
        if self._submission.packages:
            folder = self._folder.path / "setup"
            folder.mkdir(exist_ok=True)
            self._write_package_request(folder, _ENVIRONMENTS, _ENVIRONMENT)
            explicit = self._submission.programs[self._launch.job.roles[0].name].env
            installer = Container(
                name=SETUP_STEP,
                image=wanted.image,
                pull_policy=wanted.pull_policy,
                command=[PYTHON, START, "install", f"{_SETUP}/packages.json"],
                env={"PYTHONUNBUFFERED": "1"} | explicit | self._step_variables(SETUP_STEP),
                directory=wanted.directory,
                mounts=self._mounts(SETUP_STEP),
            )
            containers.append(installer)
        return self._step_spec(
            SETUP_STEP,
            pulls=self._pods.images() if self._submission.manifest else [(wanted.image, wanted.pull_policy)],
            downloads=self._downloads(),
            download_cache=str(self._home.downloads),
            containers=containers,
            host_names=[SETUP_STEP],
        )

    def _replica_spec(self, replica: Replica, assignment: Assignment) -> dict[str, Any]:
        """Return the spec of a replica that runs a command or a shipped function in one container."""
        job, wanted = self._launch.job, self._container_spec
        program = self._submission.programs[replica.role.name]
        own, mounts = self._step_variables(replica.step), self._mounts(replica.step)
        prepended = {"PYTHONPATH": ":".join([_PYTHON_PATH, *wanted.python_path])}
        if self._submission.packages:
            own["VIRTUAL_ENV"], prepended["PATH"] = _ENVIRONMENT, f"{_ENVIRONMENT}/bin"
        if function := self._function_file(replica.role.name):
            own[variables.FUNCTION_FILE] = _FUNCTION
            mounts.append(Mount(function, _FUNCTION, read_only=True))
        env = self._default_variables(replica, assignment) | program.env
        leader = f"{_host_name(job, job.roles[0].name, 0)}.{job.name}"
        node = node_of(job, replica, leader, ranks.USUAL_PORT, find_runtime(job.runtime).framework)
        # An image's own command runs once on each node, as on a cluster, and may or may not start more.
        own_launcher = node.processes > 1 if wanted.keeps_entrypoint and program.own_launcher else program.own_launcher
        processes = [ranks.with_overrides(env, ours, program.env) for ours in ranks.node_variables(node, own_launcher)]
        container = Container(
            name=replica.step,
            image=wanted.image,
            pull_policy=wanted.pull_policy,
            command=[PYTHON, START] if function else list(program.command),
            keeps_entrypoint=wanted.keeps_entrypoint,
            env=env | processes[0] | own | self._card_variables(env, replica, assignment),
            processes=processes if len(processes) > 1 or _names_a_launcher(program) else [],
            prepended=prepended,
            directory=wanted.directory,
            mounts=mounts,
            cpu_millis=replica.role.resources.cpu_millis,
            memory_bytes=replica.role.resources.memory_bytes,
            cards=assignment.cards,
        )
        host = _host_name(job, replica.role.name, replica.node_rank)
        return self._step_spec(replica.step, containers=[container], host_names=[host, f"{host}.{job.name}"])

    def _manifest_replica_spec(self, replica: Replica, assignment: Assignment) -> dict[str, Any]:
        """Return the spec of a replica from a manifest: its init containers, then its main one."""
        step, own = replica.step, self._step_variables(replica.step)
        *first, main = self._pods.containers(replica, own, self._file(step, ".scratch"))
        env = self._default_variables(replica, assignment) | main.env
        main = msgspec.structs.replace(
            main,
            env=env | own | self._card_variables(env, replica, assignment),
            prepended={"PYTHONPATH": _PYTHON_PATH},
            mounts=[*main.mounts, *self._mounts(step)],
            cards=assignment.cards,
        )
        return self._step_spec(step, containers=[*first, main], host_names=self._pods.host_names(step))

    @functools.cached_property
    def _pods(self) -> "Pods":
        from shunter.executor.containers.pods import Pods

        assert self._submission.manifest is not None
        return Pods(self._submission.manifest, self._launch, self._node, self._container_spec, self._home)

    def _step_spec(self, step: str, **parts: Any) -> dict[str, Any]:
        """Write the step's plan, its sweep file and any input FIFO, and return the spec that runs the plan.

        `parts` are further fields of the plan.
        """
        job, wanted = self._launch.job, self._container_spec
        site = Site(
            engine=wanted.engine,
            uid=job.uid,
            attempt=self._launch.status.attempt,
            step=step,
            network=f"shunter-{job.name[:_NAME_IN_NETWORK]}-{job.uid[:8]}",
            lock=str(self._folder.path / "network.lock"),
            scratch=str(self._file(step, ".scratch")),
            auto_remove=wanted.auto_remove,
        )
        # Docker publishes a name only once its container runs, and not every program tries again.
        leader = leading_step(job.steps())
        fifo = str(self._file(step, ".input")) if self._gets_input(step) else ""
        if fifo:
            with contextlib.suppress(FileExistsError):
                os.mkfifo(fifo, 0o600)
        plan = Plan(
            site=site,
            job=job.name,
            stem=str(self._file(step)),
            grace_seconds=job.grace_seconds,
            separate_stderr=self._submission.attachment.separate_stderr,
            input_fifo=fifo,
            claims=str(self._home.volumes / job.namespace),
            is_shared=self._home.shared,
            is_alone=job.replica_count == 1 or step == SETUP_STEP,
            leader=str(self._file(leader)) if step != leader and leader in self._launch.steps else "",
            ports=wanted.ports if step == leader else (),
            shared_memory_bytes=self._node.memory_bytes // 2,  # As on the host. The usual 64 MiB starve data loaders.
            **parts,
        )
        command = helper_programs.write_request(
            self._python, "shunter.executor.containers.step", self._file(step, ".plan"), plan
        )
        sweeper = [self._python, helper_programs.START_SCRIPT, "through", "sweep", msgspec.json.encode(site).decode()]
        sweep = {"command": sweeper, "environ": self._inherited, **process_attributes(self._submission.origin, "/")}
        with open(self._file(step, protocol.SWEEP), "w", opener=open_private) as file:
            json.dump(sweep, file)
        environ = self._inherited | {"PYTHONUNBUFFERED": "1"}
        spec = {"command": command, "environ": environ, "processes": [self._process_variables(step)], "directory": "/"}
        return spec | ({"input": {"fifo": fifo}} if fifo else {})

    def _mounts(self, step: str) -> list[Mount]:
        """Return the mounts of the step's container, and create the job's files among them."""
        folder, attempt = self._folder, self._launch.status.attempt
        first = folder.path / "first-file.py"
        with open(first, "a+b", opener=open_plain) as file:
            if os.pread(file.fileno(), len(package_init_source()) + 1, 0) != package_init_source():
                file.truncate(0)
                file.write(package_init_source())
        journals = folder.reports(attempt), folder.spans(attempt, step)
        for journal in journals:
            os.close(open_private(journal, os.O_WRONLY | os.O_CREAT))
        is_replica = step != SETUP_STEP
        earlier = filter(None, self._submission.variables.get(variables.AFTER_DIRS, "").split(os.pathsep))
        mounts = [
            *self._container_spec.mounts,
            *(Mount(path, path, read_only=True) for path in earlier if os.path.isdir(path)),
            Mount(str(first), f"{LIBRARY}/shunter/__init__.py", read_only=True),
            Mount(_OUR_INJOB, INJOB, read_only=True),
            *(Mount(str(path), str(path)) for path in (folder.checkpoints, *journals)),
            *(Mount(link, places.USUAL[each.part], read_only=True) for each, link in self._downloads() if is_replica),
        ]
        if self._submission.packages:
            mounts.append(Mount(str(self._home.environments / "containers"), _ENVIRONMENTS, is_replica, "folder"))
            mounts.append(Mount(str(folder.path / "setup"), _SETUP, is_replica))
        return mounts

    def _card_variables(self, environ: dict[str, str], replica: Replica, assignment: Assignment) -> dict[str, str]:
        """Return the variables of a GPU share, as a container needs them.

        A container sees only its own cards, numbered from 0, so the variables that name cards are left out. HAMi-core's
        ledger goes into the container's own /tmp.
        """
        ledger = str(self._file(replica.step, ".hami"))
        return {
            name: value.replace(ledger, "/tmp/cudevshr.cache")
            for name, value in super()._card_variables(environ, replica, assignment).items()
            if name not in ("CUDA_VISIBLE_DEVICES", variables.CARDS)
        }

    def _default_variables(self, replica: Replica, assignment: Assignment) -> dict[str, str]:
        defaults = super()._default_variables(replica, assignment)
        del defaults["GLOO_SOCKET_IFNAME"]
        return defaults

    def _download_paths(self) -> dict[str, str]:
        return {each.part: places.USUAL[each.part] for each in self._submission.downloads}


def _names_a_launcher(program: Program) -> bool:
    """Tell whether the job starts its own ranks with a command that names a known launcher, such as torchrun.

    Its image then has Python, which `injob.contained` needs.
    """
    words = " ".join(program.command).split()
    return program.own_launcher and any(map(launchers.launcher_named, words, [*words[1:], ""]))


def _host_name(job: Job, role: str, rank: int) -> str:
    """Return a replica's host name, cut to fit DNS. The network is the job's own, so it is still unique."""
    ending = f"-{role}-0-{rank}"
    return job.name[: LONGEST_LABEL - len(ending)] + ending
