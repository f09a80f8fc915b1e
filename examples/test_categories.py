from categories import CategoryBadge, category_badges, recalls

from models import ItemRecalled, VocabularyItemCreated
from models.testing import event, given, totals


def recalled(item_id, times):
    ann = {"user_id": "ann", "item_id": item_id, "progress_id": "p1"}
    return [event(ItemRecalled, **ann, recall_quality=4) for _ in range(times)]


def named(item_id, category):
    return event(VocabularyItemCreated, item_id=item_id, title=item_id, category=category)


def test_an_item_counts_under_its_latest_category_or_under_none():
    events = [*recalled("cat", 2), *recalled("oak", 1), named("cat", "pets"), named("cat", "animals")]
    assert [(row["category"], row["recalls"]) for row in totals(recalls, events)] == [("", 1), ("animals", 2)]


def test_a_badge_needs_100_recalls_in_one_category():
    events = [*recalled("cat", 60), *recalled("dog", 40), named("cat", "animals")]
    given(category_badges, events).expect()
    given(category_badges, [*events, named("dog", "animals")]).expect(CategoryBadge("ann", "animals"))
