"""A webhook when a learner's longest streak reaches 3, 7 and 30 days."""

from collections.abc import Iterator

from models import Message, Notify, Setting, UserStreak, Webhook


def reached(streak: UserStreak) -> Iterator[Message]:
    for days in (3, 7, 30):
        if streak.longest_streak >= days:
            name = f"streak_{days}"
            yield Message(name, {"user_id": streak.user_id, "milestone": name})


milestones = Notify("milestones", UserStreak, reached, Webhook(Setting("MILESTONES_URL"), Setting("MILESTONES_SECRET")))
