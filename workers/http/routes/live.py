"""Streams, as server-sent events or over a WebSocket."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from functools import partial
from typing import Annotated, Any

import msgspec
from anyio import move_on_after
from fastapi import APIRouter, Header, HTTPException, Query, Request, Response, WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from tasks.db.errors import Problem
from tasks.queries import sync_cursors
from workers.http import frames, tokens
from workers.http.access import Caller, needs, require
from workers.http.context import Context, ServerContext
from workers.http.guard import bearer_of
from workers.http.inputs import Serial, only_utf8
from workers.http.protocol import Client
from workers.http.quotas import RETRY_SECONDS, Usage
from workers.http.responses import status_and_cause
from workers.http.subscriptions import Stream, Subscription, open_stream
from workers.http.visibility import Viewer

_REPEATABLE = ("source", "table", "event_type")
_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}
_CURSOR = {
    "type": "object",
    "properties": {"cursor": {"type": "string", "description": "The sync cursor."}},
    "required": ["cursor"],
}
_CURSOR_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _CURSOR}}}}
_CURSOR_LENGTH_PER_ROW = 10  # Characters. Each row takes at least this many in a cursor.

router = APIRouter(tags=["Streams"])


class EventStream(EventSourceResponse):
    """Opens its stream only when the response is sent, so that the stream's quota is released however it ends."""

    media_type = "text/event-stream"

    def __init__(self, opening: AbstractAsyncContextManager[Stream]) -> None:
        super().__init__(iter(()), sep="\n")
        self._opening = opening

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._opening as stream, aclosing(stream):
            self.body_iterator = stream
            await super().__call__(scope, receive, send)


@router.get("/live", response_class=Response, responses=_STREAM, dependencies=needs("read", limited="groups"))
async def live(
    request: Request,
    context: Context,
    caller: Caller,
    asked: Annotated[Subscription, Query()],
    last_event_id: Annotated[Serial | None, Header(description="The same as `after`, and overrides it.")] = None,
) -> EventStream:
    """Stream rows (with `table`), or events and live projectors' updates, as server-sent events.

    `/api/live/ws` is the same stream as a WebSocket, whose messages are JSON objects with `event`, `data` and `id`.
    Each event's data is one line of JSON:

    - `rows` has one `table`'s changes: `reset`, `rows` by id, and `deleted` ids. In a view without `view_keys`, a row's
      id changes with the row.
    - `ready` has the `position` after which a stream of events starts.
    - `journal` has an `event`, with its `position`, `ordering_key` and `event_type`.
    - An event named after a live projector has the `update` that its fold returned. The built-in `activity` is sent
      each second, except on filtered streams.
    - `missed` says that updates of the live projector `source` may have been lost, up to the position `through`.
    - `dropped` has the `reason` why the stream ends.

    A stream follows its user through merges. While the projectors have a backlog, streams of events slow down to leave
    them the CPU.
    """
    return EventStream(open_stream(context, caller, request.state.client, asked, last_event_id))


@router.post(
    "/live",
    response_class=Response,
    responses=_STREAM,
    dependencies=needs("read", limited="groups"),
    openapi_extra=_CURSOR_BODY,
)
async def live_from_cursor(
    request: Request,
    context: Context,
    caller: Caller,
    asked: Annotated[Subscription, Query()],
    last_event_id: Annotated[
        Serial | None, Header(description="The last event's id, which must be the cursor's length, or 409 follows.")
    ] = None,
) -> EventStream:
    """Stream rows, starting from a sync cursor that is too long for the URL."""
    in_body = partial(_cursor_in_body, request)
    return EventStream(open_stream(context, caller, request.state.client, asked, last_event_id, in_body))


