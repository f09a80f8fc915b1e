"""Stores data with the release in the given folder, and opens it with this code. `.ci/upgrade` runs it.

Both sides are driven only by what is public: commands, settings, and SQL on public tables.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing, contextmanager
from pathlib import Path

import psycopg2

from tests.doubles.bigquery import BigQueryDouble

RELEASE = Path(sys.argv[1])
PATIENCE_SECONDS = 120
# None of the caller's settings, which could name real servers, and no PYTHONPATH, which would mix the two versions.
INHERITED = re.compile(r"PATH|HOME|USER|LANG|TMPDIR|XDG_\w+|SSL_\w+|\w*CONDA\w*|\w+_PROXY", re.IGNORECASE)
ENVIRONMENT = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)} | {
    "PROJECTOR_MODULES": "handles.py,leaderboard.py,pulse.py,trouble.py,shares.py",
    "WORKER_COUNT": "2",
    "BQ_SYNC_BATCH_SIZE": "1000",
    "METRICS_PORT": "0",
    "FLOWER_PORT": "0",
    "NO_GCE_CHECK": "true",
    "BQ_SYNC_ENABLED": "true",
    "BQ_SYNC_PROJECT_ID": "upgrade",
    "BQ_SYNC_INTERVAL_SECONDS": "86400",  # Rows wait until `bq flush`.
}
TABLES = ("user_progress_view", "item_progress_view", "review_calendar_view", "learning_session_view", "item_mapping")
TABLES += ("learning_stats_daily", "user_streak_view", "event_gaps_view")
TABLES += ("user_handles", "weekly_points", "weekly_leaderboard", "trouble_items", "shares")
# The columns that docs/read-models.md calls internal, and the one that changes at midnight.
NOT_COMPARED = re.compile(r"\w*stamp|timed_reviews|total_response_time_ms|next_review_day|\w+_time_seconds|today")
SHARES = """
from models import Count, Event, Id, Projector, RetryPolicy, Row

shares = Projector("shares", retry=RetryPolicy(retries=0))

class Shared(Event, frozen=True):
    user_id: Id
    ways: Count

class Share(Row):
    table = "shares"
    user_id: str
    total: int = 0

@shares.on
def shared(event: Shared, row: Share) -> None:
    row.total += 60 // {divisor}
