"""Finds the objects in files of manifests, as kubectl does."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from shunter.manifests.k8s.meta import namespace_fault, read_metadata, read_name, read_namespace_name
from shunter.manifests.k8s.names import QUEUE
from shunter.manifests.katib.names import COMPONENT_LABEL, TRIAL_TEMPLATES
from shunter.manifests.katib.template import PLACEHOLDER_START
from shunter.manifests.kinds import API_VERSIONS, FRAMEWORKS, KINDS, WORK_KINDS, key_of
from shunter.manifests.parsing.documents import YamlNode, read_documents
from shunter.manifests.parsing.fields import Field, Origin, near_miss
from shunter.manifests.parsing.problems import ManifestError, Report, clip
from shunter.manifests.refusals import (
    NOT_QUEUED,
    REFUSED_HERE,
    REFUSED_KINDS,
    expects_a_queue,
)
from shunter.model.errors import InvalidInputError
from shunter.model.text import decode_text

LARGEST_BYTES = 16 * 2**20
_CONFIGURATION_FILE = "controller_manager_config.yaml"
_API_VERSION = re.compile(r"(?:[a-z0-9][a-z0-9.-]*/)?[a-z][a-z0-9-]*")


class FoundObject(Struct, frozen=True):
    """An object in a file whose kind, name and namespace have been read, and nothing else yet."""

    root: Field
    api_version: str
    kind: str
    name: str
    """It is empty if the object has none, as with `generateName`."""
    namespace: str
    wrapper: Field | None = None
    """The ConfigMap that held the object, if any."""
    is_ordinary: bool = False
    """Whether it is of a kind that Shunter does not read, such as a Service, and only passes on to a cluster.

    Only the cluster knows whether such a kind has namespaces, so `namespace` is empty unless it names another one.
    """

    @property
    def key(self) -> str:
        if not self.is_ordinary:
            return key_of(self.kind, self.namespace, self.name)
        group = self.api_version.rpartition("/")[0]
        return "/".join(filter(None, (f"{self.kind.lower()}.{group}".rstrip("."), self.namespace, self.name)))


def find_objects(
    sources: Iterable[tuple[str, bytes]], namespace: str, report: Report, on_cluster: bool
) -> Iterator[FoundObject]:
    """Yield every object in the files, with lists unpacked, and report what cannot be applied.

    `namespace` is for objects that name none. Raise ManifestError if it is invalid, or if no object is found.
    `on_cluster` says that the objects are for a cluster, which also takes ordinary ones.
    """
    if fault := namespace_fault(namespace):
        raise ManifestError([fault])
    names, any_found = [], False
    for source, data in sources:
        names.append(source)
        if len(data) > LARGEST_BYTES:
            report.error(source, 0, f"is larger than {LARGEST_BYTES >> 20} MiB; split it")
            continue
        try:
            text = decode_text(data, source)
        except InvalidInputError as error:
            report.error("", 0, str(error))  # The message names the source and the line already.
            continue
        for document in read_documents(text, source, report):
            for found in _objects_in(document, Origin(report, source), namespace, on_cluster):
                any_found = True
                yield found
    if not any_found:
        report.raise_problems()
        for source in names:
            report.error(source, 0, "holds no objects")
        report.raise_problems()
        raise ManifestError(["there are no manifests to read"])


def _objects_in(
    node: YamlNode, outer: Origin, namespace: str, on_cluster: bool, implied: tuple[str, str] = ("", "")
) -> Iterator[FoundObject]:
    """Yield the objects in one document.

    `implied` is the apiVersion and kind of a typed list's items, which need not repeat them.
    """
    root = Field(Origin(outer.report, outer.source), node, node.line)
    if isinstance(node.value, list):
        for item in node.value:
            yield from _objects_in(item, outer, namespace, on_cluster)
        return
    if not isinstance(node.value, dict):
        root.error(f"expected an object with apiVersion and kind, but found {root.shown}")
        return
    api_version, kind = _read_type_field(root, "apiVersion", implied[0]), _read_type_field(root, "kind", implied[1])
    if not (api_version and kind):
        return
    name = root.peek("metadata").peek("name").value
    root.origin.subject = clip(f"{kind} {name}" if name and isinstance(name, str) else kind)
    root.origin.version = api_version.rpartition("/")[2]
    # What a queue demands of another controller's kind, such as a fixed size, is nothing to one that names no queue.
    is_unqueued = kind in FRAMEWORKS and kind != "Job" and not root.peek("metadata").peek("labels").peek(QUEUE)
    if on_cluster and is_unqueued and api_version in API_VERSIONS[kind]:
        yield _identify_ordinary(root, kind, api_version, namespace)
    elif kind in API_VERSIONS:
        yield from _identify(root, kind, api_version, namespace)
    elif kind.endswith("List") and root.peek("items").node is not None:
        root.ignore("metadata")
        items = [item.node for item in root["items"].items() if item and item.node]
        root.finish()
        implied = (api_version, kind[:-4]) if kind != "List" else ("", "")
        for item in items:
            yield from _objects_in(item, outer, namespace, on_cluster, implied)
    elif kind == "ConfigMap" and _holds_templates(root):
        metadata = root["metadata"]
        name, version = read_name(metadata["name"].required()), root["apiVersion"].choice("v1")
        yield FoundObject(root, version, kind, name, read_namespace_name(metadata["namespace"], namespace))
    elif kind == "ConfigMap" and (not on_cluster or root.peek("data").peek(_CONFIGURATION_FILE)):
        yield from _unwrap_configuration(root, namespace)
    elif kind in REFUSED_KINDS:
        root.error(REFUSED_KINDS[kind])
    elif kind == "List" or kind.removesuffix("List") in API_VERSIONS:
        root["items"].error("is required")
    elif expects_a_queue(root, kind) if on_cluster else kind in REFUSED_HERE:
        root.error(NOT_QUEUED if on_cluster else REFUSED_HERE[kind])
    elif on_cluster and not _is_misspelt(kind, api_version):
        yield _identify_ordinary(root, kind, api_version, namespace)
    else:
        hint = near_miss(kind, (*API_VERSIONS, "List", "ConfigMap"))
        hint = hint or f"; the kinds that can be applied on one machine are {', '.join(API_VERSIONS)}"
        root["kind"].error(f"{root['kind'].shown} is not supported{hint}")


def _is_misspelt(kind: str, api_version: str) -> bool:
    """Tell whether the kind looks like a misspelling of one of Shunter's kinds in the same API version.

    Built-in versions such as `v1` are left to the cluster, since their kinds have names as close as Node and Pod.
    """
    ours = tuple(name for name, versions in API_VERSIONS.items() if api_version in versions)
    return "." in api_version and bool(near_miss(kind, ours))


def _read_type_field(root: Field, key: str, implied: str) -> str:
    """Read `apiVersion` or `kind`, and report it if it is missing."""
    value = root[key].text() or implied
    if not value:
        lookalike = next((other for other in root.names()[:100] if other != key and near_miss(other, (key,))), None)
        root[key].error("is required" + (f", but there is only {clip(lookalike)!r}" if lookalike else ""))
    return value


def _identify(root: Field, kind: str, api_version: str, namespace: str) -> Iterator[FoundObject]:
    """Yield the object with its checked name and namespace. For a wrong apiVersion, report an error instead."""
    if api_version not in API_VERSIONS[kind]:
        root["apiVersion"].error(f"{root['apiVersion'].shown} is not one of {', '.join(API_VERSIONS[kind])}")
        return
    metadata, name = root["metadata"], ""
    if kind in WORK_KINDS:
        # Their own readers judge the name, by stricter rules.
        name, namespaced = metadata["name"].text(), WORK_KINDS[kind].namespaced
    else:
        namespaced = KINDS[kind].scope == "namespace"
        if KINDS[kind].scope != "unnamed":
            name = read_name(metadata["name"].required())
    if name and kind == "Namespace":
        read_namespace_name(metadata["name"], name)
    namespace = read_namespace_name(metadata["namespace"], namespace) if namespaced else ""
    yield FoundObject(root, api_version, kind, name, namespace)


def _identify_ordinary(root: Field, kind: str, api_version: str, namespace: str) -> FoundObject:
    """Return an ordinary object. Only what goes into its URL is checked, and the rest is for the API server."""
    metadata = root.peek("metadata")
    name = metadata.peek("name").text()
    if not _API_VERSION.fullmatch(api_version):
        root["apiVersion"].error(f"{root['apiVersion'].shown} is not VERSION or GROUP/VERSION, such as apps/v1")
    if name in (".", "..") or "/" in name or "%" in name:
        metadata.peek("name").error(f"{clip(name)!r} is not a valid name")
    if not (name or metadata.peek("generateName").text()):
        metadata.peek("name").error("is required")
    named = read_namespace_name(metadata.peek("namespace"), namespace)
    return FoundObject(root, api_version, kind, name, "" if named == namespace else named, is_ordinary=True)


def _holds_templates(root: Field) -> bool:
    """Tell whether a ConfigMap holds Katib trial templates."""
    data = root.peek("data")
    texts = [data.peek(key).value for key in data.value] if isinstance(data.value, dict) else []
    label = root.peek("metadata").peek("labels").peek(COMPONENT_LABEL)
    return label.value == TRIAL_TEMPLATES or any(isinstance(text, str) and PLACEHOLDER_START in text for text in texts)


def _unwrap_configuration(root: Field, namespace: str) -> Iterator[FoundObject]:
    """Yield the Configuration inside Kueue's ConfigMap.

    That ConfigMap is recognised by its key, since Helm and Kustomize change its name.
    """
    read_metadata(root, ())
    root.ignore("immutable")
    files = root["data"].entries()
    wrapped = files.pop(_CONFIGURATION_FILE, None)
    if wrapped is None:
        root.error(
            f"on one machine, only Kueue's own ConfigMap can be applied, which has data[{_CONFIGURATION_FILE}], "
            f"or one of trial templates, which has the label {COMPONENT_LABEL}: {TRIAL_TEMPLATES}"
        )
        return
    for other in files.values():
        other.warn(f"ignored: only {_CONFIGURATION_FILE} is read")
    root.finish()
    origin, text = root.origin, wrapped.text()
    held = list(read_documents(text, origin.source, origin.report, inside=wrapped.node))
    if [Field(origin, document, document.line).peek("kind").value for document in held] == ["Configuration"]:
        yield from (replace(found, wrapper=root) for found in _objects_in(held[0], origin, namespace, False))
    else:
        wrapped.error("must hold an object of kind Configuration")
