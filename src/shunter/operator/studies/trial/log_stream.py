"""Follows the log of one pod's primary container through the API server, to its end."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any, Protocol, TypeVar

from shunter.kube.api import requests
from shunter.kube.api.async_client import Api
from shunter.kube.api.errors import ApiError
from shunter.kube.api.retries import backoff
from shunter.kube.pods import containers
from shunter.manifests.k8s.kinds import POD
from shunter.model.studies.study import COLLECTOR_PATIENCE_SECONDS
from shunter.model.workloads import Object

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 300
"""How long a stream may be silent before it is opened again. A dead one looks the same."""
_STALLED_SECONDS = 20
_PARTING_SECONDS = 1.0
"""The time for a stream to end by itself. Its pod may be gone, and then it alone has the last lines."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 5


_Batch_co = TypeVar("_Batch_co", covariant=True)


class LogReader(Protocol[_Batch_co]):
    """Takes what it needs from a log with timestamps, which may come in several streams that overlap."""

    def begin(self) -> str | None:
        """Prepare for a new stream, and return the time from which to ask for it."""

    def feed(self, chunk: bytes, *, last: bool = False) -> _Batch_co:
        """Return what the next chunk holds. `last` says that the log is complete."""


class LogFollower:
    """A task that streams one container's log into a reader, and reconnects until it is closed."""

    def __init__(
        self, api: Api, pod: Object, container: str, points: LogReader[_Batch_co], on_batch: Callable[[_Batch_co], None]
    ) -> None:
        self.pod, self.gone = pod, False
        self.trouble = ""
        """Why the latest try to read failed, or ""."""
        self._api, self._container = api, container
        self._points: LogReader[Any] = points
        self._on_batch: Callable[[Any], None] = on_batch
        self._restarts = 0
        self._closing_since: float | None = None
        self._closing = asyncio.Event()
        self._limit: asyncio.Timeout | None = None
        self.task = asyncio.create_task(self._run())

    @property
    def is_closing(self) -> bool:
        return self._closing.is_set()

    def close(self) -> None:
        """Tell the task to read what is in the log by now, and then to end. It does not wait for that."""
        if not self.is_closing:
            self._closing.set()
            self._closing_since = time.monotonic()
            self._interrupt_wait()

    def _interrupt_wait(self) -> None:
        """End the wait for the next chunk if the follower is closing: at once, or soon if the pod is gone."""
        if self._limit and self.is_closing:
            parting = _PARTING_SECONDS if self.gone else 0
            self._limit.reschedule(asyncio.get_running_loop().time() + parting)

    async def _run(self) -> None:
        """Read the log again and again with back-off, until a last read after `close`."""
        failures = 0
        while True:
            last, began = self.is_closing, time.monotonic()
            try:
                await self._read_all(last)
                self.trouble = ""
                if last:
                    return
            except Exception as error:
                hopeless = not isinstance(error, ApiError) or error.status == 403
                if not self.trouble and time.monotonic() - began < _QUIET_SECONDS:
                    name = self.pod["metadata"]["name"]
                    _log.warning("cannot read the log of %s: %s", name, error, exc_info=not isinstance(error, ApiError))
                self.trouble = f"the log of pod {self.pod['metadata']['name']} could not be read: {error}"
                if last and (hopeless or time.monotonic() > (self._closing_since or 0) + COLLECTOR_PATIENCE_SECONDS):
                    return
            failures = failures + 1 if time.monotonic() - began < _LONGEST_PAUSE_SECONDS else 1
            pause = backoff(failures, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.sleep(pause) if last else self._closing.wait(), pause)

    async def _read_all(self, last: bool) -> None:
        """Read the previous container's log after a restart, and then the current one, following it unless `last`."""
        if not self.gone:
            if (restarts := containers.status_of(self.pod, self._container).get("restartCount", 0)) > self._restarts:
                await self._read({"previous": True}, _STALLED_SECONDS)
                self._restarts = restarts
            await self._read({"follow": not last}, _STALLED_SECONDS if last else _QUIET_SECONDS)
        if last:
            # What a running container has half written may be half a number.
            self._on_batch(self._points.feed(b"", last=containers.is_over(self.pod, self._container)))

    async def _read(self, query: Object, silence: float) -> None:
        """Make one request for the log, and pass on what each chunk holds."""
        metadata = self.pod["metadata"]
        path = requests.path_of(POD, metadata["namespace"], metadata["name"], "log")
        query = query | {"container": self._container, "timestamps": True, "sinceTime": self._points.begin()}
        try:
            async with aclosing(self._api.stream(path, query, silence)) as chunks:
                while chunk := await (self._next_chunk(chunks) if query.get("follow") else anext(chunks, b"")):
                    self._on_batch(await asyncio.to_thread(self._points.feed, chunk))
        except ApiError as error:
            if error.status not in (400, 404):  # Its container has not started, or has been cleared away.
                raise

    async def _next_chunk(self, chunks: AsyncIterator[bytes]) -> bytes:
        """Return the stream's next chunk, or nothing at its end or once the follower is closing.

        Only the wait is cut short, never the reading of a chunk, so the position always fits the points.
        """
        if self.is_closing and not self.gone:
            return b""
        try:
            async with asyncio.timeout(None) as self._limit:
                self._interrupt_wait()
                return await anext(chunks, b"")
        except TimeoutError:
            return b""
        finally:
            self._limit = None
