"""Find the entry that counts a user's own exports."""

from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.execute("CREATE INDEX actions_exports ON projection_engine.actions (who) WHERE action = 'export'")
