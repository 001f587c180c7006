"""Describes the end of a job or a study to its hooks."""

import itertools
from typing import Any

import msgspec

from shunter.injob import variables
from shunter.model.studies.views import StudyView
from shunter.model.views import JobView

# One variable holds the whole event, and Linux allows it 128 KiB.
_LONGEST_MESSAGE = 2000
_LARGEST_DETAILS = 2**16
_BEST_TRIAL_FIELDS = ("name", "parameters", "metrics", "strategies", "diverged")
_MOST_METRICS = 100


def end_variables(ended: JobView | StudyView) -> dict[str, str]:
    """Return the variables that a hook gets. The job's text reaches it only in these, and so never as code."""
    event = _end_event(ended)
    about_end = {
        variables.EVENT: msgspec.json.encode(event).decode(),
        "SHUNTER_STATE": str(ended.state),
        "SHUNTER_REASON": ended.reason,
        "SHUNTER_MESSAGE": event["message"].replace("\0", ""),
        variables.JOB: ended.name,
    }
    if isinstance(ended, JobView):
        about_end["SHUNTER_EXIT_CODE"] = "" if ended.exit_code is None else str(ended.exit_code)
    return about_end


def _end_event(ended: JobView | StudyView) -> dict[str, Any]:
    """Return the JSON event that tells a hook how its job or study ended."""
    kind = "job" if isinstance(ended, JobView) else "study"
    event: dict[str, Any] = {
        "kind": kind,
        # Chat services show this, and obey markup in it, so it has none of the job's own words.
        "text": f"{kind} {ended.name} is {ended.state}",
        **{key: getattr(ended, key) for key in ("name", "namespace", "uid", "state", "reason", "ended_at", "trace_id")},
        "message": ended.message[:_LONGEST_MESSAGE],
    }
    details: dict[str, Any]
    if isinstance(ended, JobView):
        event |= {"exit_code": ended.exit_code, "attempts": ended.attempts, "run_seconds": ended.run_seconds}
        details = {"metrics": dict(itertools.islice(ended.metrics.items(), _MOST_METRICS))}
    else:
        best = ended.best
        details = {"best": best and {key: getattr(best, key) for key in _BEST_TRIAL_FIELDS}}
    return event | (details if len(msgspec.json.encode(details)) <= _LARGEST_DETAILS else {})
