"""The ordering key that a void or an amendment names."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from models.errors import Invalid
from models.events.corrections import Amended, Voided
from models.events.envelope import Event, stated_key
from models.events.keys import PREFIXES, key_fields, key_from_text, prefix_of
from models.events.names import folded
from models.events.values import read_id


def of_void(void: Voided, fields: Mapping[str, Any], classes: Iterable[type[Event]]) -> str:
    """The key of a void's target. If the void names no key, the target is taken to be keyed by its own id."""
    return next(_named(void, fields, classes), PREFIXES["event_id"] + void.voided_event_id)


def check_amendment(amendment: Amended, fields: Mapping[str, Any], classes: Iterable[type[Event]], key: str) -> None:
    """Refuse an amendment that names another key than its event's. Its `aggregate_id` alone may differ."""
    named = list(_named(amendment, fields, classes))
    if key not in named and any(not one.startswith(PREFIXES["aggregate_id"]) for one in named):
        raise Invalid("event has another ordering key than the amendment names; void it, and send a new event")


def _named(event: Voided | Amended, fields: Mapping[str, Any], classes: Iterable[type[Event]]) -> Iterator[str]:
    """The keys that a correction names, best first: user, item, any `keyed_by` field, then aggregate."""
    if event.ordering_key is not None:
        yield key_from_text(event.ordering_key)
        return
    yield from (PREFIXES[name] + sent for name in ("user_id", "item_id") if (sent := getattr(event, name)))
    stated = [key_fields(one)[0] for one in classes if stated_key(one)]
    own = {folded(field.encode_name): field.name for field in stated if field.name not in PREFIXES}
    for name in fields if own else ():
        with suppress(Invalid, KeyError):
            yield prefix_of(own[folded(name)]) + read_id(fields[name])
    if event.aggregate_id is not None:
        yield PREFIXES["aggregate_id"] + event.aggregate_id
