"""Runs a pod's processes as the spec from `shunter.client.kubernetes.trainjob` says."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time

from shunter.injob import startup, variables
from shunter.injob.pod import FUNCTION_FILE, SPEC_FILE
from shunter.injob.pod.export import Exporter
from shunter.injob.pod.output import Output
from shunter.injob.pod.processes import STOP_SIGNALS, Processes, exit_on_stop_signals
from shunter.injob.processes import ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_START_SCRIPT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "start.py")
_TERMINATION_LOG = "/dev/termination-log"
_MESSAGE_BYTES = 2000
_NAME_SECONDS = 60
_RENDEZVOUS = "PET_RDZV_ENDPOINT"
_MPI_HOSTFILE = "OMPI_MCA_orte_default_hostfile"
_MPI_RANK = "OMPI_COMM_WORLD_RANK"
_FOR_EVERY_RANK = (
    *(variables.JOB, variables.ATTEMPT, variables.STEP, variables.TRACEPARENT, variables.TRACESTATE),
    *(variables.CHECKPOINT_DIR, variables.AFTER_DIRS),
)
_TIMED_OUT = 124


def main(folder: str, command: list[str]) -> int:
    """Run the spec in the folder, and return the exit code of the first process to fail, or 0."""
    exit_on_stop_signals()
    with open(os.path.join(folder, SPEC_FILE), encoding="utf-8") as file:
        launcher = _Launcher(folder, json.load(file))
    try:
        return launcher.run(command)
    except SystemExit as ending:
        if isinstance(ending.code, str):
            _write_termination_message(ending.code)
        raise
    finally:
        launcher.exporter.finish()


class _Launcher:
    """Installs a pod's packages and runs its processes, directly or through torchrun or mpirun."""

    def __init__(self, folder: str, spec: dict[str, Any]) -> None:
        if variables.PACKAGES in spec["env"]:
            spec["packages"] = json.loads(os.environ[variables.PACKAGES])
        self._folder, self._spec = folder, spec
        self._output = Output(lambda record: self.exporter.export(record))
        self.exporter: Exporter = Exporter(self._output.note)
        self._journal_path = os.path.join(folder, "journal")
        os.mkfifo(self._journal_path, 0o600)
        # For writing too, so that it never reads as ended.
        self._journal = os.open(self._journal_path, os.O_RDWR | os.O_NONBLOCK)
        self._explicit = {name: os.environ[name] for name in spec["env"] if name in os.environ}

    def run(self, command: list[str]) -> int:
        """Run the command, or the shipped function, for each of the pod's ranks, and return the exit code."""
        spec, is_rank = self._spec, _MPI_RANK in os.environ
        if hook := os.environ.get(variables.HOOK):
            return self._call_hook(hook)
        self._enter_project()
        if _MPI_HOSTFILE in os.environ and not is_rank and not spec["own_launcher"]:
            return self._run_processes(*self._mpirun_command(command)).exit_code
        environ, python = self._base_environ(), sys.executable
        if spec["packages"]:
            request = self._write_package_request()
            installing = self._run_processes([python, _START_SCRIPT, "install", request], [environ])
            if installing.exit_code or installing.stopped:
                return installing.exit_code or 128 + signal.SIGTERM
            python = self._enter_environment(environ)
        if spec["function"]:
            command = [python, _START_SCRIPT]
            environ[variables.FUNCTION_FILE] = os.path.join(self._folder, FUNCTION_FILE)
        if spec["gpus"] and spec["idle_seconds"]:
            from shunter.injob.pod import cards

            cards.watch_in_thread(self._journal, spec["idle_seconds"])
        if _RENDEZVOUS in environ:
            # In an elastic job ranks are given out as nodes come and go, which only torchrun can do.
            torchrun = [] if spec["own_launcher"] else [python, "-m", "torch.distributed.run", "--no-python"]
            return self._run_processes([*torchrun, *command], [environ]).exit_code
        if is_rank:
            node, local_rank = _layout_from_mpirun()
            per_process = [ranks.process_variables(node, local_rank)]
        else:
            node = ranks.read_layout(os.environ, spec["gpus"] or _count_cards())
            node.framework, node.run_id = spec["framework"], os.environ.get(variables.JOB, node.run_id)
            per_process = ranks.node_variables(node, spec["own_launcher"])
        if spec["cpus"] or node.processes > 1:  # Otherwise every process starts a thread for each core of the machine.
            environ.setdefault("OMP_NUM_THREADS", str(max(1, spec["cpus"] // node.processes)))
        if not is_rank and node.count * node.processes > 1:
            _wait_for_dns([node.host])
        # The operator cannot know whether the command starts processes of its own, so we set the ranks again.
        for name in ranks.EVERY_VARIABLE - self._explicit.keys():
            environ.pop(name, None)
        environments = [environ | ranks.with_overrides(environ, own, self._explicit) for own in per_process]
        return self._run_processes(command, environments).exit_code

    def _enter_project(self) -> None:
        """Unpack the job's snapshot if it has one, and change to its working directory if it names one."""
        if snapshot := self._spec["snapshot"]:
            from shunter.injob.pod import project

            project.unpack(snapshot["digest"], snapshot["covered"])
        if directory := self._spec["directory"]:
            try:
                os.makedirs(directory, exist_ok=True)
                os.chdir(directory)
            except OSError as error:
                raise SystemExit(f"shunter: cannot work in {directory}: {error.strerror}") from None
            os.environ["PWD"] = directory

    def _call_hook(self, kind: str) -> int:
        """Post the job's end to its webhook, or run its command for that, and return the exit code."""
        signal.signal(signal.SIGALRM, lambda *_: os._exit(_TIMED_OUT))
        signal.setitimer(signal.ITIMER_REAL, self._spec["hook_seconds"])
        if kind == "webhook":
            from shunter.injob.pod import post

            return post.main(os.environ[variables.WEBHOOK], os.environ[variables.EVENT])
        self._enter_project()
        return self._run_processes(json.loads(os.environ[variables.ON_END]), [self._base_environ()]).exit_code

    def _run_processes(self, command: list[str], environments: list[dict[str, str]]) -> Processes:
        """Run the command once in each environment, wait for all of them to end, and return their outcome.

        A failure also goes to the pod's termination log.
        """
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        processes = Processes(self._output, self._journal, self._spec["grace_seconds"])
        processes.run(command, environments)
        if processes.failure_message:
            _write_termination_message(processes.failure_message)
        if not processes.exit_code and not processes.stopped:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return processes

    def _base_environ(self) -> dict[str, str]:
        """Return the variables that all of the pod's processes get."""
        environ = {name: value for name, value in os.environ.items() if not name.startswith(variables.PARCEL)}
        for name in (variables.WEBHOOK, variables.ON_END, variables.HOOK):
            environ.pop(name, None)
        own = self._spec["snapshot"]["python_path"] if self._spec["snapshot"] else []
        search_path = [os.path.join(self._folder, "lib"), *own, *filter(None, [environ.get("PYTHONPATH")])]
        journals = dict.fromkeys((variables.REPORTS_FILE, variables.SPANS_FILE), self._journal_path)
        hook = startup.with_hook({"PYTHONPATH": os.pathsep.join(search_path)})
        return {"PYTHONUNBUFFERED": "1"} | environ | journals | hook

    def _write_package_request(self) -> str:
        """Write the file that tells `injob.packages` what to install, and return its path.

        The cache is beside our folder, so that the ranks that mpirun starts in one pod share it.
        """
        request = self._spec["packages"] | {
            "cache": os.path.join(os.path.dirname(self._folder), "shunter-environments"),
            "link": os.path.join(self._folder, "environment"),
        }
        path = os.path.join(self._folder, "packages.json")
        with open(path, "w", encoding="utf-8") as file:
            json.dump(request, file)
        return path

    def _enter_environment(self, environ: dict[str, str]) -> str:
        """Activate the installed environment in `environ`, and return its Python.

        This process imports from it too, since it may have brought OpenTelemetry.
        """
        import glob

        root = os.path.realpath(os.path.join(self._folder, "environment"))
        sys.path += glob.glob(os.path.join(glob.escape(root), "lib", "*", "site-packages"))
        environ["VIRTUAL_ENV"] = root
        environ["PATH"] = os.pathsep.join([os.path.join(root, "bin"), environ.get("PATH", os.defpath)])
        return os.path.join(root, "bin", "python")

    def _mpirun_command(self, command: list[str]) -> tuple[list[str], list[dict[str, str]]]:
        """Return the command and environment with which mpirun starts this launcher again for each rank.

        It first waits for the hosts' names to resolve. Each rank unpacks the same files. A remote rank inherits only
        the variables that are named with `-x`.
        """
        hostfile = os.environ[_MPI_HOSTFILE]
        with open(hostfile, encoding="utf-8") as file:
            hosts = [line.split()[0] for line in file if line.strip()]
        _wait_for_dns(hosts)  # Ours too: until it resolves, mpirun takes this pod for another.
        leader = {"MASTER_ADDR": hosts[0], "MASTER_PORT": str(ranks.USUAL_PORT)} | self._explicit
        environ = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", **os.environ, **leader}
        named = [name for name in environ if name in (*leader, *_FOR_EVERY_RANK) or name.startswith(variables.PARCEL)]
        exports = [word for name in named for word in ("-x", name)]
        again = [sys.executable, "-c", self._spec["bootstrap"], *command]
        return ["mpirun", "--hostfile", hostfile, *exports, *again], [environ]


def _layout_from_mpirun() -> tuple[ranks.NodeLayout, int]:
    """Return the node's layout and this process's local rank, from Open MPI's variables."""
    rank, world, local_rank, processes = (
        int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    run_id = os.environ.get(variables.JOB, "none")
    return ranks.NodeLayout(rank // processes, world // processes, processes, *address, "mpi", run_id), local_rank


def _count_cards() -> int:
    """Return the number of NVIDIA GPUs that the pod has in /dev."""
    return sum(name.startswith("nvidia") and name[6:].isdecimal() for name in os.listdir("/dev"))


def _wait_for_dns(hosts: list[str]) -> None:
    """Wait up to a minute for the host names to resolve.

    A pod's name is published a moment after it has started, and not every program tries again.
    """
    import socket

    deadline = time.monotonic() + _NAME_SECONDS
    for host in hosts:
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                socket.getaddrinfo(host, None)
                break
            time.sleep(0.25)


def _write_termination_message(text: str) -> None:
    """Write the end of the text to the termination log, which the kubelet copies into the pod's status.

    If the kubelet has not made that file, nothing is written.
    """
    data = text.strip().encode(errors="replace")
    if len(data) > _MESSAGE_BYTES:
        end = data[-_MESSAGE_BYTES:]
        data = (end.partition(b"\n")[2] or end).decode(errors="ignore").encode()
    with contextlib.suppress(OSError):
        path = os.environ.get(variables.TERMINATION_LOG, _TERMINATION_LOG)
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
            file.write(data)
