from datetime import date

from models import Event, Id, ItemRecalled, Message, Notify, Projector, Rollup, Row, Setting, Webhook


class ClassJoined(Event, frozen=True):
    user_id: Id
    class_id: Id


class Membership(Row):
    table = "memberships"
    user_id: str
    class_id: str = ""


class MemberWeek(Row):
    table = "member_weeks"
    week_of = staticmethod(lambda event, calendar: calendar.study_week(event.occurred_at, event.timezone))
    user_id: str
    week: date
    class_id: str | None = None
    points: int = 0


classes = Projector("classes", time_order=True)
class_weeks = Rollup("class_weeks", MemberWeek, by=["class_id", "week"], count="learners", sums={"points": "points"})
webhook = Webhook(Setting("GOAL_URL"), Setting("GOAL_SECRET"))
goal = Notify("goal", class_weeks, lambda week: Message("reached", week) if week.points >= 100 else None, webhook)


@classes.on
def joined(event: ClassJoined, member: Membership) -> None:
    member.class_id = event.class_id


@classes.on
def recalled(event: ItemRecalled, week: MemberWeek, member: Membership | None) -> None:
    week.class_id, week.points = member.class_id if member else None, week.points + event.recall_quality
