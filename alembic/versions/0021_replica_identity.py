"""Let archived ids be deleted under a publication. This changes only the catalog, so it is quick at any size.

The table can have no primary key, because two events in one segment may share an id. Its two columns are the whole row.
"""

from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.execute("ALTER TABLE projection_engine.archived_ids REPLICA IDENTITY FULL")
