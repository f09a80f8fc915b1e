"""Which event a rejected message was meant to be, whether it still counts, and the event that follows each gap."""

from alembic import op

revision = "0032"
down_revision = "0031"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.rejected
            ADD COLUMN dismissed boolean NOT NULL DEFAULT false,
            ADD COLUMN resent boolean NOT NULL DEFAULT false,
            ADD COLUMN ordering_key text COLLATE "C",
            ADD COLUMN event_id text COLLATE "C",
            ADD COLUMN aggregate_id text COLLATE "C",
            ADD COLUMN aggregate_version integer,
            ADD COLUMN same_id_events integer;
        CREATE INDEX rejected_by_version ON projection_engine.rejected (aggregate_id, aggregate_version)
        WHERE aggregate_id IS NOT NULL;
        ALTER TABLE projection_engine.gaps ADD COLUMN next_position bigint;
        CREATE INDEX gaps_unsearched ON projection_engine.gaps (noticed_at) WHERE next_position IS NULL
    """)
