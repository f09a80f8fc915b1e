"""Record the versions that were erased, whose each tombstone is, readmissions, and how many erasures there were."""

from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.head ADD COLUMN erasures bigint NOT NULL DEFAULT 0;
        ALTER TABLE projection_engine.tombstones ADD COLUMN person uuid, ADD COLUMN readmitted_at timestamptz;
        ALTER TABLE projection_engine.aggregates ADD COLUMN erased integer[], ADD COLUMN listed boolean
    """)
    # A release can still erase a user, and records no versions. Any aggregate may then lack some.
    op.execute("""
        CREATE FUNCTION projection_engine.note_unrecorded_erasure() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            UPDATE projection_engine.aggregates SET listed = NULL WHERE listed;
            RETURN NULL;
        END $$;
        CREATE TRIGGER by_a_release AFTER INSERT ON projection_engine.tombstones FOR EACH ROW
        WHEN (new.person IS NULL) EXECUTE FUNCTION projection_engine.note_unrecorded_erasure()
    """)
