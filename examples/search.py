"""A mirror: the item catalog in a full-text index, in the SQLite file that SEARCH_DB names."""

import os
import sqlite3
from contextlib import closing

from models import ItemMapping, Mirror, RowChange

SCHEMA = """
    CREATE VIRTUAL TABLE IF NOT EXISTS items USING fts5(item_id UNINDEXED, title, category, tags);
    CREATE TABLE IF NOT EXISTS versions (id INTEGER PRIMARY KEY, item_id TEXT UNIQUE, version INTEGER);
"""
NEWER = """
    INSERT INTO versions (item_id, version) VALUES (?, ?)
    ON CONFLICT (item_id) DO UPDATE SET version = excluded.version WHERE excluded.version > version RETURNING id
"""
INSERT = "INSERT INTO items (rowid, item_id, title, category, tags) VALUES (?, ?, ?, ?, ?)"


def index(changes: list[RowChange]) -> None:
    """A call that ran past its time limit can end after a later one, so older versions are ignored."""
    with closing(sqlite3.connect(os.environ.get("SEARCH_DB", "search.db"))) as db, db:
        db.executescript(SCHEMA)
        for change in changes:
            for (number,) in db.execute(NEWER, [change.key[0], change.version]).fetchall():
                db.execute("DELETE FROM items WHERE rowid = ?", [number])
                if item := change.row:
                    db.execute(INSERT, [number, item.item_id, item.title, item.category, " ".join(item.tags)])


search = Mirror("search", ItemMapping, index)
