"""Adds what admission decided to a job's pod templates or to a gated pod, and takes it out again."""

from collections.abc import Iterable

from msgspec import Struct, to_builtins

from shunter.manifests.integrations import batch
from shunter.manifests.integrations.common import is_gated
from shunter.manifests.integrations.framework import Framework, RoleLocation
from shunter.manifests.k8s import names
from shunter.manifests.parsing.paths import Path, at, with_value
from shunter.model.constraints import NODE_NAME_FIELD
from shunter.model.job import Job
from shunter.model.queues import Catalog
from shunter.model.status import JobStatus
from shunter.model.workloads import Object

_LABELS: Path = ("metadata", "labels")
_ANNOTATIONS: Path = ("metadata", "annotations")
_SELECTOR: Path = ("spec", "nodeSelector")
_TOLERATIONS: Path = ("spec", "tolerations")
_GATES: Path = ("spec", "schedulingGates")
_NODE_AFFINITY: Path = ("spec", "affinity", "nodeAffinity")
_TERMS: Path = (*_NODE_AFFINITY, "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms")
_PREFERENCES: Path = (*_NODE_AFFINITY, "preferredDuringSchedulingIgnoredDuringExecution")
_GATE = {"name": names.GATE}
_QUEUE_LABELS = ("kueue.x-k8s.io/cluster-queue-name", "kueue.x-k8s.io/local-queue-name")
_LONGEST_LABEL = 63


class Additions(Struct, frozen=True, omit_defaults=True):
    """What admission adds to one template. The template had none of it, so taking it out restores the template."""

    selector: dict[str, str] = {}
    tolerations: tuple[Object, ...] = ()
    gate: bool = False
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    @property
    def steers(self) -> bool:
        """Whether it bears on where the pods run."""
        return bool(self.selector or self.tolerations or self.gate)

    def add_to(self, template: Object) -> Object:
        """Return the template with all of this added."""
        for path, added in self._mappings():
            template = with_value(template, path, added | (at(template, path) or {}))
        for path, entries in ((_TOLERATIONS, self.tolerations), (_GATES, (_GATE,) if self.gate else ())):
            present = at(template, path) or []
            if missing := [each for each in entries if each not in present]:
                template = with_value(template, path, [*present, *missing])
        return template

    def remove_from(self, template: Object) -> Object:
        """Return the template with all of this taken out."""
        for path, added in self._mappings():
            kept = {key: value for key, value in (at(template, path) or {}).items() if added.get(key) != value}
            template = with_value(template, path, kept or None)
        for path, entries in ((_TOLERATIONS, self.tolerations), (_GATES, (_GATE,) if self.gate else ())):
            if entries:
                others = [each for each in at(template, path) or () if each not in entries]
                template = with_value(template, path, others or None)
        return template

    def _mappings(self) -> list[tuple[Path, dict[str, str]]]:
        paths = (_SELECTOR, self.selector), (_LABELS, self.labels), (_ANNOTATIONS, self.annotations)
        return [(path, added) for path, added in paths if added]


class Merge(Struct, frozen=True, omit_defaults=True):
    """The changes that were made to a job's manifest to start an attempt. It is stored in the job's record."""

    attempt: int = 0
    roles: dict[str, Additions] = {}
    """What was added to each role's template. It is empty for a job that was running already, and was left alone."""
    sizes: tuple[int, int, int] | None = None
    """For a partial admission: the parallelism asked for, the one given, and how many of `SIZE_FIELDS` changed."""
    note: str = ""

    @property
    def changes_placement(self) -> bool:
        """Whether it changes the number of pods or where they may run."""
        return self.sizes is not None or any(each.steers for each in self.roles.values())


def admission_additions(
    template: Object, role: str, job: Job, status: JobStatus, catalog: Catalog, gate: bool = False
) -> Additions:
    """Return what the template lacks of what the role's flavors, queues and checks add, and a gate if asked."""
    grant, update = (status.waiting_hold or status).grant, status.update_for(role)
    given = filter(None, map(catalog.flavors.get, dict.fromkeys(each.flavor for each in grant.charges.get(role, ()))))
    selector, tolerations = dict(update.node_selector), list(update.tolerations)
    for flavor in given:
        selector |= flavor.node_labels
        tolerations += flavor.tolerations
    entries = [{key: value for key, value in to_builtins(each).items() if value} for each in dict.fromkeys(tolerations)]
    queues = zip(_QUEUE_LABELS, (grant.queue, job.queue), strict=True) if grant.queue else ()
    labels = {key: name for key, name in queues if len(name) <= _LONGEST_LABEL} | update.labels

    def lacking(path: Path, wanted: dict[str, str]) -> dict[str, str]:
        return {key: value for key, value in wanted.items() if key not in (at(template, path) or ())}

    return Additions(
        lacking(_SELECTOR, selector),
        tuple(each for each in entries if each not in (at(template, _TOLERATIONS) or ())),
        gate and not is_gated(template),
        lacking(_LABELS, labels),
        lacking(_ANNOTATIONS, update.annotations),
    )


