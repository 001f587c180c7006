"""The entry point of the `shunter` command. A command's module is imported only when it is used, for speed."""

import importlib
import os
import signal
import sys

import click

from shunter import __version__
from shunter.cli.terminal import exit_interrupted, say
from shunter.model.errors import InvalidInputError, ShunterError, did_you_mean

_MODULE_OF_COMMAND = {
    "run": "jobs.run",
    "rerun": "jobs.run",
    "tune": "studies.tune",
    "extend": "studies.tune",
    "apply": "admin.apply",
    "jobs": "jobs.list",
    "studies": "studies.list",
    "trials": "studies.list",
    "queues": "admin.queues",
    "nodes": "admin.nodes",
    "status": "jobs.status",
    "why": "jobs.status",
    "logs": "jobs.logs",
    "hooks": "jobs.status",
    "wait": "jobs.lifecycle",
    "cancel": "jobs.lifecycle",
    "suspend": "jobs.lifecycle",
    "resume": "jobs.lifecycle",
    "priority": "jobs.lifecycle",
    "delete": "jobs.lifecycle",
    "checkpoints": "jobs.checkpoints",
    "cp": "jobs.cp",
    "cordon": "admin.nodes",
    "uncordon": "admin.nodes",
    "drain": "admin.nodes",
    "trace": "jobs.trace",
    "metrics": "jobs.metrics",
    "profile": "admin.profile",
    "ui": "admin.ui",
    "simulate": "admin.simulate",
    "daemon": "admin.daemon",
    "operator": "admin.operator",
    "doctor": "admin.doctor",
    "install": "admin.install",
    "uninstall": "admin.install",
    "completion": "completion",
}
_HIDDEN = {"collect": "admin.collect"}
_BAD_INPUT = 2


class _LazyGroup(click.Group):
    """The group of all commands, which imports each on first use and turns a failed write into an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF_COMMAND)

    def invoke(self, ctx: click.Context) -> object:
        try:
            code = super().invoke(ctx)
            sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again at exit.
            if isinstance(error, BrokenPipeError):
                # Click would exit with 1, which from `run` or `wait` would say that the job failed.
                return 128 + signal.SIGPIPE
            say(f"cannot use {error.filename or 'standard output'}: {error.strerror or error}")
            return os.EX_IOERR
        return code

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if name := _MODULE_OF_COMMAND.get(cmd_name) or _HIDDEN.get(cmd_name):
            module = importlib.import_module(f"shunter.cli.{name}")
            command: click.Command = getattr(module, cmd_name)
            return command
        if ctx.resilient_parsing:
            return None
        hint = did_you_mean(cmd_name, _MODULE_OF_COMMAND)
        raise InvalidInputError(f"there is no command {cmd_name!r}{hint}; `shunter --help` lists them")


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="shunter %(version)s")
@click.option("--backend", hidden=True)
@click.option("-n", "--namespace", hidden=True)
def shunter(backend: str | None, namespace: str | None) -> None:
    """Queue, run, tune and trace ML training jobs.

    \b
    Examples:
      shunter run --name mnist --nodes 2 -- python train.py
      shunter jobs
      shunter trace mnist

    A job is a command that waits in a queue until the CPUs, memory and GPUs that it asks for are free. A study runs one
    command many times with different parameters, and each of those runs is a trial.
    """


def main() -> None:
    """Set up the signals and the streams, run the command line, and exit with its code."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, exit_interrupted)
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    sys.exit(_run_command())


def _run_command() -> int:
    """Run the command line, print any error as one line, and return the exit code."""
    try:
        return shunter.main(prog_name="shunter", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.ctx.get_help())
        return 0
    except click.UsageError as error:
        help_command = f"{error.ctx.command_path if error.ctx else 'shunter'} --help"
        say(f"{' '.join(error.format_message().split()).rstrip('.')}; see `{help_command}`")
        return _BAD_INPUT
    except ShunterError as error:
        for problem in getattr(error, "problems", [str(error)]):
            say(problem)
        return _BAD_INPUT if isinstance(error, ValueError) else 1
