"""The test's own projectors, rollups and reactions, and the world outside the service that they act on."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated

import msgspec
from msgspec import Struct, defstruct

from models import (
    Count,
    Delete,
    Event,
    Export,
    Group,
    Id,
    ItemProgress,
    ItemRecalled,
    ItemStudied,
    LearningSession,
    LearningSessionCompleted,
    LearningSessionStarted,
    Message,
    Mirror,
    Notify,
    Personal,
    Projector,
    RetryPolicy,
    Rollup,
    Row,
)

LONG_SECONDS = 1800  # No retry falls due unless the test moves time.
FIRST_DAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=10)
EXPIRED_BEFORE = FIRST_DAY + timedelta(hours=35)  # The middle of the times that events have.


@dataclass
class Outside:
    start: datetime = field(default_factory=lambda: datetime.now(UTC))  # Hour 0. Moving time puts it earlier.
    failing: set = field(default_factory=set)  # Pairs of a projector and the id of an event that its fold fails on.
    refused: set = field(default_factory=set)  # The keys of the tallies that `labels` fails on.
    down: bool = False  # Receivers take what they are sent, but their answers are lost.
    attempts: list = field(
        default_factory=list
    )  # Each call of a sender: the reaction, the delivery, and if it answered.
    copy: dict = field(default_factory=dict)  # The mirror's rows, by key.
    goals: list = field(default_factory=list)  # The item and number of each message about all its learners' recalls.
    bests: dict = field(default_factory=dict)  # A mirror of `best_counts`.


outside = Outside()


class AlarmSet(Event, frozen=True):
    user_id: Id
    item_id: Id
    hour: Count  # 0 cancels it.
    note: str | None = None
    email: Annotated[str | None, Personal(keep_days=(datetime.now(UTC) - EXPIRED_BEFORE) / timedelta(days=1))] = None


class Grade(Enum):
    FAILED = "failed"
    PASSED = "passed"


class Effort(Struct):
    fees: Decimal = Decimal(0)
    last_at: datetime | None = None


class Tally(Row):
    table = "tallies"
    user_id: str
    item_id: str
    recalls: int = 0
    points: int = 0
    earned: Decimal = Decimal(0)
    owed: timedelta = timedelta(0)
    grade: Grade = Grade.FAILED
    effort: Effort = msgspec.field(default_factory=Effort)


class Trail(Row):
    table = "trails"
    user_id: str
    event_ids: list[str] = []


class Card(Row):
    table = "cards"
    user_id: str
    item_id: str
    event_ids: list[str] = []


class Score(Row):
    table = "scores"
    user_id: str
    points: int = 0


class Starts(Row):
    table = "starts"
    user_id: str
    started: int = 0


class Alarm(Row):
    table = "alarms"
    user_id: str
    item_id: str
    hour: int = 0
    stamp: str = ""
    note: str | None = None
    email: str | None = None


class Medal(Row):
    table = "medals"
    user_id: str
    item_id: str
    number: int


_OPTIONS = {"batch_size": 3, "retry": RetryPolicy(1, LONG_SECONDS, LONG_SECONDS)}
tally = Projector("tally", lanes=2, **_OPTIONS)
trail = Projector("trail", lanes=2, time_order=True, **_OPTIONS)
deck = Projector("deck", lanes=2, time_order="item_id", **_OPTIONS)
score = Projector("score", inline=True, strict=False, **_OPTIONS)
gate = Projector("gate", inline=True, **_OPTIONS)
alarm = Projector("alarm", lanes=2, **_OPTIONS)

item_tallies = Rollup("item_tallies", Tally, by=["item_id"], count="learners", sums={"points": "points"})
score_counts = Rollup("score_counts", Score, by=["points"], count="learners")
item_reviews = Rollup(
    "item_reviews",
    ItemProgress,
    by=["item_id"],
    where="total_reviews > 0",
    count="learners",
    sums={"recalls": "total_reviews"},
)
item_ranges = Rollup(
    "item_ranges",
    Tally,
    by=["item_id"],
    count="learners",
    sums={"worth": "points * 0.10"},
    minima={"fewest": "recalls", "first": "user_id"},
    maxima={"best": "points"},
)
best_counts = Rollup("best_counts", item_ranges, by=["best"], count="learners", minima={"cheapest": "worth"})
own_reviews = Rollup(
    "own_reviews", ItemProgress, by=["item_id", "user_id"], count="learners", sums={"recalls": "total_reviews"}
)
shared_reviews = Rollup("shared_reviews", own_reviews, by=["item_id"], count="learners", sums={"recalls": "recalls"})
session_types = Rollup("session_types", LearningSession, by=["session_type"], count="learners")
learners = Group("item", Tally, by="item_id", trusts=[ItemRecalled, ItemStudied])
exported_tallies = Export.of(Tally, "tallies")
exported_alarms = Export.of(Alarm, "alarms", omit=["email"])
exported_rollup = Export.of(item_tallies, "item_tallies")


def _fail_if_told(projector, event):
    if (projector.name, event.event_id) in outside.failing:
        raise ValueError(f"cannot fold this event of {event.user_id}")


@tally.on
def add_to_tally(event: ItemRecalled, row: Tally) -> None:
    _fail_if_told(tally, event)
    row.recalls += 1
    row.points += event.recall_quality
    row.earned += Decimal("0.1") * event.recall_quality
    row.owed -= timedelta(hours=7 * event.recall_quality)
    row.grade = Grade.PASSED if event.recall_quality >= 3 else row.grade
    row.effort.fees += Decimal("0.25")
    row.effort.last_at = max(event.occurred_at, row.effort.last_at or event.occurred_at)


@trail.on
def add_to_trail(event: ItemRecalled, row: Trail) -> None:
    _fail_if_told(trail, event)
    row.event_ids.append(event.event_id)


@deck.on
def add_to_card(event: ItemRecalled | ItemStudied, card: Card) -> Delete | None:
    _fail_if_told(deck, event)
    card.event_ids.append(event.event_id)
    return Delete(card) if getattr(event, "recall_quality", None) == 2 else None


@deck.on
def reset_deck(event: LearningSessionCompleted, cards: list[Card]) -> Delete:
    return Delete(cards)


@deck.on
def keep_first_card(event: LearningSessionStarted, cards: list[Card]) -> Delete:
    """It makes one card depend on another."""
    for card in cards:
        card.event_ids.append(f"one of {len(cards)}")
    return Delete(cards[1:])


@score.on
def add_to_score(event: ItemRecalled, row: Score) -> None:
    _fail_if_told(score, event)
    row.points += event.recall_quality


@gate.on
def add_start(event: LearningSessionStarted, row: Starts) -> None:
    row.started += 1


@alarm.on
def set_alarm(event: AlarmSet, row: Alarm) -> None:
    _fail_if_told(alarm, event)
    if event.stamp > row.stamp:
        row.hour, row.stamp, row.note, row.email = event.hour, event.stamp, event.note, event.email


def wallet_with(column):
    """A release of a projector whose one column has this name."""
    fields = [("user_id", str), (column, int, 0)]
    row_class = defstruct("Wallet", fields, bases=(Row,), namespace={"table": "wallets"})
    wallet = Projector("wallet", lanes=2, **_OPTIONS)

    @wallet.on
    def add_to_wallet(event: ItemRecalled, row: row_class) -> None:
        setattr(row, column, getattr(row, column) + event.recall_quality)

    return wallet


def _milestones(row):
    return [Message(f"{row.item_id}-{count}", count) for count in range(1, row.recalls + 1)]


def _award(row):
    return [Message(f"{row.item_id}-{row.number}", row.number)]


def _timers(row):
    """Due from its hour on, for two hours. Half an hour early, so that the run's real seconds never matter."""
    at = outside.start + timedelta(hours=row.hour, minutes=-30)
    return [Message(row.item_id, row.hour, at=at, until=at + timedelta(hours=2))] if row.hour else []


