"""Times and zones as publishers write them, turned into the plain form."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from email.utils import parsedate_to_datetime
from typing import Any

from tzlocal.windows_tz import win_tz

from models.errors import Invalid
from models.events.calendar import IANA_ZONES
from models.events.envelope import EPOCH
from models.events.values import NO_OFFSET, shown

_LONGEST_TEXT = 120
_EPOCH_TEXT = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
_COMPACT_DATE = re.compile(r"(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
_MICROSECONDS_BELOW = ((10**11, 10**6), (10**14, 10**3), (10**17, 1))  # An epoch number's size gives its unit.
# Java puts a zone in brackets after the offset, and Go an abbreviation and a reading of its monotonic clock.
_AFTER_OFFSET = re.compile(r"(\[[^\]]*\])+$|(?<= [+-][0-9]{4}) [A-Za-z0-9+-]{1,6}( m=[+-][0-9.]+)?$")
_OFFSET = re.compile(r" ?(?:UTC|GMT|Z)$| (?:UTC|GMT)?(?=[+-][0-9:]+$)", re.IGNORECASE)
_ABBREVIATION = re.compile(r":[0-9.,]+ ?(?!UTC|GMT|[AP]M)([A-Z]{2,5})\b")
_WORDY_WITH_OFFSET = re.compile(r"[A-Za-z]{3}\b.* [0-9]{1,2}:[0-9:]+ (UTC|GMT|[+-][0-9]{4})( [0-9]{4})?$")
_JAVA_OFFSET = re.compile(r" GMT([+-][0-9]{2}):?([0-9]{2})")
_FIXED_OFFSET = re.compile(r"(?:utc|gmt|ut)? ?([+-])([0-9]{1,2})(?::?([0-9]{2}))?(?::00)?")
_ZONES = {
    **{name.lower(): zone for name, zone in win_tz.items()},
    **{name.lower(): name for name in IANA_ZONES},
    "z": "UTC",
}


def instant_in(value: Any) -> datetime | None:
    """Parse a time in any known form, or return None. Raises `Invalid` if the time is ambiguous."""
    try:
        instant = _of_object(value) if isinstance(value, dict) else _of_scalar(value)
        if instant and instant.tzinfo is None:
            raise Invalid(NO_OFFSET)
        return instant and instant.astimezone(UTC)
    except OverflowError:
        raise Invalid("is outside the years 1 to 9999") from None


def day_in(value: Any) -> date | None:
    with suppress(ValueError):
        return date.fromisoformat(value) if isinstance(value, str) and value[4:5] == "-" else None
    return None


def is_year_one(value: Any) -> bool:
    """Go and .NET write a time that was never set as the start of year 1, with or without an offset."""
    if isinstance(value, str) and value.startswith(("0001-", "0000-12-31")):
        return True
    with suppress(Invalid):
        return (instant := instant_in(value)) is not None and instant.year == 1
    return False


def _of_object(value: dict[str, Any]) -> datetime | None:
    """MongoDB's extended JSON, or protobuf's Timestamp."""
    if value.keys() == {"$date"}:
        inner = value["$date"]
        milliseconds = _number(inner.get("$numberLong") if isinstance(inner, dict) else inner)
        return _of_scalar(inner) if milliseconds is None else _after_epoch(milliseconds * 1000)
    parts = {name.lower(): _number(part) for name, part in value.items()}
    seconds, nanos = parts.pop("seconds", None), parts.pop("nanos", Decimal(0))
    if parts or seconds is None or nanos is None or not 0 <= nanos < 10**9:
        return None
    return _after_epoch(seconds * 10**6 + nanos // 1000)


def _of_scalar(value: Any) -> datetime | None:
    if isinstance(value, str) and _COMPACT_DATE.fullmatch(value):
        raise Invalid(f"is {shown(value)}, which could be a date or seconds since 1970; write it with hyphens")
    if (number := _number(value)) is not None:
        for bound, microseconds in _MICROSECONDS_BELOW:
            if abs(number) < bound:
                return _after_epoch(number * microseconds)
        raise Invalid("is too large for seconds, milliseconds or microseconds since 1970")
    return _of_text(value.strip()) if isinstance(value, str) and len(value) <= _LONGEST_TEXT else None


def _number(value: Any) -> Decimal | None:
    if type(value) in (int, Decimal, str) and _EPOCH_TEXT.fullmatch(text := str(value)):
        return Decimal(text)
    return None


def _after_epoch(microseconds: Decimal) -> datetime:
    return EPOCH + timedelta(microseconds=int(microseconds))


def _of_text(text: str) -> datetime | None:
    iso = _OFFSET.sub(lambda found: "Z" if found.end() == len(found.string) else "", _AFTER_OFFSET.sub("", text))
    with suppress(ValueError):
        return datetime.fromisoformat(iso)
    if _WORDY_WITH_OFFSET.search(wordy := _JAVA_OFFSET.sub(r" \1\2", text)):  # RFC 2822, and Java's Date.
        with suppress(ValueError):
            return parsedate_to_datetime(wordy.replace(" -0000", " +0000"))
    if found := _ABBREVIATION.search(text):
        raise Invalid(f"names its zone as {found[1]}, and abbreviations are ambiguous; write an offset such as +09:00")
    return None


def zone_in(text: str) -> str | None:
    """The zone's name, or None if the text is in no known form."""
    if zone := _ZONES.get(lower := text.strip().lower()):
        return zone
    if not (found := _FIXED_OFFSET.fullmatch(lower)):
        return None
    sign, hours, minutes = found[1], int(found[2]), int(found[3] or 0)
    if minutes:
        return f"{sign}{hours:02}:{minutes:02}"
    return _ZONES.get(f"etc/gmt{'-' if sign == '+' else '+'}{hours}") if hours else "UTC"  # IANA reverses the sign.
