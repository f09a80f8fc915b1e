"""A parked user, dead letters, a rejected message, and a rule that rejects more."""

from pathlib import Path

from checking import expect
from sample_events import event, recall
from versions import query

SHARES = """
from models import Count, Event, Id, Projector, RetryPolicy, Row

shares = Projector("shares", retry=RetryPolicy(retries=0))

class Shared(Event, frozen=True):
    user_id: Id
    ways: Count

class Share(Row):
    table = "shares"
    user_id: str
    total: int = 0

@shares.on
def shared(event: Shared, row: Share) -> None:
    row.total += 60 // {divisor}
"""


def write_module(*, fixed):
    Path("shares.py").write_text(SHARES.format(divisor="max(event.ways, 1)" if fixed else "event.ways"))


def story(old, new, doubles):
    # The second divides by zero, which parks fay with the third held behind it.
    shared = "".join(event("Shared", f"shared-{ways}", "fay", ways=ways) for ways in (2, 0, 3))
    invalid = recall("first", "cy", 1) + recall("bad", "cy", 9)
    expect("a conflict and an invalid event", old.ingest(shared + invalid, 1), {"accepted": 3, "rejected": 2})
    old.run("wait", status=1)
    letters = {what: old.listed(what) for what in ("dlq", "rejected")}
    expect("dead letters", {one["event_id"] for one in letters["dlq"]}, {"first", "shared-0"})
    expect("rejected messages", len(letters["rejected"]), 1)

    yield ()

    for what, stored in letters.items():
        listed = new.listed(what)
        expect(f"{what} list", [{name: one.get(name) for name in stored[0]} for one in listed], stored)
    expect("a handle that is taken", new.send(event("HandleClaimed", "taken", "cy", handle="NEKO")), {"rejected": 1})
    total = "SELECT total FROM shares WHERE user_id = 'fay'"
    expect("the parked user's total", query(total), [(30,)])
    new.run("dlq retry --projector shares")
    expect("the total after the retry", query(total), [(30 + 60 + 20,)])
    new.post("bq-sync/flush")
    arrived = {row["event_id"] for row in doubles.bigquery.rows["events"] if row.get("user_id") == "fay"}
    expect("the parked user's events in BigQuery", arrived, {"shared-2", "shared-0", "shared-3"})
    expect("the parked user's events, sent again", new.send(shared), {"duplicate": 3})
