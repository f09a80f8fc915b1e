"""`events redact` removes a field from BigQuery's earlier copies too."""

import json

import pytest

from tasks.bigquery import backfill, operations, redacting, redactions
from tasks.bigquery.extension import BigQuerySync
from tasks.operations.erasure import erase
from tests.doubles.bigquery_fixtures import one_pass, queue
from tests.events import amended, event, merged
from tests.readings import notes
from tests.tasks.bigquery.wallets import EMAIL, PLAIN, deploy, leaks, module, paid, passes, send, when_due

BUILT_ON_IT = """
class Contact(Row):
    table = "contacts_made"
    user_id: str
    address: str | None = None

@derived
def contacts(wallet: Wallet) -> Iterator[Contact]:
    yield Contact(wallet.user_id, wallet.email)

domains = Rollup("domains", Contact, by=["address"])
contacts_log, domains_log = Export.of(Contact, "contacts"), Export.of(domains, "domains")
"""
OTHER = "bob@example.com"


@pytest.fixture
def wallets(site, bigquery):
    return deploy(site, bigquery, PLAIN)


def redact(site, sent, field="email"):
    return site.cli("events", "redact", sent["event_id"], "--field", field, "--yes", status=1)


def pending(site):
    return " ".join(operations.status(site.service)["redactions"])


def balances(bigquery, user):
    return [row.get("balance") for row in bigquery.rows["wallets"] if row["user_id"] == user]


def test_the_field_leaves_every_table_once_the_rows_are_recomputed(site, bigquery):
    send(deploy(site, bigquery, PLAIN, BUILT_ON_IT), sent := paid("guest"), paid("bob", email=OTHER))
    send(site, merged("guest", "ann"), paid("bob", email=OTHER))
    site.append([paid(email=None)])
    site.project()
    assert leaks(bigquery) == {"events", "wallets", "contacts", "domains"}
    assert EMAIL in str(queue(site, table_name="wallets"))

    site.cli("pause", "wallets")
    assert "BigQuery" in redact(site, sent).output
    assert EMAIL not in str(queue(site, table_name="wallets"))
    when_due(site)
    assert "events" not in leaks(bigquery) and "wallets has yet to recompute" in pending(site)
    site.cli("resume", "wallets")
    site.project()
    when_due(site)
    assert leaks(bigquery) == {"contacts", "domains"} and "contacts_made has yet to recompute" in pending(site)
    site.derive()
    when_due(site)
    assert (leaks(bigquery), pending(site), EMAIL in str(queue(site))) == (set(), "", False)
    assert [balances(bigquery, user) for user in ("guest", "ann", "bob")] == [[], [10], [5, 10]]
    assert [row["address"] for row in bigquery.view("domains_latest")] == [OTHER]
    copies = [row for row in bigquery.rows["events"] if row["event_id"] == sent["event_id"]]
    assert [(row["user_id"], json.loads(row["data"])["amount"]) for row in copies] == [("ann", 5)]


def test_an_amendment_s_text_leaves_the_events_and_users_that_it_once_applied_to(wallets, bigquery):
    own, other = paid("guest", email=None), paid(email=None, amount=1)
    other["event_id"] = own["event_id"]
    send(wallets, own, other, fix := amended(own, email=EMAIL), merged("guest", "ann"))
    wallets.cli("unmerge", "guest", "--yes")
    send(wallets)
    assert {row["user_id"] for row in bigquery.rows["wallets"] if EMAIL in str(row)} == {"ann", "guest"}
    redact(wallets, fix)
    wallets.project()
    when_due(wallets)
    assert (leaks(bigquery), balances(bigquery, "guest"), balances(bigquery, "ann")) == (set(), [5], [1])
    shown = [row["user_id"] for row in bigquery.view("events_latest") if row["event_id"] == own["event_id"]]
    assert sorted(shown) == ["ann", "guest"]


