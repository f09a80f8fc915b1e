"""Who asked for the work that is under way. The service's own work has nobody."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

HEADER = "projections_actor"  # Carries it to a task.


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
