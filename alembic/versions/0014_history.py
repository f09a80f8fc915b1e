"""Mark events as history, and record what a reaction needs to tell history from news and to keep a message's id."""

from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.journal ADD COLUMN history boolean;
        ALTER TABLE projection_engine.reactions ADD COLUMN history_through bigint NOT NULL DEFAULT 0;
        ALTER TABLE projection_engine.row_states ADD COLUMN steps text, ADD COLUMN position bigint,
            ALTER position SET DEFAULT nullif(current_setting('projections.position', true), '')::bigint;
        CREATE TABLE projection_engine.attempted (
            ordering_key text COLLATE "C",
            reaction text COLLATE "C",
            name text COLLATE "C",
            attempted_at timestamptz NOT NULL DEFAULT now(),
            PRIMARY KEY (ordering_key, reaction, name)
        ) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
        INSERT INTO projection_engine.attempted
        SELECT DISTINCT ordering_key, reaction, name FROM projection_engine.planned WHERE attempts > 0 AND name <> ''
    """)
