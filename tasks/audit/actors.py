"""Who asked for the work that is under way. Work that the service starts by itself has no actor."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

HEADER = "projections_actor"  # The Celery header that carries the actor to a task.


class Actor(NamedTuple):
    who: str
    via: str  # route, command or task


current = ContextVar[Actor | None]("actor", default=None)


@contextmanager
def acting(actor: Actor | None) -> Iterator[None]:
    before = current.set(actor)
    try:
        yield
    finally:
        current.reset(before)
