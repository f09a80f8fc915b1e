"""`make test-bigquery`: the views' SQL, run by bqemulator, or by BigQuery itself if TEST_BIGQUERY_PROJECT is set."""

import json
import os
import re
import subprocess
import sys
import uuid
from collections import Counter

import pytest

from tasks.bigquery import operations
from tasks.bigquery.client import BigQuery
from tasks.operations.erasure import erase
from tasks.refold import rebuild_jobs
from tests.doubles.bigquery_fixtures import CAMERA, flush, stats
from tests.doubles.bigquery_rows import differences
from tests.events import from_source, merged, recalled, simulated, voided
from tests.site import ROOT, until
from tests.tasks.bigquery import wallets
from workers.local.stack.child import Child
from workers.local.stack.ports import LOOPBACK, free_port, listens

pytestmark = pytest.mark.timeout(1800)

EMULATOR = ROOT / "build" / "bqemulator"
SHARED = ROOT.parent / "shared"
REAL_PROJECT = os.environ.get("TEST_BIGQUERY_PROJECT")
MOST_FAILED = """
    SELECT progress.item_id, item.title, SUM(total_reviews - successful_reviews) AS failures
    FROM learning_progress.item_progress_latest AS progress
    LEFT JOIN learning_progress.item_mapping_latest AS item ON item.item_id = progress.item_id
    GROUP BY 1, 2 ORDER BY failures DESC, 1 LIMIT 20
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if REAL_PROJECT:
        yield {"BQ_SYNC_PROJECT_ID": REAL_PROJECT}
        return
    port = free_port()
    command = [str(EMULATOR / "bin" / "bqemulator"), "start", "--rest-port", str(port), "--grpc-port", "0"]
    # Its home holds the one DuckDB extension that it needs, so it downloads nothing.
    variables = {"HOME": str(EMULATOR), "BQEMU_ENABLE_FORMAT_EXTENSIONS": "false"}
    emulator = Child("bqemulator", tmp_path_factory.mktemp("bqemulator"), command, variables)
    emulator.start()
    try:
        until(lambda: not emulator.running or listens(port))
        assert emulator.running, emulator.log.read_text()
        yield {"BQ_SYNC_PROJECT_ID": "test-project", "BQ_SYNC_API_ENDPOINT": f"http://{LOOPBACK}:{port}"}
    finally:
        emulator.kill()


@pytest.fixture
def site(new_site, project):
    dataset = f"projections_test_{uuid.uuid4().hex}"
    site = new_site(**project, BQ_SYNC_ENABLED="true", BQ_SYNC_DATASET_ID=dataset, BQ_SYNC_BATCH_SIZE=500)
    site.sql((CAMERA / "schema.sql").read_text())
    site.load(CAMERA / "camera_exports.py", BQ_SYNC_TIMEOUT_SECONDS=120)
    site.cli("bq", "setup")
    yield site
    BigQuery(site.service.settings).client.delete_dataset(dataset, delete_contents=True)


def query(site, sql):
    """The docs write their queries for the default dataset."""
    bigquery = BigQuery(site.service.settings)
    sql = re.sub(r"\blearning_progress\.(\w+)", rf"`{bigquery.dataset}.\1`", sql)
    return [dict(row) for row in bigquery.client.query(sql).result()]


def drain(site):
    """A new table can answer 404 for a while."""
    site.project()
    until(lambda: flush(site) >= 0 and "pending" not in stats(site), 600)
    assert list(stats(site)) == ["completed"], operations.failed_rows(site.service)


def assert_views_equal_postgresql(site):
    for export in site.service.registry.exports.values():
        if export.view:
            latest = query(site, f"SELECT * FROM learning_progress.{export.view}")
            assert differences(site.service.database, export, latest)[:3] == []


def history():
    """A real learner's review log where there is one, shuffled and with repeats."""
    if not SHARED.exists():
        return simulated(users=20, days=20)
    command = [sys.executable, SHARED / "tools" / "review-log-to-events", SHARED / "data" / "review-log.csv"]
    return subprocess.check_output([*command, "--scramble", "1"]).splitlines()


def test_the_views_equal_postgresql_and_the_documented_queries_agree_with_it(site, capsys):
    site.cli("bq", "check")
    events = [*history(), *simulated(users=3, days=6)]
    for start in range(0, len(events), 5000):
        site.append(events[start : start + 5000])
        site.project()
    drain(site)
    assert_views_equal_postgresql(site)
    with capsys.disabled():
        exported = site.service.registry.exports
        compared = ", ".join(f"{name} {len(rows):,}" for name, rows in site.tables().items() if name in exported)
        stored = site.value("SELECT count(*) FROM projection_engine.journal")
        print(f"\nFrom {'the review log' if SHARED.exists() else 'a simulation'}: events {stored:,}, {compared}")

    daily, types = re.findall(r"```sql\n(-- .+?)```", (ROOT / "docs/how-to/bigquery.md").read_text(), re.DOTALL)
    assert [tuple(row.values()) for row in query(site, daily)] == site.sql("""
        SELECT date, count(*), sum(new_items), sum(total_study_time_minutes) FROM learning_stats_daily
        GROUP BY 1 ORDER BY 1
    """)
    assert [(row["item_id"], row["title"], row["failures"]) for row in query(site, MOST_FAILED)] == site.sql("""
        SELECT item_id, title, sum(total_reviews - successful_reviews)
        FROM item_progress_view LEFT JOIN item_mapping USING (item_id) GROUP BY 1, 2 ORDER BY 3 DESC, 1 LIMIT 20
    """)
    sent = site.sql("SELECT data FROM projection_engine.journal WHERE event_type = 'ItemRecalled'")
    qualities = Counter(str(json.loads(bytes(data))["recall_quality"]) for (data,) in sent)
    assert {row["quality"]: row["recalls"] for row in query(site, types)} == qualities


