"""A device that syncs, with the manual's client, and that follows live rows from its cursor."""

import json
import re
import runpy
from contextlib import contextmanager
from copy import deepcopy
from unittest import mock
from uuid import uuid4

import pytest
import zstandard

from tasks.queries import row_watches, sync_cursors
from tests.events import created, event, merged, recalled, scheduled, voided
from tests.site import ROOT
from tests.workers.http.serving import SECRETS, answer, bearing, frames_of, refusal, serving, socket_to
from tests.workers.http.test_live_rows import shelve

CLIENT = ROOT / "examples/sync_client.py"
sync = runpy.run_path(str(CLIENT))["sync"]
TABLES = ["books", "twice", "by_size", "item_progress_view"]


@pytest.fixture(scope="module")
def api(site):
    site.load("tests.workers.http.shelf")
    with serving(site, TIMING__ROW_RECHECK=3600) as api:
        yield api


def post(api, tables, headers=None, **fields):
    return api.post("/api/sync", json={"tables": tables, **fields}, headers=headers)


def assert_current(api, saved, user, tables=TABLES):
    for name in tables:
        items = answer(api.get(f"/api/tables/{name}", params={"user_id": user, "limit": 1000}))["items"]
        assert sorted(saved["tables"][name].values(), key=str) == sorted(items, key=str), name


def test_the_page_shows_the_client_as_it_is():
    assert re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/sync.md").read_text(), re.DOTALL) == [
        CLIENT.read_text()
    ]


def test_a_device_has_the_servers_rows_after_anything(site, api):
    def synced(*events):
        site.append(events)
        site.project()
        changes = sync(api, TABLES, saved, user_id="ann")["tables"]
        assert_current(api, saved, "ann")
        return {name: (len(one["rows"]), len(one["deleted"])) for name, one in changes.items() if any(one.values())}

    saved, first = {}, shelve(site, "ann", "a", 1)
    shelve(site, "ann", "b", 1)
    shelve(site, "bo", "c", 1)
    assert synced() == {"books": (2, 0), "twice": (4, 0), "by_size": (2, 0)}
    assert synced(recalled("ann", "cat"), recalled("ann", "dog"))["item_progress_view"] == (2, 0)
    assert synced() == {}
    assert synced(recalled("ann", at="2020-01-01T00:00:00Z"))["item_progress_view"] == (1, 0)
    assert synced(voided(first))["books"] == (0, 1)
    assert synced(merge := merged("ann", "bo"))["books"] == (2, 1)
    assert synced(voided(merge))["books"] == (1, 2)
    site.sql("CREATE OR REPLACE VIEW by_size AS SELECT user_id, size, title, 1 AS added FROM books")
    assert synced() == {"by_size": (1, 0)}
    site.cli("erase", "ann", "--yes")
    assert synced()["books"] == (0, 1) and not any(saved["tables"].values())


def test_a_cursor_of_another_user_other_tables_or_an_older_secret_gives_the_right_rows(site, api):
    first, _, _ = shelve(site, "cy", "a", 1), shelve(site, "cy", "b", 2), shelve(site, "di", "c", 3)
    sync(api, ["books"], saved := {}, user_id="di")
    sync(api, TABLES, saved, user_id="cy")
    assert_current(api, saved, "cy")
    site.append([voided(first)])
    site.project()
    assert list(sync(api, ["twice"], saved, user_id="cy")["tables"]) == ["twice"]
    for device in (deepcopy(saved), saved | {"tables": {"twice": saved["tables"]["twice"]}}):  # Kept, and dropped.
        sync(api, TABLES, device, user_id="cy")
        assert_current(api, device, "cy")
    tokens = [bearing("read", secret, sub="cy") for secret in SECRETS]
    cursor = answer(post(api, ["books"], tokens[1]))["cursor"]
    assert answer(post(api, ["books"], tokens[0], cursor=cursor))["tables"] == {"books": {"rows": {}, "deleted": []}}


def test_a_damaged_cursor_is_refused_or_means_the_same(api):
    cursor = sync_cursors.Cursor({"books": {'["ed","a"]': b"12345678"}})
    text, part = cursor.whole(), cursor.after("books", {}, ['["ed","a"]'])
    changed = [text[:at] + "AB"[text[at] == "A"] + text[at + 1 :] for at in range(len(text))]
    for one in [*changed, *(text[:at] for at in range(1, len(text)))]:
        try:
            assert sync_cursors.read(one).tables == cursor.tables
        except sync_cursors.BadRequest:
            continue
    bomb = sync_cursors.urlsafe_b64encode(zstandard.compress(bytes(2**25))).decode()
    for one in (text[:-5], part, text + part + part, text + ".", "猫", bomb):
        assert "start again without it" in refusal(post(api, ["books"], user_id="ed", cursor=one), 422)


