"""A site where two users have every kind of record. Each id and text of a user's holds that user's name."""

from itertools import count

from tasks.projection import lanes
from tests.doubles.bigquery_fixtures import flush
from tests.events import completed, created, event, merged, recalled, scheduled, started, studied, voided
from tests.workers.http import notes

ALICE, BRUNO = "alice", "bruno"
_numbers = count(1)


def newcomer():
    """A user of one test's own. A test that changes anything takes one, so that the two stay as they are."""
    return f"newcomer-{next(_numbers)}"


def noted(user, text):
    return event("Noted", user_id=user, text=f"{user}-{text}", event_id=f"{user}-{text}")


def failure(user):
    """An event that parks the user in `notes`."""
    notes.failing.add(f"{user}-failure")
    return noted(user, "failure")


def events_of(user):
    item, session = f"{user}-item", f"{user}-session"
    mistake = recalled(user, item, 0, event_id=f"{user}-mistake")
    return [
        recalled(user, item, event_id=f"{user}-recall", aggregate_id=f"{user}-stream", aggregate_version=3),
        started(user, session, event_id=f"{user}-start"),
        scheduled(user, item, event_id=f"{user}-schedule"),
        completed(user, session, event_id=f"{user}-end"),
        mistake,
        voided(mistake, event_id=f"{user}-void"),
        studied(f"{user}-guest", item, event_id=f"{user}-study"),
        event("ItemRecaled", user_id=user, event_id=f"{user}-typo"),
        noted(user, "note"),
    ]


def populate(site):
    """Alice's failure comes last, so a stream that has reached it has passed all of Bruno's events."""
    for user in (BRUNO, ALICE):
        events, merge = events_of(user), merged(f"{user}-guest", user) | {"event_id": f"{user}-merge"}
        conflict, invalid = events[0] | {"recall_quality": 1}, recalled(user, quality=f"{user}-nonsense")
        site.append([created(f"{user}-item", f"{user}-title"), *events, merge, conflict, invalid])
    site.project()
    site.append([failure(BRUNO), failure(ALICE)])
    site.project()
    site.react()
    flush(site)


def fold_notes(site, *events):
    site.append(events)
    lanes.project(site.service, notes.notes, 0)


def position_of(site, event_id):
    return site.value("SELECT position FROM projection_engine.journal WHERE event_id = %s", [event_id])
