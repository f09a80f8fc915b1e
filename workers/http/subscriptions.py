"""Turning a client's request and token into a stream of frames, for both server-sent events and WebSockets."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from time import time
from typing import Annotated

from fastapi import HTTPException
from pydantic import Field

from models.events.keys import prefix_of
from tasks.db.arguments import key_of
from tasks.db.errors import Gone, NotFound, Problem
from tasks.journal import archive, cursors, entries, tombstones
from tasks.journal.cursors import Cursor, Interest
from tasks.queries import sync_cursors
from tasks.queries.groups import People
from tasks.queries.row_watches import Watch
from workers.http import frames
from workers.http.access import is_own, named_sight, own_key, people_of
from workers.http.context import ServerContext
from workers.http.inputs import Name, OtherKey, Serial, Strict
from workers.http.protocol import Client
from workers.http.quotas import Usage
from workers.http.tokens import Access
from workers.http.visibility import Viewer
from workers.http.waiting import settled_roll

Stream = AsyncGenerator[bytes, None]
MAX_TABLES = 20
CursorText = Annotated[str, Field(max_length=sync_cursors.MAX_LENGTH)]
_SMALL_BYTES = 4096
_LARGE_GROUP = 200  # A stream that follows more members than this uses the feed for large groups.
_Names = Annotated[list[Name], Field(max_length=100)]  # Bounded, since a stream keeps the names in memory.


class Subscription(Strict):
    source: _Names = Field([], description="`journal`, or a live projector. Default: all, unless `table` is given.")
    table: list[Name] = Field([], max_length=MAX_TABLES, description="Follow the rows of up to 20 tables or views.")
    user_id: Name | None = Field(None, description="Only this user. Default: the token's user and groups.")
    ordering_key: OtherKey = None
    event_type: _Names = Field([], description="Only events of these types, and their updates.")
    after: Serial | None = Field(None, description="Start after this position. Default: the journal's head.")
    cursor: CursorText | None = Field(None, description="Start from this sync cursor. Empty means no rows.")


@asynccontextmanager
async def open_stream(
    context: ServerContext,
    access: Access,
    client: Client,
    asked: Subscription,
    resumed: int | None = None,
    long_cursor: Callable[[Usage], Awaitable[str]] | None = None,
) -> AsyncIterator[Stream]:
    """Open a stream that ends when the token expires, or raise the refusal.

    `resumed` is the `Last-Event-ID`. `long_cursor` receives a cursor that is sent outside the URL.
    """
    key = key_of(asked.user_id, asked.ordering_key)
    async with context.admitted(access, context.quotas.streams) as usage:
        if asked.table:
            _check_is_for_rows(asked, bool(long_cursor))
            watches = await watches_of(context, access, asked.table, key)
            is_large = await check_members(context, watches) > _LARGE_GROUP
            cursor = await _cursor(context, await long_cursor(usage) if long_cursor else asked.cursor, resumed)
            usage.hold(context.quotas.rows, 0)  # Release what the cursor's text held while it arrived.
            usage.check(context.quotas.rows)
            feed = context.large_groups_feed if is_large else context.row_feed
            stream = feed.stream(usage, Viewer.of(access), watches, cursor)
        elif long_cursor or asked.cursor is not None:
            raise HTTPException(422, "a cursor is for rows, so give table; events resume with after")
        else:
            start, sources = await _of_events(context, access, asked, key, resumed)
            stream = context.feed.stream(usage, start, sources, is_resumed=bool(resumed or asked.after))
        client.blocks_others = usage.blocks_others
        with closing(client):
            yield _paced(stream, usage, client, access.expires)


def _check_is_for_rows(asked: Subscription, has_long_cursor: bool) -> None:
    if asked.source or asked.event_type or asked.after is not None:
        raise HTTPException(422, "table cannot be combined with source, event_type or after; open a stream for each")
    if has_long_cursor and asked.cursor is not None:
        raise HTTPException(422, "the cursor is given twice; leave it out of the URL")


async def _followed(context: ServerContext, access: Access, key: str | None) -> str | None:
    """The key to follow. A user's token follows its own user even if it names a merged id, as a merge can be voided."""
    await own_key(context, access, key)
    return await own_key(context, access, None) or key


