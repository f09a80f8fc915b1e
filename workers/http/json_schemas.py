"""JSON Schemas for an application's Python types, as the API reads and writes them.

msgspec's own schemas do not fit: they describe only what msgspec decodes, and name only classes.
"""

import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from inspect import cleandoc
from itertools import count
from typing import Any, get_origin

import msgspec
from msgspec import inspect

from models.events.nested import Record
from models.events.values import bare

Schema = dict[str, Any]

NULL: Schema = {"type": "null"}
_SCALARS: dict[type, Schema] = {
    inspect.NoneType: NULL,
    inspect.BoolType: {"type": "boolean"},
    inspect.IntType: {"type": "integer"},
    inspect.FloatType: {"type": "number"},
    inspect.StrType: {"type": "string"},
    inspect.DateTimeType: {"type": "string", "format": "date-time"},
    inspect.DateType: {"type": "string", "format": "date"},
    inspect.TimeType: {"type": "string"},
    inspect.TimeDeltaType: {"type": "string", "format": "duration"},
    inspect.UUIDType: {"type": "string", "format": "uuid"},
    inspect.DecimalType: {"type": "string", "format": "decimal"},
    inspect.BytesType: {"type": "string", "contentEncoding": "base64"},
    inspect.ByteArrayType: {"type": "string", "contentEncoding": "base64"},
}
_NUMBER_LIMITS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_LIMITS = {
    "integer": _NUMBER_LIMITS,
    "number": _NUMBER_LIMITS,
    "string": {"min_length": "minLength", "max_length": "maxLength", "pattern": "pattern"},
    "array": {"min_length": "minItems", "max_length": "maxItems"},
}


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def any_of(*members: Schema) -> Schema:
    flat = [one for member in members for one in member.get("anyOf", [member])]
    distinct = [one for at, one in enumerate(flat) if one not in flat[:at]]
    return {} if {} in distinct else {"anyOf": distinct} if len(distinct) > 1 else distinct[0]


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def object_of(properties: dict[str, Schema], required: Iterable[str] | None = None) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties if required is None else required)}


def capitalised(name: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))


class Names:
    """Hands out unique names. Client generators normalise letter case and underscores, so names must differ in more."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(self._letters, taken))

    def new(self, wanted: str) -> str:
        names = (f"{wanted}{number if number > 1 else ''}" for number in count(1))
        name = next(one for one in names if self._letters(one) not in self._taken)
        self._taken.add(self._letters(name))
        return name

    @staticmethod
    def _letters(name: str) -> str:
        return capitalised(name).lower()


class Components:
    """Adds named schemas to a document. Every type that a generator turns into a class is named here, to avoid clashes.

    `sent` selects the form of a type in an event. Otherwise the type is described as stored in a row, where fields with
    defaults are always present and constraints are not checked.
    """

    def __init__(self, schemas: dict[str, Schema]) -> None:
        self._schemas, self._names = schemas, Names(schemas)
        self._made: dict[Hashable, str] = {}

    def add(self, wanted: str, schema: Schema | Callable[[str], Schema], key: Hashable = None) -> Schema:
        """Add a schema, only once for each `key`, and return a reference to it. A callable gets the final name."""
        if key is None or key not in self._made:
            plain = capitalised(wanted)
            self._made[key] = name = self._names.new(plain if plain[:1].isalpha() else f"Type{plain}")
            self._schemas[name] = schema(name) if callable(schema) else schema
            return reference(name)
        return reference(self._made[key])

    def of(self, declared: inspect.Type, place: str, *, sent: bool) -> Schema:
        """The schema of a type. `place` is the name to use if the type has none."""
        schema = self._without_constraints(kind := bare(declared), place, sent)
        limits = _LIMITS.get(schema.get("type", ""), {}) if sent else {}
        schema = schema | {word: one for name, word in limits.items() if (one := getattr(kind, name, None)) is not None}
        return schema | (getattr(declared, "extra_json_schema", None) or {})

    def _without_constraints(self, kind: inspect.Type, place: str, sent: bool) -> Schema:
        def part(inner: inspect.Type, suffix: str = "") -> Schema:
            return self.of(inner, place + suffix, sent=sent)

        match kind:
            case inspect.UnionType():
                return any_of(*map(part, kind.types))
            case inspect.CollectionType():
                return list_of(part(kind.item_type, "Item"))
            case inspect.TupleType():
                return _tuple_of([part(one, "Item") for one in kind.item_types], len(kind.item_types))
            case inspect.DictType():
                values = part(kind.value_type, "Value")
                return self.add(place, {"type": "object", "additionalProperties": values or True})
            case inspect.EnumType():
                return self.add(kind.cls.__name__, _choice([one.value for one in kind.cls]), kind.cls)
            case inspect.LiteralType():
                groups = ([one for one in kind.values if type(one) is of] for of in (str, int))
                return any_of(*(self.add(place, _choice(values)) for values in groups if values))
            case inspect.DateTimeType(tz=False):  # The format `date-time` would promise an offset.
                return {"type": "string"}
            case inspect.DecimalType() if sent:
                return any_of(_SCALARS[inspect.DecimalType], {"type": "number"})
        if isinstance(kind, Record):
            wanted = f"{'' if sent else 'Stored '}{kind.cls.__name__}"
            return self.add(wanted, lambda name: self.record(kind, name, sent=sent), (kind.cls, sent))
        return _SCALARS.get(type(kind), {})

    def record(self, kind: Record, name: str, *, sent: bool) -> Schema:
        config = getattr(get_origin(kind.cls) or kind.cls, "__struct_config__", None)  # None unless it is a struct.
        omits = sent or (config and config.omit_defaults)
        properties, required = dict[str, Schema](), list[str]()
        if isinstance(kind, inspect.StructType) and kind.tag_field and kind.tag is not None:
            properties[kind.tag_field] = {"type": _choice([kind.tag])["type"], "const": kind.tag, "default": kind.tag}
            required.append(kind.tag_field)
        for field in kind.fields:
            schema = self.of(field.type, f"{name} {field.encode_name}", sent=sent)
            properties[field.encode_name] = schema | _default(field) if sent else schema
            has_default = (field.default, field.default_factory) != (msgspec.NODEFAULT, msgspec.NODEFAULT)
            if field.required or (has_default and not omits):
                required.append(field.encode_name)
        if isinstance(kind, inspect.NamedTupleType) or getattr(kind, "array_like", False):
            return _tuple_of(list(properties.values()), len(required))
        closed = {"additionalProperties": False} if getattr(kind, "forbid_unknown_fields", False) else {}
        return object_of(properties, required) | closed | (described(kind.cls) if config else {})


def described(declared: type) -> Schema:
    text = vars(declared).get("__doc__")
    return {"description": cleandoc(text)} if text else {}


def _default(field: inspect.Field) -> Schema:
    """A field's default, if it is a scalar. Client generators refuse other defaults."""
    with suppress(TypeError):  # The field has no default.
        if isinstance(value := msgspec.json.decode(msgspec.json.encode(field.default)), str | int | float):
            return {"default": value}
    return {}


def _choice(values: list[Any]) -> Schema:
    return {"type": "string" if isinstance(values[0], str) else "integer", "enum": values}


def _tuple_of(items: list[Schema], required: int) -> Schema:
    """The schema of a tuple. `items` is for generators that do not understand `prefixItems`."""
    positions = {"prefixItems": items, "items": any_of(*items)} if items else {"items": {}}
    return {"type": "array", **positions, "minItems": required, "maxItems": len(items)}
