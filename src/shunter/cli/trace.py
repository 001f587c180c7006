import sys
import time

import click

from shunter.cli import terminal
from shunter.cli.options import job_name, with_jobs, with_output
from shunter.cli.waterfall import draw
from shunter.sdk.jobs import Jobs

_WIDTH_IN_A_PIPE = 100


@click.command()
@job_name()
@click.option("-a", "--all", "everything", is_flag=True, help="Give every span a row, even in long runs of one name.")
@with_output
@with_jobs
def trace(jobs: Jobs, name: str, everything: bool, as_json: bool) -> None:
    """Draw where a job's time went.

    It needs no collector, and works while the job is still running.

    \b
    Examples:
      shunter trace mnist
      shunter trace mnist -o json
    """
    found = jobs.trace(name)
    if as_json:
        terminal.print_json(found.spans)
        return
    print(f"{found.job.name} is {terminal.paint_state(found.job.state)}; trace {found.job.trace_id}")
    unicode = "utf" in (sys.stdout.encoding or "").lower()
    rows = draw(found.spans, time.time(), terminal.width() or _WIDTH_IN_A_PIPE, fold=not everything, unicode=unicode)
    print(*rows, sep="\n")
