"""Checking the ids and times that an operator gives, before they reach a query."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

from models.errors import Invalid
from models.events.calendar import Calendar
from models.events.keys import key_from_text, user_key, user_of
from models.events.times import day_in, instant_in
from models.events.values import read_id
from tasks.db.errors import BadRequest

MAX_SERIAL = 2**63 - 1
_MONTHS = "january february march april may june july august september october november december"
_DAY_IN_WORDS = re.compile(r"(?:[a-z]{3,9},? )?([0-9]{1,2}) ([a-z]{3,9}),? ([0-9]{4})")


def checked_id(what: str, given: Any) -> str:
    try:
        return read_id(given)
    except Invalid as invalid:
        raise BadRequest(f"{what} {invalid}") from None


def key_of_user(user_id: Any) -> str:
    return user_key(checked_id("the user's id", user_id))


def key_of(user_id: Any = None, ordering_key: Any = None) -> str | None:
    """The ordering key for a user's id or for a key's text. None if neither is given."""
    if ordering_key is None:
        return None if user_id is None else key_of_user(user_id)
    if user_id is not None:
        raise BadRequest("name either a user or an ordering key, not both")
    try:
        return key_from_text(str(ordering_key))
    except Invalid as invalid:
        raise BadRequest(str(invalid)) from None


def one_key(user_id: Any, ordering_key: Any) -> str:
    if (key := key_of(user_id, ordering_key)) is None:
        raise BadRequest("name a user or an ordering key")
    return key


def named(ordering_key: str) -> str:
    """The key as a message names it: "the user 'u1'" or "the key 'deck:d1'"."""
    return f"the key {ordering_key!r}" if (user := user_of(ordering_key)) is None else f"the user {user!r}"


def checked_serial(what: str, given: Any) -> int:
    text = str(given)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= MAX_SERIAL):
        raise BadRequest(f"{what} must be a whole number, not {text[:40]!r}")
    return int(text)


def _day_in_words(text: str) -> date | None:
    """Parse a date as the console writes it: `27 Dec 2026`, `3 Sept 2026` or `Sun, 27 Dec 2026`."""
    if found := _DAY_IN_WORDS.fullmatch(" ".join(text.lower().split())):
        with suppress(ValueError):
            month = [name.startswith(found[2]) for name in _MONTHS.split()].index(True) + 1
            return date(int(found[3]), month, int(found[1]))
    return None


def time_or_day(what: str, given: Any) -> datetime | date | None:
    """Parse a time or a date. Returns None if the value is neither."""
    try:
        return (day_in(given.strip()) or _day_in_words(given) if isinstance(given, str) else None) or instant_in(given)
    except Invalid as invalid:
        raise BadRequest(f"{what} {invalid}") from None


def checked_time_or_day(what: str, given: Any) -> datetime | date:
    if found := time_or_day(what, given):
        return found
    raise BadRequest(f"{what} must be a time such as 2026-05-04T12:00:00Z or a date, not {str(given)[:40]!r}")


def checked_time(calendar: Calendar, what: str, given: Any) -> datetime:
    """Parse a time to compare with the service's own, such as arrival times.

    A bare date means the start of that day in STUDY_TIMEZONE.
    """
    if isinstance(found := checked_time_or_day(what, given), datetime):
        return found
    try:
        return calendar.start_of(found, None).astimezone(UTC)
    except OverflowError:
        raise BadRequest(f"{what} is outside the years 1 to 9999") from None