async def _cursor_in_body(request: Request, _: Usage) -> str:
    """Read the body directly, because FastAPI would keep it in memory for as long as the stream lasts."""
    body = b"".join([piece async for piece in request.stream()])
    try:
        return msgspec.json.decode(body, type=dict[str, str])["cursor"]
    except (ValueError, msgspec.MsgspecError, KeyError):
        raise HTTPException(422, 'the body must be {"cursor": "..."}; the rest goes in the URL') from None


async def _cursor_in_messages(socket: WebSocket, length: str, usage: Usage) -> str:
    """Receive a cursor in pieces. WebSocket messages are limited to a small size, since strangers can send them."""
    if not (length.isdecimal() and len(length) < 10 and int(length) <= sync_cursors.MAX_LENGTH):
        raise HTTPException(422, f"cursor_length must be a whole number up to {sync_cursors.MAX_LENGTH}")
    usage.check(usage.quotas.rows)
    usage.hold(usage.quotas.rows, int(length) // _CURSOR_LENGTH_PER_ROW)
    text = bytearray()
    with move_on_after(seconds := usage.quotas.timing.upload_total):
        while len(text) < int(length):
            if (message := await socket.receive())["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if not (piece := message.get("text") or "").startswith("{"):  # Skip a token message that was not needed.
                text += piece.encode()
        return text.decode()
    raise HTTPException(408, f"only {len(text)} of the cursor's {length} characters came within {seconds:g} s")


@router.websocket("/live/ws")
async def live_socket(socket: WebSocket) -> None:
    """The WebSocket form of `/live`. A refusal closes the socket with the code 4000 plus the HTTP status."""
    await socket.accept()
    context, client, access = socket.state.context, socket.state.client, None
    with suppress(WebSocketDisconnect):
        try:
            access, asked = await _read_request(socket, context)
            length = socket.query_params.get("cursor_length")
            in_messages = None if length is None else partial(_cursor_in_messages, socket, length)
            async with open_stream(context, access, client, asked, long_cursor=in_messages) as stream:
                await _serve(socket, client, stream)
        except (HTTPException, Problem, ValidationError) as error:
            status, cause = status_and_cause(error, Viewer.of(access))
            advice = {"retry_after": RETRY_SECONDS} if status in (429, 503) else {}
            refused = {"event": "refused", "data": {"status": status, "detail": cause} | advice}
            await socket.send_text(json.dumps(refused))  # Unlike `send_json`, this escapes U+2028.
            await socket.close(4000 + status)


async def _read_request(socket: WebSocket, context: ServerContext) -> tuple[tokens.Access, Subscription]:
    """Read the token and the subscription.

    A browser cannot set a header, and URLs get logged, so the token may come as the first message.
    """
    settings, query = context.service.settings, socket.query_params
    if not (token := bearer_of(socket.headers)) and tokens.are_required(settings):
        first = None
        with context.quotas.login():
            first = (await socket.receive()).get("text")
        try:
            token = msgspec.json.decode(first or "", type=dict[str, str])["token"].encode()
        except (msgspec.MsgspecError, KeyError):
            raise tokens.BadToken('send {"token": "..."} as the first message, or an Authorization header') from None
    require(access := tokens.access_of(settings, token, context.service.registry.groups), "read")
    only_utf8(socket)
    given = {name: query.getlist(name) for name in query if name != "cursor_length"}
    asked = {name: values if name in _REPEATABLE or len(values) > 1 else values[0] for name, values in given.items()}
    return access, Subscription.model_validate(asked)


async def _serve(socket: WebSocket, client: Client, stream: Stream) -> None:
    both = asyncio.create_task(_send_all(socket, client, stream)), asyncio.create_task(_until_closed(socket))
    try:
        done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
    done.pop().result()


async def _send_all(socket: WebSocket, client: Client, stream: Stream) -> None:
    async with aclosing(stream):
        async for chunk in stream:
            for message in frames.as_messages(chunk):
                await socket.send_text(message)
                del message  # Otherwise an idle stream would keep it in memory.
                if not await client.drain():
                    return
    await socket.close()


async def _until_closed(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass
