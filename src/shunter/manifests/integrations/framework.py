"""Describes a kind of job that has a suspend flag and a controller of its own, and reads its objects."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from shunter.manifests.integrations import batch
from shunter.manifests.integrations.common import build_workload
from shunter.manifests.k8s.pods import read_pod_set
from shunter.manifests.kubeflow.kind import MULTIKUEUE
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.objects import node_of, plain
from shunter.manifests.parsing.paths import Matcher, Path, at, field_at, with_value
from shunter.model.job import Role
from shunter.model.workloads import ApiKind, Object, PodSet, Workload

_LONGEST_ROLE = 56
_ADDITIONS = {"metadata": ("labels", "annotations"), "spec": ("nodeSelector", "tolerations", "schedulingGates")}
_CONTAINERS: Path = ("spec", "containers")


class CountField(Struct, frozen=True):
    """A field that gives a role's replica count, or one factor of it, with the fields that bound it."""

    path: Path
    at_least: Path | None = None
    at_most: Path | None = None

    def read(self, parent: Field) -> int:
        """Return the field's number within its bounds. An absent field gives 1."""
        count = field_at(parent, self.path).integer(1, 0)
        if self.at_least:
            count = max(count, field_at(parent, self.at_least).integer(0, 0))
        return min(count, field_at(parent, self.at_most).integer(count, 0)) if self.at_most else count


class PodsRule(Struct, frozen=True, kw_only=True):
    """A rule that says where a kind keeps a pod template and its replica count.

    With `each`, the other paths start at each entry of that list or mapping.
    """

    each: Path | None = None
    role: str = ""
    role_from: Path | None = None
    template: Path
    replicas: tuple[CountField, ...] = ()
    test: Matcher = Matcher()
    requests: dict[str, str] = {}
    """The requests of the pod that the kind's controller makes when there is no template."""
    sidecar: dict[str, str] = {}
    """The requests of a container that the kind's controller adds to each pod."""
    vital: bool = False
    """Whether the loss of even one of these pods stops the whole job."""


class Wrapping(NamedTuple):
    """Where a kind keeps the whole objects that it makes, such as Jobs, whose templates may never change."""

    each: Path
    additions: Path
    """In each component, the list from which its controller adds labels, a node selector and so on to each template."""
    declared: Path | None
    """In each component, a list that may give the `path` of each pod template."""


class Outcome(NamedTuple):
    """How a job ended, as its own status tells."""

    succeeded: bool
    message: str
    timestamp: str = ""


class EndRule(Struct, frozen=True, kw_only=True):
    """A rule that recognises from a job's status that it has succeeded, or that it has failed."""

    condition: str = ""
    test: Matcher = Matcher()
    message: Path | None = None

    def outcome(self, manifest: Object, succeeded: bool) -> Outcome | None:
        """Return the job's outcome if the rule matches the object, and otherwise None."""
        if not self.test.holds(manifest):
            return None
        message = at(manifest, self.message) if self.message else None
        if not self.condition:
            path = self.test.path
            return Outcome(succeeded, str(message or f"{'.'.join(map(str, path))} is {at(manifest, path)}"))
        conditions = at(manifest, ("status", "conditions"))
        for each in conditions if isinstance(conditions, list) else ():
            if at(each, ("type",)) == self.condition and each.get("status") in ("True", True):
                message = message or each.get("message") or each.get("reason") or f"it is {self.condition}"
                return Outcome(succeeded, str(message), str(each.get("lastTransitionTime") or ""))
        return None


class RoleLocation(NamedTuple):
    """Where one role's pods are described in a manifest. `entry` is where its rule's paths start."""

    role: str
    entry: Path
    rule: PodsRule
    additions: Path | None = None
    """For a wrapped template, the path of its entry in the list of additions."""

    @property
    def template(self) -> Path:
        """The path of the role's pod template."""
        return (*self.entry, *self.rule.template)

    def changeable(self, manifest: Object) -> Object | None:
        """Return the template that admission may change. For a wrapped one, that is its additions, as a template."""
        if self.additions is None:
            return at(manifest, self.template) or None
        flat = at(manifest, self.additions) or {}
        return {part: {key: flat[key] for key in keys if key in flat} for part, keys in _ADDITIONS.items()}

    def changed(self, manifest: Object, template: Object) -> Object:
        """Return the manifest with this in place of what `changeable` gave."""
        if self.additions is None:
            return dict(with_value(manifest, self.template, template))
        path, index = self.additions[:-1], int(self.additions[-1])
        entries = list(at(manifest, path) or ())
        entries += [{}] * (index + 1 - len(entries))
        entries[index] = {key: value for part in _ADDITIONS for key, value in (template.get(part) or {}).items()}
        return dict(with_value(manifest, path, entries if any(entries) else None))


