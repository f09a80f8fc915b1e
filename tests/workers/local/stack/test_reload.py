"""One stack, and every kind of edit in turn."""

import json
import os
import re
import signal
from contextlib import closing

import httpx
import psycopg2
import pytest

from tests.site import PATIENCE_SECONDS, ROOT, until
from tests.workers.local.stack.foreground import Foreground, crowded
from workers.local.reload.watching import DotEnv, saves
from workers.local.stack.ports import listens
from workers.local.stack.processes import is_alive

pytestmark = pytest.mark.slow

RATES = "def points(amount):\n    return amount\n"
STUCK = """
import pathlib, sys, time

def points(amount):
    if amount == 9 and "worker" in sys.argv:
        pathlib.Path(__file__).with_name("stuck").touch()
        time.sleep(99)
    return amount * 2
"""
SHOP = """
import os
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from models import Count, Event, Id, Message, Notify, Projector, Rollup, Row, derived, reader
from rates import points

shop = Projector("shop", version=2, views={"spenders": "SELECT user_id, total FROM totals"})

class Bought(Event, frozen=True):
    user_id: Id
    amount: Count

class Total(Row):
    table = "totals"
    user_id: str
    total: int = 0
    orders: int = 0

@shop.on
def bought(event: Bought, row: Total) -> None:
    row.total += points(event.amount) + int(os.environ.get("BONUS", 0))
    row.orders += 1

sales = Rollup("sales", Total, by=[], count="buyers", sums={"revenue": "total"})

class Tier(Row):
    table = "tiers"
    user_id: str
    tier: str = ""

@derived
def tiers(row: Total) -> Tier:
    return Tier(row.user_id, "gold" if row.total > 100 else "plain")

def thanks(row):
    return Message("thanks") if row.total > 1000 else None

def send(delivery):
    with Path(__file__).with_name("sent").open("a") as file:
        print(delivery.ordering_key, delivery.name, file=file)

thanking = Notify("thanking", Total, thanks, send)

@reader
def till(data, attributes):
    if data.startswith(b'{"till"'):
        ids = {"event_id": "till-1", "user_id": "tina"}
        return {"event_type": "Bought", "occurred_at": "2025-01-01T00:00:00Z", "amount": 7} | ids
"""
VISITS = """
from models import Projector, RetryPolicy, Row
from shop import Bought

visits = Projector("visits", retry=RetryPolicy(retries=0))

class Visit(Row):
    table = "visits"
    user_id: str
    times: int = 0

@visits.on
def visited(event: Bought, row: Visit) -> None:
    row.times += 1 // (event.amount != 7777)
"""
ENDED = re.compile("Up to date|Waiting for the next save")


class Reloading(Foreground):
    def __init__(self, folder):
        super().__init__(folder, "up", "--reload")
        self.port = None

    def outcome(self, since=0):
        """The log of the last reload that began after that point, once it has ended."""

        def last():
            assert not self.port or listens(self.port)  # A request waits for the new code, and is never refused.
            text = self.output[since:]
            return text.rpartition("Reloading after")[2] if "Reloading after" in text or not since else ""

        until(lambda: ENDED.search(last()) or self.process.poll() is not None)
        return last()

    def save(self, name, text):
        since = len(self.output)
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / name)
        return self.outcome(since)

    def edit(self, name, *pairs):
        text = (self.folder / name).read_text()
        for old, new in pairs:
            assert old in text
            text = text.replace(old, new)
        return self.save(name, text)

    def rebuilds(self, name, *pairs):
        log = self.edit(name, *pairs)
        assert "Up to date" in log, log
        return set(re.findall(r"Rebuilding (\w+)", log))

    def sql(self, query):
        with closing(psycopg2.connect(self.env["DATABASE_URL"])) as connection, connection, connection.cursor() as rows:
            rows.execute(query)
            return None if rows.description is None else rows.fetchall()

    def total(self, user):
        return self.sql(f"SELECT total FROM totals WHERE user_id = '{user}'")[0][0]

    def columns(self, table):
        return dict(
            self.sql(f"SELECT column_name, udt_name FROM information_schema.columns WHERE table_name = '{table}'")
        )

    def post(self, *events):
        headers = {"Authorization": f"Bearer {self.env['API_TOKEN']}"}
        url = f"{self.env['API_URL']}/api/events"
        httpx.post(url, json=events, headers=headers, timeout=PATIENCE_SECONDS, verify=False).raise_for_status()

    def buy(self, user, amount):
        self.post(bought(user, amount, self.sql("SELECT now()")[0][0].isoformat()))
        until(lambda: self.sql(f"SELECT FROM totals WHERE user_id = '{user}'"))

    def pids(self):
        return [(self.env_file.parent / name / f"{name}.process").read_text() for name in ("postgres", "redis")]


def bought(user, amount, at="2025-01-01T00:00:00Z"):
    return {"event_type": "Bought", "event_id": user, "occurred_at": at, "user_id": user, "amount": amount}


