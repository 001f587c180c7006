"""The client's connection to a cluster: watches that outlast an outage, and errors as users should see them."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from shunter.kube.api.client import BlockingApi
from shunter.kube.api.errors import ApiError
from shunter.kube.api.hangup import Hangup
from shunter.kube.api.retries import backoff
from shunter.kube.api.verbs import keep_all
from shunter.model.errors import ConflictError, InvalidInputError, ShunterError
from shunter.model.job import DEFAULT_NAMESPACE
from shunter.model.workloads import ApiKind, Object

OUTAGE_SECONDS = 120
"""How long a wait outlasts an API server that does not answer."""
_QUICK_SECONDS = 2
_WATCH_SECONDS = 300
_MOST_AT_ONCE = 12

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


class Changes(NamedTuple):
    """The objects that a watch has seen change, or with `is_all` the whole list of them."""

    objects: dict[str, Object | None]
    """Each object by its name, or None for one that was deleted."""
    is_all: bool = False


class Session:
    """The caller's API client and namespace, which are set up on first use.

    With `quick`, requests give up after 2 s.
    """

    def __init__(
        self,
        namespace: str | None,
        kubeconfig: str | None,
        context: str | None,
        notify: Callable[[str], None],
        *,
        quick: bool = False,
    ) -> None:
        if namespace and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace):
            raise InvalidInputError(f"namespace {namespace!r} is not valid: use lower-case letters, digits and '-'")
        self.notify = notify
        self._namespace, self._source, self._quick = namespace, (kubeconfig, context), quick

    @cached_property
    def api(self) -> BlockingApi:
        return BlockingApi.connect(*self._source, seconds=_QUICK_SECONDS if self._quick else None)

    @cached_property
    def namespace(self) -> str:
        try:
            return self._namespace or self.api.namespace or DEFAULT_NAMESPACE
        except ShunterError:  # With no usable kubeconfig the first request raises, and a dry run needs no request.
            return DEFAULT_NAMESPACE

    def list_if_allowed(self, kind: ApiKind, namespace: str = "", **selectors: str) -> list[Object] | None:
        """List objects, or return None if the caller may not. A kind that the cluster lacks has no objects."""
        try:
            return self.api.list(kind, namespace, **selectors)
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return None if error.status == 403 else []

    def for_each(
        self, ask: Callable[[_Item], _Answer], items: Iterable[_Item], most: int = _MOST_AT_ONCE
    ) -> list[_Answer]:
        """Call `ask` on each item in parallel threads, since a cluster may be far away. Return the answers in order."""
        items = list(items)
        if len(items) < 2:
            return list(map(ask, items))
        _ = self.api  # Connect once, before the threads need it.
        with ThreadPoolExecutor(most) as threads:
            return list(threads.map(ask, items))

    def watch(
        self, kind: ApiKind, namespace: str, seconds: float, hangup: Hangup | None = None, **selectors: str
    ) -> Iterator[dict[str, Object]]:
        """Yield all the matching objects by name: at once, and then after each change until the time is up."""
        objects: dict[str, Object] = {}
        for changes in self.changes(kind, namespace, seconds, hangup, **selectors):
            changed = changes.objects if changes.is_all else objects | changes.objects
            objects = {name: each for name, each in changed.items() if each is not None}
            yield dict(objects)

    def changes(
        self, kind: ApiKind, namespace: str, seconds: float, hangup: Hangup | None = None, **selectors: str
    ) -> Iterator[Changes]:
        """Yield all the matching objects at first and after a broken watch, and otherwise only those that changed."""
        deadline, hangup, outage = time.monotonic() + seconds, hangup or Hangup(), Outage()
        version = ""
        while not hangup.done:
            try:
                if not version:
                    listed, version = self.api.list_with_version(kind, namespace, keep=keep_all, **selectors)
                    outage.end()
                    yield Changes({each["metadata"]["name"]: each for each in listed}, is_all=True)
                if (left := min(deadline - time.monotonic(), _WATCH_SECONDS)) <= 0:
                    return
                events = self.api.watch(kind, namespace, version=version, seconds=left, hangup=hangup, **selectors)
                for change, each in events:
                    version = each["metadata"]["resourceVersion"]
                    if change != "BOOKMARK":
                        yield Changes({each["metadata"]["name"]: None if change == "DELETED" else each})
                hangup.pause(0.05)  # A proxy that ends every watch at once must not make this spin.
            except ApiError as error:
                version = ""
                if time.monotonic() >= deadline and is_transient(error):
                    return
                outage.pause_or_raise(error, hangup)


class Outage:
    """A run of failed requests, which decides how long to go on trying.

    An API server that is starting refuses everyone for a moment, so a 403 may be part of one.
    """

    def __init__(self) -> None:
        self.end()

    def end(self) -> None:
        """Note that a request has succeeded."""
        self._since, self._failures = 0.0, 0

    def pause_or_raise(self, error: ApiError, hangup: Hangup) -> None:
        """Pause before the next try, or raise the error if it is permanent or the outage has lasted too long."""
        if hangup.done:
            return
        self._since, self._failures = self._since or time.monotonic(), self._failures + 1
        warming_up = error.status in (401, 403, 404) and 1 < self._failures < 12
        if not (is_transient(error) or warming_up) or time.monotonic() - self._since > OUTAGE_SECONDS:
            raise error
        hangup.pause(backoff(self._failures, 0.1, 2))


def forward_in_thread(name: str, put: Callable[[Any], None], items: Iterable[object], last: object = None) -> None:
    """Start a thread that passes each item to `put`, then any error that ended them, and then `last` if it is given."""

    def run() -> None:
        try:
            for item in items:
                put(item)
        except Exception as error:
            put(error)
        if last:
            put(last)

    threading.Thread(target=run, name=name, daemon=True).start()


def is_transient(error: ApiError) -> bool:
    """Tell whether the same request may succeed if it is tried again."""
    # The server answers 500 to an apply whose object has an unknown field or a value of the wrong type.
    is_malformed = str(error).startswith("failed to create typed patch object")
    return error.status in (0, 410, 429) or (error.status >= 500 and not is_malformed)


def explain_refusal(error: ApiError) -> ShunterError:
    """Return the error to show for a write that the API server refused.

    As in Kubeflow's clients, what is wrong with the object is a ValueError, and all else a RuntimeError.
    """
    denied = re.fullmatch(r'admission webhook "[^"]*" denied the request: (.*)', str(error))
    if error.status == 409:
        return ConflictError(str(error))
    if denied or error.status in (400, 413, 422):
        return InvalidInputError(denied[1] if denied else str(error))
    if unasked := re.search(r'failed calling webhook "[\w-]+\.shunter\.[^"]*".*', str(error)):
        advice = "Shunter's operator does not answer, so nothing was changed; run `shunter doctor --backend kubernetes`"
        return ApiError(f"{advice} ({unasked[0]})", error.status, error.reason)
    return error
