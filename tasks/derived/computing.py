"""Calling a derived table's function, so that an exception, a hang or a crash fails only its source row."""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from models.projection.derived import Derived, Inputs
from models.projection.row import Key, Row
from tasks.db import rows
from tasks.db.database import Statements
from tasks.outbox import row_functions
from tasks.runtime.service import Service

MOST_ROWS = 20_000  # The most new rows, and stored rows, that a round holds in memory. One source row may exceed it.

Rows = dict[Key, Row]
Answers = dict[Key, list[Rows | BaseException]]


def compute(
    service: Service,
    derived: Derived,
    states_by_key: Mapping[Key, Sequence[Inputs]],
    alive: Callable[[], object],
    errors: Mapping[Key, str] | None = None,
) -> Answers:
    """Runs the function for as many source keys as time and memory allow, and for at least one.

    Only the holder of the table's lock passes `errors`, each row's last error. That also turns on crash isolation.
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

    function = row_functions.Function(
        "" if errors is None else f"function of {derived.name}",
        derived.function.__name__,
        call,
        derived.time_limit,
        lambda: made > MOST_ROWS or monotonic() > ends,
    )
    deleted: Answers = {key: [{}] for key, states in states_by_key.items() if len(states) == 1 and states[0][0] is None}
    jobs: dict[Key, row_functions.RowJob[Rows]] = {
        key: row_functions.RowJob(key, states, errors.get(key, "") if errors else "")
        for key, states in states_by_key.items()
        if key not in deleted
    }
    row_functions.evaluate(service, function, jobs.values(), alive)
    return {key: one.answers for key, one in jobs.items() if len(one.answers) == len(one.states)} | deleted


def stored(tx: Statements, derived: Derived, source_keys: Sequence[Key]) -> dict[Key, Rows]:
    """The stored derived rows of the first source keys: as many as fit in MOST_ROWS, and at least one key's."""
    width, found = len(derived.source.key), rows.load_under(tx, derived.table, source_keys, MOST_ROWS)
    if len(found) == MOST_ROWS:  # The last source key's rows may be cut off.
        source_keys = source_keys[: source_keys.index(next(reversed(found))[:width]) or 1]
        found = rows.load_under(tx, derived.table, source_keys)
    by_source: dict[Key, Rows] = {key: {} for key in source_keys}
    for key, row in found.items():
        by_source[key[:width]][key] = row
    return by_source
