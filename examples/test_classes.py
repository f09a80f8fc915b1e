from datetime import date

from classes import ClassJoined, class_weeks, classes

from models import ItemRecalled
from models.testing import check_any_order, event, totals

CAT = {"item_id": "cat", "progress_id": "p1"}
EVENTS = [
    event(ClassJoined, "2025-01-06T08:00:00Z", user_id="ann", class_id="red"),
    event(ItemRecalled, "2025-01-06T09:00:00Z", user_id="ann", **CAT, recall_quality=5),
    event(ItemRecalled, "2025-01-06T09:00:00Z", user_id="bo", **CAT, recall_quality=4),
    event(ClassJoined, "2025-01-13T08:00:00Z", user_id="ann", class_id="blue"),
    event(ItemRecalled, "2025-01-13T09:00:00Z", user_id="ann", **CAT, recall_quality=3),
]


def test_a_change_of_class_leaves_past_weeks_alone():
    assert totals(class_weeks, EVENTS) == [
        {"class_id": "blue", "week": date(2025, 1, 13), "learners": 1, "points": 3},
        {"class_id": "red", "week": date(2025, 1, 6), "learners": 1, "points": 5},
    ]


def test_the_order_of_arrival_changes_nothing():
    check_any_order(classes, EVENTS)
