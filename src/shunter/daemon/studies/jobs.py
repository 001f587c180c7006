"""Builds each trial's job from the study's template and the trial's values."""

import asyncio
import contextlib
import functools
import os
import shlex
import shutil
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import json
from msgspec.structs import replace

from shunter.core.tuning import placeholders
from shunter.core.tuning.settings import checkpoint_folder, hands_over_checkpoints
from shunter.daemon.store.store import Store
from shunter.daemon.studies.source_files import CodeVersion
from shunter.daemon.studies.trial_paths import TrialPaths, job_uid
from shunter.executor.ports import free_ports
from shunter.host.home import Home
from shunter.host.users import is_acting, open_plain, write_plain
from shunter.injob import variables
from shunter.model.containers import ContainerSpec, Mount
from shunter.model.errors import ConflictError, InvalidInputError
from shunter.model.studies.study import Range, Study, as_argument
from shunter.model.studies.trials import Trial
from shunter.model.submission import Program, StudySubmission, Submission, escape_os_text, unescape_os_text
from shunter.telemetry.study_spans import trial_context

if TYPE_CHECKING:
    from shunter.daemon.studies.experiments import LocalExperiment

_LONGEST_TITLE = 500


def sample_trial(study: Study) -> Trial:
    """Return a stand-in trial with the first value of each parameter."""
    values = {each.name: each.low if isinstance(each, Range) else each.values[0] for each in study.space}
    return Trial(number=0, name=study.trial_name(0), parameters=values, created_at=0)


