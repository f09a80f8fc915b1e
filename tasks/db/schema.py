"""The engine's tables, apart from the journal's. A test checks that the migrations create exactly these."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, CheckConstraint, Column, ForeignKey, Index, Integer, Table, Text, func
from sqlalchemy.dialects.postgresql import JSONB

SCHEMA = "projection_engine"
metadata = sa.MetaData(schema=SCHEMA)

ID = Text(collation="C")
TIME = sa.DateTime(timezone=True)
_LONG_AGO = sa.text("to_timestamp((0)::double precision)")


def required(name: str, kind: Any, default: Any = None) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=default)


def key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def serial() -> Column[Any]:
    return Column("id", BigInteger, sa.Identity(always=True), primary_key=True)


def only_row() -> tuple[Column[Any], CheckConstraint]:
    return Column("only_row", Boolean, primary_key=True, server_default="true"), CheckConstraint("only_row")


def _projector(*, primary_key: bool = True) -> Column[Any]:
    return Column("projector", ID, primary_key=primary_key, nullable=False)


Table(
    "rejected",
    metadata,
    serial(),
    Column("digest", sa.LargeBinary, nullable=False, unique=True),
    required("data", sa.LargeBinary),
    Column("attributes", Text),
    required("user_ids", sa.ARRAY(Text)),
    required("reason", Text),
    required("rejected_at", TIME, func.now()),
    required("redact_at", TIME, _LONG_AGO),
    required("dismissed", Boolean, "false"),
    # The rest are explained in `tasks.ingest.resent`.
    required("resent", Boolean, "false"),
    Column("ordering_key", ID),
    Column("event_id", ID),
    Column("aggregate_id", ID),
    Column("aggregate_version", Integer),
    Column("same_id_events", Integer),
    Index("rejected_by_version", "aggregate_id", "aggregate_version", postgresql_where="aggregate_id IS NOT NULL"),
    Index("rejected_by_redaction", "redact_at"),
    Index("rejected_by_time", "rejected_at"),
    Index("rejected_held", "id", postgresql_where="starts_with(reason, 'it is kept, and will be appended')"),
    Index("rejected_for_damage", "id", postgresql_where="starts_with(reason, 'it needs events that cannot be read: ')"),
)
# The progress of beat's search for inactive users. It has a row only while that search is enabled.
Table(
    "retention",
    metadata,
    *only_row(),
    required("days", sa.Double),
    required("reached", sa.BigInteger),
    required("due_at", TIME),
)
Table(
    "calendar",
    metadata,
    *only_row(),
    required("study_timezone", Text),
    required("day_starts_at", Integer),
    required("zones_version", Text, ""),
)
# Python's zone rules, for views that need today's date: PostgreSQL's own may be older, and an unknown name raises.
Table("zone_offsets", metadata, key("zone", ID), key("since", TIME), required("utc_offset", sa.Interval))

# While `wanted_lanes` is set, no lane passes `barrier`. `owners` names each table's owner column.
Table(
    "projectors",
    metadata,
    key("name", ID),
    required("version", Integer),
    required("declared_lanes", Integer),
    Column("wanted_lanes", Integer),
    Column("barrier", BigInteger),
    Column("paused", Text),
    CheckConstraint("paused IN ('operator', 'cap')"),
    Column("shut_out", Text),
    Column("shut_out_at", TIME),
    required("owners", JSONB, "{}"),
    required("verified_up_to", Text, ""),
    required("drift", BigInteger, "0"),  # Only older processes use it.
    Column("rebuild_owed", Text),  # Why the rows may differ from what the deployed folds make of the journal.
    required("history_through", BigInteger, "0"),  # The journal's head when the projector was first deployed.
    *(Column(name, sa.ARRAY(Text)) for name in ("columns", "migrated_columns", "unfilled_columns")),
    Column("checked_types", sa.ARRAY(Text)),  # The event types of a strict projector. NULL for any other.
)
Table("drift", metadata, key("name", ID), key("digest", sa.Uuid), required("rows", BigInteger))
Table("rollups", metadata, key("name", ID), required("filled", Boolean))
Table(
    "checkpoints",
    metadata,
    _projector(),
    key("lane", Integer),
    required("lanes", Integer),
    required("position", BigInteger),
    required("caught_up", Boolean),
    required("tallies", JSONB, "{}"),
    required("updated_at", TIME, func.now()),
)
# Watermarks, for a projector that needs time order: no applied event of the key sorts after `latest`.
Table("time_marks", metadata, _projector(), key("ordering_key", ID), required("latest", ID))
# A conflict over an event_id has no projector or position. Its digest keeps it from being stored twice.
Table(
    "dead_letters",
    metadata,
    serial(),
    Column("projector", ID),
    required("ordering_key", ID),
    Column("position", BigInteger),
    required("event_id", ID),
    required("event_type", ID),
    required("data", sa.LargeBinary),
    Column("attributes", Text),
    Column("digest", sa.LargeBinary, unique=True),
    required("error", Text),
    required("traceback", Text, ""),
    required("attempts", Integer),
    required("state", Text),
    CheckConstraint("state IN ('retrying', 'dead', 'resolved', 'discarded')"),
    required("first_failed_at", TIME, func.now()),
    required("last_failed_at", TIME, func.now()),
    Column("closed_at", TIME),
    required("published", Boolean, "false"),
    required("redact_at", TIME, _LONG_AGO),
    Index("dead_letters_by_redaction", "redact_at"),
    Index("dead_letters_by_key", "ordering_key"),
    Index("dead_letters_by_state", "state", "id"),
    Index("dead_letters_unpublished", "id", postgresql_where=sa.text("NOT published")),
)
# The key's rows reflect its events up to `position`; the later ones wait in the journal.
Table(
    "parked",
    metadata,
    _projector(),
    key("ordering_key", ID),
    required("position", BigInteger),
    Column("dead_letter_id", ForeignKey("dead_letters.id"), nullable=False, unique=True),
    Column("retry_at", TIME),
)
Table(
    "discards",
    metadata,
    _projector(),
    key("ordering_key", ID),
    key("position", BigInteger),
    required("discarded_at", TIME, func.now()),
)
Table(
    "rebuilds",
    metadata,
    serial(),
    _projector(primary_key=False),
    Column("ordering_key", ID),
    required("from_position", BigInteger),
    required("batch_size", Integer),
    required("parallelism", Integer),
    required("state", Text),
    CheckConstraint("state IN ('running', 'done', 'cancelled', 'failed')"),
    Column("chunks", Integer),
    required("chunks_done", Integer, "0"),
    required("keys", BigInteger, "0"),
    required("keys_failed", BigInteger, "0"),
    required("rows_changed", BigInteger, "0"),
    required("started_at", TIME, func.now()),
    Column("finished_at", TIME),
)
# What is left of a rebuild: ordering keys from `first_key` up to, but not including, `end_key`.
Table(
    "rebuild_chunks",
    metadata,
    Column("rebuild_id", ForeignKey("rebuilds.id", ondelete="CASCADE"), primary_key=True),
    key("number", Integer),
    required("first_key", ID),
    required("end_key", ID),
)
# Users whose cache keys must be deleted, in one row per transaction. The exact keys are deleted first, and then the
# patterns that need a SCAN.
Table(
    "stale_users",
    metadata,
    serial(),
    required("user_ids", sa.ARRAY(Text)),
    required("exact_done", Boolean, "false"),
    required("created_at", TIME, func.now()),
)
# `text` and `position` are those of the latest event that got the notice.
Table(
    "notices",
    metadata,
    key("event_type", ID),
    key("kind", ID),
    required("count", BigInteger),
    required("text", Text),
    required("position", BigInteger),
    required("noticed_at", TIME, func.now()),
)
Table(
    "actions",
    metadata,
    serial(),
    required("at", TIME, func.now()),
    required("who", Text),
    required("via", Text),
    required("action", Text),
    required("details", JSONB),
    required("outcome", Text, "started"),
    Index("actions_exports", "who", postgresql_where="action = 'export'"),
)
# A process must understand the highest format here. Rows are only added, so raising the format waits for no lock.
Table(
    "formats",
    metadata,
    serial(),
    required("format", Integer),
    required("cause", Text),
    required("since", TIME, func.now()),
)
Table("revision", metadata, key("version_num", sa.String(32)))  # Alembic's, behind the view `alembic_version`.
Table("bridges", metadata, key("subscription", Text), Column("problem", Text), required("reported_at", TIME))
