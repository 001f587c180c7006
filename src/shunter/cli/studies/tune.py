"""The `tune` and `extend` commands."""

import math
from typing import Any

import click

from shunter.cli.jobs.attach import CancelOnInterrupt
from shunter.cli.jobs.job_options import build_request, parse_pairs, with_job_options
from shunter.cli.options import (
    after_option,
    parsed_option,
    repeatable_option,
    study_name,
    text_option,
    with_jobs,
    with_output,
)
from shunter.cli.studies.parameters import parse_parameter
from shunter.cli.studies.progress import attach_to_study
from shunter.client.jobs import Jobs
from shunter.client.studies import COLLECTORS, StudyRequest, find_collector
from shunter.core.tuning.settings import ALGORITHMS, STOPPING_RULES
from shunter.model.errors import InvalidInputError
from shunter.model.studies.study import Algorithm, Objective, Strategy
from shunter.model.units import parse_count

_STRATEGIES: dict[str, Strategy] = {"min": "min", "max": "max", "latest": "latest"}
_detach = click.option("-d", "--detach", is_flag=True, help="Print the study's name and return.")
_max_failed = parsed_option(
    "--max-failed", "max_failed", parse_count, "N", "Give up once this many trials have failed."
)


@click.command(context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS] --")
@text_option("--name", "NAME", "The study's name. Its trials are the jobs NAME-0, NAME-1 and so on.")
@click.option(
    "-p",
    "--param",
    "parameters",
    metavar="NAME=KIND(...)",
    multiple=True,
    help="A parameter to search, and its possible values. You can repeat it.",
)
@text_option("--minimize", "METRIC", "The objective, if lower is better.")
@text_option("--maximize", "METRIC", "The objective, if higher is better.")
@parsed_option("--trials", "trials", parse_count, "N", "How many trials to run. A grid needs no number.", least=1)
@parsed_option("--parallel", "parallel", parse_count, "N", "How many trials may run or wait at once.", "1", least=1)
@text_option(
    "--algorithm",
    "NAME",
    f"How to search: {', '.join(name for name in ALGORITHMS if name != 'darts')}.",
    default="random",
)
@repeatable_option("--setting", "K=V", "A setting of the algorithm.", name="settings")
@text_option("--seed", "N", "The seed of the search. With one trial at a time, it makes the study repeatable.")
@text_option("--early-stopping", "RULE", f"Stop poor trials early, by the rule {' or '.join(STOPPING_RULES)}.")
@repeatable_option("--stopping-setting", "K=V", "A setting of the rule for early stopping.")
@click.option("--goal", type=float, metavar="VALUE", help="End the study once a trial's objective is this good.")
@_max_failed
@repeatable_option(
    "--metric",
    "NAME[=min|max|latest]",
    "Record this metric too, or say which of the objective's values counts.",
    name="metrics",
)
@text_option(
    "--collector",
    "KIND",
    f"Where metrics are read: {', '.join(COLLECTORS)}. {{metrics}} in COMMAND is the file, folder or port.",
    default="stdout",
)
@repeatable_option(
    "--filter", "REGEX", "Find metrics with this pattern, whose two groups are a name and a value.", name="filters"
)
@with_job_options
@after_option("Begin only once this job or study has ended as Complete.")
@_detach
@with_output
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@with_jobs
def tune(
    jobs: Jobs,
    parameters: tuple[str, ...],
    minimize: str | None,
    maximize: str | None,
    trials: int | None,
    parallel: int,
    algorithm: str,
    settings: tuple[str, ...],
    seed: str | None,
    early_stopping: str | None,
    stopping_setting: tuple[str, ...],
    goal: float | None,
    max_failed: int | None,
    metrics: tuple[str, ...],
    collector: str,
    filters: tuple[str, ...],
    detach: bool,
    as_json: bool,
    **job_options: Any,
) -> int:
    """Search for a command's best parameters.

    \b
    Examples:
      shunter tune --param 'lr=loguniform(1e-5,1e-1)' --minimize loss --trials 20 -- python train.py --lr {lr}
      shunter tune --param 'depth=int(2,8)' --param 'opt=choice(sgd,adam)' --maximize accuracy --algorithm grid \\
          --parallel 4 --gpu-memory 8Gi --early-stopping asha -- python train.py --depth {depth} --opt {opt}

    The search is called a study, and each run of COMMAND in it is a trial. A trial is a job. In COMMAND, Shunter
    replaces {NAME} with the trial's value of the parameter NAME, and {trial} with the trial's name.

    A metric is a named number that a trial prints, as in `loss=0.3`, or passes to `shunter.report(loss=0.3)`. What
    Lightning or the Transformers Trainer logs counts too. The objective is the metric to minimize or maximize.

    The KIND of a parameter is choice(A,B,...), or a range with (LOW,HIGH) or (LOW,HIGH,STEP): uniform, loguniform,
    normal, lognormal, int or logint. The options from --nodes on apply to each trial, and `shunter run --help` defines
    their words.

    `tune` exits with 0 if the study ends as Complete. Ctrl-C cancels the study. If you close the terminal, it goes on.
    """
    if not job_options["command"]:
        raise InvalidInputError(
            "there is nothing to run; put the command after --, as in `-- python train.py --lr {lr}`"
        )
    if not parameters:
        raise InvalidInputError("there is nothing to search; add a parameter, as in --param 'lr=loguniform(1e-5,1e-1)'")
    if trials is None and algorithm != "grid" and goal is None:
        raise InvalidInputError("say how many trials to run, as in --trials 20")
    if stopping_setting and not early_stopping:
        raise InvalidInputError("--stopping-setting needs a rule; add --early-stopping")
    rule = "medianstop" if early_stopping == "median" else early_stopping
    request = StudyRequest(
        job=build_request(**job_options),
        space=tuple(map(parse_parameter, parameters)),
        objective=_parse_objective(minimize, maximize, goal, metrics),
        algorithm=Algorithm(
            algorithm, parse_pairs("--setting", settings) | ({} if seed is None else {"random_state": seed})
        ),
        stopping=Algorithm(rule, parse_pairs("--stopping-setting", stopping_setting)) if rule else None,
        collector=find_collector(collector, filters),
        parallel=parallel,
        max_trials=trials,
        max_failed=max_failed,
    )
    with CancelOnInterrupt(may_abort=jobs.on_cluster) as interrupts:
        name = jobs.studies.start(request, None).name
        code = _attach_unless_detached(jobs, name, interrupts, detach, as_json)
    interrupts.exit_if_cancelled(code)
    return code


