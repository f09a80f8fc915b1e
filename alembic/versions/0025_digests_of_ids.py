"""Find events by a digest of their id, in an index a third of the size. Make the fence cheaper for a current process.

Older processes need `journal_by_id`, or each of their appends reads the whole journal. So where events are stored it
stays, until the operator drops it.
"""

from alembic import op

revision = "0025"
down_revision = "0024"

_INDEX = """
    CREATE INDEX journal_by_digest ON projection_engine.journal (hashtext(event_id), hashtext(ordering_key));
    DO $$ BEGIN
        IF (SELECT position FROM projection_engine.head) = 0 THEN
            DROP INDEX projection_engine.journal_by_id;
        END IF;
    END $$
"""
_FENCE = """
    CREATE OR REPLACE FUNCTION projection_engine.fence() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        declared text := coalesce(current_setting('projection_engine.format', true), '');
    BEGIN
        IF NOT starts_with(current_setting('application_name'), 'progress-projection-service') THEN
            RETURN NULL;
        ELSIF declared <> '' THEN
            PERFORM FROM projection_engine.formats WHERE format > declared::integer;
            IF NOT FOUND OR TG_LEVEL = 'ROW' THEN
                RETURN NULL;
            END IF;
        ELSIF TG_LEVEL = 'ROW' THEN
            PERFORM projection_engine.refuse('it would store a correction or a merge and not apply it');
        END IF;
        PERFORM projection_engine.check_format();
        RETURN NULL;
    END $$
"""


def upgrade() -> None:
    op.execute(_INDEX)
    op.execute(_FENCE)
