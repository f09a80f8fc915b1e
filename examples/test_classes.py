from datetime import date

from classes import ClassJoined, class_weeks, classes, goal

from models import ItemRecalled
from models.testing import check_any_order, event, messages, totals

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


def test_a_class_is_told_once_when_it_reaches_its_weekly_goal():
    users = ["ann", "bo"]
    joined = [event(ClassJoined, "2025-01-06T08:00:00Z", user_id=user, class_id="red") for user in users]
    recalls = [
        event(ItemRecalled, f"2025-01-06T09:{minute:02}:00Z", user_id=user, **CAT, recall_quality=5)
        for minute, user in enumerate(users * 11)
    ]
    [sent] = messages(goal, joined + recalls)
    assert sent.body == {"class_id": "red", "week": "2025-01-06", "learners": 2, "points": 100}
    assert messages(goal, joined + recalls[:19]) == messages(goal, recalls[20:], history=joined + recalls[:20]) == []
