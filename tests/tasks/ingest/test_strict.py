"""A strict inline rule lets no event pass unchecked, and any kind of key can be inspected and erased."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tasks.ingest import waiting
from tasks.ingest.intake import Unchecked
from tests import readings
from tests.events import amended, event, merged, recalled, voided
from tests.interleaving import locking
from tests.site import ROOT, until
from tests.workers.http.serving import answer, serving

INVENTORY = (ROOT / "examples/inventory.py").read_text()


def shop(site, strict=None):
    (module := site.folder / f"shop_{uuid.uuid4().hex}.py").write_text(
        INVENTORY.replace("inline=True", f"inline=True, {strict=}")
    )
    site.load(module)
    site.append([event("com.acme.stock.received", sku="tea", quantity=10)])
    return site


def reserve(quantity=1, **fields):
    return event("com.acme.stock.reserved", sku="tea", quantity=quantity, **fields)


def available(site):
    return site.value("SELECT available FROM stock")


@pytest.mark.slow
def test_buyers_in_several_processes_get_exactly_the_stock(site):
    shop(site)
    orders = ["\n".join(json.dumps(reserve(user_id=f"buyer {buyer}")) for _ in range(8)) for buyer in range(3)]
    with ThreadPoolExecutor() as pool:
        said = list(pool.map(lambda lines: site.run("ingest", "-", input=lines, status=None, BATCH_SIZE=1), orders))
    assert sum(int(one.stdout.split()[0]) for one in said) == 10
    assert (available(site), len(site.rows("projection_engine.rejected"))) == (0, 14)


@contextmanager
def paused(site):
    site.cli("pause", "inventory")
    yield
    site.cli("resume", "inventory")


@contextmanager
def catching_up(site):
    site.sql("DELETE FROM stock; UPDATE projection_engine.checkpoints SET position = 0 WHERE projector = 'inventory'")
    yield
    site.project()


def locked(site):
    site.configure(TIMING__INLINE_LOCK_WAIT=0.05)
    return locking(site, "LOCK stock")


hindered = pytest.mark.parametrize("hindrance", [paused, catching_up, locked])


def reasons(site):
    """Those of health's that name the rule."""
    return readings.reasons(site.service, "inventory ")


@pytest.mark.parametrize(("hindrance", "cause"), [(paused, "paused"), (catching_up, "behind"), (locked, "lock")])
def test_its_events_wait_while_it_cannot_run_and_others_do_not(site, hindrance, cause):
    with hindrance(shop(site)):
        with pytest.raises(Unchecked, match=r"2 events must wait, .* inventory must check it") as raised:
            site.append(batch := [reserve(11), recalled(), reserve(4)])
        receipt = raised.value.receipt
        assert (receipt.accepted, [one.message.line for one in receipt.waiting]) == (1, [1, 3])
        [reason] = reasons(site)
        assert cause in reason and "must wait" in reason
        assert reason.removeprefix("inventory ") in site.cli("status").stdout
    assert (site.append(batch).accepted, available(site), reasons(site)) == (1, 6, [])


@pytest.mark.parametrize("strict", [True, "reject"])
def test_its_events_and_their_corrections_wait_in_a_process_that_does_not_load_it(site, strict):
    shop(site, strict).append([delivery := event("com.acme.stock.received", sku="tea", quantity=5)])
    complete = site.service
    site.load()  # A migration without the module does not retire the projector.
    with pytest.raises(Unchecked, match=r"inventory must check it.*PROJECTOR_MODULES") as raised:
        site.append([reserve(99), recalled(), voided(delivery)])
    receipt = raised.value.receipt
    assert (receipt.accepted, [one.message.line for one in receipt.waiting]) == (1, [1, 3])
    (orders := site.folder / "orders.jsonl").write_text(json.dumps(reserve(99)))
    assert "PROJECTOR_MODULES" in site.cli("ingest", orders, status=1).output
    assert "PROJECTOR_MODULES" in readings.reasons(complete, "inventory ")[0]

    site.sql("DROP TABLE stock")
    site.load()
    assert site.append([reserve(99)]).accepted == 1


