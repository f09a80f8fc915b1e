"""Add the archive. No stored event is read or changed, so this is quick on a journal of any size."""

from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.head ADD COLUMN archived_through bigint NOT NULL DEFAULT 0;
        ALTER TABLE projection_engine.corrections DROP CONSTRAINT corrections_target_fkey;
        CREATE TABLE projection_engine.segments (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            first bigint NOT NULL,
            last bigint NOT NULL,
            slot smallint NOT NULL,
            ordering_key text COLLATE "C" NOT NULL,
            offsets integer[] NOT NULL,
            data bytea NOT NULL
        );
        ALTER TABLE projection_engine.segments ALTER data SET STORAGE EXTERNAL;
        CREATE INDEX segments_by_key ON projection_engine.segments (ordering_key, first);
        CREATE INDEX segments_by_position ON projection_engine.segments (first);
        CREATE TABLE projection_engine.archived_ids (digest bigint NOT NULL, segment bigint NOT NULL);
        CREATE INDEX archived_ids_by_digest ON projection_engine.archived_ids (digest)
    """)
