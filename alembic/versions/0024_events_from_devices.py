"""Record which corrections and versions came with a user's token, and hide the gaps that only those would open."""

from alembic import op

revision = "0024"
down_revision = "0023"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.corrections ADD device_mark text;
        ALTER TABLE projection_engine.aggregates ADD sender uuid, ADD trusted integer;
        ALTER TABLE projection_engine.gaps ADD digest uuid;
        CREATE VIEW projection_engine.shown_gaps AS
        SELECT aggregate_id, missing_from, missing_to, noticed_at FROM projection_engine.gaps
        WHERE digest IS NULL OR NOT EXISTS (
            SELECT FROM projection_engine.aggregates
            WHERE digest = gaps.digest AND sender IS NULL AND trusted < missing_to OFFSET 0
        )
    """)
    # Another schema may have a team's own view of the same name.
    for (view,) in op.get_bind().exec_driver_sql("""
        SELECT DISTINCT ev_class::regclass::text FROM pg_depend
        JOIN pg_rewrite ON pg_rewrite.oid = objid JOIN pg_class ON pg_class.oid = ev_class
        WHERE refobjid = 'projection_engine.gaps'::regclass AND relname = 'event_gaps_view'
    """):
        op.execute(f"CREATE OR REPLACE VIEW {view} AS SELECT * FROM projection_engine.shown_gaps".replace(":", r"\:"))
