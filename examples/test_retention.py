from retention import active, retention

from models import ItemStudied
from models.testing import event, totals


def studied(user_id, *days):
    cat = {"user_id": user_id, "item_id": "cat", "progress_id": "p1"}
    return [event(ItemStudied, f"2025-01-{day:02}T12:00:00Z", **cat) for day in days]


def test_a_learner_is_active_once_a_day():
    rows = totals(active, [*studied("ann", 1, 1, 2), *studied("bo", 2)])
    assert [(row["date"].day, row["learners"]) for row in rows] == [(1, 1), (2, 2)]


def test_a_late_first_day_moves_a_learner_to_an_earlier_cohort():
    rows = totals(retention, [*studied("ann", 2, 8, 1), *studied("bo", 1, 3), *studied("cy", 2, 9)])
    counts = [(row["cohort"].day, row["learners"], row["day_1"], row["day_7"]) for row in rows]
    assert counts == [(1, 2, 1, 1), (2, 1, 0, 1)]
