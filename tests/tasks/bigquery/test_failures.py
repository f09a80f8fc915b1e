"""Each kind of failure, through Google's client. `flush` ends a table's wait, so each call is one more attempt."""

import pytest

from tasks.bigquery import operations
from tasks.bigquery.client import explained
from tasks.db.errors import Problem
from tests.doubles.bigquery import MAX_REQUEST_BYTES
from tests.doubles.bigquery_fixtures import flush, one_pass, queue, stats
from tests.doubles.google_tokens import credentials_at, token_endpoint
from tests.events import created, event

WAIT = "SELECT extract(epoch FROM retry_at - changed_at)::float FROM projection_engine.sinks WHERE name = %s"


def queue_items(site, count, prefix="item", **fields):
    """Their projector is inline, so only `item_mapping` gets rows until the lanes run."""
    site.append([created(f"{prefix}{number:04}", **fields) for number in range(count)])


def sizes(bigquery):
    """The rows of each request since the last look."""
    requests, bigquery.requests = bigquery.requests, []
    return [len(request.insert_ids) for request in requests]


def problem(site):
    return operations.status(site.service)["tableStats"]["item_mapping"]["problem"]


@pytest.mark.slow
def test_a_flush_sends_batches_until_nothing_is_due(synced, bigquery):
    queue_items(synced, 1250)
    assert flush(synced) == 1250
    assert sizes(bigquery) == [100] * 12 + [50]
    assert len({row["item_id"] for row in bigquery.rows["item_mapping"]}) == 1250
    assert all(row["synced_at"] and row["sync_status"] == "completed" for row in queue(synced))
    assert (flush(synced), sizes(bigquery)) == (0, [])


def test_batches_stay_within_the_byte_limit_as_the_client_escapes_them(synced, bigquery):
    queue_items(synced, 12, title="猫" * 160_000)
    assert flush(synced) == 12
    assert max(request.size for request in bigquery.requests) < MAX_REQUEST_BYTES
    assert sizes(bigquery) == [10, 2]


@pytest.mark.parametrize("others_are_stopped", [False, True])
def test_an_invalid_row_fails_with_its_reason_and_the_rest_go_in(synced, bigquery, others_are_stopped):
    title = next(field for field in bigquery.tables["item_mapping"]["schema"]["fields"] if field["name"] == "title")
    title["type"] = "INT64"
    synced.append([created("a", "1"), created("b", "two"), created("c", "3")])
    bigquery.fail("stopped", times=int(others_are_stopped))
    assert flush(synced) == 2
    assert [row["item_id"] for row in bigquery.rows["item_mapping"]] == ["a", "c"]
    (failed,) = queue(synced, sync_status="failed")
    assert failed["last_error"] == "invalid: title: Cannot convert value: two"
    assert (problem(synced), flush(synced)) == (None, 0)

    title["type"] = "STRING"
    assert operations.retry(synced.service, [failed["id"], 1, 2**70]) == {"ok": True, "retriedCount": 1}
    assert (flush(synced), stats(synced)) == (1, {"completed": 3})


@pytest.mark.parametrize("others_are_stopped", [False, True])
def test_rows_wait_for_a_new_column_and_use_up_no_attempt(synced, bigquery, others_are_stopped):
    fields = bigquery.tables["item_mapping"]["schema"]["fields"]
    fields.remove(category := next(field for field in fields if field["name"] == "category"))
    synced.append([created("a", category="noun"), created("b", category=None), created("c", category="verb")])
    bigquery.fail("stopped", times=int(others_are_stopped))
    early = sum(flush(synced) for _ in range(7))
    assert early == (0 if others_are_stopped else 1)
    assert {(row["retry_count"], row["sync_status"] == "failed") for row in queue(synced)} == {(0, False)}
    assert "no such field: category" in problem(synced) and "projections bq setup" in problem(synced)
    fields.append(category)
    assert (early + flush(synced), problem(synced), stats(synced)) == (3, None, {"completed": 3})


def test_a_value_that_reads_like_a_missing_column_fails_only_its_row(synced, bigquery):
    bigquery.tables["item_mapping"]["schema"]["fields"][2]["type"] = "INT64"
    synced.append([created("a", "no such field: title."), created("b", "2")])
    assert (flush(synced), problem(synced), stats(synced)) == (1, None, {"completed": 1, "failed": 1})


