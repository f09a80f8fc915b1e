"""A clock that a test can move. The service reads the time only from the database, so this changes it there.

In the test's own database, `now()` and `clock_timestamp()` become functions that add an offset. That is done before the
migration, so that views and defaults use them too. `statement_timestamp()` stays real, for the ages of sessions.
"""

import re
from datetime import datetime, timedelta

from tasks.db.catalog import MARK
from tasks.db.database import Statements

SCHEMA = "projection_test"
TABLE = f"{SCHEMA}.clock"

_CREATE = f"""
    CREATE SCHEMA {SCHEMA};
    CREATE TABLE {TABLE} AS SELECT 0::float AS seconds_ahead
"""
_REPLACE = f"""
    ALTER FUNCTION pg_catalog.{{0}}() RENAME TO real_{{0}};
    CREATE FUNCTION pg_catalog.{{0}}() RETURNS timestamptz {{1}} SECURITY DEFINER LANGUAGE plpgsql SET jit = off
    AS 'BEGIN RETURN real_{{0}}() + make_interval(secs => (SELECT seconds_ahead FROM {TABLE})); END'
"""
_VIEWS = """
    SELECT oid::regclass::text, pg_get_viewdef(oid) FROM pg_class
    WHERE relkind = 'v' AND starts_with(obj_description(oid, 'pg_class'), %s)
"""
_KEYWORDS = {"CURRENT_DATE": "now()::date", "CURRENT_TIMESTAMP": "now()", "LOCALTIMESTAMP": "now()::timestamp"}
_QUOTED_OR_KEYWORD = re.compile(rf"""'[^']*'|"[^"]*"|\b({"|".join(_KEYWORDS)})\b(?:\(\d\))?""")


def install(tx: Statements) -> None:
    tx.run(_CREATE)
    tx.run(_REPLACE.format("now", "STABLE"))
    tx.run(_REPLACE.format("clock_timestamp", "VOLATILE"))


def adapt_views(tx: Statements) -> None:
    """Replace keywords such as CURRENT_DATE in the declared views with `now()`, since keywords call no function."""
    for name, query in tx.rows(_VIEWS, [MARK]):
        if (adapted := _QUOTED_OR_KEYWORD.sub(lambda found: _KEYWORDS.get(found[1], found[0]), query)) != query:
            tx.run(f"CREATE OR REPLACE VIEW {name} AS {adapted}")


def set_to(tx: Statements, time: datetime) -> None:
    """Set the clock, which keeps running from that time."""
    tx.run(
        f"UPDATE {TABLE} SET seconds_ahead = extract(epoch FROM %s - real_now())", [time + timedelta(microseconds=1)]
    )
