"""What each user did on each study day, and the streaks that those days make."""

import datetime as dt
from bisect import bisect_right

from models import Calendar, Projector, Row
from models.learning.events import ItemRecalled, ItemStudied, LearningSessionCompleted
from models.learning.views import USER_STREAK

stats = Projector("stats", views={"user_streak_view": USER_STREAK}, view_keys={"user_streak_view": ["user_id"]})
StudyEvent = ItemStudied | ItemRecalled | LearningSessionCompleted


class DailyStats(Row):
    """One row for each user and study day, with the columns of `learning_stats_daily`."""

    table = "learning_stats_daily"

    user_id: str
    date: dt.date
    recall_quality_0: int = 0
    recall_quality_1: int = 0
    recall_quality_2: int = 0
    recall_quality_3: int = 0
    recall_quality_4: int = 0
    recall_quality_5: int = 0
    hour_distribution: dict[str, int] = {}
    new_items: int = 0
    review_items: int = 0
    study_sessions: int = 0
    items_studied: int = 0
    total_study_time_minutes: int = 0
    total_study_time_seconds: int = 0

    @staticmethod
    def date_of(event: StudyEvent, calendar: Calendar) -> dt.date:
        instant = event.end if isinstance(event, LearningSessionCompleted) else event.occurred_at
        return calendar.study_day(instant, event.timezone)


class UserStreak(Row):
    """One row for each user, behind `user_streak_view`. `latest_streak` is the length of the last run of days."""

    table = "user_study_days"
    bookkeeping_columns = ("runs", "timezone_stamp")

    user_id: str
    last_study_date: dt.date | None = None
    longest_streak: int = 0
    latest_streak: int = 0
    runs: list[int] = []  # Sorted pairs of ordinals: each streak's first day, and the day after its last.
    timezone: str | None = None
    timezone_stamp: str = ""

    def add(self, date: dt.date) -> None:
        """Add a study day, joining it to the streak on either side."""
        day, runs = date.toordinal(), self.runs
        at = bisect_right(runs, day)
        if at % 2:  # The day is already inside a streak.
            return
        start = at - 2 if at and runs[at - 1] == day else at
        stop = at + 2 if at < len(runs) and runs[at] == day + 1 else at
        first, after = runs[start] if start < at else day, runs[stop - 1] if stop > at else day + 1
        runs[start:stop] = first, after
        self.longest_streak = max(self.longest_streak, after - first)
        self.latest_streak = runs[-1] - runs[-2]
        self.last_study_date = dt.date.fromordinal(runs[-1] - 1)


def day_seen(event: StudyEvent, day: DailyStats, days: UserStreak) -> None:
    days.add(day.date)
    if (stamp := event.time_stamp) > days.timezone_stamp:
        days.timezone_stamp, days.timezone = stamp, event.timezone


@stats.on
def studied(event: ItemStudied, day: DailyStats, days: UserStreak) -> None:
    day_seen(event, day, days)
    if event.first_time:
        day.new_items += 1
    else:
        day.review_items += 1


@stats.on
def recalled(event: ItemRecalled, day: DailyStats, days: UserStreak, calendar: Calendar) -> None:
    day_seen(event, day, days)
    column = f"recall_quality_{event.recall_quality}"
    setattr(day, column, getattr(day, column) + 1)
    hour = str(calendar.wall_clock(event.occurred_at, event.timezone).hour)
    day.hour_distribution[hour] = day.hour_distribution.get(hour, 0) + 1


@stats.on
def completed(event: LearningSessionCompleted, day: DailyStats, days: UserStreak) -> None:
    day_seen(event, day, days)
    day.study_sessions += 1
    day.items_studied += event.items_studied
    day.total_study_time_seconds += event.seconds
    day.total_study_time_minutes = day.total_study_time_seconds // 60
