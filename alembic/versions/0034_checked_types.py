"""The event types that each strict projector must check, for processes that do not load it."""

from alembic import op

revision = "0034"
down_revision = "0033"


def upgrade() -> None:
    op.execute("ALTER TABLE projection_engine.projectors ADD COLUMN checked_types text[]")
