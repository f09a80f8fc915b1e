"""Envelopes: finding an event's type and fields when they are not all at the message's top level."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from models.errors import Invalid
from models.events.attributes import checked, context_in, values_of
from models.events.documents import value_in_string
from models.events.names import Types, folded

MAX_WRAPPERS = 4
CONTAINERS = ("data", "payload")
_SHORT_NAMES = {"event_type": "type", "event_id": "id", "occurred_at": "time"}
# Fields with which CloudEvents and Kafka Connect describe a wrapper. In the innermost layer they are the event's own.
_OF_THE_WRAPPER = {
    *_SHORT_NAMES.values(),
    "specversion",
    "source",
    "subject",
    "datacontenttype",
    "dataschema",
    "schema",
}


class Unwrapped:
    """A message with its wrappers removed. `fields` is flat, and has declared fields under their plain names."""

    def __init__(self, document: dict[str, Any], attributes: Mapping[str, str], types: Types) -> None:
        self._types, self._layers = types, [document]  # The outermost first.
        self._attributes = values_of(attributes) if attributes else {}
        self._context = context_in(self._attributes)
        self._tag: str | None = None
        self._gather(top_level_only=True)
        if self._lacking():
            self._gather()
            while len(self._layers) <= MAX_WRAPPERS and self._unwrap() and self._lacking():
                pass

    def _lacking(self) -> set[str]:
        return {name for name in self._declared.required if self.fields.get(name) is None}

    def _gather(self, *, top_level_only: bool = False) -> None:
        self.overruled: set[str] = set()
        sent = self._types.fields(None).gathered([_only("eventtype", one) for one in self._layers], set())
        sent_type = (
            sent.get("event_type") if top_level_only else _first(sent.get("event_type"), *self._elsewhere("event_type"))
        )
        self.event_type = None if sent_type is None else self._types.meant_by(checked("event_type", sent_type))
        self._declared = declared = self._types.fields(self.event_type)
        *wrappers, innermost = self._layers
        dropped = _OF_THE_WRAPPER | ({"metadata"} & declared.by_spelling.keys())
        kept = [{name: value for name, value in one.items() if folded(name) not in dropped} for one in wrappers]
        self.fields = declared.gathered([*kept, innermost], self.overruled)
        for name, plain in () if top_level_only else declared.envelope.items():
            if self.fields.get(plain) is None:
                self._fill(name, plain)
        self.fields["event_type"] = self.event_type

    def _fill(self, name: str, plain: str) -> None:
        short = _SHORT_NAMES.get(name)
        if (value := _first(*self._elsewhere(name, self._declared.by_spelling))) is None:
            return
        self.fields[plain] = checked(plain, value)
        for sent_as, sent in _only(short, self._layers[0]).items():
            if sent is value and "specversion" not in self._layers[0]:
                if any(other != value for other in _only(short, self._attributes).values()):
                    self.overruled.add(plain)
                if len(self._layers) == 1 and sent_as not in self._declared.kinds:
                    del self.fields[sent_as]

    def _elsewhere(self, name: str, declared: Collection[str] = ()) -> Iterator[Any]:
        """An envelope field's values from metadata, attributes and short names, the most trusted first."""
        metadata = [one for layer in self._layers for one in _only("metadata", layer).values() if isinstance(one, dict)]
        for source in (*metadata, self._attributes, self._context):
            yield from _only(folded(name), source).values()
        if name == "event_type":
            yield self._tag
        if short := _SHORT_NAMES.get(name):
            layers = self._layers[:-1] if short in declared else self._layers
            cloudevents = [layer for layer in reversed(layers) if "specversion" in layer]
            for source in (*cloudevents, self._context, *layers[:1], *metadata, self._attributes, *layers[1:]):
                yield from _only(short, source).values()

    def _unwrap(self) -> bool:
        layer = self._layers[-1]
        for name, value in layer.items():
            is_tag = self._is_tag(name, layer)
            if (is_tag or self._is_container(name)) and (inner := self._object_in(name, value)) is not None:
                self._layers[-1:] = [{other: layer[other] for other in layer if other != name}, inner]
                self._tag = name if is_tag else self._tag
                self._gather()
                return True
        return False

    def _is_container(self, name: str) -> bool:
        """Whether the field is a wrapper. A declared `data` or `payload` is one only if other fields are missing."""
        own = folded(name) in self._declared.by_spelling and self._lacking() <= {*self._declared.envelope.values()}
        return folded(name) in CONTAINERS and not own

    def _is_tag(self, name: str, layer: dict[str, Any]) -> bool:
        """Whether the field's name is the event's type, as in `{"ItemRecalled": {...}}`."""
        if not isinstance(layer[name], dict) or not name.isprintable() or not 0 < len(name) <= 200:
            return False
        meant = self._types.meant_by(name)
        if self.event_type is not None:
            return meant == self.event_type and folded(name) not in self._declared.by_spelling
        return meant in self._types.classes or (len(layer) == 1 and folded(name) not in (*CONTAINERS, "metadata"))

    def _object_in(self, name: str, value: Any) -> dict[str, Any] | None:
        try:
            for _ in range(MAX_WRAPPERS):
                if isinstance(value, str) and value.lstrip().startswith(("{", '"')):
                    value = value_in_string(value)
        except Invalid as invalid:
            if self.event_type is None or self.event_type in self._types.classes:
                raise Invalid(f"in {name}, {invalid}") from None
        return value if isinstance(value, dict) else None


def _only(spelling: str | None, sent: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sent.items() if folded(name) == spelling}


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
