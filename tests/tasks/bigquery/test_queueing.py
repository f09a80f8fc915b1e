import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise

import pytest

from models.learning.catalog import ItemMapping
from models.projection.changes import Change
from models.projection.row import table_of
from tasks.bigquery import operations, switch
from tasks.bigquery.backfill import backfill
from tasks.bigquery.changes import queue_rows
from tasks.db import rows
from tasks.db.errors import NotFound
from tasks.projection import checkpoints
from tasks.refold import rebuild_jobs
from tests.alarms import Alarm
from tests.doubles.bigquery_fixtures import flush, one_pass, queue, stats, switch_on, sync_variables
from tests.doubles.bigquery_rows import differences
from tests.events import created, recalled, simulated, studied
from tests.site import until

WAITS_FOR_A_LOCK = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


def assert_all_arrived(site, bigquery):
    site.project()
    flush(site)
    for export in site.service.registry.exports.values():
        assert differences(site.service.database, export, bigquery.latest(export.table, *export.key).values()) == []


def needing_backfill(site):
    return [name for name, table in operations.status(site.service)["tableStats"].items() if table["needsBackfill"]]


def test_the_latest_rows_in_bigquery_equal_postgresql_s(synced, bigquery):
    events = simulated(users=4, days=5)
    for part in (events[::2], events[1::2]):
        synced.append(part)
        synced.project()
    assert_all_arrived(synced, bigquery)
    assert len(bigquery.rows["events"]) == len({event["event_id"] for event in events})
    assert {row["change_operation"] for row in bigquery.rows["item_progress"]} == {"INSERT", "UPDATE"}


def test_awkward_text_stays_text(synced, bigquery):
    names = ["a\tb\nc\r", "\\N", "back\\slash\\", 'it\'s "%s" {x}', "猫😀", "\\."]
    synced.append([*(recalled(name, name) for name in names), *(created(name, name, tags=names) for name in names)])
    synced.project()
    assert {row["user_id"] for row in queue(synced)} == {*names, None}
    assert_all_arrived(synced, bigquery)


def test_a_time_with_an_offset_that_postgresql_cannot_read_is_queued(synced):
    with synced.service.database.transaction() as tx:
        row = Alarm("ann", "a", rings=datetime.fromisoformat("2999-01-02T00:00:00+23:00"))
        queue_rows(tx, [Change(table_of(Alarm), ("ann", "a"), None, row)], ["alarms"])
    assert json.loads(queue(synced)[0]["payload"])["rings"] == "2999-01-01T01:00:00+00:00"


def test_with_sync_off_nothing_is_queued(site):
    site.append([created(), recalled()])
    site.project()
    assert queue(site) == []
    assert "analytics" not in site.service.registry.queues
    assert not operations.status(site.service)["enabled"]


def test_a_change_that_cannot_be_queued_is_not_made(synced):
    synced.sql("ALTER TABLE projection_engine.bq_sync_queue ADD CHECK (table_name <> 'item_mapping')")
    synced.append([created()])
    assert synced.rows("item_mapping") == []


def test_a_rebuild_exports_only_what_it_changes_and_a_removed_row_as_a_delete(synced, bigquery):
    synced.append([recalled(item="cat"), recalled(item="dog")])
    assert_all_arrived(synced, bigquery)
    synced.sql("DELETE FROM projection_engine.journal WHERE position = 2")
    rebuild_jobs.request(synced.service, ["progress"], None, 0)
    synced.project()
    assert [(row["operation"], row["record_id"]) for row in queue(synced, sync_status="pending")] == [
        ("DELETE", '["ann", "dog"]')
    ]
    flush(synced)
    assert list(bigquery.latest("item_progress", "user_id", "item_id")) == [("ann", "cat")]


@pytest.mark.parametrize("told", ["", "false"])
def test_a_process_that_disagrees_still_queues_its_changes(synced, bigquery, told):
    on = synced.variables.copy()
    synced.configure(BQ_SYNC_ENABLED=told)
    switch.worker_starts(synced.service, ["progress"] if told else synced.service.registry.queues)
    synced.append([created(), recalled()])
    synced.project()
    assert operations.status(synced.service)["enabled"]
    synced.configure(**on)
    assert_all_arrived(synced, bigquery)


def test_what_changes_while_sync_is_switched_off_is_reported_and_backfilled(synced, bigquery):
    assert needing_backfill(synced) == []
    synced.configure(BQ_SYNC_ENABLED="false")
    switch.worker_starts(synced.service, ["bigquery"])
    synced.append([created()])
    assert queue(synced) == []
    switch_on(synced, bigquery)
    assert needing_backfill(synced) == ["item_mapping"]
    assert dict(backfill(synced.service))["item_mapping"] == 1
    assert needing_backfill(synced) == []
    assert_all_arrived(synced, bigquery)


