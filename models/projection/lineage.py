"""Which table is made from which. A projector, a rollup and a derived table are each the *maker* of their tables."""

from collections.abc import Callable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

from models.errors import BadDeclaration
from models.projection.row import Table


class Maker(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def tables(self) -> Sequence[Table]: ...

    @property
    def inputs(self) -> Sequence[Table]:
        """The tables that it reads: its source first, and then its lookups."""


# For the test helpers, which have no registry: the maker that was last declared with each table.
last_declared: dict[Table, Maker] = {}


def declared_maker(table: Table) -> Maker:
    if table not in last_declared:
        raise BadDeclaration(
            f"no fold takes a {table.row.__name__}; import the module of its projector or derived table"
        )
    return last_declared[table]


def upstream(makers: Iterable[Maker], maker_of: Callable[[Table], Maker] = declared_maker) -> list[Maker]:
    """These makers and every maker that they are built on, sorted so that each comes after its inputs."""
    needs, waiting = dict[Maker, list[Maker]](), list(makers)
    for maker in waiting:
        if maker not in needs:
            needs[maker] = list(map(maker_of, maker.inputs))
            waiting += needs[maker]
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        circle = " -> ".join(maker.name for maker in error.args[1])
        raise BadDeclaration(f"these tables are made from each other in a circle: {circle}; break it") from None
