"""One record of drift, which knows the keys that it is in. `projectors.drift` stays for older processes."""

from alembic import op

revision = "0033"
down_revision = "0032"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE projection_engine.drift (
            name text COLLATE "C",
            digest uuid,
            rows bigint NOT NULL,
            PRIMARY KEY (name, digest)
        );
        INSERT INTO projection_engine.drift
        SELECT name, '00000000-0000-0000-0000-000000000000', max(drift) FROM (
            SELECT name, drift FROM projection_engine.projectors
            UNION ALL SELECT name, drift FROM projection_engine.derived_tables
            UNION ALL SELECT '(journal)', records FROM projection_engine.journal_drift
        ) known WHERE drift > 0 GROUP BY name;
        DROP TABLE projection_engine.journal_drift;
        ALTER TABLE projection_engine.derived_tables DROP COLUMN drift
    """)
