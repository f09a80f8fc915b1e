"""The example of an application that queues its own tables for BigQuery."""

from pathlib import Path

from checking import expect
from versions import query, stack_settings

TABLES = ("semantic_events", "summaries", "inference_logs")


def story(old, new, doubles):
    query(Path("camera/schema.sql").read_text())
    _record(old)

    yield ()

    _record(new)
    new.post("bq-sync/flush")
    counts = {table: len(doubles.bigquery.rows[table]) for table in TABLES}
    expect("the application's rows in BigQuery", counts, dict.fromkeys(TABLES, 2))
    expect("the application's synced flags", query("SELECT synced_to_bq FROM detection_logs"), [(True,), (True,)])


def _record(version):
    version.run("camera/record.py", program="python", DATABASE_URL=stack_settings()["DATABASE_URL"])
