"""Finding the items that make a bulk operation fail."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tasks.db.database import Transaction
from tasks.db.errors import ends_the_transaction

Item = TypeVar("Item")


def failing(
    items: Sequence[Item], attempt: Callable[[Sequence[Item]], object], is_blamed: Callable[[Exception], bool]
) -> Iterator[tuple[Item, Exception]]:
    """Attempt the items in order, in runs, and yield each that fails alone. An error that is not blamed ends it.

    A run that fails is halved, and the run after one that succeeds is twice as long.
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
    """The same for writes. A run that fails is rolled back."""

    def attempt(run: Sequence[Item]) -> None:
        with tx.savepoint():
            write(run)

    return failing(items, attempt, lambda error: isinstance(error, blame) and not ends_the_transaction(error))
