"""Reading every public table and view, to show that a step changed none of them."""

import re

from checking import expect
from versions import query

BUILT_IN = ("user_progress_view", "item_progress_view", "review_calendar_view", "learning_session_view", "item_mapping")
BUILT_IN += ("learning_stats_daily", "user_streak_view", "event_gaps_view")
# The columns that docs/reference/read-models.md calls internal, and the one that changes at midnight.
NOT_COMPARED = re.compile(r"\w*stamp|timed_reviews|total_response_time_ms|next_review_day|\w+_time_seconds|today")


class Snapshot:
    """Only the columns that a table has now are compared, since a later release may add others."""

    def __init__(self, tables):
        self.tables = tables
        self.rows = {sql: query(sql) for sql in map(_select_all, tables)}
        expect("empty tables", [sql for sql, rows in self.rows.items() if not rows], [])

    def __len__(self):
        return sum(map(len, self.rows.values()))

    def check(self, when):
        for sql, stored in self.rows.items():
            expect(f"{when}: {sql}", set(found := query(sql)), set(stored))
            expect(f"{when}: the number of rows of {sql}", len(found), len(stored))


def _select_all(table):
    columns = query(f"SELECT column_name FROM information_schema.columns WHERE table_name = '{table}'")
    kept = ", ".join(f'"{name}"' for (name,) in columns if not NOT_COMPARED.fullmatch(name))
    return f"SELECT ROW({kept})::text FROM {table} ORDER BY 1"
