"""Converts between `timedelta` and the text of PostgreSQL's `interval`."""

import re
from datetime import timedelta

import msgspec

_PRINTED = re.compile(r"(?=.)(?:([+-]?[0-9]+) days? ?)?(?:([+-]?)([0-9]+):([0-9]{2}):([0-9]{2})(?:\.([0-9]{1,6}))?)?")


def interval_text(span: timedelta) -> str:
    """Format an interval for PostgreSQL, which cannot read the minus sign of ISO 8601."""
    sign, size = "-" if span.days < 0 else "", abs(span)
    return f"{sign}{size.days} days {sign}{size.seconds}.{size.microseconds:06} seconds"


def interval_in(text: str) -> timedelta:
    """Parse PostgreSQL's format or ISO 8601. Raises `ValueError` for anything else, such as months."""
    if not (found := _PRINTED.fullmatch(text)):
        return msgspec.convert(text, timedelta)
    days, sign, hours, minutes, seconds, fraction = found.groups("0")
    clock = timedelta(0, int(hours) * 3600 + int(minutes) * 60 + int(seconds), int(fraction.ljust(6, "0")))
    return timedelta(int(days)) + (-clock if sign == "-" else clock)
