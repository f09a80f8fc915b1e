"""The table `owed_rows`: the queue of work for derived tables.

An entry is a changed source row, a changed row that source rows look up, or a fill. It is committed with its change,
and the recomputation reads the rows afterwards. So the last recomputation sees all changes, whatever their order.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import starmap
from typing import NamedTuple

import msgspec

from models.projection.changes import Steps
from models.projection.derived import Derived
from models.projection.row import Key, Table
from tasks.db import arrays, triggers
from tasks.db.database import Statements, Transaction
from tasks.db.prepared import Frequent
from tasks.db.row_tables import listed
from tasks.db.triggers import Trigger
from tasks.derived import keys, records
from tasks.projection import rollups
from tasks.projection.outbox import HISTORY
from tasks.runtime.service import Service
from tasks.runtime.waiting import Waiting

SOURCE, FILL = 0, -1  # Values of `input`. A lookup's value is its position among the function's parameters.

_SETTING = "nullif(current_setting('projections.{}', true), '')"
# A write without a declared cause, such as an operator's UPDATE, does not count as history.
_CAUSE = f"""CASE WHEN {_SETTING.format("history")} = 'on' THEN {HISTORY}
             ELSE coalesce({_SETTING.format("position")}::bigint, {2**62}) END"""
_SINCE = f"coalesce({_SETTING.format('owed_since')}::timestamptz, now())"
_INSERT = "INSERT INTO projection_engine.owed_rows (derived, input, key, ordering_key, cause, since, states)"
_ADD = f"""
    {_INSERT} SELECT %s, {SOURCE}, key, ordering_key, cause, (SELECT {_SINCE}), NULL
    FROM unnest(%s::text[], %s::text[], %s::bigint[]) sent (key, ordering_key, cause)
"""
_ADD_STEPS = f"""
    {_INSERT} SELECT name, number - 1, key, ordering_key, coalesce(cause, {_CAUSE}), now(), states
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::bigint[], %s::text[])
        WITH ORDINALITY sent (input, key, ordering_key, cause, states, place)
    JOIN ({records.WATCHED_INPUTS}) watched (name, input, number) USING (input) ORDER BY place
"""
_ADD_FILL = f"""
    INSERT INTO projection_engine.owed_rows (derived, input, key, ordering_key, cause, since, rebuild_id)
    VALUES (%s, {FILL}, %s, %s, {HISTORY}, now(), %s)
"""
_NEXT = Frequent("""
    SELECT found.* FROM unnest(%s::smallint[], %s::int[]) wanted (number, most), LATERAL (
        SELECT id, input, key, cause, after, rebuild_id, CASE WHEN input > 0 THEN since END
        FROM projection_engine.owed_rows WHERE derived = %s AND input = number ORDER BY id LIMIT most
    ) found
""")
_OF_KEYS = """
    SELECT id, input, key, cause, since, CASE WHEN input > 0 OR id <= %s THEN states END
    FROM projection_engine.owed_rows
    WHERE derived = %s AND ordering_key = ANY(%s::text[]) AND input >= 0 {} ORDER BY since, id
"""
# The planner assumes that a queue is empty and would scan it, so each entry is first found by its primary key.
_PLACES = """
    unnest(%({0}_inputs)s::smallint[], %({0}_ids)s::bigint[]) WITH ORDINALITY sent (number, one, at), LATERAL (
        SELECT ctid AS place FROM projection_engine.owed_rows
        WHERE derived = %(name)s AND input = number AND id = one OFFSET 0
    ) found
"""
# An unfinished entry gets a new id, which moves it to the back of the queue. The entries that this transaction causes
# further down the chain inherit the oldest `since`.
_SETTLE = Frequent(f"""
    WITH done AS (
        DELETE FROM projection_engine.owed_rows WHERE ctid = ANY(ARRAY(SELECT place FROM {_PLACES.format("done")}))
        RETURNING input, since
    ), going AS (SELECT place, (%(reached)s::text[])[at] AS reached FROM {_PLACES.format("going")}), moved AS (
        UPDATE projection_engine.owed_rows SET id = DEFAULT,
            after = (SELECT reached FROM going WHERE place = owed_rows.ctid)
        WHERE ctid = ANY(ARRAY(SELECT place FROM going)) RETURNING input, since
    )
    SELECT set_config('projections.owed_since', coalesce(min(since), now())::text, true)
    FROM (TABLE done UNION ALL TABLE moved) settled WHERE input >= 0