def test_a_uuid_takes_little_more_of_a_cursor_than_its_16_bytes():
    ids = [f'["{user}","{uuid4()}"]' for user in (uuid4(), str(uuid4()).upper()) for _ in range(500)]
    cursor = sync_cursors.Cursor({"books": {one: sync_cursors.digest(one.encode()) for one in ids}})
    assert len(text := cursor.whole()) < 35 * len(ids) and sync_cursors.read(text).tables == cursor.tables


@pytest.mark.parametrize("many", ["tables", "UUIDs"])
def test_a_short_cursor_cannot_unpack_to_much_work(many):
    ids = f'["{uuid4()}"]' * 500_000 * (many == "UUIDs")
    tables = dict.fromkeys(map(str, range(1 if ids else 2000)), sync_cursors._table({ids or "a": bytes(8)}))
    with pytest.raises(sync_cursors.BadRequest):
        sync_cursors.read(sync_cursors._packed(sync_cursors._plain(0, tables)))


def test_a_number_that_json_lacks_is_null_in_a_page_a_sync_and_a_stream(site, api):
    shelve(site, "nan", "a", 1)
    sync(api, ["endless"], saved := {}, user_id="nan")
    assert_current(api, saved, "nan", ["endless"])
    assert list(saved["tables"]["endless"].values()) == [{"user_id": "nan", "ratio": None, "most": [None]}]
    with from_cursor(api, "table=endless&user_id=nan", "", "POST") as frames:
        assert next(frames)["data"]["rows"] == saved["tables"]["endless"]


def test_all_tables_are_from_one_snapshot(site, api):
    def then_change(*arguments, read=row_watches.whole):
        update = read(*arguments)
        other.database.run("UPDATE books SET size = size + 1 WHERE user_id = 'fay'")
        return update

    shelve(site, "fay", "a", 1)
    other = site.connect()
    with mock.patch.object(row_watches, "whole", then_change):
        tables = answer(post(api, ["books", "by_size"], user_id="fay"))["tables"]
    assert [row["size"] for one in tables.values() for row in one["rows"].values()] == [1, 1]


def test_it_waits_for_a_position_in_the_body_or_the_query(site, api):
    asked = {"min_position": site.append([event("Shelved", user_id="gus", title="a")]).position, "timeout": 0}
    plain = {"tables": ["books"], "user_id": "gus"}
    for response in (api.post("/api/sync", json=plain | asked), api.post("/api/sync", json=plain, params=asked)):
        assert "the wait ran out after 0 s" in refusal(response, 409)
    assert post(api, ["books"], user_id="someone else", **asked).is_success
    site.project()
    assert list(answer(api.post("/api/sync", json=plain | asked))["tables"]["books"]["rows"]) == ['["gus","a"]']


def test_a_table_that_is_not_of_users_comes_whole_if_it_is_shared_or_nobody_is_named(site, api):
    def ids(name, headers=None, **fields):
        return set(answer(post(api, [name], headers, **fields))["tables"][name]["rows"])

    site.append([created("cat"), created("dog")])
    shelve(site, "someone", "theirs", 1)
    assert '["theirs"]' in ids("per_title", hal := bearing("read", sub="hal"))
    assert ids("item_mapping") == {'["cat"]', '["dog"]'} and ids("item_mapping", ordering_key="item:cat") == {'["cat"]'}
    assert "not declared as shared" in refusal(post(api, ["item_mapping"], hal), 403)
    assert "name no key or declare it as shared" in refusal(post(api, ["item_mapping"], user_id="hal"), 422)
    assert "say whose rows" in refusal(post(api, ["books"]), 422)


@pytest.mark.parametrize(
    ("module", "limit", "value", "cause"),
    [
        (row_watches, "MAX_ROWS", 3, "over 3 rows in twice"),
        (row_watches, "MAX_BYTES", 10, "MB of rows in books"),
        (row_watches, "MAX_BYTES", 200, "ask for fewer tables"),
        (sync_cursors, "MAX_ROWS", 10, "6 rows are too many for one cursor"),
    ],
)
def test_too_much_is_refused_with_the_cause(site, api, module, limit, value, cause):
    shelve(site, "ivy", "a", 1)
    shelve(site, "ivy", "b", 2)
    with mock.patch.object(module, limit, value):
        assert cause in refusal(post(api, ["books", "twice"], user_id="ivy"), 409)


