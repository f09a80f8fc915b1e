"""Rows of a CSV file. Every cell is text, so only the declared kind of its field can say what it means."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

from msgspec import inspect

from models.errors import Invalid
from models.events.documents import value_in_string
from models.events.names import Fields
from models.events.nested import takes
from models.events.times import instant_in
from models.events.values import bare, extra_of, located, members_of, shown

# The attributes of a row's message. They survive Pub/Sub, the quarantine and a reread.
ROW = "projections_csv"  # Marks a CSV row, and holds its separator.
FAULT = "projections_csv_fault"  # Why the row must be rejected.

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_DUMPED_TIME = re.compile(r"[12][0-9-]{9} [0-9:.]{8,15}[+-][0-9]{2}")  # As PostgreSQL writes it.
_MAY_BE_NO_TEXT = re.compile(rf"[\[{{]|(?:[0-9.,e+-]++|{'|'.join(_TRUTH)}|{_DUMPED_TIME.pattern})\Z", re.IGNORECASE)
_ARRAY_ITEM = re.compile(r' *+(?:"((?:[^"\\]|\\.)*+)"|([^,"\\{}]++))(?:,|\}\Z)', re.DOTALL)
_ARRAY = re.compile(rf"\{{(?:\}}|(?:{_ARRAY_ITEM.pattern})++(?<=\}}))", re.DOTALL)
_INSTANT = inspect.DateTimeType(tz=True)
_WHOLE = re.compile(r"[+-]?[0-9]{1,30}")
_FRACTION = re.compile(r"[+-]?[0-9]{1,100}(?:[.,][0-9]{1,100})?(?:[eE][+-]?[0-9]{1,3})?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_ID_AS_FLOAT = re.compile(r"[0-9]+[.,]0+|[0-9](?:[.,][0-9]+)?[eE]\+[0-9]+")
_NOT_SINCE_1970 = re.compile(r"[0-9]{1,6}(?:[.,][0-9]+)?|(?:19|20)[0-9]{10}(?:[0-9]{2})?|[0-9.,]+[eE]\+?[0-9]+")
_MISSING = re.compile(r"(\w+) is missing(?:; protobuf's .*)?")
_NOT_NESTED = re.compile(r'\w+ must be (?:a list|an object), not ".*')


def typed(declared: Fields, sent: dict[str, Any], attributes: Mapping[str, str] | None) -> dict[str, Any]:
    """Convert a row's cells to JSON values. An unrecognised cell stays text, for the codec to reject."""
    if not attributes or (separator := attributes.get(ROW)) is None:
        return sent
    fields, of_digits = dict(sent), _of_digits(declared)
    for name, value in sent.items():
        if not isinstance(value, str) or name not in declared.kinds:
            continue
        if name in of_digits and _WHOLE.fullmatch(value):
            fields[name] = of_digits[name](value)
        elif _MAY_BE_NO_TEXT.match(value):
            try:
                fields[name] = _value(declared.kinds[name], name, value, separator)
            except Invalid as invalid:
                raise located(name, invalid) from None
    return fields


def with_csv_advice(reason: str) -> str:
    """Extend a row's rejection reason with how to fix it in a CSV file."""
    if not (missing := _MISSING.fullmatch(reason)):
        return f'{reason}; write it as JSON, such as ["a", "b"]' if _NOT_NESTED.fullmatch(reason) else reason
    if (name := missing[1]) == "event_id":
        return "event_id is missing; add a column with an id for each row, or a reader that makes one from its cells"
    return f"{name} is missing; fill in a column of that name, or give every row one with --set {name}=VALUE"


@cache
def _of_digits(declared: Fields) -> dict[str, type]:
    """For each field that is only text or only an integer, the type that a cell of digits becomes."""
    found: dict[str, type] = {}
    for name, kind in declared.kinds.items():
        kinds = {type(bare(member)) for member in members_of(kind)} - {inspect.NoneType}
        if kinds in ({inspect.IntType}, {inspect.StrType}):
            found[name] = type(_value(kind, name, "1", ","))
    return found


def _value(declared: inspect.Type, name: str, text: str, separator: str) -> Any:
    for member in (members := members_of(declared)):
        extra = {**extra_of(declared), **extra_of(member)}
        is_id = "id" in extra or (isinstance(member, inspect.AnyType) and name in ("user_id", "item_id"))
        if is_id and _ID_AS_FLOAT.fullmatch(text):
            raise Invalid(f"is {shown(text)}, an id that was saved as a number; export that column as text")
        if isinstance(bare(member), inspect.DateTimeType) and _NOT_SINCE_1970.fullmatch(text):
            raise Invalid(f"is {shown(text)}, a time that was saved as a number; write it like 2026-05-04T12:00:00Z")
        if bare(member) == _INSTANT and _DUMPED_TIME.fullmatch(text) and (instant := instant_in(text)):
            return instant.isoformat()  # This keeps a dump's rows on the parser's fast path.
        if isinstance(bare(member), inspect.DecimalType) and _FRACTION.fullmatch(text):
            return str(_number(text, separator))
        if "names" in extra and _WHOLE.fullmatch(text):
            return int(text)
    if takes(declared, text):
        return text
    found = (_as_kind(bare(member), name, text, separator) for member in members)
    return next((value for value in found if value is not None), text)


def _as_kind(kind: inspect.Type, name: str, text: str, separator: str) -> Any:
    """Convert a cell to this kind, or return None if it is not such a value."""
    match kind:
        case inspect.BoolType():
            return _TRUTH.get(text.lower())
        case inspect.IntType() | inspect.FloatType():
            return _number(text, separator)
        case inspect.EnumType() | inspect.LiteralType():
            return int(text) if _WHOLE.fullmatch(text) and takes(kind, int(text)) else None
        case inspect.CollectionType() if _ARRAY.fullmatch(text):
            return [None if one is None else _value(kind.item_type, name, one, ",") for one in _array_items(text)]
    if text.startswith(("[", "{")):
        with suppress(Invalid):
            return value if takes(kind, value := value_in_string(text)) else None
    return None


def _number(text: str, separator: str) -> int | Decimal | None:
    """Parse a number. In a file with semicolons, a point may group thousands, so `1.234` is ambiguous."""
    if _WHOLE.fullmatch(text):
        return int(text)
    if (mark := _MAY_BE_THOUSANDS.fullmatch(text)) and (mark[1] == "," or separator == ";"):
        advice = "save the file with commas between cells, decimal points and no thousands separators"
        raise Invalid(f"is {shown(text)}, in which {shown(mark[1])} may mark decimals or thousands; {advice}")
    return Decimal(text.replace(",", ".")) if _FRACTION.fullmatch(text) else None


def _array_items(text: str) -> list[str | None]:
    """The items of a one-dimensional PostgreSQL array, such as `{a,"b c",NULL}`."""
    items = _ARRAY_ITEM.findall(text, 1)
    return [None if plain == "NULL" else plain or re.sub(r"(?s)\\(.)", r"\1", quoted) for quoted, plain in items]