def test_redactions_share_a_delete_and_only_older_rows_in_the_streaming_buffer_hold_it_up(wallets, bigquery):
    def buffer_from_now():
        bigquery.buffered_after = wallets.value("SELECT projection_engine.bq_stamp()")

    sent = [event("Viewed", user_id="ann", token=f"secret {number}") for number in range(3)]
    send(wallets, *sent[:2])
    buffer_from_now()
    send(wallets, sent[2])
    for one in sent:
        redact(wallets, one, "token")
        passes(wallets.service)
    assert "secret" not in str(bigquery.view("events_latest")) and not bigquery.deletes
    when_due(wallets)
    assert [leaks(bigquery, one["token"]) for one in sent] == [set(), set(), {"events"}]
    assert "streamed in the last half hour" in pending(wallets)
    assert notes(wallets.service, "redaction") == [pending(wallets)]
    assert operations.status(wallets.service)["erasures"]["pending"] == 0

    send(wallets, *(later := [paid(), paid("bob")]))
    buffer_from_now()
    for one in later:
        redact(wallets, one)
        send(wallets)
    send(wallets, paid(email=None))
    bigquery.deletes.clear()
    when_due(wallets)
    assert (leaks(bigquery), leaks(bigquery, "secret"), pending(wallets)) == (set(), set(), "")
    assert (sorted(bigquery.deletes), balances(bigquery, "ann")) == (["events", "wallets"], [5, 10])


def test_it_outlasts_the_sync_being_off_a_crash_and_a_refusal(site, bigquery, monkeypatch):
    more = BUILT_ON_IT.replace('"domains", Contact', '"domains", Wallet').replace('["address"]', '["email"]')
    send(deploy(site, bigquery, PLAIN, more), sent := paid(), *(paid(f"u{n}", email=f"u{n}@x") for n in range(4)))
    site.configure(BQ_SYNC_ENABLED="false")
    assert "the sync is off" in redact(site, sent).output
    site.project()
    site.derive()
    site.configure(BQ_SYNC_ENABLED="true")
    monkeypatch.setattr(backfill, "ROWS_AT_ONCE", 1)
    monkeypatch.setattr(redacting, "PAGES_A_PASS", 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(redacting, "_resend", lambda *_: 1 / 0)
        one_pass(site.service)
    bigquery.refuses_deletes["wallets"] = "denied"
    when_due(site)
    assert leaks(bigquery) == {"wallets"} and "wallets is denied" in site.cli("bq", "status").stdout
    assert [one.verdict for one in site.service.extension(BigQuerySync).report(site.service).findings] == ["degraded"]
    bigquery.refuses_deletes.clear()
    site.cli("bq", "flush")
    assert (leaks(bigquery), pending(site), len(bigquery.rows["domains"])) == (set(), "", 4)


def test_an_erasure_at_the_same_time_is_complete_only_when_the_redaction_no_longer_names_the_user(wallets, bigquery):
    send(wallets, sent := paid(), paid("bob", email=OTHER))
    redact(wallets, sent)
    assert "a redaction" in str(erase(wallets.service, "user:ann")["pending"])
    wallets.project()
    when_due(wallets)
    wallets.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    passes(wallets.service)
    assert "pending" not in erase(wallets.service, "user:ann")
    assert (leaks(bigquery, "ann"), leaks(bigquery, OTHER)) == (set(), {"events", "wallets"})


def test_an_error_that_quotes_the_field_goes_at_once(wallets, bigquery):
    for table, name in (("events", "data"), ("wallets", "email")):
        next(one for one in bigquery.tables[table]["schema"]["fields"] if one["name"] == name)["type"] = "INT64"
    send(wallets, sent := paid())
    assert all(EMAIL in row["last_error"] for row in queue(wallets))
    redact(wallets, sent)
    assert EMAIL not in str([queue(wallets), wallets.rows("projection_engine.bq_tables")])


def test_a_table_without_a_key_is_left_to_the_operator(site, bigquery):
    send(deploy(site, bigquery, PLAIN, 'log = Export("wallets", "wallets", [Field("email")])'), sent := paid())
    redact(site, sent)
    site.project()
    when_due(site)
    assert leaks(bigquery) == {"wallets"} and redactions.BY_HAND in pending(site)
    site.cli("bq", "clear-failed", "--all")
    assert pending(site) == ""


def test_an_export_that_only_the_workers_declare_is_redacted_too(wallets, bigquery):
    send(wallets, sent := paid())
    workers = wallets.connect()
    wallets.configure(PROJECTOR_MODULES=module(wallets, PLAIN, "del log"))
    redact(wallets, sent)
    when_due(wallets)
    assert "no export is declared for wallets" in pending(wallets)
    passes(workers)
    wallets.sql("UPDATE projection_engine.bq_redactions SET due_at = now()")
    passes(workers)
    assert (leaks(bigquery), pending(wallets), balances(bigquery, "ann")) == (set(), "", [5])
