"""A receiver that refuses everything is down. One that refuses a message and takes others makes it a dead letter."""

from itertools import count

import pytest

from models import Refused, Webhook
from tasks.reactions import status
from tests import alarms
from tests.alarms import alarm, happen, outside
from tests.doubles.receiver import SECRET
from tests.readings import reasons
from tests.site import until
from tests.tasks.reactions.test_messages import raising, states
from tests.tasks.reactions.test_senders import sending_by

NO = Refused("no")


@pytest.fixture
def site(site, request):
    alarms.reset()
    alarms.deploy(site, getattr(request, "param", "notify"), first_delay=60)
    return site


def wait(site, rounds=1):
    """As if the time for each retry had come. Each is made by a process that knows nothing of the last."""
    for _ in range(rounds):
        site.sql("UPDATE projection_engine.planned SET retry_at = now() WHERE retry_at IS NOT NULL")
        site.sql("UPDATE projection_engine.reactions SET retry_at = NULL")
        site.react()


def dead(site):
    return sorted(f"{key[5:]} {name}" for key, name in site.sql(_DEAD))


_DEAD = "SELECT ordering_key, event_type FROM projection_engine.dead_letters"


def in_order():
    return sorted(outside.sent, key=lambda one: one.split()[0])


@pytest.mark.parametrize(("users", "names"), [("x", "a"), ("x", "abcdef"), ("xy", "ab"), ("klmnopqrstuvwxyz", "abc")])
def test_with_a_wrong_secret_nothing_is_lost_and_all_goes_in_order_once_it_is_right(site, receiver, users, names):
    outside.check = sending_by(Webhook(receiver.url, SECRET))
    happen(site, alarm("ann"))
    receiver.secret = "whsec_bmV3"
    happen(site, *(alarm(user, name) for name in names for user in users))
    wait(site, 4)
    [finding] = status.report(site.service).findings
    assert "answered 400, and nothing has been taken since; check the secret" in finding.words
    receiver.secret = SECRET
    wait(site)
    assert (in_order(), dead(site)) == (["ann a", *(f"{user} {name}" for user in users for name in names)], [])
    assert reasons(site.service, "ring") == []


@pytest.mark.slow
@pytest.mark.parametrize("users", ["x", "stuvwxyz"])
@pytest.mark.parametrize("refused", [range(3, 15), range(2, 5), range(3)])
def test_an_outage_may_begin_and_end_within_a_round(site, users, refused):
    calls = count()
    outside.check = raising(NO, lambda _: next(calls) in refused)
    happen(site, *(alarm(user, name) for name in "abcdefgh" for user in users))
    for _ in refused:
        wait(site)
    assert (in_order(), dead(site)) == ([f"{user} {name}" for user in users for name in "abcdefgh"], [])


def test_a_worker_with_the_right_secret_does_not_vouch_for_one_with_the_wrong_one(site):
    for user in "xyz":
        outside.check = raising(NO)
        happen(site, alarm(user))
        wait(site)
        outside.check = lambda _: None
        happen(site, alarm(user.upper()))
    assert (len(outside.sent), dead(site)) == (6, [])


@pytest.mark.slow
@pytest.mark.parametrize("bad", ["a", "t", "at", "abcdefgh"])
def test_what_is_refused_among_others_is_a_dead_letter_with_no_further_traffic(site, bad):
    alarms.deploy(site, "notify", first_delay=60, concurrency=1)
    outside.check = raising(NO, lambda one: one.ordering_key[-1] in bad)
    happen(site, alarm("first_"), *(alarm(user) for user in "abcdefghijklmnopqrst"))
    wait(site)
    assert (len(outside.sent), dead(site)) == (21 - len(bad), [f"{user} a" for user in bad])


def test_the_last_of_a_round_is_no_dead_letter_if_the_next_message_is_refused_too(site):
    calls = count()
    outside.check = raising(NO, lambda _: next(calls) > 0)
    happen(site, alarm("x"), alarm("y"))
    happen(site, alarm("z"))
    wait(site, 2)
    assert (len(outside.sent), dead(site)) == (1, [])


