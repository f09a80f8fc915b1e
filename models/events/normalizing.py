"""Finishing a value that msgspec has decoded: converting its times to UTC, and checking its decimals.

A `stored` value is never refused here, because an earlier release may have accepted it.
"""

from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec import Struct, inspect
from msgspec.structs import force_setattr

from models.errors import Invalid
from models.events.nested import Record, parts_of, unchanged
from models.events.values import NO_OFFSET, Converter, bare, extra_of, within

DECIMAL_DIGITS = 100  # On each side of the point.
MONEY_DIGITS, MONEY_PLACES = 18, 9  # Together they are within the 28 digits that Python computes with.
_SMALLEST_MONEY = Decimal(10) ** -MONEY_PLACES


def normalizer(annotation: Any, *, stored: bool) -> Converter | None:
    """None if the type holds no time or decimal. The converter changes structs in place, so pass it new values."""
    return _Normalizers(stored).of(inspect.type_info(annotation))


def in_utc(value: Any, stored: bool = True) -> Any:
    if not isinstance(value, datetime) or value.tzinfo is UTC:
        return value
    if value.tzinfo is None:
        if stored:
            return value.replace(tzinfo=UTC)
        raise Invalid(NO_OFFSET)
    try:
        return value.astimezone(UTC)
    except OverflowError:  # The first or last time that a sender can write, which stands for "never".
        return datetime.min.replace(tzinfo=UTC) if value.year == 1 else datetime.max.replace(tzinfo=UTC)


def _checked_decimal(is_money: bool, value: Any) -> Any:
    if not isinstance(value, Decimal):
        return value
    if not value.is_finite():
        raise Invalid("is not a finite number")
    if value.adjusted() >= (digits := MONEY_DIGITS if is_money else DECIMAL_DIGITS):
        raise Invalid(f"is too large; the limit is {digits} digits before the point")
    if int(value.as_tuple().exponent) < -DECIMAL_DIGITS or (is_money and value != value.quantize(_SMALLEST_MONEY)):
        raise Invalid(f"has more than {MONEY_PLACES if is_money else DECIMAL_DIGITS} digits after the point")
    return value


def _comparable_decimal(value: Any) -> Any:
    """Replace a signaling NaN, on which even `==` raises. The engine compares rows outside any fold."""
    return Decimal("NaN") if isinstance(value, Decimal) and value.is_snan() else value


def _is_time_or_decimal(kind: inspect.Type) -> bool:
    return isinstance(kind, inspect.DecimalType) or (isinstance(kind, inspect.DateTimeType) and kind.tz is not False)


class _Normalizers:
    """Each converter ignores values of other types, since those belong to another member of a union."""

    def __init__(self, stored: bool) -> None:
        self._stored = stored
        self._of_record: dict[int, list[tuple[inspect.Field, Converter]]] = {}  # A type can contain itself.

    def of(self, kind: inspect.Type) -> Converter | None:
        if not any(map(_is_time_or_decimal, parts_of(kind))):
            return None
        match inner := bare(kind):
            case inspect.DateTimeType():
                return in_utc if self._stored else partial(in_utc, stored=False)
            case inspect.DecimalType():
                return _comparable_decimal if self._stored else partial(_checked_decimal, "money" in extra_of(kind))
            case inspect.UnionType():
                members = list(filter(None, map(self.of, inner.types)))
                return members[0] if len(members) == 1 else partial(_each_member, members)
            case inspect.CollectionType():
                return partial(_items, self.of(inner.item_type) or unchanged)
            case inspect.TupleType():
                return partial(_by_position, [self.of(item) or unchanged for item in inner.item_types])
            case inspect.DictType():
                return partial(_entries, self.of(inner.key_type) or unchanged, self.of(inner.value_type) or unchanged)
        assert isinstance(inner, Record)
        if (fields := self._of_record.get(id(inner))) is None:
            fields = self._of_record[id(inner)] = []
            fields += [(field, convert) for field in inner.fields if (convert := self.of(field.type))]
        if isinstance(inner, inspect.TypedDictType):
            return partial(_named_entries, fields)
        return partial(_attributes, getattr(inner.cls, "__origin__", inner.cls), fields)


def _each_member(members: list[Converter], value: Any) -> Any:
    for convert in members:
        value = convert(value)
    return value


def _items(convert: Converter, value: Any) -> Any:
    if type(value) not in (list, tuple, set, frozenset):
        return value
    return type(value)(within(index, convert, item) for index, item in enumerate(value))


def _by_position(converters: list[Converter], value: Any) -> Any:
    if type(value) is not tuple or len(value) != len(converters):
        return value
    return tuple(within(index, converters[index], item) for index, item in enumerate(value))


def _entries(of_key: Converter, of_value: Converter, value: Any) -> Any:
    if type(value) is not dict:
        return value
    return {within([str(key)], of_key, key): within([str(key)], of_value, item) for key, item in value.items()}


def _named_entries(fields: list[tuple[inspect.Field, Converter]], value: Any) -> Any:
    if type(value) is not dict:
        return value
    return value | {
        one.name: within(one.name, convert, value[one.name]) for one, convert in fields if one.name in value
    }


def _attributes(cls: type, fields: list[tuple[inspect.Field, Converter]], value: Any) -> Any:
    for field, convert in fields if type(value) is cls else ():
        if (new := within(field.encode_name, convert, old := getattr(value, field.name))) is old:
            continue
        if isinstance(value, tuple):
            value = value._replace(**{field.name: new})  # type: ignore[attr-defined]
        else:
            (force_setattr if isinstance(value, Struct) else object.__setattr__)(value, field.name, new)
    return value
