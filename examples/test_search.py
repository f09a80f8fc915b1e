import sqlite3
from contextlib import closing

from search import index

from models import ItemMapping, RowChange


def test_the_latest_version_of_each_item_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_DB", str(tmp_path / "search.db"))
    index([RowChange((name,), ItemMapping(name, title=f"black {name}"), 2) for name in ("cat", "dog")])
    index([RowChange(("cat",), ItemMapping("cat", title="white cat"), 1), RowChange(("dog",), None, 3)])
    with closing(sqlite3.connect(tmp_path / "search.db")) as db:
        assert db.execute("SELECT item_id FROM items('black')").fetchall() == [("cat",)]