""")
_OF_ONE = "FROM projection_engine.owed_rows WHERE derived = %s"
_ERASE = """
    DELETE FROM projection_engine.owed_rows
    WHERE ordering_key = ANY(%(keys)s::text[]) AND derived = ANY(%(owned)s::text[]);
    UPDATE projection_engine.owed_rows SET after = NULL WHERE after::jsonb ?| %(ids)s::text[]
"""
_HOLDING = """
    SELECT derived, array_agg(DISTINCT ordering_key) FROM projection_engine.owed_rows
    WHERE ordering_key = ANY(%s::text[]) GROUP BY 1 ORDER BY 1
"""
_UNPAUSED = f"{_OF_ONE} AND {records.IS_PAUSED} IS FALSE"
IS_DUE = Frequent(f"SELECT EXISTS (SELECT {_UNPAUSED})")
# The sink's `due`. Work is due at once, unless the last round failed.
DUE = f"SELECT CASE WHEN failures > 0 THEN now() ELSE '-infinity' END {_UNPAUSED} LIMIT 1"

Place = tuple[int, Key]  # The number of an input, and the key of a row in that input.


class Entry(msgspec.Struct, frozen=True, order=True, gc=False):
    id: int
    input: int
    key: str
    cause: int
    after: str | None
    rebuild_id: int | None
    since: datetime  # Loaded only for the entries of lookups.

    @property
    def is_whole_table(self) -> bool:
        """Whether this fill covers the whole table, and not just one ordering key."""
        return self.key == "[]"


class Pending(NamedTuple):
    """An entry with the row's states, which are needed to separate history from news."""

    id: int
    input: int
    key: str
    cause: int
    since: datetime
    states: str | None


def trigger_name(name: str, number: int) -> str:
    return f"derived{number}_{name}"


def trigger(service: Service, derived: Derived, number: int) -> Trigger:
    table = derived.inputs[number]
    names, watched = listed(table.key), records.IS_WATCHED.format(derived.name)
    ordering_key = triggers.ordering_key(table)
    state = 'CASE WHEN "Watched" THEN to_json("Row")::text END'

    def action(before: str | None, after: str | None) -> str:
        before, after = (relation and rollups.existing(service, table, relation) for relation in (before, after))
        old = f'SELECT {names}, {state} "Old", NULL "New" FROM {before} "Row"'
        new = f'SELECT {names}, NULL "Old", {state} "New" FROM {after} "Row"'
        # An UPDATE by hand can change a row's key, so the two sides need not match.
        both = (
            f'SELECT {names}, max("Old") "Old", max("New") "New" FROM ({old} UNION ALL {new}) "Sides" GROUP BY {names}'
        )
        return f"""
            DECLARE "Watched" boolean := {watched}; "Cause" bigint := {_CAUSE}; "Since" timestamptz := {_SINCE}; BEGIN
                {_INSERT} SELECT '{derived.name}', {number}, {keys.in_sql(table)}, {ordering_key}, "Cause", "Since",
                    CASE WHEN "Watched" THEN '[' || coalesce("Old", 'null') || ',' || coalesce("New", 'null') || ']' END
                FROM ({both if before and after else old if before else new}) "Changed";
            END;
        """

    exists = f"""to_regclass('"{derived.name}"') IS NOT NULL"""
    return Trigger(trigger_name(derived.name, number), table.name, action, exists)


def ordering_key(table: Table, key: Key) -> str:
    """The ordering key as the trigger records it: empty for a row without an owner."""
    return table.ordering_key(key) if table.is_owned else ""


def add(tx: Statements, derived: Derived, causes: Mapping[Key, int]) -> None:
    """Queues these source rows for recomputation, each with its cause."""
    sent = [(keys.encode(key), ordering_key(derived.source, key), cause) for key, cause in causes.items()]
    if sent:
        tx.run(_ADD, [derived.name, *arrays.columns(sent)])


def add_steps(tx: Statements, of_rows: Sequence[Steps]) -> None:
    """Records the intermediate states of rows within one write, which a trigger cannot see.

    A final entry returns each row to its stored state, with the write's own cause. Without it, a write that leaves the
    row unchanged would add no entry, and the row's last step, which may be history, would seem to have caused that
    state.
    """
    sent = [
        (one.table.name, keys.encode(one.key), ordering_key(one.table, one.key), cause, f"[{before},{state}]")
        for one in of_rows
        if (before := msgspec.json.encode(one.before).decode())
        for cause, state in [*one.states, *[(None, before)] * (one.before is not None)]
    ]
    if sent:
        tx.run(_ADD_STEPS, arrays.columns(sent))


