"""Dropping the messages of erased users before anything is stored. A readmitted user loses only earlier messages.

An inactive user's new events are held among the rejected messages for as long as the erasure could delete them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from models.events.corrections import Amended, Merged
from models.events.documents import as_object, encoded, exact_value_of, text_of
from models.events.envelope import Event
from models.events.keys import user_key, user_of
from models.events.message import Message, Rejection
from models.events.parsed import Parsed
from models.events.parsing import Parser
from models.events.times import instant_in
from models.events.unwrapping import Unwrapped
from tasks.db.database import Statements
from tasks.ingest import quarantine
from tasks.journal import tombstones


def sift(
    tx: Statements, parser: Parser, valid: list[Parsed], invalid: list[Rejection]
) -> tuple[list[Parsed], list[Rejection], list[Parsed]]:
    """Returns the valid events to append, the rejections to keep, and the erased users' events to drop."""
    senders, named = _senders(parser, valid), [list(map(user_key, rejection.user_ids)) for rejection in invalid]
    into = {id(one): user_key(one.event.into_user_id) for one in valid if isinstance(one.event, Merged)}
    keys = {*senders, *(one.ordering_key for one in valid), *into.values(), *(key for own in named for key in own)}
    if not (known := tombstones.readmissions(tx, keys)):
        return valid, invalid, []
    inactive = tombstones.inactive(tx, known)
    waiting, known = {key for key in inactive if known[key] is None}, known | inactive
    found = quarantine.held(tx, list(filter(None, map(user_of, inactive)))) if inactive else []
    held = {digest: users for _, digest, users in found}
    # To keep their order, later events stay behind the held ones until those have been appended.
    behind = waiting | {user_key(user) for users in held.values() for user in users} & inactive.keys()
    free, gone = list[Parsed](), list[Parsed]()
    kept = [
        one
        for one, own in zip(invalid, named, strict=True)
        if not any(is_barred(known, key, _times_of_invalid(parser, one)) for key in own)
    ]
    for one, sender in zip(valid, senders, strict=True):
        causes = behind & {sender, one.ordering_key, into.get(id(one), sender)} if behind else ()
        if _is_dropped(known, parser, one, sender):
            gone.append(one)
        elif causes and (waiting.intersection(causes) or quarantine.digest(one.message) not in held):
            rejection = one.rejected(quarantine.HELD)
            rejection.other_users = [*rejection.other_users, *filter(None, map(user_of, causes))]
            kept.append(rejection)
        else:
            free.append(one)
    return free, kept, gone


def dropped(tx: Statements, parser: Parser, events: Sequence[Parsed]) -> list[Parsed]:
    senders = _senders(parser, events)
    known = tombstones.readmissions(tx, {*senders, *(one.ordering_key for one in events)})
    return [one for one, sender in zip(events, senders, strict=True) if _is_dropped(known, parser, one, sender)]


def _senders(parser: Parser, events: Sequence[Parsed]) -> list[str]:
    strays = (parser.stray_user(one) if type(one.event) in (Event, Amended) else None for one in events)
    return [user_key(user) if user else one.named_key for one, user in zip(events, strays, strict=True)]


def _is_dropped(known: Mapping[str, datetime | None], parser: Parser, one: Parsed, sender: str) -> bool:
    """Whether the event is an erased user's. Its time counts only for the sender, not for a user it was merged into."""
    if sender not in known and one.ordering_key not in known:
        return False
    return is_barred(known, sender, times_of(parser, one)) or is_barred(known, one.ordering_key, iter(()))


def is_barred(readmissions: Mapping[str, datetime | None], key: str, times: Iterator[datetime | None]) -> bool:
    """Whether the key is erased, or was readmitted after one of these times."""
    if key not in readmissions:
        return False
    return (since := readmissions[key]) is None or any(time < since for time in times if time)


def times_of(parser: Parser, parsed: Parsed) -> Iterator[datetime | None]:
    """The times to compare with a readmission. The publish time exposes an old event from a clock that ran ahead."""
    yield from (parsed.event.occurred_at, parsed.message.published_at)
    if isinstance(parsed.event, Amended):
        yield time_in(parser, Message(encoded(exact_value_of(parsed.text)["event"])))


def _times_of_invalid(parser: Parser, rejection: Rejection) -> Iterator[datetime | None]:
    """An invalid message with no readable time counts as new, so that its sender learns what is wrong with it."""
    yield rejection.message.published_at
    yield time_in(parser, Message(rejection.as_read) if rejection.as_read else rejection.message)


def time_in(parser: Parser, message: Message) -> datetime | None:
    with suppress(Exception):  # Reading it may have failed once, perhaps unexpectedly.
        sent = Unwrapped(as_object(exact_value_of(text_of(message.data))), message.attributes or {}, parser.types)
        return instant_in(sent.fields.get(parser.types.fields(sent.event_type).envelope["occurred_at"]))
    return None
