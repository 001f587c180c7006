"""The commands that wait for a job or change its state: wait, cancel, suspend, resume, priority and delete."""

import time

import click

from shunter.cli.options import job_name, job_names, optional_job_names, with_jobs, with_output
from shunter.cli.studies.dispatch import find_studies_and_jobs, is_object_name, or_study, run_for_study
from shunter.cli.terminal import print_json, printable
from shunter.client.jobs import Jobs, SupportsKeptFiles
from shunter.client.resource_options import parse_priority
from shunter.model.errors import InvalidInputError
from shunter.model.state import EXIT_TIMED_OUT, JobState
from shunter.model.units import parse_duration
from shunter.model.views import JobView

_force = click.option("--force", is_flag=True, help="Send SIGKILL at once, with no grace period.")
_no_wait = click.option("--no-wait", is_flag=True, help="Return without waiting for the processes to end.")


@click.command()
@job_name()
@click.option(
    "--timeout",
    "seconds",
    metavar="DURATION",
    callback=lambda _context, _parameter, value: float("inf") if value is None else parse_duration(value, "--timeout"),
    help="Give up after this long, and exit with 124.",
)
@with_output
@with_jobs
@or_study
def wait(jobs: Jobs, name: str, seconds: float, as_json: bool) -> int:
    """Wait for a job or a study to finish.

    \b
    Examples:
      shunter wait mnist && python evaluate.py
      shunter wait mnist --timeout 10m -o json

    NAME is the name of a job or a study. `wait` exits with 0 if it ends as Complete, and with 1 for any other end.
    Ctrl-C stops the waiting, and leaves it running.
    """
    deadline = time.monotonic() + seconds
    job = jobs.get(name)
    while not job.state.finished and time.monotonic() < deadline:
        job = jobs.next_change(job, deadline - time.monotonic())
    if as_json:
        print_json(job)
    else:
        _print_state(job)
    return int(job.state is not JobState.COMPLETE) if job.state.finished else EXIT_TIMED_OUT


@click.command()
@job_names
@_force
@_no_wait
@with_jobs
def cancel(jobs: Jobs, names: tuple[str, ...], force: bool, no_wait: bool) -> None:
    """Stop jobs or studies for good, and keep their logs.

    \b
    Examples:
      shunter cancel mnist
      shunter cancel --force mnist cifar

    Each NAME is the name of a job or a study. Every process gets SIGTERM, and then SIGKILL once the job's grace period
    is over. `run --grace` sets that period.
    """
    studies, found = find_studies_and_jobs(jobs, names)
    for study in studies:
        run_for_study("cancel", jobs, study, force=force, no_wait=no_wait)
    for job in [jobs.cancel(name, force=force) for name in _names_in_stop_order(jobs, found)]:
        _print_state(job if no_wait else jobs.wait_until_settled(job))


@click.command()
@job_names
@_no_wait
@with_jobs
def suspend(jobs: Jobs, names: tuple[str, ...], no_wait: bool) -> None:
    """Stop jobs or studies until you resume them, and free what they hold.

    \b
    Examples:
      shunter suspend mnist

    Each NAME is the name of a job or a study. Its processes are ended as by `cancel`, and `resume` starts the command
    from the beginning.

    To go on where it left off, your script must save a checkpoint and load it. Save it in
    $SHUNTER_CHECKPOINT_DIR, which on Kubernetes needs a volume claim.
    """
    studies, found = find_studies_and_jobs(jobs, names)
    for study in studies:
        run_for_study("suspend", jobs, study, no_wait=no_wait)
    for job in [jobs.suspend(name) for name in _names_in_stop_order(jobs, found)]:
        _print_state(job if no_wait else jobs.wait_until_settled(job))


@click.command()
@job_names
@with_jobs
def resume(jobs: Jobs, names: tuple[str, ...]) -> None:
    """Put suspended jobs or studies back in the queue.

    \b
    Examples:
      shunter resume mnist

    Each NAME is the name of a job or a study. A job keeps its old place in the queue, and runs its command again. That
    does not count as a retry.
    """
    studies, found = find_studies_and_jobs(jobs, names)
    for study in studies:
        run_for_study("resume", jobs, study)
    for job in found:
        _print_state(jobs.resume(jobs.qualified_name(job)))


