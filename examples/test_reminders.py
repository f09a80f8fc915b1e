from reminders import reminders

from models import ItemStudied
from models.testing import event, messages

CAT = {"user_id": "ann", "item_id": "cat", "progress_id": "p1", "timezone": "Asia/Tokyo"}
MONDAY = event(ItemStudied, "2025-01-06T09:00:00+09:00", **CAT)


def names(events, by):
    return [sent.name for sent in messages(reminders, events, by)]


def test_it_goes_at_eight_in_the_learners_evening():
    assert names([MONDAY], "2025-01-07T19:59:59+09:00") == []
    assert names([MONDAY], "2025-01-07T20:00:00+09:00") == ["streak_ends_2025-01-07"]


def test_studying_first_withdraws_it():
    tuesday = event(ItemStudied, "2025-01-07T19:00:00+09:00", **CAT)
    assert names([MONDAY, tuesday], "2025-01-10T00:00:00Z") == ["streak_ends_2025-01-08"]
