# ruff: noqa: F811
import pytest

from tests.doubles.bigquery_fixtures import bigquery, camera, flush, stats, sync_variables, synced  # noqa: F401
from tests.events import created


def fields(bigquery, table):
    return bigquery.tables[table]["schema"]["fields"]


def test_with_sync_off_the_commands_say_how_to_enable_it(site):
    for command in ("check", "setup", "flush", "backfill"):
        assert "set BQ_SYNC_ENABLED=true" in site.cli("bq", command, status=1).output
    assert site.cli("bq", "status").output.split()[:2] == ["sync", "off"]


def test_check_fails_until_setup_has_created_what_is_missing(site, bigquery):
    site.append([created()])
    site.configure(**sync_variables(bigquery), BQ_SYNC_LOCATION="asia-northeast1")
    assert "test.learning_progress: is missing; run `projections bq setup`" in site.cli("bq", "check", status=1).output
    assert bigquery.datasets == {}
    assert site.cli("bq", "setup").output.count(": created") == 11
    assert bigquery.datasets["learning_progress"]["location"] == "asia-northeast1"
    assert site.cli("bq", "setup").output == site.cli("bq", "check").output

    assert "run `projections bq backfill`" in site.cli("bq", "status").output
    assert "1 row of item_mapping queued" in site.cli("bq", "backfill").output
    assert site.cli("bq", "flush").output == "1 row sent\n"
    assert site.json("bq", "status")["queueStats"] == {"pending": 0, "syncing": 0, "completed": 1, "failed": 0}

    bigquery.fail("unauthorized")
    assert "BQ_SYNC_CREDENTIALS_PATH" in site.cli("bq", "check", status=1).output


def test_check_names_each_difference_and_setup_only_adds_to_change_logs(camera, bigquery):
    del fields(bigquery, "item_mapping")[2], fields(bigquery, "summaries")[3], bigquery.tables["events_latest"]
    fields(bigquery, "daily_stats")[2]["type"] = "INTEGER"
    fields(bigquery, "daily_stats")[3]["type"] = "STRING"
    fields(bigquery, "inference_logs").append({"name": "site", "type": "STRING", "mode": "REQUIRED"})
    del bigquery.tables["semantic_events"]["timePartitioning"], bigquery.tables["semantic_events"]["clustering"]
    bigquery.tables["item_progress_latest"]["view"]["query"] = "SELECT 1"

    def differences(command):
        lines = camera.cli("bq", command, status=1).stdout.splitlines()
        return {line for line in lines if not line.endswith("exists")}

    lasting = {
        "daily_stats: has recall_quality_1 as NULLABLE STRING, and the export as NULLABLE INT64",
        "summaries: has no column summary_type",
        "inference_logs: requires site, which the export does not send",
        "semantic_events: is partitioned by no column, and the export by detected_at",
        "semantic_events: is clustered by (), and the export by (tid, fid)",
        "item_progress_latest: is not the export's view; delete it and run `projections bq setup`",
    }
    missing = {"item_mapping: has no column title", "events_latest: is missing; run `projections bq setup`"}
    assert differences("check") == lasting | missing
    assert differences("setup") == lasting | {"item_mapping: added the column title", "events_latest: created"}
    assert differences("check") == lasting


@pytest.mark.parametrize("key", ["`event_id`", "`user_id`, `event_id`"])
def test_setup_updates_an_earlier_release_s_view_of_events(synced, bigquery, key):
    view = bigquery.tables["events_latest"]
    query = view["view"]["query"]
    assert query.count("PARTITION BY") == query.count("PARTITION BY `user_id`")  # So that it is pruned by user.
    view["view"]["query"] = f"""SELECT * EXCEPT (change_rank) FROM (
        SELECT *, ROW_NUMBER() OVER (PARTITION BY {key} ORDER BY change_stamp DESC) AS change_rank
        FROM `test.learning_progress.events` ) WHERE change_rank = 1 AND change_operation != 'DELETE'"""
    assert "events_latest: is out of date; run `projections bq setup`" in synced.cli("bq", "check", status=1).output
    assert "events_latest: updated" in synced.cli("bq", "setup").output
    assert bigquery.tables["events_latest"] is view and view["view"]["query"] == query


def test_failed_rows_are_shown_retried_and_cleared(synced, bigquery):
    fields(bigquery, "item_mapping")[2]["type"] = "INT64"
    synced.append([created("bad", "\x1b[2J\nforged")])
    assert "1 row failed" in synced.cli("bq", "flush").output
    shown = synced.cli("bq", "status").output
    assert shown.splitlines()[-1].split()[:3] == ["1", "item_mapping", '["bad"]']
    assert "Cannot convert value: \\x1b[2J\\nforged" in shown
    assert "no failed row has 1 of these ids" in synced.cli("bq", "retry", 7, status=1).output
    for ids in ([], [1]):
        assert synced.cli("bq", "retry", *ids).output == "1 row queued again\n"
        flush(synced)

    synced.append([created("unlucky", "1")])
    bigquery.fail("unavailable")
    for _ in range(5):
        assert "item_mapping: BigQuery answered 503" in synced.cli("bq", "flush", status=1).output
    assert synced.cli("bq", "clear-failed").output.startswith("1 row cleared\n1 row kept")
    assert synced.cli("bq", "clear-failed", "--all").output == "1 row cleared\n"
    assert stats(synced) == {}


def test_backfill_names_each_table_that_it_cannot_read_and_does_the_others(camera):
    camera.sql("DROP TABLE detection_logs; ALTER TABLE is21_logs DROP CONSTRAINT is21_logs_pkey")
    told = camera.cli("bq", "backfill", status=1).output
    assert "detection_logs is not in this database; is21_logs has no primary key" in told
    assert "0 rows of ai_summary_cache queued" in told
