from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.doubles.bigquery_fixtures import flush, one_pass, stats
from tests.doubles.bigquery_rows import differences
from tests.events import created, recalled, simulated
from tests.site import until

pytestmark = pytest.mark.slow


def test_flushes_run_one_at_a_time_and_send_no_row_twice(synced, bigquery):
    synced.configure(BQ_SYNC_BATCH_SIZE=5)
    synced.append([created(f"item{number}") for number in range(300)])
    bigquery.fail("hang", times=1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(flush, synced)
        until(bigquery.hanging.is_set)
        others = pool.map(flush, [synced] * 2)
        assert one_pass(synced.service) is None
        assert stats(synced) == {"syncing": 50, "pending": 250}
        bigquery.heal()
        assert first.result() + sum(others) == 300
    assert len(bigquery.rows["item_mapping"]) == len(bigquery.latest("item_mapping", "item_id")) == 300


def test_projection_goes_on_while_bigquery_hangs_and_a_killed_worker_s_rows_come_back(synced, bigquery):
    synced.configure(BQ_SYNC_INTERVAL_SECONDS=0.2, BQ_SYNC_RETRY_SECONDS=0.02, BQ_SYNC_TIMEOUT_SECONDS=120)
    synced.append(simulated(users=3, days=4))
    bigquery.fail("hang")
    synced.beat()
    worker = synced.worker()
    until(bigquery.hanging.is_set)
    synced.append([recalled("late")])
    synced.cli("wait")
    assert synced.rows("item_progress_view", user_id="late")
    assert stats(synced)["syncing"]

    worker.kill()
    bigquery.heal()
    until(lambda: any(bigquery.rows.values()))
    bigquery.rows.clear()  # As if the request had died with its sender.
    bigquery.fail("unavailable", times=12)
    synced.worker("bigquery")
    until(lambda: list(stats(synced)) == ["completed"])
    for export in synced.service.registry.exports.values():
        assert differences(synced.service.database, export, bigquery.latest(export.table, *export.key).values()) == []


def test_a_table_whose_request_hangs_holds_up_no_other_in_the_same_flush(synced, bigquery):
    synced.configure(BQ_SYNC_TIMEOUT_SECONDS=600, TIMING__BIGQUERY_STUCK=0.02)
    worker = synced.connect(DATABASE_MAX_CONNECTIONS="2")
    synced.append([created("before")])
    synced.project()
    bigquery.fail("hang", table="events")
    with ThreadPoolExecutor() as pool:
        flushing = pool.submit(one_pass, worker)
        try:
            until(lambda: stats(synced) == {"syncing": 1, "completed": 1})
            synced.append([created("meanwhile")])
            until(lambda: stats(synced) == {"syncing": 1, "completed": 2})
        finally:
            bigquery.heal()
    assert (flushing.result().count, stats(synced)) == (3, {"completed": 3})


def test_a_table_has_as_many_requests_in_flight_as_it_is_allowed(synced, bigquery):
    synced.configure(BQ_SYNC_BATCH_SIZE=5, BQ_SYNC_CONCURRENCY=2)
    synced.append([created(f"item{number}") for number in range(30)])
    bigquery.fail("hang", times=1)
    with ThreadPoolExecutor() as pool:
        flushing = pool.submit(flush, synced)
        try:
            until(lambda: len(bigquery.rows["item_mapping"]) == 15)
        finally:
            bigquery.heal()
    assert flushing.result() == len(bigquery.rows["item_mapping"]) == 30
