"""The examples' rollups."""

from checking import expect
from sample_events import event, recall, void
from versions import query

TABLES = ("item_difficulty", "memberships", "member_weeks", "class_weeks")


def story(old, new, doubles):
    old.store(_joined("kim") + recall("of-kim", "kim", 5, "elk") + _joined("lou") + recall("of-lou", "lou", 1, "elk"))

    yield TABLES

    new.store(_joined("max") + recall("of-max", "max", 2, "elk") + recall("more-of-kim", "kim", 4, "elk"))
    new.store(void("of-lou", "lou"))
    difficulty = query("SELECT learners, recalls, misses FROM item_difficulty WHERE item_id = 'elk'")
    expect("a rollup of a built-in table, after new events and a void", difficulty, [(2, 3, 1)])
    classes = query("SELECT class_id, learners, points FROM class_weeks")
    expect("a rollup of an example's table, after new events and a void", classes, [("c1", 2, 5 + 4 + 2)])


def _joined(user):
    return event("ClassJoined", f"{user}-joined", user, class_id="c1", occurred_at="2025-02-01T09:00:00Z")
