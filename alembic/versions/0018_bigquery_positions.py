"""Queue events for BigQuery by their position, and note the erased ones whose copies must be deleted."""

from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.bq_sync_queue ADD COLUMN position bigint;
        CREATE TABLE projection_engine.bq_erased_events (
            user_id text COLLATE "C",
            position bigint,
            event_id text COLLATE "C" NOT NULL,
            PRIMARY KEY (user_id, position)
        )
    """)