def test_the_views_are_right_when_changes_arrive_backwards_and_twice_and_one_is_a_delete(site):
    for item in ("cat", "cat", "cat", "dog"):
        site.append([recalled(item=item)])
        site.project()
    site.sql("DELETE FROM projection_engine.journal WHERE position = 4")
    rebuild_jobs.request(site.service, [], None, 0)
    site.project()
    site.sql("""
        WITH taken AS (DELETE FROM projection_engine.bq_sync_queue RETURNING *)
        INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp)
        SELECT table_name, record_id, operation, user_id, payload, stamp
        FROM taken, generate_series(1, 2) ORDER BY id DESC
    """)
    drain(site)
    assert len(query(site, "SELECT * FROM learning_progress.item_progress")) == 10
    assert query(site, "SELECT item_id, total_reviews FROM learning_progress.item_progress_latest") == [
        {"item_id": "cat", "total_reviews": 3}
    ]
    assert_views_equal_postgresql(site)


def test_the_camera_example_s_rows_can_be_queried(site):
    site.run(CAMERA / "record.py", program=[sys.executable])
    drain(site)
    plates = "SELECT event_id, JSON_VALUE(vehicle_ocr, '$.plate') AS plate, tags FROM learning_progress.semantic_events"
    assert query(site, plates) == [{"event_id": "det_1", "plate": "品川 300", "tags": ["gate", "night"]}]


@pytest.mark.skipif(bool(REAL_PROJECT), reason="the streaming buffer holds a delete up for half an hour or more")
def test_an_erased_user_leaves_every_table(site):
    site.append(simulated(users=2, days=3))
    drain(site)
    erase(site.service, "user:usr_1")
    site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    flush(site)
    assert operations.status(site.service)["erasures"] == {"pending": 0, "problem": None}
    assert_views_equal_postgresql(site)


@pytest.mark.skipif(bool(REAL_PROJECT), reason="the streaming buffer holds a delete up for half an hour or more")
def test_events_that_share_an_id_are_shown_apart_and_erased_apart(site):
    def events(table):
        drain(site)
        rows = query(site, f"SELECT user_id FROM learning_progress.{table} WHERE event_type = 'ItemRecalled'")
        return Counter(row["user_id"] for row in rows)

    sent = [recalled(user, event_id="1") for user in ("guest", "ann", "bob")]
    site.append([*sent, from_source("/tablet", recalled("guest", "dog", event_id="1"))])
    assert events("events_latest") == {"guest": 2, "ann": 1, "bob": 1}
    site.append([merged("guest", "ann"), voided(sent[2])])
    assert events("events_latest") == {"ann": 2}
    site.cli("unmerge", "guest", "--yes")
    assert events("events_latest") == {"guest": 2, "ann": 1}
    erase(site.service, "user:guest")
    for _ in range(2):
        site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
        flush(site)
    assert operations.status(site.service)["erasures"] == {"pending": 0, "problem": None}
    assert query(site, "SELECT * FROM learning_progress.events WHERE position IN (1, 4)") == []
    assert events("events_latest") == {"ann": 1}


@pytest.mark.skipif(bool(REAL_PROJECT), reason="the streaming buffer holds a delete up for half an hour or more")
def test_a_redacted_field_and_a_newly_personal_one_leave_the_earlier_copies(site):
    def emails(table):
        drain(site)
        site.sql("UPDATE projection_engine.bq_redactions SET due_at = now()")
        flush(site)
        assert operations.status(site.service)["redactions"] == []
        return set(re.findall(r"\w+@x", str(query(site, f"SELECT * FROM learning_progress.{table}"))))

    site.load(wallets.module(site, wallets.PLAIN))
    site.cli("bq", "setup")
    site.append([sent := wallets.paid(email="ann@x"), wallets.paid("bob", email="bob@x")])
    assert emails("events") == emails("wallets") == {"ann@x", "bob@x"}
    site.cli("events", "redact", sent["event_id"], "--field", "email", "--yes", status=1)
    assert emails("events") == emails("wallets") == {"bob@x"}
    site.load(wallets.module(site, wallets.PERSONAL))
    assert emails("events") == emails("wallets") == set()
    assert len(query(site, "SELECT * FROM learning_progress.wallets_latest")) == 2
    assert len(query(site, "SELECT * FROM learning_progress.events_latest WHERE event_type = 'Paid'")) == 2
