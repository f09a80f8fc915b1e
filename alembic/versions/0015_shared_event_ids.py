"""Let events of different keys or sources share an id, and let merges be undone."""

from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    # The indexes come first, because readers go on during a build and wait during the rest.
    op.execute("""
        CREATE INDEX journal_by_id ON projection_engine.journal (event_id, hashtextextended(ordering_key, 0))
    """)
    op.execute("""
        CREATE INDEX journal_merges ON projection_engine.journal (ordering_key, position)
        WHERE event_type IN ('projections.Merged', 'projections.Moved')
    """)
    op.execute("CREATE INDEX archived_ids_by_segment ON projection_engine.archived_ids (digest, segment)")
    op.execute("ALTER TABLE projection_engine.journal DROP CONSTRAINT journal_event_id_key")
    op.execute("""
        DROP INDEX projection_engine.archived_ids_by_digest, projection_engine.corrections_by_key;
        ALTER INDEX projection_engine.archived_ids_by_segment RENAME TO archived_ids_by_digest
    """)
    op.execute("""
        ALTER TABLE projection_engine.corrections
            ADD COLUMN number integer NOT NULL DEFAULT 0,
            ADD COLUMN noticed boolean NOT NULL DEFAULT false,
            DROP CONSTRAINT corrections_pkey,
            ADD PRIMARY KEY (position, number);
        CREATE INDEX corrections_by_key ON projection_engine.corrections (ordering_key, target_id)
    """)
    # A correction that named another key's event, or another correction, now waits for an event of its own key.
    op.execute("""
        UPDATE projection_engine.corrections own SET target = NULL WHERE target IS NOT NULL AND NOT coalesce((
            SELECT ordering_key = own.ordering_key AND NOT starts_with(event_type, 'projections.')
            FROM projection_engine.journal WHERE position = target
        ), EXISTS (
            SELECT FROM projection_engine.segments WHERE ordering_key = own.ordering_key
              AND target BETWEEN first AND last AND target - first = ANY(offsets)
        ));
        UPDATE projection_engine.head SET awaits_targets = true
        WHERE NOT awaits_targets AND EXISTS (SELECT FROM projection_engine.corrections WHERE target IS NULL)
    """)
