"""Builds the submission that runs a finished job again."""

import os

from msgspec.structs import replace

from shunter.api.requests import Rerun
from shunter.daemon.store.store import Store, StoredJob
from shunter.injob import variables
from shunter.model.job import Job, check_can_rerun, rerun_names
from shunter.model.submission import Submission


def build_rerun(store: Store, stored: StoredJob, asked: Rerun) -> Submission:
    """Return a copy of a finished job's submission, with a new uid, name and trace.

    Its priority is the one that it was submitted with. Prerequisites that were met are not asked for again. It raises
    ConflictError if the job has not finished, or is a trial.
    """
    job, status, *_ = stored
    submission = store.submission(job.uid)
    check_can_rerun(job.name, status.state, submission.variables.get(variables.STUDY))
    if asked.snapshots:
        submission = _move_to_snapshot(submission, *asked.snapshots)
    trace = replace(job.trace, trace_id=os.urandom(16).hex(), parent_id=None, state="")
    again = replace(submission.job, uid=asked.uid, name=asked.name or _next_rerun_name(store, job), trace=trace)
    after = tuple(each.name for each in status.awaited) if asked.after is None else asked.after
    # The folders of the prerequisites that are asked for again are added as those are looked up.
    folders = submission.variables.get(variables.AFTER_DIRS, "").split(os.pathsep)
    met = os.pathsep.join(path for path in folders if not any(each.uid in path for each in status.awaited))
    others = {name: value for name, value in submission.variables.items() if name != variables.AFTER_DIRS}
    submission = replace(submission, variables=others | ({variables.AFTER_DIRS: met} if met else {}))
    attachment = replace(submission.attachment, separate_stderr=asked.separate_stderr)
    return replace(submission, job=again, after=after, suspended=False, attachment=attachment)


def _move_to_snapshot(submission: Submission, old: str, new: str) -> Submission:
    """Return the submission with its paths moved from the snapshot `old` to the snapshot `new`."""

    def with_new_paths(values: dict[str, str]) -> dict[str, str]:
        return {name: value.replace(old, new) for name, value in values.items()}

    job, origin = submission.job, submission.origin
    programs = {
        role: replace(
            each, command=tuple(word.replace(old, new) for word in each.command), env=with_new_paths(each.env)
        )
        for role, each in submission.programs.items()
    }
    origin = replace(origin, directory=origin.directory.replace(old, new), environ=with_new_paths(origin.environ))
    packages, containment = submission.packages, submission.containment
    if containment:
        mounts = tuple(replace(each, source=each.source.replace(old, new)) for each in containment.mounts)
        containment = replace(containment, mounts=mounts)
    return replace(
        submission,
        job=replace(job, annotations=with_new_paths(job.annotations)),
        programs=programs,
        origin=origin,
        packages=packages and replace(packages, file=packages.file.replace(old, new)),
        containment=containment,
    )


def _next_rerun_name(store: Store, job: Job) -> str:
    """Return the first of the job's `rerun_names` that no job or study has."""
    names = rerun_names(job.name)
    return next(
        name for name in names if not store.find(job.namespace, name) and not store.has_study(job.namespace, name)
    )
