import pytest

pytestmark = pytest.mark.projections("reminders.py")

STUDIED = {"event_type": "ItemStudied", "user_id": "ann", "item_id": "cat", "progress_id": "p1"}


def test_a_learner_is_reminded_before_the_streak_ends(projections):
    projections.move_to("2030-01-06T09:00:00Z")
    projections.send(STUDIED)
    assert projections.row("user_streak_view", user_id="ann")["current_streak"] == 1

    projections.advance(days=1)
    assert projections.messages("reminders") == []

    projections.advance(days=1)
    assert [sent.name for sent in projections.messages("reminders")] == ["streak_ends_2030-01-07"]
    assert projections.row("user_streak_view", user_id="ann")["current_streak"] == 0
