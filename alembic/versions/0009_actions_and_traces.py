"""Record operators' actions, and the trace that a message belongs to."""

from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE projection_engine.actions (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            at timestamptz NOT NULL DEFAULT now(),
            who text NOT NULL,
            via text NOT NULL,
            action text NOT NULL,
            details jsonb NOT NULL,
            outcome text NOT NULL DEFAULT 'started'
        );
        ALTER TABLE projection_engine.row_states ADD COLUMN trace text;
        ALTER TABLE projection_engine.planned ADD COLUMN trace text
    """)
