"""Calling a sender from threads, with a time limit. Python cannot stop a call, so one that is late is left behind."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Thread
from time import monotonic
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from models.projection.reactions import Reaction, RetryAfter
from tasks.db.errors import Outage

Item = TypeVar("Item")

MOST_LEFT_BEHIND = 256
_left_behind = WeakKeyDictionary[Reaction, list[Thread]]()


class Expired(Exception):
    """A message's `until` passed while it waited for its turn, so the receiver was not called."""


class Gone(RetryAfter):
    """The receiver wants no more, so the reaction is paused."""


class Calls(Generic[Item]):
    """Each line's items are called in order, until one fails. New calls start for `seconds`.

    After `concurrency` failures and no success the receiver seems to be down, so no further line starts. `answered`
    says that there was a success just before.
    """

    def __init__(
        self,
        reaction: Reaction,
        call: Callable[[Item], object],
        lines: Sequence[Sequence[Item]],
        seconds: float,
        *,
        answered: bool = False,
    ) -> None:
        self._reaction, self._call, self._lines = reaction, call, deque(lines)
        self._under_way: dict[int, tuple[Item, float]] = {}  # Whoever pops a thread's entry records its outcome.
        self._outcomes: list[tuple[Item, BaseException | None]] = []
        self._slice_ends, self._answered = monotonic() + seconds, answered
        self.stopped = False  # A call overran, or the receiver asked for a pause.
        self.before_last_taken = 0  # How many outcomes there were when the last call that was taken began.

    def run(self, concurrency: int) -> list[tuple[Item, BaseException | None]]:
        """The items that were called, each with its error or None."""
        hung = _left_behind[self._reaction] = [one for one in _left_behind.get(self._reaction, ()) if one.is_alive()]
        if self._lines and len(hung) >= MOST_LEFT_BEHIND:
            error = Outage(f"{len(hung)} earlier calls have not returned; give the sender a timeout, and restart")
            return [(self._lines[0][0], error)]
        numbers = range(min(concurrency, len(self._lines)))
        threads = [Thread(target=self._work, args=[number, concurrency], daemon=True) for number in numbers]
        for thread in threads:
            thread.start()
        hung += [thread for number, thread in enumerate(threads) if not self._ended(number, thread)]
        return self._outcomes

    def _ended(self, number: int, thread: Thread) -> bool:
        limit = self._reaction.time_limit
        while thread.is_alive():
            call = self._under_way.get(number)
            if (left := call[1] + limit - monotonic() if call else limit) > 0:
                thread.join(left)
            elif late := self._under_way.pop(number, None):
                self.stopped = True
                self._outcomes.append((late[0], Outage(f"the receiver did not answer within {limit:g} s")))
                return False
        return True

    def _work(self, number: int, concurrency: int) -> None:
        with suppress(IndexError):  # The lines have run out.
            while self._answered or len(self._outcomes) < concurrency:
                for item in self._lines.popleft():
                    if (before := len(self._outcomes)) and (self.stopped or monotonic() > self._slice_ends):
                        return
                    self._under_way[number] = item, monotonic()
                    error = self._error_of(item)
                    if self._under_way.pop(number, None) is None:
                        return
                    self._outcomes.append((item, error))
                    if error is None:
                        self._answered, self.before_last_taken = True, max(self.before_last_taken, before)
                    elif not isinstance(error, Expired):
                        break

    def _error_of(self, item: Item) -> BaseException | None:
        try:
            self._call(item)
        except BaseException as error:
            if isinstance(error, RetryAfter):
                self.stopped = True
            return error
        return None
