"""Record the users whose rows may still hold an erased person's data, because of a merge that was undone."""

from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.execute("ALTER TABLE projection_engine.tombstones ADD COLUMN former_keys text[]")
