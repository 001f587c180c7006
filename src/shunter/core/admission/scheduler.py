"""The admission cycle, which picks the next job to admit or to preempt for.

`schedule` makes one decision. The Controller carries it out, which updates the `QueueManager`, and then calls again
until there is none. So each decision is made on quota and nodes as the one before it left them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from shunter.core.admission.cache import Cache
from shunter.core.admission.inadmissible import Head, RequeueCondition
from shunter.core.admission.manager import QueueManager
from shunter.core.admission.nominations import Nomination, Victim, pick_winner
from shunter.core.admission.queue import Queue
from shunter.model.resources import Grant, Plan


class Decision(NamedTuple):
    """What one cycle has decided for one job."""

    uid: str
    plan: Plan | None
    """Where its replicas go. With None, the job gives up its reservation and waits in its queue again."""
    grant: Grant
    victims: tuple[Victim, ...] | None = None
    """With None, the job is admitted now. Otherwise these are preempted, and it reserves the plan while jobs leave."""
    checks: tuple[str, ...] | None = None
    """Unless this is None, the job gets only its quota. It is placed once these checks pass and there is room."""


def schedule(manager: QueueManager) -> Decision | None:
    """Run one admission cycle, and return its decision, or None if no job can be admitted or can preempt.

    The shapes that it tries in vain are set aside as inadmissible.
    """
    # 1. Settle reservations. A job that has preempted others starts as soon as they have left.
    if manager.cache.to_recheck and (decision := _settle_reservation(manager.cache)):
        return decision

    # 2. Get the heads: the first job of each shape that is worth trying, in the order of the best they could rank.
    if not (heads := manager.inadmissible.due_heads()):
        return None

    # 3. Nominate at most one job from each ClusterQueue, with its flavors, its nodes and any victims.
    if not (nominees := _nominate(manager, heads)):
        return None

    # 4. Pick the winner: by fair share if that is on, then least borrowing, then priority, then age.
    winner = pick_winner(nominees, manager.fair_sharing) if len(nominees) > 1 else nominees[0]

    # 5. Let an overdue job go first, if backfill has been keeping room for it.
    if manager.backfill.overdue:
        winner = manager.backfill.prefer_overdue(winner, nominees)

    # 6. Admit the winner, or preempt for it.
    assignment = winner.assignment
    return Decision(winner.pending.uid, winner.plan, assignment.grant(winner.plan), winner.victims, assignment.checks)


def _settle_reservation(cache: Cache) -> Decision | None:
    """Return a decision to admit a reserved job that can start now, or to drop a hopeless reservation, or None.

    A reservation is hopeless if its job cannot start and has no leaving job to wait for. Those that it finds must go on
    waiting are removed from `cache.to_recheck`.
    """
    for reserved in sorted(cache.to_recheck, key=lambda each: (-each.job.priority, each.status.sequence)):
        plan = cache.room_for(reserved) or None
        if plan or not ((reserved.queue and reserved.queue.tree.leaving) or cache.awaited_by(reserved)):
            checks = reserved.status.reservation.checks if reserved.status.reservation else None
            return Decision(reserved.job.uid, plan, reserved.grant, checks=checks)
        del cache.to_recheck[reserved]
    return None


def _nominate(manager: QueueManager, heads: Iterable[Head]) -> list[Nomination]:
    """Try the heads' ClusterQueues in order, and return the nominations that could win.

    Where rank alone picks the winner, only the best is kept, and the search ends once no later head could beat it.
    """
    by_rank_alone = not (manager.fair_sharing or manager.backfill.overdue)
    nominees: list[Nomination] = []
    tried: set[Queue] = set()
    for must_borrow, pending, shape in heads:
        if by_rank_alone and nominees and nominees[0].rank <= (must_borrow, pending):
            break
        if shape.queue not in tried:
            tried.add(shape.queue)
            if nominee := _nominate_from_queue(manager, shape.queue):
                if not (by_rank_alone and nominees):
                    nominees.append(nominee)
                elif nominee.rank < nominees[0].rank:
                    nominees[0] = nominee
    return nominees


def _nominate_from_queue(manager: QueueManager, queue: Queue) -> Nomination | None:
    """Nominate the queue's first head that can start or preempt, and mark those before it as inadmissible."""
    shapes = list(filter(manager.inadmissible.is_due, queue.shape_queues.values()))
    for shape in shapes if len(shapes) == 1 else sorted(shapes, key=manager.head_rank):
        outcome = manager.nominate(shape, shape.jobs[0]) if manager.may_try(shape) else RequeueCondition()
        if isinstance(outcome, Nomination):
            return outcome
        manager.inadmissible.add(shape, outcome)
    return None
