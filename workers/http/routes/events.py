"""Sending events."""

from dataclasses import dataclass, field
from io import BytesIO

from fastapi import APIRouter, HTTPException, Request

from models.message import Message
from tasks import journal
from tasks.errors import Problem
from tasks.files import read_stream
from tasks.service import Service
from workers.http.answers import Json
from workers.http.desk import AtDesk

MAX_MESSAGES = 200_000  # More than 10 MB can hold of valid events; each one that is not costs a stored reason.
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
_BODY = {
    "application/json": {"schema": {"type": ["object", "array"]}, "example": _EXAMPLE},
    "application/x-ndjson": {"schema": {"type": "string"}},
}

router = APIRouter(tags=["Events"])


@dataclass
class Rejection:
    line: int
    index: int
    reason: str


@dataclass
class Receipt:
    position: int = 0
    accepted: int = 0
    duplicate: int = 0
    erased: int = 0
    rejected: int = 0
    rejections: list[Rejection] = field(default_factory=list)


@router.post("/events", response_model=Receipt, openapi_extra={"requestBody": {"required": True, "content": _BODY}})
async def append_events(request: Request, desk: AtDesk) -> Json:
    """Append one event, an array or JSON Lines, up to 10 MB. Good events go in whatever is around them.

    Give `position` to a read as `min_position` to see these events in it. Sending a body again changes nothing.
    """
    body = await request.body()
    if request.headers.get("content-encoding", "identity") != "identity" or body.startswith(_GZIP_MAGIC):
        raise HTTPException(415, "send the body uncompressed, without Content-Encoding")
    return Json(await desk.append(_append, desk.service, body))


def _append(service: Service, body: bytes) -> Receipt:
    total, batches = Receipt(), _batches(body, service.settings.batch_size)
    indexes = {id(message): index for index, message in enumerate(one for batch in batches for one in batch)}
    for batch in batches:
        receipt = journal.append(service, batch)
        total.position = receipt.position
        total.accepted += receipt.accepted
        total.duplicate += receipt.duplicate
        total.erased += receipt.erased
        total.rejections += [Rejection(r.message.line, indexes[id(r.message)], r.reason) for r in receipt.rejections]
    total.rejected = len(total.rejections)
    total.rejections.sort(key=lambda rejection: rejection.index)
    return total


def _batches(body: bytes, size: int) -> list[list[Message]]:
    """The whole body is cut up first, so that one that is refused leaves nothing behind."""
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
