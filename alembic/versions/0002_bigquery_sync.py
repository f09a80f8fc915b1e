"""The BigQuery queue, its counts, and the `enqueue` function."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

SCHEMA = "projection_engine"
ID = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)

# Microseconds of the clock, which a restored backup does not take back, held in order by the sequence if the clock
# is set back. The sequence is not set then: a writer that was overtaken would take it back.
STAMP = """
    CREATE SEQUENCE projection_engine.bq_stamps;
    CREATE FUNCTION projection_engine.bq_stamp() RETURNS bigint LANGUAGE plpgsql AS $$
    DECLARE
        counted bigint := nextval('projection_engine.bq_stamps');
        clock bigint := extract(epoch FROM clock_timestamp()) * 1000000;
    BEGIN
        RETURN CASE WHEN clock > counted THEN setval('projection_engine.bq_stamps', clock) ELSE counted END;
    END $$
"""
# Completed rows that are deleted stay in the total.
COUNT = """
    CREATE FUNCTION projection_engine.bq_count() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF TG_OP <> 'DELETE' THEN
            INSERT INTO projection_engine.bq_counts (table_name, sync_status, created_at, rows)
            SELECT table_name, sync_status, date_trunc('second', created_at), count(*) FROM came GROUP BY 1, 2, 3;
        END IF;
        IF TG_OP <> 'INSERT' THEN
            INSERT INTO projection_engine.bq_counts (table_name, sync_status, created_at, rows)
            SELECT table_name, sync_status, date_trunc('second', created_at), -count(*) FROM went
            WHERE TG_OP = 'UPDATE' OR sync_status <> 'completed' GROUP BY 1, 2, 3;
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER count_inserts AFTER INSERT ON projection_engine.bq_sync_queue
    REFERENCING NEW TABLE came EXECUTE FUNCTION projection_engine.bq_count();
    CREATE TRIGGER count_updates AFTER UPDATE ON projection_engine.bq_sync_queue
    REFERENCING OLD TABLE went NEW TABLE came EXECUTE FUNCTION projection_engine.bq_count();
    CREATE TRIGGER count_deletes AFTER DELETE ON projection_engine.bq_sync_queue
    REFERENCING OLD TABLE went EXECUTE FUNCTION projection_engine.bq_count()
"""
# `flagging` is on while `synced_to_bq` itself is changed, which a trigger that calls this must not queue.
ENQUEUE = """
    CREATE FUNCTION projection_engine.enqueue(table_name text, record_id anycompatible, operation text DEFAULT 'INSERT')
    RETURNS bigint LANGUAGE plpgsql SET extra_float_digits = 1 AS $$
    DECLARE
        source regclass; keys name[]; key_type text; has_user boolean; has_flag boolean; its_row text;
        found_id text; owner text; payload text; queued bigint;
    BEGIN
        IF current_setting('projection_engine.flagging', true) = 'on'
           OR NOT EXISTS (SELECT FROM projection_engine.bq_tables WHERE enabled) THEN
            RETURN NULL;
        END IF;
        operation := upper(operation);
        IF record_id IS NULL OR table_name IS NULL OR operation IN ('INSERT', 'UPDATE', 'DELETE') IS NOT true THEN
            RAISE 'enqueue takes a table''s name, a row''s primary key, and INSERT, UPDATE or DELETE';
        END IF;
        source := table_name::regclass;
        SELECT array_agg(attname) FILTER (WHERE attnum = ANY(indkey)),
               min(format_type(atttypid, -1)) FILTER (WHERE attnum = ANY(indkey)),
               bool_or(attname = 'user_id'), bool_or(attname = 'synced_to_bq')
        INTO keys, key_type, has_user, has_flag
        FROM pg_attribute JOIN pg_index ON indrelid = attrelid AND indisprimary WHERE attrelid = source;
        IF cardinality(keys) IS DISTINCT FROM 1 THEN
            RAISE 'enqueue needs % to have a primary key of one column', source;
        END IF;

        its_row := format('source.%I = $1::%s', keys[1], key_type);
        EXECUTE format(
            'SELECT source.%I::text, %s::text, to_json(source.*)::text FROM %s source WHERE %s FOR NO KEY UPDATE',
            keys[1], CASE WHEN has_user THEN 'source.user_id' ELSE 'NULL' END, source, its_row
        ) INTO found_id, owner, payload USING record_id::text;
        IF payload IS NULL AND operation <> 'DELETE' THEN
            RAISE 'enqueue finds no row % in %; call it after writing the row', record_id, source;
        ELSIF payload IS NULL THEN
            EXECUTE format('SELECT $1::%2$s::text, json_build_object(%1$L, $1::%2$s)::text', keys[1], key_type)
            INTO found_id, payload USING record_id::text;
            owner := CASE WHEN keys[1] = 'user_id' THEN found_id END;
        ELSIF has_flag AND operation <> 'DELETE' THEN
            PERFORM set_config('projection_engine.flagging', 'on', true);
            EXECUTE format('UPDATE %s source SET synced_to_bq = false WHERE %s AND synced_to_bq', source, its_row)
            USING found_id;
            PERFORM set_config('projection_engine.flagging', 'off', true);
        END IF;

        table_name := coalesce((
            SELECT known.table_name FROM projection_engine.bq_tables known
            WHERE known.table_name IN (source::text, (pg_identify_object('pg_class'::regclass, source, 0)).identity)
            ORDER BY enabled DESC LIMIT 1
        ), table_name);
        INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp, flag_in)
        VALUES (
            table_name, found_id, operation, owner, payload, projection_engine.bq_stamp(),
            CASE WHEN has_flag THEN table_name END
        ) RETURNING id INTO queued;
        RETURN queued;
    END $$
