"""A timer: "Your streak ends tonight", at 20:00 on the day after the learner last studied."""

from collections.abc import Iterator
from datetime import timedelta

from models import Calendar, Message, Notify, Setting, UserStreak, Webhook


def streak_ends(streak: UserStreak, calendar: Calendar) -> Iterator[Message]:
    """When they study again, the row calls for the next day's message in place of this one, which is withdrawn."""
    if streak.last_study_date:
        day = streak.last_study_date + timedelta(days=1)
        starts, ends = (calendar.start_of(day + timedelta(days), streak.timezone) for days in (0, 1))
        evening = (starts if starts.hour <= 20 else ends).replace(hour=20)
        body = {"user_id": streak.user_id, "text": "Your streak ends tonight", "streak": streak.latest_streak}
        yield Message(f"streak_ends_{day}", body, at=evening, until=ends)


reminders = Notify("reminders", UserStreak, streak_ends, Webhook(Setting("REMINDERS_URL"), Setting("REMINDERS_SECRET")))
