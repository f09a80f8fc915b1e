"""An event's plain form, cut down to the fields that its class declares."""

from collections.abc import Mapping
from typing import Any

from msgspec import inspect

from models.errors import Invalid
from models.events.codec import Codec, todays_form, upcaster_of
from models.events.corrections import AMENDED, CORRECTIONS
from models.events.documents import as_object
from models.events.envelope import Event
from models.events.names import fields_of_class
from models.events.nested import Record
from models.events.spelling import member_for
from models.events.values import bare


def only_declared(codec: Codec, event_type: str, sent: Mapping[str, Any]) -> dict[str, Any]:
    """Drop undeclared fields. An old version is upcast first, since the class declares only current names."""
    if (event_class := codec.classes.get(event_type)) is None:
        return only_envelope(sent)
    if upcaster_of(event_class):
        try:
            today = todays_form(codec.decode_fields(event_type, sent))
        except Invalid:
            return only_envelope(sent)
        sent = {name: value for name, value in today.items() if value is not None}
    kinds = fields_of_class(event_class).kinds
    kept = {name: _value(kinds[name], value) for name, value in sent.items() if name in kinds}
    if event_class in CORRECTIONS:  # A correction may name its target by any class's key field.
        kept |= {name: sent[name] for name in codec.key_names & sent.keys()}
    if event_type == AMENDED:
        inner = as_object(sent.get("event"))
        kept["event"] = only_declared(codec, str(inner.get("event_type")), inner)
    return kept


def only_envelope(sent: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only the envelope and the field that gives an undeclared event its ordering key."""
    names = {"event_type", *Event.__struct_fields__, "item_id" if sent.get("user_id") is None else "user_id"}
    return {name: value for name, value in sent.items() if name in names}


def _value(declared: inspect.Type, value: Any) -> Any:
    """Drop the undeclared fields of nested records. A `dict` or `Any` keeps all its contents."""
    match (kind := bare(member_for(declared, value))), value:
        case inspect.CollectionType(item_type=item), list():
            return [_value(item, one) for one in value]
        case inspect.TupleType(item_types=items), list():
            return list(map(_value, items, value))
        case inspect.DictType(value_type=item), dict():
            return {key: _value(item, one) for key, one in value.items()}
        case _, dict() | list() if isinstance(kind, Record):
            tag = {kind.tag_field: inspect.AnyType()} if isinstance(kind, inspect.StructType) and kind.tag_field else {}
            kinds = tag | {field.encode_name: field.type for field in kind.fields}
            if isinstance(value, list):
                return list(map(_value, kinds.values(), value))
            return {name: _value(kinds[name], one) for name, one in value.items() if name in kinds}
    return value
