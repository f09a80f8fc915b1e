"""`erase --group` and `export --group`."""

import json

import pytest

from tasks.db.errors import Problem
from tasks.journal import tombstones
from tasks.operations import erasure, group_export, mass_erasure, membership, person_export, removal, sweep
from tests.events import event, merged, recalled
from tests.site import ROOT
from tests.tasks.operations.test_erasure import USER, invalid, renaming, send, traces, unkeyed  # noqa: F401

ERASE, EXPORT = (("erase", "--group", "school:s2", "--yes"), ("export", "--group", "school:s2", "--yes"))


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


def enrolled(user, school="s2", at="2024-03-01T09:00:00Z"):
    return event("StudentEnrolled", at, user_id=user, class_id="c1", school_id=school)


def users(site):
    return [row["user_id"] for row in site.rows("user_progress_view")]


@pytest.fixture
def site(site):
    site.load(ROOT / "examples/school.py", TIMING__COMMAND_GIVE_UP=0.01)
    site.append([enrolled("guest"), merged("guest", USER), enrolled("bo"), enrolled("cy", "s1")])
    site.append(map(recalled, (USER, "bo", "cy")))
    site.project()
    return site


def test_erase_asks_and_then_takes_every_member_with_their_merged_ids(site):
    site.cli("pause", "stats")  # It has no part in who is a member.
    site.append([recalled("cy")])
    assert "school:s2 has 2 members" in site.cli(*ERASE[:-1], input="n\n", status=1).stderr
    assert users(site) == [USER, "bo", "cy"]

    assert site.json(*ERASE) == {"people": 2, "resumed": 0, "events": 6, "rows": 10, "dead_letters": 0, "rejected": 0}

    assert (users(site), traces(site), site.append([recalled("guest"), recalled("bo")]).erased) == (["cy"], set(), 2)
    assert [one["details"] for one in site.json("actions")][:-1] == [{"group": "school:s2", "people": 2}]
    assert site.cli(*ERASE).stdout == "nobody to erase\n"
    assert "no group called 'shool'" in site.cli("erase", "--group", "shool:s2", status=1).stderr
    assert "give one of" in site.cli(*ERASE, "cy", status=2).stderr


def test_many_people_share_the_searches_for_their_other_messages(site, renaming):  # noqa: F811
    site.append([*(enrolled(f"pupil-{number}") for number in range(30)), merged("cy", "di")])
    site.append([merged("cy", USER) | {"occurred_at": "2024-05-01T00:00:00Z"}])
    send(site, *unkeyed(USER), *invalid(USER), *unkeyed("di"), *invalid("di"))
    site.load(ROOT / "examples/school.py", renaming)
    site.cli(
        "events",
        "void",
        site.json("events", "list", "--user", "bo", "--type", "ItemRecalled")[0]["event_id"],
        "--reason",
        f"it was {USER}'s",
        "--yes",
    )
    site.project()

    done = site.json(*ERASE)

    assert (done["people"], done["rejected"], len(site.json("rejected", "list"))) == (32, 5, 5)
    assert (users(site), traces(site)) == (["di"], set())
    site.cli("verify")


@pytest.mark.parametrize("step", ["_claim_strays", "_forget_the_rest"])
def test_a_second_run_or_beat_finishes_after_a_kill(site, monkeypatch, step):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(removal, step, kill)
        site.cli(*ERASE)
    if step == "_claim_strays":
        sweep.maintain(site.service)

    again = site.cli(*ERASE[:-1], "--json")

    assert "has 0 members; the erasure of 2 more has begun" in again.stderr
    assert (json.loads(again.stdout)["resumed"], users(site), traces(site)) == (2, ["cy"], set())


def test_one_member_whose_rows_cannot_be_deleted_holds_up_no_other(site):
    site.sql("CREATE TABLE badges (user_id text REFERENCES user_item_totals); INSERT INTO badges VALUES (%s)", [USER])
    erasure.leave_tombstone(site.service, f"user:{USER}")  # On their own request, earlier.
    said = site.cli(*ERASE, status=1).stdout
    assert "rows of 1 id are left" in said and "badges" in said and f"unfinished: user:{USER}" in said
    assert (tombstones.unfinished(site.service.database), users(site)) == ([f"user:{USER}"], [USER, "cy"])
    assert site.json("actions")[0]["outcome"] == "pending"
    site.sql("DROP TABLE badges")
    assert site.json(*ERASE)["resumed"] == 1