def test_its_events_wait_in_a_process_where_it_is_not_strict_until_that_code_is_migrated(site):
    lenient = shop(site, strict=False).variables["PROJECTOR_MODULES"]
    shop(site).configure(PROJECTOR_MODULES=lenient)
    site.cli("pause", "inventory")
    assert waiting_lines(site, [reserve(99)]) == [1]
    site.load(lenient)
    assert site.append([reserve(99)]).accepted == 1


def claim(user, handle="neko"):
    return event("HandleClaimed", user_id=user, handle=handle)


@pytest.fixture
def handles(site):
    site.load(ROOT / "examples/handles.py")
    return site


def waiting_lines(site, events):
    with pytest.raises(Unchecked) as raised:
        site.append(events)
    return [one.message.line for one in raised.value.receipt.waiting]


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_key_s_later_events_wait_too_under_any_of_its_ids(handles, seconds):
    handles.append([merged("guest", "ann")])
    handles.cli("pause", "handles")
    handles.configure(TIMING__APPEND_SLICE=seconds)
    sent = [recalled("ann"), claim("guest"), recalled("bo"), recalled("ann"), merged("cy", "ann"), recalled("cy")]
    assert waiting_lines(handles, sent) == [2, 4, 5, 6]


def test_only_corrections_that_could_change_its_rows_wait(handles):
    handles.append(first := [claim("ann"), recalled("bo"), recalled("cy"), recalled("dee")])
    handles.cli("archive", "--days", 0)
    handles.cli("pause", "handles")
    into_a_claim = amended(first[2], event_type="HandleClaimed", handle="neko")
    assert waiting_lines(handles, [voided(first[0]), voided(first[1]), into_a_claim, merged("dee", "eve")]) == [1, 3]


def test_a_new_rule_waits_only_for_a_journal_that_has_something_for_it(site):
    site.append([first := recalled(), voided(first), claim("ann")])
    site.load(ROOT / "examples/handles.py", ROOT / "examples/inventory.py")
    assert waiting_lines(site, [event("com.acme.stock.received", sku="tea", quantity=1), claim("bo")]) == [2]
    site.project()
    assert (available(site), len(site.append([claim("bo")]).rejections)) == (1, 1)


def test_a_rule_holds_during_its_rebuild(site):
    shop(site)
    (module := site.folder / "second_shop.py").write_text(INVENTORY.replace("inline=True", "inline=True, version=2"))
    site.load(module)
    assert waiting_lines(site, [reserve()]) == [1]
    assert "start a worker of the new version" in reasons(site)[0]
    site.take_over()
    receipt = site.append([reserve(11), reserve(4)])
    assert (receipt.accepted, len(receipt.rejections), available(site), reasons(site)) == (1, 1, 6, [])


def test_http_says_which_events_wait(handles):
    handles.cli("pause", "handles")
    sent = [claim("ann"), recalled("bo"), recalled("ann"), {}]
    with serving(handles, BATCH_SIZE=2) as api:
        said = answer(response := api.post("/api/events", json=sent), 503)
        assert (said["accepted"], said["rejected"], [one["index"] for one in said["waiting"]]) == (1, 1, [0, 2])
        assert "it is paused" in said["detail"] and response.headers["retry-after"]
        handles.cli("resume", "handles")
        said = answer(api.post("/api/events", json=sent))
    assert (said["accepted"], said["duplicate"]) == (2, 1)


def lines(*events):
    return "".join(f"{json.dumps(one)}\n" for one in events)


