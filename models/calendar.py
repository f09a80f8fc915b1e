"""Study days: what date an instant counts for."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo

# Zones come from the tzdata package, never from the machine, so that every worker of a release agrees.
ZONE_NAMES = frozenset(files("tzdata").joinpath("zones").read_text(encoding="ascii").split())
_ONE_DAY = timedelta(days=1)


@cache
def zone_named(name: str) -> ZoneInfo:
    with files("tzdata.zoneinfo").joinpath(name).open("rb") as rules:
        return ZoneInfo.from_file(rules, key=name)


@dataclass(frozen=True, slots=True)
class Calendar:
    """`STUDY_TIMEZONE` and `DAY_STARTS_AT`."""

    timezone: str = "UTC"
    day_starts_at: int = 0

    def wall_clock(self, instant: datetime, timezone: str | None) -> datetime:
        return instant.astimezone(zone_named(timezone or self.timezone))

    def study_day(self, instant: datetime, timezone: str | None) -> date:
        local = self.wall_clock(instant, timezone)
        return local.date() if local.hour >= self.day_starts_at else local.date() - _ONE_DAY

    def __str__(self) -> str:
        return f"STUDY_TIMEZONE={self.timezone} DAY_STARTS_AT={self.day_starts_at}"
