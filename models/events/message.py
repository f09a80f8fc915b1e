"""What arrives at an entrance, and the journal's answer."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct


class Message(Struct, gc=False):
    """Bytes that may hold an event."""

    data: bytes
    attributes: Mapping[str, str] | None = None
    published_at: datetime | None = None
    line: int = 0  # Where it starts, if it came from a file or an HTTP body.


class Rejection(Struct):
    message: Message
    reason: str


class Receipt(Struct):
    """What became of a batch. Once the journal is projected up to `position`, all of the batch is."""

    position: int = 0
    accepted: int = 0
    duplicate: int = 0
    erased: int = 0
    rejections: list[Rejection] = []
