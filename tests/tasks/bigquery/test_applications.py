"""An application's own tables, by way of the camera example's."""

import json
import re
from contextlib import closing

import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from tasks.bigquery import enqueue, operations
from tasks.bigquery.backfill import backfill
from tasks.db.errors import Problem, Unwritable
from tests.doubles.bigquery_fixtures import CAMERA, flush, queue, stats, switch_on, sync_variables
from tests.site import ROOT

NOTES = """
from models import Export, Field

fields = [Field("id"), Field("user_id"), Field("body"), Field("price", "NUMERIC")]
notes = Export("shop.notes", "notes", fields, key=["id"], payload=lambda row: {"body": row["body"]["text"]})
"""
UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


def detect(site, *, queued=True, **columns):
    columns = {"tid": "T1", "fid": "0150", "camera_lacis_id": "cam", "primary_event": "person"} | columns
    insert = f"INSERT INTO detection_logs ({', '.join(columns)}) VALUES %s RETURNING id"
    with site.service.database.transaction() as tx:
        number = tx.value(insert, [tuple(columns.values())])
        tx.run("SELECT projection_engine.enqueue('detection_logs', %s) WHERE %s", [number, queued])
    return number


def change(tx, number, assignment):
    tx.run(f"UPDATE detection_logs SET {assignment} WHERE id = {number}")
    tx.run("SELECT projection_engine.enqueue('detection_logs', %s, 'update')", [number])


def flags(site):
    return [row["synced_to_bq"] for row in site.rows("detection_logs")]


def test_enqueue_joins_the_transaction_of_any_kind_of_connection(camera):
    number = detect(camera, queued=False)
    engine = sa.create_engine("postgresql+psycopg2://", creator=camera.service.database.connect, poolclass=sa.NullPool)
    plain = psycopg2.connect(camera.service.settings.database, cursor_factory=psycopg2.extras.RealDictCursor)
    with closing(plain), engine.connect() as connection, Session(engine) as session:
        for handle, owner in ((plain, plain), (plain.cursor(), plain), (connection, connection), (session, session)):
            enqueue(handle, "detection_logs", number)
            owner.rollback()
            queued = enqueue(handle, "public.detection_logs", number, "UPDATE")
            owner.commit()
            assert queue(camera)[-1]["id"] == queued
    assert [(row["table_name"], row["operation"]) for row in queue(camera)] == [("detection_logs", "UPDATE")] * 4


def test_the_documented_grants_are_enough_for_an_application_s_own_role(camera):
    number = detect(camera, queued=False)
    grants = re.findall(r"^GRANT .+;$", (ROOT / "docs/how-to/bigquery.md").read_text(), re.MULTILINE)
    camera.sql(f"""
        CREATE ROLE app; GRANT SELECT, UPDATE ON detection_logs TO app; {"".join(grants)}
        SET LOCAL ROLE app; SELECT projection_engine.enqueue('detection_logs', {number});
        RESET ROLE; DROP OWNED BY app; DROP ROLE app
    """)
    assert flush(camera) == 1


def test_with_sync_off_enqueue_does_nothing(site):
    assert site.value("SELECT projection_engine.enqueue('item_mapping', 'cat')") is None


def test_a_mistaken_call_is_refused_with_its_cause(camera):
    for arguments, cause in [
        ("'detection_logs', 9", "finds no row 9 in detection_logs"),
        ("'detection_logs', 1, 'UPSERT'", "INSERT, UPDATE or DELETE"),
        ("'detection_logs', NULL", "primary key"),
        ("'item_progress_view', 'ann'", "primary key of one column"),
    ]:
        with pytest.raises(Unwritable, match=cause):
            camera.sql(f"SELECT projection_engine.enqueue({arguments})")


