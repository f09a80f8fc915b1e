"""The events of the learning app."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta

from models.errors import Invalid
from models.event import EPOCH, Amount, Count, Event, Id, Instant, check_past
from models.fields import plain_name

QUALITIES = ("Blackout", "IncorrectDifficult", "IncorrectEasy", "CorrectDifficult", "CorrectEasy", "Perfect")
_YEAR_9000 = datetime(9000, 1, 1, tzinfo=UTC)


class LearningSessionStarted(Event, frozen=True):
    user_id: Id
    session_id: Id
    session_type: str | None = None
    planned_items: Count | None = None


class ItemStudied(Event, frozen=True):
    user_id: Id
    item_id: Id
    progress_id: Id
    session_id: Id | None = None
    study_type: Annotated[str, Meta(extra={"any_value": True})] | None = None

    @property
    def first_time(self) -> bool:
        return plain_name(self.study_type or "") == "firsttime"


class ItemRecalled(Event, frozen=True):
    user_id: Id
    item_id: Id
    progress_id: Id
    recall_quality: Annotated[int, Meta(ge=0, le=5, extra={"names": QUALITIES})]
    session_id: Id | None = None
    response_time_ms: Count | None = None

    @property
    def successful(self) -> bool:
        return self.recall_quality >= 3


class ReviewScheduled(Event, frozen=True):
    user_id: Id
    item_id: Id
    progress_id: Id
    scheduled_for: Instant
    interval_days: Amount
    easiness_factor: Amount
    repetition_number: Count

    def check(self, received_at: datetime) -> None:
        super().check(received_at)
        if not EPOCH <= self.scheduled_for < _YEAR_9000:
            raise Invalid("scheduled_for is outside the years 1970 to 8999")


class LearningSessionCompleted(Event, frozen=True):
    user_id: Id
    session_id: Id
    duration_seconds: Count | None = None
    duration_minutes: Amount | None = None
    ended_at: Instant | None = None
    items_studied: Count = 0
    completion_reason: str | None = None

    @property
    def seconds(self) -> int:
        return round((self.duration_minutes or 0) * 60) if self.duration_seconds is None else self.duration_seconds

    @property
    def end(self) -> datetime:
        return self.ended_at or self.occurred_at

    def check(self, received_at: datetime) -> None:
        super().check(received_at)
        check_past("ended_at", self.end, received_at)
        if self.duration_seconds is None and self.duration_minutes is None:
            raise Invalid("duration_seconds is missing; send it or duration_minutes")


class VocabularyItemCreated(Event, frozen=True):
    item_id: Id
    title: str
    entry_id: Id | None = None
    category: str | None = None
    tags: tuple[str, ...] = ()


# Each of these is keyed by the field given here, whatever else its message holds.
LEARNING_EVENTS: dict[type[Event], str] = {
    LearningSessionStarted: "user_id",
    ItemStudied: "user_id",
    ItemRecalled: "user_id",
    ReviewScheduled: "user_id",
    LearningSessionCompleted: "user_id",
    VocabularyItemCreated: "item_id",
}
