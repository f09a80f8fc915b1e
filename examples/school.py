"""Classes and schools. A token for `class:c1` or `school:s2` reads the rows of that group's students."""

from models import Event, Group, Id, ItemMapping, Projector, Row, Shared


class StudentEnrolled(Event, frozen=True):
    user_id: Id
    class_id: Id
    school_id: Id


class Enrolment(Row):
    table = "enrolments"
    user_id: str
    class_id: str | None = None
    school_id: str | None = None


school = Projector("school", time_order=True)  # So the latest enrolment counts, whenever it arrives.


@school.on
def enrolled(event: StudentEnrolled, row: Enrolment) -> None:
    row.class_id, row.school_id = event.class_id, event.school_id


classes = Group("class", Enrolment, by="class_id")
schools = Group("school", Enrolment, by="school_id")
catalog = Shared(ItemMapping)
