"""The feed of live rows.

Each commit publishes a signal that says which rows to read again. Signals can be lost, and a view can change with other
keys or with the date, so spare time is used to reread whole subscriptions, the least recently read first. While a
subscriber has not received its previous chunk, its changes are merged, so a slow client costs no more memory.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from time import monotonic
from typing import Any

import msgspec
from anyio import to_thread
from fastapi import HTTPException

from models.projection.row import Key
from tasks.db.errors import Problem
from tasks.queries import row_watches
from tasks.queries.row_watches import Asked, Update, Watch
from tasks.queries.sync_cursors import Cursor
from tasks.runtime.service import Service
from tasks.runtime.wakeups import ROWS_CHANGED
from workers.http import frames
from workers.http.feed import Feed, Subscriber
from workers.http.quotas import Usage
from workers.http.visibility import Viewer, seen

_RECHECK_FRACTION = 0.1  # The fraction of the loop's time that periodic rereads may take.
_ROUND_ROWS = 2000  # A round reads about this many rows in full, so that signals do not wait long.
_UNKNOWN_ROWS = 50  # The assumed size of a watch that has not been read yet.
_BYTES_PER_ROW = 2**14  # This many bytes count as a row, so that a round of large rows is bounded too.
_ID_BYTES_PER_ROW = 100  # Long names and ids in a client's cursor count as extra rows in its quota.
_BACKLOG_ROWS = 20  # After this many changes, a slow subscriber gets a full read, whose size is bounded.
_CHANGED_MEMBERS = 100  # After this many members have changed, a group gets a full read.
_TICK_SECONDS = 0.25  # The interval between checks for subscriptions that are due for a full read.
_PAUSE_SECONDS = 0.01  # The pause between rounds, so that changes are batched.


@dataclass(eq=False)
class _Subscriber(Subscriber):
    viewer: Viewer
    watches: Sequence[Watch]
    keys: set[str]  # The ordering keys under which `RowFeed._by_key` lists this subscriber.
    cursor: Cursor | None  # The sync cursor, if the stream started from one. It shares its digests with the watches.
    rows: int = 0
    other_rows: int = 0  # The rest of the cursor, such as tables that are not followed, as rows of the quota.

    @property
    def rest(self) -> float:
        """The seconds until the next full read is allowed."""
        return max((watch.rests_until for watch in self.watches), default=0) - monotonic()


class RowFeed(Feed[_Subscriber]):
    def __init__(self, service: Service) -> None:
        super().__init__(service, ROWS_CHANGED, _TICK_SECONDS)
        self._checked: dict[_Subscriber, float] = {}  # The time of each subscriber's last full read, oldest first.
        self._by_key = defaultdict[str, set[_Subscriber]](set)
        self._stale: dict[_Subscriber, None] = {}  # An ordered set of the subscribers with unread changes.
        self._recheck_at = 0.0
        self._tables = {table.name: table for table in service.registry.tables}
        groups = {one.table for one in service.registry.groups.values()}
        self._membership_tables = {
            one for one in service.registry.tables if groups & service.registry.changing_with([one])
        }

    async def stream(
        self, usage: Usage, viewer: Viewer, watches: Sequence[Watch], cursor: Cursor | None
    ) -> AsyncGenerator[bytes, None]:
        subscriber = _Subscriber(usage, viewer, watches, set(), cursor)
        if cursor:
            texts = chain(cursor.tables, *cursor.tables.values())
            subscriber.other_rows = sum(1 + len(one) // _ID_BYTES_PER_ROW for one in texts)
            for watch in watches:
                watch.known = cursor.tables.setdefault(watch.relation.name, {})
                subscriber.other_rows -= len(watch.known)
        self._index(subscriber)
        self._checked[subscriber], self._stale[subscriber] = monotonic(), None
        try:
            with self.signals.needed():
                while not subscriber.dropped:
                    yield await self._next_chunk(subscriber)
        finally:
            subscriber.watches = ()
            self._index(subscriber)
            self._stale.pop(subscriber, None)
            del self._checked[subscriber]

    def _index(self, subscriber: _Subscriber) -> None:
        """Update the subscriber's quota and its entries in `_by_key`, which change with merges and group members."""
        members = set[str]().union(*(watch.members for watch in subscriber.watches))
        known = sum(len(watch.known or ()) for watch in subscriber.watches)
        subscriber.rows = subscriber.other_rows + known + len(members)
        subscriber.usage.hold(subscriber.usage.quotas.rows, subscriber.rows)
        keys = {key for watch in subscriber.watches for key in (watch.ordering_key, watch.merged_into) if key}
        keys |= members
        for key in subscriber.keys - keys:
            self._by_key[key].discard(subscriber)
            if not self._by_key[key]:
                del self._by_key[key]
        for key in keys - subscriber.keys:
            self._by_key[key].add(subscriber)
        subscriber.keys = keys

    def _on_signals(self, signals: list[bytes]) -> None:
        for signal in signals:
            # The signal may come from a release with other tables.
            with suppress(msgspec.MsgspecError, KeyError, TypeError):
                self._mark_changed(msgspec.json.decode(signal, type=dict[str, list[list[Any]]]))
        self.wakeup.set()

    def _mark_changed(self, changed: dict[str, list[list[Any]]]) -> None:
        """Mark the watches that these changed keys affect. `watch.changed = None` asks for a full read."""
        for name, keys in changed.items():
            table = self._tables[name]
            for key in keys:
                owner = key[0 if len(key) < len(table.key) else table.owner_at or 0]
                for subscriber in self._by_key.get(f"{table.prefix}{owner}", ()):
                    for watch in subscriber.watches:
                        is_single_row = watch.relation.kind == "table" and len(key) == len(table.key)
                        if watch.sight and table in self._membership_tables:
                            watch.changed = None
                        elif is_single_row and watch.relation.name != name:
                            continue
                        elif watch.is_read_by_member and table.prefix == watch.prefix:
                            _add_change(watch, (owner,), _CHANGED_MEMBERS)
                        elif is_single_row:
                            most = _ROUND_ROWS if self._is_ready(subscriber) else _BACKLOG_ROWS
                            _add_change(watch, table.key_from_json(key), most)
                        else:
                            watch.changed = None
                        self._stale[subscriber] = None

    async def _round(self) -> float:
        if stale := self._next_stale():
            await self._serve(stale)
            self.wakeup.set()
        if (started := monotonic()) >= self._recheck_at and (due := list(self._rechecks())):
            await self._serve(due)
            self._recheck_at = started + (monotonic() - started) / _RECHECK_FRACTION
        return _PAUSE_SECONDS if stale else 0

    def _is_due(self, subscriber: _Subscriber) -> bool:
        resting = (one.changed is None and one.rests_until > monotonic() for one in subscriber.watches)
        return self._is_ready(subscriber) and not any(resting)

    def _next_stale(self) -> list[_Subscriber]:
        ready, room = [], _ROUND_ROWS
        for subscriber in filter(self._is_due, self._stale):
            if (
                not (rows := sum(_read_cost(watch) for watch in subscriber.watches if watch.changed is None))
                or room > 0
            ):
                ready.append(subscriber)
                room -= rows
        return ready

    def _rechecks(self) -> Iterator[_Subscriber]:
        room, before = _ROUND_ROWS, monotonic() - self._service.timing.row_recheck
        for subscriber, checked in self._checked.items():
            if room <= 0 or checked > before:
                return
            if self._is_ready(subscriber) and subscriber.rest <= 0:
                for watch in subscriber.watches:
                    watch.changed, room = None, room - _read_cost(watch)
                yield subscriber

    async def _serve(self, ready: list[_Subscriber]) -> None:
        asked: list[Asked] = []
        for subscriber in ready:
            self._stale.pop(subscriber, None)
            if all(watch.changed is None for watch in subscriber.watches):
                del self._checked[subscriber]
                self._checked[subscriber] = monotonic()
            for watch in subscriber.watches:
                asked += [(watch, watch.changed)] if watch.changed != set() else []
                watch.changed = set()
        found = await to_thread.run_sync(lambda: dict(row_watches.updates(self._service, asked)), limiter=self._thread)
        for subscriber in ready:
            self._hand_out(subscriber, {watch: found[watch] for watch in subscriber.watches if watch in found})
            if (rest := subscriber.rest) > 0:
                asyncio.get_running_loop().call_later(rest + _PAUSE_SECONDS, self.wakeup.set)

    def _hand_out(self, subscriber: _Subscriber, found: dict[Watch, Update | Problem | None]) -> None:
        held, usage, parts, is_last = subscriber.rows, subscriber.usage, list[bytes](), False
        try:
            for watch, update in found.items():
                if update and self._is_ready(subscriber):
                    parts.append(_apply_update(watch, update, subscriber.cursor))
                else:  # A full read is needed, or other streams have used up the quota meanwhile.
                    watch.changed, self._stale[subscriber] = None, None
            self._index(subscriber)
            if subscriber.rows > held:
                usage.check(usage.quotas.rows)
        except HTTPException as refusal:
            parts, is_last = [frames.dropped(refusal.detail)], True
        except Problem as problem:
            parts, is_last = [*parts, frames.dropped(seen(subscriber.viewer, "cause", str(problem)))], True
        self._give(subscriber, b"".join(parts), is_last=is_last)


