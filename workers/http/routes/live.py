"""Streams, as server-sent events or over a WebSocket."""

import asyncio
from contextlib import aclosing, suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, HTTPException, Query, Response, WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.types import Receive, Scope, Send

from tasks.db.errors import Problem
from workers import tokens
from workers.http import frames
from workers.http.access import Caller, needs, require
from workers.http.context import Context, ServerContext
from workers.http.guard import bearer_of
from workers.http.inputs import Serial, only_utf8
from workers.http.responses import status_and_cause
from workers.http.subscriptions import Stream, Subscription, open_stream

_REPEATABLE = ("source", "table", "event_type")
_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}

router = APIRouter(tags=["Streams"])


class EventStream(EventSourceResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream: Any = self.body_iterator
        async with aclosing(stream):
            with suppress(SendTimeoutError):
                await super().__call__(scope, receive, send)


@router.get("/live", response_class=Response, responses=_STREAM, dependencies=needs("read"))
async def live(
    context: Context,
    caller: Caller,
    asked: Annotated[Subscription, Query()],
    last_event_id: Annotated[Serial | None, Header(description="Resume after this position.")] = None,
) -> EventStream:
    """Events, live projectors' updates, or one key's rows, as they happen. `/api/live/ws` is its WebSocket."""
    stream = await open_stream(context, caller, asked, last_event_id)
    return EventStream(stream, sep="\n", send_timeout=context.service.timing.slow_client)


@router.websocket("/live/ws")
async def live_socket(socket: WebSocket) -> None:
    """A refusal closes it with 4000 plus the status that HTTP would give."""
    await socket.accept()
    context: ServerContext = socket.state.context
    with suppress(WebSocketDisconnect, TimeoutError):
        try:
            stream = await _opened(socket, context)
        except (HTTPException, Problem, ValidationError) as error:
            status, cause = status_and_cause(error)
            await socket.send_json({"event": "refused", "data": {"status": status, "detail": cause}})
            return await socket.close(4000 + status)
        sending = _send_all(socket, stream, context.service.timing.slow_client)
        both = asyncio.create_task(sending), asyncio.create_task(_until_closed(socket))
        try:
            done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in both:
                task.cancel()
        done.pop().result()


async def _opened(socket: WebSocket, context: ServerContext) -> Stream:
    """A browser cannot set a header, and a URL gets logged, so the token may come as the first message."""
    settings, query = context.service.settings, socket.query_params
    if not (token := bearer_of(socket.headers)) and tokens.are_required(settings):
        try:
            first = await asyncio.wait_for(socket.receive(), settings.timing.socket_login)
            token = msgspec.json.decode(first.get("text") or "", type=dict[str, str])["token"].encode()
        except (TimeoutError, msgspec.MsgspecError, KeyError):
            raise tokens.BadToken('send {"token": "..."} as the first message, or an Authorization header') from None
    require(access := tokens.access_of(settings, token), "read")
    await only_utf8(socket)
    given = {name: query.getlist(name) for name in query}
    asked = {name: values if name in _REPEATABLE or len(values) > 1 else values[0] for name, values in given.items()}
    return await open_stream(context, access, Subscription.model_validate(asked))


async def _send_all(socket: WebSocket, stream: Stream, seconds: float) -> None:
    async with aclosing(stream):
        async for chunk in stream:
            async with asyncio.timeout(seconds):
                for message in frames.as_messages(chunk):
                    await socket.send_text(message)
    await socket.close()


async def _until_closed(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass
