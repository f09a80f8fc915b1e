"""Which events a user's token may append."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from fastapi import HTTPException
from msgspec.structs import replace

from models.events import devices
from models.events.corrections import MERGED
from models.events.envelope import RESERVED
from models.events.keys import user_key
from models.events.merges import Aliases
from models.events.parsed import Parsed
from models.events.parsing import Parser
from tasks.db.errors import Damaged
from tasks.journal import aliases, lookup
from tasks.runtime.service import Service


def admit(service: Service, user_id: str, events: Sequence[Parsed]) -> None:
    """Refuse the body unless the user may send every event in it, and mark the events as sent by a device.

    The mark keeps a device's correction from applying to an event of a closed type that arrives later.
    """
    own, parser = user_key(user_id), service.registry.parser
    merged = aliases.of_keys(service.database, {own, *(one.ordering_key for one in events)})
    targets = _types_of_targets(service, merged, own, events)
    for one in events:
        is_own = merged.resolved(one.ordering_key) == merged.resolved(own)
        if cause := _why_refused(parser, one, targets) if is_own else "is not that user's":
            raise HTTPException(
                403, f"the token is for one user, and line {one.message.line} {cause}. Nothing was stored"
            )
        attributes = devices.marked(one.message.attributes, parser.open_types if one.target_id else ())
        one.message = replace(one.message, attributes=attributes)


def _types_of_targets(service: Service, merged: Aliases, own: str, events: Sequence[Parsed]) -> dict[str, set[str]]:
    """The types of the user's stored events that these corrections target, by event id.

    Both the user's present key and the correction's own key are searched, because a merge is stored under the key that
    it names.
    """
    owner, found = merged.resolved(own), defaultdict[str, set[str]](set)
    mine = (one for one in events if merged.resolved(one.ordering_key) == owner)
    pairs = {(key, one.target_id) for one in mine if one.target_id for key in (owner, one.ordering_key)}
    with suppress(Damaged):  # The append will report the damage.
        for target in lookup.identities_under(service.database, pairs):
            found[target.event_id].add(target.event_type)
    return found


def _why_refused(parser: Parser, event: Parsed, targets: Mapping[str, set[str]]) -> str | None:
    if event.event_type == MERGED:
        return "is a merge"
    if closed := parser.closed_type(event):
        return f"{'has an event' if event.target_id else 'is'} {_of_closed_type(closed)}"
    if (types := targets.get(event.target_id or "")) and types.isdisjoint(parser.open_types):
        return f"corrects an event {_of_closed_type(min(types))}"
    return None


def _of_closed_type(event_type: str) -> str:
    if event_type.startswith(RESERVED):
        return f"of the type {event_type!r}"
    return f"of the type {event_type!r}; a device may send only types whose class says `from_devices = True`"
