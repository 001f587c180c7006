"""Summarizes each queue object, such as a ClusterQueue or a ResourceFlavor, in one line."""

from collections.abc import Iterator
from typing import assert_never

from shunter.model import queues
from shunter.model.amounts import describe_amount
from shunter.model.units import format_duration


def summarize(applied: queues.QueueObject) -> str:
    """Return the object's main settings in one line."""
    return "; ".join(filter(None, _summary_parts(applied)))


def _summary_parts(applied: queues.QueueObject) -> Iterator[str]:
    """Yield the phrases of the object's summary. Some may be empty."""
    match applied:
        case queues.ClusterQueue():
            policy = applied.preemption
            yield f"in cohort {applied.cohort}" if applied.cohort else ""
            yield from _describe_quotas(applied.groups)
            yield f"preempts {policy.within_queue}" if policy.within_queue != "Never" else ""
            yield f"reclaims {policy.reclaim}" if policy.reclaim != "Never" else ""
            yield from (f"check {rule.name}" for rule in applied.checks)
        case queues.AdmissionCheck():
            yield f"provisions nodes by {applied.config}" if applied.config else f"answered by {applied.controller}"
        case queues.ProvisioningRequestConfig():
            yield f"class {applied.provisioning_class}"
        case queues.LocalQueue():
            yield f"leads to {applied.cluster_queue}"
        case queues.Cohort():
            yield f"in cohort {applied.parent}" if applied.parent else ""
            yield from _describe_quotas(applied.groups)
        case queues.ResourceFlavor():
            yield _describe_labels(applied.node_labels)
            yield from (f"taint {taint.key}" for taint in applied.taints)
            yield f"topology {applied.topology}" if applied.topology else ""
        case queues.WorkloadPriorityClass():
            yield f"priority {applied.value}"
        case queues.Topology():
            yield " > ".join(applied.levels)
        case queues.Namespace():
            yield _describe_labels(applied.labels)
        case queues.Configuration():
            yield f"fair sharing {'on' if applied.fair_strategies else 'off'}"
            yield f"ready timeout {format_duration(applied.ready.seconds)}"
            yield f"usage half-life {format_duration(applied.usage_sharing.half_life_seconds)}"
            yield from (f"transforms {rule.input}" for rule in applied.transformations)
        case _:
            assert_never(applied)
    if isinstance(applied, queues.ClusterQueue | queues.LocalQueue | queues.Cohort) and applied.weight != 1:
        yield f"weight {applied.weight:g}"


def _describe_quotas(groups: tuple[queues.ResourceGroup, ...]) -> Iterator[str]:
    """Yield each flavor's name with its nominal quotas."""
    for group in groups:
        for flavor in group.flavors:
            amounts = (describe_amount(each.resource, each.nominal) for each in group.quotas if each.flavor == flavor)
            yield f"{flavor}: {', '.join(amounts)}"


def _describe_labels(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())
