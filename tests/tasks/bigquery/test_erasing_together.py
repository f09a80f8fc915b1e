"""Many erasures share their DELETE statements, and none is run again for nothing."""

from collections import Counter

import pytest

from models.events.keys import user_key
from tasks.bigquery import deleting, operations
from tasks.bigquery.client import BigQuery
from tasks.operations.erasure import finish, leave_tombstone
from tasks.outbox import records
from tasks.outbox.policy import Pace
from tests.doubles.bigquery_fixtures import flush, one_pass, switch_on
from tests.events import completed, recalled
from tests.site import until
from tests.tasks.bigquery.test_erasure import ORDERS, users

ONCE_EACH = {"events": 2, "item_progress": 1, "daily_stats": 1, "learning_sessions": 1}
# As a release does it, which knows of no other column.
RECORD_AGAIN = "UPDATE projection_engine.bq_erasures SET due_at = now(), problem = NULL"


def study(site, *names):
    site.append([one for user in names for one in (recalled(user), completed(user))])
    site.project()
    flush(site)


def erase(site, *names):
    for key in map(user_key, names):
        leave_tombstone(site.service, key)
        finish(site.service, key)


def deletes_after(site, bigquery, minutes):
    """The statements of a worker's flush, by table, once that much time has passed."""
    columns = [name for name in site.rows("projection_engine.bq_erasures")[0] if name.endswith(("_at", "_for"))]
    shifts = ", ".join(f"{name} = {name} - interval '{minutes} minutes'" for name in columns)
    site.sql(f"UPDATE projection_engine.bq_erasures SET {shifts}")
    bigquery.deletes.clear()
    one_pass(site.service)
    return Counter(bigquery.deletes)


def pending(site):
    return {row["user_id"]: row["problem"] for row in site.rows("projection_engine.bq_erasures")}


@pytest.fixture
def orders(site, bigquery, tmp_path):
    """Switches the sync on, with an application's table among the exports."""
    (module := tmp_path / "late_exports.py").write_text(ORDERS)
    site.sql("CREATE TABLE orders (id int PRIMARY KEY, user_id int); INSERT INTO orders VALUES (1, 42)")

    def send_order(**variables):
        switch_on(site, bigquery, PROJECTOR_MODULES=module, **variables)
        site.sql("SELECT projection_engine.enqueue('orders', 1)")
        one_pass(site.service)

    return send_order


@pytest.mark.parametrize("error", ["denied", "internal"])
def test_due_users_share_each_delete_and_only_the_table_that_fails_is_tried_again(synced, bigquery, error):
    study(synced, "a", "b", "c", "kept")
    bigquery.refuses_deletes["item_progress"] = error
    erase(synced, "a", "b")
    assert deletes_after(synced, bigquery, 1) == ONCE_EACH
    assert deletes_after(synced, bigquery, 1) == {}
    erase(synced, "c")
    assert deletes_after(synced, bigquery, 1) == ONCE_EACH
    assert deletes_after(synced, bigquery, 4) == {}
    assert deletes_after(synced, bigquery, 1) == {"item_progress": 1}
    assert all(words in str(pending(synced)) for words in ("'a'", "'c'", "denied" if error == "denied" else "500"))

    bigquery.refuses_deletes.clear()
    bigquery.deletes.clear()
    flush(synced)
    assert (bigquery.deletes, users(bigquery)) == (["item_progress"], {"kept"})
    assert pending(synced) == {} and synced.rows("projection_engine.bq_erased_events") == []


@pytest.mark.slow
def test_a_user_in_the_streaming_buffer_holds_up_none_whose_rows_were_sent_earlier(synced, bigquery):
    for user in "edcba":
        study(synced, user)
    bigquery.buffered_users = {"a", "b"}
    erase(synced, *"abcde")
    deletes_after(synced, bigquery, 1)
    assert users(bigquery) == pending(synced).keys() == {"a", "b"}
    assert all("streaming buffer" in problem for problem in pending(synced).values())


