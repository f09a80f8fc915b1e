"""Voids, amendments and merges. Each case has a user of its own, and is judged by that user's points."""

import json

from checking import eventually, expect
from sample_events import event, recall, void
from versions import query


def story(old, new, doubles):
    old.store(recall("kept", "voider", 3) + recall("voided", "voider", 5) + void("voided", "voider"))
    old.store(recall("amended", "amender", 1) + _amend("amended", "amender", 4, "2025-02-22"))
    old.store(recall("counts", "early", 2) + void("void-target", "early"))
    old.store(_amend("amendment-target", "early", 5, "2025-02-22"))
    old.store(recall("of-guest", "guest", 1) + recall("of-member", "member", 2))
    old.post("users/guest/merge", into_user_id="member")
    old.store(recall("after-the-merge", "guest", 3))
    stored = {"voider": 3, "amender": 4, "early": 2, "member": 1 + 2 + 3}
    # A merge moves the guest's events in the background, and no wait for a position covers that.
    eventually("the corrected users' points in the release", _points, stored)

    yield ()

    new.post("bq-sync/flush")
    rows = doubles.bigquery.rows["events"]
    rows[:] = [{"user_id": None} | row for row in rows]  # A field that is NULL is not sent.
    copies = doubles.bigquery.latest("events", "user_id", "event_id")
    qualities = {key: json.loads(row["data"]).get("recall_quality") for key, row in copies.items()}
    wanted = {("voider", "voided"): None, ("amender", "amended"): 4, ("guest", "of-guest"): None}
    wanted |= {("member", "of-guest"): 1}
    expect("corrected events in BigQuery", {key: qualities.get(key) for key in wanted}, wanted)

    again = recall("voided", "voider", 5) + void("voided", "voider") + recall("of-guest", "guest", 1)
    expect("corrected events, sent again", new.send(again), {"duplicate": 3})
    new.store(recall("void-target", "early", 3) + recall("amendment-target", "early", 1))
    expect("the points after the targets of waiting corrections came", _points()["early"], 2 + 5)
    new.store(_amend("amended", "amender", 2, "2025-02-21"))
    expect("the points after an amendment older than the stored one", _points()["amender"], 4)
    new.post("events/restore", event_ids=["voided"])
    new.store(recall("later-of-guest", "guest", 5) + recall("later-of-voider", "voider", 1))
    wanted = stored | {"voider": 3 + 5 + 1, "early": 2 + 5, "member": stored["member"] + 5}
    expect("the points after a restore, and after an event of the merged guest", _points(), wanted)
    expect("the user for whom the guest's id answers", new.get("users/guest/progress")["user_id"], "member")


def _amend(target, user, quality, day):
    fields = {"event": json.loads(recall(target, user, quality)), "occurred_at": f"{day}T09:00:00Z"}
    return event("projections.Amended", f"amend-{target}-{day}", user, **fields)


def _points():
    users = "'voider', 'amender', 'early', 'guest', 'member'"
    return dict(query(f"SELECT user_id, points FROM weekly_points WHERE user_id IN ({users})"))
