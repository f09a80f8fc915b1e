"""Checking and running the engine's Alembic migrations."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tasks.db.database import Statements

if TYPE_CHECKING:
    from sqlalchemy import Connection

# A wheel carries the migrations inside `tasks`; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
MIGRATIONS = _PACKAGE / "alembic" if (_PACKAGE / "alembic").is_dir() else _PACKAGE.parent / "alembic"


def up_to_date(tx: Statements) -> bool:
    """Whether the database has this code's latest revision or a later one. Revisions are numbered in order."""
    migrated = tx.value("SELECT to_regclass('projection_engine.alembic_version')")
    return bool(migrated and (tx.value("SELECT version_num FROM projection_engine.alembic_version") or "") >= _latest())


@cache
def _latest() -> str:
    return max(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def upgrade(connection: "Connection") -> None:
    from alembic import command, config  # Slow to load, and only this needs it.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")
