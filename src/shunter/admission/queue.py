"""The order in which waiting jobs start: higher priority first, then the order of submission."""

from bisect import bisect_left, insort

_Entry = tuple[int, int, str]


class WaitingLine:
    """Strict: nothing overtakes the head, so a large job cannot be starved by small ones."""

    def __init__(self) -> None:
        # Ascending, with the head last, so that admitting it moves nothing.
        self._order: list[_Entry] = []
        self._entries: dict[str, _Entry] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._entries

    def add(self, uid: str, priority: int, sequence: int) -> None:
        if uid not in self._entries:
            self._entries[uid] = (priority, -sequence, uid)
            insort(self._order, self._entries[uid])

    def discard(self, uid: str) -> None:
        if entry := self._entries.pop(uid, None):
            del self._order[bisect_left(self._order, entry)]

    def head(self) -> str | None:
        return self._order[-1][2] if self._order else None

    def position(self, uid: str) -> int:
        """How many jobs are ahead of this one."""
        return len(self._order) - 1 - bisect_left(self._order, self._entries[uid])

    def first(self, count: int) -> list[str]:
        return [uid for *_, uid in self._order[: -count - 1 : -1]]
