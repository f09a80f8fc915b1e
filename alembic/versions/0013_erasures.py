"""Record the versions that were erased, whose each tombstone is, readmissions, and how many erasures there were."""

from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.head ADD COLUMN erasures bigint NOT NULL DEFAULT 0;
        ALTER TABLE projection_engine.tombstones ADD COLUMN person uuid, ADD COLUMN readmitted_at timestamptz;
        ALTER TABLE projection_engine.aggregates ADD COLUMN erased integer[], ADD COLUMN listed boolean
    """)
