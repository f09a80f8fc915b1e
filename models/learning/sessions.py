"""Learning sessions, and each user's totals over them."""

from datetime import datetime

from models import Projector, Row
from models.learning.events import ItemRecalled, LearningSessionCompleted, LearningSessionStarted

sessions = Projector("sessions")


class LearningSession(Row):
    """One row for each user and session, behind `learning_session_view`."""

    table = "learning_session_view"
    bookkeeping_columns = ("start_stamp", "completion_stamp")

    user_id: str
    session_id: str
    started_at: datetime | None = None
    session_type: str | None = None
    planned_items: int | None = None
    actual_items: int = 0
    ended_at: datetime | None = None
    duration_minutes: int | None = None
    completion_reason: str | None = None
    status: str = ""
    start_stamp: str = ""
    completion_stamp: str = ""


class UserSessionTotals(Row):
    """One row for each user, with the columns of `user_progress_view` that come from sessions."""

    table = "user_session_totals"
    formulas = {"total_study_time_minutes": "total_study_time_seconds // 60"}

    user_id: str
    active_sessions: int = 0
    total_study_time_seconds: int = 0

    @property
    def total_study_time_minutes(self) -> int:
        return self.total_study_time_seconds // 60


def session_seen(session: LearningSession, user: UserSessionTotals) -> None:
    if not session.status:
        session.status = "active"
        user.active_sessions += 1


@sessions.on
def started(event: LearningSessionStarted, session: LearningSession, user: UserSessionTotals) -> None:
    session_seen(session, user)
    if (stamp := event.stamp) > session.start_stamp:
        session.start_stamp = stamp
        session.started_at = event.occurred_at
        session.session_type = event.session_type
        session.planned_items = event.planned_items


@sessions.on
def recalled(event: ItemRecalled, session: LearningSession, user: UserSessionTotals) -> None:
    session_seen(session, user)
    session.actual_items += 1


@sessions.on
def completed(event: LearningSessionCompleted, session: LearningSession, user: UserSessionTotals) -> None:
    if session.status == "active":
        user.active_sessions -= 1
    session.status = "completed"
    user.total_study_time_seconds += event.seconds
    if (stamp := event.stamp) > session.completion_stamp:
        session.completion_stamp = stamp
        session.ended_at = event.end
        session.duration_minutes = event.seconds // 60
        session.completion_reason = event.completion_reason
