"""The sync's tables. Its functions and triggers are in the migration that makes them."""

from sqlalchemy import ARRAY, BigInteger, Boolean, CheckConstraint, Column, Index, Integer, Table, Text, func, text

from tasks.db.schema import ID, TIME, key, metadata, required, serial

# `payload` is the source row as JSON until it is sent. It is text because jsonb refuses NUL, and because the size of
# text is known without reading it. An event has a `position` instead, and is read from the journal. `claim` is set
# while the row is being sent. `invalid` tells a refused row from one that failed in an outage. `flag_in` repeats the
# table's name until its `synced_to_bq` is set; as a separate column, it forces the planner to use its index, however
# stale the statistics are.
Table(
    "bq_sync_queue",
    metadata,
    serial(),
    required("table_name", ID),
    required("record_id", ID),
    Column("operation", Text, CheckConstraint("operation IN ('INSERT', 'UPDATE', 'DELETE')"), nullable=False),
    Column("payload", Text),
    required("created_at", TIME, func.now()),
    Column("synced_at", TIME),
    Column(
        "sync_status",
        ID,
        CheckConstraint("sync_status IN ('pending', 'syncing', 'completed', 'failed')"),
        nullable=False,
        server_default="pending",
    ),
    required("retry_count", Integer, "0"),
    required("max_retries", Integer, "5"),
    Column("last_error", Text),
    required("stamp", BigInteger),
    Column("user_id", ID),
    Column("claim", BigInteger),
    Column("attempted_at", TIME),
    required("invalid", Boolean, "false"),
    Column("flag_in", ID),
    Column("position", BigInteger),
    Index("bq_sync_queue_by_status", "table_name", "sync_status", "id"),
    Index(
        "bq_sync_queue_given_up",
        "table_name",
        "attempted_at",
        postgresql_where=text("sync_status = 'failed' AND NOT invalid"),
    ),
    Index("bq_sync_queue_flags", "flag_in", "sync_status", "record_id", postgresql_where=text("flag_in IS NOT NULL")),
)
# Triggers append each statement's effect on the queue's totals, so that writers share no row. The flush sums them up.
Table(
    "bq_counts",
    metadata,
    serial(),
    required("table_name", ID),
    required("sync_status", ID),
    required("created_at", TIME),
    required("rows", BigInteger),
)
# Whether each exported table's changes are queued. Only older releases use the columns from `trouble` to `resized_at`.
Table(
    "bq_tables",
    metadata,
    key("table_name", ID),
    required("enabled", Boolean, "true"),
    required("needs_backfill", Boolean),
    Column("trouble", Text),
    required("failures", Integer, "0"),
    Column("batch_limit", Integer),
    Column("problem", Text),
    required("due_at", TIME, func.now()),
    required("resized_at", TIME, func.now()),
    Column("last_sync_at", TIME),
    Column("last_error", Text),
    Column("last_error_at", TIME),
    required("withheld", ARRAY(Text), "{}"),  # See `withholding`.
    Column("withheld_for", TIME),
)
# Erased users whose rows are still to be deleted from BigQuery. `done` lists the finished tables. It is valid only
# while `done_for` equals `due_at`, so it lapses when any process, even of an older release, records the erasure again.
Table(
    "bq_erasures",
    metadata,
    key("user_id", ID),
    required("due_at", TIME),
    Column("problem", Text),
    Column("streamed_at", TIME),
    Column("done", ARRAY(Text)),
    Column("done_for", TIME),
)
# The events of each of those erasures, which may have copies under any user.
Table("bq_erased_events", metadata, key("user_id", ID), key("position", BigInteger), required("event_id", ID))
# Copies that may have a redacted or personal field. A redaction starts with one id, and `waits_for` names what must
# first recompute its rows. Ready redactions are merged into one with a `cutoff`. `last_queued` is the queue's highest
# id after the last resend.
Table(
    "bq_redactions",
    metadata,
    serial(),
    required("table_name", ID),
    required("field", Text),
    required("ids", ARRAY(Text)),
    required("ordering_keys", ARRAY(Text)),
    Column("waits_for", Text),
    Column("refolded_at", TIME),
    Column("cutoff", BigInteger),
    Column("resume", ARRAY(Text)),
    Column("last_queued", BigInteger),
    required("is_resent", Boolean, "false"),
    required("due_at", TIME, func.now()),
    Column("problem", Text),
)
