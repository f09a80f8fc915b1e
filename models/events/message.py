"""A message as it arrives, the append's answer, and the entry that the journal keeps."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from models.events.documents import users_named

HISTORY = "projections_history"  # As a field of an export's line, or an attribute: the event sends no messages.


class Message(Struct, gc=False):
    """Bytes that may hold an event."""

    data: bytes
    attributes: Mapping[str, str] | None = None
    published_at: datetime | None = None
    line: int = 0  # Where it starts, if it came from a file or an HTTP body.
    index: int = 0  # Its number in an HTTP body, or any other by which its sender knows it.
    imported: bool = False  # From `ingest`, which alone may say that an event was discarded.
    history: bool = False  # From an export or `ingest --history`.


class Rejection(Struct):
    message: Message
    reason: str
    as_read: bytes = b""  # What a reader made of it, which may show users that its own bytes do not.
    other_users: Sequence[str] = ()  # Those that it names other than as `user_id`.

    def __post_init__(self) -> None:
        if self.message.history:  # Attributes are kept with it, so it is still history when it is retried.
            self.message = replace(self.message, attributes={**(self.message.attributes or {}), HISTORY: "true"})

    @property
    def user_ids(self) -> list[str]:
        return sorted({*users_named(self.message.data), *users_named(self.as_read), *self.other_users})


class Noticed(Struct):
    """The events of one type that got one kind of notice. The text and the rest are those of the latest."""

    kind: str
    event_type: str
    count: int
    text: str
    position: int
    line: int


class Receipt(Struct):
    """What became of a batch. Once the journal is projected up to `position`, all of the batch is."""

    position: int = 0
    accepted: int = 0
    duplicate: int = 0
    erased: int = 0
    rejections: list[Rejection] = []
    dropped: int = 0  # Messages in which a reader found no event.
    notices: list[Noticed] = []
    waiting: list[Rejection] = []  # For a strict projector. These are stored nowhere, so they must be sent again.

    def then(self, later: "Receipt") -> "Receipt":
        """The receipt for this batch and the next together."""
        counts = self.accepted + later.accepted, self.duplicate + later.duplicate, self.erased + later.erased
        rejections = sorted(self.rejections + later.rejections, key=lambda one: one.message.line)
        others = self.dropped + later.dropped, self.notices + later.notices, self.waiting + later.waiting
        return Receipt(max(self.position, later.position), *counts, rejections, *others)


class Entry(Struct, gc=False):
    """An event as the journal holds it."""

    position: int
    ordering_key: str
    event_type: str
    text: str
    refolds: bool | None = None  # It changes what earlier events of its key mean, or is itself corrected.
    history: bool | None = None  # What it calls for is not sent.
