"""`events list`, `show`, `void`, `restore` and `export`; `merge`; `export`; and what `history` says of corrections."""

import json

import pytest

from models import RetryPolicy
from tasks.refold import replay
from tests.events import amended, created, event, merged, recalled, simulated, started, voided
from tests.site import ROOT
from tests.workers.http.serving import answer, serving
from workers.fleet import remote_commands

ANN = [recalled("ann", item, at=f"2024-03-0{day}T09:00:00Z") for day, item in enumerate("aab", 1)]
IDS = [one["event_id"] for one in ANN]


@pytest.fixture
def studied(site):
    site.append([*ANN, recalled("bob", "a"), created("a")])
    site.project()
    return site


def reviews(site):
    site.project()
    return dict(site.sql("SELECT user_id, total_reviews FROM user_progress_view"))


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        (("--user", "ann", "--item", "a"), [1, 2]),
        (("--key", "item:a"), [5]),
        (("--type", "ItemRecalled", "--from-position", 2, "--to-position", 4), [2, 3, 4]),
        (("--since", "2024-03-02", "--until", "2024-03-03T09:00Z"), [2]),
        (("--received-until", "2024-01-01"), []),
        (("--received-since", "2024-01-01", "--limit", 2), [1, 2]),
    ],
)
def test_list_filters(studied, options, positions):
    assert [one["position"] for one in studied.json("events", "list", *options)] == positions


def test_void_and_restore_ask_first_and_outrank_a_clock_that_is_ahead(studied):
    assert "add --from-position 3" in studied.cli("events", "list", "--limit", 2).stderr
    asked = studied.cli("events", "void", "--user", "ann", "--item", "a", input="n", status=1).stderr
    assert "Void 2 events?" in asked and IDS[0] in asked and reviews(studied) == {"ann": 3, "bob": 1}
    ahead = studied.value("SELECT now() + interval '1 day'")
    studied.append([amended(ANN[0], ahead, recall_quality=1)])

    assert (
        studied.json("events", "void", "--user", "ann", "--item", "a", "--reason", "a bug", "--yes")["corrected"] == 2
    )
    assert studied.json("events", "void", *IDS[:2], "--yes")["corrected"] == 0
    assert reviews(studied) == {"ann": 1, "bob": 1}
    for count in (1, 0):
        assert studied.json("events", "restore", IDS[0], "--yes")["corrected"] == count
    assert reviews(studied) == {"ann": 2, "bob": 1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((), "say which"), (("nothing",), "has no event 'nothing'"), (("--since", "2024-03-01T09:00"), "no UTC offset")],
)
def test_void_refuses_what_is_unclear(studied, arguments, words):
    assert words in studied.cli("events", "void", *arguments, "--yes", status=1).stderr


def test_show_and_history_say_what_became_of_an_event(studied, trail):
    trail.deploy(retry=RetryPolicy(0)).break_on(ANN[1])
    studied.append([void := voided(ANN[0])])
    assert studied.json("events", "show", IDS[0])["projectors"]["progress"] == "applied; a correction is waiting"
    studied.project()

    shown = studied.json("events", "show", IDS[0])
    assert (shown["corrected"], [one["event_id"] for one in shown["corrections"]]) == ("voided", [void["event_id"]])
    outcomes = shown["projectors"]["progress"], shown["projectors"]["catalog"]
    assert outcomes == ("skipped: voided", "skipped: it has no fold for the type")
    assert "held: its key is parked" in studied.cli("events", "show", IDS[2]).stdout
    history = studied.cli("history", "ann").stdout
    assert f"voided by {void['event_id']}" in history and "total_reviews 2 -> 3" not in history


def test_a_filtered_history_gives_the_same_steps_as_the_whole(site):
    site.append(simulated(users=1, days=4))
    site.project()

    def history(*options):
        return list(map(json.loads, site.cli("history", "usr_1", "--json", *options).stdout.splitlines()))

    whole = history()
    item, time = (
        next(step["event"]["item_id"] for step in whole[9:] if "item_id" in step["event"]),
        whole[-5]["occurred_at"],
    )
    assert history("--item", item) == [step for step in whole if step["event"].get("item_id") == item]
    assert sorted(history("--since", time) + history("--until", time), key=lambda step: step["position"]) == whole
    assert {change["table"] for step in history("--table", "user_study_days") for change in step["changes"]} == {
        "user_study_days"
    }


def test_merge_says_what_will_move_and_the_old_id_then_answers_for_the_new(studied):
    asked = studied.cli("merge", "ann", "bob", input="y").output
    assert "Move 3 events of 'ann'" in asked
    assert "close a circle" in studied.cli("merge", "bob", "ann", "--yes", status=1).stderr
    assert reviews(studied) == {"bob": 4}

    assert studied.json("show", "ann") == studied.json("show", "bob")
    assert studied.cli("history", "ann").stdout == studied.cli("history", "bob").stdout
    assert replay.replay(studied.service, "user:ann")["ordering_key"] == "user:bob"
    with serving(studied) as api:
        assert answer(api.get("/api/users/ann/progress", params={"min_position": 7}))["user_id"] == "bob"
    assert studied.append(ANN).duplicate == 3
    assert studied.json("events", "reread", "--yes")["changed"] == {}