def _add_change(watch: Watch, key: Key, most: int) -> None:
    """Note a changed key. When `most` keys have changed, ask for a full read instead."""
    if watch.changed is not None:
        watch.changed.add(key)
        watch.changed = watch.changed if len(watch.changed) < most else None


def _read_cost(watch: Watch) -> int:
    """The cost of a full read of the watch, in rows. A view has a higher fixed cost than a table."""
    rows = _UNKNOWN_ROWS if watch.known is None else len(watch.known) + (2 if watch.relation.kind == "table" else 20)
    return max(rows + len(watch.members), watch.allowance // _BYTES_PER_ROW)


def _apply_update(watch: Watch, update: Update | Problem, cursor: Cursor | None) -> bytes:
    """Apply the update to the watch, and return its frame.

    With a cursor, the frame's id is the cursor's length. That exposes a client that reconnects with an older cursor.
    """
    if isinstance(update, Problem):
        raise update
    watch.take(update)
    data = {"table": update.table, "reset": update.reset, "rows": update.rows, "deleted": update.deleted}
    data |= {"withheld": len(watch.withheld)} if watch.withheld else {}
    if cursor is None:
        return frames.frame("rows", data)
    data["cursor"] = cursor.after(update.table, update.digests, update.deleted)
    return frames.frame("rows", data, cursor.length)
