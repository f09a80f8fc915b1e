"""Erasing groups and inactive people: what a tombstone is part of, the imports, and beat's search."""

from alembic import op

revision = "0031"
down_revision = "0030"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.tombstones ADD COLUMN part_of text, ADD COLUMN returns_from timestamptz;
        CREATE INDEX rejected_held ON projection_engine.rejected (id)
        WHERE starts_with(reason, 'it is kept, and will be appended');
        CREATE TABLE projection_engine.imports (
            first bigint PRIMARY KEY,
            last bigint NOT NULL,
            imported_at timestamptz NOT NULL DEFAULT now()
        );
        CREATE TABLE projection_engine.retention (
            only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
            days double precision NOT NULL,
            reached bigint NOT NULL,
            due_at timestamptz NOT NULL
        )
    """)
