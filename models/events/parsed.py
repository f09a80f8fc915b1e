"""The parser's results, and the attributes with which the service marks its own messages."""

from datetime import datetime

import msgspec

from models.events.devices import SentAs, mark_in
from models.events.envelope import Event
from models.events.message import Message, Rejection
from models.events.notices import Notice

ALREADY_READ = "projections_already_read"  # A reader's output, which no reader may read again.
# A value of ALREADY_READ that also turns off the built-in forms. Exports of the first release's events need it.
VERBATIM = "verbatim"
DISCARDED_BY = "projections_discarded_by"  # In an export: a comma-separated list of projectors that skip the event.


class Parsed(msgspec.Struct, gc=False):
    message: Message
    text: str  # The plain form.
    event_type: str
    ordering_key: str
    event: Event
    notices: tuple[Notice, ...] = ()
    rewritten: bool = False  # Whether the text differs from the message's data.
    target_id: str | None = None  # The event that a void or an amendment names.
    amended_type: str | None = None
    # The append sets the rest.
    refolds: bool | None = None  # See `Entry`.
    history: bool | None = None  # See `Entry`.
    merged_key: str | None = None  # The key that it was sent with, if a merge has given it another.
    of_a_merge: bool = False  # Whether it is a merge, or a void of one.
    position: int = 0
    waits_for: str | None = None  # The strict projector that could not check the event.
    starts_slice: bool = False  # The event must start a new transaction.

    @property
    def named_key(self) -> str:
        """The ordering key as it was sent."""
        return self.merged_key or self.ordering_key

    @property
    def identity(self) -> tuple[str, str]:
        """The key and id, which identify the event together with its CloudEvents source."""
        return self.named_key, self.event.event_id

    @property
    def device_mark(self) -> str | None:
        return mark_in(self.message.attributes)

    @property
    def sent_as(self) -> SentAs:
        return SentAs(self.event_type, self.device_mark is not None)

    def rejected(self, reason: str) -> Rejection:
        user_id = getattr(self.event, "user_id", None)  # Its class may have renamed the field.
        as_read = self.text.encode() if self.rewritten else b""
        return Rejection(self.message, reason, as_read, [user_id] if isinstance(user_id, str) else ())


class ParsedBatch(msgspec.Struct):
    received_at: datetime
    valid: list[Parsed] = []
    invalid: list[Rejection] = []
    dropped: int = 0  # Messages in which a reader found no event.
