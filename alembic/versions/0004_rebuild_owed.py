"""Record that a projector's rows await a rebuild."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.execute("ALTER TABLE projection_engine.projectors ADD COLUMN rebuild_owed text")
