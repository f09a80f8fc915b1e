"""Sending events."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from itertools import chain

from fastapi import APIRouter, HTTPException, Request

from models.events.message import Message
from models.events.message import Receipt as AppendReceipt
from models.events.message import Rejection as InvalidMessage
from models.events.parsed import ParsedBatch
from tasks.db.errors import Problem
from tasks.files import read_stream
from tasks.ingest import intake, notices
from tasks.ingest.waiting import described
from tasks.runtime import tracing
from tasks.runtime.service import Service
from workers.http import cloudevents, devices
from workers.http.access import Caller, needs
from workers.http.context import Context
from workers.http.responses import Json, Refusal
from workers.http.tokens import Access
from workers.http.visibility import Viewer, seen

MAX_MESSAGES = 200_000  # 10 MB holds fewer valid events. This bounds the rejections that one body can store.
_PARSED_AT_ONCE = 500
_GZIP_MAGIC = b"\x1f\x8b"
_EXAMPLE = {
    "event_type": "ItemRecalled",
    "event_id": "e-1",
    "occurred_at": "2024-03-01T09:00:00Z",
    "user_id": "ann",
    "item_id": "cat",
    "progress_id": "p-1",
    "recall_quality": 4,
}
_ENVELOPE = {
    "event_type": {"type": "string"},
    "event_id": {"type": "string"},
    "occurred_at": {"type": "string", "format": "date-time"},
    "user_id": {"type": "string"},
    "timezone": {"type": "string"},
    "aggregate_id": {"type": "string"},
    "aggregate_version": {"type": "integer"},
}
EVENT = {
    "description": "The plain form: the envelope, and beside it the fields of the type.",
    "type": "object",
    "properties": _ENVELOPE,
    "required": ["event_type", "event_id", "occurred_at"],
    "additionalProperties": True,
}
_EVENT = {"$ref": "#/components/schemas/Event"}
_BODY = {"application/json": {"schema": {"oneOf": [_EVENT, {"type": "array", "items": _EVENT}]}, "example": _EXAMPLE}}

router = APIRouter(tags=["Events"], dependencies=needs("write", limited="user"))


@dataclass
class Rejection:
    line: int
    index: int
    reason: str


@dataclass
class Receipt:
    position: int
    accepted: int
    duplicate: int
    erased: int
    rejected: int
    rejections: list[Rejection]
    dropped: int
    notices: list[str]


@dataclass
class Unfinished(Receipt):
    """A strict projector cannot check the events in `waiting` now. They are not stored; the others are."""

    detail: str
    waiting: list[Rejection]


@router.post(
    "/events",
    response_model=Receipt,
    responses={
        503: {"model": Unfinished | Refusal, "description": "Some or all were not stored; send the body again."}
    },
    openapi_extra={"requestBody": {"required": True, "content": _BODY}},
)
async def append_events(request: Request, context: Context, caller: Caller) -> Json:
    """Append one event, an array or JSON Lines, up to 10 MB. Valid events are stored even if others are rejected.

    Give `position` to a read as `min_position` to see these events in it. Sending a body again changes nothing.
    """
    body = await request.body()
    if body.startswith(_GZIP_MAGIC):
        raise HTTPException(415, "the body is gzip; send it with Content-Encoding: gzip, or uncompressed")
    traceparent = tracing.tracer() and request.headers.get("traceparent")
    attributes = _attributes(request.headers)
    receipt = await context.append.in_steps(_append(context.service, body, attributes, traceparent, caller))
    return Json(receipt, 503, {"Retry-After": "1"}) if isinstance(receipt, Unfinished) else Json(receipt)


def _attributes(headers: Mapping[str, str]) -> dict[str, str]:
    """Those of a body that is one message, which its headers describe. Empty for any other body."""
    content_type = headers.get("content-type", "")
    is_one = "ce-specversion" in headers or "protobuf" in content_type
    return cloudevents.attributes_in(headers) | {"content-type": content_type} if is_one else {}


def _append(
    service: Service, body: bytes, attributes: Mapping[str, str], traceparent: str | None, caller: Access
) -> Iterator[Receipt | None]:
    batches = [[Message(body, attributes, line=1)]] if attributes else _batches(body, service.settings.batch_size)
    for index, message in enumerate(chain.from_iterable(batches)):
        message.index = index
        if traceparent:
            message.attributes = {**(message.attributes or {}), "traceparent": traceparent[:100]}
    total, appender, parsed = AppendReceipt(), intake.Appender(service), list[ParsedBatch]()
    if caller.is_limited:
        assert caller.user_id is not None
        for messages in batches:
            parsed.append((yield from _parse(service, messages)))
        devices.admit(service, caller.user_id, [one for batch in parsed for one in batch.valid])
        for batch in parsed:  # These are not kept, since a retry could accept one that the token may not send.
            total.rejections, batch.invalid = total.rejections + batch.invalid, []
    for messages in batches:
        for receipt in appender.slices(parsed.pop(0) if parsed else (yield from _parse(service, messages))):
            total = total.then(receipt)
            yield None
        total = total.then(appender.give_up())
    for one in (*total.rejections, *total.waiting):
        one.reason = seen(Viewer.of(caller), "rejection", one.reason)
    yield _answer(total)


def _parse(service: Service, messages: list[Message]) -> Generator[None, None, ParsedBatch]:
    batch = intake.parse(service, messages[:_PARSED_AT_ONCE])
    for start in range(_PARSED_AT_ONCE, len(messages), _PARSED_AT_ONCE):
        yield
        more = intake.parse(service, messages[start : start + _PARSED_AT_ONCE])
        batch.valid += more.valid
        batch.invalid += more.invalid
        batch.dropped += more.dropped
    return batch


def _answer(total: AppendReceipt) -> Receipt:
    rejections, waiting = _listed(total.rejections), _listed(total.waiting)
    noticed = [notices.described(one.event_type, one.count, one.text) for one in notices.summed(total.notices)]
    fields = total.position, total.accepted, total.duplicate, total.erased, len(rejections), rejections, total.dropped
    if not waiting:
        return Receipt(*fields, noticed)
    return Unfinished(*fields, noticed, f"{described(total.waiting)}; send the body again", waiting)


def _listed(messages: list[InvalidMessage]) -> list[Rejection]:
    found = (Rejection(one.message.line, one.message.index, one.reason) for one in messages)
    return sorted(found, key=lambda rejection: rejection.index)


def _batches(body: bytes, size: int) -> list[list[Message]]:
    """Split the whole body before any append, so that a refused body stores nothing."""
    if not body.strip():
        raise HTTPException(400, "the body is empty; send an event, an array of them, or JSON Lines")
    batches, count = [], 0
    try:
        for batch in read_stream(BytesIO(body), size):
            batches.append(batch)
            if (count := count + len(batch)) > MAX_MESSAGES:
                raise HTTPException(413, f"the body holds over {MAX_MESSAGES:,} messages; send it in parts")
    except Problem as problem:
        raise HTTPException(400, f"{problem}. Nothing was stored") from None
    return batches or [[]]
