"""The `run` and `rerun` commands."""

import contextlib
from collections.abc import Callable
from typing import Any

import click

from shunter.cli.jobs.attach import CancelOnInterrupt, attach
from shunter.cli.jobs.job_options import build_request, with_job_options
from shunter.cli.options import after_option, job_name, text_option, with_jobs
from shunter.client.daemon.attachment import attach_streams, stderr_is_separate
from shunter.client.jobs import Jobs
from shunter.model.errors import InvalidInputError
from shunter.model.views import JobView

_detach = click.option("-d", "--detach", is_flag=True, help="Print the job's name and return.")


@click.command(context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS] --")
@text_option("--name", "NAME", "The job's name, instead of a generated one.")
@with_job_options
@after_option("Start only once this job or study has ended as Complete.")
@_detach
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@with_jobs
def run(jobs: Jobs, detach: bool, **settings: Any) -> int:
    """Queue a command as a job, and show its output.

    \b
    Examples:
      shunter run -- python train.py --lr 0.1
      shunter run --nodes 2 --procs-per-node 4 --gpus 4 -- torchrun train.py
      shunter run --queue research --priority 10 --gpu-memory 8Gi -- python train.py
      shunter run --name mnist --retries 2 --timeout 2h --detach -- python train.py
      shunter run --after mnist --snapshot --on-end 'echo $SHUNTER_STATE > done.txt' -- python evaluate.py
      shunter run --backend kubernetes --image my/trainer --snapshot --nodes 2 -- python train.py

    COMMAND is the program to run, with its arguments. On this machine it runs in this directory with your environment
    variables, reads a file or a pipe that you redirect into `run`, and writes to your stdout and stderr. On Kubernetes
    it runs in an image, with none of your variables. It has your files only if you add --snapshot.

    A node is one copy of the command, also called a replica. On one machine, the nodes are processes. An attempt is one
    start of all the nodes, and a retry begins a new one. $SHUNTER_CHECKPOINT_DIR names a folder that is the same in
    every attempt. Save checkpoints there, and load the latest at the start. On Kubernetes it needs a volume claim.

    `run` exits with the job's exit code, which is 130 if it was cancelled and 124 if it timed out. Ctrl-C cancels the
    job, and a second Ctrl-C kills it at once. If you close the terminal or log out, the job goes on.
    """
    if not settings["command"]:
        raise InvalidInputError(
            "there is nothing to run; put the command after --, as in `shunter run -- python train.py`"
        )
    request = build_request(**settings)
    with contextlib.ExitStack() as stack:
        if not detach:
            request.attachment = stack.enter_context(attach_streams(with_input=not jobs.on_cluster))
        return _submit_and_attach(jobs, lambda: jobs.start(request, None), detach)


@click.command()
@job_name()
@text_option("--name", "NAME", "The new job's name.  [default: NAME-r2, NAME-r3 and so on]", name="new_name")
@after_option("Start after this job or study, in place of those that the first job never saw Complete.")
@_detach
@with_jobs
def rerun(jobs: Jobs, name: str, new_name: str | None, after: tuple[str, ...], detach: bool) -> int:
    """Run a finished job again, as a new job.

    \b
    Examples:
      shunter rerun mnist
      shunter rerun evaluate --after mnist-r2 --name second-look --detach

    NAME is the finished job. The new one has the same command, options, directory and variables, wherever you type
    this. Its $SHUNTER_CHECKPOINT_DIR is empty. The output and the exit code are as for `run`.
    """
    separate_stderr = not detach and stderr_is_separate()
    return _submit_and_attach(jobs, lambda: jobs.rerun(name, new_name, after or None, separate_stderr), detach)


def _submit_and_attach(jobs: Jobs, submit: Callable[[], JobView], detach: bool) -> int:
    """Submit a job, and then print its name if `detach`, or else follow it to its end. Return the exit code."""
    # Ctrl-C is caught from before the submit, so that none is lost between the job's creation and the answer.
    with CancelOnInterrupt(may_abort=jobs.on_cluster) as interrupts:
        job = submit()
        interrupts.set_target(job.name, lambda force: jobs.cancel(jobs.qualified_name(job), force=force))
        if detach and not interrupts.count:
            print(job.name)
            return 0
        code = attach(jobs, job, interrupts)
    interrupts.exit_if_cancelled(code)
    return code
