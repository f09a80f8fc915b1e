"""A camera service's exports. Another team owns the BigQuery tables, so they set no `key`, which would add columns."""

from models import Export, Field

TENANT = [Field("tid", mode="REQUIRED"), Field("fid", mode="REQUIRED")]
INGESTED_AT = Field("ingested_at", "TIMESTAMP", default="CURRENT_TIMESTAMP()")

detections = Export(
    "detection_logs",
    "semantic_events",
    [
        Field("event_id", mode="REQUIRED"),
        *TENANT,
        Field("camera_lacis_id"),
        Field("detected_at", "TIMESTAMP", "REQUIRED"),
        Field("severity", "INT64"),
        Field("detection_type"),
        Field("detection_detail", "JSON"),
        Field("vehicle_ocr", "JSON"),
        Field("face_features", "JSON"),
        Field("tags", mode="REPEATED"),
        Field("snapshot_url"),
        Field("source_device"),
        INGESTED_AT,
    ],
    partition_by="detected_at",
    cluster_by=["tid", "fid"],
    payload=lambda row: {
        "event_id": f"det_{row['id']}",
        "detected_at": row["captured_at"],
        "detection_type": row["primary_event"],
        "detection_detail": row["detail"],
        "source_device": "is22",
    },
)

summaries = Export(
    "ai_summary_cache",
    "summaries",
    [
        Field("summary_id", mode="REQUIRED"),
        *TENANT,
        Field("summary_type"),
        Field("period_start", "TIMESTAMP", "REQUIRED"),
        Field("period_end", "TIMESTAMP"),
        Field("summary_text"),
        Field("summary_json", "JSON"),
        Field("detection_count", "INT64"),
        Field("severity_max", "INT64"),
        Field("camera_ids", mode="REPEATED"),
        Field("created_at", "TIMESTAMP"),
        INGESTED_AT,
    ],
    partition_by="period_start",
    cluster_by=["tid", "fid"],
    payload=lambda row: {"summary_id": f"sum_{row['id']}", "summary_type": row["summary_type"].lower()},
)

inferences = Export(
    "is21_logs",
    "inference_logs",
    [
        Field("log_id", "INT64", "REQUIRED"),
        *TENANT,
        Field("camera_lacis_id"),
        Field("model"),
        Field("requested_at", "TIMESTAMP", "REQUIRED"),
        Field("duration_ms", "INT64"),
        Field("confidence", "FLOAT64"),
        Field("error"),
        INGESTED_AT,
    ],
    partition_by="requested_at",
    cluster_by=["tid", "fid"],
    payload=lambda row: {"log_id": row["id"]},
)
