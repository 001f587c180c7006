"""What a pod's log holds besides the job's own output: the kubelet's stamps, and Shunter's marked lines."""

import re
from collections import Counter

from shunter.injob.marks import LINE_CONTINUES, MARK
from shunter.manifests.k8s.times import format_time, parse_time

STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d) ")
_MARKED = re.compile(re.escape(MARK) + rb"([^\n]*)\n")
_LONGEST_MARKED = 2**17
_LONGEST_STAMP = 36
_SECONDS_REMEMBERED = 3


class MarkFilter:
    """Removes Shunter's marked lines from a pod's log, which leaves the bytes that the job wrote.

    With `keep`, the marked lines are gathered in `records`.
    """

    def __init__(self, *, keep: bool = False) -> None:
        self.records: list[bytes] = []
        self._keep, self._held = keep, b""

    def feed(self, chunk: bytes) -> bytes:
        """Return the job's own bytes in this chunk. What may be the start of a marked line is held back."""
        data = (self._held + chunk).replace(LINE_CONTINUES, b"")
        line_start = data.rfind(b"\n") + 1
        doubtful = data.find(MARK, line_start)
        if doubtful < 0 or len(data) - doubtful > _LONGEST_MARKED:
            starts = (MARK[:size] for size in range(len(MARK) - 1, 0, -1))
            partial = next((each for each in (*starts, LINE_CONTINUES[:1]) if data.endswith(each)), b"")
            doubtful = len(data) - len(partial)
        data, self._held = data[:doubtful], data[doubtful:]
        if self._keep:
            self.records += _MARKED.findall(data)
        return _MARKED.sub(b"", data)

    def finish(self) -> bytes:
        """Return what is still held back at the end of the log, unless it is an unfinished marked line."""
        held, self._held = self._held, b""
        return b"" if held.startswith(MARK) else held


class LogDeduplicator:
    """Merges overlapping streams of one timestamped log, and returns each byte once.

    A stream can be asked to begin only at a whole second, and stamps are not quite in order. So it remembers how much
    it has returned of each stamp in the last few seconds.
    """

    def __init__(self, *, keep_stamps: bool = False) -> None:
        self._keep_stamps = keep_stamps
        self._returned: dict[bytes, Counter[bytes]] = {}
        self._earliest = b""
        self.begin()

    def begin(self, *, at_tail: bool = False) -> str | None:
        """Prepare for a new stream, and return the time from which to ask for it.

        That is None if no output has been returned yet. `at_tail` means that the stream holds only the log's last
        lines, so later streams must leave out whatever came before those.
        """
        self._stamp: bytes | None = None
        self._unstamped, self._at_tail = b"", at_tail
        self._skip = {stamp: count for second in self._returned.values() for stamp, count in second.items()}
        oldest = min((stamp for second in self._returned.values() for stamp in second), default=None)
        return None if oldest is None else format_time(parse_time(oldest.decode().strip()) or 0)

    def feed(self, chunk: bytes) -> bytes:
        """Return the part of a chunk that is new, without its timestamps unless those are to be kept."""
        fresh, data, at = [], self._unstamped + chunk, 0
        self._unstamped = b""
        while at < len(data):
            end = data.find(b"\n", at) + 1 or len(data)
            is_start = self._stamp is None
            if self._stamp is None:
                stamp = STAMP.match(data, at)
                if not stamp and end - at < _LONGEST_STAMP and not data.endswith(b"\n", at, end):
                    self._unstamped = data[at:]
                    break
                # With no stamp it is the kubelet's own remark, such as that the container is gone.
                self._stamp, at = (stamp[0], stamp.end()) if stamp else (b"", at)
            text = self._drop_repeated(self._stamp, data[at:end])
            fresh.append(
                self._stamp + text if self._keep_stamps and is_start and text and len(text) == end - at else text
            )
            if data.endswith(b"\n", at, end):
                self._stamp = None
            at = end
        return b"".join(fresh)

    def _drop_repeated(self, stamp: bytes, text: bytes) -> bytes:
        """Return the part of this timestamp's text that has not been returned yet, and count it as returned."""
        if self._at_tail and stamp and not self._earliest:
            self._earliest = stamp
        if not stamp or (stamp < self._earliest and not self._at_tail):
            return b""
        if skipped := min(self._skip.get(stamp, 0), len(text)):
            self._skip[stamp] -= skipped
            text = text[skipped:]
        if text:
            if (second := stamp[:19]) not in self._returned:
                if len(self._returned) == _SECONDS_REMEMBERED:
                    del self._returned[min(self._returned)]
                self._returned[second] = Counter()
            self._returned[second][stamp] += len(text)
        return text
