"""Keep every sink's backoff and last error in one table. The older columns stay, for processes of a release."""

from alembic import op

revision = "0026"
down_revision = "0025"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE projection_engine.sinks (
            name text COLLATE "C" PRIMARY KEY,
            failures integer NOT NULL,
            problem text,
            batch_limit integer,
            retry_at timestamptz NOT NULL,
            changed_at timestamptz NOT NULL DEFAULT now()
        );
        INSERT INTO projection_engine.sinks (name, failures, problem, batch_limit, retry_at, changed_at)
        SELECT 'bigquery ' || table_name, failures, problem, batch_limit, due_at, resized_at
        FROM projection_engine.bq_tables
        UNION ALL
        SELECT 'reaction ' || name, failures, last_error, NULL, coalesce(retry_at, now()), now()
        FROM projection_engine.reactions
    """)
