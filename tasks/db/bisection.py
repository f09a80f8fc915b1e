"""Finding the items that make a bulk operation fail."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tasks.db.database import Transaction
from tasks.db.errors import ends_the_transaction

Item = TypeVar("Item")


def failing(
    items: Sequence[Item], attempt: Callable[[Sequence[Item]], object], is_blamed: Callable[[Exception], bool]
) -> Iterator[tuple[Item, Exception]]:
    """Attempt the items in order, and yield each item that fails alone, with its error.

    A run of items that fails is halved, and the run after a success is twice as long. An error for which `is_blamed` is
    false is raised.
    """
    start, size = 0, len(items)
    while run := items[start : start + size]:
        try:
            attempt(run)
            start, size = start + len(run), 2 * len(run)
        except Exception as error:
            if not is_blamed(error):
                raise
            if not (size := len(run) // 2):
                yield run[0], error
                start, size = start + 1, 1


def culprits(
    tx: Transaction, items: Sequence[Item], write: Callable[[Sequence[Item]], object], blame: type[Exception]
) -> Iterator[tuple[Item, Exception]]:
    """Like `failing`, for writes: each run has a savepoint, and is rolled back if it fails."""

    def attempt(run: Sequence[Item]) -> None:
        with tx.savepoint():
            write(run)

    return failing(items, attempt, lambda error: isinstance(error, blame) and not ends_the_transaction(error))
