"""Personal fields and columns, and undeclared fields, stay out of BigQuery."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from models.projection.changes import Change
from tasks.bigquery import operations, redactions
from tasks.db.errors import Problem
from tasks.operations.reread import reread
from tasks.projection import checkpoints, outbox
from tests.doubles.bigquery_fixtures import queue, stats
from tests.events import amended, event
from tests.interleaving import WAITING_FOR_A_LOCK
from tests.site import until
from tests.tasks.bigquery.wallets import EMAIL, PERSONAL, PLAIN, deploy, leaks, paid, passes, send, when_due

EXTREMES = """
last = Rollup("last", Wallet, sums={"total": "balance"}, maxima={"address": "email"})
last_log = Export.of(last, "last")
"""
WHOLE_ROW = """
log = Export("wallets", "wallets", [Field("user_id"), Field("all", "JSON")], key=["user_id"], payload=lambda row: {
    "all": dict(row)
})
"""
WITHOUT_THE_FIELD = """
class Paid(Event, frozen=True, tag="paid.v1"):
    user_id: Id
    amount: int = 0

del wallets, log
"""
RENAMED = """
from msgspec import field
from models.events.envelope import Instant

class Tapped(Event, frozen=True, kw_only=True):
    event_id: Id = field(name="ref")
    occurred_at: Instant = field(name="at")
    user_id: Id
