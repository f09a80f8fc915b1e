"""List the damaged segments, and find the rejected messages that wait for one."""

from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE projection_engine.damaged_segments (id bigint PRIMARY KEY);
        CREATE INDEX rejected_for_damage ON projection_engine.rejected (id)
        WHERE starts_with(reason, 'it needs events that cannot be read: ')
    """)
