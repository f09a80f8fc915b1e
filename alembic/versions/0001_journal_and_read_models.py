"""The journal, the engine's bookkeeping, and the built-in read models."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None

# Room in each page, so that an update usually stays there.
FILLFACTORS = {
    "item_progress_view": 70,
    "learning_session_view": 70,
    "learning_stats_daily": 70,
    "user_item_totals": 50,
    "user_session_totals": 50,
    "user_study_days": 50,
    "projection_engine.aggregates": 70,
}

# A view runs with its owner's rights, so a reader needs no grant on the engine's schema.
# A study day is within two days of its instant; the bounds on scheduled_for let the counts stop there.
VIEWS = """
CREATE VIEW study_today_view AS
SELECT DISTINCT ON (zone) zone AS timezone,
       ((now() AT TIME ZONE 'UTC') + utc_offset
        - (SELECT day_starts_at FROM projection_engine.calendar) * interval '1 hour')::date AS today
FROM projection_engine.zone_offsets WHERE since <= now() ORDER BY zone DESC, since DESC;

CREATE VIEW review_calendar_view AS
SELECT user_id, item_id, next_review_date AS scheduled_for, next_review_day AS date
FROM item_progress_view WHERE next_review_date IS NOT NULL;

CREATE VIEW user_streak_view AS
SELECT user_id, last_study_date, longest_streak, latest_streak,
       CASE WHEN last_study_date >= today - 1 THEN latest_streak ELSE 0 END AS current_streak, today
FROM user_study_days days LEFT JOIN LATERAL (
    SELECT today FROM study_today_view
    WHERE timezone = coalesce(days.timezone, (SELECT study_timezone FROM projection_engine.calendar)) LIMIT 1
) clock ON true;

CREATE VIEW user_progress_view AS
SELECT totals.user_id,
       items AS total_items_learned,
       items_mastered,
       items - items_mastered AS items_in_review,
       coalesce(100 * items_mastered::float / nullif(items, 0), 0) AS mastery_percentage,
       coalesce(successful_reviews::float / nullif(total_reviews, 0), 0) AS average_recall_rate,
       total_reviews,
       coalesce(active_sessions, 0) AS active_sessions,
       coalesce(total_study_time_seconds / 60, 0) AS total_study_time_minutes,
       last_activity,
       last_activity AS updated_at,
       (SELECT min(scheduled_for) FROM review_calendar_view WHERE user_id = totals.user_id) AS next_review_date,
       last_study_date,
       coalesce(longest_streak, 0) AS longest_streak,
       CASE WHEN last_study_date >= today - 1 THEN latest_streak ELSE 0 END AS current_streak,
       (SELECT count(*) FROM review_calendar_view WHERE user_id = totals.user_id AND date = today
          AND scheduled_for BETWEEN (today - 2)::timestamptz AND (today + 4)::timestamptz) AS items_due_today,
       (SELECT count(*) FROM review_calendar_view WHERE user_id = totals.user_id AND date < today
          AND scheduled_for < (today + 3)::timestamptz) AS items_overdue,
       today
FROM user_item_totals totals
LEFT JOIN user_session_totals sessions ON sessions.user_id = totals.user_id
LEFT JOIN user_study_days days ON days.user_id = totals.user_id
LEFT JOIN LATERAL (
    SELECT today FROM study_today_view
    WHERE timezone = coalesce(days.timezone, (SELECT study_timezone FROM projection_engine.calendar)) LIMIT 1
) clock ON true;

