"""Facts that depend only on a message's type and field names. The parser caches them for each such shape."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import inspect

from models.errors import Invalid
from models.events import notices
from models.events.attributes import JSON_STARTS
from models.events.codec import upcaster_of
from models.events.names import Types
from models.events.nested import Record
from models.events.notices import Notice
from models.events.values import bare, extra_of, members_of


@dataclass(frozen=True, slots=True)
class Shape:
    plain: bool  # Whether a message that decodes is in the plain form, provided that the `named` values are.
    named: tuple[tuple[str, tuple[str, ...]], ...] = ()  # Each text field with `known_names`, and those names.
    notices: tuple[Notice, ...] = ()
    optional_times: bool = False  # Whether it has a time that would count as left out if it were in year 1.


def shape_of(types: Types, event_type: str, *sent: str) -> Shape:
    try:
        if types.meant_by(event_type) != event_type or event_type.startswith(JSON_STARTS):
            return Shape(plain=False)
    except Invalid:
        return Shape(plain=False)
    declared = types.fields(event_type)
    kinds = {name: declared.kinds[name] for name in sent if name in declared.kinds}
    named = {name: names for name, kind in kinds.items() if (names := known_names_of(kind))}
    # A nested record decodes even if an optional field of it is spelled another way.
    nests = any(name not in named and any(map(_hides_other_forms, _parts(kind))) for name, kind in kinds.items())
    plain = not nests and all(declared.meant_by(name) == name for name in sent)
    if (event_class := types.classes.get(event_type)) is None:
        return Shape(plain, notices=tuple(notices.of_unhandled_type(event_type, types.classes)))
    found = tuple(notices.of_ignored_fields(sent, declared))
    plain = plain and not (found and upcaster_of(event_class))  # The upcaster may use an "ignored" field.
    optional = (part for name in kinds.keys() - declared.required for part in _parts(kinds[name]))
    times = any(isinstance(bare(part), inspect.DateTimeType) for part in optional)
    return Shape(plain, tuple(named.items()), found, times)


def known_names_of(kind: inspect.Type) -> tuple[str, ...]:
    texts = [one for one in members_of(kind) if isinstance(bare(one), inspect.StrType)]
    return next((names for one in texts if (names := extra_of(one).get("names") or extra_of(kind).get("names"))), ())


def _hides_other_forms(kind: inspect.Type) -> bool:
    return isinstance(bare(kind), Record) or bool(known_names_of(kind))


def _parts(kind: inspect.Type) -> Iterator[inspect.Type]:
    yield kind
    match bare(kind):
        case inspect.UnionType(types=inner) | inspect.TupleType(item_types=inner):
            yield from (part for one in inner for part in _parts(one))
        case inspect.CollectionType(item_type=item) | inspect.DictType(value_type=item):
            yield from _parts(item)
