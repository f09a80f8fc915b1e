"""Async: who earned the most points each week. Each row is one user's, and a view ranks them."""

from datetime import date, timedelta

from models import Calendar, ItemRecalled, Projector, Row

RANKING = """
    SELECT week, rank() OVER (PARTITION BY week ORDER BY points DESC) AS rank, user_id, points, recalls
    FROM weekly_points
"""
leaderboard = Projector("leaderboard", views={"weekly_leaderboard": RANKING})


class WeeklyPoints(Row):
    table = "weekly_points"
    indexes = (("week",),)

    user_id: str
    week: date
    points: int = 0
    recalls: int = 0

    @staticmethod
    def week_of(event: ItemRecalled, calendar: Calendar) -> date:
        day = calendar.study_day(event.occurred_at, event.timezone)
        return day - timedelta(days=day.weekday())


@leaderboard.on
def recalled(event: ItemRecalled, row: WeeklyPoints) -> None:
    row.points += event.recall_quality
    row.recalls += 1
