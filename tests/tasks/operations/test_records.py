"""`verify` checks the engine's own records, and `--repair` mends them and the rows that they have made wrong."""

import pytest

from tasks.journal import gap_audit
from tasks.operations import erasure, sampling, verification
from tests.damage import check_records, erase_blindly, store_blindly
from tests.events import amended, event, from_source, merged, recalled, voided
from tests.interleaving import elsewhere
from tests.readings import notes, scrape

FIRST, SECOND, THIRD = (recalled("ann", aggregate_id="ann", aggregate_version=version) for version in (1, 2, 5))
OF_GUEST, OF_BOB, MERGE = (
    recalled("guest"),
    recalled("bob", aggregate_id="bob", aggregate_version=3),
    merged("guest", "ann"),
)
ENGINE = "SET LOCAL search_path = projection_engine; "
GRADES = """
import msgspec
from models import Event, Id, Projector, Row

grades = Projector("grades")

class Graded(Event, frozen=True):
    user_id: Id = msgspec.field(name="pupil")

class Grades(Row):
    table = "grades"
    user_id: str
    count: int = 0

@grades.on
def count(event: Graded, row: Grades) -> None:
    row.count += 1
"""


@pytest.fixture
def stored(site):
    """Ann has three reviews that count, one of them a guest's, and Bob has one."""
    site.append([FIRST, SECOND, THIRD, OF_GUEST, OF_BOB])
    site.append([voided(SECOND), MERGE])
    site.cli("archive", "--days", 0)
    site.project()
    return site


def reviews(site):
    return dict(site.sql("SELECT user_id, sum(total_reviews) FROM item_progress_view GROUP BY 1"))


def gaps(site):
    return site.sql("SELECT aggregate_id, missing_from, missing_to FROM event_gaps_view ORDER BY 1, 2")


def faults(site):
    return [one["error"] for report in check_records(site) for one in report.differences]


def assert_repaired(site, fault, expected_reviews):
    """No worker runs after the repair."""
    site.project()
    reports = check_records(site, repair=True)
    assert fault in str([one["error"] for report in reports for one in report.differences])
    assert [one.repaired for one in reports] == [one.differing for one in reports]
    assert (reviews(site), faults(site)) == (expected_reviews, []), fault


DAMAGE = {
    "DELETE FROM gaps": "has the gaps [], should have [3-4]",
    "UPDATE gaps SET missing_from = 2 WHERE aggregate_id = 'ann'": "has the gaps [2-4], should have [3-4]",
    "INSERT INTO gaps VALUES ('nobody', 9, 1)": "has the gaps [1-9], should have []",
    "DELETE FROM aggregates": "is 0, should be 5",
    "DELETE FROM archived_ids": "the archived ids differ",
    "INSERT INTO archived_ids VALUES (1, 999)": "segment 999",
    "UPDATE head SET has_aliases = false, archived_through = 0": "has_aliases in the journal's head is too low",
    "UPDATE journal SET refolds = NULL": "is not marked",
    "DELETE FROM corrections": "is not recorded",
    "UPDATE corrections SET target = 1": "is linked to the positions [1], should be [2]",
    "UPDATE corrections SET ordering_key = 'user:bob'": "is recorded wrongly",
    "INSERT INTO corrections VALUES (6, 'user:bob', 'any', 5, '')": "but one is recorded",
    "UPDATE segments SET slot = slot + 1": "another slot",
    "UPDATE segments SET ordering_key = 'user:ann' WHERE ordering_key = 'user:bob'": "it has 1 event of user:bob",
    "UPDATE journal SET ordering_key = 'user:bob' WHERE ordering_key = 'user:guest'": "it has the merge of user:guest",
    "DELETE FROM aliases": "it is recorded as user:guest, should be user:ann",
    "INSERT INTO aliases VALUES ('user:bob', 'user:ann', 1)": "it is recorded as user:ann, should be user:bob",
}


def test_each_damaged_record_is_found_and_mended(stored):
    for statement, fault in DAMAGE.items():
        stored.sql(ENGINE + statement)
        assert_repaired(stored, fault, {"ann": 3, "bob": 1})
        assert gaps(stored) == [("ann", 3, 4), ("bob", 1, 2)]
    assert stored.append([FIRST, OF_GUEST]).duplicate == 2
    assert verification.verify(stored.service).differences == []


def test_what_the_first_release_stored_blindly_comes_out_right(stored):
    for events, fault, expected in [
        ([FIRST, SECOND, OF_BOB], "repeats the one at 1", {"ann": 3, "bob": 1}),
        ([recalled("guest"), OF_GUEST], "2 events of user:ann", {"ann": 4, "bob": 1}),
        ([voided(FIRST), amended(OF_BOB, item_id="dog")], "is not recorded", {"ann": 3, "bob": 1}),
        ([merged("bob", "guest")], "should be user:ann", {"ann": 4}),
        ([voided(MERGE)], "is not recorded", {"ann": 1, "guest": 3}),
    ]:
        store_blindly(stored, *events)
        assert_repaired(stored, fault, expected)
    assert verification.verify(stored.service).differences == []


def test_a_target_that_was_stored_after_its_void_without_a_mark(site):
    site.append([voided(late := recalled("ann")), recalled("ann")])
    site.project()
    store_blindly(site, late)
    site.sql(ENGINE + "UPDATE corrections SET target = 3")
    assert_repaired(site, "position 3 is not marked", {"ann": 1})


