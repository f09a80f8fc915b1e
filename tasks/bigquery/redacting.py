"""Carrying out redactions: take a cutoff stamp, send the current rows again, and delete the rows before the cutoff.

Rows that are sent meanwhile have later stamps, so they are not deleted, and do not block the delete from the streaming
buffer.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

from models.errors import storable
from models.projection.exports import Export
from tasks.bigquery import backfill, journal_export, redactions, source_tables, switch
from tasks.bigquery.erasure import BUFFERED
from tasks.bigquery.journal_export import EVENTS
from tasks.bigquery.redactions import ALL_ROWS, BY_HAND, COLUMNS, IS_SENT
from tasks.bigquery.settings import settings_of
from tasks.db import arrays, bisection
from tasks.db.errors import Damaged, Problem
from tasks.derived import progress
from tasks.journal import corrections, lookup
from tasks.outbox.policy import Pace, Policy, TooLarge
from tasks.outbox.sink import Round, Sink
from tasks.projection import reconcile
from tasks.runtime.service import Service

IDS_AT_ONCE = 3000  # This many ids of the greatest length fit in one request.
KEYS_AT_ONCE = 100_000  # The same limit for redactions that cover all rows, and so have no ids.
PAGES_A_PASS = 10

_TABLE = "projection_engine.bq_redactions"
_ALL = f"SELECT id, table_name, field, ids, ordering_keys, refolded_at, cutoff, resume FROM {_TABLE} own"
# A redaction that resends a whole table waits for the previous one, so that all that arrive meanwhile share one resend.
_UNSTARTED = f"""cutoff IS NULL AND (field NOT IN ('{ALL_ROWS}', 'event_type') OR (table_name, field) NOT IN (
    SELECT table_name, field FROM {_TABLE} WHERE cutoff IS NOT NULL
))"""
_TO_START = f"""
    ({_ALL} WHERE {_UNSTARTED} AND ids <> '{{}}' ORDER BY due_at LIMIT {IDS_AT_ONCE})
    UNION ALL ({_ALL} WHERE {_UNSTARTED} AND ids = '{{}}' ORDER BY due_at LIMIT {KEYS_AT_ONCE})
"""
_TO_RESEND = f"cutoff IS NOT NULL AND NOT is_resent AND (problem IS NULL OR due_at <= now()) AND {IS_SENT}"
_HAS_MORE = f"{_ALL} WHERE ({_UNSTARTED} AND waits_for IS NULL AND problem IS NULL) OR ({_TO_RESEND}) LIMIT 1"
# Redactions that wait after a failure join any due redaction of their table.
_TO_DELETE = f"""
    {_ALL} WHERE is_resent AND {IS_SENT} AND (due_at <= now() OR problem IS NOT NULL)
    AND table_name IN (SELECT table_name FROM {_TABLE} own WHERE is_resent AND {IS_SENT} AND due_at <= now())
    ORDER BY cutoff LIMIT 200
"""
_THESE = "id = ANY(%s::bigint[])"
_WAIT = f"UPDATE {_TABLE} SET waits_for = %s, problem = NULL, due_at = clock_timestamp() WHERE {_THESE}"
_REFOLDED = f"UPDATE {_TABLE} SET refolded_at = now() WHERE refolded_at IS NULL AND {_THESE}"
# BigQuery may still carry out an insert that timed out, so the delete waits for twice the timeout.
_START = f"""
    INSERT INTO {_TABLE} (table_name, field, ids, ordering_keys, cutoff, is_resent, due_at)
    VALUES (%s, %s, %s::text[], %s::text[], projection_engine.bq_stamp(), %s, now() + make_interval(secs => %s))
"""
_FORGET_KEYS = """
    UPDATE projection_engine.bq_sync_queue SET record_id = '' WHERE table_name = %s AND sync_status = 'completed'
    AND record_id <> '' AND (%s <> 'user_id' OR user_id = ANY(%s::text[]))
"""
_RESENT = f"""
    UPDATE {_TABLE} SET resume = %s::text[], is_resent = %s, problem = NULL,
        last_queued = (SELECT max(id) FROM projection_engine.bq_sync_queue) WHERE id = %s
