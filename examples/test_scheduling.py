from datetime import UTC, datetime

from fsrs import Card, Rating, Scheduler
from scheduling import DeckReset, FsrsCard, scheduling

from models import ItemRecalled
from models.testing import check_any_order, event, given


def on(day):
    return datetime(2025, 1, day, tzinfo=UTC)


def recall(day, quality, item="cat", user="ann"):
    return event(ItemRecalled, on(day), user_id=user, item_id=item, progress_id="p1", recall_quality=quality)


def test_a_card_is_scheduled_as_by_fsrs_in_whatever_order_its_reviews_arrive():
    card, ratings = Card(), [Rating.Again, Rating.Again, Rating.Again, Rating.Hard, Rating.Good, Rating.Easy]
    for day, rating in enumerate(ratings, 1):
        card, _ = Scheduler(enable_fuzzing=False).review_card(card, rating, on(day))
    [row] = given(scheduling, [recall(quality + 1, quality) for quality in (5, 0, 3, 1, 4, 2)]).rows(FsrsCard)
    assert (row.stability, row.difficulty, row.due) == (card.stability, card.difficulty, card.due)


def test_a_reset_clears_that_users_earlier_reviews():
    kept = [recall(4, 5), recall(1, 4, user="bo")]
    events = [*kept, event(DeckReset, on(3), user_id="ann"), recall(1, 0), recall(2, 4, item="dog")]
    given(scheduling, events).expect(*given(scheduling, kept).rows(FsrsCard))
    check_any_order(scheduling, events)
