from datetime import UTC, datetime

from trouble import TroubleItem, trouble

from models import ItemRecalled
from models.testing import check_any_order, event, given


def on(day):
    return datetime(2025, 1, day, tzinfo=UTC)


def recall(day, quality):
    return event(ItemRecalled, on(day), user_id="ann", item_id="cat", progress_id="p1", recall_quality=quality)


def test_a_success_clears_the_item():
    given(trouble, [recall(1, 0), recall(2, 4)]).expect()


def test_a_late_success_clears_only_the_misses_before_it():
    events = [recall(1, 0), recall(3, 1), recall(4, 2), recall(2, 5)]
    given(trouble, events).expect(TroubleItem("ann", "cat", misses=2, since=on(3)))
    check_any_order(trouble, events)