def test_rows_of_a_table_without_an_export_wait_and_the_status_says_so(camera):
    camera.sql("CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1)")
    camera.sql("SELECT projection_engine.enqueue('other', 1)")
    assert (flush(camera), stats(camera)) == (0, {"pending": 1})
    assert "no export is declared" in operations.status(camera.service)["tableStats"]["other"]["problem"]


def test_nan_nul_a_64_bit_integer_and_an_oversized_row_harm_no_neighbour(camera, bigquery):
    for number, confidence in ((1, "0.5"), (2, "NaN"), (3, "-Infinity"), (2**63 - 1, "1")):
        camera.sql("INSERT INTO is21_logs VALUES (%s, 'T', 'F', 'cam', 'm', now(), 1, %s)", [number, confidence])
    detect(camera, detail='{"note": "a\\u0000b", "big": 9223372036854775807}')
    detect(camera, snapshot_url="x" * 10_500_000)
    detect(camera, detail='{"half": "\\ud800"}')
    detect(camera, captured_at="infinity")
    detect(camera, captured_at="1999-01-01Z")
    detect(camera, tags="{a,NULL}")
    detect(camera)
    assert flush(camera) == 6
    assert [(row["log_id"], row["confidence"]) for row in bigquery.rows["inference_logs"]] == [
        *((1, 0.5), (2, "NaN"), (3, "-Infinity"), ("9223372036854775807", 1))
    ]
    assert json.loads(bigquery.rows["semantic_events"][0]["detection_detail"]) == {"note": "a\0b", "big": 2**63 - 1}
    causes = ["limit is 10 MB", "cannot be made into a payload", "detected_at cannot", "allowed bounds", "tags cannot"]
    for row, cause in zip(queue(camera, sync_status="failed"), causes, strict=True):
        assert cause in row["last_error"]
    assert flags(camera) == [True, False, False, False, False, False, True]


def test_the_flag_is_set_only_once_the_last_change_is_in(camera):
    number = detect(camera)
    flush(camera)
    assert flags(camera) == [True]
    with camera.service.database.transaction() as tx:
        change(tx, number, "severity = 1")
        change(tx, number, "captured_at = '1999-01-01Z'")
    assert (flush(camera), flags(camera)) == (1, [False])
    with camera.service.database.transaction() as tx:
        change(tx, number, "captured_at = now()")
    assert (flush(camera), flags(camera)) == (1, [True])
    assert operations.clear_failed(camera.service)["clearedCount"] == 1


def test_clearing_a_row_s_last_change_keeps_an_earlier_one_from_setting_the_flag(camera):
    number = detect(camera)
    with camera.service.database.transaction() as tx:
        change(tx, number, "severity = 1")
    camera.sql("UPDATE projection_engine.bq_sync_queue SET sync_status = 'failed', invalid = true WHERE id = 2")
    assert operations.clear_failed(camera.service)["clearedCount"] == 1
    assert (flush(camera), flags(camera)) == (1, [False])


@pytest.mark.parametrize("queues_a_change", [False, True])
def test_the_flush_does_not_wait_for_a_locked_row_and_sets_its_flag_later(camera, bigquery, queues_a_change):
    camera.configure(BQ_SYNC_RETENTION_HOURS=0)
    number = detect(camera)
    detect(camera)
    with camera.connect().database.transaction() as tx:
        tx.run("SELECT FROM detection_logs WHERE id = %s FOR UPDATE", [number])
        if queues_a_change:
            change(tx, number, "severity = 3")
        assert (flush(camera), flags(camera)) == (2, [False, True])
    bigquery.fail("denied")
    flush(camera)
    assert flags(camera) == [not queues_a_change, True]


def test_a_trigger_does_not_queue_the_flag_s_own_changes(camera):
    camera.sql("CREATE TRIGGER q AFTER UPDATE ON detection_logs FOR EACH ROW EXECUTE FUNCTION queue_for_bigquery()")
    detect(camera)
    flush(camera)
    camera.sql("UPDATE detection_logs SET severity = 2")
    assert flags(camera) == [False]
    assert (flush(camera), flags(camera), stats(camera)) == (1, [True], {"completed": 2})


