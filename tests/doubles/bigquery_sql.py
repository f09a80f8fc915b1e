"""Running the service's own views and deletes on one of the double's tables, in SQLite."""

import json
import re
import sqlite3
from contextlib import closing

TABLE = re.compile(r"`[^`]+\.(\w+)`")
_TYPES = {"STRING": "TEXT", "INT64": "INTEGER", "DATE": "TEXT", "BOOL": "INTEGER"}  # Those that conditions use.
_DIALECT = {
    r"^DELETE|^SELECT \* EXCEPT \(.*?\)": "SELECT row_number",
    r"^UPDATE (\S+) SET .*? WHERE": r"SELECT row_number FROM \1 WHERE",
    TABLE.pattern: "source",
    r" AS STRING\)": " AS TEXT)",
    r"UNNEST\((@\w+)\)": r"(SELECT value FROM json_each(\1))",
}


def numbers_selected(query, table, rows, parameters=()):
    """The indexes of the rows that a view shows or a statement changes. Raises `ValueError` for an invalid query."""
    kinds = {field["name"]: field["type"] for field in table["schema"]["fields"] if field["mode"] != "REPEATED"}
    for column in re.findall(r"(\w+) IN UNNEST\(@", query):
        if kinds[column] != "STRING":
            raise ValueError(f"No matching signature for operator IN for types: {kinds[column]}, STRING")
    for pattern, replacement in _DIALECT.items():
        query = re.sub(pattern, replacement, query)
    columns = {name: _TYPES[kind] for name, kind in kinds.items() if kind in _TYPES}
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE source (row_number, {', '.join(f'`{n}` {t}' for n, t in columns.items())})")
        values = [(number, *map(row.get, columns)) for number, row in enumerate(rows)]
        database.executemany(f"INSERT INTO source VALUES (?{', ?' * len(columns)})", values)
        try:
            found = database.execute(query, {one["name"]: _value(one["parameterValue"]) for one in parameters})
        except sqlite3.OperationalError as error:
            raise ValueError(str(error)) from None
        return sorted(number for (number,) in found)


def _value(sent):
    return sent["value"] if "value" in sent else json.dumps([one["value"] for one in sent["arrayValues"]])
