"""A row that the app's foreign key or trigger keeps from changing costs only its key, until the hold is gone."""

import pytest

from tasks.db.errors import Problem
from tasks.refold import rebuild_jobs, replay
from tests.events import amended, merged, recalled, voided
from tests.readings import notes, reasons

_TRIGGER = """
    CREATE TABLE badges AS SELECT 'ann' AS user_id;
    CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF OLD.user_id IN (SELECT user_id FROM badges) THEN {}; END IF;
        RETURN coalesce(NEW, OLD);
    END $$;
    CREATE TRIGGER guard BEFORE {} ON trail FOR EACH ROW EXECUTE FUNCTION guard()
"""
_KEY = "CREATE TABLE badges (user_id text REFERENCES trail {}); INSERT INTO badges VALUES ('ann')"
_RAISE = "RAISE '% has badges', OLD.user_id"
HOLDS = {
    "foreign key": (_KEY.format(""), "badges_user_id_fkey"),
    "deferred": (_KEY.format("DEFERRABLE INITIALLY DEFERRED"), "badges_user_id_fkey"),
    "trigger": (_TRIGGER.format(f"{_RAISE} USING ERRCODE = 'insufficient_privilege'", "DELETE"), "has badges"),
    "silent trigger": (_TRIGGER.format("RETURN NULL", "DELETE"), "a row of trail was not deleted"),
}


def release(site, trail):
    site.sql("DELETE FROM badges")
    [letter] = trail.letters()
    assert replay.replay(site.service, dead_letter_id=letter["id"])["ok"]
    assert (trail.parked(), reasons(site.service, "trail has"), site.json("verify")["differing"]) == ({}, [], 0)


@pytest.mark.parametrize(
    ("hold", "merging", "inline"),
    [
        *((hold, False, False) for hold in HOLDS),
        ("foreign key", True, False),
        ("deferred", True, True),
        ("foreign key", False, True),
    ],
)
def test_a_correction_that_removes_a_held_row_parks_only_its_key(site, trail, hold, merging, inline):
    trail.deploy(**{"inline": True, "strict": False} if inline else {"lanes": 1})
    site.take_over()
    site.append([first := recalled("ann")])
    site.project()
    site.sql(HOLDS[hold][0])
    correction, other = merged("ann", "cy") if merging else voided(first), recalled("bob")
    assert not site.append([correction, other]).rejections
    trail.exhaust_retries()

    assert (trail.applied()["bob"], list(trail.parked())) == ([other["event_id"]], ["user:ann"])
    [letter], [reason] = trail.letters(), reasons(site.service, "trail has")
    assert letter["event_id"] == correction["event_id"]
    assert HOLDS[hold][1] in reason and HOLDS[hold][1] in site.cli("status").stdout
    with pytest.raises(Problem, match="discarding it would not help"):
        replay.discard(site.service, letter["id"])
    release(site, trail)
    assert "ann" not in trail.applied()


def test_the_correction_is_blamed_and_not_the_events_around_it(site, trail):
    site.append(events := [recalled() for _ in range(4)])
    site.project()
    site.sql(_TRIGGER.format(f"IF NEW.event_ids @> OLD.event_ids THEN RETURN NEW; END IF; {_RAISE}", "UPDATE"))
    site.append([before := recalled(), change := amended(events[3], event_type="ItemStudied"), after := recalled()])
    trail.exhaust_retries()
    assert [letter["event_id"] for letter in trail.letters()] == [change["event_id"]]
    assert trail.applied()["ann"] == [one["event_id"] for one in (*events, before)]
    release(site, trail)
    assert trail.applied()["ann"] == [one["event_id"] for one in (*events[:3], before, after)]


@pytest.mark.parametrize("command", ["rebuild", "repair"])
def test_a_held_row_that_no_event_explains_stops_no_repair(site, trail, command):
    site.append([other := recalled("bob")])
    site.project()
    site.sql(f"UPDATE trail SET event_ids = '{{}}'; INSERT INTO trail VALUES ('ann', '{{}}', ''); {_KEY.format('')}")
    if command == "rebuild":
        rebuild_jobs.request(site.service, ["trail"])
    else:
        assert "badges_user_id_fkey" in site.cli("verify", "trail", "--repair", status=1).stdout
    trail.exhaust_retries()
    assert trail.applied() == {"ann": [], "bob": [other["event_id"]]}
    assert "badges_user_id_fkey" in reasons(site.service, "trail has")[0]
    release(site, trail)
    assert list(trail.applied()) == ["bob"]


def test_a_strict_rule_rejects_a_void_of_a_held_row_and_takes_the_rest(site, trail):
    trail.deploy(inline=True, strict=True)
    site.take_over()
    site.append([first := recalled("ann")])
    site.sql(_KEY.format(""))
    receipt = site.append([voided(first), recalled("bob")])
    assert receipt.accepted == 1 and "badges_user_id_fkey" in receipt.rejections[0].reason


def test_a_repair_that_a_trigger_skips_does_not_count(site, trail):
    site.append([recalled("ann"), recalled("bob")])
    site.project()
    site.sql("UPDATE trail SET event_ids = '{}'")
    site.sql(_TRIGGER.format("RETURN NULL", "UPDATE"))
    *lines, total = site.cli("verify", "trail", "--repair", status=1).stdout.splitlines()
    assert total == "2 differences, 1 repaired" and notes(site.service, "trail differs")
    assert [line.split(":")[0] for line in lines if "not repaired" in line] == ["trail (user_id=ann)"]
