"""Cutting a batch into slices, each of which holds the append lock for about half of `append_slice`."""

from collections.abc import Iterable

from models.events.message import Rejection
from models.events.parsed import Parsed

_FIRST = 20_000  # The most messages in the first slice.
_GROWTH = 4


class Slices:
    def __init__(self, seconds: float) -> None:
        self._aim = seconds / 2
        self._size = _FIRST

    def next(self, valid: list[Parsed], invalid: list[Rejection]) -> tuple[list[Parsed], list[Rejection]]:
        some = valid[: self._size]
        some = some[: next((at for at, one in enumerate(some) if one.starts_slice and at), None)]
        return some, invalid[: self._size - len(some)] if len(some) == len(valid) else []

    def took(self, size: int, seconds: float) -> None:
        """Adapt the size to the time for which a committed slice of `size` messages held the lock."""
        fits = max(int(size * self._aim / max(seconds, 1e-6)), 1)
        self._size = fits if seconds > self._aim else max(self._size, min(fits, _GROWTH * size))

    def failed(self, events: list[Parsed], size: int, last: int | None) -> None:
        """Shrink the slices after an overrun or a damaged segment. The suspect at index `last` gets a slice alone."""
        if last is None:
            self._size = max(size // _GROWTH, 1)
        else:
            self._size = max(last // 2, 1)
            cut_before(events[last : last + 2])


def cut_before(events: Iterable[Parsed]) -> None:
    for parsed in events:
        parsed.starts_slice = True
