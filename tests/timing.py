"""The timing of the service under test. A test that is about a deadline sets that one itself."""

from dataclasses import replace

from tasks.db.timing import DatabaseTiming
from tasks.runtime.timing import Timing

# For checks of the service as users run it. It works as by default, but takes no slow process for a dead one.
PATIENT = Timing(
    heartbeat_silence=60,
    redis_timeout=30,
    celery_timeout=30,
    health_answer=30,
    metrics_answer=30,
    lag_degraded=120,
    lag_unhealthy=240,
    lock_held=60,
    messages_call=30,
    command_give_up=60,
    http_read=60,
    table_read=60,
    row_read=60,
    event_search=60,
    link_search=20,
    pubsub_call=30,
    bridge_silence=60,
)
TIMING = replace(
    PATIENT,
    # More deadlines that only a slow machine would reach.
    database=DatabaseTiming(lock_wait=30, brief_lock_wait=20),
    inline_lock_wait=20,
    erasure_lock_wait=20,
    erasure_wait=60,
    task_slice=20,
    append_slice=60,
    reaction_run=20,
    http_headers=60,
    upload_silence=60,
    slow_client=60,
    socket_login=60,
    bridge_drain=60,
    bigquery_slice=20,
    bigquery_stuck=30,
    # Intervals that a test only waits through.
    heartbeat_interval=0.5,
    heartbeat_return=1,
    lost_task_check=0.2,
    wake_up_pause=0,
    crash_marker_pause=0,
    runner_tick=0.2,
    lane_retry=0.2,
    waiting_retry=0.1,
    cache_delay=0.05,
    cache_scan_delay=0.1,
    bridge_report=0.5,
)
VARIABLES = TIMING.variables() | {"FLUSH_INTERVAL_SECONDS": "0.5", "FROZEN_AFTER_SECONDS": "60"}

# For a fold that hangs or freezes: its process is ended, and its locks are released, soon after its time limit.
SOON_AFTER_THE_TIME_LIMIT = {"TIMING__TASK_SLICE": 0.2, "TIMING__FOLD_GRACE": 0.5}
