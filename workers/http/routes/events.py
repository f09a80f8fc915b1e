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

MAX_MESSAGES = 200_000  # More than the valid events that fit in 10 MB. It bounds the rejections per body.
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
    "description": "An event in its plain form: the envelope's fields, together with those of its type.",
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
    """A strict projector cannot check the events in `waiting` now, so those are not stored. The others are."""

    detail: str
    waiting: list[Rejection]


@router.post(
    "/events",
    response_model=Receipt,
    responses={
        503: {"model": Unfinished | Refusal, "description": "Some events were not stored. Send the body again."}
    },
    openapi_extra={"requestBody": {"required": True, "content": _BODY}},
)
async def append_events(request: Request, context: Context, caller: Caller) -> Json:
    """Append one event, an array of events or JSON Lines. The answer comes once the events are in the journal.

    Each message is accepted or rejected separately, so the status is 200 even if some are rejected. Sending a body
    again changes nothing. With a `ce-specversion` header or a protobuf `Content-Type`, the body is one message.

    - `position` is the journal's head after the append. Pass it to a read as `min_position`.
    - `rejections` gives each rejected message's `line` (from 1), `index` (from 0) and `reason`. A known `event_id` with
      other content is rejected.
    - `erased` counts events of erased users, and `dropped` counts messages in which a reader found no event. Neither is
      stored.
    - `notices` describes what was accepted but probably not intended.

    If a strict projector cannot check some events now, the status is 503 and `waiting` lists them. The others are
    stored.
    """
    body = await request.body()
    if body.startswith(_GZIP_MAGIC):
        raise HTTPException(415, "the body is gzip; send it with Content-Encoding: gzip, or uncompressed")
    traceparent = tracing.tracer() and request.headers.get("traceparent")
    attributes = _attributes(request.headers)
    receipt = await context.append.in_steps(_append(context.service, body, attributes, traceparent, caller))
    return Json(receipt, 503, {"Retry-After": "1"}) if isinstance(receipt, Unfinished) else Json(receipt)


def _attributes(headers: Mapping[str, str]) -> dict[str, str]:
    """The message attributes in the headers, if the body is a single binary CloudEvent or protobuf message."""
    content_type = headers.get("content-type", "")
    is_one = "ce-specversion" in headers or "protobuf" in content_type
    return cloudevents.attributes_in(headers) | {"content-type": content_type} if is_one else {}


def _append(
    service: Service, body: bytes, attributes: Mapping[str, str], traceparent: str | None, caller: Access
) -> Iterator[Receipt | None]:
    """Append the body for `Threads.in_steps`: yield None between slices of work, and then the receipt."""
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
        for batch in parsed:  # A device's invalid messages are not stored, since a retry would skip the token's check.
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
    rejections, waiting = _in_body_order(total.rejections), _in_body_order(total.waiting)
    noticed = [notices.described(one.event_type, one.count, one.text) for one in notices.summed(total.notices)]
    fields = total.position, total.accepted, total.duplicate, total.erased, len(rejections), rejections, total.dropped
    if not waiting:
        return Receipt(*fields, noticed)
    return Unfinished(*fields, noticed, f"{described(total.waiting)}; send the body again", waiting)


def _in_body_order(messages: list[InvalidMessage]) -> list[Rejection]:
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