def line_of(up, name, text):
    return next(number for number, line in enumerate((up.folder / name).read_text().split("\n"), 1) if text in line)


def check_folds(up):
    (up.folder / ".venv" / "lib.py").write_text("")
    (up.env_file.parent / "stray.py").write_text("")
    assert up.rebuilds("shop.py", ("class Tier", "# A comment.\nclass Tier")) == set()
    assert "lib.py" not in up.output and "stray.py" not in up.output
    assert up.sql("SELECT count(*) FROM projection_engine.rebuilds") == [(0,)]
    assert up.rebuilds("rates.py", ("return amount", "return amount + (amount == 9)")) == {"shop"}
    assert (up.total("u9"), up.total("u8")) == (10, 8)
    assert up.rebuilds("shop.py", ('"amount": 7', '"amount": 8'), ('"gold"', '"shiny"')) == {"shop", "tiers"}
    assert up.total("tina") == 8
    assert up.sql("SELECT tier FROM tiers WHERE user_id = 'rich'") == [("shiny",)]


def check_mistakes(up):
    before, good = up.sql("SELECT * FROM totals ORDER BY 1"), (up.folder / "shop.py").read_text()
    up.sql("CREATE VIEW mine AS SELECT orders FROM totals")
    for old, new, words, line in [
        ("def thanks(row):", "def thanks(row)", "SyntaxError", "def thanks"),
        ("import os", "import os; raise SystemExit", "SystemExit", "import os"),
        ("row: Total) -> None", "row) -> None", "annotate each row", "@shop.on"),
        ("orders += 1", "orders += 1 // (event.amount - 9)", "ZeroDivisionError", "orders +="),
        ("amount: Count", "amount: Count\n    shop_id: Id", "fails on the stored event", "class Bought"),
        ("orders", "purchases", "would drop the view mine", None),
        ("total FROM totals", "nothing FROM totals", "correct its query", None),
    ]:
        log = up.save("shop.py", good.replace(old, new))
        assert words in log and "keeps running" in log, log
        assert not line or f"(shop.py, line {line_of(up, 'shop.py', line)})" in log, log
    up.sql("DROP VIEW mine")
    assert up.sql("SELECT * FROM spenders JOIN totals USING (user_id, total) ORDER BY 1") == before
    up.buy("served", 5)


def check_columns(up):
    renamed = ("orders", "purchases"), ("nothing FROM", "total AS spent FROM")
    assert up.rebuilds("shop.py", *renamed, ("version=2", "version=1")) == {"shop"}
    assert up.columns("totals").keys() == {"user_id", "total", "purchases"}
    assert up.sql("SELECT purchases, spent FROM totals NATURAL JOIN spenders WHERE user_id = 'served'") == [(1, 5)]
    up.rebuilds("shop.py", ("total: int = 0", "total: Decimal = Decimal(0)"))
    assert up.columns("totals")["total"] == up.columns("sales")["revenue"] == "numeric"
    keyed = [(f"str\n    {column}", f"str\n    amount: int\n    {column}") for column in ("total", "tier")]
    assert "shop" in up.rebuilds("shop.py", *keyed, ("Tier(row.user_id,", "Tier(row.user_id, row.amount,"))
    assert up.sql("SELECT amount, total FROM totals WHERE user_id = 'served'") == [(5, 5)]
    assert up.sql("SELECT buyers FROM sales") == up.sql("SELECT count(*) FROM totals")


def check_projectors(up):
    (up.folder / "visits.py").write_text(VISITS)
    assert up.rebuilds(".env", ("=shop.py", "=shop.py,visits")) == set()
    up.buy("odd", 7777)
    up.says(f"(dead) with 'ZeroDivisionError' (visits.py, line {line_of(up, 'visits.py', '7777')})")
    assert up.rebuilds("visits.py", (" // (event.amount != 7777)", "")) == set()
    assert up.sql("SELECT sum(times) FROM visits") == up.sql("SELECT count(*) FROM totals")
    up.rebuilds("visits.py", ('Projector("visits"', 'Projector("calls"'))
    assert up.sql("SELECT sum(times) FROM visits") == up.sql("SELECT count(*) FROM totals")
    assert up.rebuilds(".env", (",visits", ""), ("BONUS=0", "BONUS=1")) == {"shop"}
    assert (up.columns("visits"), up.total("u8")) == ({}, 9)
    assert re.findall(r"Dropped (\w+)", up.output) == ["visits"]
    assert not up.sql("SELECT FROM projection_engine.checkpoints WHERE projector IN ('visits', 'calls')")


