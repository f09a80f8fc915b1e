"""Events per second, and who is studying now."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from heapq import nlargest
from typing import Any

from models import Event, Summary
from models.learning.events import (
    ItemRecalled,
    ItemStudied,
    LearningSessionCompleted,
    LearningSessionStarted,
    ReviewScheduled,
)

RATE_WINDOW = timedelta(seconds=10)
STUDY_WINDOW = timedelta(minutes=5)
NAMED_LEARNERS = 20

Study = LearningSessionStarted | ItemStudied | ItemRecalled | ReviewScheduled | LearningSessionCompleted


@dataclass
class Activity:
    arrivals: Counter[datetime] = field(default_factory=Counter)
    latest: dict[str, Study] = field(default_factory=dict)

    def report(self, now: datetime) -> dict[str, Any]:
        """The current figures. This also drops entries that are older than their window."""
        self.arrivals = Counter({at: count for at, count in self.arrivals.items() if now - at < RATE_WINDOW})
        self.latest = {user: last for user, last in self.latest.items() if now - last.occurred_at < STUDY_WINDOW}
        named = nlargest(NAMED_LEARNERS, self.latest.values(), key=lambda last: last.occurred_at)
        return {
            "events_per_second": self.arrivals.total() / RATE_WINDOW.total_seconds(),
            "studying_now": len(self.latest),
            "learners": [{"user_id": last.user_id, "last_activity": last.occurred_at} for last in named],
        }


activity = Summary("activity", state=Activity, window=STUDY_WINDOW, report=Activity.report)


@activity.on
def arrived(event: Event, state: Activity, now: datetime) -> None:
    state.arrivals[now] += 1


@activity.on
def studied(event: Study, state: Activity, now: datetime) -> None:
    last = state.latest.get(event.user_id)
    if abs(now - event.occurred_at) < STUDY_WINDOW and (last is None or event.occurred_at >= last.occurred_at):
        state.latest[event.user_id] = event