"""
_ADD_IDS = f"UPDATE {_TABLE} SET ids = ARRAY(SELECT DISTINCT unnest(ids || %s::text[])) WHERE id = %s"
_PUT_OFF = f"UPDATE {_TABLE} SET due_at = now() + make_interval(secs => %s), problem = %s WHERE {_THESE}"
_FINISH = f"DELETE FROM {_TABLE} WHERE {_THESE}"
END_WAITS = f"UPDATE {_TABLE} SET due_at = now() WHERE problem IS NOT NULL AND due_at > now()"


class _Redaction(NamedTuple):
    id: int
    table: str
    field: str
    ids: list[str]
    keys: list[str]
    refolded_at: datetime | None
    cutoff: int
    resume: list[str] | None  # The resend's cursor: the last row's key, or the last event's position.


def advance(service: Service) -> None:
    """Starts redactions and queues their resends.

    Call it under BigQuery's lock while no insert is in flight, so that no older copy can follow a cutoff.
    """
    waiting = defaultdict(list)
    for one in _read(service, _TO_START):
        waiting[one.table, one.field].append(one)
    for alike in waiting.values():
        if (export := _export(service, alike)) and (ready := _recomputed(service, export, alike)):
            _start(service, export, ready)
    for one in _read(service, f"{_ALL} WHERE {_TO_RESEND}"):
        if export := _export(service, [one]):
            try:
                for place in islice(chain(_resend(service, export, one), [()]), PAGES_A_PASS):
                    service.database.run(_RESENT, [arrays.array(place), not place, one.id])
            except Problem as problem:
                _put_off(service, [one], str(problem))


def has_more(service: Service) -> bool:
    return service.database.row(_HAS_MORE) is not None


def _read(service: Service, query: str) -> list[_Redaction]:
    return list(map(_Redaction._make, service.database.rows(query)))


def _ids(some: Collection[_Redaction]) -> str:
    return arrays.array(one.id for one in some)


def _put_off(service: Service, some: Collection[_Redaction], problem: str) -> None:
    service.database.run(_PUT_OFF, [settings_of(service).longest_wait, storable(problem), _ids(some)])


def _export(service: Service, alike: Sequence[_Redaction]) -> Export | None:
    """The redactions' export. If only an operator can carry them out, this records why and returns None."""
    if (export := service.registry.exports.get(table := alike[0].table)) is None:
        _put_off(service, alike, f"no export is declared for {table}; add its module to the workers, or {BY_HAND}")
    elif not export.key and alike[0].field != COLUMNS:
        _put_off(service, alike, f"{export.table} has no key, so its earlier rows cannot be told apart; {BY_HAND}")
    else:
        return export
    return None


def _recomputed(service: Service, export: Export, alike: Sequence[_Redaction]) -> list[_Redaction]:
    """The redactions whose rows no longer have the field. For the others, it records what they wait for."""
    database, table = service.database, export.source_among(service.registry.tables)
    makers = [maker.name for maker in service.registry.upstream(table)] if table else []
    behind, keys = dict[str, str](), {key for one in alike if not one.refolded_at for key in one.keys}
    for projector in (one for one in service.registry.with_rows() if one.name in makers and keys):
        behind |= dict.fromkeys(reconcile.yet_to_refold(database, projector, keys), projector.name)
    database.run(_REFOLDED, [_ids([one for one in alike if behind.keys().isdisjoint(one.keys)])])

    @cache
    def derived_behind(key: str | None, by: datetime | None) -> str | None:
        late = progress.behind(service, key, by)[1] if service.registry.derived.keys() & makers else []
        return next((one.name for one in late if one.name in makers), None)

    by_cause = defaultdict(list)
    for one in alike:
        key = one.keys[0] if one.keys else None
        cause = key and (behind.get(key) or derived_behind(key if one.ids else None, one.refolded_at))
        by_cause[cause].append(one)
    for name in filter(None, by_cause):
        database.run(_WAIT, [name, _ids(by_cause[name])])
    return by_cause[None]


