"""Following one key's rows, over server-sent events and over a WebSocket."""

import json
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal

import pytest
from websockets.exceptions import ConnectionClosed

from tasks.refold import rebuild_jobs
from tests.events import event, merged, recalled, voided
from tests.ledger import booked
from tests.workers.http.serving import bearing, frames_of, serving, socket_to


@pytest.fixture(scope="module")
def api(site):
    site.load("tests.workers.http.shelf", "tests.ledger")
    with serving(site, TIMING__ROW_RECHECK=3600) as api:  # So that only a signal can bring a change.
        yield api


@contextmanager
def following(api, query, transport="socket"):
    """Gives a function that applies updates until a table's rows, as a set of some of their columns, are as wanted."""

    def wait_for(table, columns, wanted):
        while table not in tables or {tuple(row[name] for name in columns) for row in tables[table].values()} != wanted:
            update = next(frames)["data"]
            rows = tables[update["table"]] = ({} if update["reset"] else tables[update["table"]]) | update["rows"]
            for row_id in update["deleted"]:
                del rows[row_id]

    tables = {}
    if transport == "socket":
        with socket_to(api, query) as (_, frames):
            yield wait_for
    else:
        with api.stream("GET", f"/api/live?{query}") as response:
            frames = frames_of(response)
            yield wait_for


def shelve(site, user, title, size):
    site.append([sent := event("Shelved", user_id=user, title=title, size=size)])
    site.project()
    return sent


def test_the_rows_come_and_then_every_change_by_its_signal(site, api):
    first, columns = shelve(site, user := "ann", "a", 1), ("title", "size")
    with following(api, f"table=books&table=twice&table=learning_stats_daily&user_id={user}", "events") as wait_for:
        wait_for("books", columns, {("a", 1)})
        shelve(site, "other", "x", 9)
        shelve(site, user, "b", 2)
        wait_for("books", columns, {("a", 1), ("b", 2)})
        site.append([voided(first), recalled(user)])
        site.project()
        wait_for("books", columns, {("b", 2)})
        wait_for("twice", ["limit"], {(2,)})
        wait_for("learning_stats_daily", ["date"], {("2024-03-01",)})
        site.sql("INSERT INTO books VALUES (%s, 'stray', 7)", [user])
        shelve(site, user, "b", 3)
        wait_for("twice", ["limit"], {(3,), (7,)})
        rebuild_jobs.request(site.service, ["shelf"], user)
        site.project()
        wait_for("twice", ["limit"], {(3,)})
        site.cli("erase", user, "--yes")
        wait_for("books", columns, set())


def test_a_lost_signal_a_change_of_another_key_and_a_merge_all_arrive(site, api):
    shelve(site, "guest", "a", 100)
    query = "table=books&table=ranks&user_id=guest"
    with serving(site, TIMING__ROW_RECHECK=0.1) as rechecking, following(rechecking, query) as wait_for:
        wait_for("ranks", ["rank"], {(1,)})
        site.append(
            [event("Shelved", user_id=user, title=user, size=size) for user, size in (("guest", 1), ("bo", 500))]
        )
        site.project(replace(site.service, wake=lambda _: None))
        wait_for("books", ["title"], {("a",), ("guest",)})
        wait_for("ranks", ["rank"], {(2,)})
        site.append([merged("guest", "bo")])
        site.project()
        wait_for("books", ["user_id", "title"], {("bo", "a"), ("bo", "guest"), ("bo", "bo")})


def test_a_view_that_fails_ends_only_its_own_streams_with_the_cause(site, api):
    shelve(site, "di", "a", 1)
    with (
        following(api, "table=books&user_id=di") as wait_for,
        socket_to(api, "table=failing&user_id=di") as (_, frames),
    ):
        assert "failing cannot be read: division by zero" in next(frames)["data"]["reason"]
        wait_for("books", ["size"], {(1,)})


def test_the_journal_and_live_projectors_come_over_the_socket_and_a_shared_one_names_no_other_user(site, api):
    token = bearing("read", sub="eve")["Authorization"].split()[1]
    with socket_to(api, "source=journal", token) as (_, own), socket_to(api, "source=sizes", token) as (_, shared):
        assert next(own)["event"] == next(shared)["event"] == "ready"
        position = site.append(event("Shelved", user_id=user, title="a", size=4) for user in ("fay", "eve")).position
        assert ((frame := next(own))["id"], frame["data"]["event"]["user_id"]) == (position, "eve")
        assert next(shared)["data"] == {
            "position": position - 1,
            "ordering_key": None,
            "event_type": "Shelved",
            "update": 4,
        }


@pytest.mark.parametrize(
    ("query", "token", "status"),
    [
        ("source=journal", "wrong", 401),
        ("source=journal", bearing("write"), 403),
        ("table=books&user_id=bo", bearing("read", sub="ann"), 403),
        ("table=salaries&user_id=bo", bearing("read"), 404),
        ("table=books", bearing("read"), 422),
        ("table=per_title&user_id=bo", bearing("read"), 422),
        ("token=in-the-url", bearing("read"), 422),
    ],
    ids=range(7),
)
def test_a_socket_that_is_refused_is_told_why_and_closed(api, query, token, status):
    with socket_to(api, query, token if isinstance(token, str) else token["Authorization"].split()[1]) as (
        link,
        frames,
    ):
        assert next(frames)["data"]["status"] == status
        with pytest.raises(ConnectionClosed):
            next(frames)
        assert link.close_code == 4000 + status


def test_columns_of_every_kind_are_alike_in_pages_and_in_live_rows(site, api):
    def book(**fields):
        site.append([booked("kinds", **fields)])
        site.project()

    def page(**query):
        response = api.get("/api/tables/bookings", params={"user_id": "kinds"} | query)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_float=Decimal)

    book(price="1.10")
    with socket_to(api, "table=bookings&user_id=kinds") as (_, frames):
        updates = (frame["data"]["rows"] for frame in frames)
        [row_id] = next(updates)
        book(rate="0.100000000000000000001")
        assert next(updates) == {row_id: api.get("/api/tables/bookings?user_id=kinds").json()["items"][0]}
    book(term="PT1H", side="debit")
    first = page(order="term", limit=1)
    [row], [other] = first["items"], page(order="term", limit=1, cursor=first["next_cursor"])["items"]
    assert (row["total"], row["term"], other["term"]) == (Decimal("123456789012345679.20"), "-P1DT0.5S", "PT3600S")
    assert page(**{name: row[name] for name in ("account", "side", "rate", "term", "total", "level")})["items"] == [row]
    assert api.get("/api/tables/bookings?account=7").status_code == 422
