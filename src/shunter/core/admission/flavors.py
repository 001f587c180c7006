"""Matches roles to ResourceFlavors: whether a role may use one, and which nodes and cards that leaves it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shunter.core.placement.cluster import Cluster
from shunter.core.placement.requests import Gang, PodSetRequest
from shunter.model.constraints import (
    NODE_NAME_FIELD,
    CardRules,
    Constraints,
    Requirement,
    Selector,
    selector_of,
    selects,
    untolerated,
)
from shunter.model.job import Job, Role
from shunter.model.queues import Catalog, ResourceFlavor
from shunter.model.resources import Grant, Node, Resources
from shunter.model.status import JobStatus

GPU_MODEL_LABEL = "nvidia.com/gpu.product"


class Site(NamedTuple):
    """The queue objects and the nodes that admission works with, and whether those are one machine."""

    catalog: Catalog
    cluster: Cluster
    one_machine: bool
    autoscaler: str = ""

    @property
    def machine(self) -> Node:
        """Return the only node, on one machine."""
        (node,) = self.cluster.nodes.values()
        return node


def flavor_objection(role: Role, flavor: ResourceFlavor, site: Site) -> str | None:
    """Return why the role may not use the flavor, or None. Only the labels that the flavor defines are compared."""
    constraints, labels = role.constraints, flavor.node_labels

    def agrees(selector: Selector) -> bool:
        """Return whether the flavor's labels meet those of the selector's requirements that are about them."""
        return selects((requirement for requirement in selector if requirement.key in labels), labels)

    if taint := untolerated(flavor.taints, constraints.tolerations + flavor.tolerations):
        return f"flavor {flavor.name} has the taint {taint.key}, which neither the job nor its own tolerations cover"
    if not agrees(constraints.node_selector) or not any(map(agrees, constraints.node_affinity or [()])):
        return f"flavor {flavor.name} has node labels that the job's selector or affinity rules out"
    if site.one_machine:
        for key, value in labels.items():
            if site.machine.labels.get(key, value) != value:
                return f"flavor {flavor.name} is for nodes with {key}={value}, which this machine is not"
        if role.resources.gpus and _matching_models(flavor, site.machine) == ():
            return f"flavor {flavor.name} is for {labels[GPU_MODEL_LABEL]} cards, and this machine has none"
    return None


def topology_objections(role: Role, flavors: Sequence[ResourceFlavor], site: Site) -> dict[str, str]:
    """Return, by name, why the role passes over some of a resource group's flavors that it could otherwise use.

    As in Kueue, flavors with a topology are for roles that request one of its levels, and the others are for the rest.
    Where no flavor is of the right sort, none is passed over.
    """
    asked, topologies = role.constraints.topology, site.catalog.topologies
    objections = {}
    for flavor in () if site.one_machine else flavors:
        topology = topologies.get(flavor.topology or "")
        if asked is None and topology:
            objections[flavor.name] = f"flavor {flavor.name} is kept for jobs that make a topology request"
        elif asked and not topology:
            objections[flavor.name] = f"flavor {flavor.name} has no topology, and the job makes a topology request"
        elif asked and topology and (lacking := [each for each in asked.levels if each not in topology.levels]):
            objections[flavor.name] = f"the topology of flavor {flavor.name} has no level {lacking[0]}"
    return objections if len(objections) < len(flavors) else {}


def request_on_flavors(role: Role, flavors: Sequence[ResourceFlavor], site: Site) -> PodSetRequest | None:
    """Return the role's placement request, held to these flavors' nodes, or None if the flavors contradict."""
    constraints = on_flavors(role.constraints, flavors)
    labels: dict[str, str] = {}
    levels: tuple[str, ...] = ()
    for flavor in flavors:
        if any(labels.setdefault(key, value) != value for key, value in flavor.node_labels.items()):
            return None
        if site.one_machine and (models := _matching_models(flavor, site.machine)):
            constraints = replace(constraints, cards=replace(constraints.cards, models=models))
        if flavor.topology in site.catalog.topologies:
            levels = site.catalog.topologies[flavor.topology].levels
    if site.one_machine:
        # The only node meets any topology request, and a flavor's labels that the node lacks do not rule it out.
        cards, levels = _with_card_ids(constraints.cards, site.machine), ()
        constraints = replace(constraints, node_selector=role.constraints.node_selector, topology=None, cards=cards)
    return PodSetRequest(role.name, role.replicas, role.resources, role.share, constraints, levels)


def on_flavors(constraints: Constraints, flavors: Sequence[ResourceFlavor]) -> Constraints:
    """Return the constraints with the node labels and the tolerations of these flavors."""
    labels = {key: value for flavor in flavors for key, value in flavor.node_labels.items()}
    tolerations = constraints.tolerations + tuple(dict.fromkeys(each for it in flavors for each in it.tolerations))
    return replace(constraints, node_selector=constraints.node_selector + selector_of(labels), tolerations=tolerations)


def can_grow(role: Role, flavors: Iterable[ResourceFlavor]) -> bool:
    """Return whether an autoscaler may add nodes for the role. None knows of shares of a card."""
    return role.placed and not role.share and not any(each.fixed for each in flavors)


def room_is_unknown(flavor: ResourceFlavor, site: Site, grows: bool) -> bool:
    """Return whether a role is admitted to the flavor on quota alone, because that is autoscaled or has no nodes yet.

    A role for which the cluster `grows` waits for its nodes instead, and so does one on a flavor with a topology. It is
    never true on one machine.
    """
    if site.one_machine or ((grows or flavor.topology) and not flavor.autoscaled):
        return False
    on_its_nodes = Constraints(node_selector=selector_of(flavor.node_labels))
    return flavor.autoscaled or not site.cluster.has_nodes(PodSetRequest("", 1, Resources(), constraints=on_its_nodes))


def without_nodes(roles: tuple[Role, ...], nodes: tuple[str, ...]) -> tuple[Role, ...]:
    """Return the roles with a node selector that rules these nodes out."""
    if not nodes:
        return roles
    elsewhere = Requirement(NODE_NAME_FIELD, "NotIn", nodes)
    selectors = ((role, (*role.constraints.node_selector, elsewhere)) for role in roles)
    return tuple(replace(role, constraints=replace(role.constraints, node_selector=each)) for role, each in selectors)


def granted_gang(roles: tuple[Role, ...], grant: Grant, site: Site) -> Gang:
    """Return the placement requests of an admitted job's roles, on the flavors that it was granted."""
    known = site.catalog.flavors
    given = ([known[it.flavor] for it in grant.charges.get(role.name, ()) if it.flavor in known] for role in roles)
    requests = (request_on_flavors(role.effective(), each, site) for role, each in zip(roles, given, strict=True))
    return tuple(filter(None, requests))


