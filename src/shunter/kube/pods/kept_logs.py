"""The Secret in which the operator keeps the end of a pod's log. Renaming a field here needs a migration.

It is a Secret because logs hold tokens, and many accounts that may not read logs may read ConfigMaps.
"""

import base64
import zlib

import msgspec
from msgspec import Struct

from shunter.model.views import MetricPoint
from shunter.model.workloads import Object

TYPE = "shunter/log"
_KEY = "log"
_LARGEST_BYTES = 32 * 2**20


class KeptLog(Struct, frozen=True, omit_defaults=True):
    """What is kept of one pod's log."""

    pod: str
    uid: str
    step: str
    attempt: int
    text: bytes
    """Whole lines, as the kubelet gave them with their timestamps."""
    is_whole: bool = True
    has_gaps: bool = False
    """Whether some lines came too fast to be read, so that their metrics are missing."""
    points: tuple[list[MetricPoint], list[MetricPoint]] | None = None
    """The reported and the printed metrics of all that was read, if `text` does not have them all."""

    def as_secret(self) -> Object:
        """Return the Secret, without its namespace, labels and owner."""
        data = base64.b64encode(zlib.compress(msgspec.msgpack.encode(self))).decode()
        metadata = {"name": f"shunter-log-{self.uid}"}
        return {"metadata": metadata, "type": TYPE, "data": {_KEY: data}}


def read_kept_log(secret: Object) -> KeptLog | None:
    """Return the log in a Secret, or None if it is damaged."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(secret["data"][_KEY]), _LARGEST_BYTES)
        return msgspec.msgpack.decode(data, type=KeptLog)
    except (KeyError, ValueError, zlib.error, msgspec.DecodeError):
        return None