def test_revoked_credentials_are_not_an_outage():
    with token_endpoint("invalid_grant") as address, pytest.raises(Problem) as raised, explained("dataset"):
        credentials, transport = credentials_at(address)
        credentials.refresh(transport)
    assert raised.type is Problem
    assert "does not accept the credentials (invalid_grant" in str(raised.value)


@pytest.mark.parametrize("fault", ["unavailable", "internal", "rate_limit", "drop", "row_errors", "hang"])
def test_a_transient_failure_is_retried_after_a_wait(synced, bigquery, fault):
    patient = synced.service
    synced.configure(BQ_SYNC_TIMEOUT_SECONDS=0.1 if fault == "hang" else 20)
    queue_items(synced, 3)
    bigquery.fail(fault, times=1)
    assert flush(synced) == 0
    assert [(row["sync_status"], row["retry_count"]) for row in queue(synced)] == [("pending", 1)] * 3
    assert synced.value(WAIT, ["bigquery item_mapping"]) == 5
    assert "BigQuery" in problem(synced)
    assert operations.flush(patient)["flushedCount"] == 3
    assert (problem(synced), stats(synced)) == (None, {"completed": 3})


def test_five_failures_end_in_failed_and_the_waits_double_up_to_five_minutes(synced, bigquery):
    queue_items(synced, 1)
    bigquery.fail("unavailable")
    seen = []
    for _ in range(8):
        flush(synced)
        (row,) = queue(synced)
        seen.append((row["sync_status"], row["retry_count"], synced.value(WAIT, ["bigquery item_mapping"])))
    assert seen == [
        *(("pending", 1, 5), ("pending", 2, 10), ("pending", 3, 20), ("pending", 4, 40)),
        *(("failed", 5, 80), ("failed", 5, 160), ("failed", 5, 300), ("failed", 5, 300)),
    ]
    assert "503 backendError" in row["last_error"]


def test_an_outage_gets_only_probes_and_afterwards_even_its_failed_rows_arrive(synced, bigquery):
    queue_items(synced, 250)
    bigquery.fail("unavailable")
    for _ in range(14):
        flush(synced)
    assert sizes(bigquery) == [100] + [1] * 13
    assert stats(synced) == {"pending": 247, "failed": 3}
    assert operations.clear_failed(synced.service)["clearedCount"] == 0
    bigquery.heal()
    assert flush(synced) == 250
    assert len(bigquery.rows["item_mapping"]) == 250


def test_nothing_is_sent_before_the_wait_is_over(synced, bigquery):
    synced.configure(BQ_SYNC_RETRY_SECONDS=600)
    queue_items(synced, 3)
    bigquery.fail("unavailable", times=1)
    assert [one_pass(synced.service).count for _ in range(3)] == [0, 0, 0]
    assert sizes(bigquery) == [3]


def test_a_repeated_row_has_the_same_insert_id(synced, bigquery):
    queue_items(synced, 2)
    bigquery.fail("lost_reply", times=1)
    assert [flush(synced), flush(synced)] == [0, 2]
    first, *again = bigquery.requests
    assert first.insert_ids == [insert_id for request in again for insert_id in request.insert_ids]
    assert len(set(first.insert_ids)) == len(bigquery.latest("item_mapping", "item_id")) == 2


def test_a_quota_brings_smaller_batches_and_longer_waits_until_it_has_passed(synced, bigquery):
    queue_items(synced, 101)
    bigquery.fail("quota", times=2)
    waits = [(flush(synced), synced.value(WAIT, ["bigquery item_mapping"])) for _ in range(2)]
    assert waits == [(0, 60), (0, 120)]
    assert "quota" in problem(synced)
    assert {row["retry_count"] for row in queue(synced)} == {0}
    assert flush(synced) == 101
    assert sizes(bigquery) == [100, 1, 1, 25, 25, 25, 25]

    synced.configure(BQ_SYNC_INTERVAL_SECONDS=0.000001)
    queue_items(synced, 850, prefix="later")
    assert flush(synced) == 850
    assert sizes(bigquery) == [25] * 10 + [50] * 10 + [100]


