"""The read models that combine several tables, or depend on today's date."""

# The user's zone and today, for a query in which `days` is their row of user_study_days.
_ZONE = "coalesce(days.timezone, (SELECT timezone FROM study_calendar_view))"
_CLOCK = f"LEFT JOIN LATERAL (SELECT today FROM study_today_view WHERE timezone = {_ZONE} LIMIT 1) clock ON true"

# The longest streak that ends yesterday or later. That is the latest streak, unless a fast device clock made one that
# starts after today; only then is `runs` searched. See `UserStreak.runs`, in which 0001-01-01 is day 1.
_CURRENT_STREAK = """
    CASE WHEN last_study_date - latest_streak::int >= today THEN (
             SELECT max(day - runs[place - 1]) FROM unnest(runs) WITH ORDINALITY AS bounds (day, place)
             WHERE place % 2 = 0 AND day > today - date '0001-01-01'
         )
         WHEN last_study_date >= today - 1 THEN latest_streak
         ELSE 0
    END AS current_streak
"""

REVIEW_CALENDAR = """
    SELECT user_id, item_id, next_review_date AS scheduled_for, next_review_day AS date
    FROM item_progress_view WHERE next_review_date IS NOT NULL
"""
USER_STREAK = f"""
    SELECT user_id, last_study_date, longest_streak, latest_streak, {_CURRENT_STREAK}, today
    FROM user_study_days days {_CLOCK}
"""
# A study day is within two days of its instant, so the bounds on scheduled_for let the counts use the index.
USER_PROGRESS = f"""
    SELECT totals.user_id, items AS total_items_learned, items_mastered, items - items_mastered AS items_in_review,
           coalesce(100 * items_mastered::float / nullif(items, 0), 0) AS mastery_percentage,
           coalesce(successful_reviews::float / nullif(total_reviews, 0), 0) AS average_recall_rate, total_reviews,
           coalesce(active_sessions, 0) AS active_sessions,
           coalesce(total_study_time_seconds / 60, 0) AS total_study_time_minutes,
           last_activity, last_activity AS updated_at,
           (SELECT min(scheduled_for) FROM review_calendar_view WHERE user_id = totals.user_id) AS next_review_date,
           last_study_date, coalesce(longest_streak, 0) AS longest_streak, {_CURRENT_STREAK},
           (SELECT count(*) FROM review_calendar_view WHERE user_id = totals.user_id AND date = today
              AND scheduled_for BETWEEN (today - 2)::timestamptz AND (today + 4)::timestamptz) AS items_due_today,
           (SELECT count(*) FROM review_calendar_view WHERE user_id = totals.user_id AND date < today
              AND scheduled_for < (today + 3)::timestamptz) AS items_overdue,
           today, {_ZONE} AS timezone
    FROM user_item_totals totals
    LEFT JOIN user_session_totals sessions ON sessions.user_id = totals.user_id
    LEFT JOIN user_study_days days ON days.user_id = totals.user_id {_CLOCK}
"""
