"""When the personal fields of each event, dead letter and rejected message are due to be redacted."""

from alembic import op

revision = "0029"
down_revision = "0028"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE projection_engine.expiries (
            position bigint PRIMARY KEY,
            due_at timestamptz NOT NULL,
            problem text
        );
        CREATE INDEX expiries_by_time ON projection_engine.expiries (due_at);
        CREATE INDEX expiries_failing ON projection_engine.expiries (position) WHERE problem IS NOT NULL;
        CREATE TABLE projection_engine.expiry_scan (
            only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
            policy text NOT NULL,
            position bigint NOT NULL
        );
        ALTER TABLE projection_engine.rejected ADD COLUMN redact_at timestamptz NOT NULL DEFAULT to_timestamp(0);
        CREATE INDEX rejected_by_redaction ON projection_engine.rejected (redact_at);
        ALTER TABLE projection_engine.dead_letters ADD COLUMN redact_at timestamptz NOT NULL DEFAULT to_timestamp(0);
        CREATE INDEX dead_letters_by_redaction ON projection_engine.dead_letters (redact_at)
    """)
