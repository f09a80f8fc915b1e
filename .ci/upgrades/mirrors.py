"""The example's mirror, paused with a change that it has yet to send."""

import sqlite3
from contextlib import closing
from pathlib import Path

from checking import eventually, expect
from sample_events import event
from versions import query


def story(old, new, doubles):
    old.store(_titled("yak", "first", 1) + _titled("emu", "first", 1))
    eventually("the release's mirror", lambda: _copy().items() >= {("yak", "first"), ("emu", "first")}, True)
    old.post("reactions/search/pause")
    old.store(_titled("yak", "owed", 2))
    eventually("the row that the mirror is owed", lambda: _titles()["yak"], "owed")

    yield ()

    states = {one["name"]: one["state"] for one in new.get("reactions")["items"]}
    expect("the paused mirror, and its copy", (states["search"], _copy()["yak"]), ("paused", "first"))
    new.post("reactions/search/resume")
    new.store(_titled("emu", "new", 2))  # The example ignores a change unless its version is above the stored one.
    eventually("the mirror", _copy, _titles() | {"yak": "owed", "emu": "new"})


def _titled(item, title, day):
    fields = {"item_id": item, "title": title, "occurred_at": f"2025-02-0{day}T09:00:00Z"}
    return event("VocabularyItemCreated", f"{item}-{title}", **fields)


def _titles():
    return dict(query("SELECT item_id, title FROM item_mapping"))


def _copy():
    with closing(sqlite3.connect(Path("search.db"))) as copy:
        created = copy.execute("SELECT 1 FROM sqlite_master WHERE name = 'items'").fetchall()
        return dict(copy.execute("SELECT item_id, title FROM items")) if created else {}
