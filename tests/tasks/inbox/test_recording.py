"""`projection_engine.record`, and the client around it."""

import asyncio
import json
import re
import subprocess
import sys
import uuid
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from http import HTTPStatus

import psycopg
import psycopg2
import psycopg2.errors
import psycopg2.extras
import pytest
import sqlalchemy
import sqlalchemy.orm
from psycopg.rows import dict_row, scalar_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from projections_client import record, record_async
from tests.events import recalled
from tests.recording import LEFT, commit, journal, move, transaction
from tests.site import ROOT

BARE = {name: value for name, value in recalled().items() if name not in ("event_id", "occurred_at")}
FIELDS = {name: value for name, value in BARE.items() if name != "event_type"}
THEN = "2024-03-01T09:00:00Z"


def reviewed(site):
    move(site)
    site.project()
    return site.sql("SELECT total_reviews, last_reviewed FROM item_progress_view")


def test_each_event_gets_an_id_of_its_own_and_a_later_time(site):
    not_its_own = [
        BARE | {"event_id": None, "occurred_at": None},
        BARE | {"id": 7, "time": "noon", "metadata": {"id": 8}},
        BARE | {"concert": {"event_id": 7}, "payload": '{"event_id": 7'},
        {"type": "ItemRecalled", "data": FIELDS | {"concert": {"event_id": 7}}},
        {"ItemRecalled": FIELDS, "app": {"id": 7}},
    ]
    with transaction(site) as app:
        app.cursor().execute("SET LOCAL TimeZone = 'Asia/Tokyo'; SET LOCAL DateStyle = 'ISO, DMY'")
        ids = [record(app, one) for one in (BARE, *not_its_own)]
    times = site.sql("SELECT (event::jsonb ->> 'occurred_at')::timestamptz FROM projection_engine.inbox ORDER BY id")
    assert times == sorted(set(times)) and len({*map(uuid.UUID, ids)}) == 6
    assert site.value("SELECT now()") - timedelta(hours=1) < times[-1][0] < site.value("SELECT now()")
    assert (reviewed(site), journal(site), site.value(LEFT)) == ([(6, *times[-1])], ids, 0)


def test_an_id_and_a_time_in_any_form_are_kept(site):
    def own(event_id):
        return FIELDS | {"event_id": event_id, "occurred_at": THEN}

    cloudevent = {"specversion": "1.0", "source": "/app", "type": "ItemRecalled", "id": "4", "time": THEN}
    forms = [
        BARE | {"event_id": 1, "occurred_at": THEN},
        BARE | {"eventId": "2", "OCCURRED-AT": THEN},
        BARE | {"metadata": {"event_id": "3", "occurredAt": THEN}},
        cloudevent | {"data": FIELDS | {"id": "the row's"}},
        {"event_type": "ItemRecalled", "payload": FIELDS | {"event_id": "5", "occurred_at": THEN}},
        {"ItemRecalled": FIELDS | {"id": "6", "time": THEN}},
        {"event_type": "ItemRecalled", "payload": json.dumps(own("7"))},
        {"schema": {}, "payload": {"type": "ItemRecalled", "data": own("8")}},
        {"ItemRecalled": own("9"), "version": 1},
        {"event_type": "ItemRecalled", "item_recalled": own("a")},
        BARE | {"metadata": {"id": "b", "time": THEN}},
        {"metadata": {"type": "ItemRecalled", "id": "c", "time": THEN}, "data": FIELDS | {"id": "the row's"}},
        cloudevent | {"id": "d", "event_type": "ItemRecalled", "data": FIELDS},
        {"data": FIELDS, "attributes": {"event_type": "ItemRecalled", "event_id": "e", "occurred_at": THEN}},
    ]
    assert commit(site, *forms) == (ids := [*"123456789abcde"])
    assert (reviewed(site), journal(site)) == ([(len(ids), datetime.fromisoformat(THEN))], ids)


def test_a_correction_gets_another_id_than_its_target(site):
    [target] = commit(site, BARE)
    amendment = {"event_type": "projections.Amended", "user_id": "ann"}
    [own] = commit(site, amendment | {"event": BARE | {"event_id": target, "occurred_at": THEN}})
    assert (reviewed(site), journal(site)) == ([(1, datetime.fromisoformat(THEN))], [target, own])


def test_a_rollback_leaves_nothing(site):
    with transaction(site) as app:
        record(app, BARE)
        app.rollback()
        kept = record(app, BARE)
        app.cursor().execute("SAVEPOINT inner_part")
        record(app, BARE)
        app.cursor().execute("ROLLBACK TO inner_part")
    move(site)
    assert journal(site) == [kept]