@click.command(context_settings={"ignore_unknown_options": True})  # Otherwise -5 would be taken for an option.
@job_name()
@click.argument("value", metavar="N|CLASS")
@with_jobs
def priority(jobs: Jobs, name: str, value: str) -> None:
    """Change the priority of a job that is queued or suspended.

    \b
    Examples:
      shunter priority mnist 10
      shunter priority mnist -5
      shunter priority mnist urgent

    NAME is the job. N is a whole number, and jobs with higher ones start first. CLASS is a name that an administrator
    has given to such a number. Jobs of the same priority start in the order in which they were submitted.
    """
    job = jobs.prioritize(name, parse_priority(value, "priority"))
    print(f"{job.name} has priority {job.priority}, and is {job.state}")


@click.command()
@optional_job_names
@click.option("-f", "--filename", "paths", metavar="FILE|DIR|-", multiple=True, help="Remove what a manifest made.")
@click.option("--checkpoints", is_flag=True, help="Also remove what the job wrote into $SHUNTER_CHECKPOINT_DIR.")
@_force
@with_jobs
def delete(jobs: Jobs, names: tuple[str, ...], paths: tuple[str, ...], checkpoints: bool, force: bool) -> None:
    """Remove jobs, studies or queues.

    \b
    Examples:
      shunter delete mnist
      shunter delete mnist --checkpoints
      shunter delete clusterqueue/research
      shunter delete -f queues.yaml

    Each NAME is the name of a job or a study. One that has not ended is cancelled first. Its record and its logs are
    removed, and a study goes with all its trials.

    Checkpoints stay at their path unless you add --checkpoints. With that option, NAME can also be a job that was
    deleted before, or an ID from `shunter checkpoints`. Files that a job wrote elsewhere always stay.

    To remove something that `apply` made, name it as KIND/NAME. When a queue is removed, its running jobs carry on, and
    its waiting jobs wait until it is applied again.
    """
    if not names and not paths:
        raise InvalidInputError("name a job or a study, or a queue as KIND/NAME, or give a manifest with -f")
    objects = [name for name in names if is_object_name(jobs, name)]
    others = [name for name in dict.fromkeys(names) if name not in objects]
    kept = {}
    if checkpoints and isinstance(jobs, SupportsKeptFiles):
        kept = {name: files for name in others if (files := jobs.find_kept(name))}
    studies, found = find_studies_and_jobs(jobs, [name for name in others if name not in kept])
    for name, files in kept.items():
        SupportsKeptFiles.require(jobs).delete_kept(files)
        print(f"checkpoints of {name} deleted")
    if objects or paths:
        from shunter.cli.admin.apply import delete_objects

        delete_objects(jobs, paths, objects, force, checkpoints)
    for study in studies:
        run_for_study("delete", jobs, study, force=force, checkpoints=checkpoints)
    gone = {trial.name for study in studies for trial in study.trials}
    rest = _names_in_stop_order(jobs, [job for job in found if job.name not in gone])
    for job in jobs.delete(rest, force, checkpoints=checkpoints):
        print(f"{job.name} deleted")


def _names_in_stop_order(jobs: Jobs, found: list[JobView]) -> list[str]:
    """Return the jobs' names with the waiting ones first, so that none starts in room that stopping another frees."""
    in_order = sorted(found, key=lambda job: (job.state.holds_room, job.priority, -job.submitted_at))
    return list(map(jobs.qualified_name, in_order))


def _print_state(job: JobView) -> None:
    """Print a job's state, with its message unless that would only repeat the state."""
    plain = job.reason in ("Succeeded", "Cancelled", "Suspended", "Starting", "Running")
    print(printable(f"{job.name} is {job.state}" + ("" if plain else f": {job.message}")), flush=True)
