"""Remember which of BigQuery's tables an erasure is done with, and when the user's rows were last streamed."""

from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.bq_erasures
        ADD COLUMN streamed_at timestamptz, ADD COLUMN done text[], ADD COLUMN done_for timestamptz
    """)
