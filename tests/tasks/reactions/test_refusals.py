"""A receiver that refuses everything is down. One that refuses a message and takes others makes it a dead letter."""

from itertools import count
from string import ascii_lowercase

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
        site.sql("UPDATE projection_engine.sinks SET retry_at = now()")
        site.react()


def dead(site):
    return sorted(f"{key[5:]} {name}" for key, name in site.sql(_DEAD))


_DEAD = "SELECT ordering_key, event_type FROM projection_engine.dead_letters"


def in_order():
    return sorted(outside.sent, key=lambda one: one.split()[0])


@pytest.mark.parametrize(("users", "names"), [("x", "a"), ("x", "abcdef"), ("xy", "ab"), ("pqrstuvwxy", "ab")])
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
@pytest.mark.parametrize("refused", [range(3, 15), range(2, 5), range(3), range(4)])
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


def test_what_is_refused_before_another_is_taken_is_a_dead_letter_with_no_further_traffic(site):
    alarms.deploy(site, "notify", first_delay=60, concurrency=1)
    tried = []  # The first and the last of the burst are good.
    outside.check = raising(NO, lambda one: not tried.append(one.id) and one.id in tried[1:4])
    happen(site, *(alarm(user) for user in "abcde"))
    assert (len(outside.sent), len(dead(site)), len(tried)) == (2, 3, 5 + 12)


def test_a_secret_that_changes_at_the_end_of_a_burst_costs_nothing(site):
    calls = count()
    outside.check = raising(NO, lambda _: next(calls) > 0)
    happen(site, alarm("x"), alarm("y"))
    wait(site, 2)
    assert (len(outside.sent), dead(site)) == (1, [])


def test_a_lone_refusal_holds_its_key_and_shows_until_another_keys_message_is_taken(site):
    outside.check = raising(NO, lambda one: one.body == "bad")
    happen(site, alarm(text="bad"), alarm(name="b"))
    wait(site, 3)
    assert states(site) == {"a": "failing", "b": "due"} and reasons(site.service, "ring is failing, with 2 waiting")
    happen(site, alarm("bo"))
    assert (outside.sent, dead(site), site.json("reactions")[0]["state"]) == (["bo a", "ann b"], ["ann a"], "running")


@pytest.mark.parametrize(("users", "servers"), [("xy", 8), pytest.param(ascii_lowercase, 12, marks=pytest.mark.slow)])
def test_a_receiver_with_the_right_secret_on_only_one_of_its_servers_costs_nothing(site, users, servers):
    outside.check = raising(NO)
    happen(site, *(alarm(user) for user in users))
    wait(site, 2)
    calls = count()
    outside.check = raising(NO, lambda _: next(calls) % servers)
    wait(site, 2)
    assert outside.sent and dead(site) == []


def test_a_message_that_expires_is_no_sign_that_the_receiver_works(site, monkeypatch):
    outside.check = raising(NO)
    happen(site, alarm())
    monkeypatch.setattr("tasks.reactions.sending.monotonic", count(step=1e10).__next__)
    happen(site, alarm("bo", ends="2200-01-01T00:00:00Z"))
    assert (states(site), states(site, "bo")) == ({"a": "failing"}, {"a": "expired"})


@pytest.mark.parametrize("site", ["mirror"], indirect=True)
@pytest.mark.parametrize("rows", [1, pytest.param(30, marks=pytest.mark.slow)])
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
    until(lambda: wait(site) or sum(map(len, outside.batches)) == 17)
    happen(site, alarm("next"))
    assert (sum(map(len, outside.batches)), dead(site)) == (18, ["u11 ", "u12 ", "u3 "])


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
