"""Events of a learner in Berlin in March 2024, with the times at which they arrived."""

from tests.events import recalled


def review(user, day, **fields):
    """It is just after midnight there, and still the day before in UTC."""
    return recalled(user, at=f"2024-03-{day:02}T00:30:00+01:00", timezone="Europe/Berlin", **fields)


def arrive(site, day, *events):
    before = site.value("SELECT position FROM projection_engine.head")
    site.append(events)
    at = f"2024-03-{day:02}T12:00Z"
    site.sql("UPDATE projection_engine.journal SET received_at = %s WHERE position > %s", [at, before])


def study(site, user, days):
    """A review on each day, which arrives on that day."""
    sent = {day: review(user, day) for day in days}
    for day, one in sent.items():
        arrive(site, day, one)
    return sent
