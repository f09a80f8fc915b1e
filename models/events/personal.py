"""Personal fields of events, and personal columns of rows. Their values stay in PostgreSQL."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import inspect

from models.errors import BadDeclaration
from models.events.envelope import Event, sent_names
from models.events.keys import key_fields
from models.events.values import extra_of, members_of

MOST_DAYS = 36_500

NotPersonal = msgspec.Meta(extra={"not_personal": True})
"""With `Annotated[str, NotPersonal]`, an anonymised export keeps the text instead of giving it a pseudonym.

On a list, a dict or a struct it covers everything inside except ids.
"""


@dataclass(frozen=True, kw_only=True)
class Personal:
    """Marks an optional field or column as personal: `email: Annotated[str | None, Personal] = None`.

    Its values are stored in PostgreSQL, but are never sent to BigQuery, and are masked in logs and errors.

    Args:
        keep_days: On an event's field, `Personal(keep_days=90)` also has the field redacted after that many days.
    """

    keep_days: float | None = None

    def __post_init__(self) -> None:
        days = self.keep_days
        if days is not None and not (type(days) in (int, float) and 0 < days <= MOST_DAYS):
            raise BadDeclaration(f"Personal(keep_days={days!r}) needs a number above 0 and up to {MOST_DAYS:,}")


@cache
def personal_fields(declared: type[msgspec.Struct]) -> dict[str, Personal]:
    """The personal fields of an event class or a row class, by their Python names. Refuses a bad declaration."""
    found, is_event = dict[str, Personal](), issubclass(declared, Event)
    keys = [one.name for one in key_fields(declared)] if is_event else []
    for field in msgspec.structs.fields(declared):
        where = f"{declared.__name__}.{field.name}"
        if _as_mark(field.default):
            raise BadDeclaration(f"{where}: write `{field.name}: Annotated[str | None, Personal] = None`")
        if NotPersonal in (field.type, field.default):
            raise BadDeclaration(f"{where}: write `{field.name}: Annotated[str, NotPersonal]`")
        marks = set(_marks(field.type, set()))
        if any(is_nested for is_nested, _ in marks):
            raise BadDeclaration(f"{where} has Personal within its type; mark the whole field instead")
        if not marks:
            continue
        if is_marked_safe(kind := inspect.type_info(field.type)) or any(map(is_marked_safe, members_of(kind))):
            raise BadDeclaration(f"{where} is marked both Personal and NotPersonal; keep one")
        if len(marks) > 1:
            raise BadDeclaration(f"{where} is marked Personal twice; keep one")
        if field.name in keys or (is_event and field.name in Event.__struct_fields__):
            raise BadDeclaration(f"{where} cannot be Personal, because it is an ordering key or in the envelope")
        if field.required:
            why = "it may be redacted" if is_event else "a key is copied wherever its row goes"
            raise BadDeclaration(f"{where} is Personal, so it needs a default such as None, because {why}")
        [(_, found[field.name])] = marks
        if found[field.name].keep_days and not is_event:
            raise BadDeclaration(f"{where}: put keep_days on the event's field, and the rows that copy it follow")
    return found


@cache
def personal_names(event_class: type[Event]) -> dict[str, Personal]:
    """An event class's personal fields, by their names in messages."""
    return {sent_names(event_class)[name]: mark for name, mark in personal_fields(event_class).items()}


def is_marked_safe(kind: inspect.Type) -> bool:
    return "not_personal" in extra_of(kind)


def _as_mark(thing: Any) -> Personal | None:
    return Personal() if thing is Personal else thing if isinstance(thing, Personal) else None


def _marks(annotation: Any, seen: set[type], is_nested: bool = False) -> Iterator[tuple[bool, Personal]]:
    """Each `Personal` in an annotation, and whether it is nested. `seen` stops a type that contains itself."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from ((is_nested, mark) for one in parts[1:] if (mark := _as_mark(one)))
        parts = parts[:1]
    elif annotation is Personal:
        raise BadDeclaration("Personal is not a type; write `Annotated[str | None, Personal]`")
    elif named := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        parts = (named,) if annotation not in seen else ()
        seen.add(annotation)
    elif origin not in (Union, UnionType):
        is_nested = True
        if isinstance(record := origin or annotation, type) and record not in seen:
            seen.add(record)
            with suppress(NameError):  # msgspec refuses such a type, with the cause.
                parts = (*parts, *get_type_hints(record, include_extras=True).values())
    for part in parts:
        yield from _marks(part, seen, is_nested)