class Framework(Struct, frozen=True, kw_only=True):
    """A kind of job that another controller runs, as its framework file describes it."""

    api: ApiKind
    suspend_path: tuple[str, ...]
    pods: tuple[PodsRule, ...]
    succeeded: tuple[EndRule, ...]
    failed: tuple[EndRule, ...]
    refusals: tuple[tuple[Matcher, str], ...] = ()
    stops: tuple[tuple[Matcher, dict[str, str]], ...] = ()
    """The states in which the kind's controller ignores the suspend flag, each with a status that stops the job."""
    frozen: tuple[tuple[Path, Matcher, str], ...] = ()
    """The fields that may not change while a job runs, each with the jobs for which that holds, and the reason."""
    wraps: Wrapping | None = None
    """If it has this, the paths of `pods` start at each component."""

    @property
    def is_batch_job(self) -> bool:
        return self.api == batch.JOB

    def is_suspended(self, manifest: Object) -> bool:
        return at(manifest, self.suspend_path) is True

    def end(self, manifest: Object) -> Outcome | None:
        """Return the job's outcome if its status says that it has ended, and otherwise None."""
        for succeeded, endings in ((False, self.failed), (True, self.succeeded)):
            for ending in endings:
                if end := ending.outcome(manifest, succeeded):
                    return end
        return None

    def parts(self, manifest: Object) -> list[RoleLocation]:
        """Return the location of each of the job's roles in its manifest."""
        parts: dict[str, RoleLocation] = {}
        for start, component in _entries_at(manifest, self.wraps and self.wraps.each):
            before = len(parts)
            for rule in self.pods:
                for entry, value in _entries_at(component, rule.each):
                    if rule.test.holds(value):
                        own = at(value, rule.role_from) if rule.role_from else None
                        role = _role_name([own] if own else [rule.role, *entry[-1:]], parts)
                        additions = self.wraps and (*start, *self.wraps.additions, len(parts) - before)
                        parts[role] = RoleLocation(role, (*start, *entry), rule, additions)
        return list(parts.values())

    def read(self, root: Field, namespace: str) -> Workload:
        """Read a job of this kind. Fields that the framework file does not name are left to the kind's controller."""
        # Copying the manifest is costly, and a batch Job needs no copy: it always has the same one role.
        manifest = {} if self.is_batch_job else plain(root)
        refused = [(test, reason) for test, reason in self.refusals if test.holds(manifest)]
        for test, reason in refused:
            field_at(root, test.path).error(reason)
        if refused:
            root.origin.report.raise_problems()
        parts = self.parts(manifest)
        if self.wraps:
            _check_components(root, manifest, self.wraps, parts)
        sets = [read for part in parts if (read := _read_role(root, part))]
        if not sets:
            root["spec"].error("asks for no pods, so there is nothing to queue")
            root.origin.report.raise_problems()
        if self.is_batch_job:
            sets = [(batch.with_min_replicas(root, sets[0][0]), sets[0][1])]
        else:
            root["metadata"]["annotations"].peek(batch.MIN_PARALLELISM).refuse(
                "only a batch Job can start with fewer pods than it asks for"
            )
        workload = build_workload(root, self.api, namespace, sets, field_at(root, self.suspend_path).flag())
        # Its own controller makes no pods for such a job, so it would hold quota for nothing.
        is_elsewhere = root["spec"].peek("managedBy").value == MULTIKUEUE
        return replace(workload, managed_by=MULTIKUEUE) if is_elsewhere else workload


def _check_components(root: Field, manifest: Object, wraps: Wrapping, parts: list[RoleLocation]) -> None:
    """Report each component that has pods which the rules do not find, since those would run with no quota."""
    for start, component in _entries_at(manifest, wraps.each):
        own = [part.template[len(start) :] for part in parts if part.entry[: len(start)] == start]
        found = ["".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:] for path in own]
        declared = at(component, wraps.declared) if wraps.declared else None
        field = field_at(root, start)
        if isinstance(declared, list) and declared and [at(each, ("path",)) for each in declared] != found:
            field.error(f"declares other pod templates than Shunter can count, which are: {', '.join(found) or 'none'}")
        elif not found and any(key == "containers" for key, _ in field.walk()):
            field.error("is of a kind whose pods Shunter cannot count inside another object")


def _entries_at(manifest: Object, each: Path | None) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each entry of the list or mapping at `each`. With no path, yield the whole object."""
    if each is None:
        yield (), manifest
    elif isinstance(found := at(manifest, each), list):
        yield from (((*each, index), value) for index, value in enumerate(found))
    elif isinstance(found, dict):
        yield from (((*each, key), value) for key, value in sorted(found.items()))


def _role_name(words: list[Any], taken: dict[str, RoleLocation]) -> str:
    """Make a valid role name from these words, numbered if the name is taken."""
    name = re.sub(r"[^a-z0-9]+", "-", "-".join(map(str, words)).lower()).strip("-")
    name = (name if name[:1].isalpha() else f"pods-{name}")[:_LONGEST_ROLE].rstrip("-")
    numbered = (f"{name}-{number}" for number in itertools.count(len(taken)))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _read_role(root: Field, part: RoleLocation) -> tuple[Role, PodSet] | None:
    """Read one role's replica count and pod template. Return None if it has no replicas."""
    entry = field_at(root, part.entry)
    count = math.prod(factors := [factor.read(entry) for factor in part.rule.replicas])
    template = field_at(entry, part.rule.template)
    if not count:
        return None
    if part.rule.sidecar and isinstance(containers := at(written := plain(template), _CONTAINERS), list):
        added = {"name": "added-by-its-controller", "image": part.role, "resources": {"requests": part.rule.sidecar}}
        whole = with_value(written, _CONTAINERS, [*containers, added])
        template = Field(root.origin, node_of(whole), template.line, template.path)
    if template or not part.rule.requests:
        return read_pod_set(template, part.role, count, slice_size=factors[-1] if len(factors) > 1 else 0)
    # Nothing can be added to a template that is not there, so its pods go wherever kube-scheduler likes.
    container = {"name": part.role, "image": part.role, "resources": {"requests": part.rule.requests}}
    implied = Field(root.origin, node_of({"spec": {"containers": [container]}}), template.line, template.path)
    role, pod_set = read_pod_set(implied, part.role, count)
    return replace(role, placed=False), replace(pod_set, pinned=False)