def test_switching_on_sees_the_rows_of_a_batch_that_began_while_sync_was_off(site, bigquery):
    site.configure(**sync_variables(bigquery))
    with ThreadPoolExecutor() as pool:
        with site.connect().database.transaction() as tx:
            checkpoints.lock_all(site.service, tx, "catalog")
            rows.write(tx, [Change(table_of(ItemMapping), ("cat",), None, ItemMapping("cat"))], 2**20)
            switching = pool.submit(switch.switch_on, site.service)
            until(lambda: switching.done() or site.value(WAITS_FOR_A_LOCK))
        switching.result()
    assert needing_backfill(site) == ["item_mapping"]


def test_backfill_exports_what_was_there_before(site, bigquery, monkeypatch):
    monkeypatch.setattr("tasks.bigquery.backfill.ROWS_AT_ONCE", 7)
    site.append(simulated(users=3, days=5))
    site.project()
    switch_on(site, bigquery)
    queued = dict(backfill(site.service))
    assert queued == {name: len(site.rows(name)) for name in site.service.registry.exports if name != "journal"}
    assert_all_arrived(site, bigquery)

    events = len(bigquery.rows.pop("events"))
    assert list(backfill(site.service, ["journal"])) == [("journal", events)]
    assert_all_arrived(site, bigquery)
    with pytest.raises(NotFound, match="'events'; there are journal"):
        list(backfill(site.service, ["events"]))


def test_backfill_waits_for_a_row_that_is_being_changed_and_holds_no_other_meanwhile(synced):
    synced.append([created("a", "old"), created("b", "old"), created("c", "old")])
    with ThreadPoolExecutor() as pool:
        with synced.connect().database.transaction() as tx:
            tx.run("UPDATE item_mapping SET title = 'new' WHERE item_id = 'b'")
            running = pool.submit(lambda: list(backfill(synced.service, ["item_mapping"])))
            until(lambda: synced.value(WAITS_FOR_A_LOCK))
            tx.run("SELECT FROM item_mapping FOR UPDATE NOWAIT")
            drawn = tx.value("SELECT projection_engine.bq_stamp()")
        assert running.result() == [("item_mapping", 3)]
    copy = queue(synced, record_id="b")[-1]
    assert (json.loads(copy["payload"])["title"], copy["stamp"] > drawn) == ("new", True)


def test_stamps_go_on_rising_after_a_restore_and_after_the_clock_is_set_back(synced, bigquery):
    synced.append([created(title="lost with the database")])
    flush(synced)
    synced.sql("""
        DELETE FROM item_mapping; TRUNCATE projection_engine.bq_sync_queue RESTART IDENTITY;
        ALTER SEQUENCE projection_engine.bq_stamps RESTART
    """)
    synced.append([created(title="after the restore")])
    flush(synced)
    before, after = bigquery.rows["item_mapping"]
    assert before["change_stamp"] < after["change_stamp"]
    assert bigquery.requests[0].insert_ids != bigquery.requests[1].insert_ids

    ahead = synced.value("SELECT setval('projection_engine.bq_stamps', projection_engine.bq_stamp() + 3600000000)")
    assert synced.value("SELECT projection_engine.bq_stamp()") > ahead


def test_completed_rows_are_pruned_and_stay_in_the_totals(synced):
    synced.append([created("old"), created("new")])
    flush(synced)
    synced.sql("UPDATE projection_engine.bq_sync_queue SET synced_at = now() - interval '25 hours' WHERE id = 1")
    one_pass(synced.service)
    assert [row["id"] for row in queue(synced)] == [2]
    assert stats(synced) == {"completed": 2}
    assert len(synced.rows("projection_engine.bq_counts")) == 1


def test_the_status_counts_overdue_rows_and_gives_the_oldest_one_s_age(synced, bigquery):
    synced.append([created("a"), created("b"), created("c"), studied()])
    for row, age in ((1, "2 hours"), (2, "90 seconds")):
        synced.sql(
            "UPDATE projection_engine.bq_sync_queue SET created_at = now() - %s::interval WHERE id = %s", [age, row]
        )
    bigquery.fail("denied")
    flush(synced)
    found = operations.status(synced.service)
    assert (found["overdueCount"], round(found["oldestPendingSeconds"] / 3600)) == (2, 2)
    assert found["queueStats"] == {"pending": 3, "syncing": 0, "completed": 0, "failed": 0}
    assert (found["lastSyncAt"], found["lastError"]) == (None, found["tableStats"]["item_mapping"]["problem"])
    bigquery.heal()
    flush(synced)
    found = json.loads(json.dumps(operations.status(synced.service)))
    assert (found["overdueCount"], found["oldestPendingSeconds"]) == (0, None)
    assert found["lastSyncAt"] > found["lastErrorAt"]
    assert found["tableStats"]["item_mapping"].items() >= {"pending": 0, "synced": 3, "problem": None}.items()


def test_writers_at_once_do_not_take_the_stamps_back_while_the_clock_is_behind(synced):
    synced.sql("SELECT setval('projection_engine.bq_stamps', projection_engine.bq_stamp() + 3600000000)")
    draw = "SELECT array_agg(projection_engine.bq_stamp()) FROM generate_series(1, 20000)"
    with ThreadPoolExecutor() as pool:
        drawn = list(pool.map(synced.value, [draw] * 3))
    assert sum(later <= earlier for stamps in drawn for earlier, later in pairwise(stamps)) == 0
