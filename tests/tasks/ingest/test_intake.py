import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

from models.events.message import Message
from tasks.ingest import admission, intake
from tasks.journal import entries
from tasks.projection import lanes
from tests.events import created, event, recalled
from tests.interleaving import WAITING_FOR_A_LOCK
from tests.site import until
from tests.trail import trails


def test_a_batch_is_sorted_into_new_duplicate_conflicting_and_invalid(site):
    first, second = recalled(), recalled()
    site.append([first])

    respelled = json.dumps(dict(reversed(first.items())), indent=1).encode()
    receipt = site.append([respelled, second, b"{", second, first | {"recall_quality": 0}])

    assert (receipt.position, receipt.accepted, receipt.duplicate) == (2, 1, 2)
    assert [(one.message.line, one.reason.split()[0]) for one in receipt.rejections] == [(3, "the"), (5, "event_id")]
    assert [bytes(row["data"]) for row in site.rows("projection_engine.rejected")] == [b"{"]
    [letter] = site.json("dlq", "list")
    assert (letter["projector"], letter["event_id"]) == (None, first["event_id"])
    assert site.rows("projection_engine.parked") == []


def test_the_same_body_under_another_event_type_is_a_conflict(site):
    data = b'{"event_id": "1", "occurred_at": "2024-03-01T09:00:00Z"}'
    receipt = intake.append(site.service, [Message(data, {"event_type": name}) for name in ("Opened", "Closed")])
    assert (receipt.accepted, receipt.duplicate, len(receipt.rejections)) == (1, 0, 1)


def test_a_message_is_acknowledged_only_once_other_connections_can_see_it(site):
    heads = []
    message = Message(json.dumps(recalled()).encode())
    intake.append(site.service, [message], lambda: heads.append(entries.head(site.service.database)))
    assert heads == [1]


def test_the_original_bytes_and_attributes_are_kept(site):
    data = b' {"event_id":"1", "occurred_at":"2024-03-01 09:00:00Z","x":"\\u0000\\ud800"}'
    intake.append(site.service, [Message(data, {"event_type": "Novel", "trace": "a\0b"})])

    [row] = site.rows("projection_engine.journal")
    assert (bytes(row["data"]), row["event_type"], row["ordering_key"]) == (data, "Novel", "event:1")
    assert json.loads(row["attributes"])["trace"] == "a\0b"


def test_an_inline_projector_is_readable_when_the_append_returns(site):
    site.append([recalled(), created("cat", "猫", tags=['a"b', "c\\", "NULL", ""])])
    [row] = site.rows("item_mapping")
    assert (row["title"], row["tags"]) == ("猫", ['a"b', "c\\", "NULL", ""])


def test_a_batch_sends_one_task_for_each_lane_of_each_interested_projector(site):
    sent = []
    users = [f"user {number}" for number in range(50)]
    messages = [Message(json.dumps(one).encode()) for one in [*map(recalled, users), event("Novel"), created()]]
    intake.append(replace(site.service, wake=sent.extend), messages)

    woken = [(one.queue, one.arguments["lane"]) for one in sent if one.task == "projections.project"]
    assert sorted(woken) == [(name, lane) for name in ("progress", "sessions", "stats") for lane in (0, 1)]


def test_a_slow_commit_is_not_skipped_by_a_reader_who_runs_meanwhile(site, trail):
    slow, quick = recalled(), recalled()
    site.sql("""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END';
        CREATE TRIGGER stall AFTER INSERT ON projection_engine.journal
        FOR EACH ROW WHEN (NEW.position = 1) EXECUTE FUNCTION stall()
    """)
    file = site.folder / "quick.jsonl"
    file.write_text(json.dumps(quick))
    with ThreadPoolExecutor() as pool, site.connect().database.transaction(idle=120) as gate:
        gate.run("SELECT pg_advisory_xact_lock(7)")
        pool.submit(site.append, [slow])
        until(lambda: site.value(WAITING_FOR_A_LOCK) == 1)
        overtaking = pool.submit(site.run, "ingest", file)
        until(lambda: overtaking.done() or site.value(WAITING_FOR_A_LOCK) == 2)
        for lane in (0, 1):
            lanes.project(site.service, trail.projector, lane)
    site.project()

    assert trail.applied() == trails([slow, quick])


def test_concurrent_appends_of_overlapping_batches_store_each_event_once(site, monkeypatch):
    monkeypatch.setattr(site.service.append_queue, "held", lambda *_: nullcontext())
    events = [recalled(f"user {number % 7}") for number in range(400)]
    with ThreadPoolExecutor(4) as pool:
        receipts = list(pool.map(site.append, [events[start : start + 40] for start in range(0, 400, 10)]))

    assert sum(receipt.accepted for receipt in receipts) == 400
    assert [row["position"] for row in site.rows("projection_engine.journal")] == list(range(1, 401))


def test_an_append_goes_through_while_redis_is_away(new_site, nobody):
    site = new_site(REDIS_URL=f"redis://{nobody}/0")
    assert site.append([recalled()]).accepted == 1
    assert "Redis is not available" in site.cli("status").stdout


def test_gaps_are_listed_with_their_age_until_they_are_filled(site):
    versions = {number: recalled(aggregate_id="deck", aggregate_version=number) for number in range(1, 7)}
    site.append([versions[1], versions[6]])
    site.sql("UPDATE projection_engine.gaps SET noticed_at = now() - interval '3 hours'")
    site.append([versions[3]])

    assert [line.split() for line in site.cli("gaps").stdout.splitlines()[1:]] == [
        ["deck", "2", "2", "3", "h", "user:ann", "-"],
        ["deck", "4", "5", "3", "h", "user:ann", "-"],
    ]
    assert site.json("gaps", "--older-than", 20_000) == []
    site.append(versions.values())
    assert site.cli("gaps").stdout == "no gaps\n"


def test_lanes_without_events_are_woken_now_and_then(site, monkeypatch):
    monkeypatch.setattr(admission, "_WAKE_ALL_EVERY", 3)
    woken = []
    site.service = replace(site.service, wake=woken.extend)
    for lanes_woken in (1, 1, 2, 1):
        woken.clear()
        site.append([recalled()])
        assert len({work.merge for work in woken if work.queue == "stats"}) == lanes_woken
