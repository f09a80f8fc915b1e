"""Keep the original of a message that was rewritten, count rereads, and record notices."""

from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.head ADD COLUMN rewrites bigint NOT NULL DEFAULT 0;
        ALTER TABLE projection_engine.journal ADD COLUMN original bytea;
        CREATE TABLE projection_engine.notices (
            event_type text COLLATE "C",
            kind text COLLATE "C",
            count bigint NOT NULL,
            text text NOT NULL,
            position bigint NOT NULL,
            noticed_at timestamptz NOT NULL DEFAULT now(),
            PRIMARY KEY (event_type, kind)
        )
    """)
