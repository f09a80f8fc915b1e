"""Study days: what date an instant counts for."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache
from importlib.resources import files
from itertools import pairwise
from zoneinfo import ZoneInfo

# Zones come from the tzdata package, never from the machine, so that every worker of a release agrees.
IANA_ZONES = frozenset(files("tzdata").joinpath("zones").read_text(encoding="ascii").split())
# IANA names the fixed offsets that are whole hours, such as Etc/GMT-9. These are the others that are in use.
_FIXED_ZONES = frozenset(
    f"{sign}{hour:02}:{minute}"
    for sign, hours in (("-", 12), ("+", 14))
    for hour in range(hours)
    for minute in (15, 30, 45)
)
ZONE_NAMES = IANA_ZONES | _FIXED_ZONES
_ONE_DAY = timedelta(days=1)
_SHORTEST_PERIOD = 7 * 86_400  # Seconds. No zone keeps an offset for less than a week.


@cache
def zone_named(name: str) -> tzinfo:
    if name in _FIXED_ZONES:
        return datetime.strptime(name, "%z").tzinfo or UTC
    with files("tzdata.zoneinfo").joinpath(name).open("rb") as rules:
        return ZoneInfo.from_file(rules, key=name)


@dataclass(frozen=True, slots=True)
class Calendar:
    """Turns instants into study days. A fold, a derived table or a notify gets it by taking a `Calendar` parameter.

    Pass `event.timezone` to its methods. Where that is `None`, they use the calendar's own time zone.

    Args:
        timezone: The setting `STUDY_TIMEZONE`.
        day_starts_at: The setting `DAY_STARTS_AT`, which is the local hour at which a study day begins.
    """

    timezone: str = "UTC"
    day_starts_at: int = 0

    def wall_clock(self, instant: datetime, timezone: str | None) -> datetime:
        """The local time of `instant` in `timezone`."""
        return instant.astimezone(zone_named(timezone or self.timezone))

    def study_day(self, instant: datetime, timezone: str | None) -> date:
        """The study day that `instant` belongs to in `timezone`."""
        local = self.wall_clock(instant, timezone)
        return local.date() if local.hour >= self.day_starts_at else local.date() - _ONE_DAY

    def study_week(self, instant: datetime, timezone: str | None) -> date:
        """The Monday of the week of the study day that `instant` belongs to in `timezone`."""
        return (day := self.study_day(instant, timezone)) - timedelta(days=day.weekday())

    def start_of(self, day: date, timezone: str | None) -> datetime:
        """The instant at which the study day `day` begins in `timezone`."""
        return datetime.combine(day, time(self.day_starts_at), zone_named(timezone or self.timezone))

    def __str__(self) -> str:
        return f"STUDY_TIMEZONE={self.timezone} DAY_STARTS_AT={self.day_starts_at}"


def offset_periods(name: str, start: datetime, end: datetime) -> Iterator[tuple[datetime | None, timedelta]]:
    """A zone's offset at `start`, then each instant up to `end` at which it changes, with the new offset."""
    zone = zone_named(name)

    def offset(second: int) -> timedelta:
        return datetime.fromtimestamp(second, zone).utcoffset() or timedelta()

    weeks = range(int(start.timestamp()), int(end.timestamp()), _SHORTEST_PERIOD)
    current = offset(weeks[0])
    yield None, current
    for before, after in pairwise(weeks):
        if (new := offset(after)) != current:
            second = before + bisect_left(range(before, after), True, key=lambda s: offset(s) == new)
            current = new
            yield datetime.fromtimestamp(second, UTC), new
