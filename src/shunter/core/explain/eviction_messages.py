"""Words the message that a job is given when it is evicted."""

from shunter.core.admission.queue import Queue
from shunter.core.control.events import Drain
from shunter.model.job import Job
from shunter.model.queues import Catalog, StopPolicy
from shunter.model.resources import Grant
from shunter.model.status import JobStatus
from shunter.model.transitions import Cause, Evicted, QuotaReserved
from shunter.model.views import Reason


def describe_preemption(preemptor: Job, victim: Job, cause: Cause, grant: Grant) -> str:
    """Return the victim's message, which says which job preempted it and by what right."""
    if cause is Cause.IN_QUEUE and preemptor.priority == victim.priority:
        why = "which was submitted earlier at the same priority"
    elif cause is Cause.IN_QUEUE:
        why = f"whose priority of {preemptor.priority} is above its {victim.priority}"
    elif cause is Cause.RECLAMATION:
        why = f"as queue {grant.queue} took back quota that it had lent"
    elif cause is Cause.FAIR_SHARING:
        why = f"as queue {grant.queue} had less than its fair share"
    else:
        ranks = f"{preemptor.priority}, above its {victim.priority}"
        why = f"which borrows for queue {grant.queue} at a priority of {ranks}"
    return f"preempted by {preemptor.name_from(victim.namespace)}, {why}"


def stop_policy_eviction(job: Job, status: JobStatus, catalog: Catalog, now: float) -> Evicted | None:
    """Return the job's eviction if its ClusterQueue or LocalQueue has the stop policy HoldAndDrain, or None."""
    cluster_queue = catalog.cluster_queues.get(status.grant.queue)
    if cluster_queue and cluster_queue.stop_policy is StopPolicy.HOLD_AND_DRAIN:
        return Evicted(now, Cause.CLUSTER_QUEUE_STOPPED, f"evicted as ClusterQueue {cluster_queue.name} was drained")
    local_queue = catalog.local_queues.get((job.namespace, job.queue))
    if local_queue and local_queue.stop_policy is StopPolicy.HOLD_AND_DRAIN:
        return Evicted(now, Cause.LOCAL_QUEUE_STOPPED, f"evicted as LocalQueue {local_queue.name} was drained")
    return None


def outdated_hold_eviction(hold: QuotaReserved, route: Queue | Reason, now: float) -> Evicted | None:
    """Return the eviction of a job whose queue would no longer give it the quota that it holds, or None."""
    if isinstance(route, Reason):
        return Evicted(now, Cause.CLUSTER_QUEUE_STOPPED, f"gave up its quota, as {route.message}")
    if route.account.name != hold.grant.queue:
        return Evicted(now, Cause.LOCAL_QUEUE_STOPPED, f"gave up its quota, as its queue now leads to {route.name}")
    if set(route.spec.checks_for(hold.grant.flavors)) != set(hold.checks):
        return Evicted(now, Cause.ADMISSION_CHECK, f"gave up its quota, as the checks of queue {route.name} changed")
    return None


def describe_drain(status: JobStatus, drain: Drain) -> str | None:
    """Return the message for a job that is on the drained node or cards, or None if it is not on them."""
    for place in status.reservation.plan if status.reservation else status.held():
        if place.node != drain.node:
            continue
        if drain.cards is None:
            return f"evicted as {drain.node} was drained"
        if cards := [card for card in place.cards if card in drain.cards]:
            return f"evicted as GPU {cards[0]} was drained"
    return None