CREATE VIEW event_gaps_view AS
SELECT aggregate_id, missing_from, missing_to, noticed_at FROM projection_engine.gaps;
"""


def upgrade() -> None:
    create_tables()
    op.execute("INSERT INTO projection_engine.head DEFAULT VALUES")
    for table, fillfactor in FILLFACTORS.items():
        op.execute(f"ALTER TABLE {table} SET (fillfactor = {fillfactor})")
    op.execute("ALTER TABLE projection_engine.stale_users ALTER user_ids SET STORAGE EXTERNAL")
    op.execute(VIEWS)


def create_tables() -> None:
    op.create_table(
        "aggregates",
        sa.Column("digest", sa.Uuid(), nullable=False),
        sa.Column("highest", sa.Integer(), nullable=False),
        sa.Column("previous", sa.Integer(), server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("digest"),
        schema="projection_engine",
    )
    op.create_table(
        "bridges",
        sa.Column("subscription", sa.Text(), nullable=False),
        sa.Column("problem", sa.Text(), nullable=True),
        sa.Column("reported_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("subscription"),
        schema="projection_engine",
    )
    op.create_table(
        "calendar",
        sa.Column("only_row", sa.Boolean(), server_default="true", nullable=False),
        sa.Column("study_timezone", sa.Text(), nullable=False),
        sa.Column("day_starts_at", sa.Integer(), nullable=False),
        sa.Column("zones_version", sa.Text(), server_default="", nullable=False),
        sa.CheckConstraint("only_row"),
        sa.PrimaryKeyConstraint("only_row"),
        schema="projection_engine",
    )
    op.create_table(
        "checkpoints",
        sa.Column("projector", sa.Text(collation="C"), nullable=False),
        sa.Column("lane", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("lanes", sa.Integer(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("caught_up", sa.Boolean(), nullable=False),
        sa.Column("tallies", postgresql.JSONB(), server_default="{}", nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("projector", "lane"),
        schema="projection_engine",
    )
    op.create_table(
        "dead_letters",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=True), nullable=False),
        sa.Column("projector", sa.Text(collation="C"), nullable=True),
        sa.Column("ordering_key", sa.Text(collation="C"), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=True),
        sa.Column("event_id", sa.Text(collation="C"), nullable=False),
        sa.Column("event_type", sa.Text(collation="C"), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.Column("attributes", sa.Text(), nullable=True),
        sa.Column("digest", sa.LargeBinary(), nullable=True),
        sa.Column("error", sa.Text(), nullable=False),
        sa.Column("traceback", sa.Text(), server_default="", nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("first_failed_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.Column("last_failed_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.Column("closed_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("published", sa.Boolean(), server_default="false", nullable=False),
        sa.CheckConstraint("state IN ('retrying', 'dead', 'resolved', 'discarded')"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
        schema="projection_engine",
    )
    op.create_index("dead_letters_by_key", "dead_letters", ["ordering_key"], unique=False, schema="projection_engine")
    op.create_index("dead_letters_by_state", "dead_letters", ["state", "id"], unique=False, schema="projection_engine")
    op.create_index(
        "dead_letters_unpublished",
        "dead_letters",
        ["id"],
        unique=False,
        schema="projection_engine",
        postgresql_where=sa.text("NOT published"),
    )
    op.create_table(
        "discards",
        sa.Column("projector", sa.Text(collation="C"), nullable=False),
        sa.Column("ordering_key", sa.Text(collation="C"), nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("discarded_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("projector", "ordering_key", "position"),
        schema="projection_engine",
    )
    op.create_table(
        "folds_in_progress",
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("events", sa.Integer(), nullable=False),
        sa.Column("careful", sa.Boolean(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=True),
        sa.Column("started_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("name"),
        schema="projection_engine",
        prefixes=["UNLOGGED"],
    )
    op.create_table(
        "gaps",
        sa.Column("aggregate_id", sa.Text(collation="C"), nullable=False),
        sa.Column("missing_to", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("missing_from", sa.Integer(), nullable=False),
        sa.Column("noticed_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("aggregate_id", "missing_to"),
        schema="projection_engine",
    )
    op.create_index("gaps_by_age", "gaps", ["noticed_at"], unique=False, schema="projection_engine")
    op.create_table(
        "head",
        sa.Column("only_row", sa.Boolean(), server_default="true", nullable=False),
        sa.Column("position", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("has_tombstones", sa.Boolean(), server_default="false", nullable=False),
        sa.Column("tallies", postgresql.JSONB(), server_default="{}", nullable=False),
        sa.CheckConstraint("only_row"),
        sa.PrimaryKeyConstraint("only_row"),
        schema="projection_engine",
    )
    op.create_table(
        "journal",
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("received_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("slot", sa.SmallInteger(), nullable=False),
        sa.Column("event_id", sa.Text(collation="C"), nullable=False),
        sa.Column("event_type", sa.Text(collation="C"), nullable=False),
        sa.Column("ordering_key", sa.Text(collation="C"), nullable=False),
        sa.Column("attributes", sa.Text(), nullable=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("position"),
        sa.UniqueConstraint("event_id"),
        schema="projection_engine",
    )
    op.create_index("journal_by_key", "journal", ["ordering_key", "position"], unique=False, schema="projection_engine")
    op.create_table(
        "projectors",
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("declared_lanes", sa.Integer(), nullable=False),
        sa.Column("wanted_lanes", sa.Integer(), nullable=True),
        sa.Column("barrier", sa.BigInteger(), nullable=True),
        sa.Column("paused", sa.Text(), nullable=True),
        sa.Column("shut_out", sa.Text(), nullable=True),
        sa.Column("shut_out_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("owners", postgresql.JSONB(), server_default="{}", nullable=False),
        sa.Column("verified_up_to", sa.Text(), server_default="", nullable=False),
        sa.Column("drift", sa.BigInteger(), server_default="0", nullable=False),
        sa.CheckConstraint("paused IN ('operator', 'cap')"),
        sa.PrimaryKeyConstraint("name"),
        schema="projection_engine",
    )
    op.create_table(
        "rebuilds",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=True), nullable=False),
        sa.Column("projector", sa.Text(collation="C"), nullable=False),
        sa.Column("ordering_key", sa.Text(collation="C"), nullable=True),
        sa.Column("from_position", sa.BigInteger(), nullable=False),
        sa.Column("batch_size", sa.Integer(), nullable=False),
        sa.Column("parallelism", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("chunks", sa.Integer(), nullable=True),
        sa.Column("chunks_done", sa.Integer(), server_default="0", nullable=False),
        sa.Column("keys", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("keys_failed", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("rows_changed", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.CheckConstraint("state IN ('running', 'done', 'cancelled', 'failed')"),
        sa.PrimaryKeyConstraint("id"),
        schema="projection_engine",
    )
    op.create_table(
        "rejected",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=True), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.Column("attributes", sa.Text(), nullable=True),
        sa.Column("user_ids", sa.ARRAY(sa.Text()), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("rejected_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
        schema="projection_engine",
    )
    op.create_index("rejected_by_time", "rejected", ["rejected_at"], unique=False, schema="projection_engine")
    op.create_table(
        "stale_users",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=True), nullable=False),
        sa.Column("user_ids", sa.ARRAY(sa.Text()), nullable=False),
        sa.Column("exact_done", sa.Boolean(), server_default="false", nullable=False),
        sa.PrimaryKeyConstraint("id"),
        schema="projection_engine",
    )
    op.create_table(
        "time_marks",
        sa.Column("projector", sa.Text(collation="C"), nullable=False),
        sa.Column("ordering_key", sa.Text(collation="C"), nullable=False),
        sa.Column("latest", sa.Text(collation="C"), nullable=False),
        sa.PrimaryKeyConstraint("projector", "ordering_key"),
        schema="projection_engine",
    )
    op.create_table(
        "tombstones",
        sa.Column("digest", sa.Uuid(), nullable=False),
        sa.Column("ordering_key", sa.Text(collation="C"), nullable=True),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("digest"),
        schema="projection_engine",
    )
    op.create_index(
        "tombstones_unfinished",
        "tombstones",
        ["ordering_key"],
        unique=False,
        schema="projection_engine",
        postgresql_where=sa.text("ordering_key IS NOT NULL"),
    )
    op.create_table(
        "zone_offsets",
        sa.Column("zone", sa.Text(collation="C"), nullable=False),
        sa.Column("since", sa.DateTime(timezone=True), nullable=False),
        sa.Column("utc_offset", sa.Interval(), nullable=False),
        sa.PrimaryKeyConstraint("zone", "since"),
        schema="projection_engine",
    )
    op.create_table(
        "parked",
        sa.Column("projector", sa.Text(collation="C"), nullable=False),
        sa.Column("ordering_key", sa.Text(collation="C"), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("dead_letter_id", sa.BigInteger(), nullable=False),
        sa.Column("retry_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(
            ["dead_letter_id"],
            ["projection_engine.dead_letters.id"],
        ),
        sa.PrimaryKeyConstraint("projector", "ordering_key"),
        sa.UniqueConstraint("dead_letter_id"),
        schema="projection_engine",
    )
    op.create_table(
        "rebuild_chunks",
        sa.Column("rebuild_id", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("first_key", sa.Text(collation="C"), nullable=False),
        sa.Column("end_key", sa.Text(collation="C"), nullable=False),
        sa.ForeignKeyConstraint(["rebuild_id"], ["projection_engine.rebuilds.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("rebuild_id", "number"),
        schema="projection_engine",
    )
    op.create_table(
        "item_mapping",
        sa.Column("item_id", sa.Text(collation="C"), nullable=False),
        sa.Column("entry_id", sa.Text(), nullable=True),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("category", sa.Text(), nullable=True),
        sa.Column("tags", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("stamp", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("item_id"),
    )
    op.create_table(
        "item_progress_view",
        sa.Column("user_id", sa.Text(collation="C"), nullable=False),
        sa.Column("item_id", sa.Text(collation="C"), nullable=False),
        sa.Column("progress_id", sa.Text(collation="C"), nullable=False),
        sa.Column("total_reviews", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("successful_reviews", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("average_response_time_ms", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("last_reviewed", sa.DateTime(timezone=True), nullable=True),
        sa.Column("repetition_number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("easiness_factor", sa.DOUBLE_PRECISION(), nullable=False),
        sa.Column("interval_days", sa.DOUBLE_PRECISION(), nullable=False),
        sa.Column("next_review_date", sa.DateTime(timezone=True), nullable=True),
        sa.Column("stability", sa.DOUBLE_PRECISION(), nullable=False),
        sa.Column("difficulty", sa.DOUBLE_PRECISION(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("timed_reviews", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("total_response_time_ms", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("next_review_day", sa.Date(), nullable=True),
        sa.Column("schedule_stamp", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("user_id", "item_id"),
    )
    op.create_index("item_progress_view_progress_id_idx", "item_progress_view", ["progress_id"], unique=False)
    op.create_index(
        "item_progress_view_user_id_next_review_date_next_review_day_idx",
        "item_progress_view",
        ["user_id", "next_review_date", "next_review_day"],
        unique=False,
    )
    op.create_table(
        "learning_session_view",
        sa.Column("user_id", sa.Text(collation="C"), nullable=False),
        sa.Column("session_id", sa.Text(collation="C"), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("session_type", sa.Text(), nullable=True),
        sa.Column("planned_items", sa.BigInteger(), autoincrement=False, nullable=True),
        sa.Column("actual_items", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("duration_minutes", sa.BigInteger(), autoincrement=False, nullable=True),
        sa.Column("completion_reason", sa.Text(), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("start_stamp", sa.Text(), nullable=False),
        sa.Column("completion_stamp", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("user_id", "session_id"),
    )
    op.create_table(
        "learning_stats_daily",
        sa.Column("user_id", sa.Text(collation="C"), nullable=False),
        sa.Column("date", sa.Date(), nullable=False),
        sa.Column("recall_quality_0", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("recall_quality_1", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("recall_quality_2", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("recall_quality_3", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("recall_quality_4", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("recall_quality_5", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("hour_distribution", postgresql.JSONB(), nullable=False),
        sa.Column("new_items", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("review_items", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("study_sessions", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("items_studied", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("total_study_time_minutes", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("total_study_time_seconds", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("user_id", "date"),
    )
    op.create_table(
        "user_item_totals",
        sa.Column("user_id", sa.Text(collation="C"), nullable=False),
        sa.Column("items", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("items_mastered", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("total_reviews", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("successful_reviews", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("last_activity", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("user_id"),
    )
    op.create_table(
        "user_session_totals",
        sa.Column("user_id", sa.Text(collation="C"), nullable=False),
        sa.Column("active_sessions", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("total_study_time_seconds", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("user_id"),
    )
    op.create_table(
        "user_study_days",
        sa.Column("user_id", sa.Text(collation="C"), nullable=False),
        sa.Column("last_study_date", sa.Date(), nullable=True),
        sa.Column("longest_streak", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("latest_streak", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("runs", postgresql.ARRAY(sa.BigInteger()), nullable=False),
        sa.Column("timezone", sa.Text(), nullable=True),
        sa.Column("timezone_stamp", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("user_id"),
    )
