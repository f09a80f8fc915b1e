"""What bridges say of themselves. They say it in the database, because they go on without the broker."""

from typing import Any

from tasks.service import Service

SILENT_SECONDS = 20

_REPORT = """
    INSERT INTO projection_engine.bridges AS known (subscription, problem, reported_at)
    VALUES (%s, %s, now())
    ON CONFLICT (subscription) DO UPDATE SET problem = excluded.problem, reported_at = excluded.reported_at
"""
_LATEST = """
    SELECT subscription, problem, extract(epoch FROM now() - reported_at)::float AS silent_seconds
    FROM projection_engine.bridges
"""


def report(service: Service, subscription: str, problem: str | None) -> None:
    service.database.run(_REPORT, [subscription, problem])


def reports(service: Service) -> list[dict[str, Any]]:
    """The last report for each subscription."""
    return service.database.records(_LATEST)
