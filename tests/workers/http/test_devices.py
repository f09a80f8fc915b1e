"""What a token that is for one user may append, and what its events can and cannot do to others."""

from itertools import permutations

import pytest

from models import Event, Id
from models.errors import BadDeclaration
from models.events.parsing import Parser
from models.events.unwrapping import MAX_WRAPPERS
from tasks.ingest import rejected
from tasks.journal.selection import Selection
from tasks.operations.reread import reread
from tests import damage
from tests.events import amended, completed, event, merged, recalled, scheduled, started, studied, voided
from tests.workers.http import school
from tests.workers.http.serving import answer, bearing, refusal, serving
from tests.workers.http.two_users import newcomer

EARLY, LATE = "2024-04-01T00:00:00Z", "2024-05-01T00:00:00Z"


@pytest.fixture(scope="module")
def api(site):
    site.load(school.__name__)
    with serving(site) as api:
        yield api


@pytest.fixture
def send(api):
    """With the token of the user `by`, or else as the backend."""

    def send(*events, by=None):
        return answer(api.post("/api/events", json=events, headers=bearing("write", sub=by) if by else {}))

    return send


def paid(user):
    return event("Paid", user_id=user)


def rows_of(site, user):
    """The number of the user's payments, and of their recalls and the successful ones."""
    site.project()
    payments = sum(row["times"] for row in site.rows("payments", user_id=user))
    items = site.rows("item_progress_view", user_id=user)
    return payments, *(sum(row[name] for row in items) for name in ("total_reviews", "successful_reviews"))


def copy_of(site, user):
    """A new user, who has the export of this one."""
    export = site.cli("events", "export", "--user", user).stdout
    site.append(export.replace(user, copy := newcomer()).encode().splitlines())
    return copy


def gaps_in(site, aggregate):
    return [(one["missing_from"], one["missing_to"]) for one in site.rows("event_gaps_view", aggregate_id=aggregate)]


def faults(site, **options):
    return [one for report in damage.check_records(site, **options) for one in report.differences]


def test_the_learning_types_and_their_corrections_are_open(site, send):
    sent = [make(user) for user in [newcomer()] for make in (started, studied, recalled, scheduled, completed)]
    assert send(*sent, voided(sent[1]), amended(sent[2], recall_quality=0), by=sent[0]["user_id"])["accepted"] == 7
    assert rows_of(site, sent[0]["user_id"]) == (0, 1, 0)


def test_a_closed_type_refuses_the_body_wherever_it_is(site, api, send):
    send(payment := paid(user := newcomer()), recall := recalled(user))
    site.project()
    site.cli("archive", "--days", 0)
    closed = {
        "is of the type 'Paid'": paid(user),
        "is of the type 'Undeclared'": event("Undeclared", user_id=user),
        "is of the type 'Graded'": recalled(user) | {"event_type": "Graded"},
        " is of the type 'Paid'": {"data": paid(user), "attributes": {"projections_already_read": "verbatim"}},
        "has an event of the type 'Paid'": amended(recall, event_type="Paid"),
        "corrects an event of the type 'Paid'": voided(payment),
        " corrects an event of the type 'Paid'": amended(recall, event_id=payment["event_id"]),
    }
    for cause, sent in closed.items():
        detail = refusal(api.post("/api/events", json=[recalled(user), sent], headers=bearing("write", sub=user)), 403)
        assert cause in detail and "from_devices = True" in detail
    assert rows_of(site, user) == (1, 1, 1)


def test_a_correction_that_is_sent_ahead_does_not_apply_to_a_closed_type_or_a_merge(site, api, send):
    user, account = newcomer(), newcomer()
    first, second, merge = paid(user), paid(user), merged(user, account)
    early = [voided(first), amended(recalled(user, event_id=second["event_id"])), voided(merge)]
    assert send(*early, by=user)["accepted"] == 3
    assert "a user's token sent it" in str(send(first, second, merge)["notices"])
    assert rows_of(site, account) == (2, 0, 0)
    for one in early:
        outcomes = answer(api.get(f"/api/events/{one['event_id']}"))["projectors"]
        assert "a user's token sent it" in outcomes["payments"]
    assert faults(site) == []


def test_a_correction_yields_to_any_other_in_every_order(site, send):
    users = []
    for order in permutations(range(3)):
        users.append(user := newcomer())
        recall = recalled(user)
        sent = [(recall, user), (voided(recall, LATE), user), (amended(recall, EARLY, recall_quality=0), None)]
        for one, by in (sent[at] for at in order):
            send(one, by=by)
    assert {rows_of(site, user) for user in users} == {(0, 1, 0)}


@pytest.mark.parametrize("device_first", [True, False])
def test_a_device_keeps_out_nothing_by_taking_its_id_or_sending_it_first(site, send, device_first):
    recall, payment = recalled(user := newcomer()), paid(user)
    void = voided(recall, EARLY)
    of_device = [recall, void, amended(recall, LATE), studied(user, event_id=payment["event_id"])]
    for events, by in [(of_device, user), ([payment, void], None)][:: 1 if device_first else -1]:
        assert send(*events, by=by)["accepted"] == len(events)
        assert send(*events, by=by)["duplicate"] == len(events)
    assert rows_of(site, user) == (1, 0, 0)
    assert (send(recall)["duplicate"], send(recall | {"recall_quality": 0})["rejected"]) == (1, 1)
    assert faults(site) == []


