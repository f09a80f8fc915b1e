"""A service whose events are archived gives the same answers as one whose events are not."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from tasks.celery_tasks import wakeups
from tasks.journal import archive, compaction, entries, packing, segments
from tasks.operations import archiving
from tasks.refold import rebuild_jobs
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import flush, switch_on
from tests.events import amended, event, merged, recalled, simulated, voided
from tests.readings import run_task
from tests.site import ROOT
from tests.workers.http.serving import listening, refusal, serving

EVENTS = list({one["event_id"]: one for one in simulated(users=4, days=4)}.values())
RECALLS = [one for one in EVENTS if one["event_type"] == "ItemRecalled" and one["user_id"] == "usr_1"]
LATER = [
    [voided(RECALLS[0]), amended(RECALLS[1], recall_quality=0), voided(late := recalled("usr_1"))],
    [late, merged("usr_2", "usr_1"), {"data": event("Odd", user_id="usr_1", text="猫\\"), "attributes": {"a": "b"}}],
    [*EVENTS[::7], RECALLS[2] | {"recall_quality": (RECALLS[2]["recall_quality"] + 1) % 6}],
]
HOT = "SELECT count(*) FROM projection_engine.journal WHERE event_type NOT LIKE 'projections.%'"


@pytest.fixture
def small(monkeypatch):
    """Many segments, windows and pages, from few events."""
    monkeypatch.setattr(segments, "MOST_EVENTS", 9)
    monkeypatch.setattr(packing, "_STEP_EVENTS", 100)
    monkeypatch.setattr(entries, "PAGE_EVENTS", 50)
    monkeypatch.setattr(archive, "PAGE_BYTES", 20_000)


def without_times(value):
    if isinstance(value, dict):
        return {name: without_times(one) for name, one in value.items() if not name.endswith(("ived_at", "failed_at"))}
    return list(map(without_times, value)) if isinstance(value, list) else value


def exported(site):
    lines = site.cli("events", "export").stdout_bytes.splitlines()
    assert len(lines) > 100
    return lines


def answers(site):
    commands = [
        ("events", "list", "--limit", 10_000),
        ("events", "list", "--user", "usr_1", "--type", "ItemRecalled"),
        ("events", "show", RECALLS[1]["event_id"]),
        ("events", "types"),
        ("show", "usr_1", "--at", len(EVENTS) - 5),
        ("export", "usr_1"),
        ("dlq", "list"),
        ("verify",),
    ]
    found = [without_times(site.json(*command)) for command in commands]
    history = re.sub(r"arrived .*", "", site.cli("history", "usr_1").output)
    return [*found, history, exported(site), site.tables()]


@pytest.mark.slow
def test_everything_gives_the_same_results(new_site, small):
    plain, packed = sites = new_site(), new_site()
    for step in (EVENTS[:300], EVENTS[300:], *LATER):
        assert plain.append(step).accepted == packed.append(step).accepted
        packed.cli("archive", "--days", 0)  # Before the lanes have read them.
        assert packed.value(HOT) == 0
        for site in sites:
            site.project()
    for site in sites:
        site.append([recalled("usr_1", event_id="still in the table")])
        site.load(ROOT / "examples/trouble.py", ROOT / "examples/leaderboard.py", BATCH_SIZE=70)
        assert "leaderboard" in site.cli("wait", "--timeout", 0, status=1).output
        site.sql("TRUNCATE user_item_totals")
        rebuild_jobs.request(site.service, ["progress"], batch_size=100)
        site.project()
    assert packed.rows("trouble_items") and packed.json("dlq", "list")
    assert answers(packed) == answers(plain)
    assert packed.json("erase", "usr_1", "--yes") == plain.json("erase", "usr_1", "--yes")
    assert exported(packed) == exported(plain)
    kept = "SELECT count(*) FROM projection_engine.archived_ids"
    assert (
        packed.value(kept)
        == plain.value(HOT)
        == packed.value("SELECT sum(cardinality(offsets)) FROM projection_engine.segments")
    )


def test_archived_events_are_reread_and_reach_bigquery(site, small):
    site.append([*EVENTS, recalled() | {"event_type": "acme.ItemRecalled"}])
    site.cli("archive", "--days", 0)
    site.configure(EVENT_TYPE_PREFIXES="acme.")
    assert site.json("events", "reread", "--yes")["changed"] == {"ItemRecalled": 1}
    site.cli("archive", "--days", 0)
    with BigQueryDouble() as bigquery:
        switch_on(site, bigquery).cli("bq", "backfill", "journal")
        flush(site)
        assert len({row["event_id"] for row in bigquery.rows["events"]}) == len(EVENTS) + 1
    site.project()
    assert site.rows("user_item_totals", user_id="ann")[0]["total_reviews"] == 1


def test_an_event_that_is_archived_while_it_is_being_read_comes_once(site, small, monkeypatch):
    site.append(EVENTS)
    keys = dict.fromkeys((f"user:usr_{number}" for number in range(1, 5)), (0, len(EVENTS)))
    expected = [entry for page in entries.of_keys(site.service.database, None, keys) for entry in page]
    steps, of_keys = (
        packing.pack(site.connect().database, packing.open_up_to(site.service.database, timedelta())),
        archive.of_keys,
    )
    monkeypatch.setattr(archive, "of_keys", lambda *asked: (next(steps, None), of_keys(*asked))[1])
    assert [entry for page in entries.of_keys(site.service.database, None, keys) for entry in page] == expected
    assert site.value(HOT) < len(EVENTS) / 2


def test_a_run_that_dies_loses_nothing_and_the_next_goes_on(site, small, monkeypatch):
    site.append(EVENTS)
    before, real, other = exported(site), segments.packed, site.connect().database
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(segments, "packed", lambda events: real(events) if other.value(HOT) == len(EVENTS) else 1 / 0)
        archiving.archive(site.service, 0)
    assert 0 < site.value(HOT) < len(EVENTS) and exported(site) == before
    site.configure(ARCHIVE_AFTER_DAYS=0)
    run_task(site.service, wakeups.archive_old_events)
    assert site.value(HOT) == 0 and exported(site) == before


def test_only_old_events_go_and_their_room_is_given_back_while_appends_go_on(site):
    site.append(recalled(f"u{number % 20}", padding=str(number) * 50) for number in range(6000))
    site.sql("UPDATE projection_engine.journal SET received_at = now() - interval '3 days' WHERE position <= 5800")
    site.sql("CLUSTER projection_engine.journal USING journal_pkey")
    before = compaction.size(site.service.database)
    with ThreadPoolExecutor(1) as pool:
        archiving_now, appended = pool.submit(archiving.archive, site.connect(), 2), 0
        while not archiving_now.done() and appended < 100:
            appended += site.append([recalled()]).accepted
    assert (archiving_now.result().events, site.value(HOT)) == (5800, 200 + appended)
    assert archiving.archive(site.service, 2).bytes_after < before / 2


def test_a_stream_that_asks_for_archived_positions_is_told_so_and_damage_is_named(site):
    site.append([recalled(), recalled()])
    site.project()
    site.cli("archive", "--days", 0)
    with serving(site) as api:
        assert "up to position 2 are archived" in refusal(api.get("/api/live?source=journal&after=1"), 410)
        with listening(api, source="journal", after=2) as frames:
            site.append([recalled()])
            assert next(frames)["id"] == "3"
    site.sql("UPDATE projection_engine.segments SET data = set_byte(data, 30, get_byte(data, 30) # 1)")
    assert "segment 1 of the archive is damaged" in site.cli("verify", status=1).output


def test_a_few_new_events_at_the_end_of_the_table_do_not_keep_it_long(site):
    site.append(recalled(f"u{number % 20}", padding=str(number) * 100) for number in range(6000))
    site.sql("UPDATE projection_engine.journal SET received_at = now() - interval '3 days' WHERE position <= 5990")
    site.sql("CLUSTER projection_engine.journal USING journal_pkey")
    done = archiving.archive(site.service, 2)
    assert done.bytes_after < done.bytes_before / 3
