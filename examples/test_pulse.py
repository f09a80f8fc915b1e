from pulse import pulse

from models import ItemRecalled
from models.testing import event, updates


def recall(quality):
    return event(ItemRecalled, user_id="ann", item_id="cat", progress_id="p1", recall_quality=quality)


def test_each_recall_sends_the_rate():
    assert updates(pulse, [recall(5), recall(1)]) == [
        {"recalls": 1, "recall_rate": 1.0},
        {"recalls": 2, "recall_rate": 0.5},
    ]


def test_only_the_last_hundred_count():
    assert updates(pulse, [recall(0), *(recall(4) for _ in range(100))])[-1] == {"recalls": 100, "recall_rate": 1.0}
