"""Personal fields and columns, and undeclared fields, stay out of BigQuery."""

import json

import pytest

from tasks.bigquery import operations
from tasks.db.errors import Problem
from tests.doubles.bigquery_fixtures import queue, stats
from tests.events import amended, event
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
