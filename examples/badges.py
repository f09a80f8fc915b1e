"""A derived table: the badges that a learner's longest streak has earned. A void takes one back."""

from collections.abc import Iterator

from models import Row, UserStreak, derived


class Badge(Row):
    table = "badges"
    user_id: str
    badge: str


@derived
def badges(streak: UserStreak) -> Iterator[Badge]:
    for days in (3, 7, 30):
        if streak.longest_streak >= days:
            yield Badge(streak.user_id, f"streak_{days}")