def check_a_reaction_and_a_removed_column(up):
    timer = 'Message("thanks", at=datetime(2999, 1, 1, tzinfo=UTC)) if row.total == 3 else Message("hello")'
    removed = ("    purchases: int = 0\n", ""), ("    row.purchases += 1\n", "")
    removed += (('"tina"}', '"tina"}["a mistake"]'),)
    assert up.rebuilds("shop.py", ('Message("thanks") if row.total > 1000 else None', timer), *removed) == set()
    assert up.output.count("This code rejects 1 stored event") == 1
    assert up.columns("totals").keys() == {"user_id", "amount", "total"}
    up.buy("last", 1)
    until(lambda: "last" in (up.folder / "sent").read_text())
    until(lambda: up.sql("SELECT ordering_key FROM projection_engine.planned") == [("user:u2",)])
    assert (up.folder / "sent").read_text().splitlines() == ["user:rich thanks", "user:odd thanks", "user:last hello"]


def check_saves_during_a_rebuild(up):
    since = len(up.output)
    (up.folder / "rates.py").write_text(STUCK)
    until(lambda: "Rebuilding shop" in up.output[since:] and (up.folder / "stuck").exists())
    for factor in (3, 4, 5):  # With one size, and within a second.
        (up.folder / "rates.py").write_text(RATES.replace("n amount", f"n amount * {factor}"))
    until(lambda: up.sql("SELECT bool_and(total = amount * 5 + 1) FROM totals") == [(True,)])


@pytest.mark.timeout(600)
def test_it_follows_every_kind_of_edit(tmp_path):
    (crowded(tmp_path) / ".venv").mkdir()
    (tmp_path / ".env").write_text("PROJECTOR_MODULES=shop.py\nBONUS=0\nDATABASE_URL=postgresql://127.0.0.1:1/app\n")
    (tmp_path / "shop.py").write_text(SHOP)
    with Reloading(tmp_path) as up:
        assert f"No module named 'rates' (shop.py, line {line_of(up, 'shop.py', 'from rates')})" in up.outcome()
        assert "Up to date" in up.save("rates.py", RATES)
        env, servers = up.says("Ready").env, up.pids()
        up.port = int(env["API_URL"].rpartition(":")[2])
        up.post({"till": 1}, *(bought(f"u{number}", number) for number in range(10)))
        up.buy("rich", 5000)
        until(lambda: up.sql("SELECT count(*) FROM tiers") == [(12,)] and (tmp_path / "sent").exists())
        check_folds(up)
        check_mistakes(up)
        check_columns(up)
        check_projectors(up)
        check_a_reaction_and_a_removed_column(up)
        check_saves_during_a_rebuild(up)
        assert (up.env, up.pids()) == (env, servers)
        assert "Traceback" not in up.output and all(map(json.loads, up.output.splitlines()))
        status, left = up.end(signal.SIGINT)
        assert status == 0
        until(lambda: not any(map(is_alive, left)))
    (tmp_path / "rates.py").write_text(RATES)
    (tmp_path / "shop.py").write_text(re.sub("(sales|thanking) = .*|@derived", "", (tmp_path / "shop.py").read_text()))
    with Reloading(tmp_path) as up:
        assert "Rebuilding shop" in up.outcome()
        assert (up.total("served"), up.columns("sales"), up.columns("tiers")) == (6, {}, {})
        up.buy("after", 1)
        assert not up.sql("SELECT FROM projection_engine.row_states UNION ALL SELECT FROM projection_engine.owed_rows")
        up.environment["BONUS"] = "1"
        assert "0 differences" in up.run("verify")
        assert (plan := json.loads(up.run("plan", "--json")))["schema"] == plan["left_behind"] == []
        assert not any(one["rebuild"] for one in plan["projectors"].values())
        assert up.end(signal.SIGTERM)[0] == 0 and "Restarting" not in up.output


def test_a_folder_that_is_moved_into_place_is_a_save(tmp_path):
    for name in ("project/shop.py", "lib/inner/rates.py", "pictures/cat.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    with closing(saves({(project := tmp_path / "project")}, project / "data")) as ticks:
        next(ticks)
        for name in ("pictures", "lib"):
            (tmp_path / name).rename(project / name)
        assert until(lambda: next(ticks)) == ["lib"]


def test_an_apps_dot_env_cannot_point_a_library_at_its_servers(tmp_path, monkeypatch):
    names = "CELERY_RESULT_BACKEND", "CELERY_BROKER_WRITE_URL", "PGHOSTADDR", "OTEL_EXPORTER_OTLP_ENDPOINT", "BONUS"
    (tmp_path / ".env").write_text("".join(f"{name}=theirs\n" for name in names))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    DotEnv().load()
    assert os.environ == {"BONUS": "theirs"}


def test_it_changes_a_database_that_is_not_its_own_only_with_consent(site, tmp_path):
    site.load(ROOT / "examples/leaderboard.py")
    assert "--disposable-database" in site.run("up", "--reload", status=1).stderr
    assert site.value("SELECT to_regclass('weekly_points')")
    with Foreground(
        tmp_path, "up", "--reload", "--disposable-database", DATABASE_URL=site.variables["DATABASE_URL"]
    ) as up:
        up.says("Dropped weekly_leaderboard, weekly_points,").says("Up to date").end(signal.SIGINT)
    assert not site.value("SELECT to_regclass('weekly_points')")