def _start(service: Service, export: Export, ready: Sequence[_Redaction]) -> None:
    """Merges the redactions into one with a cutoff. It keeps the keys that its ids name, for erasures to wait on."""
    field, ids = ready[0].field, arrays.array({name for one in ready for name in one.ids})
    keys = arrays.array({key for one in ready if one.ids for key in one.keys})
    wait = 2 * settings_of(service).bq_sync_timeout_seconds
    with service.database.transaction(by_key=False) as tx:
        tx.run(_FINISH, [_ids(ready)])
        tx.run(_START, [export.source, field, ids, keys, field == COLUMNS, wait])
        redactions.clear_queue(tx, export.source, field, ids)
        if export is not EVENTS and field != COLUMNS:  # A fold can put a field into a row's key.
            tx.run(_FORGET_KEYS, [export.source, field, ids])


def _resend(service: Service, export: Export, one: _Redaction) -> Iterator[Sequence[object]]:
    """Queues the current rows in pages, and yields the cursor after each page."""
    if export is not EVENTS:
        # Wait for open batches, whose new rows may be stamped before the cutoff but not yet visible.
        if not one.resume:
            with service.database.transaction() as tx:
                switch.lock_writer(service, tx, export)
        if source := source_tables.describe(service.database, export):
            among = (one.field, one.ids) if one.field != ALL_ROWS else None
            yield from (
                last for _, last in backfill.pages(service, export, source, one.resume, among, wait_for_locks=False)
            )
    elif one.field == "event_id":
        journal_export.queue(service.database, lookup.identities_of(service.database, one.ids))
    else:
        yield from _resend_types(service, one, int(one.resume[0]) if one.resume else 0)


def _resend_types(service: Service, redaction: _Redaction, position: int) -> Iterator[list[int]]:
    """Queues the events of the redaction's types, including those stored under another spelling of the type."""

    def refuse(_: int, cause: str) -> None:
        raise Damaged(f"some events cannot be sent again, because {cause}")

    meant_by = cache(service.registry.parser.types.meant_by)
    while True:
        with service.database.transaction() as tx:
            if not (page := lookup.identities_after(tx, position, backfill.ROWS_AT_ONCE, refuse)):
                return
            found = [one for one in page if {one.event_type, meant_by(one.event_type)}.intersection(redaction.ids)]
            if spellings := {one.event_type for one in found}.difference(redaction.ids):
                tx.run(_ADD_IDS, [arrays.array(spellings), redaction.id])
            targets = corrections.targets_of(tx, [one.position for one in found])
            journal_export.queue(tx, {*found, *lookup.identities(tx, targets)})
        yield [position := page[-1].position]


def _delete_due(service: Service, _: Pace) -> Round:
    """Runs one statement for each table, since each is billed. Bisection finds the first redaction that is buffered."""
    due = defaultdict(list)
    for one in _read(service, _TO_DELETE):
        due[one.table, one.field == COLUMNS].append(one)
    for alike in due.values():
        if export := _export(service, alike):
            try:
                for _first, error in bisection.failing(alike, partial(_delete, service, export), _may_work_in_parts):
                    raise error
            except Problem as problem:
                _put_off(service, alike, str(problem))
    return Round(more=bool(due))


SINK = Sink("redactions in bigquery", _delete_due, Policy(items_wait=True))


def _may_work_in_parts(error: Exception) -> bool:
    return isinstance(error, TooLarge) or BUFFERED in str(error)


def _delete(service: Service, export: Export, some: Sequence[_Redaction]) -> None:
    from tasks.bigquery.client import BigQuery

    service.database.keep_alive()
    bigquery = BigQuery(settings_of(service))
    if some[0].field == COLUMNS:
        bigquery.empty_columns(export.table, {name for one in some for name in one.ids})
    elif bigquery.exists(export.table):
        bigquery.delete_older(export, [(one.cutoff, one.field, one.ids) for one in some])
    service.database.run(_FINISH, [_ids(some)])
