"""Calling a derived table's function, so that a source row on which it raises, hangs or crashes costs only that row."""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from models.projection.derived import Derived, Inputs
from models.projection.row import Key, Row
from tasks.db import rows
from tasks.db.database import Statements
from tasks.outbox import asking
from tasks.runtime.service import Service

MOST_ROWS = 20_000  # That one step holds in memory, both new and stored, apart from one source row's.

Rows = dict[Key, Row]
Answers = dict[Key, list[Rows | BaseException]]


def compute(
    service: Service,
    derived: Derived,
    asked: Mapping[Key, Sequence[Inputs]],
    alive: Callable[[], object],
    errors: Mapping[Key, str] | None = None,
) -> Answers:
    """The answers for as many of the source keys as there was time and room for, which is at least one.

    The holder of the table's lock gives `errors`, those that the rows last failed with. It then also traces crashes.
    """
    calendar, ends, made = service.settings.calendar, monotonic() + service.timing.task_slice, 0

    def call(inputs: Inputs) -> Rows:
        nonlocal made
        try:
            made += len(given := derived.rows_of(inputs, calendar))
        except BaseException as error:
            derived.conceal(error, inputs)
            raise
        return given

    function = asking.Function(
        "" if errors is None else f"function of {derived.name}",
        derived.function.__name__,
        call,
        derived.time_limit,
        lambda: made > MOST_ROWS or monotonic() > ends,
    )
    gone: Answers = {key: [{}] for key, states in asked.items() if len(states) == 1 and states[0][0] is None}
    questions: dict[Key, asking.Question[Rows]] = {
        key: asking.Question(key, states, errors.get(key, "") if errors else "")
        for key, states in asked.items()
        if key not in gone
    }
    asking.ask(service, function, questions.values(), alive)
    return {key: one.answers for key, one in questions.items() if len(one.answers) == len(one.states)} | gone


def stored(tx: Statements, derived: Derived, source_keys: Sequence[Key]) -> dict[Key, Rows]:
    """The derived rows of as many of the first source keys as there is room for, which is at least one."""
    width, found = len(derived.source.key), rows.load_under(tx, derived.table, source_keys, MOST_ROWS)
    if len(found) == MOST_ROWS:  # The last one's rows may be cut off.
        source_keys = source_keys[: source_keys.index(next(reversed(found))[:width]) or 1]
        found = rows.load_under(tx, derived.table, source_keys)
    by_source: dict[Key, Rows] = {key: {} for key in source_keys}
    for key, row in found.items():
        by_source[key[:width]][key] = row
    return by_source