def _answer():
    if outside.down:
        raise ConnectionError("the answer was lost")


def _sender(reaction):
    def send(delivery):
        outside.attempts.append((reaction, delivery, not outside.down))
        _answer()

    return send


def _copy(changes):
    for change in changes:
        if change.row:
            outside.copy[change.key] = {"recalls": change.row.recalls, "points": change.row.points}
        else:
            outside.copy.pop(change.key, None)
    _answer()


def _goal(delivery):
    outside.goals.append((delivery.name.partition("-")[0], delivery.body))


def _copy_bests(changes):
    outside.bests.update({change.key: change.row for change in changes})


_DELAYS = {"first_delay": LONG_SECONDS, "last_delay": LONG_SECONDS}
# In a dict, so that loading this module deploys none of them.
REACTIONS = {
    "milestones": Notify("milestones", Tally, _milestones, _sender("milestones"), **_DELAYS),
    "timers": Notify("timers", Alarm, _timers, _sender("timers"), **_DELAYS),
    "reviews": Notify("reviews", own_reviews, _milestones, _sender("reviews"), **_DELAYS),
    "awards": Notify("awards", Medal, _award, _sender("awards"), **_DELAYS),
    "mirror": Mirror("mirror", Tally, _copy, batch_size=2, **_DELAYS),
}
# These are deployed with another, and are never paused or down.
COMPANIONS = {
    "reviews": [Notify("goals", shared_reviews, _milestones, _goal), Mirror("bests", best_counts, _copy_bests)]
}
