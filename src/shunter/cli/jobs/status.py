"""The `status`, `why` and `hooks` commands."""

import time

import click
import msgspec

from shunter.cli.options import job_name, with_jobs, with_output
from shunter.cli.studies.dispatch import or_study
from shunter.cli.terminal import format_metric, print_explanation, print_fields, print_json, print_table, printable, say
from shunter.client.jobs import Jobs
from shunter.model.errors import ForbiddenError
from shunter.model.job import SNAPSHOT_ANNOTATION, UNLIMITED_RETRIES
from shunter.model.units import format_duration
from shunter.model.views import HookView, JobView


@click.command()
@job_name()
@click.option("--events", "with_events", is_flag=True, help="Also list all that has happened to the job.")
@with_output
@with_jobs
@or_study
def status(jobs: Jobs, name: str, with_events: bool, as_json: bool) -> None:
    """Show the details of a job, or a study and its best trials.

    \b
    Examples:
      shunter status mnist
      shunter status mnist --events
      shunter status mnist -o json

    NAME is the name of a job or a study. A job's table has a row for each step, which is one of its nodes or its setup.
    """
    job = jobs.get(name)
    events = jobs.events(name) if with_events else []
    if as_json:
        print_json(msgspec.to_builtins(job) | {"events": events} if with_events else job)
        return
    try:
        hook_views = jobs.hooks(name)
    except ForbiddenError:
        hook_views = []  # It is another user's.
    _print_summary(job, hook_views)
    print()
    rows = [
        (each.step, each.state, each.node, each.pod or each.pid, each.exit_code, ",".join(each.gpus))
        for each in job.replicas
    ]
    print_table(("STEP", "STATE", "NODE", "POD" if jobs.on_cluster else "PID", "EXIT", "GPUS"), rows)
    if events:
        print()
        print_table(
            ("TIME", "EVENT", "DETAIL"), [(_format_time(each.time), each.reason, each.message) for each in events]
        )


@click.command()
@job_name()
@with_output
@with_jobs
@or_study
def why(jobs: Jobs, name: str, as_json: bool) -> None:
    """Say why a job or a study is waiting, or how it ended.

    \b
    Examples:
      shunter why mnist
      shunter why mnist -o json

    NAME is the name of a job or a study.
    """
    print_explanation(jobs.explain(name), as_json)


@click.command()
@job_name()
@with_output
@with_jobs
def hooks(jobs: Jobs, name: str, as_json: bool) -> None:
    """Show how the --on-end command and the --webhook of a job or a study went.

    \b
    Examples:
      shunter hooks mnist
      shunter hooks mnist -o json

    NAME is the name of a job or a study.
    """
    found = jobs.hooks(name)
    if as_json:
        print_json(found)
        return
    if not found:
        say(f"{name} was given no --on-end or --webhook")
    for hook in found:
        print(printable(_describe_hook(hook)))
        for line in hook.output.splitlines():
            print(f"  {printable(line)}")


def _describe_hook(hook: HookView) -> str:
    return f"{hook.kind} {hook.state}" + (f": {hook.message}" if hook.message else "")


def _print_summary(job: JobView, hooks: list[HookView]) -> None:
    size = f"{job.nodes}" + (f" of {job.asked_nodes}" if job.asked_nodes > job.nodes else "")
    size += f", with {job.procs_per_node} processes each" if job.procs_per_node > 1 else ""
    progress = [] if job.progress_percent is None else [f"{job.progress_percent:.0f}%"]
    if job.estimated_remaining_seconds:
        progress.append(f"about {format_duration(job.estimated_remaining_seconds)} left")
    retries = "any number" if job.retries == UNLIMITED_RETRIES else job.retries
    print_fields(
        [
            ("Name", job.name),
            ("State", job.state),
            ("Reason", job.message),
            *(("Warning", warning.message) for warning in job.warnings),
            ("Exit code", job.exit_code),
            ("Runs", job.title),
            ("Snapshot", job.annotations.get(SNAPSHOT_ANNOTATION)),
            ("After", ", ".join(job.after)),
            *(("Hook", _describe_hook(hook)) for hook in hooks),
            ("Runtime", job.runtime),
            ("Nodes", size),
            ("Per node", job.resources_per_node.describe()),
            ("Of each GPU", job.gpu_share.describe() if job.gpu_share else None),
            (
                "Queue",
                f"{job.queue}, priority {job.priority}" + (f" ({job.priority_class})" if job.priority_class else ""),
            ),
            ("Quota from", ", flavor ".join(filter(None, (job.cluster_queue, ", ".join(job.flavors))))),
            ("Attempts", f"{job.attempts}" + (f" (retries allowed: {retries})" if job.retries else "")),
            ("Preemptions", job.preemptions or None),
            ("Submitted", _format_time(job.submitted_at)),
            ("Ran for", format_duration(job.run_seconds) if job.attempts else None),
            ("Progress", ", ".join(progress)),
            ("Last metrics", "  ".join(f"{name}={format_metric(value)}" for name, value in job.metrics.items())),
            ("Labels", "  ".join(f"{key}={value}" for key, value in job.labels.items())),
            ("Checkpoints", job.checkpoint_dir if job.attempts else None),
            ("Trace", job.trace_id),
        ]
    )


def _format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
