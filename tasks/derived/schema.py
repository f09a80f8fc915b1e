"""The engine's tables for derived tables."""

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, SmallInteger, Table, Text

from tasks.db.schema import ID, TIME, key, metadata, required

# Whoever writes a derived table locks its row here first.
Table(
    "derived_tables",
    metadata,
    key("name", ID),
    required("version", Integer),
    required("inputs", sa.ARRAY(Text)),
    required("columns", sa.ARRAY(Text)),
    Column("owner", Text),  # The column that holds the ordering key, if it has one.
    Column("calendar", Text),  # NULL unless the function takes a calendar.
    required("watched", Boolean),  # Whether a notify is built on it. Its triggers then record the rows' states.
    required("filled", Boolean, "false"),
    required("paused", Boolean, "false"),
    required("epoch", BigInteger, "0"),  # Raising it discards the results of a round in progress.
)
Table(
    "owed_rows",
    metadata,
    key("derived", ID),
    key("input", SmallInteger),  # 0 for the source, n for the nth lookup, and -1 for a fill.
    Column("id", BigInteger, sa.Identity(always=True), primary_key=True),
    required("key", Text),  # The changed row's key as a JSON array. For a fill: the owner's id, or [].
    required("ordering_key", ID),  # Empty for a row that has no owner.
    required("cause", BigInteger),  # The position of the change's last event that is not history, or 0.
    required("since", TIME),  # When the change at the start of the chain was made.
    Column("states", Text),  # The row before and after, as a JSON array.
    Column("after", Text),  # The cursor of a lookup or a fill: the key of the last source row done.
    Column("rebuild_id", BigInteger),
    Index("owed_rows_with_states", "ordering_key", postgresql_where=sa.text("states IS NOT NULL")),
)
# Source rows on which the function failed.
Table(
    "failed_rows",
    metadata,
    key("dead_letter_id", BigInteger),
    required("derived", ID),
    required("ordering_key", ID),
    required("key", Text),
    required("cause", BigInteger),
    required("error", Text),
    required("discarded", Boolean, "false"),
    required("changes", Text),  # The missed entries that have states, as JSON. `cause` covers all others.
    Index("failed_rows_by_key", "derived", "ordering_key"),
)