def add_fill(tx: Statements, name: str, key: str | None = None, rebuild_id: int | None = None) -> None:
    """Queues a fill of the whole table, or of one ordering key's rows."""
    owners = () if key is None else (key.partition(":")[2],)
    tx.run(_ADD_FILL, [name, keys.encode(owners), key or "", rebuild_id])


def next_of(tx: Statements, name: str, most: Mapping[int, int]) -> list[Entry]:
    """The oldest entries of each input."""
    return list(starmap(Entry, tx.rows(_NEXT, [arrays.array(most), arrays.array(most.values()), name])))


def by_place(
    tx: Statements, derived: Derived, places: Iterable[Place], *, states_through: int | None = None
) -> dict[Place, list[Pending]]:
    """The entries of these rows in order. Other rows of the same ordering keys may be included.

    With `states_through`, only entries that have states are returned, and a source row's states are loaded only up to
    that id.
    """
    wanted = arrays.array({ordering_key(derived.inputs[number], key) for number, key in places})
    sql = _OF_KEYS.format("" if states_through is None else "AND states IS NOT NULL")
    asked = [states_through or 0, derived.name, wanted]
    found, pending = list(starmap(Pending, tx.rows(sql, asked))), dict[Place, list[Pending]]()
    for number, table in enumerate(derived.inputs):
        own = [one for one in found if one.input == number]
        for key, one in zip(keys.decode(table, [one.key for one in own]), own, strict=True):
            pending.setdefault((number, key), []).append(one)
    return pending


def with_states(tx: Statements, name: str, entry: Pending) -> Pending:
    states = tx.value(f"SELECT states {_OF_ONE} AND input = %s AND id = %s", [name, entry.input, entry.id])
    return entry._replace(states=states)


def settle(tx: Transaction, name: str, done: Collection[Entry | Pending], reached: Mapping[Entry, str]) -> None:
    """Removes the finished entries and advances the others. Call it before the write, whose triggers read `since`."""
    asked = {"done_inputs": [one.input for one in done], "done_ids": [one.id for one in done]}
    asked |= {"going_inputs": [one.input for one in reached], "going_ids": [one.id for one in reached]}
    sent = {part: arrays.array(values) for part, values in asked.items()}
    tx.run(_SETTLE, sent | {"name": name, "reached": arrays.array(reached.values())})


def drop(tx: Statements, name: str, *, keep_source: bool = False) -> None:
    """Deletes the table's entries. With `keep_source`, it deletes only those of lookups."""
    tx.run(f"DELETE {_OF_ONE} AND NOT (input <= {SOURCE} AND %s)", [name, keep_source])


def restart_fill(tx: Statements, name: str) -> None:
    drop_fill(tx, name, None)
    add_fill(tx, name)


def drop_fill(tx: Statements, name: str, rebuild_id: int | None) -> None:
    tx.run(f"DELETE {_OF_ONE} AND input = {FILL} AND rebuild_id IS NOT DISTINCT FROM %s", [name, rebuild_id])


def any_before(tx: Statements, name: str, instant: datetime) -> bool:
    return bool(tx.value(f"SELECT EXISTS (SELECT {_OF_ONE} AND since <= %s)", [name, instant]))


def waiting(tx: Statements, name: str) -> Waiting:
    return Waiting.read(tx, f"SELECT since {_OF_ONE} AND input >= 0 ORDER BY input DESC, id", [name])


def erase(tx: Statements, keys: Collection[str], owned: Collection[str]) -> None:
    """Deletes the keys' entries in the tables `owned`. In other tables, other owners' rows still need them.

    A fill or lookup whose cursor contains an erased id starts again.
    """
    ids = arrays.array(key.partition(":")[2] for key in keys)
    tx.run(_ERASE, {"keys": arrays.array(keys), "ids": ids, "owned": arrays.array(owned)})


def exists(name: str, condition: str) -> str:
    """An EXISTS clause over the table's entries. `condition` may use "Owed".input, .ordering_key and .since."""
    return f"""EXISTS (SELECT FROM projection_engine.owed_rows "Owed" WHERE derived = '{name}' AND {condition})"""


def oldest(tx: Statements, name: str) -> datetime | None:
    """The time of the oldest change that the table has not yet followed."""
    since: datetime | None = tx.value(f"SELECT min(since) {_OF_ONE} AND input >= 0", [name])
    return since


def holding(tx: Statements, ordering_keys: Collection[str]) -> list[tuple[str, list[str]]]:
    return tx.rows(_HOLDING, [arrays.array(ordering_keys)])
