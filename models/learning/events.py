"""The events of the learning app."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from models import Amount, AnyText, Count, DueTime, Event, Id, Instant, RoundedCount, known_names, named_numbers

QUALITIES = ("Blackout", "IncorrectDifficult", "IncorrectEasy", "CorrectDifficult", "CorrectEasy", "Perfect")
_YEAR_1970, _YEAR_9000 = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


class LearningSessionStarted(Event, frozen=True):
    """A learner began a session."""

    keyed_by = "user_id"
    from_devices = True
    user_id: Id
    session_id: Id
    session_type: str | None = None
    planned_items: Count | None = None


class ItemStudied(Event, frozen=True):
    """A learner looked at an item. The class adds the property `first_time`."""

    keyed_by = "user_id"
    from_devices = True
    user_id: Id
    item_id: Id
    progress_id: Id
    session_id: Id | None = None
    study_type: Annotated[AnyText, known_names("FirstTime")] | None = None

    @property
    def first_time(self) -> bool:
        return (self.study_type or "").replace("_", "").lower() == "firsttime"


class ItemRecalled(Event, frozen=True):
    """A learner answered a review of an item. The class adds the property `successful`."""

    keyed_by = "user_id"
    from_devices = True
    user_id: Id
    item_id: Id
    progress_id: Id
    recall_quality: Annotated[int, named_numbers(*QUALITIES)]
    session_id: Id | None = None
    response_time_ms: RoundedCount | None = None

    @property
    def successful(self) -> bool:
        return self.recall_quality >= 3


class ReviewScheduled(Event, frozen=True):
    """The app scheduled a learner's next review of an item."""

    keyed_by = "user_id"
    from_devices = True
    user_id: Id
    item_id: Id
    progress_id: Id
    scheduled_for: DueTime
    interval_days: Amount
    easiness_factor: Amount
    repetition_number: Count

    def check(self, received_at: datetime) -> None:
        if not _YEAR_1970 <= self.scheduled_for < _YEAR_9000:
            raise ValueError("scheduled_for is outside the years 1970 to 8999")


class LearningSessionCompleted(Event, frozen=True):
    """A learner ended a session. The class adds the properties `seconds` and `end`."""

    keyed_by = "user_id"
    from_devices = True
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
        if self.end < _YEAR_1970:
            raise ValueError("ended_at is before 1970")
        if self.end - received_at > timedelta(hours=48):
            raise ValueError("ended_at is more than 48 hours in the future")
        if self.duration_seconds is None and self.duration_minutes is None:
            raise ValueError(
                "duration_seconds is missing; send it or duration_minutes, even if it is zero, which protobuf omits"
            )


class VocabularyItemCreated(Event, frozen=True):
    """An item was added to the catalog."""

    keyed_by = "item_id"
    item_id: Id
    title: str
    entry_id: Id | None = None
    category: str | None = None
    tags: tuple[str, ...] = ()