async def watches_of(
    context: ServerContext, access: Access, names: list[str], key: str | None, *, or_all_rows: bool = False
) -> list[Watch]:
    """Build a watch for each named table, or refuse if the token may not read it.

    With `or_all_rows`, a table whose rows do not belong to users is read in full if it is shared, or if neither the
    request nor the token names a key.
    """
    watches = []
    for name in dict.fromkeys(names):
        sight = await context.read(named_sight, context.service, access, name)
        relation = sight.relation
        if sight.claims and (whose := await _through_groups(context, access, relation.owner, key)) is not None:
            watches.append(Watch(relation, whose, sight))
            continue
        own = key if sight.is_whole and (key or not access.own) else await _followed(context, access, key)
        can_be_whole = or_all_rows and relation.owner != "user_id"
        if own and relation.owner and own.startswith(prefix_of(relation.owner)):
            watches.append(Watch(relation, own))
        elif can_be_whole and (relation.shared or not own):
            watches.append(Watch(relation, ""))
        elif own is None:
            raise HTTPException(422, "say whose rows: give user_id or ordering_key")
        else:
            whose = f"belong to a {relation.owner}" if relation.owner else "have no user_id"
            advice = "; for all of them, name no key or declare it as shared" if can_be_whole else ""
            raise HTTPException(422, f"the rows of {name} {whose}, so that key has none{advice}")
    return watches


async def _through_groups(context: ServerContext, access: Access, owner: str | None, key: str | None) -> str | None:
    """The key that the token reads through its groups, or "" for all their rows. None if its groups are not needed."""
    if key and owner and key.startswith(prefix_of(owner)):
        return None if await is_own(context, access, key) else key
    return None if key and owner == "user_id" else ""


async def check_members(context: ServerContext, watches: Sequence[Watch]) -> int:
    """Refuse unless the named users are in the token's groups, and return the number of members that are followed.

    Each read checks again. This first check waits for a pending change of members, and refuses before a stream starts.
    """
    claims = dict.fromkeys(claim for watch in watches if watch.sight for claim in watch.sight.people.claims)
    if not claims:
        return 0
    people, named = People(None, tuple(claims)), {key for watch in watches if watch.sight for key in watch.named}
    roll = await settled_roll(context, people, named)
    for watch in watches:
        if watch.sight:
            People(None, watch.sight.people.claims).check(roll, watch.named)
    return len(people.keys(roll))


async def _cursor(context: ServerContext, text: str | None, resumed: int | None) -> sync_cursors.Cursor | None:
    if text is None:
        return None
    if resumed not in (None, len(text)):  # The client's library has repeated the first request by itself.
        raise Problem("the cursor is not that of the last event that was received; reconnect with the latest cursor")
    return await context.tables(sync_cursors.read, text)


async def _of_events(
    context: ServerContext, access: Access, asked: Subscription, key: str | None, resumed: int | None
) -> tuple[Cursor, set[str]]:
    """Check a request for events, and return the journal cursor to start from and the sources to follow."""
    lives, sources = context.service.registry.live, set(asked.source)
    if unknown := sources - {frames.JOURNAL, *lives}:
        raise NotFound(f"there is no source {min(unknown)!r}; there are {', '.join([frames.JOURNAL, *lives])}")
    all_shared = key is None and bool(sources) and all(name in lives and lives[name].shared for name in sources)
    may_share = not access.is_limited or people_of(access) != People(None)
    key = None if all_shared and may_share else await _followed(context, access, key)
    interest = Interest(key, frozenset(asked.event_type), limited=access.is_limited)
    filtered = bool(key or asked.event_type)  # A summary covers all events, so it cannot be filtered.
    available = {
        frames.JOURNAL,
        *(name for name, one in context.feed.projectors.items() if not (one.on_demand and filtered)),
    }
    if unfilterable := sorted(sources - available):
        if access.is_limited and not lives[unfilterable[0]].shared:
            raise HTTPException(403, f"the token is for one user, and {unfilterable[0]} is not declared as shared")
        raise Problem(f"{unfilterable[0]} sums up all events, so it cannot be filtered by user or type")
    head = await context.read(entries.head, database := context.service.database)
    if (position := next(one for one in (resumed, asked.after, head) if one is not None)) > head:
        raise Problem(f"there is no position {position}; the journal's head is at {head}")
    if frames.JOURNAL in (sources or available) and position < (
        archived := await context.read(archive.through, database)
    ):
        raise Gone(cursors.why_gone(archived))
    erasures = await context.read(tombstones.erasures, database)  # A live projector's process may not have seen it yet.
    for projector in context.feed.projectors.values():
        projector.note_erasures(erasures)
    return Cursor(interest, position), sources or available


async def _paced(stream: Stream, usage: Usage, client: Client, expires: float) -> Stream:
    """Yield each chunk only after the client has received the previous one. Until then it counts against the quota."""
    async with aclosing(stream):
        while (left := expires - time()) > 0:
            try:
                async with asyncio.timeout(left if left < 10**9 else None):
                    chunk = await anext(stream)
            except StopAsyncIteration:
                return
            except TimeoutError:
                break
            yield chunk
            if not await client.drain():
                return
            is_large, chunk = len(chunk) > _SMALL_BYTES, b""
            usage.buffer(0)
            if is_large:
                yield chunk  # An empty chunk makes the sender drop its reference to the large one.
    yield frames.dropped("the token has expired")
