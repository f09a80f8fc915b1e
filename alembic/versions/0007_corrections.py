"""Record voids, amendments and merges."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.head
            ADD COLUMN has_aliases boolean NOT NULL DEFAULT false,
            ADD COLUMN awaits_targets boolean NOT NULL DEFAULT false;
        ALTER TABLE projection_engine.journal ADD COLUMN refolds boolean;
        CREATE TABLE projection_engine.corrections (
            position bigint PRIMARY KEY REFERENCES projection_engine.journal ON DELETE CASCADE,
            ordering_key text COLLATE "C" NOT NULL,
            target_id text COLLATE "C" NOT NULL,
            target bigint REFERENCES projection_engine.journal ON DELETE SET NULL,
            stamp text COLLATE "C" NOT NULL,
            event_type text COLLATE "C"
        );
        CREATE INDEX corrections_by_key ON projection_engine.corrections (ordering_key);
        CREATE INDEX corrections_by_target ON projection_engine.corrections (target);
        CREATE INDEX corrections_waiting ON projection_engine.corrections (target_id) WHERE target IS NULL;
        CREATE TABLE projection_engine.aliases (
            ordering_key text COLLATE "C" PRIMARY KEY,
            into_key text COLLATE "C" NOT NULL,
            position bigint NOT NULL
        );
        CREATE INDEX aliases_by_user ON projection_engine.aliases (into_key)
    """)
