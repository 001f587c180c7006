"""The `cp` command."""

import click

from shunter.cli.options import with_jobs
from shunter.client.jobs import Jobs
from shunter.model.errors import InvalidInputError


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

    NAME is the job, which may still be running. PATH is a file or a folder in its $SHUNTER_CHECKPOINT_DIR, or nothing
    for all of that. On Kubernetes it can also be an absolute path on one of the job's volumes. If LOCAL is a folder,
    the copy goes into it. Files of the same name are replaced.
    """
    name, colon, path = source.partition(":")
    if not (name and colon):
        raise InvalidInputError(
            f"{source!r} is not NAME:PATH, such as mnist:model.pt; files can be copied only out of a job"
        )
    jobs.copy_files(name, path, local)