def test_nothing_is_done_while_the_members_may_be_out_of_date(site):
    def refusal():
        said = site.cli(*ERASE, status=1).stderr
        assert said == site.cli(*EXPORT, status=1).stderr
        return said

    site.append([enrolled("bo", "s1", "2024-04-01T00:00:00Z")])
    assert "no worker serves the queue school" in refusal()
    site.cli("pause", "school")
    assert "school is paused" in refusal()
    site.cli("resume", "school")
    site.sql("ALTER TABLE enrolments ADD CONSTRAINT stay CHECK (user_id <> 'bo' OR school_id = 's2')")
    site.project()
    assert "1 parked" in refusal()
    site.sql("ALTER TABLE enrolments DROP CONSTRAINT stay; UPDATE projection_engine.parked SET retry_at = now()")
    site.project()
    site.sql("UPDATE projection_engine.projectors SET rebuild_owed = 'of a test' WHERE name = 'school'")
    assert "needs a rebuild" in refusal()
    assert users(site) == [USER, "bo", "cy"]


def test_nothing_is_done_by_a_rollup_of_members_that_is_not_kept(site):
    (module := site.folder / f"campus_{site.folder.name}.py").write_text(
        f"{(ROOT / 'examples/school.py').read_text()}from models import Rollup\n"
        "seats = Rollup('seats', Enrolment, by=['school_id', 'user_id'], count='number')\n"
        "campuses = Group('campus', seats, by='school_id')\n"
    )
    site.load(module)
    site.sql("ALTER TABLE enrolments DISABLE TRIGGER USER")
    assert "the rollup seats" in site.cli("erase", "--group", "campus:s2", "--yes", status=1).stderr


def test_only_those_who_were_counted_and_are_still_members_are_erased(site):
    counted = membership.current(site.service, "school:s2")
    site.append([enrolled(*move, "2024-04-01T00:00:00Z") for move in (("bo", "s1"), ("cy", "s2"))])
    site.project()
    left, joined = mass_erasure.of_group(site.service, "school:s2", counted)["warnings"]
    assert ("no longer members" in left, "joined after" in joined, users(site)) == (True, True, ["bo", "cy"])


def test_export_asks_and_writes_one_document_with_each_member_s(site):
    assert site.cli(*EXPORT[:-1], input="n\n", status=1).stdout.strip() in ("", "n")
    whole = json.loads(site.cli(*EXPORT).stdout)
    assert [one["details"] for one in site.json("actions")] == [{"group": "school:s2", "people": 2}]
    assert whole == {"group": "school:s2", "people": [site.json("export", USER), site.json("export", "bo")]}
    assert "has no members" in site.cli("export", "--group", "school:s3", status=1).stderr


def test_an_export_to_a_folder_appears_only_when_a_run_has_completed_it(site, monkeypatch):
    site.append([enrolled("../Di"), enrolled("zoe")])
    site.project()
    folder, held_on = site.folder / "s2", person_export.held_on

    def last(*_):
        with pytest.raises(Problem, match="another export is writing"):
            group_export.to_folder(site.service, "school:s2", [], folder)
        kill()

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(person_export, "held_on", lambda service, key: (last if "zoe" in key else held_on)(service, key))
        site.cli(*EXPORT, "--to", folder)
    assert not folder.exists()
    site.cli("erase", "bo", "--yes")

    assert site.json(*EXPORT, "--to", folder) == {"people": 3, "resumed": 2, "folder": str(folder)}

    found = [json.loads(one.read_text())["user_ids"] for one in sorted(folder.iterdir())]
    assert found == [["../Di"], [USER, "guest"], ["zoe"]]
    assert "name a new folder" in site.cli(*EXPORT, "--to", folder, status=1).stderr
