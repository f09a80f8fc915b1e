"""Whoever has no token reads only the service's own words. A marker stands wherever others choose the text."""

from contextlib import closing

import psycopg2
import pytest

from tasks.broker import full_disk, troubles
from tasks.broker.troubles import Trouble
from tasks.journal import damage
from tasks.monitoring.open_answer import WITHHELD, only_own_words
from tasks.operations import sampling
from tasks.projection import projector_state
from tasks.projection.background import reported
from tasks.pubsub.extension import record_heartbeat
from tasks.refold import rebuild_jobs
from tests.events import created, event, recalled
from tests.readings import scrape
from tests.workers.http.serving import answer, bearing, client, serving

MODULE = """
from models import *

class MARKClassError(Exception): ...

class Sum(Row):
    table = "sums"
    user_id: str
    total: int = 0

sums = Projector("sums", retry=RetryPolicy(0))

@sums.on
def add(event: ItemRecalled, row: Sum) -> None:
    if event.item_id == "raise":
        raise MARKClassError("MARK-fold")
    row.total += event.recall_quality

def send(_):
    raise RetryAfter(0, "MARK-receiver")

def messages(row):
    raise ValueError("MARK-messages")

totals = Rollup("totals", ItemProgress, by=["item_id"])
mirror = Mirror("mirror", Sum, send)
notify = Notify("notify", Sum, messages, send)
"""
OUTAGE = """
    CREATE FUNCTION away() RETURNS boolean LANGUAGE plpgsql AS $$
    BEGIN RAISE connection_failure USING MESSAGE = 'MARK-outage'; END $$;
    ALTER TABLE projection_engine.calendar RENAME TO kept;
    CREATE VIEW projection_engine.calendar AS SELECT * FROM projection_engine.kept WHERE away()
"""
AT_ONCE = {"TIMING__LOCK_HELD": 0, "TIMING__ERASURE_WAIT": 0.01, "TIMING__WORK_STALLED": 0.001}
SUBSCRIPTION = "projects/p/subscriptions/progress-projection"


def seen(api):
    """All that can be read with no token, and what an operator reads."""
    with client(str(api.base_url), token=None) as anyone:
        health, metrics = anyone.get("/health"), anyone.get("/metrics")
    operators = api.get("/health", headers=bearing("operate"))
    assert (metrics.status_code, health.status_code) == (200, operators.status_code)
    assert "MARK" not in health.text + metrics.text
    public, full = health.json(), operators.json()
    assert public.keys() == full.keys() and public["status"] == full["status"]
    return public, operators.text


