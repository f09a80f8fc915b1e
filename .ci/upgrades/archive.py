"""The archive. It takes the events of the stories before this one too, so their checks also run on archived events."""

import json

from checking import expect
from sample_events import recall, void
from versions import query

POINTS = "SELECT points FROM weekly_points WHERE user_id = 'ida'"


def story(old, new, doubles):
    archived = recall("archived-1", "ida", 1) + recall("archived-2", "ida", 2) + recall("archived-3", "ida", 3)
    old.store(archived + recall("archived-of-jo", "jo"))
    old.run("archive --days 0")
    with old.http.stream("GET", "live?source=journal&after=0") as stream:
        expect("the status of a stream from an archived position", stream.status_code, 410)
    old.store(recent := recall("not-archived", "ida", 4))

    yield ()

    exported = map(json.loads, new.run("events export --user ida").splitlines())
    sent = [json.loads(line) | {"projections_history": True} for line in (archived + recent).splitlines()]
    expect("the export of archived events", list(exported), sent)
    new.store(void("archived-2", "ida"))
    expect("the points after a void of an archived event", query(POINTS), [(1 + 3 + 4,)])
    expect("an archived id with other content", new.send(recall("archived-1", "ida", 5)), {"rejected": 1})
    expect("archived events, sent again", new.send(archived), {"duplicate": 3})
    before = new.http.get("events/archived-of-jo").status_code
    new.post("users/jo/erase")
    after = new.http.get("events/archived-of-jo").status_code
    expect("the status of an archived event, before and after an erasure", (before, after), (200, 404))
