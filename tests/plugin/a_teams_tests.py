"""`test_plugin.py` runs these, in order, in a folder that has its own `models`, `tasks` and `workers`."""

import json
import signal
import sys
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import psycopg2
import pytest
import requests

import models
import tasks
import workers
from projections_client import record
from projections_pytest import ServiceError

pytestmark = pytest.mark.projections("shop.py")

CAT = {"user_id": "ann", "item_id": "cat", "progress_id": "p1"}
STUDIED = {"event_type": "ItemStudied", **CAT}
RECALLED = {"event_type": "ItemRecalled", **CAT, "recall_quality": 5}
ITEM = {"event_type": "VocabularyItemCreated", "item_id": "cat", "title": "Cat", "category": "animals"}
TABLES = """
    SELECT relid::regclass::text AS name FROM pg_stat_user_tables
    WHERE schemaname <> 'projection_test' AND relname <> 'orders'
"""


def paid(user_id="ann", amount=1, **fields):
    return {"event_type": "Paid", "user_id": user_id, "amount": amount, **fields}


def everything(projections):
    whole = "SELECT md5(string_agg(one::text, '' ORDER BY one::text)) FROM {name} one"
    return {table["name"]: projections.sql(whole.format(**table)) for table in projections.sql(TABLES)}


def first_pulse(projections):
    headers = {"Authorization": f"Bearer {projections.api_token}"}
    with requests.get(f"{projections.url}/api/live?source=pulse", headers=headers, stream=True, timeout=60) as stream:
        projections.send(RECALLED)
        return next(line for line in stream.iter_lines(1) if b"recall_rate" in line)


@pytest.fixture(scope="session")
def app(projections_database_url):
    with closing(psycopg2.connect(projections_database_url)) as connection:
        connection.autocommit = True
        connection.cursor().execute("CREATE TABLE orders AS SELECT 7 AS id")
        yield connection


@pytest.fixture(scope="session")
def at_first():
    return {}


def test_the_teams_modules_are_its_own(projections, at_first):
    at_first |= everything(projections)
    assert models.THEIRS and tasks.THEIRS and workers.THEIRS
    assert not {"celery", "sqlalchemy", "pydantic"} & set(sys.modules)


def test_a_test_leaves_all_kinds_of_state(app, projections):
    assert b'"recalls":1,' in first_pulse(projections)
    projections.send(ITEM, STUDIED, paid(), paid("bo"), paid("guest"), {**paid("cy"), "event_id": "once"})
    projections.run("merge", "guest", "bo", "--yes")
    projections.run("erase", "ann", "--yes")
    projections.advance(days=400)
    projections.run("archive", "--days", "1")
    projections.run("pause", "stats")
    projections.run("pause", "reminders")
    with pytest.raises(ServiceError, match="rejected"):
        projections.send(paid("bo", "much"))
    with pytest.raises(ServiceError, match="shop failed on user:broken"):
        projections.send(paid("broken"))
    projections.send(paid("slow"), wait=False)
    record(app, paid("late"))
    app.cursor().execute("BEGIN")
    record(app, paid("uncommitted"))


def test_the_next_finds_none_of_it(app, projections, at_first):
    assert everything(projections) == at_first
    assert abs(projections.now() - datetime.now(UTC)) < timedelta(minutes=5)
    assert projections.messages() == projections.mirrored("search") == []
    assert b'"recalls":1,' in first_pulse(projections)
    record(app, paid())
    app.cursor().execute("COMMIT")
    projections.wait()
    projections.send(paid("guest"), {**paid("cy", 2), "event_id": "once"})
    assert [row["user_id"] for row in projections.rows("wallets")] == ["ann", "cy", "guest"]
    assert [one.body["user_id"] for one in projections.messages("thanks")] == ["ann", "cy", "guest"]
    assert projections.rows("orders") == [{"id": 7}]
    assert projections.request("GET", "/health").json()["status"] == "healthy"


