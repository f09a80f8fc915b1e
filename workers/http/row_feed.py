"""The feed of rows.

A commit's signal says which rows to read again. It may be lost, and a view can change with other keys or with the date,
so spare time goes to reading whole subscriptions again, in turn. While a subscriber has not taken its last chunk, its
changes merge, so it costs no more memory however slow it is.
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
from workers.http.quotas import Share
from workers.http.visibility import Viewer, seen

_RECHECK_SHARE = 0.1  # Of the loop's time.
_ROUND_ROWS = 2000  # Whole subscriptions are read until about this many rows, so that signals do not wait for long.
_UNKNOWN_ROWS = 50
_BYTES_AS_A_ROW = 2**14  # So that a round of large rows is bounded too.
_ID_BYTES_AS_A_ROW = 100  # A client chooses the names and ids in its cursor.
_BACKLOG_ROWS = 20  # With more changes than this, a slow subscriber is read whole, which is bounded in bytes.
_CHANGED_MEMBERS = 100  # With more, a group is read whole.
_TICK_SECONDS = 0.25  # Between the checks for subscriptions that are due to be read whole.
_PAUSE_SECONDS = 0.01  # Between rounds, so that each has several changes.


@dataclass(eq=False)
class _Subscriber(Subscriber):
    viewer: Viewer
    watches: Sequence[Watch]
    keys: set[str]  # Those under which it is indexed.
    cursor: Cursor | None  # If it started from one. Its watches share their rows with it.
    rows: int = 0
    other_rows: int = 0  # What else its cursor counts as in the quota.

    @property
    def rest(self) -> float:
        """The seconds until it may be read whole again."""
        return max((watch.rests_until for watch in self.watches), default=0) - monotonic()


class RowFeed(Feed[_Subscriber]):
    def __init__(self, service: Service) -> None:
        super().__init__(service, ROWS_CHANGED, _TICK_SECONDS)
        self._checked: dict[_Subscriber, float] = {}  # When each was last read whole, the longest ago first.
        self._by_key = defaultdict[str, set[_Subscriber]](set)
        self._stale: dict[_Subscriber, None] = {}
        self._recheck_at = 0.0
        self._tables = {table.name: table for table in service.registry.tables}
        groups = {one.table for one in service.registry.groups.values()}
        self._of_members = {one for one in service.registry.tables if groups & service.registry.changing_with([one])}

    async def stream(
        self, share: Share, viewer: Viewer, watches: Sequence[Watch], cursor: Cursor | None
    ) -> AsyncGenerator[bytes, None]:
        subscriber = _Subscriber(share, viewer, watches, set(), cursor)
        if cursor:
            texts = chain(cursor.tables, *cursor.tables.values())
            subscriber.other_rows = sum(1 + len(one) // _ID_BYTES_AS_A_ROW for one in texts)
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
        """A merge gives a watch a second key, and a group those of its members."""
        members = set[str]().union(*(watch.members for watch in subscriber.watches))
        known = sum(len(watch.known or ()) for watch in subscriber.watches)
        subscriber.rows = subscriber.other_rows + known + len(members)
        subscriber.share.hold(subscriber.share.quotas.rows, subscriber.rows)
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
            with suppress(msgspec.MsgspecError, KeyError, TypeError):  # It may be from a release with other tables.
                self._note(msgspec.json.decode(signal, type=dict[str, list[list[Any]]]))
        self.wakeup.set()

    def _note(self, changed: dict[str, list[list[Any]]]) -> None:
        for name, keys in changed.items():
            table = self._tables[name]
            for key in keys:
                owner = key[0 if len(key) < len(table.key) else table.owner_at or 0]
                for subscriber in self._by_key.get(f"{table.prefix}{owner}", ()):
                    for watch in subscriber.watches:
                        is_single_row = watch.relation.kind == "table" and len(key) == len(table.key)
                        if watch.sight and table in self._of_members:
                            watch.changed = None
                        elif is_single_row and watch.relation.name != name:
                            continue
                        elif watch.is_read_by_member and table.prefix == watch.prefix:
                            _add(watch, (owner,), _CHANGED_MEMBERS)
                        elif is_single_row:
                            most = _ROUND_ROWS if self._is_ready(subscriber) else _BACKLOG_ROWS
                            _add(watch, table.key_from_json(key), most)
                        else:
                            watch.changed = None
                        self._stale[subscriber] = None

    async def _round(self) -> float:
        if stale := self._next_stale():
            await self._serve(stale)
            self.wakeup.set()
        if (started := monotonic()) >= self._recheck_at and (due := list(self._rechecks())):
            await self._serve(due)
            self._recheck_at = started + (monotonic() - started) / _RECHECK_SHARE
        return _PAUSE_SECONDS if stale else 0

    def _is_due(self, subscriber: _Subscriber) -> bool:
        resting = (one.changed is None and one.rests_until > monotonic() for one in subscriber.watches)
        return self._is_ready(subscriber) and not any(resting)

    def _next_stale(self) -> list[_Subscriber]:
        ready, room = [], _ROUND_ROWS
        for subscriber in filter(self._is_due, self._stale):
            if not (rows := sum(_size(watch) for watch in subscriber.watches if watch.changed is None)) or room > 0:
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
                    watch.changed, room = None, room - _size(watch)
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
        held, share, own, is_last = subscriber.rows, subscriber.share, list[bytes](), False
        try:
            for watch, update in found.items():
                if update and self._is_ready(subscriber):
                    own.append(_taken(watch, update, subscriber.cursor))
                else:  # If others have taken the room since the round began, it is read again later.
                    watch.changed, self._stale[subscriber] = None, None
            self._index(subscriber)
            if subscriber.rows > held:
                share.check(share.quotas.rows)
        except HTTPException as refusal:
            own, is_last = [frames.dropped(refusal.detail)], True
        except Problem as problem:
            own, is_last = [*own, frames.dropped(seen(subscriber.viewer, "cause", str(problem)))], True
        self._give(subscriber, b"".join(own), is_last=is_last)


def _add(watch: Watch, key: Key, most: int) -> None:
    if watch.changed is not None:
        watch.changed.add(key)
        watch.changed = watch.changed if len(watch.changed) < most else None


def _size(watch: Watch) -> int:
    """What reading it whole costs, in rows. Each read of a view counts as many."""
    rows = _UNKNOWN_ROWS if watch.known is None else len(watch.known) + (2 if watch.relation.kind == "table" else 20)
    return max(rows + len(watch.members), watch.allowance // _BYTES_AS_A_ROW)


def _taken(watch: Watch, update: Update | Problem, cursor: Cursor | None) -> bytes:
    """The update's frame. Its id is the length of the cursor, by which a retry with an earlier one is recognised."""
    if isinstance(update, Problem):
        raise update
    watch.take(update)
    data = {"table": update.table, "reset": update.reset, "rows": update.rows, "deleted": update.deleted}
    data |= {"withheld": len(watch.withheld)} if watch.withheld else {}
    if cursor is None:
        return frames.frame("rows", data)
    data["cursor"] = cursor.after(update.table, update.digests, update.deleted)
    return frames.frame("rows", data, cursor.length)
