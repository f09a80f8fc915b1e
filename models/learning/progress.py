"""Each user's items, when they are due, and the user's totals over them."""

from datetime import date, datetime

from models import Calendar, Projector, Row
from models.learning.events import (
    ItemRecalled,
    ItemStudied,
    LearningSessionCompleted,
    LearningSessionStarted,
    ReviewScheduled,
)
from models.learning.views import REVIEW_CALENDAR, USER_PROGRESS

progress = Projector(
    "progress",
    views={"review_calendar_view": REVIEW_CALENDAR, "user_progress_view": USER_PROGRESS},
    view_keys={"review_calendar_view": ["user_id", "item_id"], "user_progress_view": ["user_id"]},
)


def difficulty(easiness_factor: float) -> float:
    return min(1.0, max(0.0, 1 - (easiness_factor - 1.3) / 2.7))


class ItemProgress(Row):
    """One row for each user and item, behind `item_progress_view`. Rollups can also use `mastered`."""

    table = "item_progress_view"
    bookkeeping_columns = ("schedule_stamp",)
    indexes = (("progress_id",), ("user_id", "next_review_date", "next_review_day"))
    formulas = {"mastered": "repetition_number >= 3 and interval_days >= 30"}

    user_id: str
    item_id: str
    progress_id: str = ""
    total_reviews: int = 0
    successful_reviews: int = 0
    average_response_time_ms: int = 0
    last_reviewed: datetime | None = None
    repetition_number: int = 0
    easiness_factor: float = 2.5
    interval_days: float = 0.0
    next_review_date: datetime | None = None
    stability: float = 0.5
    difficulty: float = difficulty(2.5)
    created_at: datetime | None = None
    updated_at: datetime | None = None
    timed_reviews: int = 0
    total_response_time_ms: int = 0
    next_review_day: date | None = None
    schedule_stamp: str = ""

    @property
    def mastered(self) -> bool:
        return self.repetition_number >= 3 and self.interval_days >= 30

    def update_stability(self) -> None:
        if self.total_reviews:
            recall_rate = self.successful_reviews / self.total_reviews
            self.stability = min(1.0, 0.7 * recall_rate + 0.3 * min(1.0, self.interval_days / 30))


class UserTotals(Row):
    """One row for each user, with the columns of `user_progress_view` that come from items."""

    table = "user_item_totals"
    formulas = {
        "total_items_learned": "items",
        "items_in_review": "items - items_mastered",
        "updated_at": "last_activity",
    }

    user_id: str
    items: int = 0
    items_mastered: int = 0
    total_reviews: int = 0
    successful_reviews: int = 0
    last_activity: datetime | None = None

    @property
    def total_items_learned(self) -> int:
        return self.items

    @property
    def items_in_review(self) -> int:
        return self.items - self.items_mastered

    @property
    def mastery_percentage(self) -> float:
        return 100 * self.items_mastered / self.items if self.items else 0.0

    @property
    def average_recall_rate(self) -> float:
        return self.successful_reviews / self.total_reviews if self.total_reviews else 0.0

    @property
    def updated_at(self) -> datetime | None:
        return self.last_activity

    def active_at(self, instant: datetime) -> None:
        if self.last_activity is None or instant > self.last_activity:
            self.last_activity = instant


@progress.on
def session_seen(event: LearningSessionStarted | LearningSessionCompleted, user: UserTotals) -> None:
    user.active_at(event.occurred_at)


def item_seen(event: ItemStudied | ItemRecalled | ReviewScheduled, item: ItemProgress, user: UserTotals) -> None:
    instant = event.occurred_at
    user.active_at(instant)
    if item.created_at is None or item.updated_at is None:
        user.items += 1
        item.progress_id, item.created_at, item.updated_at = event.progress_id, instant, instant
    elif instant > item.updated_at:
        item.updated_at = instant
    elif instant < item.created_at:
        item.created_at = instant
    if event.progress_id < item.progress_id:
        item.progress_id = event.progress_id


@progress.on
def studied(event: ItemStudied, item: ItemProgress, user: UserTotals) -> None:
    item_seen(event, item, user)


@progress.on
def recalled(event: ItemRecalled, item: ItemProgress, user: UserTotals) -> None:
    item_seen(event, item, user)
    item.total_reviews += 1
    user.total_reviews += 1
    if event.successful:
        item.successful_reviews += 1
        user.successful_reviews += 1
    if item.last_reviewed is None or event.occurred_at > item.last_reviewed:
        item.last_reviewed = event.occurred_at
    if event.response_time_ms is not None:
        item.timed_reviews += 1
        item.total_response_time_ms += event.response_time_ms
        item.average_response_time_ms = item.total_response_time_ms // item.timed_reviews
    item.update_stability()


@progress.on
def scheduled(event: ReviewScheduled, item: ItemProgress, user: UserTotals, calendar: Calendar) -> None:
    item_seen(event, item, user)
    if (stamp := event.stamp) > item.schedule_stamp:
        was_mastered = item.mastered
        item.schedule_stamp = stamp
        item.repetition_number = event.repetition_number
        item.easiness_factor = event.easiness_factor
        item.interval_days = event.interval_days
        item.next_review_date = event.scheduled_for
        item.next_review_day = calendar.study_day(event.scheduled_for, event.timezone)
        item.difficulty = difficulty(event.easiness_factor)
        item.update_stability()
        if item.mastered != was_mastered:
            user.items_mastered += 1 if item.mastered else -1
