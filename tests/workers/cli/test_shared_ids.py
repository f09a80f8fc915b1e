"""Commands and routes that take an `event_id` which several events have, and exports of such events."""

import json

import pytest

from tasks.db.errors import Problem
from tasks.refold import replay
from tests.events import amended, created, event, from_source, merged, recalled, voided
from tests.workers.http.serving import answer, refusal, serving

SOURCED = [from_source(f"/SECRET-{item}", recalled("ann", item, event_id="1")) for item in ("cat", "dog")]


@pytest.fixture
def shared(site):
    """Ann has two events "1", at the first positions. Hers and Bob's are archived."""
    site.append([*SOURCED, recalled("bob", event_id="1")])
    site.cli("archive", "--days", 0)
    site.append([created(event_id="1")])
    site.project()
    return site


def reviews(site):
    site.project()
    return site.sql("SELECT user_id, item_id, total_reviews, successful_reviews FROM item_progress_view ORDER BY 1, 2")


def copy_of(site, new_site, *options):
    (file := site.folder / "export.jsonl").write_text(exported := site.cli("events", "export", *options).stdout)
    (copy := new_site()).cli("ingest", file)
    return copy, exported


def test_a_bare_id_that_several_keys_have_is_refused_with_the_keys(shared):
    for command in (["show"], ["void", "--yes"], ["restore", "--yes"]):
        said = shared.cli("events", *command, "1", status=1).stderr
        assert "'item:cat', 'user:ann', 'user:bob'; choose one with --user or --key" in said
    with pytest.raises(Problem, match="several keys"):
        replay.replay(shared.service, event_id="1")
    assert replay.replay(shared.service, "user:bob", "1")["ordering_key"] == "user:bob"
    assert shared.json("events", "void", "1", "--user", "bob", "--yes")["corrected"] == 1
    assert [row[0] for row in reviews(shared)] == ["ann", "ann"]
    assert "no event '1' of the user 'cy'" in shared.cli("events", "void", "1", "--user", "cy", status=1).stderr


def test_show_chooses_by_key_or_position(shared):
    assert shared.json("events", "show", "1", "--key", "item:cat")["position"] == 4
    assert "positions 1, 2; choose" in shared.cli("events", "show", "1", "--user", "ann", status=1).stderr
    assert "dog" in shared.json("events", "show", "1", "--position", 2)["plain"]
    for options in (["2", "--position", 2], ["1", "--position", 2, "--user", "bob"]):
        assert "at position 2" in shared.cli("events", "show", *options, status=1).stderr


def test_a_correction_that_would_reach_an_event_which_was_not_chosen_is_refused(shared):
    said = shared.cli("events", "void", "--user", "ann", "--item", "cat", "--yes", status=1).stderr
    assert "position 2" in said and len(reviews(shared)) == 3
    assert shared.json("events", "void", "1", "--user", "ann", "--yes")["corrected"] == 2
    assert "cannot be restored" in shared.cli("events", "restore", "1", "--user", "ann", "--yes", status=1).stderr


def test_only_a_few_of_many_keys_are_read(site):
    site.append([recalled(f"user {number}", event_id="1") for number in range(300)])
    said = site.cli("events", "show", "1", status=1).stderr
    assert said.count("user:") == 10 and "and more" in said


def test_the_routes_choose_by_key(shared):
    with serving(shared) as api:
        for path in ("/api/events/1?", "/api/wait?event_id=1&"):
            assert "several keys" in refusal(api.get(path), 409)
            assert answer(api.get(f"{path}user_id=bob"))["position"] == 3
            assert answer(api.get(f"{path}ordering_key=item:cat"))["position"] == 4
        assert answer(api.get("/api/events/1?position=1"))["ordering_key"] == "user:ann"
        assert answer(api.get("/api/wait?event_id=1&user_id=ann"))["position"] == 2
        assert "several keys" in refusal(api.post("/api/events/void", json={"event_ids": ["1"]}), 409)


@pytest.mark.parametrize("options", [["--type", "ItemRecalled"], ["--item", "cat"], ["--until", "2024-03-02"]])
def test_a_filtered_export_has_the_corrections_and_merges_of_its_events(site, new_site, options):
    sent = [recalled(user) for user in ("guest", "guest", "guest", "tablet", "unmerged")]
    merges = [merged("guest", "tablet"), merged("tablet", "ann"), merged("unmerged", "ann")]
    site.append([*sent, *merges[:2], voided(sent[0], user_id="ann"), amended(sent[1], recall_quality=0), merges[2]])
    site.append([voided(merges[2]), event("Other", "2024-05-01T00:00:00Z", user_id="stranger")])
    copy, exported = copy_of(site, new_site, *options)
    assert reviews(copy) == reviews(site) == [("ann", "cat", 3, 2), ("unmerged", "cat", 1, 1)]
    assert "stranger" not in exported


@pytest.mark.parametrize("options", [[], ["--anonymise"]])
def test_an_export_keeps_sources_apart_and_voids_with_their_guest(site, new_site, options):
    site.append([*SOURCED, recalled("guest", event_id="wrong"), merged("guest", "ann")])
    site.cli("events", "void", "wrong", "--yes")
    copy, exported = copy_of(site, new_site, *options)
    assert ("SECRET" in exported) != bool(options)
    copy.cli("unmerge", json.loads(exported.splitlines()[0])["user_id"], "--yes")
    assert [row[2] for row in reviews(copy)] == [1, 1]


def test_a_person_s_export_names_nobody_else(site):
    site.append([recalled("guest", event_id="1"), recalled("annika", event_id="1"), merged("guest", "annika")])
    site.append([json.dumps([recalled("guest"), recalled("annika")]).encode()])
    site.cli("unmerge", "guest", "--yes")
    site.project()
    for user, other in (("guest", "annika"), ("annika", "guest")):
        held = site.json("export", user)
        assert other not in json.dumps(held) and len(held["rejected"]) == 1
        assert [one["event_id"] for one in held["events"]].count("1") == 1