@pytest.mark.parametrize("most", [1, 100])
def test_ingest_goes_on_and_names_the_lines_that_wait(handles, most, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_EVENTS", most)
    handles.cli("pause", "handles")
    handles.configure(BATCH_SIZE=1)
    (file := handles.folder / "events.jsonl").write_text(lines(claim("ann"), recalled("bo"), recalled("ann")))
    said = handles.cli("ingest", file, status=1)
    assert said.stdout == "1 accepted, 0 duplicate, 0 rejected, 2 waiting\n"
    assert "line 1: waiting: handles must check it" in said.stderr and "line 3: waiting: it is behind" in said.stderr
    handles.cli("resume", "handles")
    assert handles.cli("ingest", file).stdout == "2 accepted, 1 duplicate, 0 rejected\n"


def test_ingest_waits_for_a_rule_that_is_catching_up(site):
    (file := site.folder / "events.jsonl").write_text(lines(reserve(), recalled()))
    with ThreadPoolExecutor(1) as pool, catching_up(shop(site)):
        said = pool.submit(site.cli, "ingest", file)
        until(lambda: said.done() or site.value("SELECT position FROM projection_engine.head") == 2)
    assert (said.result().stdout, available(site)) == ("2 accepted, 0 duplicate, 0 rejected\n", 9)


def test_a_retry_keeps_the_rejected_messages_that_must_wait(site):
    shop(site).append([reserve(11)])
    site.append([event("com.acme.stock.received", sku="tea", quantity=1)])
    with paused(site):
        counts = site.json("rejected", "retry", "--all", status=1)
    assert counts == {"accepted": 0, "duplicate": 0, "rejected": 0, "waiting": 1}
    assert site.json("rejected", "retry", "--all")["accepted"] == 1


def test_an_operator_is_told_which_voids_must_wait(handles):
    handles.append([recalled("bo"), claim("ann")])
    handles.cli("pause", "handles")
    outcome = handles.json("events", "void", "--from-position", 1, "--yes", status=1)
    assert (outcome["corrected"], outcome["waiting"]) == (1, 1) and "it is paused" in outcome["reasons"][0]
    handles.cli("resume", "handles")
    assert handles.json("events", "void", "--from-position", 1, "--yes")["corrected"] == 1
    assert handles.rows("user_handles") == []


@hindered
def test_or_they_are_rejected_and_can_be_retried(site, hindrance):
    with hindrance(shop(site, "reject")):
        receipt = site.append([reserve(11), reserve(4), recalled()])
        assert (receipt.accepted, len(receipt.rejections)) == (1, 2)
    assert site.json("rejected", "retry", "--all", status=None) == {"accepted": 1, "duplicate": 0, "rejected": 1}
    assert available(site) == 6


def test_a_parked_key_s_events_are_rejected(site):
    with paused(shop(site, False)):
        site.append([reserve(11)])
    site.project()
    shop_again = site.folder / f"shop_{uuid.uuid4().hex}.py"
    shop_again.write_text(INVENTORY)
    site.load(shop_again)
    assert "its key is parked" in site.append([reserve()]).rejections[0].reason
    assert any("rejected 1 event that it could not check" in one for one in reasons(site))
    assert len(site.json("rejected", "list", "--projector", "inventory")) == 1
    site.cli("rejected", "dismiss", "--projector", "inventory")
    assert not any("that it could not check" in one for one in reasons(site))


@pytest.mark.slow
def test_the_commands_take_any_key(site):
    shop(site).append([reserve(3, user_id="ann"), recalled("tea")])
    site.project()
    site.worker("maintenance", concurrency=1)

    assert site.json("show", "--key", "sku:tea") == {"stock": [{"sku": "tea", "available": 7}]}
    assert site.json("show", "--key", "sku:tea", "--at", 1, "--table", "stock") == [{"sku": "tea", "available": 10}]
    assert "available 10 -> 7" in site.cli("history", "--key", "sku:tea").stdout
    site.sql("UPDATE stock SET available = 0")
    assert "available is 0, should be 7" in site.cli("verify", "--key", "sku:tea", status=1).stdout
    assert site.json("replay", "--key", "sku:tea")["projectors"]["inventory"]["outcome"] == "mended"

    assert site.json("erase", "ann", "--yes")["events"] == 0
    removed = site.json("erase", "--key", "sku:tea", "--yes")
    assert (removed["events"], removed["rows"], site.append([reserve()]).erased) == (2, 1, 1)
    assert len(site.rows("item_progress_view", user_id="tea")) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((), "name a user or"), (("ann", "--key", "sku:a"), "not both"), (("--key", "tea"), "such as item:cat")],
)
def test_a_key_that_is_not_named_clearly_is_refused(site, arguments, words):
    assert words in site.cli("erase", *arguments, "--yes", status=1).stderr
