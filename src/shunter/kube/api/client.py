"""The client of the API server for commands and threads. It does what `Api` does, without an event loop."""

import math
import time
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextlib import closing
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from shunter.kube.api import requests
from shunter.kube.api.errors import missing_extra, no_answer, refusal
from shunter.kube.api.hangup import Hangup
from shunter.kube.api.kubeconfig import Access, find_access
from shunter.kube.api.requests import Call, Query
from shunter.kube.api.retries import PATIENCE_SECONDS, Retries
from shunter.kube.api.verbs import Verbs
from shunter.manifests.k8s.kinds import POD
from shunter.model.workloads import ApiKind, Object

try:
    import httpx2 as httpx
except ImportError:
    raise missing_extra() from None

_BROKEN = (httpx.RequestError, OSError)
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def _blocking(
    verb: Callable[Concatenate[Verbs, _P], Coroutine[Any, Any, _Result]],
) -> Callable[Concatenate["BlockingApi", _P], _Result]:
    """Return a blocking method that runs the verb.

    With a blocking client the verb's coroutine never suspends, so a single `send` runs it to its end.
    """

    def method(api: "BlockingApi", /, *arguments: _P.args, **named: _P.kwargs) -> _Result:
        try:
            verb(_BlockingVerbs(api), *arguments, **named).send(None)
        except StopIteration as done:
            return cast(_Result, done.value)
        raise AssertionError(f"{verb.__name__} awaited something other than a request")

    return method


class _BlockingVerbs(Verbs):
    """The verbs, with their requests made by a blocking client."""

    def __init__(self, api: "BlockingApi") -> None:
        self._api, self.namespace = api, api.namespace

    async def _send(self, call: Call) -> Object:
        return self._api._send(call)


class BlockingApi:
    """The blocking client of the API server, which threads may share. Its verbs are described in `Verbs`."""

    def __init__(self, access: Access, seconds: float | None = None) -> None:
        self._access, self._patience = access, seconds or PATIENCE_SECONDS
        self._timeout = httpx.Timeout(seconds or requests.ANSWER_SECONDS, connect=seconds or requests.CONNECT_SECONDS)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        self._client = httpx.Client(verify=access.tls, proxy=access.proxy, trust_env=False, limits=limits)
        self.server, self.namespace = access.server, access.namespace

    @classmethod
    def connect(
        cls, kubeconfig: str | None = None, context: str | None = None, *, seconds: float | None = None
    ) -> Self:
        """Return a client for the cluster that kubectl would use, without making a request.

        `seconds` shortens the wait for an answer, and the time in which to try again.
        """
        return cls(find_access(kubeconfig, context), seconds)

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    get = _blocking(Verbs.get)
    list = _blocking(Verbs.list)
    list_with_version = _blocking(Verbs.list_with_version)
    list_metadata = _blocking(Verbs.list_metadata)
    send = _blocking(Verbs.send)
    replace = _blocking(Verbs.replace)
    patch = _blocking(Verbs.patch)
    delete = _blocking(Verbs.delete)
    discover = _blocking(Verbs.discover)
    request = _blocking(Verbs.request)
    look_up = _blocking(Verbs.look_up)
    create = _blocking(Verbs.create)

    def watch(
        self,
        kind: ApiKind,
        namespace: str = "",
        *,
        version: str = "",
        selector: str = "",
        field_selector: str = "",
        seconds: float = 60,
        hangup: Hangup | None = None,
    ) -> Generator[tuple[str, Object], None, None]:
        """Yield the type and object of each event of one watch connection, for `seconds` rounded up.

        A BOOKMARK event brings only a version. A 410 means that `version` is too old, so the caller must list again.
        """
        whole_seconds, reader = max(1, math.ceil(seconds)), requests.WatchReader()
        call = requests.watch(kind, namespace, version, selector, field_selector, whole_seconds)
        with closing(self._chunks(call, whole_seconds + requests.WATCH_SLACK_SECONDS, hangup)) as chunks:
            for chunk in chunks:
                yield from map(reader.event, reader.lines(chunk))

    def stream(
        self, path: str, query: Query | None = None, hangup: Hangup | None = None
    ) -> Generator[bytes, None, None]:
        """Yield the bytes of a GET's answer as they come. It may be silent for any time, as a pod's log is."""
        return self._chunks(requests.request("GET", path, query), None, hangup)

    def execute(self, namespace: str, pod: str, command: Sequence[str], given: bytes) -> Generator[bytes, None, None]:
        """Run a command in a pod's only container, with `given` as its input, and yield its output as it comes.

        The command is not told where its input ends. If it fails, this raises with what it wrote to stderr.
        """
        from shunter.kube.api import channels

        path = requests.path_of(POD, namespace, pod, "exec")
        call = requests.request("GET", path, {"command": command, "stdin": True, "stdout": True, "stderr": True})
        with closing(
            self._open(call._replace(extra_headers=channels.upgrade_headers(), repeatable=False), self._timeout)
        ) as response:
            try:
                yield from channels.exchange(response.extensions["network_stream"], given)
            except _BROKEN as error:
                raise no_answer(self.server, error) from None

    def get_with_headers(self, path: str, query: Query, headers: dict[str, str]) -> Object:
        """Return the answer to a GET that carries these extra headers."""
        return self._send(requests.request("GET", path, query)._replace(extra_headers=tuple(headers.items())))

    def _send(self, call: Call) -> Object:
        """Make the request, and return its decoded answer."""
        return requests.read_answer(self._open(call).content)

    def _chunks(self, call: Call, silent_seconds: float | None, hangup: Hangup | None) -> Generator[bytes, None, None]:
        """Make the request, and yield its answer's bytes as they come, until it ends or `hangup` ends it."""
        with closing(self._open(call, httpx.Timeout(silent_seconds, connect=self._timeout.connect))) as response:
            try:
                with (hangup or Hangup()).holding(response.extensions["network_stream"].get_extra_info("socket")):
                    yield from response.iter_bytes()
            except _BROKEN as error:
                raise no_answer(self.server, error) from None

    def _open(self, call: Call, streaming: httpx.Timeout | None = None) -> httpx.Response:
        """Make the request with retries, and return the response. With `streaming` its body is left unread."""
        access = self._access
        retries = Retries(call, access.credentials, self._patience)
        while True:
            access.credentials.refresh()
            request = self._client.build_request(
                call.method,
                access.server + call.target,
                content=call.body,
                headers=call.headers(access),
                timeout=streaming or self._timeout,
                extensions={"sni_hostname": access.server_name},
            )
            try:
                response = self._client.send(request, stream=bool(streaming))
                if response.status_code < 300:
                    return response
                data = response.read()
            except _BROKEN as error:
                sent = not isinstance(error, _NEVER_SENT)
                pause = retries.pause_after_no_answer(no_answer(self.server, error), sent=sent)
            else:
                retry_after = response.headers.get("Retry-After")
                pause = retries.pause_after_refusal(refusal(response.status_code, data), retry_after)
            time.sleep(pause)
