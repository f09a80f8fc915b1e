from concurrent.futures import ThreadPoolExecutor

from tasks.bigquery import operations
from tasks.bigquery.flushing import flush_slice
from tasks.erasure import erase
from tests.doubles.bigquery_fixtures import flush, queue, stats
from tests.events import completed, recalled
from tests.site import until

ANN = "ann's `x` \\"


def study(site):
    site.append([event for user in (ANN, "bob") for event in (recalled(user), completed(user))])
    site.project()


def flush_when_due(site):
    site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    flush_slice(site.service)
    return operations.status(site.service)["erasures"]


def users(bigquery):
    return {row["user_id"] for rows in bigquery.rows.values() for row in rows}


def test_erasing_clears_the_queue_at_once_and_bigquery_when_the_streaming_buffer_allows(synced, bigquery):
    study(synced)
    sent = flush(synced)
    study(synced)
    erase(synced.service, ANN)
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
    study(synced)
    bigquery.fail("hang", times=1, table="item_progress")
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(flush, synced)
        until(bigquery.hanging.is_set)
        erase(synced.service, ANN)
        assert [row["payload"] for row in queue(synced, user_id=ANN)] == [None]
        assert flush_when_due(synced)["pending"] == 1
        bigquery.heal()
        sending.result()
    assert ANN in users(bigquery)
    until(lambda: not flush_when_due(synced)["pending"])
    assert (users(bigquery), queue(synced, user_id=ANN)) == ({"bob"}, [])


def test_an_erasure_outlasts_an_outage_and_skips_a_table_that_is_not_there(synced, bigquery):
    study(synced)
    flush(synced)
    del bigquery.tables["daily_stats"], bigquery.rows["daily_stats"]
    erase(synced.connect(BQ_SYNC_ENABLED=""), ANN)
    bigquery.fail("unavailable")
    assert "503" in flush_when_due(synced)["problem"]
    bigquery.heal()
    flush(synced)
    assert users(bigquery) == {"bob"}


def test_where_sync_was_never_on_an_erasure_keeps_no_trace_of_the_user(site):
    study(site)
    erase(site.service, ANN)
    assert site.rows("projection_engine.bq_erasures") == []
