from datetime import date

from leaderboard import WeeklyPoints, leaderboard

from models import ItemRecalled
from models.testing import check_any_order, event, given

CAT = {"user_id": "ann", "item_id": "cat", "progress_id": "p1"}
EVENTS = [
    event(ItemRecalled, "2025-01-06T09:00:00Z", **CAT, recall_quality=5),
    event(ItemRecalled, "2025-01-12T20:00:00Z", **CAT, recall_quality=3),
    event(ItemRecalled, "2025-01-12T20:00:00Z", **CAT, recall_quality=4, timezone="Asia/Tokyo"),
]


def test_a_week_starts_on_the_learners_monday():
    given(leaderboard, EVENTS).expect(
        WeeklyPoints("ann", date(2025, 1, 6), points=8, recalls=2),
        WeeklyPoints("ann", date(2025, 1, 13), points=4, recalls=1),
    )


def test_the_order_of_arrival_changes_nothing():
    check_any_order(leaderboard, EVENTS)
