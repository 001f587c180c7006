"""Works out exactly what a supervisor runs: the command, and each process's environment."""

import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shunter.core.control.actions import Launch
from shunter.core.frameworks.runtimes import find_runtime
from shunter.core.frameworks.variables import node_of
from shunter.executor import helper_programs
from shunter.executor.gpus.numbering import number_cards
from shunter.executor.gpus.shares import share_variables, without_parents_share
from shunter.executor.inputs import input_spec
from shunter.executor.machine import real_memory_bytes
from shunter.executor.ptrace import must_name_tracer
from shunter.executor.supervisor import protocol
from shunter.host.home import Home
from shunter.host.users import write_plain
from shunter.injob import places, startup, variables
from shunter.injob.processes import ranks
from shunter.manifests.on_host.path_rewrite import replace_paths
from shunter.model.containers import Download
from shunter.model.errors import ShunterError
from shunter.model.job import SETUP_STEP, Replica
from shunter.model.resources import Assignment, Node
from shunter.model.submission import Origin, Submission, unescape_os_text
from shunter.telemetry.ids import traceparent

if TYPE_CHECKING:
    from shunter.manifests.on_host.programs_of_job import ManifestPrograms

LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo0" if os.uname().sysname == "Darwin" else "lo"


def step_mark(uid: str, attempt: int, step: str) -> str:
    """Return the value that marks the environment of every process of a step.

    It lets them be found if their supervisor dies.
    """
    return f"{uid}/{attempt}/{step}"


def process_attributes(origin: Origin, directory: str) -> dict[str, Any]:
    """Return the part of a spec that gives a process its submitter's directory, umask, limits and CPUs."""
    return {
        "directory": str(Path(unescape_os_text(origin.directory), directory)),
        "umask": origin.umask,
        "limits": origin.limits,
        "niceness": origin.niceness,
        "cpus": origin.cpus,
    }


