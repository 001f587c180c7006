"""What must hold after every event, worked out from the records alone, with none of the core's own arithmetic."""

from collections import Counter, defaultdict

from shunter.model.resources import Assignment
from shunter.model.state import StepState


def holding(status):
    """Its places, less those of replicas that have succeeded."""
    succeeded = {name for name, step in status.steps.items() if step.state is StepState.SUCCEEDED}
    return [place for place in status.plan if place.step not in succeeded] if status.state.holds_room else []


def check_gang(job, status):
    if not status.state.holds_room:
        assert not status.live_steps(), "a process outside an attempt"
        return
    counts = Counter(place.role for place in status.plan)
    for role in job.roles:
        assert (role.min_replicas or role.replicas) <= counts[role.name] <= role.replicas, "a partial gang"
        places = [place for place in status.plan if place.role == role.name and place.node]
        assert all(len(set(place.cards)) == role.resources.gpus or status.steps[place.step].bound for place in places)


def check_prerequisites(status, statuses):
    if status.attempt or status.reservation:
        states = [statuses[each.name].state for each in status.prerequisites if not each.is_study]
        assert set(states) <= {"Complete"}, "it was given room before its prerequisites were Complete"


def check_room(nodes, statuses, foreign_pods, admitted):
    """Only where the admitted job went, since taking capacity away evicts nobody."""
    places = [place for status in statuses for place in holding(status)]
    for new in (place for place in admitted.plan if place.node):
        node, here = nodes[new.node], [place for place in places if place.node == new.node]
        here += [Assignment("", each.node, each.resources) for each in foreign_pods if each.node == new.node]
        assert not node.cordoned
        assert not new.resources.cpu_millis or sum(place.resources.cpu_millis for place in here) <= node.cpu_millis
        assert not new.resources.memory_bytes or sum(each.resources.memory_bytes for each in here) <= node.memory_bytes
        for card in (card for card in node.cards if card.id in new.cards):
            on_it = [place for place in here if card.id in place.cards]
            assert card.healthy and not card.cordoned
            assert len(on_it) == 1 or all(place.card_bytes for place in on_it), "a whole card is shared"
            sharers = [place for place in on_it if place.card_bytes]
            assert sum(place.card_bytes[place.cards.index(card.id)] for place in sharers) <= card.memory_bytes
            assert sum(place.card_cores for place in sharers) <= card.cores and len(on_it) <= card.slots


def check_charges(catalog, nodes, admitted):
    """A job is charged no less than its places hold, of all that its queue covers."""
    spec, configuration = catalog.cluster_queues.get(admitted.grant.queue), catalog.configuration
    if spec is None or configuration.transformations or configuration.excluded_prefixes:
        return
    covered = {resource for group in spec.groups for resource in group.resources}
    for place in admitted.plan:
        sizes = [card.memory_bytes for card in nodes[place.node].cards if card.id in place.cards] if place.node else []
        held = {
            "cpu": place.resources.cpu_millis,
            "memory": place.resources.memory_bytes,
            "nvidia.com/gpu": place.resources.gpus,
            "nvidia.com/gpumem": sum(place.card_bytes or sizes) // 2**20,
        }
        charged = {charge.resource: charge.amount for charge in admitted.grant.charges[place.role]}
        assert all(charged.get(name, 0) >= held[name] for name in covered & held.keys()), "it was charged too little"


def check_checks(catalog, status):
    """A job starts on a flavor only after it has passed that flavor's admission checks."""
    spec = catalog.cluster_queues.get(status.grant.queue)
    for rule in spec.checks if spec else ():
        if not rule.flavors or set(rule.flavors) & set(status.grant.flavors):
            assert status.checks_passed and rule.name in status.hold.checks, "it started without its check"


def check_quota(catalog, statuses, admitted):
    """Kueue's rule, along the admitted job's path: nobody borrows past a limit, and the root lends only what it has."""
    used = defaultdict(int)
    for status in statuses:
        hold = status.waiting_hold
        places, grant = (hold.plan, hold.grant) if hold else (holding(status), status.grant)
        for place in places:
            for charge in grant.charges.get(place.role, ()):
                used[grant.queue, charge.flavor, charge.resource] += charge.amount
    parents = {
        ("queue", name): each.cohort and ("cohort", each.cohort) for name, each in catalog.cluster_queues.items()
    }
    parents |= {("cohort", name): each.parent and ("cohort", each.parent) for name, each in catalog.cohorts.items()}

    def standing(account, quota_key):
        """Its quota, the part that it keeps, its use, and its borrowing limit."""
        spec = (catalog.cluster_queues if account[0] == "queue" else catalog.cohorts).get(account[1])
        listed = [
            q for each in (spec.groups if spec else ()) for q in each.quotas if (q.flavor, q.resource) == quota_key
        ]
        children = [standing(child, quota_key) for child, parent in parents.items() if parent == account]
        quota = sum(each.nominal for each in listed) + sum(own - kept for own, kept, *_ in children)
        lending, limit = (listed[0].lending_limit, listed[0].borrowing_limit) if listed else (None, None)
        use = used[account[1], *quota_key] if account[0] == "queue" else sum(max(0, u - k) for _, k, u, _ in children)
        return quota, 0 if lending is None else max(0, quota - lending), use, limit

    for quota_key in {(each.flavor, each.resource) for charges in admitted.grant.charges.values() for each in charges}:
        account = ("queue", admitted.grant.queue)
        while account:
            quota, kept, use, limit = standing(account, quota_key)
            if use <= kept:
                break
            limit = limit if parents.get(account) else 0
            assert limit is None or use <= quota + limit, f"{account} is over its quota of {quota_key}"
            account = parents.get(account)
