"""Picks the port at which a gang meets."""

import random
import socket
from collections.abc import Container

# Below the ephemeral range, from which any outgoing connection could take the port before rank 0 listens.
_PORTS = range(20000, 29400)


def free_port(taken: Container[int | None]) -> int:
    """A port that nothing listens on. If none is found, the job's own error will name the one returned."""
    for port in random.sample(_PORTS, 200):
        if port not in taken and _is_free(port):
            break
    return port


def _is_free(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind(("", port))
    except OSError:
        return False
    return True
