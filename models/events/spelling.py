"""Rewriting an event's values, nested ones too, from the forms that publishers use into the plain form.

A value that is already plain is unchanged. So is an unrecognised value, which the codec then rejects with a reason.
"""

from collections.abc import Collection
from contextlib import suppress
from datetime import UTC
from decimal import Decimal, InvalidOperation
from functools import lru_cache, partial
from typing import Any

from msgspec import inspect

from models.errors import Invalid
from models.events import notices, times
from models.events.calendar import ZONE_NAMES, Calendar
from models.events.envelope import MAX_NUMBER
from models.events.names import EventFields, Fields, folded
from models.events.nested import Record, takes
from models.events.notices import Notice
from models.events.values import bare, extra_of, instant_of, located, within

_LONGEST_NAME = 200


class Respelling:
    """Rewrites one event, and collects its notices."""

    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self._zone: str | None = None
        self.notices: list[Notice] = []

    def event(self, declared: EventFields, sent: dict[str, Any], only: Collection[str]) -> dict[str, Any]:
        plain = dict(sent)
        if isinstance(zone := sent.get(name := declared.envelope["timezone"]), str):
            if zone.strip().lower() in ("", "etc/unknown"):
                self.notices.append(notices.left_out(name, "empty or Etc/Unknown"))
                del plain[name]
            elif (meant := zone if zone in ZONE_NAMES else times.zone_in(zone)) in ZONE_NAMES:
                plain[name] = self._zone = meant
        for name in [name for name in only if plain.get(name) is not None]:
            try:
                self._field(declared, plain, name)
            except Invalid as invalid:
                raise located(name, invalid) from None
        return plain

    def _field(self, declared: Fields, values: dict[str, Any], name: str) -> None:
        kind, value = declared.kinds[name], values[name]
        if name not in declared.required and (what := _why_left_out(member_for(kind, value), value)):
            self.notices.append(notices.left_out(name, what))
            del values[name]
        else:
            values[name] = self._value(kind, name, value)

    def _value(self, declared: inspect.Type, name: str, value: Any) -> Any:
        kind = member_for(declared, value)
        match (inner := bare(kind)), value:
            case inspect.DateTimeType(tz=True), _:
                return self._time(value, takes_days="day" in extra_of(kind))
            case inspect.CollectionType(item_type=item), list():
                return [within(at, partial(self._value, item, name), one) for at, one in enumerate(value)]
            case inspect.TupleType(item_types=items), list() if len(items) == len(value):
                return [within(at, partial(self._value, items[at], name), one) for at, one in enumerate(value)]
            case inspect.DictType(value_type=item), dict():
                return {key: within([key], partial(self._value, item, name), one) for key, one in value.items()}
            case _, dict() if isinstance(inner, Record):
                return self._record(Fields(inner.fields), value)
            case inspect.StrType(), int() | Decimal() if names := extra_of(kind).get("names"):
                self.notices.append(notices.number_for_name(name, names))
            case inspect.IntType(), Decimal() | str() if "rounded" in extra_of(kind):
                return _rounded(value)
            case _, str():
                return _named(kind, name, value)
        return value

    def _record(self, declared: Fields, sent: dict[str, Any]) -> dict[str, Any]:
        plain = declared.gathered([sent], overruled := set[str]())
        self.notices += map(notices.overruled, sorted(overruled))
        for name in [name for name in declared.kinds if plain.get(name) is not None]:
            within(name, partial(self._field, declared, plain), name)
        return plain

    def _time(self, value: Any, *, takes_days: bool) -> Any:
        with suppress(Invalid):
            instant_of(value)
            return value
        if takes_days and (day := times.day_in(value)) and 1 < day.year < 9999:
            return self._calendar.start_of(day, self._zone).astimezone(UTC).isoformat()
        return instant.isoformat() if (instant := times.instant_in(value)) else value


def is_a_time(kind: inspect.Type, value: Any) -> bool:
    """Whether respelling would convert the value to a time, rather than ignore or drop it."""
    return bare(member_for(kind, value)) == inspect.DateTimeType(tz=True) and not times.is_year_one(value)


def member_for(kind: inspect.Type, value: Any) -> inspect.Type:
    """The member of a union that applies to this value. Any other type is returned as it is."""
    if not isinstance(union := bare(kind), inspect.UnionType):
        return kind
    members = [one for one in union.types if not isinstance(one, inspect.NoneType)]
    member = next((one for one in members if len(members) == 1 or takes(one, value)), inspect.AnyType())
    return inspect.Metadata(bare(member), extra={**extra_of(kind), **extra_of(member)})


def _why_left_out(kind: inspect.Type, value: Any) -> str | None:
    if value == "" and "id" in extra_of(kind):
        return "empty"
    return "in year 1" if bare(kind) == inspect.DateTimeType(tz=True) and times.is_year_one(value) else None


def _rounded(value: Decimal | str) -> Any:
    with suppress(InvalidOperation):
        if "." in str(value) and 0 <= (number := Decimal(value)) <= MAX_NUMBER and number != round(number):
            return round(number)
    return value


def _named(kind: inspect.Type, field: str, value: str) -> Any:
    match inner := bare(kind):
        case inspect.EnumType() if not takes(inner, value):
            by_name = {name: one.value for one in inner.cls for name in (one.name, one.value) if isinstance(name, str)}
            return by_name.get(_name_meant(value, tuple(by_name), field, inner.cls.__name__), value)
        case inspect.LiteralType() if not takes(inner, value):
            return _name_meant(value, tuple(one for one in inner.values if isinstance(one, str)), field)
    return plain_name(value, names, field) if (names := extra_of(kind).get("names")) else value


def plain_name(value: str, names: tuple[str, ...], field: str) -> str:
    """The plain spelling of a `named_numbers` or `known_names` value. Case and underscores are already plain."""
    return _plain_name(value, names, field) if len(value) <= _LONGEST_NAME else value


@lru_cache(maxsize=1024)
def _plain_name(value: str, names: tuple[str, ...], field: str) -> str:
    meant = _name_meant(value, names, field)
    return value if value.replace("_", "").lower() == folded(meant) else meant


def _name_meant(value: str, names: tuple[str, ...], *prefixes: str) -> str:
    """Match a name, allowing the enum-name prefix that protobuf adds. Any other prefix could be `NOT_`."""
    for prefix in ("", *map(folded, prefixes)):
        if meant := next((name for name in names if prefix + folded(name) == folded(value)), None):
            return meant
    return value
