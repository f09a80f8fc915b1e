from badges import Badge, badges

from models import ItemStudied, Voided
from models.testing import event, given

CAT = {"user_id": "ann", "item_id": "cat", "progress_id": "p1"}
WEEK = [event(ItemStudied, f"2025-01-0{day}T12:00:00Z", **CAT) for day in range(1, 8)]


def test_a_week_earns_two_badges():
    given(badges, WEEK).expect(Badge("ann", "streak_3"), Badge("ann", "streak_7"))


def test_a_void_takes_a_badge_back():
    void = event(Voided, user_id="ann", voided_event_id=WEEK[3]["event_id"])
    given(badges, [*WEEK, void]).expect(Badge("ann", "streak_3"))
