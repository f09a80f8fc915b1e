"""Groups of every kind: by a projector's table, a derived one with a lookup, a roster, and ids of each type."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated
from uuid import UUID

from models import (
    Delete,
    Event,
    Group,
    Id,
    ItemMapping,
    Live,
    Personal,
    Projector,
    RetryPolicy,
    Rollup,
    Row,
    Shared,
    derived,
)


class Enrolled(Event, frozen=True):
    user_id: Id
    class_id: Id | None = None
    year: int | None = None
    house: UUID | None = None


class ClassOpened(Event, frozen=True):
    keyed_by = "class_id"
    class_id: Id
    school_id: Id


class ClubChanged(Event, frozen=True):
    keyed_by = "club_id"
    club_id: Id
    user_id: Id
    is_in: bool = True


class Scored(Event, frozen=True):
    from_devices = True
    user_id: Id
    class_id: Id
    points: int
    email: Annotated[str | None, Personal] = None


class Enrolment(Row):
    table = "enrolments"
    user_id: str
    class_id: str | None = None
    year: int | None = None
    house: UUID | None = None


class Class(Row):
    table = "classes"
    class_id: str
    school_id: str = ""


class ClubMember(Row):
    table = "club_members"
    club_id: str
    user_id: str


class Pupil(Row):
    table = "pupils"
    user_id: str
    school_id: str = ""


class Score(Row):
    table = "scores"
    user_id: str
    class_id: str
    points: int = 0
    email: Annotated[str, Personal] = ""


VIEWS = {
    "ranking": "SELECT class_id, user_id, rank() OVER (PARTITION BY class_id ORDER BY points DESC) FROM scores",
    "years": "SELECT year::int, house::text, count(*) FROM enrolments GROUP BY 1, 2",
    "contacts": "SELECT user_id, upper(email) AS address FROM scores",
    "letters": "SELECT user_id, address || '!' AS line FROM contacts",
    "directory": "SELECT DISTINCT email FROM scores",
    "register": "SELECT DISTINCT email FROM scores",
    "computed": "SELECT user_id, '' AS value FROM scores",
    "dumps": "SELECT user_id, to_jsonb(scores) AS everything FROM scores",
}
office = Projector("office", time_order=True, retry=RetryPolicy(0))
timetable = Projector("timetable", retry=RetryPolicy(0))
scoring = Projector("scoring", views=VIEWS, view_keys={"ranking": ["class_id", "user_id"]}, retry=RetryPolicy(0))


@office.on
def enrolled(event: Enrolled, row: Enrolment):
    assert event.class_id != "fail"
    row.class_id, row.year, row.house = event.class_id, event.year, event.house


@timetable.on
def opened(event: ClassOpened, row: Class):
    assert event.school_id != "fail"
    row.school_id = event.school_id


@timetable.on
def changed(event: ClubChanged, row: ClubMember):
    return None if event.is_in else Delete(row)


@scoring.on
def scored(event: Scored, row: Score):
    assert event.points >= 0
    row.points, row.email = row.points + event.points, event.email or row.email


bell = Live("bell", state=list, shared=True)


@bell.on
def rung(event: ClubChanged, state: list, now: datetime): ...


@derived
def in_school(enrolment: Enrolment, its: Class) -> Iterator[Pupil]:
    assert its.school_id != "underived"
    yield Pupil(enrolment.user_id, its.school_id)


class_points = Rollup("class_points", Score, by=["points", "class_id"])
by_email = Rollup("by_email", Score, by=["class_id", "email"])

classes = Group("class", Enrolment, by="class_id")
classmates = Group("classmates", Enrolment, by="class_id", tables=["ranking", "learning_stats_daily"])
carers = Group("carers", Enrolment, by="class_id", personal=["email"])
years = Group("year", Enrolment, by="year")
houses = Group("house", Enrolment, by="house")
schools = Group("school", Pupil, by="school_id")
clubs = Group("club", ClubMember, by="club_id")
catalog, directory = Shared(ItemMapping, "register"), Shared("directory", personal=["email"])
