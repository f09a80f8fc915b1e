"""History sends no messages, and costs no news its own, however the two are mixed and whenever they are folded."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from models import Message, Notify, Projector, Refused, Row
from models.events.keys import lane_of
from models.events.message import Message as Sent
from models.learning.events import ItemRecalled, ItemStudied
from models.testing import messages
from tasks.ingest import intake
from tasks.projection import history, lanes
from tasks.refold import rebuild_jobs, replay
from tests import alarms
from tests.alarms import alarm, outside
from tests.events import amended, merged, recalled, studied, voided

OLD = "2019-06-01T09:00:00Z"


class Count(Row):
    table = "counts"
    user_id: str
    recalls: int = 0


def declared(**options):
    counting = Projector("counting", **options)

    @counting.on
    def count(event: ItemRecalled, row: Count) -> None:
        outside.broken(event)
        row.recalls += 1

    @counting.on
    def count_in_all(event: ItemStudied, rows: list[Count]) -> None:
        for row in rows:
            row.recalls += 1

    return counting


def notify(name):
    def send(delivery):
        outside.sent.append(f"{name} {delivery.ordering_key.removeprefix('user:')} {delivery.name}".removeprefix("n "))

    return Notify(name, Count, lambda row: [Message(str(number)) for number in range(1, row.recalls + 1)], send)


def deploy(site, *notifies, **options):
    """A notify calls for one message for each recall, named by its number."""
    alarms.reset()
    module = site.folder / f"{site.folder.name}_{len(list(site.folder.glob('*.py')))}.py"
    lines = [f"from {__name__} import declared, notify", f"counting = declared(**{options!r})"]
    module.write_text("\n".join([*lines, *(f"{name} = notify({name!r})" for name in notifies)]))
    site.load(module)
    site.react()


def ago(**time):
    return (datetime.now(UTC) - timedelta(**time)).isoformat()


def new(user="ann"):
    return recalled(user, at=ago())


def old(user="ann"):
    return recalled(user, at=OLD)


def now(correction):
    return correction | {"occurred_at": ago()}


def happen(site, *events):
    site.append(events)
    site.project()
    site.react()
    return sorted(outside.sent)


def written(site, events):
    (file := site.folder / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    return file


def test_an_event_is_history_by_its_age_when_it_arrived_or_because_its_sender_says_so(site):
    deploy(site, "n")
    site.cli("ingest", "--history", written(site, [new("imported")]))
    waited = Sent(json.dumps(recalled("waited", at=ago(days=33))).encode(), None, datetime.fromisoformat(ago(days=5)))
    intake.append(site.service, [waited, Sent(json.dumps(new("marked")).encode(), {"projections_history": "true"})])
    assert happen(site, recalled("late", at=ago(days=29)), recalled("old", at=ago(days=31))) == ["late 1", "waited 1"]
    assert [one["state"] for one in site.json("reactions", "show", "imported")] == ["passed"]
    site.configure(HISTORY_AFTER_DAYS=0.5)
    assert happen(site, recalled("late", at=ago(days=1)), new("old")) == ["late 1", "old 2", "waited 1"]


def test_an_export_is_history_in_any_part_and_by_any_entrance_and_its_mark_is_no_content(site, new_site):
    site.append([new(), new("bo"), new("cy"), unknown := new() | {"event_type": "Unknown"}])
    first, second, third, fourth = site.cli("events", "export").stdout_bytes.splitlines()
    deploy(copy := new_site(), "n")
    (file := copy.folder / "part.jsonl").write_bytes(second)
    copy.cli("ingest", file)
    assert happen(copy, first, json.dumps(json.loads(third), sort_keys=True, indent=1).encode(), fourth) == []
    assert (len(copy.rows("counts")), copy.append([unknown]).duplicate) == (3, 1)
    assert happen(copy, new()) == ["ann 2"]


@pytest.mark.parametrize("options", [{"batch_size": 1}, {}, {"inline": True}, {"time_order": True}], ids=str)
def test_a_batch_that_mixes_history_and_news_sends_what_the_news_calls_for(site, options):
    deploy(site, "n", **options)
    events = [new(), old("bo"), old(), old("cy"), new("di"), old(), new(), new("bo"), old()]
    assert happen(site, *events) == ["ann 1", "ann 4", "bo 2", "di 1"]


def test_what_history_does_to_a_list_of_rows_is_history(site):
    deploy(site, "n")
    assert happen(site, new(), studied(at=OLD), new()) == ["ann 1", "ann 3"]


def test_a_long_mixture_is_exact_and_written_once_and_past_the_limits_history_comes_first(site, monkeypatch):
    deploy(site, "n")
    site.append([kind() for _ in range(20) for kind in (old, new)])
    site.project()
    assert site.value("SELECT count(*) FROM projection_engine.row_states WHERE steps IS NULL") == 1
    assert happen(site) == sorted(f"ann {number}" for number in range(2, 41, 2))
    outside.sent.clear()
    monkeypatch.setattr(history, "MOST_BYTES", 0)
    monkeypatch.setattr(history, "MOST_REFOLDS", 1)
    mixed = [kind(user) for user in ("bo", "cy") for kind in (old, new, old, new, old)]
    assert happen(site, *mixed, now(amended(mixed[5], recall_quality=1))) == ["bo 4", "bo 5", "cy 4", "cy 5"]


def test_the_mark_survives_the_archive_a_reread_and_a_rejection(site):
    deploy(site, "n")
    prefixed = new("bo") | {"event_type": "app.ItemRecalled"}
    early = recalled("cy", at=ago(days=-3))
    site.cli("ingest", "--history", written(site, [new(), prefixed, early]), status=1)
    site.cli("archive", "--days", 0)
    site.configure(EVENT_TYPE_PREFIXES="app.")
    site.cli("events", "reread", "--yes")
    site.sql("UPDATE projection_engine.rejected SET data = %s", [json.dumps(early | {"occurred_at": ago()}).encode()])
    site.cli("rejected", "retry", "--all")
    assert happen(site, new(), new("bo"), new("cy")) == ["ann 2", "bo 2", "cy 2"]


def test_a_parked_keys_retry_tells_its_history_from_its_news(site):
    deploy(site, "n")

    def refuse(_):
        raise Refused("not yet")

    outside.broken = refuse
    assert happen(site, old(), new(), old(), old("bo")) == []
    outside.broken = lambda _: None
    for user in ("ann", "bo"):
        assert replay.replay(site.service, key=f"user:{user}")["ok"]
    assert happen(site) == ["ann 2"]


def test_a_backlog_is_history_to_a_new_reaction_and_news_to_an_earlier_one(site):
    deploy(site, "a")
    site.append([new(), old(), new("bo")])
    deploy(site, "a", "b")
    assert happen(site, new()) == ["a ann 1", "a ann 3", "a bo 1", "b ann 3"]


def test_a_worker_that_does_not_know_the_reaction_tells_history_from_news_too(site):
    deploy(site)
    earlier = site.service
    site.append([new()])
    deploy(site, "n")
    site.append([new(), old()])
    site.project(earlier)
    assert happen(site) == ["ann 2"]


@pytest.mark.parametrize("refold", ["replay", "rebuild", "repair", "old void"])
def test_no_refold_swallows_what_a_merge_that_is_not_applied_calls_for(site, refold):
    deploy(site, "n", batch_size=1)
    happen(site, new(), new("guest"), mistake := new() | {"event_type": "Unknown"})
    site.append([voided(mistake, at=OLD)] * (refold == "old void"))
    site.cli("pause", "counting")
    site.append([now(merged("guest", "ann"))])
    if refold == "replay":
        replay.replay(site.service, key="user:ann")
    elif refold == "rebuild":
        rebuild_jobs.request(site.service, ["counting"])
        site.project()
    elif refold == "repair":
        site.cli("verify", "--repair")
    site.cli("resume", "counting")
    assert happen(site) == ["ann 1", "ann 2", "guest 1"]


def test_a_guests_history_that_was_never_applied_under_their_own_id_is_still_history(site):
    deploy(site, "n", lanes=2)
    lane = lane_of("user:ann", 2)
    guest = next(user for user in "abcdefgh" if lane_of(f"user:{user}", 2) != lane)
    site.append([old(guest), old(guest)])
    lanes.project(site.service, site.service.registry.projector("counting"), lane)
    assert happen(site, now(merged(guest, "ann")), new()) == ["ann 3"]


@pytest.mark.parametrize("move", ["merge", "void", "void with no effect"])
def test_history_under_an_earlier_guests_id_is_no_part_of_a_later_merge(site, move):
    deploy(site, "n", lanes=1)
    happen(
        site, old(), old("guest"), merged("guest", "ann"), left := merged("left", "ann"), idle := merged("ann", "guest")
    )
    last = {"merge": merged("other", "ann"), "void": voided(left), "void with no effect": voided(idle)}[move]
    site.append([old("guest")])
    assert happen(site, now(last), new()) == ["ann 4"]


def test_a_merge_gains_the_earlier_guests_of_its_user_too(site):
    deploy(site, "n", lanes=1)
    happen(site, old(), old("guest"), merged("guest", "bo"))
    happen(site, merged("other", "ann"))
    assert happen(site, now(merged("bo", "ann"))) == ["ann 2"]


def test_an_imported_merge_sends_nothing_and_loses_nothing_that_waits(site):
    deploy(site, "n")
    site.cli("pause", "n")
    happen(site, new("guest"), old(), old("bo"), old("other"))
    happen(site, merged("guest", "cy"), merged("other", "bo"))
    site.cli("resume", "n")
    assert happen(site) == ["cy 1"]


def test_history_keeps_a_timer_that_is_to_come_and_passes_one_that_it_moves_into_the_past(site):
    alarms.reset()
    alarms.deploy(site, "notify")
    happen(site, *(alarm(name=name, rings=ago(days=-1), at=OLD) for name in "ab"))
    assert happen(site, alarm(name="b", rings=ago(days=1), at=OLD)) == []
    assert {one["name"]: one["state"] for one in site.json("reactions", "show", "ann")} == {
        "a": "planned",
        "b": "passed",
    }


def test_a_timer_that_history_sets_again_for_a_time_to_come_is_kept_and_sent_once(site):
    alarms.reset()
    alarms.deploy(site, "notify")
    for rings in (ago(days=1), ago(days=-1), ago(days=-2)):
        happen(site, alarm(rings=rings, at=OLD))
        site.sql("UPDATE projection_engine.planned SET at = now(), due_at = now()")
        site.react()
    assert (outside.sent, [one["state"] for one in site.json("reactions", "show", "ann")]) == (["ann a"], ["sent"])


def test_a_mirror_gets_history(site):
    alarms.reset()
    alarms.deploy(site, "mirror")
    happen(site, alarm(at=OLD, text="old"), alarm("bo", at=OLD), alarm("bo", text="new"))
    assert {one.key[0]: one.row.text for batch in outside.batches for one in batch} == {"ann": "old", "bo": "new"}


def test_the_test_helper_agrees_with_the_service(site):
    deploy(site, "n")
    imported = [old(), old(), old("guest")]
    news = [new(), new("guest"), merge := now(merged("guest", "ann")), new("guest"), new("guest"), now(voided(merge))]
    site.append(imported)
    for event in news:
        happen(site, event)
    expected = messages(site.service.registry.reactions["n"], news, history=imported)
    assert outside.sent == [f"{one.ordering_key[5:]} {one.name}" for one in expected]
    assert outside.sent == ["ann 3", "guest 2", "ann 4", "ann 5", "ann 6", "ann 7", "guest 3"]


def test_a_publish_time_in_year_one_fails_no_append(site):
    sent = Sent(json.dumps(recalled()).encode(), published_at=datetime(1, 1, 1, tzinfo=UTC))
    assert intake.append(site.service, [sent]).accepted == 1
