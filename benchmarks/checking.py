"""A fingerprint of the read models, to check every implementation's tables against the set-based SQL baseline."""

from benchmarks.ground import command
from tasks.runtime.service import Service
from workers.local.stack.stack import Stack

_COLUMNS = {
    "item_progress_view": """user_id, item_id, progress_id, total_reviews, successful_reviews, average_response_time_ms,
        last_reviewed, repetition_number, easiness_factor, interval_days, next_review_date, next_review_day,
        round(stability * 1e9), round(difficulty * 1e9), created_at, updated_at""",
    "learning_session_view": """user_id, session_id, started_at, session_type, planned_items, actual_items, ended_at,
        duration_minutes, completion_reason, status""",
    "learning_stats_daily": "learning_stats_daily.*",
    "user_item_totals": "user_item_totals.*",
    "user_session_totals": "user_session_totals.*",
    "user_study_days": "user_id, last_study_date, longest_streak, latest_streak, runs, timezone",
    "item_mapping": "item_id, entry_id, title, category, tags",
}

Fingerprint = dict[str, tuple[int, int]]


def fingerprint(service: Service) -> Fingerprint:
    with service.database.transaction(by_key=False) as tx:
        return {
            table: tx.row(f"SELECT count(*), sum(hashtextextended(ROW({columns})::text, 0)) FROM {table}")
            for table, columns in _COLUMNS.items()
        }


def check(service: Service, expected: Fingerprint) -> None:
    found = fingerprint(service)
    if wrong := [f"{table} {found[table]} != {expected[table]}" for table in found if found[table] != expected[table]]:
        raise SystemExit(f"the tables differ from the floor's: {'; '.join(wrong)}")


def verify(stack: Stack) -> None:
    """For runs with no SQL baseline: every row must equal a refold of the journal, and no key may be parked."""
    command(stack, "wait")
    command(stack, "verify")
