"""An inline projector whose every fold takes 20 ms."""

import time

from models import Event, Id, Projector, Row

pondering = Projector("pondering", inline=True)


class Pondered(Event, frozen=True):
    user_id: Id


class Thought(Row):
    table = "thoughts"

    user_id: str
    count: int = 0


@pondering.on
def pondered(_event: Pondered, row: Thought) -> None:
    time.sleep(0.02)
    row.count += 1
