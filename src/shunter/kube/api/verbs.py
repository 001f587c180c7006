"""The Kubernetes verbs, written once for the asynchronous client and the blocking one.

Each is a coroutine that awaits only `_send`. The blocking client's `_send` never suspends, so that client runs them
without an event loop.
"""

import builtins
from collections.abc import Callable
from typing import Any

from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError
from shunter.kube.api.requests import Call, Patch, PatchStyle, Query, path_of, without_managed_fields
from shunter.kube.operator_options import NAME, KindName
from shunter.model.workloads import ApiKind, Object

Keep = Callable[[Object], Object]
"""A function that returns the part of an object that is worth keeping in memory."""


def keep_all(manifest: Object) -> Object:
    return manifest


class Verbs:
    """The verbs of the API server. Objects are plain dicts, without their `managedFields`."""

    namespace: str

    async def _send(self, call: Call) -> Object:
        """Make the request, and return its decoded answer. Each client supplies this."""
        raise NotImplementedError

    async def get(self, kind: ApiKind, namespace: str, name: str) -> Object | None:
        """Return the object, or None if it does not exist."""
        found = await self.look_up(path_of(kind, namespace, name))
        return found and without_managed_fields(found)

    async def list(
        self, kind: ApiKind, namespace: str = "", *, selector: str = "", field_selector: str = ""
    ) -> builtins.list[Object]:
        """Return the objects that match the selectors, in one namespace or else in all."""
        return (await self.list_with_version(kind, namespace, selector=selector, field_selector=field_selector))[0]

    async def list_with_version(
        self, kind: ApiKind, namespace: str = "", *, selector: str = "", field_selector: str = "", keep: Keep = keep_all
    ) -> tuple[builtins.list[Object], str]:
        """Return the objects that match, read page by page, and the resource version to watch from.

        Each object is passed through `keep` as its page arrives.
        """
        items: builtins.list[Object] = []
        token: str | None = ""
        while True:
            try:
                page = await self._send(requests.page(kind, namespace, selector, field_selector, token))
            except ApiError as error:
                if error.status != 410 or not token:
                    raise
                items, token = [], None
                continue
            items += map(keep, requests.items_of(kind, page))
            if not (token := page["metadata"].get("continue")):
                return items, page["metadata"].get("resourceVersion", "")

    async def list_metadata(self, kind: ApiKind, namespace: str = "", *, selector: str) -> builtins.list[Object]:
        """Return the objects that match, with only their metadata."""
        return requests.items_of(
            kind, await self._send(requests.page(kind, namespace, selector, "", None).metadata_only(True))
        )

    async def create(self, kind: ApiKind, body: Object) -> Object:
        """Create the object, in the client's namespace unless it names one, and return it.

        If nobody can tell whether it was made, the error's reason is `OutcomeUnknown`.
        """
        metadata = body.get("metadata", {})
        path = path_of(kind, metadata.get("namespace") or self.namespace)
        call = requests.request("POST", path, body=_with_type(kind, body))
        return without_managed_fields(await self._send(call._replace(repeatable=bool(metadata.get("name")))))

    async def replace(self, kind: ApiKind, body: Object, *, subresource: str = "") -> Object:
        """Overwrite the object with `body`, and return what was stored."""
        metadata = body["metadata"]
        path = path_of(kind, metadata.get("namespace", ""), metadata["name"], subresource)
        return without_managed_fields(await self.request("PUT", path, body=_with_type(kind, body)))

    async def patch(
        self,
        kind: ApiKind,
        namespace: str,
        name: str,
        patch: Patch,
        *,
        style: PatchStyle = "merge",
        subresource: str = "",
        query: Query | None = None,
    ) -> Object:
        """Patch the object, and return what was stored. A server-side apply takes over other managers' fields."""
        if style == "apply":
            query = {"fieldManager": NAME, "force": "true", **(query or {})}
        call = requests.request("PATCH", path_of(kind, namespace, name, subresource), query, patch, style)
        return without_managed_fields(await self._send(call))

    async def write_status(self, kind: ApiKind, manifest: Object, status: Object) -> Object:
        """Replace the object's status. The write fails if another object has taken its name."""
        metadata = manifest["metadata"]
        operations = [
            {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        namespace, name = metadata.get("namespace", ""), metadata["name"]
        return await self.patch(kind, namespace, name, operations, style="json", subresource="status")

    async def delete(
        self, kind: ApiKind, namespace: str, name: str, *, uid: str | None = None, grace_seconds: int | None = None
    ) -> bool:
        """Delete the object. Return False if it is absent or has another uid.

        What it owns is deleted in the background.
        """
        options: Object = {"propagationPolicy": "Background"}
        if uid:
            options["preconditions"] = {"uid": uid}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        try:
            await self.request("DELETE", path_of(kind, namespace, name), body=options)
        except ApiError as error:
            if error.status == 404 or (uid and error.status == 409):
                return False
            raise
        return True

    async def discover(self, name: KindName | ApiKind) -> ApiKind | None:
        """Return the kind with its plural and scope, or None if the server does not serve it in that version."""
        resources = await self.look_up(requests.group_path(name.group, name.version))
        return requests.kind_among(resources or {}, name)

    async def send(self, call: Call) -> Object:
        """Make a request that is already built, and return its answer."""
        return await self._send(call)

    async def request(self, method: str, path: str, query: Query | None = None, body: Any = None) -> Object:
        """Make any request, and return its answer. `path` must be quoted already, as `path_of` quotes it."""
        return await self._send(requests.request(method, path, query, body))

    async def look_up(self, path: str) -> Object | None:
        """Return the answer to a GET of the path, or None if that is a 404."""
        try:
            return await self._send(Call("GET", path))
        except ApiError as error:
            if error.status == 404:
                return None
            raise


def _with_type(kind: ApiKind, body: Object) -> Object:
    return {"apiVersion": kind.api_version, "kind": kind.kind} | body
