"""What BigQuery never gets: personal columns and fields, and with a setting all fields that no class declares.

The database records each table's personal names before anything is sent without them, and a new one starts a redaction.
A name leaves the record only when a process declares it without the mark. If that process has older classes, the next
newer one records the name again, which starts another redaction.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from models.errors import Invalid
from models.events.corrections import AMENDED
from models.events.declared import only_declared, only_envelope
from models.events.documents import as_object, encoded, exact_value_of
from models.events.names import folded
from models.events.parsing import Parser
from models.events.personal import personal_names
from models.events.redaction import amended_type, pruned, without, without_personal
from models.projection.exports import Export
from tasks.bigquery import redactions
from tasks.bigquery.journal_export import EVENTS
from tasks.bigquery.settings import settings_of
from tasks.db import arrays
from tasks.runtime.service import Service

Withhold = Callable[[dict[str, Any]], dict[str, Any]]

# Recorded among the events' names, so that a process without BQ_SYNC_DECLARED_FIELDS_ONLY withholds those fields too.
_UNDECLARED = "*|undeclared"

# An older release sends without keeping this record. That shows as `last_sync_at` moving without `withheld_for`.
IS_CURRENT = "withheld_for IS NOT DISTINCT FROM last_sync_at"
_RECORDED = f"SELECT withheld, {IS_CURRENT} FROM projection_engine.bq_tables WHERE table_name = %s"
_RECORD = """
    UPDATE projection_engine.bq_tables known SET withheld = %s::text[], withheld_for = last_sync_at
    WHERE table_name = %s RETURNING last_sync_at IS NOT NULL OR EXISTS (
        SELECT FROM projection_engine.bq_sync_queue WHERE table_name = known.table_name AND attempted_at IS NOT NULL
    )
"""


def record(service: Service, export: Export) -> set[str]:
    """Records and returns the names to withhold: the personal columns, or for events each `type|field`."""
    recorded, is_current = service.database.row(_RECORDED, [export.source]) or ((), True)
    if (names := _withheld_names(service, export, recorded)) != set(recorded) or not is_current:
        with service.database.transaction() as tx:
            recorded, is_current = tx.row(f"{_RECORDED} FOR UPDATE", [export.source]) or ((), True)
            names = _withheld_names(service, export, recorded)
            was_sent = tx.value(_RECORD, [arrays.array(names), export.source])
            if was_sent and (new := names.difference(recorded if is_current else (), [_UNDECLARED])):
                redactions.of_personal(tx, export, {one.partition("|")[0] for one in new})
    return names


def _withheld_names(service: Service, export: Export, recorded: Collection[str]) -> set[str]:
    """This process's personal names, plus recorded names that it does not declare, which stored data may still have."""
    if export is not EVENTS:
        table = export.source_among(service.registry.tables)
        return {*table.personal, *set(recorded).difference(table.row.__struct_fields__)} if table else set(recorded)
    classes = service.registry.parser.codec.classes.items()
    own = {f"{event_type}|{name}" for event_type, one in classes for name in personal_names(one)}
    declared = {f"{event_type}|{name}" for event_type, one in classes for name in one.__struct_encode_fields__}
    if (declared_only := settings_of(service).bq_sync_declared_fields_only) is not None:
        declared.add(_UNDECLARED)  # The setting overrides the record.
    return own | (set(recorded) - declared) | ({_UNDECLARED} if declared_only else set())


def before_sending(service: Service, export: Export) -> Withhold | None:
    """The function that removes withheld fields from a queued row, before any other code sees it."""
    names = record(service, export)
    if export is not EVENTS:
        return (lambda row: {name: value for name, value in row.items() if name not in names}) if names else None
    declared_only, personal = _UNDECLARED in names, dict[str, set[str]]()
    for event_type, name in (folded(one).split("|", 1) for one in names - {_UNDECLARED}):
        personal.setdefault(event_type, set()).add(name)
    return partial(_event, service.registry.parser, personal, declared_only) if names else None


def _event(parser: Parser, personal: dict[str, set[str]], declared_only: bool, row: dict[str, Any]) -> dict[str, Any]:
    """Only its class can find an event's personal fields. If it cannot read the event, only the envelope is sent."""
    codec, event_type, text = parser.codec, row["event_type"], row["data"]
    own_type = amended_type(event_type, text) or event_type
    names = personal.get(folded(parser.types.meant_by(own_type)), set())
    with suppress(Invalid):
        if own_type in codec.classes or not names:
            text = without_personal(codec, event_type, text)
            if declared_only:
                text = encoded(only_declared(codec, event_type, as_object(exact_value_of(text)))).decode()
            elif names and (undeclared := names.difference(map(folded, parser.types.fields(own_type).kinds))):
                text = without(codec, event_type, text, undeclared).text
            return row | {"data": text}
    sent = as_object(exact_value_of(text))
    kept = only_envelope(sent) | ({"event": only_envelope(sent["event"])} if event_type == AMENDED else {})
    return row | {"data": encoded(pruned(kept, names, [])).decode()}