@click.command()
@study_name
@parsed_option("--trials", "trials", parse_count, "N", "How many more trials to run.", least=1)
@parsed_option("--parallel", "parallel", parse_count, "N", "How many trials may run or wait at once.", least=1)
@_max_failed
@_detach
@with_output
@with_jobs
def extend(
    jobs: Jobs, name: str, trials: int | None, parallel: int | None, max_failed: int | None, detach: bool, as_json: bool
) -> int:
    """Give a study more trials, even if it has ended.

    \b
    Examples:
      shunter extend sweep --trials 20
      shunter extend sweep --trials 100 --parallel 8 --detach

    NAME is the study. The search goes on from all that it has learnt. The new trials run as the first ones did,
    wherever you type this.
    """
    if trials is None:
        raise InvalidInputError("say how many more trials to run, as in --trials 20")
    with CancelOnInterrupt() as interrupts:
        known = {trial.number for trial in jobs.studies.get(name).trials if trial.state.finished}
        jobs.studies.extend(name, trials, parallel, max_failed)
        code = _attach_unless_detached(jobs, name, interrupts, detach, as_json, known)
    interrupts.exit_if_cancelled(code)
    return code


def _attach_unless_detached(
    jobs: Jobs, name: str, interrupts: CancelOnInterrupt, detach: bool, as_json: bool, known: set[int] | None = None
) -> int:
    """Print the study's name if `detach`, or else follow it to its end. Return the exit code."""
    interrupts.set_target(name, lambda force: jobs.studies.cancel(name, force=force))
    if detach and not interrupts.count:
        print(name)
        return 0
    return attach_to_study(jobs, name, as_json, known or set())


def _parse_objective(
    minimize: str | None, maximize: str | None, goal: float | None, metrics: tuple[str, ...]
) -> Objective:
    """Return the objective that --minimize, --maximize, --goal and --metric describe."""
    if (minimize is None) == (maximize is None):
        raise InvalidInputError("name one objective, as in --minimize loss or --maximize accuracy")
    if goal is not None and not math.isfinite(goal):
        raise InvalidInputError(f"--goal must be a finite number, not {goal}")
    metric, names, strategies = minimize or maximize or "", [], dict[str, Strategy]()
    for given in metrics:
        last_word = given.rpartition("}")[2].rpartition(" ")[2]  # A series may have a field, as in `seed=0 loss`.
        name, _, word = given.rpartition("=") if "=" in last_word else (given, "", "")
        if word and word not in _STRATEGIES:
            raise InvalidInputError(f"--metric {given!r}: the value that counts is min, max or latest, not {word!r}")
        names.append(name)
        strategies |= {name: _STRATEGIES[word]} if word else {}
    others = tuple(name for name in dict.fromkeys(names) if name != metric)
    return Objective(metric, "maximize" if minimize is None else "minimize", goal, others, strategies)