def test_no_finding_or_field_quotes_what_others_chose_and_an_operator_gets_it_all(new_site):
    site = new_site(PUBSUB_PROJECT_ID="p", GAP_GRACE_SECONDS=0, **AT_ONCE)
    (module := site.folder / "marked.py").write_text(MODULE)
    site.load(module)
    site.sql("ALTER TABLE sums ADD CHECK (total < 5)")
    site.append([created("MARK-archived")])
    site.cli("archive", "--days", "0")
    kept = recalled("MARK-kept", event_id="MARK-id", aggregate_id="MARK-aggregate", aggregate_version=2)
    site.append([recalled("MARK-erased"), kept, kept | {"recall_quality": 1}])
    site.project()
    site.react()
    site.append([recalled("MARK-row", quality=5), recalled("MARK-raises", "raise")])
    site.append([event("MARK-type.ItemRecalled", user_id="MARK-user"), recalled(session_idMARK="1")])
    site.project()
    site.cli("erase", "MARK-erased", "--yes", status=1)
    site.react()
    site.sql("UPDATE sums SET total = 0 WHERE user_id = 'MARK-kept'")
    site.sql("UPDATE projection_engine.segments SET data = 'MARK'")
    sampling.verify_sample(site.service, site.service.registry.projector("sums"))
    damage.search(site.service)
    rebuild_jobs.request(site.service, ["stats"], "MARK-kept")
    site.cli("pause", "stats")
    with site.service.database.transaction() as tx:
        projector_state.owe_rebuild(tx, site.service.registry.projector("sessions"), projector_state.EVENTS_MOVED)
    site.sql("ALTER TABLE item_progress_view DISABLE TRIGGER USER")
    site.sql("INSERT INTO projection_engine.bq_erasures VALUES ('MARK-erased', now(), 'MARK-bigquery')")
    broker = site.service.broker
    record_heartbeat(site.service, SUBSCRIPTION, "MARK-pubsub")
    full_disk.record(broker, 600, "MARK-disk")
    for name, (task, projector) in {
        "retry": ("retry_parked", "sums"),
        "strict": (troubles.WAITING, "catalog"),
        "bridge": (troubles.WAITING, None),
        "push": ("push", None),
        "unknown": ("sweep", "MARK-projector"),
    }.items():
        troubles.record(broker, name, Trouble(task, projector, f"MARK-{name}: MARK"), 600)
    with pytest.raises(Exception, match="KeyError"), reported(site.service, "prune", "prune", None):
        raise KeyError("MARK-unexpected")

    with (
        serving(site, BQ_SYNC_ENABLED="true", BQ_SYNC_PROJECT_ID="p") as api,
        closing(psycopg2.connect(site.variables["DATABASE_URL"], application_name="MARK-session")) as other,
    ):
        other.cursor().execute("LOCK item_mapping IN SHARE MODE; SELECT FROM projection_engine.head FOR UPDATE")
        other.cursor().execute("SELECT FROM sums FOR UPDATE; SELECT FROM projection_engine.checkpoints FOR UPDATE")
        public, full = seen(api)
        of_api, of_command = api.get("/api/status").text, site.cli("status").stdout

    in_status = "fold row receiver messages type session disk retry strict bridge push unknown projector unexpected"
    for marker in [*(f"MARK-{name}" for name in in_status.split()), "MARKClassError", "session_idMARK"]:
        assert marker in full and marker in of_api and marker in of_command, marker
    assert "MARK-pubsub" in full and "MARK-bigquery" in full
    said = "\n".join([*public["reasons"], *public["notes"]])
    for words in (
        "PostgreSQL's disk is full",
        "sums has 2 parked keys (a fold failed | PostgreSQL refuses a row)",
        "sums cannot retry its parked keys",
        "the reaction mirror is failing",
        "the reaction notify has 2 dead letters",
        "segment 1 of the archive is damaged",
        "the rollup totals may be wrong",
        "stats is being rebuilt",
        "stats is paused",
        "sessions has outdated rows",
        "sums differs from the journal in 1 row",
        "1 event reused an event_id",
        "1 old gap",
        "the publishing of dead letters is stalled",
        "no worker is running",
        "the mirror mirror has yet to delete the rows, but it is failing",
        "BigQuery still has the rows",
        f"the bridge for {SUBSCRIPTION} is not pulling",
        "another session holds the append lock",
        "another session holds a lock on item_mapping in SHARE mode",
        "the task prune failed",
        "1 event of an undeclared type got the notice unhandled_type",
        "1 event of the type ItemRecalled got the notice ignored_field",
    ):
        assert words in said, said
    assert public["projectors"]["sums"]["parked"] == 2 and public["reactions"]["mirror"]["cause"] == WITHHELD


def test_a_service_that_cannot_be_used_is_named_without_its_error_or_address(new_site, nobody):
    site = new_site()
    with serving(site, CELERY_BROKER_URL=f"redis://{nobody}/0", REDIS_URL=f"redis://{nobody}/1") as api:
        public, full = seen(api)
        assert nobody in full and nobody.partition(":")[0] not in str(public)
        assert [one.partition(";")[0] for one in public["reasons"]] == [
            "the cache's Redis is not available",
            "Redis is not available",
        ]
        site.sql(OUTAGE)
        public, full = seen(api)
        assert "MARK-outage" in full and public["reasons"][0].startswith("PostgreSQL is not available;")


def test_any_other_token_gets_the_open_answer_and_breaks_no_probe(site, api):
    troubles.record(site.service.broker, "push", Trouble("push", None, "MARK"), 600)
    assert "MARK" in api.get("/health").text
    for headers in (
        bearing("read write erase"),
        bearing("operate", exp=1),
        bearing("operate", sub="ann"),
        bearing("operate", secret="another secret, which is long enough too"),
        {"Authorization": b"Bearer \xff.."},
    ):
        assert (
            "the task push failed" in (text := str(answer(api.get("/health", headers=headers)))) and "MARK" not in text
        )


def test_a_new_field_is_withheld_until_it_is_listed():
    found = {"status": "healthy", "count": 3, "new": "text", "newer": ["text"], "by_user": {"ann": 1}, "unset": None}
    kept = {"status": "healthy", "count": 3, "new": WITHHELD, "newer": [WITHHELD], "by_user": {}, "unset": None}
    assert only_own_words(found) == kept


def test_publishers_cannot_add_a_series_to_the_metrics(new_site):
    site = new_site()

    def series_after(numbers):
        site.append([event(f"MARK{n}.ItemRecalled", user_id=f"MARK{n}") for n in numbers] * 2 + [b"MARK"])
        site.project()
        return scrape(site.service).keys()

    assert series_after([0]) == series_after(range(1, 50))
    assert "MARK" not in str(series_after([]))
