"""The learning read models become an ordinary module's, which `projections migrate` creates and extends."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

TABLES = (
    "item_mapping",
    "item_progress_view",
    "learning_session_view",
    "learning_stats_daily",
    "user_item_totals",
    "user_session_totals",
    "user_study_days",
)
VIEWS = ("user_progress_view", "user_streak_view", "review_calendar_view")
ENGINE_VIEWS = ("study_today_view", "event_gaps_view")
CALENDAR = """
    CREATE VIEW study_calendar_view AS SELECT study_timezone AS timezone, day_starts_at FROM projection_engine.calendar
"""


def upgrade() -> None:
    op.execute("SET LOCAL search_path TO DEFAULT")
    if sa.inspect(op.get_bind()).has_table(TABLES[0], schema="projection_engine"):
        _leave_to_the_module()
    else:
        _hand_over()
    op.execute(CALENDAR)


def _leave_to_the_module() -> None:
    """On a new database, env.py has had revision 0001 make these in the engine's schema. They are still empty."""
    op.execute(f"DROP TABLE {', '.join(f'projection_engine.{name}' for name in TABLES)} CASCADE")
    default_schema = op.get_bind().exec_driver_sql("SELECT quote_ident(current_schema())").scalar()
    for name in ENGINE_VIEWS:
        op.execute(f"ALTER VIEW projection_engine.{name} SET SCHEMA {default_schema}")


def _hand_over() -> None:
    """The mark goes before any comment that a team has written."""
    for kind, names in (("TABLE", TABLES), ("VIEW", VIEWS)):
        for name in names:
            comment = sa.inspect(op.get_bind()).get_table_comment(name)["text"] or ""
            marked = f"Kept by a projector. {comment}".strip()
            op.get_bind().exec_driver_sql(f"COMMENT ON {kind} {name} IS %s", (marked,))
