from milestones import milestones

from models import ItemStudied
from models.testing import event, messages

CAT = {"user_id": "ann", "item_id": "cat", "progress_id": "p1"}


def test_each_milestone_is_sent_once():
    events = [event(ItemStudied, f"2025-01-{day:02}T09:00:00Z", **CAT) for day in (1, 2, 3, *range(5, 13))]
    assert [sent.body for sent in messages(milestones, events)] == [
        {"user_id": "ann", "milestone": "streak_3"},
        {"user_id": "ann", "milestone": "streak_7"},
    ]
