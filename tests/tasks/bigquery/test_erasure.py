from concurrent.futures import ThreadPoolExecutor

from models.events.keys import user_key
from tasks.bigquery import operations
from tasks.operations.erasure import erase
from tests.doubles.bigquery_fixtures import flush, one_pass, queue, stats, switch_on
from tests.events import completed, event, recalled
from tests.site import until

ANN = "ann's `x` \\"
ORDERS = """
from models import Export, Field

orders = Export("orders", "orders", [Field("id", "INT64"), Field("user_id", "INT64")])
"""


def study(site):
    site.append([one for user in (ANN, "bob") for one in (recalled(user), completed(user))])
    site.project()


def flush_when_due(site):
    site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    one_pass(site.service)
    return operations.status(site.service)["erasures"]


def users(bigquery):
    return {row["user_id"] for rows in bigquery.rows.values() for row in rows}


def test_erasing_clears_the_queue_at_once_and_bigquery_when_the_streaming_buffer_allows(synced, bigquery):
    study(synced)
    sent = flush(synced)
    study(synced)
    erase(synced.service, user_key(ANN))
    assert "`x`" not in str(queue(synced))
    assert stats(synced) == {"completed": sent, "pending": len(queue(synced, sync_status="pending"))}
    flush(synced)
    assert users(bigquery) == {ANN, "bob"}

    bigquery.streaming_buffer_seconds = 1800
    waiting = flush_when_due(synced)
    assert (waiting["pending"], "streaming buffer" in waiting["problem"]) == (1, True)
    bigquery.streaming_buffer_seconds = 0
    assert flush_when_due(synced) == {"pending": 0, "problem": None}
    assert users(bigquery) == {"bob"}


def test_the_delete_waits_for_a_send_in_flight(synced, bigquery):
    synced.configure(TIMING__BIGQUERY_STUCK=0.02)
    study(synced)
    bigquery.fail("hang", times=1, table="item_progress")
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(flush, synced)
        until(bigquery.hanging.is_set)
        erase(synced.service, user_key(ANN))
        assert [row["payload"] for row in queue(synced, user_id=ANN)] == [None]
        assert flush_when_due(synced)["pending"] == 1
        until(lambda: synced.value("SELECT due_at > now() FROM projection_engine.bq_erasures"))
        assert not bigquery.deletes
        bigquery.heal()
        sending.result()
    assert ANN in users(bigquery)
    until(lambda: not flush_when_due(synced)["pending"])
    assert (users(bigquery), queue(synced, user_id=ANN)) == ({"bob"}, [])


def test_an_erasure_outlasts_an_outage_and_skips_a_table_that_is_not_there(synced, bigquery):
    study(synced)
    flush(synced)
    del bigquery.tables["daily_stats"], bigquery.rows["daily_stats"]
    erase(synced.connect(BQ_SYNC_ENABLED=""), user_key(ANN))
    bigquery.fail("unavailable")
    assert "503" in flush_when_due(synced)["problem"]
    bigquery.heal()
    flush(synced)
    assert users(bigquery) == {"bob"}


def test_where_sync_was_never_on_an_erasure_keeps_no_trace_of_the_user(site):
    study(site)
    erase(site.service, user_key(ANN))
    assert site.rows("projection_engine.bq_erasures") == []


def test_a_table_that_refuses_the_delete_keeps_no_user_in_the_other_tables(synced, bigquery):
    study(synced)
    flush(synced)
    erase(synced.service, user_key(ANN))
    erase(synced.service, user_key("bob"))
    bigquery.fail("denied", table="events")
    synced.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    flush(synced)
    waiting = operations.status(synced.service)["erasures"]
    assert (waiting["pending"], "events is denied" in waiting["problem"]) == (2, True)
    assert [table for table, rows in bigquery.rows.items() if rows] == ["events"]


def test_a_user_id_that_is_a_number_in_bigquery_is_erased_too(site, bigquery, tmp_path):
    (module := tmp_path / "order_exports.py").write_text(ORDERS)
    switch_on(site, bigquery, PROJECTOR_MODULES=module)
    site.sql("CREATE TABLE orders (id int PRIMARY KEY, user_id int); INSERT INTO orders VALUES (1, 42), (2, 43)")
    site.sql("SELECT projection_engine.enqueue('orders', id) FROM orders")
    flush(site)
    erase(site.service, user_key("42"))
    assert flush_when_due(site) == {"pending": 0, "problem": None}
    assert users(bigquery) == {43}


def test_an_error_that_quotes_the_user_s_row_goes_with_the_user(synced, bigquery):
    bigquery.tables["daily_stats"]["schema"]["fields"][0]["type"] = "INT64"
    synced.append([recalled(ANN)])
    synced.project()
    flush(synced)
    assert "`x`" in operations.status(synced.service)["lastError"]
    erase(synced.service, user_key(ANN))
    assert "`x`" not in str(synced.rows("projection_engine.bq_tables"))


def test_a_dead_worker_s_claim_on_a_table_that_is_no_longer_exported_does_not_block_an_erasure(synced, bigquery):
    synced.sql("""
        INSERT INTO projection_engine.bq_tables (table_name, needs_backfill) VALUES ('gone', false);
        INSERT INTO projection_engine.bq_sync_queue
            (table_name, record_id, operation, stamp, user_id, sync_status, claim)
        VALUES ('gone', '1', 'INSERT', 1, 'bob', 'syncing', 7)
    """)
    erase(synced.service, user_key("bob"))
    assert [flush_when_due(synced)["pending"] for _ in range(2)] == [1, 0]


def test_an_erasure_succeeds_only_once_bigquery_has_deleted_the_rows(synced, bigquery):
    def pending():
        return str(erase(synced.service, user_key(ANN)).get("pending"))

    study(synced)
    flush(synced)
    assert "in flight" in pending()
    bigquery.streaming_buffer_seconds = 1800
    flush_when_due(synced)
    assert "streamed in the last half hour" in pending()
    assert "BigQuery still has the rows" in synced.cli("readmit", ANN, status=1).stderr
    assert "the sync is off" in str(erase(synced.connect(BQ_SYNC_ENABLED="false"), user_key(ANN)))
    bigquery.streaming_buffer_seconds = 0
    flush_when_due(synced)
    assert (pending(), users(bigquery)) == ("None", {"bob"})


def test_an_undeclared_event_whose_user_is_in_its_metadata_leaves_bigquery_too(synced, bigquery):
    synced.append([event("Viewed", event_id=f"of {user}", metadata={"user_id": user}) for user in (ANN, "bob")])
    synced.project()
    flush(synced)
    erase(synced.service, user_key(ANN))
    flush_when_due(synced)
    assert [row["event_id"] for row in bigquery.rows["events"]] == ["of bob"]
