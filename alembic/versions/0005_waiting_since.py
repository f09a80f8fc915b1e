"""Record since when each cache invalidation and each erasure has waited."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.stale_users ADD COLUMN created_at timestamptz NOT NULL DEFAULT now();
        ALTER TABLE projection_engine.tombstones ADD COLUMN started_at timestamptz NOT NULL DEFAULT now()
    """)
