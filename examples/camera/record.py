"""The camera service's side: write a detection, an inference log and a summary, and queue them, in one transaction."""

import os
from contextlib import closing

import psycopg2

from tasks.bigquery import enqueue

DETECTION = """
    INSERT INTO detection_logs (tid, fid, camera_lacis_id, severity, primary_event, detail, vehicle_ocr, tags)
    VALUES ('T1', '0150', 'cam-7', 2, 'vehicle', '{"count": 1}', '{"plate": "品川 300"}', '{gate,night}') RETURNING id
"""
INFERENCE = """
    INSERT INTO is21_logs (tid, fid, camera_lacis_id, model, duration_ms, confidence)
    VALUES ('T1', '0150', 'cam-7', 'vehicles-v2', 41, 0.93)
"""
SUMMARY = """
    INSERT INTO ai_summary_cache (tid, fid, summary_type, period_start, period_end, summary_text, summary_json,
                                  detection_count, severity_max, camera_ids)
    VALUES ('T1', '0150', 'HOURLY', now() - interval '1 hour', now(), 'One vehicle at the gate.', '{"vehicle": 1}',
            1, 2, '{cam-7}');
    SELECT projection_engine.enqueue('ai_summary_cache', lastval())
"""

with closing(psycopg2.connect(os.environ["DATABASE_URL"])) as connection, connection, connection.cursor() as cursor:
    cursor.execute(DETECTION)
    enqueue(cursor, "detection_logs", cursor.fetchone()[0])  # From Python,
    cursor.execute(SUMMARY)  # from SQL,
    cursor.execute(INFERENCE)  # and from a trigger.
