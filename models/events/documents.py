"""A message as JSON: its size limits, its fields, and whether two messages have the same content."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cache
from itertools import accumulate
from typing import Any

import msgspec

from models.errors import Invalid
from models.events.envelope import Event, type_name
from models.events.values import read_id, shown

Document = dict[str, Any]

MAX_MESSAGE_BYTES = 2**20
TOO_LARGE = "the message is too large; the limit is 1 MB"
MAX_DEPTH = 64
_NEEDS_A_READER = "a binary format such as protobuf needs a reader in PROJECTOR_MODULES"
_CONTROL = re.compile("[\0-\x08\x0e-\x1f]")
_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)
_ID_FIELD = rb'"(?:%s)"\s*+:\s*+("(?:[^"\\]|\\.){1,1200}+"|-?[0-9]{1,200})'
_USER_KEY = re.compile(rb'"ordering[_-]?key"\s*+:\s*+"user:', re.IGNORECASE)
_ESCAPE = re.compile(rb'\\(["\\])')
_LONGEST_INTEGER = 400  # Digits. Converting more takes quadratic time, and no field can use them.


def text_of(data: bytes) -> str:
    if len(data) > MAX_MESSAGE_BYTES:
        raise Invalid(TOO_LARGE)
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        advice = "save it as UTF-8" if data.lstrip(b"\xff\xfe\0 ").startswith(b"{") else _NEEDS_A_READER
        raise Invalid(f"the message is not JSON in UTF-8 (byte {error.start + 1}); {advice}") from None
    if ("[" in text or text.find("{", 1) > 0) and _too_deep(text):
        raise Invalid(f"the message is nested too deep; the limit is {MAX_DEPTH} levels")
    return text


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", text))
    return any(depth > MAX_DEPTH for depth in depths)


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) <= _LONGEST_INTEGER else float(digits)


class _Constant(float):
    """NaN or Infinity: Python reads and writes them, but they are not JSON."""


_DECODER = json.JSONDecoder(parse_int=_integer, parse_constant=_Constant)


def _decimal(literal: str) -> Decimal | float:
    with suppress(InvalidOperation):
        return Decimal(literal)
    return float(literal)


_EXACT_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_decimal, parse_constant=_Constant)


class _FloatWithDigits(float):
    """A float that remembers its digits, for code that expects floats and may pass them on to a `Decimal` field."""

    def __init__(self, literal: str) -> None:
        self.exact = _decimal(literal)


def _digits_of(value: Any) -> Decimal | float:
    if not isinstance(value, _FloatWithDigits):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return value.exact


_KEEPING_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_FloatWithDigits, parse_constant=_Constant)
_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=_digits_of).encode


def fields_of(text: str, *, keep_digits: bool = False) -> dict[str, Any]:
    """A JSON object's non-null fields. With `keep_digits`, `encoded` writes each float with its original digits."""
    fields = as_object(_decoded(_KEEPING_DECODER if keep_digits else _DECODER, text))
    return {name: value for name, value in fields.items() if value is not None}


def exact_value_of(text: str) -> Any:
    """Parse JSON with fractions as `Decimal`, so that `encoded` gives back every digit."""
    return _decoded(_EXACT_DECODER, text)


def value_in_string(text: str) -> Any:
    """Parse JSON that came inside a JSON string. Its size and depth have not been checked yet."""
    return exact_value_of(text_of(text.encode(errors="surrogatepass")))


def as_object(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise Invalid(f"the message must be a JSON object, not {shown(document)}")
    return document


def encoded(value: Any) -> bytes:
    if isinstance(value, Event):  # msgspec would write the tag that the class has, even if it is only inherited.
        fields = {field.encode_name: getattr(value, field.name) for field in msgspec.structs.fields(value)}
        value = {"event_type": type_name(type(value))} | fields
    try:
        return _encode(dict(value) if isinstance(value, Mapping) else value)
    except UnicodeEncodeError:  # A lone surrogate can be written only as an escape.
        return json.dumps(value, default=float).encode()


def _decoded(decoder: json.JSONDecoder, text: str) -> Any:
    try:
        document = decoder.decode(text)
    except json.JSONDecodeError as error:
        advice = f"; {_NEEDS_A_READER}" if error.pos < 8 and _CONTROL.search(text, 0, 200) else ""
        raise Invalid(f"the message is not valid JSON: {error.msg} (character {error.pos + 1}){advice}") from None
    if "NaN" in text or "Infinity" in text:
        for name, value in document.items() if isinstance(document, dict) else [("the message", document)]:
            if _holds_constant(value):
                raise Invalid(f"{shown(name)} holds a number that is not finite, which is not valid JSON")
    return document


def _holds_constant(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_constant, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Constant)


def users_named(data: bytes, spellings: Iterable[str] = ()) -> list[str]:
    """Every `user_id` that can be found in a message, even if it is not valid JSON.

    `spellings` are other names of that field, without `_` and `-`.
    """
    users, field = set(), _user_field(*spellings)
    in_strings = _ESCAPE.sub(rb"\1", data) if b'\\"' in data else b""
    texts = (_USER_KEY.sub(b'"user_id":"', one) for one in (data, in_strings))
    for literal in (literal for text in texts for literal in field.findall(text)):
        with suppress(ValueError):
            users.add(read_id(json.loads(literal)))
    return sorted(users)


@cache
def _user_field(*spellings: str) -> re.Pattern[bytes]:
    names = ("[_-]?".join(map(re.escape, name)) for name in ("userid", "intouserid", *spellings))
    return re.compile(_ID_FIELD % "|".join(names).encode(), re.IGNORECASE)


def _exact(literal: str) -> tuple[Decimal | str]:
    """A number for comparing. The tuple keeps it apart from a boolean, since Python has `True == 1`."""
    try:
        return (Decimal(literal),)
    except InvalidOperation:
        return (literal,)


def content_in(text: str) -> dict[str, Any]:
    """An event as a JSON value, apart from its type and `occurred_at`."""
    fields = json.loads(text, parse_int=_exact, parse_float=_exact)
    return {
        name: value for name, value in fields.items() if value is not None and name not in ("event_type", "occurred_at")
    }
