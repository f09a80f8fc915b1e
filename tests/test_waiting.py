"""What a wait says when it fails."""

from threading import Event
from types import SimpleNamespace

import pytest

from tests.waiting import until


def complaint(condition):
    with pytest.raises(AssertionError) as failure:
        until(condition, seconds=0)
    return str(failure.value).splitlines()


def test_it_gives_the_first_value_that_is_true():
    assert until(iter([None, [], "ready", "later"]).__next__) == "ready"


def test_a_failed_wait_shows_the_condition_and_the_value_of_each_part():
    worker, rows = SimpleNamespace(running=True), [{"total": 2}]
    assert complaint(lambda wanted=3: not worker.running or len(rows) == wanted) == [
        "waited 0 s for `not worker.running or len(rows) == wanted`, and a last look gave:",
        "  worker.running = True",
        "  rows = [{'total': 2}]",
        "  wanted = 3",
    ]


def test_a_part_that_cannot_be_evaluated_does_not_hide_the_others():
    rows = []
    assert complaint(lambda: (found := rows) and all(one > 1 for one in found[0]))[1:] == [
        "  (found := rows) = []",
        "  [one > 1 for one in found[0]] = <raises IndexError('list index out of range')>",
    ]


def test_a_long_value_is_cut_in_the_middle():
    log = f"first {'x' * 10_000} last"
    _, seen = complaint(lambda: "ready" in log)
    assert (seen[:14], seen[-5:], len(seen) < 2000) == ("  log = 'first", "last'", True)


def test_any_other_function_is_named():
    assert complaint(Event().is_set) == ["waited 0 s for Event.is_set, which last gave False"]