"""


def data(bigquery):
    return {row["event_id"]: json.loads(row["data"]) for row in bigquery.view("events_latest")}


def less(sent, *names):
    return {name: value for name, value in sent.items() if name not in names}


def test_no_table_gets_a_personal_field_and_a_new_installation_deletes_nothing(site, bigquery):
    deploy(site, bigquery, PERSONAL, EXTREMES)
    first, second = paid(), paid(event_type="paid.v1")
    site.append([first, second, amended(first, amount=7)])
    site.project()
    site.cli("bq", "backfill", "journal", "wallets", "last")
    assert EMAIL not in str(queue(site))
    when_due(site)
    assert (leaks(bigquery), bigquery.deletes, site.value("SELECT address FROM last")) == (set(), [], EMAIL)
    assert data(bigquery)[first["event_id"]] == less(first, "email") | {"amount": 7}
    assert data(bigquery)[second["event_id"]] == less(second, "email")
    assert [row["total"] for row in bigquery.view("last_latest")] == [12]


def test_an_event_that_no_loaded_class_reads_is_sent_as_its_envelope(site, bigquery):
    site.append([early := paid(event_type="PAID", **{"E-Mail": EMAIL})])
    deploy(site, bigquery, PERSONAL)
    site.append([late := paid(), amended(late, amount=7)])
    site.project()
    passes(site.connect(PROJECTOR_MODULES="", LEARNING_MODELS="true"))
    assert leaks(bigquery) == set()
    assert data(bigquery)[early["event_id"]] == less(early, "amount", "email", "E-Mail")
    assert data(bigquery)[late["event_id"]] == less(late, "amount", "email")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ('log = Export("public.wallets", "w", [Field("email")])', "wallets.email is personal"),
        ('each = Rollup("each", Wallet, by=["email"]); e = Export.of(each, "each")', "email in its key is personal"),
        ('of_view = Export("contacts", "contacts", [Field("email")])', None),
    ],
)
def test_an_export_cannot_name_a_personal_column_and_a_view_cannot_be_queued(site, bigquery, more, words):
    with pytest.raises(Problem, match=words or "contacts has no primary key"):
        send(deploy(site, bigquery, PERSONAL, more), paid())
        operations.backfill(site.service, ["contacts"])
    assert leaks(bigquery) == set()


def test_a_setting_sends_only_declared_fields(site, bigquery):
    deploy(site, bigquery, PERSONAL, BQ_SYNC_DECLARED_FIELDS_ONLY="true")
    declared = paid(lines=[{"sku": "a", "note": "secret"}], note="secret")
    undeclared = event("Viewed", user_id="ann", item_id="secret", aggregate_id="a", page="secret")
    send(site, declared, undeclared)
    assert data(bigquery) == {
        declared["event_id"]: less(declared, "email", "note") | {"lines": [{"sku": "a"}]},
        undeclared["event_id"]: less(undeclared, "item_id", "page"),
    }
    send(site, amended(declared, amount=7) | {"ticket": "secret"}, amended(undeclared))
    assert (leaks(bigquery), leaks(bigquery, "secret"), len(data(bigquery))) == (set(), set(), 4)
    assert data(bigquery)[declared["event_id"]]["amount"] == 7


@pytest.mark.parametrize(("setting", "leaked"), [("", set()), ("false", {"events"})])
def test_undeclared_fields_stay_withheld_until_a_process_says_false(site, bigquery, setting, leaked):
    send(deploy(site, bigquery, PERSONAL), paid())
    send(deploy(site, bigquery, PERSONAL, BQ_SYNC_DECLARED_FIELDS_ONLY="true"), paid())
    site.configure(BQ_SYNC_DECLARED_FIELDS_ONLY=setting)
    send(site, paid(note="secret"))
    assert (leaks(bigquery, "secret"), operations.status(site.service)["redactions"]) == (leaked, [])


def test_copies_that_were_sent_before_the_mark_go_and_the_other_history_stays(site, bigquery):
    site.append([early := paid(event_type="PAID"), other := event("Viewed", user_id="ann")])
    send(deploy(site, bigquery, PLAIN, EXTREMES), first := paid(), target := event("Viewed", user_id="ann"))
    send(site, paid(), amended(target, **less(paid(), "event_id")))
    assert leaks(bigquery) == {"events", "wallets", "last"}
    before = data(bigquery)
    site.append([paid()])
    site.project()  # Its row is queued with the address.

    deploy(site, bigquery, PERSONAL, EXTREMES)
    assert "events" not in bigquery.deletes and operations.status(site.service)["redactions"]
    assert EMAIL not in str(queue(site))
    when_due(site)
    assert (leaks(bigquery), sorted(bigquery.deletes)) == (set(), ["events", "last", "wallets"])
    assert [row["balance"] for row in bigquery.rows["wallets"]] == [5, 15, 20]
    assert data(bigquery).keys() > before.keys() > {early["event_id"], first["event_id"]}
    assert [row["event_id"] for row in bigquery.rows["events"]].count(other["event_id"]) == 1
    assert operations.status(site.service)["redactions"] == []


def test_a_payload_function_does_not_see_a_personal_column_and_its_earlier_rows_go(site, bigquery):
    send(deploy(site, bigquery, PLAIN, WHOLE_ROW), paid(), paid("bob"))
    older = site.connect()
    when_due(deploy(site, bigquery, PERSONAL, WHOLE_ROW))
    site.append([paid()])
    site.project(older)  # It queues the row with the address.
    passes(site.service)
    assert [json.loads(row["all"]) for row in bigquery.rows["wallets"]] == [
        {"user_id": "ann", "balance": 5},
        {"user_id": "bob", "balance": 5},
        {"user_id": "ann", "balance": 10},
    ]
    assert list(stats(site)) == ["completed"]


def test_what_a_worker_with_older_classes_or_of_a_release_sends_goes_too(site, bigquery):
    older = deploy(site, bigquery, PLAIN).connect()
    send(deploy(site, bigquery, PERSONAL), paid())
    site.append([paid()])
    site.project(older)
    passes(older)
    assert leaks(bigquery) == {"events", "wallets"}
    when_due(site)
    assert (leaks(bigquery), len(data(bigquery))) == (set(), 2)

    bigquery.rows["wallets"][0]["email"] = EMAIL
    site.sql("UPDATE projection_engine.bq_tables SET last_sync_at = now() WHERE table_name = 'wallets'")
    when_due(site)
    assert leaks(bigquery) == set()


def test_a_field_that_its_class_no_longer_has_or_does_not_have_yet_is_withheld_until_it_is_unmarked(site, bigquery):
    send(deploy(site, bigquery, PERSONAL), first := paid())
    send(deploy(site, bigquery, PERSONAL, WITHOUT_THE_FIELD), amended(first, amount=7))
    assert (leaks(bigquery), data(bigquery)[first["event_id"]]) == (set(), less(first, "email") | {"amount": 7})
    when_due(deploy(site, bigquery, PERSONAL))
    assert bigquery.deletes == []
    send(deploy(site, bigquery, PLAIN), paid())
    assert leaks(bigquery) == {"events", "wallets"}


def test_a_reread_that_makes_a_field_personal_removes_the_earlier_copies(site, bigquery):
    send(deploy(site, bigquery, PERSONAL), sent := paid(event_type="com.shop.Paid"))
    assert leaks(bigquery) == {"events"}
    site.configure(EVENT_TYPE_PREFIXES="com.shop.")
    reread(site.service, apply=True)
    when_due(site)
    assert (leaks(bigquery), bigquery.deletes, data(bigquery)[sent["event_id"]]["amount"]) == (set(), ["events"], 5)


def test_rows_that_cannot_be_sent_again_keep_their_earlier_copies_and_the_status_says_so(site, bigquery):
    needs_it = WHOLE_ROW.replace("dict(row)", 'row["email"]')
    send(deploy(site, bigquery, PLAIN, needs_it), paid())
    when_due(deploy(site, bigquery, PERSONAL, needs_it))
    assert len(bigquery.view("wallets_latest")) == 1
    [held] = redactions.pending(site.service)
    assert "projections bq retry" in held.cause and not held.by_itself
    operations.retry(deploy(site, bigquery, PERSONAL, WHOLE_ROW).service)
    when_due(site)
    assert (leaks(bigquery), len(bigquery.view("wallets_latest"))) == (set(), 1)


def test_a_row_that_is_being_inserted_as_a_redaction_starts_is_not_lost(site, bigquery):
    send(deploy(site, bigquery, PLAIN, WHOLE_ROW), paid())
    flusher = deploy(site, bigquery, PERSONAL, WHOLE_ROW).connect()
    [table] = site.service.registry.tables
    with ThreadPoolExecutor() as pool, site.service.database.transaction() as tx:
        checkpoints.lock_all(site.service, tx, "wallets")
        outbox.store(site.service, tx, [Change(table, ("bob",), None, table.row("bob"))])
        flush = pool.submit(passes, flusher)
        until(lambda: flush.done() or flusher.database.value(WAITING_FOR_A_LOCK))
    when_due(site)
    assert sorted(row["user_id"] for row in bigquery.view("wallets_latest")) == ["ann", "bob"]


@pytest.mark.parametrize("declared_only", ["false", "true"])
def test_a_class_may_rename_its_envelope(site, bigquery, declared_only):
    deploy(site, bigquery, PERSONAL, RENAMED, BQ_SYNC_DECLARED_FIELDS_ONLY=declared_only)
    send(site, {"event_type": "Tapped", "ref": "a", "at": "2026-03-01T09:00:00Z", "user_id": "ann"})
    [row] = bigquery.view("events_latest")
    assert (row["event_id"], row["occurred_at"][:13], json.loads(row["data"])["ref"]) == ("a", "2026-03-01T09", "a")
