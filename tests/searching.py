"""Searching all of a site's tables, with the archive's segments unpacked."""

import msgspec
import zstandard

_TABLES = """
    SELECT oid::regclass::text FROM pg_class
    WHERE relkind IN ('r', 'm') AND relnamespace::regnamespace::text !~ '^(pg_|information_schema)'
"""


def _texts(row):
    """A row's text, and that of each event if it is a segment of the archive."""
    plain = [bytes(value) if isinstance(value, memoryview) else value for value in row]
    packed = [value for value in plain if isinstance(value, bytes) and value.startswith(zstandard.FRAME_HEADER)]
    yield str([value for value in plain if value not in packed])
    for segment in packed:
        yield from map(str, msgspec.msgpack.decode(zstandard.decompress(segment)))


def in_tables(site):
    for (table,) in site.sql(_TABLES):
        yield from ((table, text) for row in site.sql(f"SELECT * FROM {table}") for text in _texts(row))


def holding(site, text):
    """The tables that have it, in any letter case."""
    found = {table for table, row in in_tables(site) if text.lower() in row.lower()}
    return sorted(table.removeprefix("projection_engine.") for table in found)