def test_a_repeat_with_other_content_is_kept_as_a_dead_letter(stored):
    store_blindly(stored, OF_BOB | {"recall_quality": 0})
    assert_repaired(stored, "repeats", {"ann": 3, "bob": 1})
    assert [one["event_id"] for one in stored.json("dlq", "list")] == [OF_BOB["event_id"]]


@pytest.mark.parametrize("user", ["ann", "guest"])
def test_an_erasure_that_missed_the_archive_and_the_merge_is_finished(stored, user):
    erase_blindly(stored, user)
    assert_repaired(stored, "erased", {"bob": 1})
    assert stored.sql(ENGINE + "SELECT ordering_key FROM segments UNION SELECT ordering_key FROM journal") == [
        ("user:bob",)
    ]


def test_events_that_only_share_an_id_are_no_repeats(site):
    one = recalled("ann")
    cloud = {"specversion": "1.0", "type": "ItemRecalled", "id": one["event_id"], "time": one["occurred_at"]}
    sourced = [cloud | {"source": source, "data": one | {"item_id": source}} for source in "ab"]
    assert site.append([one, one | {"user_id": "guest"}, *sourced, merged("guest", "ann")]).accepted == 5
    assert faults(site) == []


def test_a_class_that_comes_or_goes_makes_no_event_misplaced_or_a_repeat(site):
    (module := site.folder / "grades_by_pupil.py").write_text(GRADES)
    twin = event("Graded", user_id="ann", pupil="ann")
    undeclared = [from_source(source, twin | {"subject": source}) for source in "ab"]
    assert site.append([*undeclared, event("Graded", user_id="teacher", pupil="ann")]).accepted == 3
    site.load(module)
    assert faults(site) == []
    site.append([declared := event("Graded", user_id="teacher", pupil="bob"), amended(declared) | {"user_id": "bob"}])
    site.load()
    assert (site.value("SELECT position FROM projection_engine.head"), faults(site)) == (5, [])


def test_an_erasure_under_way_is_no_fault(stored):
    keys = erasure.leave_tombstone(stored.service, "user:ann")
    assert faults(stored) == []
    erasure.finish(stored.service, keys[0])
    assert faults(stored) == []


def test_a_damaged_segment_is_named_and_nothing_is_concluded_from_its_missing_events(stored):
    stored.sql(ENGINE + "UPDATE segments SET data = 'damaged' WHERE first = 1")
    reports = check_records(stored, repair=True)
    assert [(one.differing, one.repaired) for one in reports] == [(1, 0), (0, 0)]
    assert "of the archive is damaged" in reports[0].differences[0]["error"]


def test_the_versions_that_a_release_erased_are_no_gaps(stored):
    stored.append([recalled("cy", aggregate_id="ann", aggregate_version=3)])
    erase_blindly(stored, "cy")
    assert faults(stored) == []


def test_a_dropped_event_shows_the_gap_before_it_in_an_aggregate_that_a_release_began(site):
    site.append([FIRST, recalled("cy", aggregate_id="ann", aggregate_version=2)])
    site.sql(ENGINE + "UPDATE aggregates SET listed = NULL")
    site.cli("erase", "cy", "--yes")
    site.append([recalled("cy", aggregate_id="ann", aggregate_version=5)])
    assert (gaps(site), faults(site)) == ([("ann", 3, 4)], [])


def test_a_version_that_arrives_during_the_check_is_not_made_a_gap_by_the_repair(stored, monkeypatch):
    stored.sql(ENGINE + "DELETE FROM gaps")
    read_gaps = gap_audit.Received.add_those_with_gaps

    def append_and_archive(received, tx):
        elsewhere(stored.append, [recalled("bob", aggregate_id="ann", aggregate_version=3)])
        elsewhere(stored.cli, "archive", "--days", 0)
        read_gaps(received, tx)

    monkeypatch.setattr(gap_audit.Received, "add_those_with_gaps", append_and_archive)
    check_records(stored, repair=True)
    assert gaps(stored) == [("ann", 4, 4), ("bob", 1, 2)]


def test_the_sample_shows_drift_until_the_command_repairs_it(stored):
    stored.sql(ENGINE + "DELETE FROM gaps WHERE aggregate_id = 'bob'; DELETE FROM corrections")
    for projector in stored.service.registry.with_rows() * 2:
        sampling.verify_sample(stored.service, projector)
    assert notes(stored.service, "the engine's records differ")
    assert scrape(stored.service)["drift_rows", "(journal)"] > 0
    assert "the engine's records differ" in stored.cli("status").stdout

    listed = stored.cli("verify", status=1).stdout
    assert "the journal: the aggregate 'bob' has the gaps [], should have [1-2]\n" in listed
    assert "user:ann: the projections.Voided at position " in listed
    assert "is not recorded" in stored.cli("verify", "--user", "guest", status=1).stdout
    assert stored.cli("verify", "--repair").stdout.endswith("2 differences, 2 repaired\n")
    assert notes(stored.service, "differ") == []


def test_a_reread_that_makes_an_event_a_void_leaves_the_records_right(site):
    undo = event("ReviewUndone", user_id="ann", undone_event_id=FIRST["event_id"])
    site.append([FIRST, undo | {"aggregate_id": "ann", "aggregate_version": 2}, THIRD])
    site.load("examples/undo.py")
    site.cli("events", "reread", "--yes")
    site.project()
    assert (faults(site), reviews(site), gaps(site)) == ([], {"ann": 1}, [("ann", 3, 4)])