"""


def event(kind, event_id, user, **fields):
    envelope = {"event_type": kind, "event_id": event_id, "occurred_at": "2025-02-20T09:00:00Z", "user_id": user}
    return json.dumps(envelope | fields) + "\n"


def recall(event_id, user, quality=4, **fields):
    return event("ItemRecalled", event_id, user, item_id="owl", progress_id=user, recall_quality=quality, **fields)


def expect(what, found, wanted):
    if found != wanted:
        if isinstance(found, set):
            found, wanted = sorted(found - wanted, key=str)[:5], sorted(wanted - found, key=str)[:5]
        sys.exit(f"upgrade from {RELEASE.name} failed: {what}\n  found:    {found}\n  expected: {wanted}")


class Version:
    """The `projections` command of one environment, run in the working directory."""

    def __init__(self, environment):
        self.program = Path(environment, "bin/projections")

    def run(self, command, lines="", status=0):
        options = {"env": ENVIRONMENT, "timeout": PATIENCE_SECONDS, "capture_output": True, "text": True}
        done = subprocess.run([self.program, *command.split()], input=lines, **options)
        expect(f"the status of {self.program} {command}\n{done.stdout}{done.stderr}", done.returncode, status)
        return done.stdout

    def ingest(self, lines, status=0):
        counts = re.findall(r"(\d+) (\w+)", self.run("ingest -", lines, status))
        return {outcome: int(count) for count, outcome in counts if count != "0"}

    def listed(self, what):
        return json.loads(self.run(f"{what} list --json"))

    @contextmanager
    def up(self):
        log = Path("up.log")
        with log.open("w") as output:
            stack = subprocess.Popen([self.program, "up"], env=ENVIRONMENT, stdout=output, stderr=output)
        try:
            until("`projections up` to start", lambda: stack.poll() is not None or Path(".projections/env").exists())
            expect("`projections up` exited", stack.poll(), None)
            yield self
        except BaseException:
            print(f"The end of the log of {self.program} up:\n{log.read_text()[-3000:]}", file=sys.stderr)
            raise
        finally:
            stack.terminate()
            stack.wait()
        expect("the status of `projections up`", stack.returncode, 0)


def until(what, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        expect(f"timed out waiting for {what}", time.monotonic() > deadline, False)
        time.sleep(0.1)


def query(sql):
    variables = dict(word.split("=", 1) for word in shlex.split(Path(".projections/env").read_text()))
    with closing(psycopg2.connect(variables["DATABASE_URL"])) as connection, connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def select_all(table):
    """A query for the columns that the table has now, since a later release may add others."""
    columns = query(f"SELECT column_name FROM information_schema.columns WHERE table_name = '{table}'")
    kept = ", ".join(f'"{name}"' for (name,) in columns if not NOT_COMPARED.fullmatch(name))
    return f"SELECT ROW({kept})::text FROM {table} ORDER BY 1"


def waiting():
    sql = "SELECT table_name, count(*) FROM projection_engine.bq_sync_queue WHERE sync_status <> 'completed' GROUP BY 1"
    return dict(query(sql))


def store(old):
    """Returns the journal's events, each table's rows by their query, and the dead letters and rejected messages."""
    events = old.run("simulate --users 4 --days 10 --until 2025-03-01") + Path("events.jsonl").read_text()
    events += recall("first", "cy") + recall("after-a-gap", "cy", aggregate_id="cy", aggregate_version=3)
    events += recall("before-a-gap", "cy", aggregate_id="cy", aggregate_version=1)
    old.run("bq setup")
    old.run("ingest - --wait", events + recall("to-erase", "gone"))
    old.run("erase gone --yes")
    # The second divides by zero, which parks ann with the third held behind it.
    shared = "".join(event("Shared", f"shared-{ways}", "ann", ways=ways) for ways in (2, 0, 3))
    expect(
        "a conflict and an invalid event",
        old.ingest(shared + recall("first", "cy", 1) + recall("bad", "cy", 9), 1),
        {"accepted": 3, "rejected": 2},
    )
    old.run("wait", status=1)
    letters = {what: old.listed(what) for what in ("dlq", "rejected")}
    expect("dead letters", {one["event_id"] for one in letters["dlq"]}, {"first", "shared-0"})
    expect("rejected messages", len(letters["rejected"]), 1)
    rows = {sql: query(sql) for sql in map(select_all, TABLES)}
    expect("empty tables", [sql for sql in rows if not rows[sql]], [])
    expect("events and rows wait for BigQuery", {"journal", "item_progress_view"} - waiting().keys(), set())
    return events + shared, rows, letters


def reopen(new, bigquery, events, rows, letters):
    new.run("migrate")
    for sql, stored in rows.items():
        expect(sql, set(found := query(sql)), set(stored))
        expect(f"the number of rows of {sql}", len(found), len(stored))
    for what, stored in letters.items():
        listed = new.listed(what)
        expect(f"{what} list", [{name: one.get(name) for name in stored[0]} for one in listed], stored)
    new.run("verify")

    expect("rows in BigQuery before the flush", any(bigquery.rows.values()), False)
    new.run("bq flush")
    expect("rows that still wait for BigQuery", waiting(), {})
    sent = {one["event_id"]: one for one in map(json.loads, events.splitlines())}
    arrived = {
        (row["event_id"], json.loads(row["data"]) == sent.get(row["event_id"])) for row in bigquery.rows["events"]
    }
    expect("the events in BigQuery, and whether each is as it was sent", arrived, {(one, True) for one in sent})
    progress = {
        (*key, int(row["total_reviews"])) for key, row in bigquery.latest("item_progress", "user_id", "item_id").items()
    }
    expect(
        "item_progress in BigQuery",
        progress,
        set(query("SELECT user_id, item_id, total_reviews FROM item_progress_view")),
    )

    expect("the parked user's total", query("SELECT total FROM shares"), [(30,)])
    new.run("dlq retry --projector shares")
    expect("the total after the retry", query("SELECT total FROM shares"), [(30 + 60 + 20,)])
    expect("the stored events, sent again", new.ingest(events), {"duplicate": len(events.splitlines())})
    expect("the erased user's events", new.ingest(recall("to-erase", "gone") + recall("later", "gone")), {"erased": 2})
    expect(
        "a handle that is taken", new.ingest(event("HandleClaimed", "taken", "cy", handle="NEKO"), 1), {"rejected": 1}
    )
    new.run("ingest - --wait", recall("new", "cy", 5))
    expect(
        "a new event's rows",
        query("SELECT user_id, points FROM weekly_points WHERE user_id IN ('cy', 'gone')"),
        [("cy", 17)],
    )
    new.run("verify")


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder), BigQueryDouble() as bigquery:
        ENVIRONMENT["BQ_SYNC_API_ENDPOINT"] = bigquery.url
        shutil.copytree(RELEASE / "source/examples", folder, dirs_exist_ok=True)
        tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload"], env=ENVIRONMENT)
        expect("the status of the release's example tests", tests.returncode, 0)
        Path("shares.py").write_text(SHARES.format(divisor="event.ways"))
        with Version(RELEASE / "venv").up() as old:
            events, rows, letters = store(old)
        Path("shares.py").write_text(SHARES.format(divisor="max(event.ways, 1)"))
        with Version(sys.prefix).up() as new:
            reopen(new, bigquery, events, rows, letters)
    print(f"upgrade from {RELEASE.name} passed: {len(events.splitlines())} events, {sum(map(len, rows.values()))} rows")


main()
