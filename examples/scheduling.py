"""Time order for each card: when py-fsrs wants it reviewed next. It needs `pip install fsrs`."""

from datetime import datetime

from fsrs import Card, Rating, Scheduler

from models import Delete, Event, Id, ItemRecalled, Projector, Row

scheduling = Projector("scheduling", time_order="item_id")
FSRS = Scheduler(enable_fuzzing=False)
RATINGS = (Rating.Again, Rating.Again, Rating.Again, Rating.Hard, Rating.Good, Rating.Easy)


class DeckReset(Event, frozen=True):
    user_id: Id


class FsrsCard(Row):
    table = "fsrs_cards"
    bookkeeping_columns = ("memory",)
    user_id: str
    item_id: str
    stability: float | None = None
    difficulty: float | None = None
    due: datetime | None = None
    memory: dict = {}


@scheduling.on
def recalled(event: ItemRecalled, row: FsrsCard) -> None:
    # Without an id and a due time, a new Card would read the clock.
    card = Card.from_dict(row.memory) if row.memory else Card(card_id=0, due=event.occurred_at)
    card, _ = FSRS.review_card(card, RATINGS[event.recall_quality], event.occurred_at)
    row.stability, row.difficulty, row.due, row.memory = card.stability, card.difficulty, card.due, card.to_dict()


@scheduling.on
def reset(event: DeckReset, cards: list[FsrsCard]) -> Delete:
    return Delete(cards)