def test_an_invalid_event_is_rejected_and_fails_neither_the_transaction_nor_the_others(site):
    with transaction(site) as app:
        record(app, BARE | {"recall_quality": 9})
        app.cursor().execute("SELECT projection_engine.record('[1]')")
        record(app, BARE | {"padding": "x" * 2**20})
        good = record(app, BARE)
    move(site)
    reasons = sorted(one["reason"] for one in site.json("rejected", "list"))
    assert (journal(site), site.value(LEFT), len(reasons)) == ([good], 0, 3)
    assert all(word in " ".join(reasons) for word in ("recall_quality", "JSON object", "1 MB"))


@pytest.mark.parametrize(("event", "cause"), [("NULL", "given NULL"), ("to_jsonb(repeat('x', 10000000))", "10 MB")])
def test_what_cannot_be_kept_is_refused_at_once(site, event, cause):
    with pytest.raises(psycopg2.Error, match=cause), transaction(site) as app:
        app.cursor().execute(f"SELECT projection_engine.record({event})")


def test_the_documented_grant_is_needed_and_lets_a_trigger_record_and_nothing_else(site):
    grant, trigger = (
        next(
            one
            for one in re.findall(r"```sql\n(.*?)```", (ROOT / "docs/how-to/inbox.md").read_text(), re.S)
            if word in one
        )
        for word in ("GRANT", "TRIGGER")
    )
    with closing(psycopg2.connect(site.variables["DATABASE_URL"])) as app, app.cursor() as cursor:  # Never committed.
        cursor.execute("CREATE ROLE app; CREATE TABLE orders (id int, user_id text, cents int); " + trigger)
        cursor.execute("GRANT INSERT ON orders TO app")

        def is_refused(sql):
            cursor.execute("SAVEPOINT attempt; SET ROLE app")
            try:
                cursor.execute(f"{sql}; RESET ROLE")
            except psycopg2.errors.InsufficientPrivilege:
                cursor.execute("ROLLBACK TO attempt")
                return True

        cursor.execute("GRANT USAGE ON SCHEMA projection_engine TO app")  # As docs/how-to/bigquery.md has an app do.
        assert is_refused(order := "INSERT INTO orders VALUES (7, 'ann', 250)")
        cursor.execute("REVOKE USAGE ON SCHEMA projection_engine FROM app; " + grant)
        assert not is_refused(order) and is_refused(LEFT) and is_refused("DELETE FROM projection_engine.inbox")
        cursor.execute("SELECT event::jsonb - 'event_id' - 'occurred_at' FROM projection_engine.inbox")
        assert cursor.fetchall() == [({"event_type": "OrderPlaced", "user_id": "ann", "order_id": 7, "cents": 250},)]


def test_each_driver_records_in_its_own_transaction(site):
    url, odd, kept = site.variables["DATABASE_URL"], BARE | {"note": "100% :name %s '猫'"}, []
    engines = [
        sqlalchemy.create_engine(url.replace("postgresql", f"postgresql+{driver}", 1), poolclass=sqlalchemy.NullPool)
        for driver in ("psycopg2", "psycopg")
    ]
    for connection in (
        psycopg2.connect(url),
        psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor),
        psycopg.connect(url),
        psycopg.connect(url, row_factory=dict_row),
        psycopg.connect(url, row_factory=scalar_row),
        *(engine.connect() for engine in engines),
        sqlalchemy.orm.Session(engines[0]),
        sqlalchemy.orm.scoped_session(sqlalchemy.orm.sessionmaker(engines[0])),
    ):
        with closing(connection):
            record(connection, odd)
            connection.rollback()
            kept.append(record(connection, odd))
            connection.commit()

    async def asynchronously():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            with pytest.raises(TypeError, match="record_async"):
                record(connection, odd)
            kept.append(await record_async(connection, odd))
        engine = create_async_engine(engines[1].url, poolclass=sqlalchemy.NullPool)
        async with AsyncSession(engine) as session, session.begin():
            kept.append(await record_async(session, odd))

    asyncio.run(asynchronously())
    assert site.sql("SELECT DISTINCT event::jsonb ->> 'note' FROM projection_engine.inbox") == [(odd["note"],)]
    move(site)
    assert journal(site) == kept
    with pytest.raises(TypeError, match="a connection or a session, not Engine"):
        record(engines[0], odd)


def test_python_s_values_are_written_as_the_service_reads_them(site):
    values = [datetime(2024, 3, 1, tzinfo=UTC), date(2024, 3, 1), -timedelta(days=1, seconds=0.5), Decimal("0.10")]
    commit(site, {"values": [*values, uuid.UUID(int=1), HTTPStatus.OK]})
    assert json.loads(site.value("SELECT event FROM projection_engine.inbox"))["values"] == [
        *("2024-03-01T00:00:00+00:00", "2024-03-01", "-P1DT0.500000S", "0.10", str(uuid.UUID(int=1)), 200)
    ]
    with pytest.raises(TypeError, match="the type bytes"):
        commit(site, {"value": b""})


def test_the_client_needs_only_the_standard_library():
    subprocess.run([sys.executable, "-S", "-I", ROOT / "projections_client.py"], check=True)