def test_a_flag_that_cannot_be_set_stops_no_sending(camera):
    camera.sql("ALTER TABLE detection_logs ADD CHECK (NOT synced_to_bq)")
    detect(camera)
    assert flush(camera) == 1
    assert "synced_to_bq cannot be set" in operations.status(camera.service)["lastError"]


def test_backfill_sends_no_second_copy_to_a_table_that_would_show_it(camera, bigquery):
    detect(camera)
    camera.sql("INSERT INTO is21_logs (tid, fid, camera_lacis_id, model) VALUES ('T', 'F', 'cam', 'm')")
    flush(camera)
    detect(camera)
    detect(camera, queued=False)
    queued = dict(backfill(camera.service))
    assert (queued["detection_logs"], "is21_logs" in queued) == (1, False)
    flush(camera)
    assert [row["event_id"] for row in bigquery.rows["semantic_events"]] == ["det_1", "det_2", "det_3"]
    assert flags(camera) == [True] * 3


def test_a_delete_is_not_sent_to_a_table_that_cannot_show_it(camera, bigquery):
    camera.sql("SELECT projection_engine.enqueue('detection_logs', 7, 'DELETE')")
    flush(camera)
    assert (bigquery.requests, stats(camera)) == ([], {"completed": 1})


def test_an_application_s_table_can_be_a_change_log(site, bigquery, tmp_path):
    (module := tmp_path / "note_exports.py").write_text(NOTES)
    site.sql("CREATE SCHEMA shop; CREATE TABLE shop.notes (id uuid PRIMARY KEY, user_id int, body json, price numeric)")
    switch_on(site, bigquery, PROJECTOR_MODULES=module)
    site.sql("""INSERT INTO shop.notes VALUES (%s, 42, '{"text": "a\\u0000b"}', 12345678901234567.89)""", [UUID])
    site.sql("SELECT projection_engine.enqueue('shop.notes', %s)", [UUID.upper()])
    assert (queue(site)[0]["record_id"], queue(site)[0]["user_id"]) == (UUID, "42")
    flush(site)
    row = bigquery.latest("notes", "id")[UUID,]
    assert (row["user_id"], row["body"], row["price"]) == ("42", "a\0b", "12345678901234567.89")
    site.sql("DELETE FROM shop.notes; SELECT projection_engine.enqueue('shop.notes', %s, 'DELETE')", [UUID])
    assert (flush(site), bigquery.latest("notes", "id")) == (1, {})


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_backfill_does_not_miss_a_row_of_a_transaction_that_began_while_sync_was_off(
    site, bigquery, monkeypatch, isolation
):
    monkeypatch.setattr("tasks.bigquery.backfill.OPEN_TRANSACTION_SECONDS", 0)
    site.sql((CAMERA / "schema.sql").read_text())
    write = """
        INSERT INTO detection_logs (tid, fid, camera_lacis_id, primary_event) VALUES ('T1', '0150', 'cam', 'person');
        SELECT projection_engine.enqueue('detection_logs', lastval())
    """
    site.configure(**sync_variables(bigquery), PROJECTOR_MODULES=CAMERA / "camera_exports.py")
    if has_snapshot := isolation == "REPEATABLE READ":  # It sees the sync as off even if it writes after the switch.
        detect(site, queued=False)
    with closing(psycopg2.connect(site.variables["DATABASE_URL"])) as app, app.cursor() as cursor:
        cursor.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}; {'SELECT 1' if has_snapshot else write}")
        with pytest.raises(Problem, match=f"detection_logs may get rows .* session {app.get_backend_pid()}"):
            list(backfill(site.service))
        if has_snapshot:
            cursor.execute(write)
        app.commit()
    assert dict(backfill(site.service))["detection_logs"] == len(site.rows("detection_logs"))
