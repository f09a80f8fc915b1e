"""Recording which copies in BigQuery may have a redacted or personal field. `redacting` removes them.

A redaction covers the rows of one table whose `field` is among its `ids`.
"""

from collections.abc import Collection, Iterator, Mapping

from models.events.corrections import AMENDED
from models.projection.exports import Export
from models.projection.row import Table
from tasks.bigquery.erasure import BUFFERED, was_ever_on
from tasks.bigquery.journal_export import EVENTS
from tasks.bigquery.settings import settings_of
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import corrections, lookup, merges, tombstones
from tasks.runtime.extension import Holder
from tasks.runtime.service import Service

ALL_ROWS = ""
COLUMNS = "*"  # A `field` whose ids are the names of columns to empty in all rows.
BY_HAND = "remove the field there yourself, and then run `projections bq clear-failed --all`"

_SOURCES = "SELECT table_name FROM projection_engine.bq_tables"
_ADD = """
    INSERT INTO projection_engine.bq_redactions (table_name, field, ids, ordering_keys)
    SELECT %s, %s, array_remove(ARRAY[id], NULL), array_remove(ARRAY[key], NULL)
    FROM unnest(%s::text[], %s::text[]) added (id, key)
"""
# One row's error is also stored on the other rows of its request, so all errors are cleared.
_CLEAR_ERRORS = """
    UPDATE projection_engine.bq_sync_queue SET last_error = 'a redaction removed the error; retry the row to see it'
    WHERE table_name = %(table)s AND sync_status IN ('pending', 'failed') AND last_error IS NOT NULL;
    UPDATE projection_engine.bq_tables SET last_error = NULL, last_error_at = NULL
    WHERE table_name = %(table)s AND last_error IS NOT NULL
"""
_DROP = f"""
    DELETE FROM projection_engine.bq_sync_queue WHERE table_name = %(table)s AND sync_status IN ('pending', 'failed')
    AND CASE %(field)s WHEN '{ALL_ROWS}' THEN true WHEN 'user_id' THEN user_id = ANY(%(ids)s::text[])
        ELSE payload::json ->> %(field)s = ANY(%(ids)s::text[]) END
"""
_DROP_COLUMNS = """
    UPDATE projection_engine.bq_sync_queue SET payload = (payload::jsonb - %(ids)s::text[])::text
    WHERE table_name = %(table)s AND sync_status IN ('pending', 'failed') AND payload::jsonb ?| %(ids)s::text[]
"""
_QUEUED = "SELECT FROM projection_engine.bq_sync_queue WHERE table_name = own.table_name AND id <= own.last_queued"
_HAS_FAILED = f"EXISTS ({_QUEUED} AND sync_status = 'failed' AND stamp > own.cutoff)"
# Deleting the earlier copies of a row that has failed would take it out of the `_latest` view.
IS_SENT = f"NOT EXISTS ({_QUEUED} AND sync_status IN ('pending', 'syncing')) AND NOT {_HAS_FAILED}"
_PENDING = f"""
    SELECT table_name, waits_for, cutoff IS NOT NULL AND NOT (is_resent AND {IS_SENT}), {_HAS_FAILED}, problem,
           array_remove(array_agg(DISTINCT key), NULL)
    FROM projection_engine.bq_redactions own
    LEFT JOIN unnest(CASE WHEN %(keys)s IS NOT NULL THEN ordering_keys END) key ON true
    WHERE %(keys)s IS NULL OR key IN (SELECT unnest(%(keys)s::text[])) GROUP BY 1, 2, 3, 4, 5 ORDER BY 1, 2, 3, 4, 5
"""
_GIVE_UP = "DELETE FROM projection_engine.bq_redactions WHERE strpos(problem, %s) > 0"


