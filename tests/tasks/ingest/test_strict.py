"""A strict inline rule lets no event pass unchecked, and any kind of key can be inspected and erased."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tasks.ingest.inline import Unchecked
from tests.events import event, recalled
from tests.interleaving import locking
from tests.site import ROOT

INVENTORY = (ROOT / "examples/inventory.py").read_text()


def shop(site, strict=True):
    (module := site.folder / f"shop_{uuid.uuid4().hex}.py").write_text(INVENTORY.replace("strict=True", f"{strict=}"))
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


@hindered
def test_its_events_wait_while_it_cannot_run_and_others_do_not(site, hindrance):
    with hindrance(shop(site)):
        with pytest.raises(Unchecked, match="inventory must check these events"):
            site.append(batch := [reserve(11), reserve(4)])
        assert site.append([recalled()]).accepted == 1
    assert (site.append(batch).accepted, available(site)) == (1, 6)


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
