"""The service for a command that needs the database as this release expects it."""

from tasks import registration
from tasks.service import Service
from workers import bootstrap


def checked_service() -> Service:
    service = bootstrap.service()
    registration.check(service)
    return service
