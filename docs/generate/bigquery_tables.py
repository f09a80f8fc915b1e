"""The columns of the built-in BigQuery tables, from their exports."""

from collections import defaultdict
from collections.abc import Iterable

from models.projection.exports import CHANGE_FIELDS, Export, Field
from tasks.bigquery.journal_export import EVENTS, VIEW_KEY
from workers.bootstrap import registry_of
from workers.settings import Settings

PAGE = "bigquery-tables.md"

_OPENING = """\
# BigQuery tables

The [sync](../how-to/bigquery.md) writes these tables, partitioned by the day of `changed_at`. Each has a view
`TABLE_latest` with the last change of every key that was not deleted. A read model's columns mean what they do
[in PostgreSQL](read-models.md). Every table ends with these columns:
"""
_MEANINGS = {
    "change_operation": "`INSERT`, `UPDATE` or `DELETE`. A delete carries only the key",
    "change_stamp": "Rises with each change of a key, also after a database restore",
    "changed_at": "The stamp as a time",
    "data": "The event's JSON in the journal, as amended and redacted, without personal fields",
    "origin": "A digest that distinguishes events with the same id. NULL in rows that predate this column",
}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _columns(fields: Iterable[Field]) -> str:
    alike = defaultdict(list)
    for field in fields:
        kind = f"{field.type}, repeated" if field.mode == "REPEATED" else field.type
        alike[kind, _MEANINGS.get(field.name, "")].append(field.name)
    rows = (f"| {_listed(names)} | {kind} | {meaning} |\n" for (kind, meaning), names in alike.items())
    return "| Columns | Type | Notes |\n|---|---|---|\n" + "".join(rows)


def _section(export: Export) -> str:
    key = VIEW_KEY if export is EVENTS else export.key
    layout = f"From `{export.source}`. Keyed by {_listed(key)}, and clustered by {_listed(export.cluster_by)}."
    return f"## `{export.table}`\n\n{layout}\n\n{_columns(export.fields)}"


def render() -> str:
    exports = registry_of(Settings.model_construct()).exports.values()
    return "\n".join([_OPENING, _columns(CHANGE_FIELDS), *map(_section, exports)])
