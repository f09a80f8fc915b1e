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
from models.events.spelling import extra_of
from models.events.times import instant_in
from models.events.values import bare, located, shown

# A row's attributes. They stay with it through Pub/Sub, the quarantine and a reread.
ROW = "projections_csv"  # The separator between its cells.
FAULT = "projections_csv_fault"  # Why it must be rejected.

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
    """A row's fields as JSON would have them. A cell in no known form stays, for the codec to reject."""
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


def with_cure(reason: str) -> str:
    """A row's rejection, with what to do about it in a CSV file."""
    if not (missing := _MISSING.fullmatch(reason)):
        return f'{reason}; write it as JSON, such as ["a", "b"]' if _NOT_NESTED.fullmatch(reason) else reason
    if (name := missing[1]) == "event_id":
        return "event_id is missing; add a column with an id for each row, or a reader that makes one from its cells"
    return f"{name} is missing; fill in a column of that name, or give every row one with --set {name}=VALUE"


@cache
def _of_digits(declared: Fields) -> dict[str, type]:
    """What `_value` makes of a whole number, for the fields in which that is always the same."""
    found: dict[str, type] = {}
    for name, kind in declared.kinds.items():
        kinds = {type(bare(member)) for member in _members(kind)} - {inspect.NoneType}
        if kinds in ({inspect.IntType}, {inspect.StrType}):
            found[name] = type(_value(kind, name, "1", ","))
    return found


def _members(declared: inspect.Type) -> tuple[inspect.Type, ...]:
    return union.types if isinstance(union := bare(declared), inspect.UnionType) else (declared,)


def _value(declared: inspect.Type, name: str, text: str, separator: str) -> Any:
    for member in (members := _members(declared)):
        extra = {**extra_of(declared), **extra_of(member)}
        is_id = "id" in extra or (isinstance(member, inspect.AnyType) and name in ("user_id", "item_id"))
        if is_id and _ID_AS_FLOAT.fullmatch(text):
            raise Invalid(f"is {shown(text)}, an id that was saved as a number; export that column as text")
        if isinstance(bare(member), inspect.DateTimeType) and _NOT_SINCE_1970.fullmatch(text):
            raise Invalid(f"is {shown(text)}, a time that was saved as a number; write it like 2026-05-04T12:00:00Z")
        if bare(member) == _INSTANT and _DUMPED_TIME.fullmatch(text) and (instant := instant_in(text)):
            return instant.isoformat()  # So that a dump's rows take the quick way.
        if isinstance(bare(member), inspect.DecimalType) and _FRACTION.fullmatch(text):
            return str(_number(text, separator))
        if "names" in extra and _WHOLE.fullmatch(text):
            return int(text)
    if takes(declared, text):
        return text
    found = (_as_kind(bare(member), name, text, separator) for member in members)
    return next((value for value in found if value is not None), text)


def _as_kind(kind: inspect.Type, name: str, text: str, separator: str) -> Any:
    """None if the text is no value of this kind."""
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
    """Spreadsheets separate cells with semicolons where the comma is the decimal mark, and the point groups digits."""
    if _WHOLE.fullmatch(text):
        return int(text)
    if (mark := _MAY_BE_THOUSANDS.fullmatch(text)) and (mark[1] == "," or separator == ";"):
        cure = "save the file with commas between cells, decimal points and no thousands separators"
        raise Invalid(f"is {shown(text)}, in which {shown(mark[1])} may mark decimals or thousands; {cure}")
    return Decimal(text.replace(",", ".")) if _FRACTION.fullmatch(text) else None


def _array_items(text: str) -> list[str | None]:
    """Of an array with one dimension, as PostgreSQL writes it: `{a,"b c",NULL}`."""
    items = _ARRAY_ITEM.findall(text, 1)
    return [None if plain == "NULL" else plain or re.sub(r"(?s)\\(.)", r"\1", quoted) for quoted, plain in items]
