"""Record which columns each projector's writers keep, so that a new one starts a rebuild."""

from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE projection_engine.projectors
        ADD COLUMN columns text[], ADD COLUMN migrated_columns text[], ADD COLUMN unfilled_columns text[]
    """)
