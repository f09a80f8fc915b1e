"""Ids as an operator gives them, checked before they reach a query."""

from typing import Any

from models.errors import Invalid
from models.event import Id
from models.fields import reader
from models.keys import user_key
from tasks.errors import Problem

MAX_SERIAL = 2**63 - 1
_read_id = reader(Id)


def checked_id(what: str, given: Any) -> str:
    try:
        return str(_read_id(given))
    except Invalid as invalid:
        raise Problem(f"{what} {invalid}") from None


def key_of_user(user_id: Any) -> str:
    return user_key(checked_id("the user's id", user_id))


def checked_serial(what: str, given: Any) -> int:
    text = str(given)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= MAX_SERIAL):
        raise Problem(f"{what} must be a whole number, not {text[:40]!a}")
    return int(text)
