"""Record rollups, reactions and their outbox."""

from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.projectors ADD COLUMN history_through bigint NOT NULL DEFAULT 0;
        CREATE TABLE projection_engine.rollups (
            name text COLLATE "C" PRIMARY KEY,
            filled boolean NOT NULL
        );
        CREATE FUNCTION projection_engine.take_turn(name text) RETURNS void LANGUAGE sql SET lock_timeout = '10s'
        AS $$ SELECT pg_advisory_xact_lock(hashtextextended('progress-projection-service ' || name, 0)) $$;
        CREATE TABLE projection_engine.reactions (
            name text COLLATE "C" PRIMARY KEY,
            kind text NOT NULL,
            source text COLLATE "C" NOT NULL,
            version integer NOT NULL,
            paused boolean NOT NULL DEFAULT false,
            backfill_after text,
            stamp bigint NOT NULL DEFAULT 0,
            sending bigint[],
            failures integer NOT NULL DEFAULT 0,
            retry_at timestamptz,
            last_error text,
            counters jsonb NOT NULL DEFAULT '{}'
        );
        CREATE TABLE projection_engine.row_states (
            reaction text COLLATE "C",
            id bigint GENERATED ALWAYS AS IDENTITY,
            ordering_key text COLLATE "C" NOT NULL,
            state text NOT NULL,
            deleted boolean NOT NULL,
            quiet boolean NOT NULL,
            changed_at timestamptz NOT NULL DEFAULT now(),
            PRIMARY KEY (reaction, id)
        ) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
        CREATE TABLE projection_engine.planned (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            reaction text COLLATE "C" NOT NULL,
            ordering_key text COLLATE "C" NOT NULL,
            row_digest uuid NOT NULL,
            name text COLLATE "C" NOT NULL,
            body text NOT NULL,
            at timestamptz,
            until timestamptz,
            due_at timestamptz,
            attempts integer NOT NULL DEFAULT 0,
            retry_at timestamptz,
            error text,
            dead_letter_id bigint
        ) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000);
        CREATE UNIQUE INDEX planned_by_row ON projection_engine.planned (ordering_key, row_digest, reaction, name);
        CREATE INDEX planned_by_time ON projection_engine.planned (reaction, due_at, id);
        CREATE INDEX planned_failing ON projection_engine.planned (reaction, retry_at) WHERE retry_at IS NOT NULL;
        CREATE TABLE projection_engine.settled (
            ordering_key text COLLATE "C",
            reaction text COLLATE "C",
            name text COLLATE "C",
            outcome text NOT NULL CHECK (outcome IN ('sent', 'passed', 'expired', 'discarded')),
            settled_at timestamptz NOT NULL DEFAULT now(),
            PRIMARY KEY (ordering_key, reaction, name)
        )
    """)
