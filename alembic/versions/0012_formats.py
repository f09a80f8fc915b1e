"""Record the format that a process must understand, and define the fence. `migrate` puts it on each table.

The releases declare no format. That of a8baeaa is 1, and it alone works by key with no `lock_timeout`. That of 577a331
is 2, which it does not record, so the data is asked.
"""

from alembic import op

revision = "0012"
down_revision = "0011"

_IS_THE_SERVICE = "starts_with(current_setting('application_name'), 'progress-projection-service')"

_FORMATS = """
    CREATE TABLE projection_engine.formats (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        format integer NOT NULL,
        cause text NOT NULL,
        since timestamptz NOT NULL DEFAULT now()
    )
"""
# Every release takes SQLSTATE 25006 for an outage, so it acknowledges, rejects and parks nothing.
_FUNCTIONS = f"""
    CREATE FUNCTION projection_engine.refuse(cause text) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        RAISE read_only_sql_transaction USING CONSTRAINT = 'fence',
            MESSAGE = concat('this process is too old for this database, because ', cause, '; run a newer release');
    END $$;

    CREATE FUNCTION projection_engine.check_format() RETURNS boolean LANGUAGE plpgsql AS $$
    DECLARE
        declared integer := nullif(current_setting('projection_engine.format', true), '');
    BEGIN
        PERFORM projection_engine.refuse(concat(cause, ' (stored format ', format, ')'))
        FROM projection_engine.formats WHERE format > coalesce(declared, 2);
        IF declared IS NULL AND current_setting('enable_seqscan') = 'off' AND current_setting('lock_timeout') = '0' THEN
            PERFORM projection_engine.refuse('events were archived, corrected, merged or reread (stored format 2)')
            FROM projection_engine.head
            WHERE archived_through > 0 OR rewrites > 0 OR EXISTS (SELECT FROM projection_engine.corrections);
        END IF;
        RETURN true;
    END $$;

    CREATE FUNCTION projection_engine.fence() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF {_IS_THE_SERVICE} THEN
            IF TG_LEVEL = 'STATEMENT' THEN
                PERFORM projection_engine.check_format();
            ELSIF coalesce(current_setting('projection_engine.format', true), '') = '' THEN
                PERFORM projection_engine.refuse('it would store a correction or a merge and not apply it');
            END IF;
        END IF;
        RETURN NULL;
    END $$
"""
_UNMARKED = """
    CREATE TRIGGER fence_corrections AFTER INSERT ON projection_engine.journal FOR EACH ROW
    WHEN (new.refolds IS NULL AND new.event_type IN ('projections.Voided', 'projections.Amended', 'projections.Merged'))
    EXECUTE FUNCTION projection_engine.fence()
"""
# No trigger sees DDL. But every release reads the revision before it migrates, and also when it starts.
_REVISION = f"""
    ALTER TABLE projection_engine.alembic_version RENAME TO revision;
    CREATE VIEW projection_engine.alembic_version AS SELECT version_num FROM projection_engine.revision
    WHERE CASE WHEN {_IS_THE_SERVICE} THEN projection_engine.check_format() ELSE true END;
    GRANT SELECT ON projection_engine.alembic_version, projection_engine.formats TO PUBLIC
"""


def upgrade() -> None:
    for statements in (_FORMATS, _FUNCTIONS, _UNMARKED, _REVISION):
        op.execute(statements)