def plan_merge(framework: Framework, manifest: Object, job: Job, status: JobStatus, catalog: Catalog) -> Merge:
    """Work out the changes that start an admitted job. `manifest` is the job as the user wrote it."""
    planned = {place.role for place in status.plan if place.node}
    exact = {role.name for role in job.roles if role.constraints.topology and role.name in planned}
    # Only a gated pod can be steered in every kind: a JobSet, for one, lets no template's affinity change.
    avoids = bool(status.avoided_nodes(status.admitted_at))
    roles = {
        part.role: admission_additions(template, part.role, job, status, catalog, part.role in exact or avoids)
        for part in framework.parts(manifest)
        if (template := at(manifest, part.template))
    }
    if not framework.is_batch_job or len(status.plan) >= job.replica_count:
        return Merge(status.attempt, roles)
    sizes = manifest["spec"]["parallelism"], len(status.plan), batch.size_fields(manifest)
    return Merge(status.attempt, roles, sizes)


def apply_merge(framework: Framework, manifest: Object, merge: Merge, uid: str) -> Object:
    """Return the manifest with the merge's changes, and with the job's uid and the role as labels of each template."""
    for part, template in _merged_templates(framework, manifest, merge):
        added = merge.roles[part.role].add_to(template)
        labels = (at(added, _LABELS) or {}) | {names.JOB_UID: uid, names.ROLE: part.role}
        manifest = part.changed(manifest, with_value(added, _LABELS, labels))
    return _resize(manifest, *merge.sizes) if merge.sizes else manifest


def undo_merge(framework: Framework, manifest: Object, merge: Merge) -> Object:
    """Return the manifest without the changes and labels that `apply_merge` added."""
    for part, template in _merged_templates(framework, manifest, merge):
        template = merge.roles[part.role].remove_from(template)
        present = at(template, _LABELS) or {}
        labels = {key: value for key, value in present.items() if key not in (names.JOB_UID, names.ROLE)}
        template = with_value(template, _LABELS, labels or None)
        manifest = part.changed(manifest, with_value(template, ("metadata",), template["metadata"] or None))
    return _resize(manifest, merge.sizes[1], merge.sizes[0], merge.sizes[2]) if merge.sizes else manifest


def pin_to_node(pod: Object, node: str) -> Object:
    """Return the pod with a node affinity that requires this node.

    A gated pod's affinity may only be narrowed, so each of its terms gains the node.
    """
    pin = {"key": NODE_NAME_FIELD, "operator": "In", "values": [node]}
    terms = [term | {"matchFields": [*(term.get("matchFields") or ()), pin]} for term in at(pod, _TERMS) or [{}]]
    return dict(with_value(pod, _TERMS, terms))


def avoid_nodes(pod: Object, nodes: Iterable[str]) -> Object:
    """Return the pod or template with a preference for nodes other than `nodes`, which stay a last resort."""
    others = [{"key": NODE_NAME_FIELD, "operator": "NotIn", "values": [node]} for node in nodes]
    if not others:
        return pod
    preference = {"weight": 100, "preference": {"matchFields": others}}
    return dict(with_value(pod, _PREFERENCES, [*(at(pod, _PREFERENCES) or ()), preference]))


def pinned_node(pod: Object) -> str:
    """Return the node that `pin_to_node` gave the pod, or ""."""
    return str(at(pod, (*_TERMS, 0, "matchFields", -1, "values", 0)) or "")


def _merged_templates(framework: Framework, manifest: Object, merge: Merge) -> list[tuple[RoleLocation, Object]]:
    """Return the location and the content of each pod template that the merge covers."""
    parts = [part for part in framework.parts(manifest) if part.role in merge.roles] if merge.roles else []
    return [(part, template) for part in parts if (template := part.changeable(manifest))]


def _resize(manifest: Object, before: int, after: int, fields: int) -> Object:
    """Return the batch Job with the first `fields` of `SIZE_FIELDS` changed from `before` to `after`.

    A field with any other value is the user's own change, and stays.
    """
    spec = manifest["spec"]
    return manifest | {"spec": spec | {key: after for key in batch.SIZE_FIELDS[:fields] if spec.get(key) == before}}