def test_rows_are_typed_and_follow_a_chain(projections):
    order = uuid4()
    projections.send(
        paid(amount=Decimal("0.10")),
        paid(amount=0.2, order=order),
        json.dumps(ITEM | {"event_id": "1", "occurred_at": "2025-01-06T09:00:00Z"}),
    )
    assert projections.row("wallets", order=order) == {"user_id": "ann", "balance": Decimal("0.3"), "order": order}
    projections.send(*[RECALLED] * 100)
    assert projections.rows("category_badges") == [{"user_id": "ann", "category": "animals"}]
    assert projections.rows("wallets", order=None) == []
    assert [row["title"] for row in projections.mirrored("search")] == ["Cat"]
    projections.run("verify")
    projections.send(paid("slow"), wait=False)
    projections.timeout = 3600
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        projections.wait()
    assert projections.sql("SELECT user_id FROM wallets") == [{"user_id": "ann"}]  # That wait has been given up.


def test_time_moves_for_timers_views_and_events(projections):
    projections.move_to("2025-01-06T09:00:00Z")
    with pytest.raises(ServiceError, match=r"event 2 was rejected: .*occurred_at"):
        projections.send(STUDIED, STUDIED | {"occurred_at": "2025-03-01T09:00:00Z"})
    in_other_forms = paid(eventId="own", email="ann@example.com", metadata={"occurredAt": "2024-12-24T00:00:00Z"})
    projections.send(in_other_forms)
    assert projections.send(paid(event_id="own", occurred_at="2024-12-24T00:00:00Z"))["duplicate"] == 1
    projections.move_to("2025-01-07T19:58:00Z")
    assert projections.messages("reminders") == []
    assert projections.row("user_streak_view")["current_streak"] == 1
    assert "ann@example.com" in projections.run("events", "export")
    projections.advance(days=60)  # Far past the message's `until`, and the email's `keep_days`.
    assert "ann@example.com" not in projections.run("events", "export")
    assert [(one.ordering_key, one.name) for one in projections.messages("reminders")] == [
        ("user:ann", "streak_ends_2025-01-07")
    ]
    assert projections.row("user_streak_view")["current_streak"] == 0
    assert projections.row("shop_days") == {"user_id": "ann", "day": date(2025, 3, 8), "word": "CURRENT_DATE"}
    assert projections.send(STUDIED | {"occurred_at": "2025-03-01T09:00:00Z"})["accepted"] == 1
    with pytest.raises(ServiceError, match="cannot go back"):
        projections.advance(hours=-1)


def test_an_apps_events_count_once_committed(app, projections):
    projections.move_to("2025-01-06T09:00:00Z")
    app.cursor().execute("BEGIN")
    record(app, paid())
    assert projections.rows("wallets") == []
    app.cursor().execute("COMMIT")
    assert [one.name for one in projections.messages()] == ["welcome"]
    assert '"2025-01-06T09:0' in projections.run("events", "export")
    record(app, paid(amount="much"))
    with pytest.raises(ServiceError, match="an event was rejected: amount"):
        projections.wait()
    projections.wait()


def test_a_token_is_for_its_user_and_mistakes_have_a_cause(projections, caplog):
    projections.send(RECALLED | {"event_type": "ItemRecaled"}, wait=False)
    assert "nothing handles this type" in caplog.text
    projections.send(paid(), paid("bo"))
    answer = projections.request("GET", "/api/tables/wallets", token=projections.token(user_id="ann"))
    assert [row["user_id"] for row in answer.json()["items"]] == ["ann"]
    assert projections.request("GET", "/api/tables/wallets", token="").status_code == 401
    assert projections.request("GET", "/api/tables/wallets", token=projections.token(groups=[])).status_code == 403
    assert projections.request("POST", "/api/events", json=paid()).json()["rejected"] == 1
    with pytest.raises(ServiceError, match=r"no table or view walets; .* wallets"):
        projections.rows("walets")
    with pytest.raises(ServiceError, match=r'(?s)^column "userid" does not exist.*Perhaps you meant .*user_id'):
        projections.sql("SELECT userid FROM wallets")
    with pytest.raises(TypeError, match="not a list"):
        projections.send([paid()])
    with pytest.raises(ServiceError, match="is a stream"):
        projections.request("GET", "/api/live?source=pulse")
    with pytest.raises(ServiceError, match="there is no notify 'thank'"):
        projections.messages("thank")
    with pytest.raises(ServiceError, match=r"(?s)status 1.*there is no projector 'nobody'"):
        projections.run("pause", "nobody")
    with pytest.raises(ServiceError, match=r'(?s)shop.py", line \d+, in paid.*ValueError: no wallet for this user'):
        projections.send(paid("broken"))
