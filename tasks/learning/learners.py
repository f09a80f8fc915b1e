"""One learner's read models, as a screen would query them: now, or as they were."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import Any, get_args

import msgspec
from typing_extensions import TypedDict

from models.events.envelope import type_name
from models.events.keys import user_key, user_of
from models.learning.progress import progress
from models.learning.stats import StudyEvent, UserStreak
from models.projection.intervals import interval_text
from models.projection.row import table_of
from tasks.db.arguments import checked_id
from tasks.db.database import Statements
from tasks.db.errors import NotFound, Problem
from tasks.db.prepared import Frequent
from tasks.journal import aliases
from tasks.queries import history
from tasks.queries.history import Past, Point
from tasks.runtime.service import Service

# The page is cut before titles are joined to it.
_DUE = """
    SELECT due.*, title FROM (
        SELECT item_id, scheduled_for, date, date < %(today)s AS overdue FROM review_calendar_view
        WHERE user_id = %(user)s AND date <= %(today)s AND scheduled_for < %(today)s::date + 4
        ORDER BY scheduled_for, item_id OFFSET %(offset)s LIMIT %(limit)s
    ) due LEFT JOIN item_mapping USING (item_id) ORDER BY scheduled_for, item_id
"""
_TODAY = "SELECT today FROM user_progress_view WHERE user_id = %(user)s"
_DAYS = """
    SELECT * FROM learning_stats_daily WHERE user_id = %(user)s ORDER BY date DESC OFFSET %(offset)s LIMIT %(limit)s
"""
_DEFINITION = "SELECT rtrim(pg_get_viewdef(%s::regclass), ';')"
_VIEWS = ("review_calendar_view", "user_streak_view", "user_progress_view")  # Each uses only those before it.


class Progress(TypedDict):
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


# The columns are listed, so that the prepared statement stays valid when the view gains a column.
_PROGRESS = Frequent(f"SELECT {', '.join(Progress.__annotations__)} FROM user_progress_view WHERE user_id = %(user)s")


class DueReview(TypedDict):
    item_id: str
    title: str | None
    scheduled_for: datetime
    date: date
    overdue: bool


@dataclass(frozen=True)
class Learner:
    """Queries on one user. `shadows` is a WITH clause that substitutes past rows for the tables under the views."""

    service: Service
    user_id: str
    shadows: str = ""

    @classmethod
    def of_key(cls, service: Service, key: str) -> "Learner":
        """The learner of an ordering key. A merged user resolves to the user that they were merged into."""
        return cls(service, user_of(aliases.resolved(service.database, key)) or "")

    def progress(self) -> Progress:
        if not (found := self._learning(_PROGRESS)):
            when = " at that point" if self.shadows else ""
            raise NotFound(f"there is no progress for the user {self.user_id!r}{when}")
        row: Progress = found[0]
        return row

    def due(self, limit: int, offset: int = 0) -> list[DueReview]:
        """Reviews that are due today or overdue, the oldest first."""
        today = self._learning(_TODAY)
        return today and self._records(_DUE, today=today[0]["today"], limit=limit, offset=offset)

    def days(self, limit: int, offset: int = 0) -> list[dict[str, Any]]:
        """Daily statistics, the newest first."""
        return self._learning(_DAYS, limit=limit, offset=offset)

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The user's rows in any projector's or derived table, or in a built-in view."""
        writers = self.service.registry.with_rows() if self.shadows else self.service.registry.writers()
        tables = {one.name: one for writer in writers for one in writer.tables}
        known = [*(name for name, one in tables.items() if one.prefix == user_key("")), *_views(self.service)]
        if name not in known:
            raise Problem(f"{name!r} is not a table of users' rows; there are {', '.join(known)}")
        order = ", ".join(map(str, range(1, len(tables[name].key) + 1))) if name in tables else "1, 2"
        return self._records(f'SELECT * FROM "{name}" WHERE user_id = %(user)s ORDER BY {order}')

    def _learning(self, sql: str, **more: Any) -> list[Any]:
        if not _views(self.service):
            raise NotFound(
                "the learning models are off (LEARNING_MODELS=false); "
                "`projections show USER --table NAME` shows a user's rows of your own projectors"
            )
        return self._records(sql, **more)

    def _records(self, sql: str, **more: Any) -> list[Any]:
        parameters = {"user": checked_id("the user's id", self.user_id), **more}
        if not self.shadows:
            return self.service.database.records(sql, parameters)
        with self.service.database.transaction(snapshot=True, by_key=False) as tx:
            return tx.records(self.shadows.replace("%", "%%") + sql, parameters)


def _views(service: Service) -> tuple[str, ...]:
    """The built-in views' names, or none if the learning models are off."""
    return _VIEWS if service.registry.projectors.get(progress.name) is progress else ()


def are_on(service: Service) -> bool:
    return bool(_views(service))


def past(service: Service, key: str, at: Point) -> Past:
    """A key's rows at a past point. A learner's date is taken in the zone of their last study event."""
    if not are_on(service) or user_of(key) is None:
        return history.past(service, key, at)
    return with_learners_day(service, key, history.past(service, key, at, set(map(type_name, get_args(StudyEvent)))))


def with_learners_day(service: Service, key: str, past: Past) -> Past:
    """Set the past's day and zone as the views would have computed them, unless the caller asked for a day."""
    if past.is_end_of_day:
        return past
    zone = _zone_in(service, str(user_of(key)), past)
    return replace(past, timezone=zone, day=service.settings.calendar.study_day(past.instant, zone))


def _zone_in(service: Service, user_id: str, past: Past) -> str:
    days = past.state.get(table_of(UserStreak), {}).get((user_id,))
    return getattr(days, "timezone", None) or service.settings.study_timezone


def as_of(service: Service, user_id: str, past: Past) -> Learner:
    return Learner(service, user_id, _shadows(service, service.database, user_id, past))


def _shadows(service: Service, tx: Statements, user_id: str, past: Past) -> str:
    zone = _literal(tx, _zone_in(service, user_id, past))
    parts = [f"study_today_view AS (SELECT {zone} AS timezone, date '{past.day}' AS today)"]
    for projector in service.registry.with_rows():
        for table in (table for table in projector.tables if table.owner == "user_id"):
            rows = _literal(tx, msgspec.json.encode(list(map(_fields, past.state.get(table, {}).values()))).decode())
            parts.append(
                f'"{table.name}" AS (SELECT * FROM json_populate_recordset(NULL::"{table.name}", {rows}::json))'
            )
    parts += [f"{view} AS ({tx.value(_DEFINITION, [view])})" for view in _views(service)]
    return f"WITH {', '.join(parts)}"


def _fields(row: msgspec.Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(row)
    return {name: interval_text(one) if isinstance(one, timedelta) else one for name, one in fields.items()}


def _literal(tx: Statements, text: str) -> str:
    return f"{tx.value('SELECT quote_literal(%s)', [text])}::text"


def past_progress(service: Service, user_id: str, past: Past) -> Progress | None:
    with suppress(NotFound):
        return as_of(service, user_id, past).progress()
    return None