def test_each_erasure_gives_the_cause_of_a_table_that_still_has_that_user(synced, bigquery):
    study(synced, "a", "b")
    bigquery.refuses_deletes = {"learning_sessions": "quota"}
    erase(synced, "a")
    deletes_after(synced, bigquery, 1)
    bigquery.refuses_deletes |= {"events": "denied"}
    erase(synced, "b")
    deletes_after(synced, bigquery, 1)
    assert "quota" in pending(synced)["a"] and "events is denied" in pending(synced)["b"]


def test_a_new_table_and_a_row_that_is_sent_after_its_table_was_done_are_deleted_too(synced, bigquery, orders):
    bigquery.refuses_deletes["daily_stats"] = "denied"
    erase(synced, "42")
    deletes_after(synced, bigquery, 1)
    orders()
    synced.sql("DELETE FROM projection_engine.bq_sync_queue")
    assert deletes_after(synced, bigquery, 5) == {"daily_stats": 1, "orders": 1}

    orders(BQ_SYNC_RETENTION_HOURS=0)
    assert users(bigquery) == {42}
    bigquery.refuses_deletes.clear()
    assert deletes_after(synced, bigquery, 5) == {}  # It waits for inserts that may be in flight again.
    deletes_after(synced, bigquery, 1)
    assert (users(bigquery), pending(synced)) == (set(), {})


def test_a_queued_row_whose_source_has_no_user_id_column_is_not_sent_after_the_delete(site, bigquery, tmp_path):
    (module := tmp_path / "bought.py").write_text(
        "from models import Export, Field\n"
        "bought = Export('bought', 'bought', [Field('user_id')], payload=lambda row: {'user_id': row['buyer'][:]})\n"
    )
    site.sql("CREATE TABLE bought (id int PRIMARY KEY, buyer text)")
    switch_on(site, bigquery, PROJECTOR_MODULES=module)
    site.sql("INSERT INTO bought VALUES (1, NULL), (2, 'ann'), (3, 'bo')")
    site.sql("SELECT projection_engine.enqueue('bought', id) FROM bought; DELETE FROM bought")
    records.save(site.service.database, "bigquery bought", Pace(), Pace(1, "an outage", wait=3600))
    erase(site, "ann")
    until(lambda: deletes_after(site, bigquery, 1) and not pending(site))
    flush(site)
    assert users(bigquery) == {"bo"}


def test_a_crash_loses_neither_the_erasure_nor_the_tables_that_are_done(synced, bigquery, monkeypatch):
    study(synced, "a", "b")
    erase(synced, "a", "b")
    exists = BigQuery.exists
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(BigQuery, "exists", lambda *asked: 1 / (len(bigquery.deletes) < 3) and exists(*asked))
        deletes_after(synced, bigquery, 1)
    before = Counter(bigquery.deletes)
    assert before + deletes_after(synced, bigquery, 0) == ONCE_EACH and before.total() == 3
    assert (users(bigquery), pending(synced)) == (set(), {})


def test_an_erasure_that_is_recorded_again_meanwhile_starts_again(synced, bigquery, monkeypatch):
    study(synced, "a")
    erase(synced, "a")
    delete = BigQuery.delete_users

    def delete_and_record(client, export, names):
        delete(client, export, names)
        if len(bigquery.deletes) == 3:
            synced.sql(RECORD_AGAIN)

    monkeypatch.setattr(BigQuery, "delete_users", delete_and_record)
    assert deletes_after(synced, bigquery, 1) == {"events": 3} | dict.fromkeys(ONCE_EACH.keys() - {"events"}, 2)


def test_more_users_than_fit_in_a_round_or_a_request_go_in_parts(synced, bigquery, monkeypatch):
    study(synced, *(names := [letter * 200 for letter in "😀😁😂"]))
    erase(synced, *names)
    monkeypatch.setattr(deleting, "USERS_AT_ONCE", 2)
    monkeypatch.setattr("tasks.bigquery.client.MAX_PARAMETER_BYTES", 3000)
    bigquery.max_request_bytes = 4000
    assert deletes_after(synced, bigquery, 1)["daily_stats"] == 3
    assert (users(bigquery), operations.status(synced.service)["erasures"]["pending"]) == (set(), 0)
