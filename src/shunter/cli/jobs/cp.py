"""The `cp` command."""

import click

from shunter.cli.options import with_jobs
from shunter.cli.studies.dispatch import find_studies_and_jobs
from shunter.cli.terminal import say, unwinding_on_interrupt
from shunter.client.jobs import Jobs
from shunter.model.errors import InvalidInputError, NotFoundError


@click.command()
@click.argument("source", metavar="NAME:PATH")
@click.argument("local", metavar="LOCAL")
@with_jobs
def cp(jobs: Jobs, source: str, local: str) -> None:
    """Copy a job's checkpoints or results to this machine.

    \b
    Examples:
      shunter cp mnist:model.pt .
      shunter cp mnist: mnist-results
      shunter cp --backend kubernetes mnist:/data/predictions.csv .

    NAME is a job, which may still be running, or a study, which stands for its best trial. PATH is a file or a folder
    in the job's $SHUNTER_CHECKPOINT_DIR, or nothing for all of that. On Kubernetes it can also be an absolute path on
    one of the job's volumes.

    If LOCAL is a folder, the copy goes into it. Files of the same name are replaced. A symbolic link stays a link if it
    leads to something else in the copy, and is otherwise replaced by what it leads to.
    """
    name, colon, path = source.partition(":")
    if not (name and colon):
        raise InvalidInputError(
            f"{source!r} is not NAME:PATH, such as mnist:model.pt; files can be copied only out of a job"
        )
    studies, _ = find_studies_and_jobs(jobs, [name])
    for study in studies:
        if study.best is None:
            raise NotFoundError(f"study {study.name} has no best trial yet; name one of its trials")
        say(f"this copies from {study.best.name}, the best trial")
        name = jobs.studies.job_name(study, study.best.name)
    with unwinding_on_interrupt():
        jobs.copy_files(name, path, local)
