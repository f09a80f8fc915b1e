"""Record derived tables, the rows that each is owed, and those on which its function failed."""

from alembic import op

revision = "0027"
down_revision = "0026"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE projection_engine.derived_tables (
            name text COLLATE "C" PRIMARY KEY,
            version integer NOT NULL,
            inputs text[] NOT NULL,
            columns text[] NOT NULL,
            owner text,
            calendar text,
            watched boolean NOT NULL,
            filled boolean NOT NULL DEFAULT false,
            paused boolean NOT NULL DEFAULT false,
            epoch bigint NOT NULL DEFAULT 0,
            drift integer NOT NULL DEFAULT 0
        );
        CREATE TABLE projection_engine.owed_rows (
            derived text COLLATE "C",
            input smallint,
            id bigint GENERATED ALWAYS AS IDENTITY,
            key text NOT NULL,
            ordering_key text COLLATE "C" NOT NULL,
            cause bigint NOT NULL,
            since timestamptz NOT NULL,
            states text,
            after text,
            rebuild_id bigint,
            PRIMARY KEY (derived, input, id)
        );
        CREATE INDEX owed_rows_with_states ON projection_engine.owed_rows (ordering_key) WHERE states IS NOT NULL;
        CREATE TABLE projection_engine.failed_rows (
            dead_letter_id bigint PRIMARY KEY,
            derived text COLLATE "C" NOT NULL,
            ordering_key text COLLATE "C" NOT NULL,
            key text NOT NULL,
            cause bigint NOT NULL,
            error text NOT NULL,
            discarded boolean NOT NULL DEFAULT false,
            changes text NOT NULL
        );
        CREATE INDEX failed_rows_by_key ON projection_engine.failed_rows (derived, ordering_key)
    """)
