"""Events for tests. Each call makes a new event_id; any field can be given."""

from datetime import date
from itertools import count

from tasks.runtime.registry import load_registry
from workers.local.simulation import simulate

PARSER = load_registry(["models.learning"], []).parser
_numbers = count(1)


def event(event_type, at="2024-03-01T09:00:00Z", **fields):
    return {"event_type": event_type, "event_id": f"e{next(_numbers):07}", "occurred_at": at, **fields}


def _of_item(event_type, user, item, **fields):
    return event(event_type, **{"user_id": user, "item_id": item, "progress_id": f"p-{item}"} | fields)


def studied(user="ann", item="cat", **fields):
    return _of_item("ItemStudied", user, item, **fields)


def recalled(user="ann", item="cat", quality=4, **fields):
    return _of_item("ItemRecalled", user, item, recall_quality=quality, **fields)


def scheduled(user="ann", item="cat", due="2024-03-07T09:00:00Z", **fields):
    schedule = {"scheduled_for": due, "interval_days": 6, "easiness_factor": 2.5, "repetition_number": 2}
    return _of_item("ReviewScheduled", user, item, **schedule | fields)


def started(user="ann", session="s1", **fields):
    return event("LearningSessionStarted", user_id=user, session_id=session, **fields)


def completed(user="ann", session="s1", **fields):
    return event("LearningSessionCompleted", user_id=user, session_id=session, **{"duration_seconds": 600} | fields)


def created(item="cat", title="猫", **fields):
    return event("VocabularyItemCreated", item_id=item, title=title, **fields)


def simulated(users=12, days=8, seed=1):
    """Learners in several zones, with late and repeated events."""
    return list(simulate(users, days, seed, date(2024, 3, 31)))


def voided(target, at="2024-04-01T00:00:00Z", **fields):
    key = next({name: target[name]} for name in ("user_id", "sku", "item_id") if name in target)
    return event("projections.Voided", at, voided_event_id=target["event_id"], **key | fields)


def amended(target, at="2024-04-01T00:00:00Z", **changes):
    key = next({name: target[name]} for name in ("user_id", "sku", "item_id") if name in target)
    return event("projections.Amended", at, event=target | changes, **key)


def from_source(source, sent):
    return {"specversion": "1.0", "source": source, "data": sent}


def merged(user, into):
    return event("projections.Merged", user_id=user, into_user_id=into)