"""
# A queue's dead rows lie at the head of its index, so they must not wait for a share of the table to die.
VACUUM = """
    ALTER TABLE projection_engine.bq_sync_queue
    SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 100000)
"""


def required(name, kind, default=None):
    return sa.Column(name, kind, nullable=False, server_default=default)


def serial():
    return sa.Column("id", sa.BigInteger, sa.Identity(always=True), primary_key=True)


def upgrade() -> None:
    _create_queue()
    op.create_table(
        "bq_counts",
        serial(),
        required("table_name", ID),
        required("sync_status", ID),
        required("created_at", TIME),
        required("rows", sa.BigInteger),
        schema=SCHEMA,
    )
    op.create_table(
        "bq_tables",
        sa.Column("table_name", ID, primary_key=True),
        required("enabled", sa.Boolean, "true"),
        required("needs_backfill", sa.Boolean),
        sa.Column("trouble", sa.Text),
        required("failures", sa.Integer, "0"),
        sa.Column("batch_limit", sa.Integer),
        sa.Column("problem", sa.Text),
        required("due_at", TIME, sa.func.now()),
        required("resized_at", TIME, sa.func.now()),
        sa.Column("last_sync_at", TIME),
        sa.Column("last_error", sa.Text),
        sa.Column("last_error_at", TIME),
        schema=SCHEMA,
    )
    op.create_table(
        "bq_erasures",
        sa.Column("user_id", ID, primary_key=True),
        required("due_at", TIME),
        sa.Column("problem", sa.Text),
        schema=SCHEMA,
    )
    for statement in (STAMP, COUNT, ENQUEUE, VACUUM):
        op.execute(statement)


def _create_queue() -> None:
    op.create_table(
        "bq_sync_queue",
        serial(),
        required("table_name", ID),
        required("record_id", ID),
        required("operation", sa.Text),
        sa.Column("payload", sa.Text),
        required("created_at", TIME, sa.func.now()),
        sa.Column("synced_at", TIME),
        required("sync_status", ID, "pending"),
        required("retry_count", sa.Integer, "0"),
        required("max_retries", sa.Integer, "5"),
        sa.Column("last_error", sa.Text),
        required("stamp", sa.BigInteger),
        sa.Column("user_id", ID),
        sa.Column("claim", sa.BigInteger),
        sa.Column("attempted_at", TIME),
        required("invalid", sa.Boolean, "false"),
        sa.Column("flag_in", ID),
        sa.CheckConstraint("operation IN ('INSERT', 'UPDATE', 'DELETE')"),
        sa.CheckConstraint("sync_status IN ('pending', 'syncing', 'completed', 'failed')"),
        schema=SCHEMA,
    )
    for name, columns, where in (
        ("by_status", ["table_name", "sync_status", "id"], None),
        ("given_up", ["table_name", "attempted_at"], sa.text("sync_status = 'failed' AND NOT invalid")),
        ("flags", ["flag_in", "sync_status", "record_id"], sa.text("flag_in IS NOT NULL")),
    ):
        op.create_index(f"bq_sync_queue_{name}", "bq_sync_queue", columns, schema=SCHEMA, postgresql_where=where)


def downgrade() -> None:
    for table in ("bq_sync_queue", "bq_counts", "bq_tables", "bq_erasures"):
        op.drop_table(table, schema=SCHEMA)
    op.execute("DROP FUNCTION projection_engine.enqueue, projection_engine.bq_count, projection_engine.bq_stamp")
    op.execute("DROP SEQUENCE projection_engine.bq_stamps")
