"""Whether an event that comes with a known `event_id` is a duplicate, or a conflict."""

from contextlib import suppress
from functools import cache
from typing import Any

from msgspec import inspect
from msgspec.structs import astuple

from models.errors import Invalid
from models.events.codec import Codec
from models.events.documents import same_content
from models.events.envelope import Event
from models.events.names import folded
from models.events.parsed import Parsed
from models.events.shapes import known_names_of


def is_duplicate(codec: Codec, parsed: Parsed, event_type: str, text: str) -> bool:
    """A declared type is compared by its declared fields, and any other as a JSON value."""
    if (event_type, text) == (parsed.event_type, parsed.text):
        return True
    with suppress(Invalid):
        first = codec.decode(event_type, text)
        if type(first) is not Event:
            return type(first) is type(parsed.event) and _content(first) == _content(parsed.event)
        same_type_and_time = (event_type, first.occurred_at) == (parsed.event_type, parsed.event.occurred_at)
        return same_type_and_time and same_content(text, parsed.text)
    return False


def _content(event: Event) -> list[Any]:
    values = zip(astuple(event), _known_names(type(event)), strict=True)
    return [folded(value) if names and value and folded(value) in names else value for value, names in values]


@cache
def _known_names(event_class: type[Event]) -> list[set[str]]:
    kind = inspect.type_info(event_class)
    assert isinstance(kind, inspect.StructType)
    return [set(map(folded, known_names_of(field.type))) for field in kind.fields]
