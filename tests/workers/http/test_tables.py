"""Reading any declared table."""

from itertools import islice

import pytest

from tasks.queries import table_pages
from tests.events import event, recalled
from tests.workers.http.serving import HOSTILE_IDS, answer, bearing, refusal, serving

BOOKS = [
    (user, f"t{n}", [None, 1, 2, 2][(n + len(user)) % 4]) for user in ("ann", "bo", *HOSTILE_IDS[:3]) for n in range(5)
]


@pytest.fixture(scope="module")
def api(site):
    site.load("tests.workers.http.shelf")
    site.sql("CREATE TABLE salaries (user_id text)")
    at = "2024-03-01T09:00:00.000001+09:00"
    site.append(
        event("Shelved", user_id=user, title=title, size=size) | {"at": size and at} for user, title, size in BOOKS
    )
    site.project()
    with serving(site) as api:
        yield api


def pages(api, name, **query):
    cursor = {}
    while True:
        page = answer(api.get(f"/api/tables/{name}", params=query | cursor))
        yield page["items"]
        if not page["next_cursor"]:
            return
        cursor = {"cursor": page["next_cursor"]}


def read(api, name, **query):
    return [row for page in pages(api, name, **query) for row in page]


def test_tables_views_and_rollups_are_listed_with_their_columns(api):
    listed = {one["name"]: one for one in answer(api.get("/api/tables"))["items"]}
    assert [listed[name]["kind"] for name in ("books", "twice", "per_title")] == ["table", "view", "rollup"]
    assert listed["books"]["columns"][2] == {"name": "size", "sql_type": "bigint", "nullable": True, "comparable": True}
    assert "salaries" not in listed


@pytest.mark.parametrize("name", ["salaries", "pg_user", "projection_engine.journal", "journal", 'books"--'])
def test_nothing_else_is_reachable(api, name):
    assert "is declared" in refusal(api.get(f"/api/tables/{name}"), 404)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("books", ""),
        ("books", "size"),
        ("books", "-size,title"),
        ("books", "-at,-size"),
        ("twice", ""),
        ("twice", "-limit"),
        ("per_title", "-size"),
    ],
)
def test_small_pages_give_each_row_once_in_order(site, api, name, order):
    whole = read(api, name, order=order, limit=1000)
    assert read(api, name, order=order, limit=3) == whole
    assert len(whole) == site.value(f"SELECT count(*) FROM {name}")
    if first := order.partition(",")[0]:
        values = [row[first.lstrip("-")] for row in whole]
        known = sorted((one for one in values if one is not None), reverse=first.startswith("-"))
        assert values == known + [None] * values.count(None)


def test_a_view_with_a_key_gives_a_row_once_though_it_changes_between_pages(site, api):
    site.append(recalled(user) for user in "abc")
    site.project()
    found = []
    for page in islice(pages(api, "user_progress_view", limit=1), 5):
        found += [row["user_id"] for row in page]
        site.append([recalled("a", f"item {len(found)}")])
        site.project()
    assert found == ["a", "b", "c"]


def test_a_page_is_cut_by_its_size_too(api, monkeypatch):
    whole = read(api, "books", order="size")
    monkeypatch.setattr(table_pages, "PAGE_BYTES", 150)
    found = list(pages(api, "books", order="size"))
    assert [row for page in found for row in page] == whole and len(found) > 5


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ({"user_id": HOSTILE_IDS[1]}, lambda user, title, size: user == HOSTILE_IDS[1]),
        ({"title": ["t1", "t3"], "size.gte": 2}, lambda user, title, size: title in ("t1", "t3") and size == 2),
        ({"size.null": "true"}, lambda user, title, size: size is None),
        ({"at.gt": "2024-03-01T00:00:00Z", "size.lt": 2}, lambda user, title, size: size == 1),
    ],
)
def test_filters(api, query, wanted):
    found = {(row["user_id"], row["title"], row["size"]) for row in read(api, "books", **query)}
    assert found == {book for book in BOOKS if wanted(*book)} != set()


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("colour=red", "has no column 'colour'"),
        ("size.near=1", "no comparison"),
        ("size=big", "does not fit its column"),
        ("title=%00", "does not fit its column"),
        ("tags=a", "cannot be filtered"),
        ("order=size;drop", "has no column"),
        ("cursor=nonsense", "cursor cannot be read"),
        ("limit=1&limit=2", "give it once"),
        ("size.gt=1&size.gt=2", "give it once"),
    ],
)
def test_a_bad_request_is_told_why(api, query, cause):
    assert cause in refusal(api.get(f"/api/tables/books?{query}"), 422)


def test_a_slow_read_is_ended_and_a_failing_view_is_no_fault_of_the_request(site, api):
    assert "division by zero" in refusal(api.get("/api/tables/failing"), 409)
    with serving(site, TIMING__TABLE_READ=0.05) as hurried:
        assert "took over 0.05 s" in refusal(hurried.get("/api/tables/slow"), 409)


def test_a_users_token_reads_all_of_what_is_shared(api):
    def count(name):
        return len(answer(api.get(f"/api/tables/{name}", headers=bearing("read", sub="ann")))["items"])

    assert [count(name) for name in ("ranks", "per_title", "books", "twice")] == [5, 5, 5, 10]


def test_a_read_waits_for_its_own_users_write_only(site, api):
    position = site.append([event("Shelved", user_id="cy", title="new")]).position
    asked = {"min_position": position, "timeout": 0}
    assert "wait ran out" in refusal(api.get("/api/tables/books", params=asked | {"user_id": "cy"}), 409)
    assert len(read(api, "books", user_id="ann", **asked)) == 5
