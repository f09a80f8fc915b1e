"""Drop the table of crash markers, which are kept in Redis.

A process that still needs the table reads it before every fold, so it fails there and rolls back. Its events wait.
"""

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.execute("DROP TABLE projection_engine.folds_in_progress")
