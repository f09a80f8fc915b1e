"""The public Python API: what you need to declare events, projectors, and the tables and reactions built on them."""

from importlib import import_module
from typing import TYPE_CHECKING

from models.events.calendar import Calendar
from models.events.corrections import Amended, Merged, Voided
from models.events.envelope import (
    Amount,
    AnyText,
    Count,
    DueTime,
    Event,
    Id,
    Instant,
    Int64,
    Money,
    RoundedCount,
    known_names,
    named_numbers,
)
from models.events.personal import NotPersonal, Personal
from models.events.readers import reader
from models.projection.derived import derived
from models.projection.exports import Export, Field
from models.projection.group import Group, Shared
from models.projection.live import Live, Summary
from models.projection.projector import Delete, Projector, Refused, RetryPolicy
from models.projection.reactions import Delivery, Message, Mirror, Notify, RetryAfter, RowChange
from models.projection.rollup import Rollup
from models.projection.row import Row
from models.projection.senders import CeleryTask, Setting, Topic, Webhook

if TYPE_CHECKING:
    from models.learning.catalog import ItemMapping
    from models.learning.events import (
        ItemRecalled,
        ItemStudied,
        LearningSessionCompleted,
        LearningSessionStarted,
        ReviewScheduled,
        VocabularyItemCreated,
    )
    from models.learning.progress import ItemProgress, UserTotals
    from models.learning.sessions import LearningSession, UserSessionTotals
    from models.learning.stats import DailyStats, UserStreak
else:

    def __getattr__(name: str) -> object:
        """The learning events and rows load on first use, because they are themselves written with this API."""
        if name not in __all__:
            raise AttributeError(f"module 'models' has no attribute {name!r}")
        parts = (
            import_module(f"models.learning.{part}") for part in ("events", "catalog", "progress", "sessions", "stats")
        )
        return next(getattr(part, name) for part in parts if hasattr(part, name))


__all__ = [
    "Amended",
    "Amount",
    "AnyText",
    "Calendar",
    "CeleryTask",
    "Count",
    "DailyStats",
    "Delete",
    "Delivery",
    "DueTime",
    "Event",
    "Export",
    "Field",
    "Group",
    "Id",
    "Instant",
    "Int64",
    "ItemMapping",
    "ItemProgress",
    "ItemRecalled",
    "ItemStudied",
    "LearningSession",
    "LearningSessionCompleted",
    "LearningSessionStarted",
    "Live",
    "Merged",
    "Message",
    "Mirror",
    "Money",
    "NotPersonal",
    "Notify",
    "Personal",
    "Projector",
    "Refused",
    "RetryAfter",
    "RetryPolicy",
    "ReviewScheduled",
    "Rollup",
    "RoundedCount",
    "Row",
    "RowChange",
    "Setting",
    "Shared",
    "Summary",
    "Topic",
    "UserSessionTotals",
    "UserStreak",
    "UserTotals",
    "VocabularyItemCreated",
    "Voided",
    "Webhook",
    "derived",
    "known_names",
    "named_numbers",
    "reader",
]
