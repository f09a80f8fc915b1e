"""From what a client asks to follow, and its token, to a stream of frames. Both kinds of connection use this."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from time import time
from typing import Annotated

from fastapi import HTTPException
from pydantic import Field

from tasks.db.arguments import key_of
from tasks.db.errors import Gone, NotFound, Problem
from tasks.journal import archive, cursors, entries, tombstones
from tasks.journal.cursors import Cursor, Interest
from tasks.queries import relations
from tasks.queries.row_watches import Watch
from workers.http import frames
from workers.http.access import check_may_read, own_key
from workers.http.context import ServerContext
from workers.http.inputs import Name, Serial, Strict
from workers.http.protocol import Client
from workers.http.quotas import Share
from workers.http.tokens import Access
from workers.http.visibility import Viewer

Stream = AsyncGenerator[bytes, None]
MAX_TABLES = 20
_SMALL_BYTES = 4096
_Names = Annotated[list[Name], Field(max_length=100)]  # A stream keeps them for its whole life.


class Subscription(Strict):
    source: _Names = Field([], description="`journal`, or a live projector. Default: all, unless `table` is given.")
    table: list[Name] = Field([], max_length=MAX_TABLES, description="Follow one key's rows in these tables or views.")
    user_id: Name | None = Field(None, description="Only this user's. Default: the token's user, if it has one.")
    ordering_key: str | None = Field(None, max_length=300, description="In place of a user, such as `item:cat`.")
    event_type: _Names = Field([], description="Only events of these types, and their updates.")
    after: Serial | None = Field(None, description="Start after this position. Default: the head.")


@asynccontextmanager
async def open_stream(
    context: ServerContext, access: Access, client: Client, asked: Subscription, resumed: int | None = None
) -> AsyncIterator[Stream]:
    """Raises whatever refuses it. The stream ends when the token does."""
    key = key_of(asked.user_id, asked.ordering_key)
    async with context.admitted(access, context.quotas.streams) as share:
        if asked.table:
            share.check(context.quotas.rows)
            stream = context.row_feed.stream(share, Viewer.of(access), await _watches(context, access, asked, key))
        else:
            stream = context.feed.stream(share, *await _of_events(context, access, asked, key, resumed))
        client.must_give_way = share.must_give_way
        with closing(client):
            yield _paced(stream, share, client, access.expires)


async def _followed(context: ServerContext, access: Access, key: str | None) -> str | None:
    """A user's token follows its own user, because a merge that lets it name another can be voided."""
    await own_key(context, access, key)
    return await own_key(context, access, None) or key


async def _watches(context: ServerContext, access: Access, asked: Subscription, key: str | None) -> list[Watch]:
    if asked.source or asked.event_type or asked.after is not None:
        raise HTTPException(422, "table cannot be combined with source, event_type or after; open a stream for each")
    watches = []
    for name in dict.fromkeys(asked.table):
        check_may_read(access, relation := await context.read(relations.named, context.service, name))
        if (own := key if relation.shared and key else await _followed(context, access, key)) is None:
            raise HTTPException(422, "say whose rows: give user_id or ordering_key")
        if relation.owner is None or not own.startswith((watch := Watch(relation, own)).prefix):
            whose = f"belong to a {relation.owner}" if relation.owner else "have no user_id"
            raise HTTPException(422, f"the rows of {name} {whose}, so that key has none")
        watches.append(watch)
    return watches


async def _of_events(
    context: ServerContext, access: Access, asked: Subscription, key: str | None, resumed: int | None
) -> tuple[Cursor, set[str]]:
    lives, sources = context.service.registry.live, set(asked.source)
    if unknown := sources - {frames.JOURNAL, *lives}:
        raise NotFound(f"there is no source {min(unknown)!r}; there are {', '.join([frames.JOURNAL, *lives])}")
    everyones = key is None and bool(sources) and all(name in lives and lives[name].shared for name in sources)
    key = None if everyones else await _followed(context, access, key)
    interest = Interest(key, frozenset(asked.event_type), limited=access.user_id is not None)
    filtered = bool(key or asked.event_type)  # A summary covers all events, so it cannot be filtered.
    available = {
        frames.JOURNAL,
        *(name for name, one in context.feed.projectors.items() if not (one.on_demand and filtered)),
    }
    if unfilterable := sorted(sources - available):
        if access.user_id is not None and not lives[unfilterable[0]].shared:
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


async def _paced(stream: Stream, share: Share, client: Client, expires: float) -> Stream:
    """Each chunk counts against the quota until the client has taken it."""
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
            if not await client.has_taken_all():
                return
            is_large, chunk = len(chunk) > _SMALL_BYTES, b""
            share.buffer(0)
            if is_large:
                yield chunk  # Whoever sends the chunks keeps the last one in memory, however long the stream is idle.
    yield frames.dropped("the token has expired")
