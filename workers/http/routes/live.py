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
from workers.http.quotas import RETRY_SECONDS, Share
from workers.http.responses import status_and_cause
from workers.http.subscriptions import Stream, Subscription, open_stream
from workers.http.visibility import Viewer

_REPEATABLE = ("source", "table", "event_type")
_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}
_CURSOR = {"type": "object", "properties": {"cursor": {"type": "string"}}, "required": ["cursor"]}
_CURSOR_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _CURSOR}}}}
_LENGTH_AS_A_ROW = 10  # A row takes at least this much of a cursor.

router = APIRouter(tags=["Streams"])


class EventStream(EventSourceResponse):
    """It opens its stream only when it is sent, so that the stream's place is given back however it ends."""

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
    last_event_id: Annotated[Serial | None, Header(description="Resume after this position.")] = None,
) -> EventStream:
    """Events, live projectors' updates, or one key's rows, as they happen. `/api/live/ws` is its WebSocket."""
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
    last_event_id: Annotated[Serial | None, Header(description="If it is sent, it must fit the cursor.")] = None,
) -> EventStream:
    """One key's rows, starting from a sync cursor that is too long for the URL."""
    in_body = partial(_cursor_in_body, request)
    return EventStream(open_stream(context, caller, request.state.client, asked, last_event_id, in_body))


async def _cursor_in_body(request: Request, _: Share) -> str:
    """FastAPI would keep a body that it had read for as long as the stream lasts."""
    body = b"".join([piece async for piece in request.stream()])
    try:
        return msgspec.json.decode(body, type=dict[str, str])["cursor"]
    except (ValueError, msgspec.MsgspecError, KeyError):
        raise HTTPException(422, 'the body must be {"cursor": "..."}; the rest goes in the URL') from None


async def _cursor_in_messages(socket: WebSocket, length: str, share: Share) -> str:
    """A socket's messages are limited to a small size, because anyone can send one before their token is known."""
    if not (length.isdecimal() and len(length) < 10 and int(length) <= sync_cursors.MAX_LENGTH):
        raise HTTPException(422, f"cursor_length must be a whole number up to {sync_cursors.MAX_LENGTH}")
    share.check(share.quotas.rows)
    share.hold(share.quotas.rows, int(length) // _LENGTH_AS_A_ROW)
    text = bytearray()
    with move_on_after(seconds := share.quotas.timing.upload_total):
        while len(text) < int(length):
            if (message := await socket.receive())["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if not (piece := message.get("text") or "").startswith("{"):  # A token, where none had to be read.
                text += piece.encode()
        return text.decode()
    raise HTTPException(408, f"only {len(text)} of the cursor's {length} characters came within {seconds:g} s")


@router.websocket("/live/ws")
async def live_socket(socket: WebSocket) -> None:
    """A refusal closes it with 4000 plus the status that HTTP would give."""
    await socket.accept()
    context, client, access = socket.state.context, socket.state.client, None
    with suppress(WebSocketDisconnect):
        try:
            access, asked = await _asked(socket, context)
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


async def _asked(socket: WebSocket, context: ServerContext) -> tuple[tokens.Access, Subscription]:
    """A browser cannot set a header, and a URL gets logged, so the token may come as the first message."""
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
                del message  # Or an idle client would keep it in memory.
                if not await client.has_taken_all():
                    return
    await socket.close()


async def _until_closed(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass
