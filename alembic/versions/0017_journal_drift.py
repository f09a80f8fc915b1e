"""Record how many of the engine's own records `verify` has found wrong."""

from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE projection_engine.journal_drift (
            only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
            records bigint NOT NULL
        )
    """)
