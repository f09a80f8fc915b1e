"""The inbox's table. Only the SQL function `projection_engine.record` inserts into it."""

import sqlalchemy as sa
from sqlalchemy import BigInteger, Column, Index, Table, Text, func

from tasks.db.schema import TIME, metadata, required, serial

# `xid` is the recording transaction. `erased_keys` marks an entry that an erasure kept, as it also names another user.
Table(
    "inbox",
    metadata,
    serial(),
    required("xid", BigInteger, sa.text("pg_current_xact_id()::text::bigint")),
    required("recorded_at", TIME, func.clock_timestamp()),
    required("event", Text),
    Column("erased_keys", sa.ARRAY(Text)),
    Index("inbox_by_transaction", "xid"),
    Index("inbox_of_the_erased", "id", postgresql_where="erased_keys IS NOT NULL"),
)
