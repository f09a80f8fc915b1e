"""Record the format that a process must understand, and define the fence. `migrate` puts it on each table."""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    # Every release takes SQLSTATE 25006 for an outage, so it acknowledges, rejects and parks nothing.
    op.execute("""
        CREATE TABLE projection_engine.formats (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            format integer NOT NULL,
            cause text NOT NULL,
            since timestamptz NOT NULL DEFAULT now()
        );
        CREATE FUNCTION projection_engine.fence() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE
            understood integer := nullif(current_setting('projection_engine.format', true), '');
            needed record;
        BEGIN
            IF NOT starts_with(current_setting('application_name'), 'progress-projection-service') THEN
                RETURN NULL;
            END IF;
            SELECT format, cause INTO needed FROM projection_engine.formats
            WHERE format > coalesce(understood, 2) ORDER BY id LIMIT 1;
            IF FOUND THEN
                RAISE read_only_sql_transaction USING CONSTRAINT = 'fence', MESSAGE = concat(
                    'this process is too old to write to this database, which needs stored format ', needed.format,
                    ' because ', needed.cause, '; stop it, and run a newer release'
                );
            END IF;
            RETURN NULL;
        END $$
    """)
