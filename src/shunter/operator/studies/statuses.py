"""Reads and writes the two parts of an Experiment's status that are the operator's alone: its memo and `Stalled`."""

import time

from msgspec import Struct, json

from shunter.manifests.k8s.conditions import conditions_in
from shunter.manifests.katib import statuses
from shunter.manifests.katib.names import STALLED
from shunter.manifests.parsing.paths import at
from shunter.model.views import Reason
from shunter.model.workloads import Object

_MEMO = "operator"
_LONGEST_MESSAGE = 2000


class ExperimentMemo(Struct, frozen=True, omit_defaults=True):
    """What the operator must remember of an Experiment. It is stored as JSON, so renaming a field needs a migration."""

    digest: str = ""
    """A digest of the spec, without its three limits."""
    template: str | None = None
    """The text that the trial template's ConfigMap had when the Experiment began."""
    next_number: int = 0
    hooks_called: bool = False
    settled: int = 0
    """The Experiment's generation, once nothing of it is left to do."""


def read_memo(experiment: Object) -> ExperimentMemo:
    """Return the memo in an Experiment's status, or an empty one."""
    return statuses.decode_or_none(at(experiment, ("status", _MEMO)), ExperimentMemo) or ExperimentMemo()


def with_memo(status: Object, memo: ExperimentMemo) -> Object:
    """Return the status with the memo in it."""
    return status | {_MEMO: json.encode(memo).decode()}


def with_stall(status: Object, stall: Reason | None, earlier_status: Object) -> Object:
    """Return the status with a `Stalled` condition for this reason, or without one if there is no reason."""
    conditions = [each for name, each in conditions_in(status).items() if name != STALLED]
    if stall:
        stalled = statuses.Condition(STALLED, True, stall.code, stall.message[:_LONGEST_MESSAGE], time.time())
        conditions += statuses.conditions_object([stalled], earlier_status)
    return status | {"conditions": conditions}