def of_events(
    service: Service, tx: Transaction, events: Mapping[int, tuple[str, str]], refolded: Collection[str]
) -> None:
    """Records the redactions for redacted events, and for the rows of the keys that are refolded.

    Events are matched by id, since an amendment's text was sent under every event that it ever applied to.
    """
    if not events or not was_ever_on(service, tx):
        return
    named = {(event_id, key) for key, event_id in corrections.named_by(tx, events)}
    _add(tx, EVENTS.source, "event_id", named.union(events.values()))
    if not refolded:
        return
    types = {one.event_type for one in lookup.identities(tx, events)}
    reached = _reached(service, types.union(*corrections.types_touched(tx, events).values()))
    # The change logs keep the rows that these events made under another user, before a merge or during one.
    keys = set(merges.plan(tx, service.registry.parser, refolded).before)
    keys -= tombstones.erased(tx, keys).difference(refolded)
    exports, tables = service.registry.exports, {table.name: table for table in reached}
    for source in {*exports, *tx.values(_SOURCES)}:  # Only the workers may have loaded an export.
        if table := tables.get(source.rpartition(".")[2]):
            key = exports[source].key if source in exports else table.key
            if reached[table] and table.owner in key:
                _add(tx, source, table.owner, {(one, table.prefix + one) for one in table.owners_in(keys)})
            else:
                _add(tx, source, ALL_ROWS, {(None, one if key else None) for one in keys})


def _reached(service: Service, types: set[str]) -> dict[Table, bool]:
    """The tables that events of these types can change, each with whether only the event's own key is affected."""
    folding = (one for one in service.registry.with_rows() if types.intersection(one.event_types or ()))
    found = {table: True for projector in folding for table in projector.tables}
    for maker in service.registry.makers:
        if inputs := [one for one in maker.inputs if one in found]:
            [table] = maker.tables
            found[table] = table.is_owned and all(found[one] and one.prefix == table.prefix for one in inputs)
    return found


def of_personal(tx: Statements, export: Export, names: Collection[str]) -> None:
    """Records a redaction for columns that have become personal, or for event types with a new personal field."""
    if export is EVENTS:
        _add(tx, export.source, "event_type", [(name, None) for name in {*names, AMENDED}])
    elif export.payload:  # The `payload` function may have copied them into any field.
        _add(tx, export.source, ALL_ROWS, [(None, None)])
    else:
        _add(tx, export.source, COLUMNS, [(name, None) for name in names])


def _add(tx: Statements, source: str, field: str, ids_and_keys: Collection[tuple[str | None, str | None]]) -> None:
    if ids_and_keys:
        ids, keys = arrays.columns(ids_and_keys)
        tx.run(_ADD, [source, field, ids, keys])
        if field != ALL_ROWS:  # Other keys' changes must not wait for this one's refold.
            clear_queue(tx, source, field, ids)


def clear_queue(tx: Statements, source: str, field: str, ids: str) -> None:
    """Removes the field from unsent rows, or drops them until the resend. Events' entries have no payload, and stay."""
    tx.run(_CLEAR_ERRORS, asked := {"table": source, "field": field, "ids": ids})
    if source != EVENTS.source:
        tx.run(_DROP_COLUMNS if field == COLUMNS else _DROP, asked)


def pending(service: Service, ordering_keys: Collection[str] | None = None) -> Iterator[Holder]:
    """The unfinished redactions, grouped by cause: all of them, or only those that name these keys."""
    asked = {"keys": None if ordering_keys is None else arrays.array(ordering_keys)}
    found = dict[tuple[str, bool, str | None], tuple[list[str], set[str]]]()
    for table, *state, keys in service.database.rows(_PENDING, asked):
        tables, held = found.setdefault(_why(service, *state), ([], set()))
        tables += [table] if table not in tables else []
        held.update(keys)
    for (why, by_itself, error), (tables, held) in found.items():
        cause = f"a redaction in BigQuery's copy of {', '.join(tables)} is not complete, because {why}"
        yield Holder(held, cause, by_itself=by_itself, error=error)


def _why(
    service: Service, waits_for: str | None, is_resending: bool, has_failed: bool, problem: str | None
) -> tuple[str, bool, str | None]:
    """Why a redaction is unfinished, whether it will finish without an operator, and any error."""
    if not settings_of(service).bq_sync_enabled:
        return "the sync is off; set BQ_SYNC_ENABLED until it is done", False, None
    if problem and BUFFERED in problem:
        return "BigQuery refuses to change rows that were streamed in the last half hour or so", True, None
    if problem:
        return "it failed", False, problem
    if waits_for:
        return f"{waits_for} has yet to recompute the rows", True, None
    if has_failed:
        advice = "remove the cause and run `projections bq retry`, or give them up with `bq clear-failed`"
        return f"rows that it sends again have failed; {advice}", False, None
    if is_resending:
        return "the present rows are being sent again first", True, None
    return "it waits for inserts that may be in flight, and for a flush", True, None


def give_up(tx: Statements) -> None:
    """Forgets the redactions that only an operator can carry out."""
    tx.run(_GIVE_UP, [BY_HAND])
