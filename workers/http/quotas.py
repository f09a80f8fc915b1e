"""Limits on what streams and waiting requests may hold on one server, for each user and in total.

Only the event loop's thread uses this module, so it needs no locks.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

from anyio import CancelScope, move_on_after
from fastapi import HTTPException

from tasks.broker import troubles
from tasks.runtime.service import Service
from workers.http.tokens import Access

STREAMS_OF_A_USER, WAITS_OF_A_USER = 100, 50
MAX_ROWS, ROWS_OF_A_USER = 2_000_000, 200_000
MAX_BYTES, BYTES_OF_A_USER = 128 * 2**20, 4 * 2**20
RETRY_SECONDS = 5
SPARE_LOGINS = 20
_SHOWN_SECONDS = 60
_OPERATORS = "operators"  # All tokens with `operate` count as one holder.


@dataclass(eq=False)
class Quota:
    what: str
    limit: int
    of_a_user: int  # The limit for one user. Operators get this much even when the server is full.
    of_a_token: int | None = None  # The limit for a token that is not limited to a user or groups.
    used: int = 0
    by_holder: Counter[str] = field(default_factory=Counter)


class Quotas:
    def __init__(self, service: Service, on_room: Sequence[Callable[[], object]]) -> None:
        """`on_room` is called when unsent bytes are freed, so that blocked streams can get their next chunk."""
        self._service, self.on_room, self.timing = service, on_room, service.timing
        self.streams = Quota("streams", service.settings.max_streams, STREAMS_OF_A_USER)
        self.waits = Quota("waiting requests", service.settings.max_waits, WAITS_OF_A_USER)
        self.rows = Quota("followed rows", MAX_ROWS, ROWS_OF_A_USER)
        self.unsent = Quota("unsent bytes", MAX_BYTES, BYTES_OF_A_USER, MAX_BYTES // 4)
        self._logins: dict[CancelScope, None] = {}  # The oldest first.
        self._reported_at: dict[str, float] = {}

    def report(self) -> dict[str, dict[str, int]]:
        quotas = {"streams": self.streams, "waits": self.waits, "rows": self.rows, "unsent_bytes": self.unsent}
        return {name: {"used": one.used, "limit": one.limit} for name, one in quotas.items()}

    def report_full(self, what: str, limit: int) -> None:
        """Record in Redis that this server is full, so that `status` and every server's health can report it."""
        if monotonic() >= self._reported_at.get(what, -_SHOWN_SECONDS) + _SHOWN_SECONDS / 2:
            self._reported_at[what] = monotonic()
            trouble = troubles.Trouble(troubles.SERVER_FULL, None, f"{limit:,} {what}")
            broker = self._service.broker
            asyncio.get_running_loop().run_in_executor(None, troubles.record, broker, what, trouble, _SHOWN_SECONDS)

    def full(self, what: str, limit: int) -> HTTPException:
        self.report_full(what, limit)
        return _refusal(503, f"this server has reached its limit of {limit:,} {what}")

    @contextmanager
    def login(self) -> Iterator[None]:
        """Limit the wait for a WebSocket's token, in time and in the number of waiting sockets.

        These sockets have no known owner, so the oldest is evicted. A client that sends its token at once gets in.
        """
        with move_on_after(self.timing.socket_login) as scope:
            self._logins[scope] = None
            if len(self._logins) > (limit := self.streams.limit // 10 + SPARE_LOGINS):
                del self._logins[oldest := next(iter(self._logins))]
                oldest.cancel()
            try:
                yield
            finally:
                was_evicted = self._logins.pop(scope, True)
        if was_evicted and scope.cancelled_caught:
            raise self.full("sockets that have sent no token", limit)


class Usage:
    """The amount of each quota that one stream or waiting request holds."""

    def __init__(self, quotas: Quotas, access: Access, person: Sequence[str]) -> None:
        """For a user's token, `person` holds the user's key, followed by the keys that are merged with it."""
        self.quotas, self._is_a_user = quotas, bool(person)
        self._holders = person or [_OPERATORS if "operate" in access.scopes else f"({access.who})"]
        self._held, self._buffered_at = Counter[Quota](), 0.0

    def _limit_reached(self, quota: Quota) -> tuple[int, bool] | None:
        """The limit that is reached, if any, and whether it is the holder's limit rather than the server's."""
        held = sum(quota.by_holder[holder] for holder in self._holders)
        if self._holders[0] == _OPERATORS and held < quota.of_a_user:
            return None
        own = min(quota.of_a_user, quota.limit // 4 or 1) if self._is_a_user else quota.of_a_token
        if own is not None and held >= own:
            return own, True
        return (quota.limit, False) if quota.used >= quota.limit else None

    def check(self, quota: Quota) -> None:
        """Refuse if the quota is used up: 429 for the holder's limit, and 503 for the server's."""
        match self._limit_reached(quota):
            case (0, _):
                raise HTTPException(404, "this server has MAX_STREAMS=0; use the one that serves streams")
            case (limit, True):
                raise _refusal(429, f"this user has reached the limit of {limit:,} {quota.what} on this server")
            case (limit, False):
                raise self.quotas.full(quota.what, limit)

    def hold(self, quota: Quota, amount: int) -> None:
        """Set the amount that is held, replacing the previous amount."""
        change, self._held[quota] = amount - self._held[quota], amount
        quota.used += change
        quota.by_holder[holder := self._holders[0]] += change
        if not quota.by_holder[holder]:
            del quota.by_holder[holder]

    @property
    def has_room(self) -> bool:
        """Whether the stream may get another chunk of any size. A limit is therefore exceeded by one chunk at most."""
        return not self.quotas.unsent.used or self._limit_reached(self.quotas.unsent) is None

    def buffer(self, size: int) -> None:
        """Count a chunk as unsent. Call this again with 0 when the client has received the chunk."""
        unsent = self.quotas.unsent
        was_full = unsent.used >= unsent.limit or not self.has_room
        self.hold(unsent, size)
        self._buffered_at = monotonic()
        if unsent.used >= unsent.limit:
            self.quotas.report_full(unsent.what, unsent.limit)
        for wake in self.quotas.on_room if was_full and not size else ():
            wake()

    def blocks_others(self) -> bool:
        """Whether the client has held a chunk too long while the server is full, so that other streams are waiting."""
        unsent, is_late = self.quotas.unsent, monotonic() > self._buffered_at + self.quotas.timing.slow_client
        return is_late and self._held[unsent] > 0 and unsent.used >= unsent.limit

    def close(self) -> None:
        self.buffer(0)
        for quota in self._held:
            self.hold(quota, 0)


def _refusal(status: int, cause: str) -> HTTPException:
    return HTTPException(status, f"{cause}; try again in {RETRY_SECONDS} s", {"Retry-After": str(RETRY_SECONDS)})
