"""What things are: events, rows, and projectors as pure folds. These names are the API for writing a projector."""

from models.calendar import Calendar
from models.event import Amount, Count, Event, Id, Instant
from models.exports import Export, Field
from models.learning import (
    ItemRecalled,
    ItemStudied,
    LearningSessionCompleted,
    LearningSessionStarted,
    ReviewScheduled,
    VocabularyItemCreated,
)
from models.live import Live
from models.projector import Delete, Projector, Refused, RetryPolicy
from models.row import Row

__all__ = [
    "Amount",
    "Calendar",
    "Count",
    "Delete",
    "Event",
    "Export",
    "Field",
    "Id",
    "Instant",
    "ItemRecalled",
    "ItemStudied",
    "LearningSessionCompleted",
    "LearningSessionStarted",
    "Live",
    "Projector",
    "Refused",
    "RetryPolicy",
    "ReviewScheduled",
    "Row",
    "VocabularyItemCreated",
]
