"""Searching everything that the service stores for what is left of erased people."""

from tests.searching import in_tables
from tests.together.declared import outside
from tests.together.journal import PLACEHOLDER, target_of
from tests.together.model import PROJECTORS

UNMERGED = "has yet to refold a user"
REREAD = "events that a reread moved"
INBOX = "the inbox has yet to move"
ROLLUP = "may still show values of their rows"
_WHILE_A_MIRROR_IS_PAUSED = {
    "the mirror",
    *(f"projection_engine.{table}" for table in ("planned", "row_states", "tombstones")),
}


def _everything(live):
    yield from in_tables(live.site)
    for table, rows in live.bigquery.rows.items():
        yield from ((f"BigQuery's {table}", str(row)) for row in rows)
    yield from (("the mirror", str(key)) for key in outside.copy)


def _ids_in(event):
    """BigQuery has an amendment's content under its target's id."""
    return [event["event_id"], *[target_of(event)] * ("event" in event)]


def in_the_inbox(live, user):
    """An item's event is not the user's, though it names them."""
    for (event,) in live.site.sql("SELECT event FROM projection_engine.inbox"):
        if f'"user_id": "{user}"' in event and '"title"' not in event:
            yield f"the inbox still holds {event[:300]}"


def of_the_erased(live, model):
    """Their ids, and those of their events. An event under someone else's key stays, whomever it names, and
    so do the gaps of its aggregate."""
    kept = model.journal.kept()
    rejected = (one for one in model.sent.values() if one.get("into_user_id") == PLACEHOLDER)
    staying = [*kept, *(one for one in rejected if one["user_id"] not in model.journal.erased)]
    words = model.journal.erased | (model.sent.keys() - {event["event_id"] for event in staying})
    excuses = {word: [own for event in kept if word in str(event) for own in _ids_in(event)] for word in words}
    aggregates = {event["aggregate_id"] for event in kept if "aggregate_id" in event}
    pending = live.pending_erasures()
    if INBOX in str(pending):
        return  # A merge into the person waits there.
    if ROLLUP in str(pending) and live.switched_off:
        return  # So may all that is built on that rollup.
    if UNMERGED in str(pending) and any(model.level[name] < len(model.arrivals) for name in PROJECTORS):
        return  # Another user's rows, and all that follows from them, may still show the person.
    rebuilding = [one for one in pending if REREAD in one and any(model.reread.values())]
    pending = [one for one in pending if one not in rebuilding]
    yield from (
        f"an erasure is pending: {one}" for one in pending if "mirror" not in model.paused or "paused" not in one
    )
    for place, text in _everything(live):
        if pending and place in _WHILE_A_MIRROR_IS_PAUSED:
            continue
        if place == "projection_engine.inbox":  # What is recorded after an erasure is dropped only when it is moved.
            continue
        if rebuilding and place == "projection_engine.tombstones":
            continue
        if place == "item_mapping" and model.reread["catalog"]:  # Its rebuild drops the rows of events that have left.
            continue
        if place == "projection_engine.gaps" and any(one in text for one in aggregates):
            continue
        if found := [word for word in sorted(words) if word in text and not any(one in text for one in excuses[word])]:
            yield f"{place} still holds {', '.join(found)}: {text[:300]}"
