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
    index: int = 0  # The caller's number for the message, such as its place in an HTTP body or its inbox id.
    imported: bool = False  # It came from `ingest`, so the marks that an export writes are trusted.
    history: bool = False  # From an export or `ingest --history`.


class Rejection(Struct):
    message: Message
    reason: str
    as_read: bytes = b""  # The reader's output, which may name users who cannot be found in the raw bytes.
    other_users: Sequence[str] = ()  # Users that the message names in a field other than `user_id`.

    def __post_init__(self) -> None:
        if self.message.history:  # Only attributes are stored, and a retry must still be history.
            self.message = replace(self.message, attributes={**(self.message.attributes or {}), HISTORY: "true"})

    @property
    def user_ids(self) -> list[str]:
        return sorted({*users_named(self.message.data), *users_named(self.as_read), *self.other_users})


class Noticed(Struct):
    """A count of one kind of notice for one event type. The other fields describe the latest such event."""

    kind: str
    event_type: str
    count: int
    text: str
    position: int
    line: int


class Receipt(Struct):
    """The outcome of appending a batch. The read models reflect the batch once they reach `position`."""

    position: int = 0
    accepted: int = 0
    duplicate: int = 0
    erased: int = 0
    rejections: list[Rejection] = []
    dropped: int = 0  # Messages in which a reader found no event.
    notices: list[Noticed] = []
    waiting: list[Rejection] = []  # A strict projector could not check these. The sender must resend them.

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
    refolds: bool | None = None  # The entry changes earlier events of its key, or is itself corrected.
    history: bool | None = None  # The entry triggers no outgoing messages.
