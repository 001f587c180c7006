"""The operator's client of the API server. Objects are plain dicts, without their `managedFields`."""

import asyncio
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

import aiohttp
from yarl import URL

from shunter.kube.api import requests
from shunter.kube.api.errors import ApiError, no_answer, refusal
from shunter.kube.api.kubeconfig import Access, find_access
from shunter.kube.api.requests import Call, Query
from shunter.kube.api.retries import Retries
from shunter.kube.api.verbs import Verbs
from shunter.kube.operator_options import FIELD_MANAGER
from shunter.model.workloads import ApiKind, Object

__all__ = ["Api", "ApiError"]

_BROKEN = (aiohttp.ClientError, OSError)
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=requests.CONNECT_SECONDS, total=requests.ANSWER_SECONDS)


def _socket_without_linger(address: aiohttp.AddrInfoType) -> socket.socket:
    """Return a socket that drops its unsent data when it is closed.

    Otherwise the kernel would deliver the last writes of a leader that was cut off, long after it had exited.
    """
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return made


class Api(Verbs):
    """The asynchronous client of the API server.

    After a 429, a 5xx or a broken connection it tries again for a bounded time, and then raises ApiError.
    """

    def __init__(self, access: Access, session: aiohttp.ClientSession) -> None:
        self._access, self._session = access, session
        self.server, self.namespace = access.server, access.namespace
        self.before_write: Callable[[], None] = lambda: None
        """A check that is called before each try of a write."""

    @classmethod
    @asynccontextmanager
    async def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> AsyncIterator["Api"]:
        """Open a client for the cluster that kubectl would use, and close it after the block."""
        access = find_access(kubeconfig, context)
        # Each watch holds a connection, so a limit on them could starve the writes.
        connector = aiohttp.TCPConnector(ssl=access.tls, limit=0, socket_factory=_socket_without_linger)
        async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
            yield cls(access, session)

    async def watch(
        self,
        kind: ApiKind,
        namespace: str = "",
        *,
        version: str = "",
        selector: str = "",
        field_selector: str = "",
        seconds: int = 60,
    ) -> AsyncGenerator[tuple[str, Object], None]:
        """Yield the type and object of each event of one watch connection, bookmarks among them.

        A 410 means that `version` is too old, so the caller must list again.
        """
        reader = requests.WatchReader()
        call = requests.watch(kind, namespace, version, selector, field_selector, seconds)
        async with aclosing(self._chunks(call, seconds + requests.WATCH_SLACK_SECONDS)) as chunks:
            async for chunk in chunks:
                for line in reader.lines(chunk):
                    yield reader.event(line)

    def stream(
        self, path: str, query: Query, silence_seconds: float, *, once: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """Yield the bytes of a GET's answer as they come. A longer silence counts as a broken connection.

        With `once`, a request that fails is not made again.
        """
        return self._chunks(requests.request("GET", path, query)._replace(repeatable=not once), silence_seconds)

    async def _chunks(self, call: Call, silence_seconds: float) -> AsyncGenerator[bytes, None]:
        """Make the request, and yield its answer's bytes as they come."""
        timeout = aiohttp.ClientTimeout(sock_connect=requests.CONNECT_SECONDS, total=None, sock_read=silence_seconds)
        response, _ = await self._open(call, timeout)
        try:
            async with response:
                async for chunk in response.content.iter_any():
                    yield chunk
        except _BROKEN as error:
            raise no_answer(self.server, error) from None

    async def _send(self, call: Call) -> Object:
        """Make the request, and return its decoded answer."""
        return requests.read_answer((await self._open(call))[1])

    async def _open(
        self, call: Call, streaming: aiohttp.ClientTimeout | None = None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """Make the request with retries, and return the response and its body.

        With `streaming` the body is left unread.
        """
        access = self._access
        retries, target = Retries(call, access.credentials), call.target
        if call.method in ("POST", "PUT", "PATCH") and "fieldManager=" not in target:
            target += f"{'&' if '?' in target else '?'}fieldManager={FIELD_MANAGER}"
        while True:
            if access.credentials.stale:
                await asyncio.to_thread(access.credentials.refresh)
            if call.method != "GET":
                self.before_write()
            try:
                response = await self._session.request(
                    call.method,
                    URL(access.server + target, encoded=True),
                    data=call.body,
                    headers=call.headers(access),
                    timeout=streaming or _TIMEOUT,
                    allow_redirects=False,
                    proxy=access.proxy,
                    server_hostname=access.server_name,
                )
                data = b"" if streaming and response.status < 300 else await response.read()
            except _BROKEN as error:
                sent = not isinstance(error, _NEVER_SENT)
                pause = retries.pause_after_no_answer(no_answer(self.server, error), sent=sent)
            else:
                if response.status < 300:
                    return response, data
                pause = retries.pause_after_refusal(refusal(response.status, data), response.headers.get("Retry-After"))
            await asyncio.sleep(pause)