class LaunchSpec:
    """Builds the spec of each step of one attempt, and writes the files that a spec refers to."""

    def __init__(self, home: Home, node: Node, launch: Launch, submission: Submission) -> None:
        self._home, self._node, self._launch, self._submission = home, node, launch, submission
        self._folder = home.job(launch.job.uid)
        self._python = unescape_os_text(submission.origin.python)
        self._inherited = startup.without_hook(without_parents_share(unescape_environ(submission.origin.environ)))
        placed = zip(launch.job.replicas(), launch.status.plan, strict=True)
        self._replicas = {replica.step: (replica, assignment) for replica, assignment in placed}

    def for_step(self, step: str) -> dict[str, Any]:
        """Return the step's spec: the JSON that tells its supervisor what to run.

        This also creates the job's checkpoint folder, and writes the files that the spec refers to.
        """
        self._folder.checkpoints.mkdir(parents=True, exist_ok=True)
        origin = self._submission.origin
        if step == SETUP_STEP:
            spec = self._setup_spec()
        elif not self._submission.manifest:
            spec = self._replica_spec(*self._replicas[step])
        else:
            try:
                spec = self._manifest_replica_spec(*self._replicas[step])
            except ShunterError as error:
                # The manifest was valid when it was applied, so Shunter's version must have changed since.
                raise OSError(f"its manifest can no longer be read: {error}") from None
        attachment = self._submission.attachment
        if attachment.input and self._gets_input(step):
            spec["input"] = input_spec(attachment.input, self._folder, self._launch, step) | spec.get("input", {})
        for process in spec["processes"]:
            process |= startup.with_hook(spec["environ"] | process)
        return spec | {
            **process_attributes(origin, spec.get("directory", "")),
            "grace_seconds": self._launch.job.grace_seconds,
            "deadline": self._launch.deadline,
            "separate_stderr": attachment.separate_stderr,
            "names_tracer": must_name_tracer(),
        }

    def _gets_input(self, step: str) -> bool:
        """Tell whether the step gets the submitter's standard input, as only the first replica does."""
        return self._submission.attachment.input is not None and step == next(iter(self._replicas))

    def _setup_spec(self) -> dict[str, Any]:
        """Return the spec of the step `setup`, which downloads the job's data and installs its packages."""
        command, file = [self._python, helper_programs.START_SCRIPT, "install"], ""
        if self._submission.packages:
            cache, link = str(self._home.environments), str(self._folder.environment)
            file = self._write_package_request(self._folder.path, cache, link)
            command.append(file)
        if self._submission.downloads:
            request = {"downloads": self._downloads(), "cache": str(self._home.downloads), "packages_file": file}
            module = "shunter.executor.initializers.cache"
            command = helper_programs.write_request(self._python, module, self._file(SETUP_STEP, ".plan"), request)
        program = self._submission.programs.get(self._launch.job.roles[0].name)
        return {
            "command": command,
            "environ": {"PYTHONUNBUFFERED": "1"} | self._inherited | unescape_environ(program.env if program else {}),
            "processes": [self._process_variables(SETUP_STEP)],
        }

    def _write_package_request(self, folder: Path, cache: str, link: str) -> str:
        """Write the file that tells `injob.packages` what to install, and return its path."""
        packages = self._submission.packages
        assert packages is not None
        request = {
            "requirements": [unescape_os_text(text) for text in packages.requirements],
            "index_urls": packages.index_urls,
            "file": unescape_os_text(packages.file),
            "cache": cache,
            "link": link,
        }
        request_file = folder / "packages.json"
        write_plain(request_file, json.dumps(request).encode())
        return str(request_file)

    def _downloads(self) -> list[tuple[Download, str]]:
        """Return each download with the path of the link that `setup` makes to its files."""
        return [(each, str(self._folder.path / each.part)) for each in self._submission.downloads]

    def _download_paths(self) -> dict[str, str]:
        """Return the path at which the job finds each downloaded part, `dataset` or `model`."""
        return {each.part: link for each, link in self._downloads()}

    def _with_download_paths(self, text: str) -> str:
        """Return the text with /workspace/dataset and /workspace/model replaced by the real paths."""
        return replace_paths(text, {places.USUAL[part]: link for part, link in self._download_paths().items()})

    def _replica_spec(self, replica: Replica, assignment: Assignment) -> dict[str, Any]:
        """Return the spec of a replica that runs a command or a shipped function."""
        job, port = self._launch.job, self._launch.status.port
        assert port is not None
        program = self._submission.programs[replica.role.name]
        explicit = {name: self._with_download_paths(value) for name, value in unescape_environ(program.env).items()}
        environ = self._default_variables(replica, assignment) | self._inherited | explicit
        if find_runtime(job.runtime).framework == "jax":
            environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", f"{LOOPBACK}:{port}")
        python, own = self._python, self._process_variables(replica.step)
        if self._submission.packages:
            binaries = self._folder.environment / "bin"
            python = str(binaries / "python")
            own["VIRTUAL_ENV"] = str(self._folder.environment)
            own["PATH"] = os.pathsep.join([str(binaries), environ.get("PATH", os.defpath)])
        own |= self._card_variables(environ, replica, assignment)
        if function := self._function_file(replica.role.name):
            own[variables.FUNCTION_FILE] = function
        node = node_of(job, replica, LOOPBACK, port, find_runtime(job.runtime).framework)
        processes = [
            ranks.with_overrides(environ, given, explicit) | own
            for given in ranks.node_variables(node, program.own_launcher)
        ]
        words = [self._with_download_paths(unescape_os_text(word)) for word in program.command]
        command = [python, helper_programs.START_SCRIPT] if function else words
        # Libraries read their rank as they load, and installed packages give each job a Python of its own.
        warm = program.warm and bool(function) and job.world_size == 1 and not self._submission.needs_setup
        return {"command": command, "environ": environ, "processes": processes, "warm": warm}

    def _manifest_replica_spec(self, replica: Replica, assignment: Assignment) -> dict[str, Any]:
        """Return the spec of a replica from a manifest: one process, with its main container's command."""
        own = self._process_variables(replica.step)
        program = self._programs.program(replica.step, replica.role.name, own)
        environ = self._default_variables(replica, assignment) | self._inherited
        environ |= {name: self._with_download_paths(value) for name, value in program.env.items()}
        if coordinator := program.env.get("JAX_COORDINATOR_ADDRESS"):
            # JAX would listen on every interface.
            environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", coordinator)
        own |= self._card_variables(environ, replica, assignment)
        command = list(map(self._with_download_paths, program.command))
        return {"command": command, "environ": environ, "processes": [own], "directory": program.directory}

    @functools.cached_property
    def _programs(self) -> "ManifestPrograms":
        """The commands and variables of the manifest's pods."""
        from shunter.manifests.on_host.programs_of_job import ManifestPrograms

        assert self._submission.manifest is not None
        return ManifestPrograms(self._submission.manifest, self._launch, self._node)

    def _card_variables(self, environ: dict[str, str], replica: Replica, assignment: Assignment) -> dict[str, str]:
        """Return the variables that give a replica its GPUs, and its share of them."""
        if not (self._node.cards or assignment.cards):
            return {}
        result: dict[str, str] = {}
        if self._submission.containment is None:  # An engine is given the ids, and numbers a container's cards itself.
            assignment, result = number_cards(assignment, self._node, environ)
        result |= dict.fromkeys(("CUDA_VISIBLE_DEVICES", variables.CARDS), ",".join(assignment.cards))
        if any(card.isdecimal() for card in assignment.cards):
            # CUDA would number the cards fastest first, and NVML numbers them by their place on the bus.
            result["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        if assignment.card_bytes:
            shares = zip(assignment.cards, assignment.card_bytes, strict=True)
            totals = [real_memory_bytes(self._node, card) or share for card, share in shares]
            ledger = self._folder.step(self._launch.status.attempt, replica.step, ".hami")
            result |= share_variables(environ, assignment, totals, replica.role.processes, ledger)
        return result

    def _default_variables(self, replica: Replica, assignment: Assignment) -> dict[str, str]:
        """Return the variables that a replica gets unless the user sets them."""
        job = self._launch.job
        # Gloo otherwise uses whatever the host name resolves to, if it resolves at all.
        defaults = {"PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE}
        if job.world_size > 1 or replica.role.resources.cpu_millis:
            # Otherwise every process starts a thread for each core of the machine.
            threads = assignment.resources.cpu_millis // 1000 // replica.role.processes
            defaults["OMP_NUM_THREADS"] = str(max(1, threads))
        return defaults

    def _step_variables(self, step: str) -> dict[str, str]:
        """Return the variables that tell a process its job, attempt, step, trace and files."""
        job, attempt = self._launch.job, self._launch.status.attempt
        identity = {
            variables.JOB: job.name,
            variables.ATTEMPT: str(attempt),
            variables.STEP: step,
            variables.CHECKPOINT_DIR: str(self._folder.checkpoints),
            variables.TRACEPARENT: traceparent(job, attempt, step),
            variables.REPORTS_FILE: str(self._folder.reports(attempt)),
            variables.SPANS_FILE: str(self._folder.spans(attempt, step)),
            variables.STEP_MARK: step_mark(job.uid, attempt, step),
        }
        identity |= {places.VARIABLES[part]: path for part, path in self._download_paths().items()}
        identity |= self._submission.variables
        return identity | ({variables.TRACESTATE: job.trace.state} if job.trace.state else {})

    def _process_variables(self, step: str) -> dict[str, str]:
        """Return `_step_variables`, and the file in which a process that the supervisor starts can say why it fails."""
        return self._step_variables(step) | {variables.CAUSE_FILE: str(self._file(step, protocol.CAUSE))}

    def _file(self, step: str, suffix: str = "") -> Path:
        """Return the path of the step's file with this suffix, in this attempt."""
        return self._folder.step(self._launch.status.attempt, step, suffix)

    def _function_file(self, role: str) -> str | None:
        """Return the path of the role's shipped function, written if need be, or nothing for a command."""
        program, path = self._submission.programs[role], self._folder.path / f"{role}.function"
        if program.function_file or not program.function:
            return program.function_file
        if not path.exists() or path.stat().st_size != len(program.function):
            write_plain(path, program.function)
        return str(path)


def unescape_environ(environ: dict[str, str]) -> dict[str, str]:
    """Return the variables with the bytes restored that were escaped for JSON."""
    return {unescape_os_text(name): unescape_os_text(value) for name, value in environ.items()}
