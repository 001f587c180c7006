"""Adapters for the kinds whose pods others make."""

from shunter.operator.jobs.integrations.gated import PodAdapter
from shunter.operator.jobs.integrations.owners import JobIndex
from shunter.operator.jobs.integrations.suspended import SuspendAdapter
from shunter.operator.jobs.interface import JobAdapter, OperatorContext


def adapters(context: OperatorContext, index: JobIndex) -> list[JobAdapter]:
    """Make an adapter for each kind with a suspend flag that is turned on, and one for plain pods if they are."""
    made: list[JobAdapter] = [SuspendAdapter(context, each, index) for each in index.frameworks]
    return [*made, PodAdapter(context, index)] if context.options.handles("pod") else made