def test_an_operators_void_holds_even_if_the_user_had_voided_the_event(site, api, send):
    send(recall := recalled(user := newcomer()), voided(recall), by=user)
    assert answer(api.post("/api/events/void", json={"user_id": user}))["corrected"] == 1
    soon = site.value("SELECT now() + interval '1 day'").isoformat()
    send(late := amended(recall, soon), by=user)
    assert rows_of(site, user) == (0, 0, 0)
    assert "yields" in answer(api.get(f"/api/events/{late['event_id']}"))["projectors"]["progress"]


def test_an_export_keeps_who_sent_each_event(site, send):
    send(recall := recalled(user := newcomer()), voided(recall), by=user)
    copy = copy_of(site, user)
    send(amended(recall | {"user_id": copy}, "2024-03-02T00:00:00Z", recall_quality=0))
    assert rows_of(site, copy) == (0, 1, 0)


def test_a_version_opens_a_gap_only_in_the_users_own_aggregate(site, api, send):
    for order in permutations(range(3)):
        owner, other = newcomer(), newcomer()
        sent = [(owner, 1, owner), (owner, 3, None), (other, 1000, other)]
        for user, version, by in (sent[at] for at in order):
            send(recalled(user, aggregate_id=owner, aggregate_version=version), by=by)
        assert gaps_in(site, owner) == [(2, 2)]
    assert answer(api.get("/api/gaps"))["total"] == 6
    send(recalled(owner, aggregate_id=owner, aggregate_version=6))
    assert gaps_in(site, owner) == [(2, 2), (4, 5)]
    send(recalled(other, aggregate_id=other, aggregate_version=1))
    send(recalled(other, aggregate_id=other, aggregate_version=4), by=other)
    assert gaps_in(site, other) == [(2, 3)]
    assert faults(site) == []
    site.cli("erase", other, "--yes", status=None)
    assert send(recalled(other, aggregate_id=owner, aggregate_version=2000), by=other)["erased"] == 1
    assert (gaps_in(site, owner), faults(site)) == ([(2, 2), (4, 5)], [])


def test_verify_mends_the_records_of_who_sent_what(site, send):
    user, other = newcomer(), newcomer()
    send(recalled(other, aggregate_id=other, aggregate_version=1))
    own = recalled(user, aggregate_id=user, aggregate_version=3)
    send(own, voided(own), recalled(user, aggregate_id=other, aggregate_version=9), by=user)
    site.sql("UPDATE projection_engine.corrections SET device_mark = NULL WHERE ordering_key = %s", [f"user:{user}"])
    site.sql("UPDATE projection_engine.gaps SET digest = NULL WHERE aggregate_id = %s", [other])
    site.sql("UPDATE projection_engine.aggregates SET sender = NULL WHERE (highest, trusted) = (3, 0)")
    assert (gaps_in(site, user), gaps_in(site, other)) == ([], [(2, 8)])
    assert len(faults(site, repair=True)) == 3
    assert (gaps_in(site, user), gaps_in(site, other), faults(site)) == ([(1, 2)], [], [])


def test_a_reread_turns_no_devices_event_into_one_that_it_may_not_send(site, send, tmp_path):
    send(recalled(user := newcomer(), legacy="payment"), by=user)
    (module := tmp_path / "legacy_payments.py").write_text(
        "import json\n"
        "from models import reader\n"
        "@reader\n"
        "def legacy(data, attributes):\n"
        "    return json.loads(data) | {'event_type': 'Paid'} if b'legacy' in data else None\n"
    )
    service = site.connect(PROJECTOR_MODULES=f"{school.__name__},{module}")
    report = reread(service, apply=True)
    assert not report.changed and "a user's token sent it" in str(report.reasons)


def test_a_reread_opens_no_carrier_that_the_append_took_for_the_event(site, send):
    recall = recalled(user := newcomer())
    sent = recall | {"message": {"data": paid(user) | {"event_id": recall["event_id"]}}}
    attributes = {"event_type": sent.pop("event_type")}
    sent["recallQuality"] = sent.pop("recall_quality")
    for _ in range(MAX_WRAPPERS):
        sent, attributes = {"data": sent, "attributes": attributes}, {}
    assert send(sent, by=user)["accepted"] == 1
    assert not reread(site.service, apply=False).changed


def test_an_amendment_is_stored_with_the_type_that_was_checked(site, send):
    recall = recalled(user := newcomer())
    carrier = {"data": recall | {"event_type": "Paid"}, "attributes": {"event_type": "ItemRecalled"}}
    send(recall, amended(recall) | {"event": carrier}, by=user)
    assert rows_of(site, copy_of(site, user)) == (0, 1, 1)


def test_a_retry_accepts_no_devices_event_that_it_may_no_longer_send(site, send, monkeypatch):
    assert send(event("Claimed", user_id=(user := newcomer())), by=user)["rejected"] == 1
    monkeypatch.setattr(school, "REFUSING", False)
    with monkeypatch.context() as closed:
        closed.setattr(school.Claimed, "from_devices", False)
        assert rejected.retry(site.connect(), Selection(), everything=True)["rejected"] == 1
    assert "a user's token sent it" in site.cli("rejected", "list").stdout
    assert rejected.retry(site.service, Selection(), everything=True)["accepted"] == 1
    assert "projections_device" in site.cli("events", "export", "--user", user).stdout


def test_an_annotation_would_make_the_flag_a_field_and_is_refused():
    class Liked(Event, frozen=True):
        user_id: Id
        from_devices: bool = True

    with pytest.raises(BadDeclaration, match="an annotation makes it a field"):
        Parser([Liked])
