"""Events, gaps, an erased user, and the rows that wait for BigQuery."""

import json
from pathlib import Path

from checking import expect
from read_models import BUILT_IN
from sample_events import recall
from versions import query

TABLES = (*BUILT_IN, "user_handles", "weekly_points", "weekly_leaderboard", "trouble_items")


def story(old, new, doubles):
    events = old.run("simulate --users 4 --days 10 --until 2025-03-01") + Path("events.jsonl").read_text()
    events += recall("first", "cy") + recall("after-a-gap", "cy", aggregate_id="cy", aggregate_version=3)
    events += recall("before-a-gap", "cy", aggregate_id="cy", aggregate_version=1)
    old.run("bq setup")
    old.run("ingest - --wait", events + recall("to-erase", "gone"))
    old.run("erase gone --yes")
    expect("events and rows wait for BigQuery", {"journal", "item_progress_view"} - _waiting().keys(), set())

    yield TABLES

    _check_bigquery(new, doubles.bigquery, events)
    expect("the stored events, sent again", new.ingest(events), {"duplicate": len(events.splitlines())})
    expect("the erased user's events", new.send(recall("to-erase", "gone") + recall("later", "gone")), {"erased": 2})
    with new.http.stream("GET", "live?source=pulse") as stream:
        lines = stream.iter_lines()
        expect("the stream of a live projector starts", "event: ready" in lines, True)
        new.store(recall("new", "cy", 5))
        update = next(json.loads(line[5:]) for line in lines if line.startswith("data:") and "user:cy" in line)
    expect("the fields of a live projector's update", set(update["update"]), {"recalls", "recall_rate"})
    points = query("SELECT user_id, points FROM weekly_points WHERE user_id IN ('cy', 'gone')")
    expect("a new event's rows", points, [("cy", 17)])


def _waiting():
    sql = "SELECT table_name, count(*) FROM projection_engine.bq_sync_queue WHERE sync_status <> 'completed' GROUP BY 1"
    return dict(query(sql))


def _check_bigquery(new, bigquery, events):
    expect("rows in BigQuery before the flush", any(bigquery.rows.values()), False)
    new.run("bq flush")
    expect("rows that still wait for BigQuery", _waiting(), {})
    sent = {one["event_id"]: one for one in map(json.loads, events.splitlines())}
    arrived = {
        (row["event_id"], json.loads(row["data"]) == sent.get(row["event_id"]))
        for row in bigquery.rows["events"]
        if row["event_id"] in sent or row.get("user_id") == "gone"
    }
    expect("the events in BigQuery, and whether each is as it was sent", arrived, {(one, True) for one in sent})
    latest = bigquery.latest("item_progress", "user_id", "item_id")
    progress = {(*key, int(row["total_reviews"])) for key, row in latest.items()}
    stored = set(query("SELECT user_id, item_id, total_reviews FROM item_progress_view"))
    expect("item_progress in BigQuery", progress, stored)