def roles_to_place(job: Job, status: JobStatus) -> tuple[Role, ...]:
    """Return the roles of a job that holds quota: as large as that quota, and on the nodes that its checks name."""
    roles = []
    for role in job.sized_to(status.hold.plan if status.hold else ()).roles:
        update, asked = status.update_for(role.name), role.constraints
        selector, tolerations = selector_of(update.node_selector), asked.tolerations + update.tolerations
        constraints = replace(asked, node_selector=asked.node_selector + selector, tolerations=tolerations)
        roles.append(replace(role, constraints=constraints))
    return tuple(roles)


def _with_card_ids(rules: CardRules, machine: Node) -> CardRules:
    """Return the rules with each card index replaced by that card's id, since on one machine either names a card."""
    ids = {str(index): card.id for index, card in enumerate(machine.cards)}
    ids |= {card.id: card.id for card in machine.cards}
    use, avoid = (tuple(ids.get(word, word) for word in words) for words in (rules.use_ids, rules.avoid_ids))
    return replace(rules, use_ids=use, avoid_ids=avoid)


def _matching_models(flavor: ResourceFlavor, machine: Node) -> tuple[str, ...] | None:
    """Return the machine's card models that the flavor's GPU label names, or None if the label picks no cards.

    This lets a machine with mixed cards have a flavor for each model.
    """
    if GPU_MODEL_LABEL not in flavor.node_labels or GPU_MODEL_LABEL in machine.labels:
        return None
    wanted = _words(flavor.node_labels[GPU_MODEL_LABEL])
    models = sorted({card.model for card in machine.cards})
    return tuple(model for model in models if _words(model) <= wanted or wanted <= _words(model))


def _words(model: str) -> set[str]:
    """Return the words of a card model's name, in lower case."""
    return set(re.findall(r"[a-z0-9]+", model.lower()))
