import json
import sys

from tests.doubles.bigquery_fixtures import CAMERA, bigquery, camera, flush  # noqa: F401


def layout(table):
    columns = " ".join(field["name"] for field in table["schema"]["fields"])
    return columns, table["timePartitioning"], table["clustering"]["fields"]


def test_the_camera_service_s_rows_arrive_with_exactly_their_owner_s_columns(camera, bigquery):  # noqa: F811
    camera.run(CAMERA / "record.py", program=[sys.executable])
    assert flush(camera) == 3

    (detection,), (summary,) = camera.rows("detection_logs"), camera.rows("ai_summary_cache")
    assert detection["synced_to_bq"] and summary["synced_to_bq"]
    (sent,) = bigquery.rows["semantic_events"]
    assert json.loads(sent.pop("vehicle_ocr")) == {"plate": "品川 300"}
    assert sent == {
        "event_id": "det_1",
        "tid": "T1",
        "fid": "0150",
        "camera_lacis_id": "cam-7",
        "detected_at": detection["captured_at"].isoformat(),
        "severity": 2,
        "detection_type": "vehicle",
        "detection_detail": '{"count":1}',
        "tags": ["gate", "night"],
        "source_device": "is22",
    }
    assert bigquery.rows["summaries"] == [
        {
            "summary_id": "sum_1",
            "tid": "T1",
            "fid": "0150",
            "summary_type": "hourly",
            "summary_text": "One vehicle at the gate.",
            "summary_json": '{"vehicle":1}',
            "detection_count": 1,
            "severity_max": 2,
            "camera_ids": ["cam-7"],
            **{name: summary[name].isoformat() for name in ("period_start", "period_end", "created_at")},
        }
    ]
    assert [(row["log_id"], row["confidence"]) for row in bigquery.rows["inference_logs"]] == [(1, 0.93)]

    assert layout(bigquery.tables["semantic_events"]) == (
        "event_id tid fid camera_lacis_id detected_at severity detection_type detection_detail vehicle_ocr "
        "face_features tags snapshot_url source_device ingested_at",
        {"type": "DAY", "field": "detected_at"},
        ["tid", "fid"],
    )
    assert layout(bigquery.tables["summaries"]) == (
        "summary_id tid fid summary_type period_start period_end summary_text summary_json detection_count "
        "severity_max camera_ids created_at ingested_at",
        {"type": "DAY", "field": "period_start"},
        ["tid", "fid"],
    )
    assert bigquery.tables["summaries"]["schema"]["fields"][-1]["defaultValueExpression"] == "CURRENT_TIMESTAMP()"
    assert "summaries_latest" not in bigquery.tables
