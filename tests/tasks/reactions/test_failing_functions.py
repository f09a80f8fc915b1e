"""A `messages` function that hangs or crashes on one row costs only that row."""

import threading
from datetime import UTC, datetime

import pytest

from tasks.outbox import calls
from tasks.refold import replay
from tests import alarms
from tests.alarms import alarm, happen, outside
from tests.events import studied
from tests.readings import reasons
from tests.site import until
from tests.timing import SOON_AFTER_THE_TIME_LIMIT


@pytest.fixture
def released():
    yield (event := threading.Event())
    event.set()
    until(lambda: not left_behind())


def left_behind():
    return sum(one.name == "messages of ring" for one in threading.enumerate())


def hanging(site, hang):
    alarms.reset()
    alarms.deploy(site, "notify", time_limit=0.5)
    outside.broken = lambda row: row.text == "bad" and hang()


def spin():
    while True:
        pass


@pytest.mark.parametrize("how", ["waits", "spins"])
def test_the_row_is_a_dead_letter_with_the_cause_in_health_until_it_is_retried(site, released, how):
    hanging(site, released.wait if how == "waits" else spin)
    happen(site, alarm("al"), alarm(text="bad"), alarm("bo"))
    [letter] = site.json("dlq", "list")
    assert (sorted(outside.sent), letter["ordering_key"]) == (["al a", "bo a"], "user:ann")
    assert reasons(
        site.service, "ring has 1 dead letter, as a row failed with Hung: its messages function did not return"
    )
    until(lambda: left_behind() == (how == "waits"))
    outside.broken = lambda _: None
    assert replay.replay(site.service, dead_letter_id=letter["id"])["ok"]
    site.react()
    assert outside.sent[2:] == ["ann a"]


def test_a_change_mends_the_row_and_one_that_keeps_changing_takes_few_threads(site, released, monkeypatch):
    monkeypatch.setattr(calls, "MOST_LEFT_BEHIND", 6)
    hanging(site, released.wait)
    happen(site, alarm(text="bad"))
    happen(site, alarm(text="good"))
    assert (outside.sent, site.json("dlq", "list")) == (["ann a"], [])
    for year in range(2100, 2106):
        happen(site, alarm("bo", text="bad", ends=f"{year}-01-01T00:00:00Z"))
    happen(site, alarm("cy"))
    assert (outside.sent, left_behind()) == (["ann a", "cy a"], 3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["os._exit(1)", "re.match('(a+)+b', 'a' * 99)"])
def test_a_row_that_ends_or_freezes_the_process_is_identified(site, fault):
    (module := site.folder / f"{site.folder.name}.py").write_text(
        "import os, re\nfrom models import *\n"
        f"def messages(row):\n    row.user_id == 'u3' and {fault}\n    return [Message('hi')]\n"
        "fatal = Notify('fatal', UserStreak, messages, lambda one: None, time_limit=2)\n"
    )
    site.load(module, **SOON_AFTER_THE_TIME_LIMIT)
    site.append([studied(f"u{number}", at=datetime.now(UTC).isoformat()) for number in range(6)])
    site.project()
    site.worker()
    site.beat()
    until(lambda: site.json("reactions")[0]["totals"]["sent"] == 5)
    assert site.json("reactions", "show", "u3")[0]["error"] == "Fatal: its messages function ended or froze the process"
