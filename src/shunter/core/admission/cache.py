"""Records which jobs hold which quota and room, as Kueue's cache does.

In the cluster a reservation is booked on top of the jobs that are leaving its room, so nothing else can take
that room as it comes free. In the quota tree the two are kept apart; see `Balance`.
"""

from shunter.core.admission.card_quotas import CardQuotas
from shunter.core.admission.flavors import without_nodes
from shunter.core.admission.queue import AdmittedJob, combined_plan
from shunter.core.placement.cluster import Cluster
from shunter.model.resources import Plan

_ByNode = dict[str, dict[AdmittedJob, None]]


class Cache:
    """The admitted jobs by uid. It keeps the quota tree and the cluster's free room in step with them."""

    def __init__(self, cluster: Cluster, card_quotas: CardQuotas) -> None:
        self.cluster, self.card_quotas = cluster, card_quotas
        self.jobs: dict[str, AdmittedJob] = {}
        self.leaving: dict[AdmittedJob, None] = {}
        self.to_recheck: dict[AdmittedJob, None] = {}
        """The reservations that may have become able to start, or hopeless, since they were last looked at."""
        self._reservations: dict[AdmittedJob, None] = {}
        self._reserved_on: _ByNode = {}
        self._leaving_on: _ByNode = {}

    def replace(self, uid: str, new: AdmittedJob | None) -> None:
        """Replace what the job with this uid holds, and mark every reservation for a recheck. None holds nothing."""
        old = self.jobs.pop(uid, None)
        if old and new and not old.reserved and len(new.status.given_back) == len(old.status.given_back) + 1:
            self.cluster.release(tuple(place for place in old.plan if place.step == new.status.given_back[-1]))
        elif old is None or new is None or old.plan is not new.plan:
            if old:
                self.cluster.release(old.plan)
            if new:
                self.cluster.take(new.plan)
        if old:
            self._remove(old)
        if new:
            self.jobs[uid] = new
            self._add(new)
        self.card_quotas.count_job(uid, new)
        self.recheck_reservations()

    def recheck_reservations(self) -> None:
        """Mark every reservation to be looked at again, since any change may free room for it or take its room away."""
        if self._reservations:
            self.to_recheck |= self._reservations

    def simulate_removal(self, admitted: AdmittedJob) -> None:
        """Free the job's quota and room as if it had gone, until `undo_removal`. It must not be leaving."""
        self.cluster.release(admitted.plan)
        for balance, amount in admitted.costs:
            balance.add(-amount)

    def undo_removal(self, admitted: AdmittedJob) -> None:
        """Take back the quota and room that `simulate_removal` freed."""
        self.cluster.take(admitted.plan)
        for balance, amount in admitted.costs:
            balance.add(amount)

    def room_for(self, reservation: AdmittedJob) -> Plan | None:
        """Return a plan on which the reserved job can start now, or None.

        Its reserved room is preferred, once vacated.
        """
        if any(balance.now.available() < amount for balance, amount in reservation.costs):
            return None
        return reservation.plan if self._is_vacated(reservation) else self._other_room(reservation)

    def _other_room(self, reservation: AdmittedJob) -> Plan | None:
        """Return a plan outside the reserved room that costs the same quota, or None."""
        if reservation.queue is None or reservation.status.hold:
            return None
        nodes = reservation.status.avoided_nodes(reservation.since)
        options = reservation.queue.flavor_options(without_nodes(reservation.job.roles, nodes))
        if options.elastic:
            options = options.with_replicas(sum(place.role == options.elastic.name for place in reservation.plan))
        with self.cluster.simulate_taken(reservation.plan, -1):
            for assignment in options.assignments:
                is_alike = assignment.costs == reservation.costs and assignment.checks is None
                if is_alike and (plan := self.cluster.plan(assignment.gang)) is not None:
                    return assignment.complete_plan(plan)
            return None

    def _is_vacated(self, reservation: AdmittedJob) -> bool:
        """Return whether the jobs that were in the reserved room have left it."""
        # A neighbouring reservation may be booked on top of its own victims, so all are taken out for the check.
        neighbours = {other for place in reservation.plan if place.node for other in self._reserved_on[place.node]}
        with self.cluster.simulate_taken(combined_plan(neighbours), -1):
            return self.cluster.accepts(reservation.plan)

    def awaited_by(self, reservation: AdmittedJob) -> list[AdmittedJob]:
        """Return the stopping jobs that a reservation may wait for: those on its nodes or in its cohort tree."""
        on_nodes = [other for place in reservation.plan for other in self._leaving_on.get(place.node, ())]
        return list(dict.fromkeys([*on_nodes, *(reservation.queue.tree.leaving if reservation.queue else ())]))

    def _add(self, admitted: AdmittedJob) -> None:
        """Count the job's quota, and enter it in its queue and in the indexes of leaving and reserved jobs."""
        self._count_quota(admitted, 1)
        if admitted.queue:
            admitted.queue.add_admitted(admitted)
        if admitted.leaving or admitted.reserved:
            (self.leaving if admitted.leaving else self._reservations)[admitted] = None
            index = self._leaving_on if admitted.leaving else self._reserved_on
            for place in admitted.plan:
                if place.node:
                    index.setdefault(place.node, {})[admitted] = None

    def _remove(self, admitted: AdmittedJob) -> None:
        """Undo `_add`."""
        self._count_quota(admitted, -1)
        if admitted.queue:
            admitted.queue.remove_admitted(admitted)
        if admitted.leaving or admitted.reserved:
            del (self.leaving if admitted.leaving else self._reservations)[admitted]
            self.to_recheck.pop(admitted, None)
            index = self._leaving_on if admitted.leaving else self._reserved_on
            for node in {place.node for place in admitted.plan if place.node}:
                del index[node][admitted]
                if not index[node]:
                    del index[node]

    @staticmethod
    def _count_quota(admitted: AdmittedJob, sign: int) -> None:
        """Add the job's costs to the quota tree, or with a sign of -1 take them out."""
        for balance, amount in admitted.costs:
            if not admitted.leaving:
                balance.add(sign * amount)
            if not admitted.reserved:
                balance.now.add(sign * amount)