def test_a_lone_refusal_waits_until_another_keys_message_is_taken(site):
    outside.check = raising(NO, lambda one: one.body == "bad")
    happen(site, alarm(text="bad"))
    wait(site, 3)
    assert states(site) == {"a": "failing"}
    happen(site, alarm("bo"))
    assert (outside.sent, dead(site), site.json("reactions")[0]["state"]) == (["bo a"], ["ann a"], "running")


def test_with_one_key_its_next_messages_show_that_the_receiver_works(site):
    outside.check = raising(NO, lambda one: one.name in "ab")
    happen(site, *(alarm(name=name) for name in "abcd"))
    wait(site, 3)
    assert (outside.sent, dead(site)) == (["ann c", "ann d"], ["ann a", "ann b"])


def test_a_message_that_expires_is_no_sign_that_the_receiver_works(site, monkeypatch):
    outside.check = raising(NO)
    happen(site, alarm())
    monkeypatch.setattr("tasks.reactions.sending.monotonic", count(step=1e10).__next__)
    happen(site, alarm("bo", ends="2200-01-01T00:00:00Z"))
    assert (states(site), states(site, "bo")) == ({"a": "failing"}, {"a": "expired"})


@pytest.mark.parametrize("site", ["mirror"], indirect=True)
@pytest.mark.parametrize("rows", [1, 30])
def test_a_mirror_that_refuses_everything_loses_nothing(site, rows):
    tried = []
    outside.check = raising(NO, lambda changes: not tried.append(len(changes)))
    happen(site, *(alarm(f"u{number}") for number in range(rows)))
    until(lambda: wait(site) or tried.count(1) >= 3)
    assert len(tried) < 25
    assert reasons(site.service, "Refused, and nothing has been taken since")
    outside.check = lambda _: None
    wait(site)
    assert (sum(map(len, outside.batches)), dead(site)) == (rows, [])


@pytest.mark.slow
@pytest.mark.parametrize("site", ["mirror"], indirect=True)
def test_a_mirrors_bad_rows_are_dead_letters_and_the_rest_are_taken(site):
    outside.check = raising(NO, lambda changes: any(one.row.text for one in changes))
    happen(site, *(alarm(f"u{number}", text="bad" * (number in (3, 11, 12))) for number in range(20)))
    until(lambda: wait(site) or len(dead(site)) == 3)
    assert (sum(map(len, outside.batches)), dead(site)) == (17, ["u11 ", "u12 ", "u3 "])


def test_410_pauses_the_reaction_until_it_is_resumed(site, receiver):
    outside.check, receiver.answer = sending_by(Webhook(receiver.url, SECRET)), lambda _: 410
    happen(site, alarm(), alarm(name="b"))
    happen(site, alarm("bo"))
    wait(site)
    [reason] = reasons(site.service, "ring is paused")
    assert reason.endswith("the receiver answered 410 and wants no more; run `projections resume ring` once it does")
    assert "answered 410" in site.cli("status").output and len(receiver.attempts) == 1
    action = site.json("actions")[0]
    assert (action["who"], action["action"], action["details"]["name"]) == ("the receiver", "pause", "ring")
    receiver.answer = lambda _: 204
    site.cli("resume", "ring")
    site.react()
    assert (in_order(), dead(site)) == (["ann a", "ann b", "bo a"], [])
    site.cli("pause", "ring")
    assert reasons(site.service, "ring") == []


def test_messages_that_fail_together_are_not_retried_together(site):
    outside.check = raising(OSError())
    happen(site, *(alarm(user) for user in "stuvwxyz"))
    delays = site.sql("SELECT extract(epoch FROM retry_at - min(retry_at) OVER ()) FROM projection_engine.planned")
    assert len(set(delays)) == 8 and max(delays)[0] <= 30
