"""Server-sent events."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query
from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.types import Receive, Scope, Send

from tasks import entries
from tasks.cursors import Cursor, Interest
from tasks.errors import NotFound, Problem
from tasks.names import key_of_user
from workers.http.desk import AtDesk
from workers.http.frames import JOURNAL
from workers.http.inputs import Name, Serial

SLOW_CLIENT_SECONDS = 10

router = APIRouter(tags=["Events"])


class EventStream(EventSourceResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(SendTimeoutError):
            await super().__call__(scope, receive, send)


@router.get("/live", response_class=EventStream, status_code=200)
async def live(
    desk: AtDesk,
    source: Annotated[tuple[Name, ...], Query(description="`journal`, or a live projector. Default: all.")] = (),
    user_id: Annotated[Name | None, Query(description="Only this user's events, and their updates.")] = None,
    event_type: Annotated[tuple[Name, ...], Query(description="Only events of these types, and their updates.")] = (),
    after: Annotated[Serial | None, Query(description="Start after this position. Default: the head.")] = None,
    last_event_id: Annotated[Serial | None, Header(description="Resume after this position.")] = None,
) -> EventStream:
    """The journal's events and the live projectors' updates, as they happen. A client that stops reading is dropped."""
    interest, projectors = Interest(user_id and key_of_user(user_id), frozenset(event_type)), desk.feed.projectors
    if unknown := set(source) - {JOURNAL, *projectors}:
        raise NotFound(f"there is no source {min(unknown)!a}; there are {', '.join([JOURNAL, *projectors])}")
    # A summary is of everyone, so a filter leaves nothing of it.
    useful = {JOURNAL, *(name for name, one in projectors.items() if not one.on_demand or interest == Interest())}
    if useless := set(source) - useful:
        raise Problem(f"{min(useless)} sums up all events, so it cannot be filtered by user or type")
    head = await desk.read(entries.head, desk.service.database)
    position = next(one for one in (last_event_id, after, head) if one is not None)
    if position > head:
        raise Problem(f"there is no position {position}; the journal's head is at {head}")
    stream = desk.feed.stream(Cursor(interest, position), source or useful)
    return EventStream(stream, sep="\n", send_timeout=SLOW_CLIENT_SECONDS)