@pytest.mark.slow
def test_the_same_as_celery_tasks(studied):
    studied.worker("maintenance", concurrency=1)
    studied.cli("status")
    with serving(studied):
        assert remote_commands.run_one("events_void", user_id="ann", until="2024-03-03", reason="r")["corrected"] == 2
        assert remote_commands.run_one("events_restore", event_ids=IDS[:1])["corrected"] == 1
        assert remote_commands.run_one("merge", user_id="ann", into_user_id="bob")["done"]
    assert reviews(studied) == {"bob": 3}


def test_a_full_export_gives_the_same_tables_erased_users_and_discards(studied, trail, new_site):
    studied.append([recalled("gone"), voided(ANN[0]), merged("bob", "ann"), amended(ANN[1], recall_quality=1)])
    old = recalled("old", time_zone="Asia/Tokyo", at="2024-03-01T20:00:00Z")  # The first release ignored the zone.
    studied.sql(
        "UPDATE projection_engine.journal SET data = %s WHERE position = %s",
        [json.dumps(old, indent=1).encode(), studied.append([old]).position],
    )
    studied.sql("INSERT INTO projection_engine.discards VALUES ('trail', 'user:ann', 3)")
    studied.cli("erase", "gone", "--yes")
    studied.project()
    studied.cli("verify", "--repair")
    (file := studied.folder / "all.jsonl").write_bytes(studied.cli("events", "export").stdout_bytes)

    copy = new_site()
    copy.load(studied.variables["PROJECTOR_MODULES"])
    copy.cli("ingest", file)
    copy.project()
    assert copy.tables() == studied.tables() and IDS[2] not in trail.applied()["ann"]
    assert copy.append([recalled("gone")]).erased == 1


def test_an_anonymised_export_keeps_the_numbers_and_no_id_or_text(site, new_site):
    review = recalled("SECRET guest", "SECRET", note="SECRET", aggregate_id="SECRET", timezone="Asia/Tokyo")
    sent = [
        review,
        recalled("SECRET", "SECRET"),
        created("SECRET", "SECRET", tags=["SECRET"]),
        started("SECRET", session_type="SECRET"),
    ]
    sent += [
        event("Other", user_id="SECRET", x="SECRET"),
        amended(review, recall_quality=0),
        merged("SECRET guest", "SECRET"),
    ]
    sent += [other := created("SECRET 2"), voided(other, item_id=None, ordering_key="item:SECRET 2")]
    site.append([*sent, recalled("SECRET", event_id="SECRET")])
    site.cli("events", "void", "SECRET", "--reason", "SECRET", "--yes")
    (file := site.folder / "all.jsonl").write_bytes(site.cli("events", "export", "--anonymise").stdout_bytes)

    (copy := new_site()).cli("ingest", file)
    copy.project()
    assert len(copy.rows("item_mapping")) == 1
    assert b"SECRET" not in file.read_bytes() and b"Asia/Tokyo" in file.read_bytes()
    assert copy.sql(
        "SELECT total_reviews, successful_reviews FROM item_progress_view JOIN item_mapping USING (item_id)"
    ) == [(2, 1)]


def test_the_rollups_of_an_anonymised_copy_have_the_same_groups_and_figures(site, new_site):
    categories = {"cat": "SECRET pets", "dog": "SECRET pets", "rice": "SECRET food", "odd": None}
    sent = [created(item, category=category) for item, category in categories.items()]
    sent += [recalled("ann", item) for item in ["cat"] * 60 + ["dog"] * 41 + ["rice", "odd"]]
    sent += [recalled("bo", "rice"), recalled("bo", "dog"), amended(sent[1], category="SECRET food")]
    site.load(module := ROOT / "examples/categories.py")
    site.append(sent)
    (file := site.folder / "all.jsonl").write_bytes(site.cli("events", "export", "--anonymise").stdout_bytes)
    (copy := new_site()).load(module)
    copy.cli("ingest", file)
    by_category = "SELECT count(*), sum(items), sum(recalls), category = '' FROM category_recalls GROUP BY category"
    for one in (site, copy):
        one.project()
        one.derive()
        assert sorted(one.sql(by_category)) == [(1, 1, 1, True), (1, 1, 60, False), (2, 4, 44, False)]
    assert b"SECRET" not in file.read_bytes()


def test_an_anonymised_export_says_what_the_copy_will_reject(site):
    site.load("tests.models.events.test_anonymous")
    site.append([event("Placed", user_id="ann", link="https://a")])
    done = site.cli("events", "export", "--anonymise", status=1)
    assert "1 event of the type 'Placed': rejected by `ingest`, since link is no address" in done.stderr


def test_a_person_s_export_has_all_their_ids_and_nobody_else(studied):
    studied.append(
        [recalled("guest"), recalled("guest", quality=9), ANN[0] | {"recall_quality": 0}, merged("guest", "ann")]
    )
    studied.project()
    held = studied.json("export", "guest")
    assert (held["user_ids"], len(held["dead_letters"]), len(held["rejected"])) == (["ann", "guest"], 1, 1)
    assert [one["event_type"] for one in held["events"]].count("ItemRecalled") == 4
    assert len(held["rows"]["item_progress_view"]) == 3 and "bob" not in json.dumps(held)
    assert "holds nothing" in studied.cli("export", "nobody", status=1).stderr
