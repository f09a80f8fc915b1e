"""Declaring reactions to a table's rows: a mirror keeps an outside copy of them, and a notify sends messages."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction, signature
from itertools import islice
from typing import Any

import msgspec

from models.errors import BadDeclaration
from models.events.calendar import Calendar
from models.events.envelope import MAX_ID_LENGTH
from models.events.keys import digest_of
from models.projection.derived import Derived
from models.projection.projector import check_name
from models.projection.rollup import Rollup
from models.projection.row import Key, Row, source_of
from models.projection.senders import Sender

MAX_MESSAGES_PER_ROW = 1000
MAX_BODY_BYTES = 1_000_000
_LIMITS = {"version": 2**31 - 1, "time_limit": 3600, "first_delay": 86_400, "last_delay": 86_400}
_COUNTS = {"concurrency": 64, "batch_size": 10_000}


class RetryAfter(Exception):
    """Raise it in a sender to pause the whole reaction, as when the receiver asks for that.

    Args:
        seconds: How long the reaction waits.
        reason: The cause that the reaction's status shows.
    """

    def __init__(self, seconds: float, reason: str = "the receiver asked for a pause") -> None:
        super().__init__(reason)
        self.seconds = float(seconds)


@dataclass(frozen=True)
class Message:
    """A message that a row calls for. A `Notify` sends each name once for each ordering key.

    Args:
        name: Identifies the message within its ordering key, in up to 200 characters.
        body: Any value that encodes to at most 1 MB of JSON.
        at: Send it no earlier than this time. If the row stops calling for the message first, it is withdrawn.
        until: Do not send it after this time.
    """

    name: str
    body: Any = None
    _: KW_ONLY
    at: datetime | None = None
    until: datetime | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and 0 < len(self.name) <= MAX_ID_LENGTH and "\0" not in self.name):
            raise ValueError(f"a message's name must be text of 1 to {MAX_ID_LENGTH} characters")
        self.name.encode()  # It raises for a lone surrogate.
        for instant in (self.at, self.until):
            if instant is not None and not (
                isinstance(instant, datetime) and instant.tzinfo and 1 < instant.year < 9999
            ):
                raise ValueError(
                    f"message {self.name!a}: at and until must be datetimes with a zone, before the year 9999"
                )

    @property
    def json(self) -> str:
        if len(data := msgspec.json.encode(self.body)) > MAX_BODY_BYTES:
            raise ValueError(f"message {self.name!a}: its body is over the limit of {MAX_BODY_BYTES:,} bytes")
        return data.decode()


@dataclass(frozen=True)
class Delivery:
    """A message as a sender function receives it.

    Args:
        id: The same at every attempt, so that the receiver can drop duplicates.
        ordering_key: The ordering key of the row that called for the message, such as `user:ann`.
        name: The message's name.
        body: The message's body, as JSON values.
        traceparent: The W3C trace context, if the message belongs to an OpenTelemetry trace.
    """

    id: str
    ordering_key: str
    name: str
    body: Any
    traceparent: str | None = None

    @property
    def trace_headers(self) -> dict[str, str]:
        return {"traceparent": self.traceparent} if self.traceparent else {}


@dataclass(frozen=True)
class RowChange:
    """A changed row, as a mirror's function receives it.

    Args:
        key: The row's primary key, as a tuple.
        row: The row's present state, or `None` if it was deleted.
        version: A number that is greater for each later change of the same row.
    """

    key: Key
    row: Any
    version: int


@dataclass(eq=False)
class Reaction:
    """The options that `Mirror` and `Notify` share.

    Args:
        name: Identifies the reaction in commands and metrics.
        of: The source: a row class, a rollup or a derived table.
        version: Raise it to have the reaction go over every row again. A mirror resends every row. A notify
            plans its timers, and sends nothing that those rows newly call for and that is already due; events that
            wait to be folded still send. Workers with another version stop sending.
        time_limit: Seconds for one call of the sender. It also limits a notify's `messages`, if it is shorter than
            `TIMING__MESSAGES_CALL`.
        first_delay: Seconds before the first retry. The delay doubles after each failure, and each wait is shortened at
            random by up to half.
        last_delay: The longest delay between retries, in seconds.
    """

    name: str
    of: type[Row] | Rollup | Derived
    _: KW_ONLY
    version: int = 1
    time_limit: float = 15.0  # Standard Webhooks advises 15 to 30 s.
    first_delay: float = 1.0
    last_delay: float = 60.0

    def __post_init__(self) -> None:
        check_name(self.name)
        self.source = source_of(f"reaction {self.name}", self.of)
        for option, most in (_LIMITS | _COUNTS).items():
            whole = option == "version" or option in _COUNTS
            if (
                not isinstance(value := getattr(self, option, 1), int if whole else int | float)
                or not 0 < value <= most
            ):
                wanted = "a whole number" if whole else "seconds"
                raise BadDeclaration(f"reaction {self.name}: {option} must be {wanted} above 0, up to {most:,}")

    @property
    def kind(self) -> str:
        return "mirror" if isinstance(self, Mirror) else "notify"

    def delay(self, failures: int) -> float:
        return min(self.first_delay * (1 << min(failures - 1, 40)), self.last_delay)

    def id_of(self, ordering_key: str, name: str) -> str:
        """The id of a message. Receivers deduplicate by it, so the formula can never change."""
        return f"msg_{digest_of(chr(0).join((self.name, ordering_key, name))).hex()}"

    def _check_function(self, function: Any, what: str, *, may_yield: bool = False) -> None:
        if not callable(function) or iscoroutinefunction(function) or isasyncgenfunction(function):
            raise BadDeclaration(f"reaction {self.name}: {what} must be a plain function, with no async")
        if isgeneratorfunction(function) and not may_yield:
            raise BadDeclaration(f"reaction {self.name}: {what} must not yield, or it would never run")


@dataclass(eq=False)
class Mirror(Reaction):
    """A reaction that keeps a copy of a table in another system, such as a search index.

    Args:
        send: A function that takes a list of `RowChange` and applies it to the copy. If it raises, it is retried.
        batch_size: The most rows in one call of `send`.
    """

    send: Callable[[list[RowChange]], object]
    _: KW_ONLY
    batch_size: int = 500

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_function(self.send, "send")


@dataclass(eq=False)
class Notify(Reaction):
    """A reaction that sends the messages that a row's state calls for, each at least once.

    Args:
        messages: A pure function that takes a row, and optionally the `Calendar`. It returns or yields up to 1,000
            `Message` objects, or returns one or `None`.
        send: A `Webhook`, a `Topic`, a `CeleryTask`, or a function that takes a `Delivery`.
        concurrency: How many ordering keys' messages are sent at once, up to 64.
    """

    messages: Callable[..., Iterable[Message] | Message | None]
    send: Sender | Callable[[Delivery], object]
    _: KW_ONLY
    concurrency: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_function(self.messages, "messages", may_yield=True)
        if not isinstance(self.send, Sender):
            self._check_function(self.send, "send")
        self._arguments = len(signature(self.messages).parameters)
        if self._arguments not in (1, 2):
            raise BadDeclaration(f"reaction {self.name}: messages must take a row, and optionally a Calendar")

    def called_for(self, row: Row, calendar: Calendar) -> dict[str, Message]:
        """The messages that a row calls for, by name and in the function's order."""
        given: Any = self.messages(*(row, calendar)[: self._arguments])
        found = [given] if isinstance(given, Message) else list(islice(given or (), MAX_MESSAGES_PER_ROW + 1))
        if len(found) > MAX_MESSAGES_PER_ROW:
            raise ValueError(f"a row calls for more than {MAX_MESSAGES_PER_ROW:,} messages, which is the limit")
        if not all(isinstance(message, Message) for message in found):
            raise TypeError(f"the messages of {self.name} must each be a Message")
        if len(by_name := {message.name: message for message in found}) < len(found):
            raise ValueError("a row calls for two messages of one name")
        return by_name