def test_a_few_reviews_cost_under_a_tenth_of_the_first_answer(site, api):
    def study(items):
        site.append(make("jo", f"item-{item * 7919}") for item in items for make in (recalled, scheduled))
        site.project()

    study(range(600))
    tables = ["item_progress_view", "review_calendar_view", "user_progress_view", "learning_stats_daily"]
    first = post(api, tables, user_id="jo")
    study(range(10))
    second = post(api, tables, user_id="jo", cursor=first.json()["cursor"])
    assert len(answer(second)["tables"]["item_progress_view"]["rows"]) == 10
    assert len(second.request.content) + len(second.content) < len(first.content) / 10
    assert first.headers["content-encoding"] == "gzip" and first.num_bytes_downloaded < len(first.content) / 5


@contextmanager
def from_cursor(api, query, cursor, transport):
    if transport == "socket":
        with socket_to(api, f"{query}&cursor_length={len(cursor)}") as (link, frames):
            link.send('{"token": "one that the server does not need"}')
            for at in range(0, len(cursor), 50):
                link.send(cursor[at : at + 50])
            yield frames
    else:
        sent = {"json": {"cursor": cursor}} if transport == "POST" else {}
        with api.stream(transport, f"/api/live?{query}" + f"&cursor={cursor}" * (not sent), **sent) as response:
            assert "content-encoding" not in response.headers
            yield frames_of(response)


@pytest.mark.parametrize("transport", ["socket", "POST", "GET"])
def test_live_rows_start_from_a_cursor_and_keep_it_true(site, api, transport, monkeypatch):
    def apply_next():
        update = (frame := next(frames))["data"]
        rows = saved["tables"][update["table"]] = saved["tables"][update["table"]] | update["rows"]
        for row_id in update["deleted"]:
            del rows[row_id]
        saved["cursor"] = saved["cursor"] * update["cursor"].startswith(".") + update["cursor"]
        assert not update["reset"] and int(frame["id"]) == len(saved["cursor"])
        kinds.add(update["cursor"].startswith("."))
        return list(update["rows"]), update["deleted"]

    monkeypatch.setattr(sync_cursors, "_SHORT", 0)
    user, kinds = transport, set()
    old, _ = shelve(site, user, "old", 1), shelve(site, user, "same", 1)
    sync(api, TABLES, saved := {}, user_id=user)
    site.append([voided(old)])
    site.project()
    with from_cursor(api, f"table=books&user_id={user}", saved["cursor"], transport) as frames:
        assert apply_next() == ([], [f'["{user}","old"]'])
        while len(kinds) < 2:
            shelve(site, user, "same", saved["tables"]["books"][f'["{user}","same"]']["size"] + 1)
            assert apply_next() == ([f'["{user}","same"]'], [])
        brief = shelve(site, user, "brief", 1)
        assert apply_next() == ([f'["{user}","brief"]'], [])
    site.append([voided(brief)])
    shelve(site, user, "same", 1)  # So the server's rows are as the first cursor has them, and the device's are not.
    assert len(sync(api, TABLES, saved, user_id=user)["tables"]["twice"]["rows"]) == 0
    assert_current(api, saved, user)


def test_a_stream_refuses_a_cursor_that_is_damaged_stale_or_not_for_rows(api):
    url, body = "/api/live?table=books&user_id=kim", {"cursor": answer(post(api, ["books"], user_id="kim"))["cursor"]}
    assert "not that of the last event" in refusal(api.post(url, json=body, headers={"Last-Event-ID": "999"}), 409)
    assert "damaged" in refusal(api.post(url, json={"cursor": "x"}), 422)
    assert "the body must be" in refusal(api.post(url, content=json.dumps([body])), 422)
    assert "given twice" in refusal(api.post(f"{url}&cursor=", json=body), 422)
    assert "a cursor is for rows" in refusal(api.post("/api/live", json=body), 422)
    with socket_to(api, "table=books&user_id=kim&cursor_length=-1") as (_, frames):
        assert next(frames)["data"]["status"] == 422
