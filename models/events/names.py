"""The names of types and fields, in any letter case and with or without `_` and `-`."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from msgspec import inspect

from models.errors import Invalid
from models.events.codec import envelope_names
from models.events.envelope import Event
from models.events.values import located, read_id, shown


def folded(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def _by_spelling(names: Collection[str]) -> dict[str, str]:
    """Map folded spellings to names. Names that fold to the same spelling are left out, and must be sent exactly."""
    counts = Counter(map(folded, names))
    return {folded(name): name for name in names if counts[folded(name)] == 1}


class Fields:
    """The fields of an event type or of a nested record, by the names that they have in the plain form."""

    def __init__(self, fields: Iterable[inspect.Field]) -> None:
        declared = {field.encode_name: field for field in fields}
        self.kinds = {name: field.type for name, field in declared.items()}
        self.required = {name for name, field in declared.items() if field.required}
        self.by_spelling = _by_spelling(declared)

    def meant_by(self, name: str) -> str:
        return name if name in self.kinds else self.by_spelling.get(folded(name), name)

    def gathered(self, objects: Sequence[Mapping[str, Any]], overruled: set[str]) -> dict[str, Any]:
        """Merge the objects' fields under their plain names.

        A plain name wins over another spelling, and an earlier object over a later one. The name of each field that was
        sent with different values is added to `overruled`.
        """
        sent = [(name, self.meant_by(name), value) for one in objects for name, value in one.items()]
        found: dict[str, Any] = {}
        sent_as: dict[str, str] = {}
        for name, plain, value in sorted(sent, key=lambda one: one[0] != one[1]):
            if found.get(plain) is None:
                found[plain], sent_as[plain] = value, name
            elif value is not None and value != found[plain] and plain in self.kinds:
                if sent_as[plain] != plain:
                    both = f"{shown(sent_as[plain])} and {shown(name)}"
                    raise Invalid(f"{plain} is sent twice with different values, as {both}; send only one")
                overruled.add(plain)
        return found


class EventFields(Fields):
    def __init__(self, event_class: type[Event]) -> None:
        kind = inspect.type_info(event_class)
        assert isinstance(kind, inspect.StructType)
        super().__init__([*kind.fields, inspect.Field("event_type", "event_type", inspect.AnyType())])
        self.envelope = envelope_names(event_class) | {"event_type": "event_type"}  # Envelope names as sent.


class _Undeclared(Event, frozen=True):
    """The fields to look for in an event whose type no class declares."""

    user_id: Any
    item_id: Any = None


def type_in(sent: Any) -> str:
    try:
        return read_id(sent)
    except Invalid as invalid:
        raise located("event_type", invalid) from None


class Types:
    """The declared event types."""

    def __init__(self, classes: Mapping[str, type[Event]], prefixes: Iterable[str]) -> None:
        self.classes = classes
        self._prefixes = sorted(prefixes, key=len, reverse=True)
        self._by_spelling = _by_spelling(classes)

    def meant_by(self, sent: Any) -> str:
        name = type_in(sent)
        prefix = next((one for one in self._prefixes if name.startswith(one) and name != one), "")
        for candidate in (name, name.removeprefix(prefix)):
            if declared := (candidate if candidate in self.classes else self._by_spelling.get(folded(candidate))):
                return declared
        return name.removeprefix(prefix)

    def fields(self, event_type: str | None) -> EventFields:
        return fields_of_class(self.classes.get(event_type or ""))


@cache
def fields_of_class(event_class: type[Event] | None) -> EventFields:
    return EventFields(event_class or _Undeclared)
