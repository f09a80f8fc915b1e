"""Record the redactions that BigQuery is owed, and the personal names that are withheld from each of its tables."""

from alembic import op

revision = "0030"
down_revision = "0029"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.bq_tables
        ADD COLUMN withheld text[] NOT NULL DEFAULT '{}', ADD COLUMN withheld_for timestamptz;
        CREATE TABLE projection_engine.bq_redactions (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            table_name text COLLATE "C" NOT NULL,
            field text NOT NULL,
            ids text[] NOT NULL,
            ordering_keys text[] NOT NULL,
            waits_for text,
            refolded_at timestamptz,
            cutoff bigint,
            resume text[],
            last_queued bigint,
            is_resent boolean NOT NULL DEFAULT false,
            due_at timestamptz NOT NULL DEFAULT now(),
            problem text
        )
    """)
