"""Dropping the messages of erased users before anything is stored. A readmitted user loses only the earlier ones."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from models.events.corrections import Amended
from models.events.documents import as_object, encoded, exact_value_of, text_of
from models.events.envelope import Event
from models.events.keys import user_key
from models.events.message import Message, Rejection
from models.events.parsed import Parsed
from models.events.parsing import Parser
from models.events.times import instant_in
from models.events.unwrapping import Unwrapped
from tasks.db.database import Statements
from tasks.journal import tombstones


def sift(
    tx: Statements, parser: Parser, valid: list[Parsed], invalid: list[Rejection]
) -> tuple[list[Parsed], list[Rejection], list[Parsed]]:
    """The valid and invalid messages that may be stored, and the events that may not."""
    gone = {id(one): one for one in dropped(tx, parser, valid)}
    named = [list(map(user_key, rejection.user_ids)) for rejection in invalid]
    known = tombstones.readmissions(tx, (key for keys in named for key in keys)) if invalid else {}
    kept = [
        one
        for one, keys in zip(invalid, named, strict=True)
        if not any(is_barred(known, key, _times_of_invalid(parser, one)) for key in keys)
    ]
    return [parsed for parsed in valid if id(parsed) not in gone] if gone else valid, kept, list(gone.values())


def dropped(tx: Statements, parser: Parser, events: Sequence[Parsed]) -> list[Parsed]:
    """The time counts only for the user that an event names: a guest of a readmitted user was never erased."""
    strays = (parser.stray_user(one) if type(one.event) in (Event, Amended) else None for one in events)
    named = [user_key(user) if user else one.named_key for one, user in zip(events, strays, strict=True)]
    if not (known := tombstones.readmissions(tx, {*named, *(one.ordering_key for one in events)})):
        return []
    return [
        one
        for one, key in zip(events, named, strict=True)
        if (key in known or one.ordering_key in known)
        and (is_barred(known, key, times_of(parser, one)) or is_barred(known, one.ordering_key, iter(())))
    ]


def is_barred(readmissions: Mapping[str, datetime | None], key: str, times: Iterator[datetime | None]) -> bool:
    """Whether the key is erased, or was readmitted after one of these times."""
    if key not in readmissions:
        return False
    return (since := readmissions[key]) is None or any(time < since for time in times if time)


def times_of(parser: Parser, parsed: Parsed) -> Iterator[datetime | None]:
    """The time of publishing gives away an earlier event from a clock that was ahead."""
    yield from (parsed.event.occurred_at, parsed.message.published_at)
    if isinstance(parsed.event, Amended):
        yield _time_in(parser, Message(encoded(exact_value_of(parsed.text)["event"])))


def _times_of_invalid(parser: Parser, rejection: Rejection) -> Iterator[datetime | None]:
    """One with no time to tell by counts as new, so that its sender learns what is wrong with it."""
    yield rejection.message.published_at
    yield _time_in(parser, Message(rejection.as_read) if rejection.as_read else rejection.message)


def _time_in(parser: Parser, message: Message) -> datetime | None:
    with suppress(Exception):  # Reading it may have failed once, perhaps unexpectedly.
        sent = Unwrapped(as_object(exact_value_of(text_of(message.data))), message.attributes or {}, parser.types)
        return instant_in(sent.fields.get(parser.types.fields(sent.event_type).envelope["occurred_at"]))
    return None