class TrialJobs:
    """Builds the jobs of one study's trials, and prepares their files."""

    def __init__(self, home: Home, submitted: StudySubmission) -> None:
        self.submitted, self.study, self.paths = submitted, submitted.study, TrialPaths(home, submitted.study)
        self._ports: dict[int, int] = {}

    @functools.cached_property
    def experiment(self) -> "LocalExperiment":
        """The study's Experiment, adapted to this machine. Its code is imported only for a study that has one."""
        from shunter.daemon.studies.experiments import LocalExperiment

        return LocalExperiment(self.submitted, self.paths)

    @functools.cached_property
    def _code(self) -> CodeVersion:
        """The watcher of the source files that the trials' command names."""
        if self.submitted.template:
            words = [word for program in self.submitted.template.programs.values() for word in program.command]
        else:
            words = [json.encode(self.submitted.manifest).decode()]
        return CodeVersion(map(unescape_os_text, words), unescape_os_text(self.submitted.origin.directory))

    async def code_digest(self) -> str:
        """Return a digest of the source files that a trial would run now, or "" if none is known."""
        return await asyncio.to_thread(self.paths.home.act, self._code.digest)

    def has_checkpoints(self, number: int) -> bool:
        """Return whether the trial has checkpoint files to hand over to its children."""
        if not hands_over_checkpoints(self.study.algorithm):
            return False
        with self.paths.home.acting(), contextlib.suppress(OSError), os.scandir(self.paths.checkpoints(number)) as it:
            return any(it)
        return False

    def check_inheritance(self, parents: Iterable[Trial]) -> None:
        """Raise ConflictError if one of these trials left checkpoints that have since been removed."""
        if lost := [each.name for each in parents if each.left_checkpoints and not self.has_checkpoints(each.number)]:
            raise ConflictError(
                f"pbt cannot go on from {', '.join(lost[:5])}, whose checkpoints have been removed; start a new study"
            )

    async def prepare(self, trial: Trial) -> None:
        """Create the trial's metrics folder, function file and inherited checkpoints.

        It is safe to repeat until the job is submitted.
        """
        home = self.paths.home
        if metrics := self.paths.metrics(trial.number):
            with home.acting():
                (metrics if self.paths.is_folder else metrics.parent).mkdir(parents=True, exist_ok=True)
        for program in self.submitted.template.programs.values() if self.submitted.template else ():
            path = self.paths.function
            with home.acting():
                if not program.function or (path.exists() and path.stat().st_size == len(program.function)):
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
            await asyncio.to_thread(home.act, write_plain, path, program.function)
        if trial.parent is not None and hands_over_checkpoints(self.study.algorithm):
            await asyncio.to_thread(home.act, self._copy_checkpoints, trial.parent, trial.number)

    def submission(self, trial: Trial) -> Submission:
        """Return the job that runs this trial, ready to be submitted."""
        environ, template = self.variables(trial), self.submitted.template
        if template is None:
            built = self.paths.home.act(self.experiment.submission, trial)
        else:
            programs = {role: self._fill_program(each, trial) for role, each in template.programs.items()}
            (program, *_) = programs.values()
            environ |= {variables.TUNED: "1"} if program.function_file else {}
            built = replace(template, programs=programs, job=replace(template.job, title=self._title(program, trial)))
        study = self.study
        job = replace(built.job, uid=job_uid(study, trial.number), name=trial.name, trace=trial_context(study))
        job = replace(job, owner=study.owner, namespace=study.namespace)
        containment = built.containment and self._with_trial_mounts(built.containment, trial.number)
        return replace(built, job=job, variables=built.variables | environ, containment=containment)

    def variables(self, trial: Trial) -> dict[str, str]:
        """Return the environment variables that tell a trial its name, its parameters and where its metrics go.

        For a Prometheus collector it assigns the trial a port, which is kept until `release_port`.
        """
        environ = {
            variables.STUDY: self.study.name,
            variables.TRIAL: trial.name,
            variables.KATIB_TRIAL: trial.name,
            variables.PARAMETERS: placeholders.as_variable(trial.parameters),
        }
        if self.paths.has_db_manager:
            environ[variables.DB_MANAGER] = self.paths.db_manager
        if place := self._assign_location(trial.number):
            environ[variables.METRICS_PORT if place.isdecimal() else variables.METRICS_PATH] = place
        return environ

    def metrics_location(self, number: int, store: Store) -> str:
        """Return the path or port for metrics that the trial's job was given, maybe by an earlier daemon."""
        if self.study.collector.kind == "PrometheusMetric" and number not in self._ports:
            self._ports[number] = int(store.submission(job_uid(self.study, number)).variables[variables.METRICS_PORT])
        return self._assign_location(number)

    def release_port(self, number: int) -> None:
        """Free the port on which an ended trial served its metrics."""
        self._ports.pop(number, None)

    def _with_trial_mounts(self, containment: ContainerSpec, number: int) -> ContainerSpec:
        """Return the container's spec with the trial's folders and the DB manager's socket mounted, and its port open.

        A folder is mounted at its own path, and also where an Experiment's template has it.
        """
        paths, collector = self.paths, self.study.collector
        written = {str(paths.checkpoints(number)): checkpoint_folder(self.study.algorithm)}
        if metrics := paths.metrics(number):
            folder_of = str if paths.is_folder else os.path.dirname
            written[folder_of(metrics)] = folder_of(collector.path)
        mounts = [Mount(path, path, kind="folder") for path in written]
        if self.submitted.manifest:
            mounts += [
                Mount(path, other) for path, other in written.items() if other.startswith("/") and other.strip("/")
            ]
        if paths.has_db_manager:
            socket_folder = os.path.dirname(paths.db_manager.partition(":")[2])
            mounts.append(Mount(socket_folder, socket_folder, read_only=True))
        ports = (int(self._assign_location(number)),) if collector.kind == "PrometheusMetric" else ()
        return replace(containment, mounts=(*containment.mounts, *mounts), ports=ports)

    def _assign_location(self, number: int) -> str:
        """Return the path or port for the trial's metrics, or "". A port is chosen on first use."""
        if self.study.collector.kind != "PrometheusMetric":
            return str(self.paths.metrics(number) or "")
        if number not in self._ports:
            self._ports[number] = self.study.collector.port or free_ports(1, self._ports.values())
        return str(self._ports[number])

    def _fill_program(self, program: Program, trial: Trial) -> Program:
        """Return the program with the trial's values in its placeholders, or with the path of its function's file."""
        if program.function:
            return replace(program, function=b"", function_file=str(self.paths.function))
        values = {placeholders.TRIAL: trial.name, placeholders.METRICS: self._assign_location(trial.number)}
        values |= {name: as_argument(value) for name, value in trial.parameters.items()}

        def value_of(name: str) -> str:
            if name not in values or "\0" in values[name]:
                raise InvalidInputError(f"the placeholder {{{name}}} has no value that a command could take")
            return values[name]

        def fill_text(text: str) -> str:
            return escape_os_text(placeholders.fill(unescape_os_text(text), value_of))

        env = {name: fill_text(value) for name, value in program.env.items()}
        return replace(program, command=tuple(map(fill_text, program.command)), env=env)

    def _title(self, program: Program, trial: Trial) -> str:
        """Return the title of a trial's job: its command, or its function's call with the trial's values."""
        if program.command:
            return shlex.join(map(unescape_os_text, program.command)).encode(errors="replace").decode()[:_LONGEST_TITLE]
        values = ", ".join(f"{name}={value!r}" for name, value in trial.parameters.items())
        return f"{self.study.title.removesuffix('()')}({values})"[:_LONGEST_TITLE]

    def _copy_checkpoints(self, parent: int, child: int) -> None:
        """Replace the child trial's checkpoints with a copy of the parent's."""
        source, target = self.paths.checkpoints(parent), self.paths.checkpoints(child)
        shutil.rmtree(target, ignore_errors=True)
        if source.exists():
            shutil.copytree(source, target, symlinks=True, copy_function=_copy_plain if is_acting() else shutil.copy2)


def _copy_plain(source: str, target: str) -> None:
    """Copy a file with its times and mode, and refuse anything but a regular file."""
    with open(source, "rb", opener=open_plain) as reading, open(target, "wb", opener=open_plain) as writing:
        shutil.copyfileobj(reading, writing)
    shutil.copystat(source, target)
