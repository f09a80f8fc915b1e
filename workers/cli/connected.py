"""The service, for commands that must first check that the database matches this release."""

from tasks.deploy import registration
from tasks.runtime.service import Service
from workers import bootstrap


def checked_service() -> Service:
    registration.check(service := bootstrap.service())
    return service
