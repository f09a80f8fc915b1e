"""A projector that waits on I/O for each event, so that the number of workers limits it, not the CPU."""

from time import sleep

from models import ItemRecalled, Projector, Row

WAIT_SECONDS = 0.02

slow = Projector("slow", lanes=64, batch_size=20)


class SlowCount(Row):
    table = "slow_counts"

    user_id: str
    recalls: int = 0


@slow.on
def recalled(event: ItemRecalled, count: SlowCount) -> None:
    sleep(WAIT_SECONDS)
    count.recalls += 1
