"""A first-come, first-served thread lock. A thread that releases it and asks again goes behind the waiting ones."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

from tasks.db.errors import Busy


class FairLock:
    def __init__(self) -> None:
        self._changed = Condition()
        self.queue: deque[object] = deque()  # The holder comes first.

    @contextmanager
    def held(self, seconds: float, holders: str) -> Iterator[None]:
        """Raises `Busy`, which names the `holders`, if the time runs out."""
        ticket = object()
        try:
            with self._changed:
                self.queue.append(ticket)
                if not self._changed.wait_for(lambda: self.queue[0] is ticket, seconds):
                    raise Busy(f"{holders} have not ended within {seconds:g} s")
            yield
        finally:
            with self._changed:
                self.queue.remove(ticket)
                self._changed.notify_all()
