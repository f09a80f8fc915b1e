"""Finding the items that make a bulk write fail."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tasks.db.database import Transaction
from tasks.db.errors import ends_the_transaction

Item = TypeVar("Item")


def culprits(
    tx: Transaction, items: Sequence[Item], write: Callable[[Sequence[Item]], object], blame: type[Exception]
) -> Iterator[tuple[Item, Exception]]:
    """Write the items in order, in runs, and yield each that raises `blame` when it is written alone.

    A run that fails is rolled back and halved, and the run after one that succeeds is twice as long.
    """
    start, size = 0, len(items)
    while run := items[start : start + size]:
        try:
            with tx.savepoint():
                write(run)
            start, size = start + len(run), 2 * len(run)
        except blame as error:
            if ends_the_transaction(error):
                raise
            if not (size := len(run) // 2):
                yield run[0], error
                start, size = start + 1, 1
