"""The shapes of the API's answers, for its schema. The tests hold every answer that they get to these."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

Item = TypeVar("Item")
Values = dict[str, Any]


class Items(BaseModel, Generic[Item]):
    items: list[Item]

    @classmethod
    def model_parametrized_name(cls, params: tuple[Any, ...]) -> str:
        return f"{params[0].__name__}{cls.__name__}"


class Page(Items[Item], Generic[Item]):
    next_offset: int | None = Field(description="The `offset` of the next page, if there is one.")


class Listing(Page[Item], Generic[Item]):
    total: int
    more: bool = Field(description="Whether there is a next page.")


class Stretch(Items[Item], Generic[Item]):
    next_position: int | None = Field(description="Where the next page starts. It can follow a page that is empty.")
    unreadable: list[str] = Field([], description="Why events that may belong in this page are left out.")


def listing(items: list[Any], offset: int, total: int) -> dict[str, Any]:
    more = bool(items) and offset + len(items) < total
    return {"items": items, "total": total, "more": more, "next_offset": offset + len(items) if more else None}


@dataclass
class Progress:
    user_id: str
    total_items_learned: int
    items_mastered: int
    items_in_review: int
    mastery_percentage: float
    average_recall_rate: float
    total_reviews: int
    active_sessions: int
    total_study_time_minutes: int
    last_activity: datetime | None
    updated_at: datetime | None
    next_review_date: datetime | None
    last_study_date: date | None
    longest_streak: int
    current_streak: int
    items_due_today: int
    items_overdue: int
    today: date
    timezone: str


@dataclass
class DueReview:
    item_id: str
    title: str | None
    scheduled_for: datetime
    date: date
    overdue: bool


@dataclass
class Freshness:
    user_id: str  # After a merge, the user that this one went into.
    holdups: list[str]  # Why the user's rows lack some of their events. Empty if they have all.


@dataclass
class EventSummary:
    position: int
    event_id: str
    event_type: str
    ordering_key: str
    occurred_at: datetime | None
    received_at: datetime
    corrected: Literal["voided", "amended"] | None


@dataclass
class SentEvent(EventSummary):
    plain: str
    original: str
    attributes: dict[str, str]


@dataclass
class Correction(EventSummary):
    plain: str
    in_effect: bool


@dataclass
class StoredEvent(SentEvent):
    corrections: list[Correction]
    projectors: dict[str, str]


@dataclass
class ColumnChange:
    before: Any
    after: Any


@dataclass
class ChangedRow:
    table: str
    key: Values
    kind: Literal["new", "changed", "deleted"]
    columns: dict[str, ColumnChange]


@dataclass
class Step:
    position: int
    event_type: str
    occurred_at: datetime | None
    event: Values
    changes: list[ChangedRow]
    left_out: dict[str, str]
    corrected: dict[str, str | None] | None
    unreadable: str | None


@dataclass
class PastState:
    at: datetime
    progress: Progress | None  # None if the user had none, or if the learning models are off.
    rows: dict[str, list[Values]]
    left_out: dict[str, str]
    unreadable: dict[str, str]


@dataclass
class Forecast:
    events: int
    sample: list[EventSummary]
    to_position: int  # Give it with the correction, so that events which arrive meanwhile are left alone.


@dataclass
class Merge:
    into_user_id: str
    events: int
    events_there: int
    done: bool
    position: int | None = None


@dataclass
class Unmerge:
    from_user_id: str  # Whom the user's events counted for.
    merges: int
    into_user_ids: list[str]  # Whom those merges name.
    done: bool
    position: int | None = None


@dataclass
class Erasure:
    events: int
    rows: int
    dead_letters: int
    rejected: int
    warnings: list[str] | None = None
    pending: list[str] | None = None


@dataclass
class Notice:
    event_type: str
    kind: str
    count: int
    text: str
    position: int
    event_id: str | None
    noticed_at: datetime


@dataclass
class EventType:
    event_type: str
    events: int
    last_received_at: datetime | None
    handled_by: list[str]
    notices: list[Notice]


@dataclass
class Gap:
    aggregate_id: str
    missing_from: int
    missing_to: int
    noticed_at: datetime
    age_seconds: float


@dataclass
class Action:
    id: int
    at: datetime
    who: str
    via: Literal["route", "command", "task"]
    action: str
    details: Values
    outcome: Literal["started", "done", "pending", "failed"]


@dataclass(kw_only=True)
class Bytes:
    data: str
    attributes: dict[str, str]
    data_base64: str | None = None  # Only if the bytes are not UTF-8.


@dataclass
class DeadLetter:
    id: int
    kind: Literal["fold", "conflict", "message"]
    state: Literal["retrying", "dead", "resolved", "discarded"]
    projector: str | None
    ordering_key: str
    position: int | None
    event_id: str
    event_type: str
    error: str
    attempts: int
    first_failed_at: datetime
    last_failed_at: datetime
    closed_at: datetime | None


@dataclass
class WholeDeadLetter(DeadLetter, Bytes):
    traceback: str


@dataclass
class Attempt:
    id: int
    projector: str | None
    ordering_key: str
    outcome: Literal["released", "mended", "unchanged", "failed", "closed"]
    rows_changed: int
    error: str | None
    was: str  # The letter's state before, so that one which was closed already can be told apart.


@dataclass
class Rejected:
    id: int
    kind: Literal["invalid", "refused"]
    rejected_at: datetime
    user_ids: list[str]
    reason: str
    bytes: int


@dataclass
class WholeRejected(Rejected, Bytes):
    pass


@dataclass
class Retried:
    accepted: int
    duplicate: int
    rejected: int
    dropped: int = 0
    waiting: int = 0


@dataclass
class Paused:
    projector: str
    paused: bool


@dataclass
class ColumnDifference:
    stored: Any
    expected: Any


@dataclass
class Difference:
    projector: str
    ordering_key: str | None
    kind: Literal["missing", "extra", "changed", "failed", "parked", "record"]
    table: str | None = None
    key: Values | None = None
    columns: dict[str, ColumnDifference] | None = None
    error: str | None = None


@dataclass
class VerifyReport:
    keys: int
    differing: int
    repaired: int
    differences: list[Difference]
    cut: bool  # Whether there are more differences than are listed.
