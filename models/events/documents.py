"""A message as JSON: its limits, its fields, and when two say the same."""

import json
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import accumulate
from typing import Any

from models.errors import Invalid
from models.event import Id
from models.fields import reader, shown

MAX_MESSAGE_BYTES = 2**20
MAX_DEPTH = 64
_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)
_USER_ID = re.compile(rb'"user_id"\s*+:\s*+("(?:[^"\\]|\\.){1,1200}+"|-?[0-9]{1,200})')
_read_id = reader(Id)
_LONGEST_INTEGER = 400  # Digits. Converting more takes quadratic time, and no field can use them.


def text_of(data: bytes) -> str:
    if len(data) > MAX_MESSAGE_BYTES:
        raise Invalid("the message is too large; the limit is 1 MB")
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise Invalid(f"the message is not JSON in UTF-8 (byte {error.start + 1}); save it as UTF-8") from None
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


def fields_of(text: str) -> dict[str, Any]:
    """The fields of a JSON object, without those that are null."""
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise Invalid(f"the message is not valid JSON: {error.msg} (character {error.pos + 1})") from None
    if not isinstance(document, dict):
        raise Invalid(f"the message must be a JSON object, not {shown(document)}")
    if "NaN" in text or "Infinity" in text:
        for name, value in document.items():
            if _holds_constant(value):
                raise Invalid(f"{shown(name)} holds a number that is not finite, which is not valid JSON")
    return {name: value for name, value in document.items() if value is not None}


def _holds_constant(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_constant, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Constant)


def users_named(data: bytes) -> list[str]:
    """Every `user_id` that can be made out in a message, however broken the rest of it is."""
    users = set()
    for literal in _USER_ID.findall(data):
        with suppress(ValueError):
            users.add(_read_id(json.loads(literal)))
    return sorted(users)


def _exact(literal: str) -> tuple[Decimal | str]:
    """Wrapped, because Python has `True == 1` and JSON does not."""
    try:
        return (Decimal(literal),)
    except InvalidOperation:
        return (literal,)


def same_content(one: str, other: str) -> bool:
    """Whether two valid messages of one type are equal as JSON values, wherever each carried its type."""
    return one == other or _content(one) == _content(other)


def _content(text: str) -> dict[str, Any]:
    fields = json.loads(text, parse_int=_exact, parse_float=_exact)
    return {name: value for name, value in fields.items() if value is not None and name != "event_type"}
