from difficulty import difficulty

from models import ItemRecalled, ItemStudied
from models.testing import event, totals

CAT = {"item_id": "cat", "progress_id": "p1"}


def test_only_learners_with_a_recall_count():
    events = [
        event(ItemRecalled, user_id="ann", **CAT, recall_quality=2),
        event(ItemRecalled, user_id="ann", **CAT, recall_quality=3),
        event(ItemRecalled, user_id="bo", **CAT, recall_quality=5),
        event(ItemStudied, user_id="cy", **CAT),
    ]
    assert totals(difficulty, events) == [{"item_id": "cat", "learners": 2, "recalls": 3, "misses": 1}]