@pytest.mark.parametrize("fault", ["too_large", "too_large_413", "drop"])
def test_batches_shrink_until_a_request_is_small_enough(synced, bigquery, fault):
    bigquery.max_request_bytes, bigquery.oversize_fault = 8000, fault
    queue_items(synced, 300)
    assert sum(flush(synced) for _ in range(3)) == 300
    assert len(bigquery.rows["item_mapping"]) == 300
    sizes(bigquery)
    queue_items(synced, 100, prefix="later")
    assert (flush(synced), sizes(bigquery)) == (100, [25] * 4)


def test_a_row_that_alone_is_too_large_fails_and_slows_nothing(synced, bigquery):
    bigquery.max_request_bytes = 50_000
    synced.append([created("a"), created("b", "x" * 60_000), created("c"), created("d")])
    assert flush(synced) == 3
    assert "too large" in queue(synced, sync_status="failed")[0]["last_error"]
    sizes(bigquery)
    queue_items(synced, 100)
    assert (flush(synced), sizes(bigquery)) == (100, [100])


def test_a_row_that_breaks_every_request_it_is_in_holds_up_no_other_for_good(synced, bigquery):
    bigquery.max_request_bytes, bigquery.oversize_fault = 50_000, "internal"
    synced.append([created("a"), created("b", "x" * 60_000), *(created(f"c{number}") for number in range(9))])
    assert sum(flush(synced) for _ in range(8)) == 10
    assert [row["record_id"] for row in queue(synced, sync_status="failed")] == ['["b"]']


@pytest.mark.parametrize(
    ("fault", "advice"),
    [("unauthorized", "BQ_SYNC_CREDENTIALS_PATH"), ("denied", "roles/bigquery.dataEditor"), ("not_found", "bq setup")],
)
def test_a_table_waits_for_what_an_operator_must_fix_while_the_others_go_on(synced, bigquery, fault, advice):
    queue_items(synced, 3)
    synced.project()
    bigquery.fail(fault, table="item_mapping")
    assert [flush(synced) for _ in range(7)] == [3, 0, 0, 0, 0, 0, 0]
    assert advice in problem(synced)
    assert {(row["sync_status"], row["retry_count"]) for row in queue(synced, table_name="item_mapping")} == {
        ("pending", 0)
    }
    bigquery.heal()
    assert (flush(synced), problem(synced)) == (3, None)


@pytest.mark.parametrize("content", [None, "", "[]", '{"private_key": "SECRET"', '{"private_key": "SECRET"}'])
def test_a_key_file_that_cannot_be_used_is_named_but_never_quoted(synced, tmp_path, content):
    if content is not None:
        (tmp_path / "key.json").write_text(content)
    queue_items(synced, 1)
    synced.configure(BQ_SYNC_API_ENDPOINT="", BQ_SYNC_CREDENTIALS_PATH=tmp_path / "key.json")
    assert (flush(synced), stats(synced)) == (0, {"pending": 1})
    assert "key.json" in problem(synced)
    assert "SECRET" not in str(operations.status(synced.service))


def test_a_refused_connection_is_an_outage(synced, nobody):
    synced.configure(BQ_SYNC_API_ENDPOINT=f"http://{nobody}")
    queue_items(synced, 1)
    assert (flush(synced), queue(synced)[0]["retry_count"]) == (0, 1)
    assert "Connection refused" in problem(synced)


def test_an_event_with_nul_and_a_huge_number_arrives_as_it_was_sent(synced, bigquery):
    synced.append([event("Noted", user_id="ann", note="a\0b", big=2**70)])
    synced.project()
    assert flush(synced) == 1
    assert '"note": "a\\u0000b", "big": 1180591620717411303424' in bigquery.rows["events"][0]["data"]


def test_a_row_that_an_outage_failed_arrives_although_newer_rows_never_run_out(synced, bigquery):
    synced.append([created("unlucky")])
    bigquery.fail("unavailable", times=5)
    for _ in range(5):
        flush(synced)
    assert stats(synced) == {"failed": 1}
    queue_items(synced, 100)
    synced.sql("UPDATE projection_engine.sinks SET retry_at = now()")
    synced.configure(BQ_SYNC_RETRY_SECONDS=0.000001, BQ_SYNC_BATCH_SIZE=1, TIMING__TASK_SLICE=0)
    assert [one_pass(synced.service).more for _ in range(2)] == [True, True]
    assert ("unlucky",) in bigquery.latest("item_mapping", "item_id")
    assert stats(synced)["pending"]
