"""Builds the HTTP requests for the API server, and reads its answers. Nothing here does I/O."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, urlencode

import msgspec

from shunter import __version__
from shunter.kube.api.errors import ApiError, refusal
from shunter.kube.api.kubeconfig import Access
from shunter.kube.operator_options import NAME, KindName
from shunter.model.errors import InvalidInputError
from shunter.model.workloads import ApiKind, Object

PatchStyle = Literal["merge", "json", "strategic", "apply"]
Patch = Object | Sequence[Object]
Query = Mapping[str, Any]
"""The parameters of a URL. Values that are None or empty are left out."""

PAGE_SIZE = 500
CONNECT_SECONDS = 10
ANSWER_SECONDS = 65
"""How long to wait for an answer, which is a little more than the server allows itself."""
WATCH_SLACK_SECONDS = 5
"""How long after the server should have ended a watch its connection counts as dead."""
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "json": "application/json-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "apply": "application/apply-patch+yaml",
}


class Call(NamedTuple):
    """One HTTP request to the API server."""

    method: str
    target: str
    """The path and the query, quoted."""
    body: bytes | None = None
    content_type: str = "application/json"
    repeatable: bool = True
    """Whether making it twice can do no more than making it once."""
    extra_headers: tuple[tuple[str, str], ...] = ()
    accept: str = "application/json, */*"

    def metadata_only(self, is_list: bool = False) -> "Call":
        """Return the request, asking that its answer hold only the metadata of each object."""
        kind = "PartialObjectMetadataList" if is_list else "PartialObjectMetadata"
        return self._replace(accept=f"application/json;as={kind};g=meta.k8s.io;v=v1, application/json")

    def headers(self, access: Access) -> list[tuple[str, str]]:
        """Return all the request's headers, with the current credentials."""
        headers = [("Accept", self.accept), ("User-Agent", f"{NAME}/{__version__}"), *access.headers]
        if self.body is not None:
            headers.append(("Content-Type", self.content_type))
        if access.credentials.authorization:
            headers.append(("Authorization", access.credentials.authorization))
        return [*headers, *self.extra_headers]


def request(
    method: str, path: str, query: Query | None = None, body: Any = None, style: PatchStyle | None = None
) -> Call:
    """Build a request with a JSON body. With no `style`, a PATCH is a merge patch for a dict, and else a JSON patch."""
    method = method.upper()
    data = None if body is None else msgspec.json.encode(body)
    if method == "PATCH":
        style = style or ("merge" if isinstance(body, dict) else "json")
        return Call(method, _with_query(path, query), data, _PATCH_TYPES[style], repeatable=style != "json")
    return Call(method, _with_query(path, query), data, repeatable=method != "POST")


def path_of(kind: ApiKind, namespace: str = "", name: str | None = None, subresource: str = "") -> str:
    """Return the URL path of an object, or of a collection if there is no name.

    A collection with no namespace spans the whole cluster.
    """
    parts = [group_path(kind.group, kind.version)]
    if kind.namespaced and (namespace or name is not None):
        parts += ["namespaces", _path_segment(namespace, "namespace")]
    parts.append(kind.plural)
    if name is not None:
        parts.append(_path_segment(name, "name"))
    return "/".join([*parts, subresource] if subresource else parts)


def group_path(group: str, version: str) -> str:
    """Return the URL path of an API group, or of one version of it."""
    root = f"/apis/{_path_segment(group, 'API group')}" if group else "/api"
    return f"{root}/{_path_segment(version, 'API version')}" if version else root


def page(kind: ApiKind, namespace: str, selector: str, field_selector: str, token: str | None) -> Call:
    """Build the request for the page that `token` names: the first if it is empty, and the whole list if it is None.

    A token expires when etcd is compacted. A second try page by page could expire too, so the caller then passes None.
    """
    query: Object = {"labelSelector": selector, "fieldSelector": field_selector}
    if token is not None:
        query |= {"limit": PAGE_SIZE, "continue": token}
    return request("GET", path_of(kind, namespace), query)


def watch(kind: ApiKind, namespace: str, version: str, selector: str, field_selector: str, seconds: int) -> Call:
    """Build the request for a watch that starts after `version` and lasts for `seconds`."""
    query = {"labelSelector": selector, "fieldSelector": field_selector, "resourceVersion": version}
    query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
    return request("GET", path_of(kind, namespace), query)


def read_answer(data: bytes) -> Object:
    """Decode an answer's JSON, or raise ApiError if it is not an object."""
    try:
        answer: Object = msgspec.json.decode(data or b"{}", type=dict)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ApiError(f"the server's answer is not Kubernetes' JSON: {data[:80]!r}", reason="BadAnswer") from None
    return answer


def without_managed_fields(manifest: Object) -> Object:
    """Remove the object's `managedFields` in place, and return it.

    Those fields are half the size of most objects. A write without them leaves the stored ones as they are.
    """
    if metadata := manifest.get("metadata"):
        metadata.pop("managedFields", None)
    return manifest


def items_of(kind: ApiKind, listed: Object) -> list[Object]:
    """Return a list's items, each with its `apiVersion` and `kind`, which the list of a built-in kind leaves out."""
    items: list[Object] = listed.get("items") or []
    api_version = kind.api_version
    for item in items:
        without_managed_fields(item).update(apiVersion=api_version, kind=kind.kind)
    return items


def kind_among(resources: Object, name: KindName | ApiKind) -> ApiKind | None:
    """Return the named kind from a discovery document, or None if that does not list it."""
    for each in resources.get("resources") or ():
        if each["kind"].lower() == name.kind.lower() and "/" not in each["name"]:
            return ApiKind(name.group, name.version, each["kind"], each["name"], each["namespaced"])
    return None


class WatchReader:
    """Cuts the bytes of a watch into events. An event of type ERROR is raised."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []

    def lines(self, chunk: bytes) -> list[bytes]:
        """Return the lines that this chunk completes, and hold back the rest."""
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished.clear()
        self._unfinished.append(rest)
        return [line for line in lines if line]

    @staticmethod
    def event(line: bytes) -> tuple[str, Object]:
        """Return the type and the object of the event on this line."""
        event = read_answer(line)
        if event["type"] == "ERROR":
            raise refusal(event["object"].get("code", 500), msgspec.json.encode(event["object"]))
        return event["type"], without_managed_fields(event["object"])


def _path_segment(text: str, noun: str) -> str:
    """Quote the text as one segment of a URL path, or raise InvalidInputError if it could name something else.

    The server unquotes a path before it splits it, so quoting alone would not be safe.
    """
    if text in ("", ".", "..") or "/" in text or "%" in text:
        raise InvalidInputError(f"{text!r} is not a valid {noun} in Kubernetes")
    return quote(text, safe="", errors="replace")


def _with_query(path: str, query: Query | None) -> str:
    given = {
        key: str(value).lower() if isinstance(value, bool) else value
        for key, value in (query or {}).items()
        if value not in (None, "")
    }
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path
