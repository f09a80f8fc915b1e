"""Reading a field that holds structs, lists, dicts or unions, so that each value in it follows its kind's rules.

The converters here only convert the values that they know. msgspec then builds the field, and checks all the rest.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
from msgspec import inspect

from models.errors import Invalid
from models.events.values import Converter, bare, converted, decimal_of, each, missing, plain_converter, shown, within

Record = inspect.StructType | inspect.DataclassType | inspect.TypedDictType | inspect.NamedTupleType


def field_converter(annotation: Any, *, stored: bool) -> Converter:
    """A converter for a field of any type.

    A `stored` event may hold values that only msgspec checked at its append, such as NUL in a list, so those pass.
    """
    kind = inspect.type_info(annotation)
    if plain := plain_converter(kind):
        return plain
    convert = _Converters(holds_decimals(annotation)).of(kind)

    def read(value: Any) -> Any:
        try:
            return converted(annotation, convert(value))
        except Invalid:
            if stored:
                with suppress(Invalid):
                    return converted(annotation, value)
            raise

    return read


def holds_instants(annotation: Any) -> bool:
    return inspect.DateTimeType(tz=True) in parts_of(inspect.type_info(annotation))


def holds_decimals(annotation: Any) -> bool:
    return inspect.DecimalType() in parts_of(inspect.type_info(annotation))


def parts_of(kind: inspect.Type) -> Iterator[inspect.Type]:
    """The type and every type within it, without their metadata."""
    waiting, records = [kind], set[int]()
    while waiting:
        yield (part := bare(waiting.pop()))
        match part:
            case inspect.UnionType(types=inner) | inspect.TupleType(item_types=inner):
                waiting += inner
            case inspect.CollectionType():
                waiting.append(part.item_type)
            case inspect.DictType():
                waiting += part.key_type, part.value_type
            case _ if isinstance(part, Record) and id(part) not in records:
                records.add(id(part))
                waiting += (field.type for field in part.fields)


def takes(kind: inspect.Type, value: Any) -> bool:
    """Whether msgspec would choose this member of a union for the JSON value."""
    match kind:
        case inspect.Metadata():
            return takes(kind.type, value)
        case inspect.UnionType():
            return any(takes(member, value) for member in kind.types)
        case inspect.LiteralType():
            return value in kind.values
        case inspect.EnumType():
            return any(value == member.value for member in kind.cls)
        case inspect.StructType(array_like=True):
            return isinstance(value, list) and (kind.tag is None or value[:1] == [kind.tag])
        case inspect.StructType(tag_field=str(tag_field)):
            return isinstance(value, dict) and value.get(tag_field, kind.tag) == kind.tag
    return type(value) in next((sent for kinds, sent in _SENT_AS if isinstance(kind, kinds)), (str,))


_SENT_AS: Sequence[tuple[Any, tuple[type, ...]]] = (
    (inspect.AnyType | inspect.RawType, (type(None), bool, int, float, Decimal, str, list, dict)),
    (inspect.NoneType, (type(None),)),
    (inspect.BoolType, (bool,)),
    (inspect.IntType, (int,)),
    (inspect.FloatType, (int, float, Decimal)),
    (inspect.DecimalType, (int, float, Decimal, str)),
    (inspect.CollectionType | inspect.TupleType | inspect.NamedTupleType, (list,)),
    (inspect.DictType | Record, (dict,)),
)


class _Converters:
    """Remembers each record type's converters, because a type can contain itself."""

    def __init__(self, exact: bool) -> None:
        self._of_record: dict[int, list[Converter]] = {}
        self._exact = exact  # Whether fractions come as `Decimal`.

    def of(self, kind: inspect.Type) -> Converter:
        match inner := bare(kind):
            case inspect.UnionType():
                members = sorted(inner.types, key=lambda member: not isinstance(bare(member), inspect.IntType))
                return partial(_one_of, [(member, self.of(member)) for member in members])
            case inspect.CollectionType():
                return partial(each, self.of(inner.item_type))
            case inspect.TupleType():
                return partial(_by_position, list(map(self.of, inner.item_types)))
            case inspect.DictType():
                return partial(_entries, self.of(inner.key_type), self.of(inner.value_type))
            case inspect.RawType():
                return lambda value: msgspec.Raw(json.dumps(value, default=float))
            case inspect.DecimalType():
                return decimal_of
            case inspect.AnyType() if self._exact:
                return lambda value: json.loads(json.dumps(value, default=float))
        if isinstance(inner, Record):
            return self._record(inner)
        return plain_converter(kind, partly=True) or unchanged

    def _record(self, kind: Record) -> Converter:
        if (converters := self._of_record.get(id(kind))) is None:
            converters = self._of_record[id(kind)] = []
            if isinstance(kind, inspect.StructType) and kind.array_like and kind.tag is not None:
                converters.append(unchanged)
            converters.extend([self.of(field.type) for field in kind.fields])
        return (
            partial(_by_position, converters)
            if takes(kind, [getattr(kind, "tag", None)])
            else partial(_by_name, kind, converters)
        )


def unchanged(value: Any) -> Any:
    return value


def _one_of(members: list[tuple[inspect.Type, Converter]], value: Any) -> Any:
    """Convert a union's value. A member that accepts it as sent wins, so `"7"` stays text in an `Id | Count`."""
    for member, read in members:
        if takes(member, value):
            return read(value)
    reasons = []
    for read in (read for _, read in members if read is not unchanged and not isinstance(value, dict | list)):
        try:
            return read(value)
        except Invalid as invalid:
            reasons.append(invalid)
    is_optional = any(takes(member, None) for member, _ in members)
    if len(reasons) == 1 and len(members) == (2 if is_optional else 1):
        raise reasons[0]
    return value  # msgspec says which kinds it expected.


def _by_position(converters: list[Converter], value: Any) -> list[Any]:
    items = each(unchanged, value)
    read = [within(index, *pair) for index, pair in enumerate(zip(converters, items, strict=False))]
    return [*read, *items[len(converters) :]]


def _entries(read_key: Converter, read_value: Converter, value: Any) -> dict[Any, Any]:
    return {_key(read_key, key): within([key], read_value, item) for key, item in _object(value).items()}


def _key(read: Converter, key: str) -> Any:
    try:
        return read(key)
    except Invalid as invalid:
        raise Invalid(f"has the key {shown(key)}, which {invalid}") from None


def _by_name(kind: Record, converters: list[Converter], value: Any) -> dict[str, Any]:
    sent = dict(_object(value))
    for field, read in zip(kind.fields, converters, strict=True):
        name = field.encode_name
        if sent.get(name) is not None or (name in sent and takes(field.type, None)):
            sent[name] = within(name, read, sent[name])
        elif field.required:
            within(name, _missing, field.type)
        else:
            sent.pop(name, None)
    return sent


def _missing(kind: inspect.Type) -> None:
    raise missing(kind)


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Invalid(f"must be an object, not {shown(value)}")
    return value
