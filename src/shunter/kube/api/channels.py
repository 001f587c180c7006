"""Speaks Kubernetes' protocol for a command's streams: WebSocket messages whose first byte names the stream.

It uses one thread, since a TLS connection may not be read and written by two at once.
"""

import base64
import os
from collections.abc import Iterator
from typing import Any

import httpcore2
import msgspec
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Ping

from shunter.kube.api.errors import ApiError, one_line

_INPUT, _OUTPUT, _ERRORS, _STATUS = range(4)
_MESSAGE_BYTES = 2**18
_SILENCE_SECONDS = 3600
"""Removing a large folder from a slow disk gives no output for long."""


def upgrade_headers() -> tuple[tuple[str, str], ...]:
    """Return the headers that turn a request into a connection with this protocol."""
    return (
        *(("Connection", "Upgrade"), ("Upgrade", "websocket"), ("Sec-WebSocket-Version", "13")),
        ("Sec-WebSocket-Key", base64.b64encode(os.urandom(16)).decode()),
        ("Sec-WebSocket-Protocol", "v4.channel.k8s.io"),
    )


def exchange(stream: Any, given: bytes) -> Iterator[bytes]:
    """Send the input over an upgraded connection, and then yield the output. Raise ApiError if the command fails."""
    connection, socket = Connection(ConnectionType.CLIENT), stream.get_extra_info("socket")
    socket.settimeout(_SILENCE_SECONDS)
    try:
        for start in range(0, len(given), _MESSAGE_BYTES):
            socket.sendall(connection.send(BytesMessage(bytes([_INPUT]) + given[start : start + _MESSAGE_BYTES])))
    except (BrokenPipeError, ConnectionResetError):
        pass  # The command has ended early, and what it wrote says why.
    texts = {_ERRORS: b"", _STATUS: b""}
    for channel, data in _messages(connection, stream):
        if channel == _OUTPUT:
            yield data
        elif channel in texts:
            texts[channel] += data
    status = msgspec.json.decode(texts[_STATUS] or b"{}")
    if status.get("status") != "Success":
        said = texts[_ERRORS].decode(errors="replace").strip().rpartition("\n")[2]
        raise ApiError(one_line(said or status.get("message") or "the connection to the pod broke off"))


def _messages(connection: Connection, stream: Any) -> Iterator[tuple[int, bytes]]:
    """Yield each piece of data with its stream's number, until the server closes the connection."""
    channel = None
    # The stream's own `read` also returns what came together with the answer's headers.
    while received := _read(stream):
        connection.receive_data(received)
        for event in connection.events():
            if isinstance(event, CloseConnection):
                return
            if isinstance(event, Ping):
                stream.get_extra_info("socket").sendall(connection.send(event.response()))
            elif isinstance(event, BytesMessage):
                data = bytes(event.data)
                if channel is None and data:
                    channel, data = data[0], data[1:]
                if channel is not None and data:
                    yield channel, data
                channel = None if event.message_finished else channel


def _read(stream: Any) -> bytes:
    """Return the next bytes of the connection, or none once it has ended or broken."""
    try:
        return bytes(stream.read(_MESSAGE_BYTES, _SILENCE_SECONDS))
    except (httpcore2.NetworkError, httpcore2.TimeoutException):
        return b""
