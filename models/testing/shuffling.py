"""Searches for the fewest events whose order of arrival changes the rows."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations, islice
from random import Random

Order = list[int]  # Events by their number. A number that comes again is a redelivery.
Differs = Callable[[Order], bool]  # Whether an order gives other rows than the same events in ascending order.

MOST_PAIRS = 5000


def ascending(order: Order) -> Order:
    return sorted(set(order))


def smallest_difference(count: int, differs: Differs, shuffles: int, seed: int) -> Order | None:
    found = next(filter(differs, _shuffled(range(count), shuffles, Random(seed))), None)
    if found is None:
        return None
    found = _shrunk(found, differs)
    pairs = ([later, earlier] for earlier, later in islice(combinations(range(count), 2), MOST_PAIRS))
    return next(filter(differs, pairs), found) if len(found) > 2 else found


def _shuffled(numbers: Sequence[int], shuffles: int, random: Random) -> Iterator[Order]:
    """Yield orders to try. Half of them leave events out, since a later event can hide an earlier difference."""
    yield list(reversed(numbers))
    for attempt in range(shuffles):
        order = random.sample(numbers, random.randint(2, len(numbers)) if attempt % 2 else len(numbers))
        order += random.choices(order, k=len(order) // 4 + 1)
        random.shuffle(order)
        yield order


def _shrunk(order: Order, differs: Differs) -> Order:
    """Remove runs of arrivals, longest first, until every remaining arrival is needed for the difference."""
    while True:
        sizes = (len(order) >> halvings for halvings in range(1, len(order).bit_length()))
        shorter = (order[:start] + order[start + size :] for size in sizes for start in range(0, len(order), size))
        without_duplicates = list(dict.fromkeys(order))
        smaller = next(
            filter(differs, chain([without_duplicates] if without_duplicates != order else [], shorter)), None
        )
        if smaller is None:
            return order
        order = smaller
