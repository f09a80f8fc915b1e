"""A gap leads to its learner, and to the rejected messages that would have filled it."""

from tasks.operations import sweep
from tests.events import merged, recalled
from tests.tasks.ingest.test_resent import archive, broken
from tests.tasks.journal.test_damage import flip


def version(number, user="ann", aggregate="a"):
    return recalled(user, aggregate_id=aggregate, aggregate_version=number)


def links(site):
    return [(one["missing_from"], one["ordering_key"], one["rejected_ids"]) for one in site.json("gaps")]


def test_a_gap_keeps_its_links_as_it_is_split_merged_archived_and_filled(site):
    second, fifth = version(2), version(5)
    site.append([version(1), broken(second), broken(fifth), broken(version(3, aggregate="b")), version(6)])
    assert links(site) == [(2, "user:ann", [1, 2])]
    assert site.cli("gaps").stdout.endswith("user:ann  1, 2\n")
    site.append([version(4, "bob")])
    site.cli("rejected", "dismiss", 2)
    assert links(site) == [(2, "user:bob", [1]), (5, "user:ann", [2])]
    site.append([merged("bob", "cy"), second])
    archive(site)
    flip(site)
    assert links(site) == [(3, "user:cy", []), (5, "user:ann", [2])]


def test_a_gap_does_not_name_a_user_who_was_erased(site):
    site.append([version(1, "bob"), version(3)])
    site.project()
    site.cli("erase", "ann", "--yes", status=None)
    site.append([version(5)])
    assert links(site) == [(2, None, []), (4, None, [])]


def test_beat_finds_the_learner_of_a_gap_that_an_older_process_stored(site):
    site.append([version(2), *(recalled("cy") for _ in range(1200))])
    archive(site)
    site.append([version(3, "bob", "b")])
    site.append(recalled("cy") for _ in range(1200))
    site.sql("UPDATE projection_engine.gaps SET next_position = NULL")
    site.sql("INSERT INTO projection_engine.gaps (aggregate_id, missing_from, missing_to) VALUES ('c', 1, 1)")
    assert [key for _, key, _ in links(site)] == [None] * 3
    sweep.maintain(site.service)
    assert [key for _, key, _ in links(site)] == ["user:ann", "user:bob", None]
    assert site.value("SELECT count(*) FROM projection_engine.gaps WHERE next_position IS NULL") == 0
