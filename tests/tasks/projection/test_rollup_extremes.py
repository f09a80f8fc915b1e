"""Minima, maxima, sums of decimals and rollups of rollups equal what Python computes, whatever writes their source."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest
from msgspec.structs import astuple

from models import Count, Event, Id, Projector, Rollup, Row
from models.errors import BadDeclaration
from tasks.db import rows
from tasks.projection import lanes, rollups
from tests.events import recalled
from tests.tasks.projection.test_rollups import declare


class Bought(Event, frozen=True):
    user_id: Id
    item_id: Id
    cents: Count


class Sale(Row):
    table = "sales"
    user_id: str
    item_id: str
    shop: str | None = None
    price: Decimal | None = None
    units: int = 0
    weight: float | None = None
    day: date | None = None
    note: str | None = None


selling = Projector("selling")


@selling.on
def bought(event: Bought, sale: Sale) -> None:
    sale.price = Decimal(event.cents) / 100


VALUES = {"price": "price", "units": "units // 2", "weight": "weight", "day": "day", "note": "note"}
ALL = {
    "sums": {"paid": "price * units * 0.10 - 1", "dear": "price > 1.1"},
    "minima": {f"min_{name}": text for name, text in VALUES.items()},
    "maxima": {f"max_{name}": text for name, text in VALUES.items()},
}
of_shops = Rollup("of_shops", Sale, by=["shop"], where="item_id != '%s'", **ALL)
of_users = Rollup("of_users", Sale, by=["shop", "user_id"], **ALL)
of_prices = Rollup("of_prices", Sale, by=["price"], sums={"paid": "price"})
of_weights = Rollup("of_weights", Sale, by=["weight"], maxima={"most": "units"})
of_all = Rollup("of_all", Sale, **ALL)
of_cohorts = Rollup("of_cohorts", of_users, by=["min_day"], sums={"paid": "paid"}, minima={"least": "count"})
of_sizes = Rollup("of_sizes", of_cohorts, maxima={"most": "count"}, minima={"poorest": "paid"})

LONG = random.Random(1).randbytes(2000).hex()
CHOICES = {
    "shop": [None, "a", "B", LONG + "a", LONG + "b"],
    "price": [None, *map(Decimal, ["1.10", "1.1", "-2", "100", "0.000", "12345678901234567890.123456789012345"])],
    "units": [-3, 0, 1, 7],
    "weight": [None, 0.0, -0.0, 0.1, 1e300],
    "day": [None, date(2025, 1, 1), date(2025, 1, 2), date(2025, 1, 3)],
    "note": [None, "", "a", "B", "é", "\uffff", "😀", f"😀{LONG}a", f"😀{LONG}B"],
}


def check(site):
    """As text, since the scale of a decimal and the sign of a zero must not depend on order either."""
    database = site.service.database
    for rollup in site.service.registry.rollups.values():
        source, found = (rows.load_after(database, table, None, 1000) for table in (rollup.source, rollup.table))
        texts = [sorted(repr(astuple(row)) for row in own.values()) for own in (found, rollup.rows_of(source.values()))]
        assert texts[0] == texts[1], rollup.name


def write_at_random(site, chance):
    """One statement that deletes, updates and inserts, as a lane's does."""
    table = of_all.source
    keys = chance.sample([(user, item) for user in ("ann", "bo", "cy") for item in ("%s", "cat", "dog")], 3)
    with site.service.database.transaction() as tx:
        stored = rows.load(tx, table, keys)
        after = {key: Sale(*key, *map(chance.choice, CHOICES.values())) for key in keys if chance.random() < 0.6}
        changes = [rows.Change(table, key, stored.get(key), after.get(key)) for key in {*stored, *after}]
        rows.write(tx, changes, 10**6)


def test_they_follow_any_write_and_are_filled_and_mended(site):
    site.load(__name__)
    chance = random.Random(1)
    assert site.sql("SELECT count, paid, max_day FROM of_all") == [(0, 0, None)]
    for _ in range(60):
        write_at_random(site, chance)
        check(site)
    site.sql("UPDATE of_shops SET max_note = 'x', min_units = NULL; UPDATE of_users SET paid = paid + 0.001")
    site.sql("UPDATE of_all SET only_row = false; DELETE FROM of_sizes; DROP TABLE of_prices")
    site.cli("migrate")
    assert {one["table"] for one in site.json("verify", "of_shops", "of_all", status=1)["differences"]} == {
        "of_shops",
        "of_all",
    }
    for rollup in site.service.registry.rollups.values():
        assert bool(rollups.mend(site.service, rollup)) == (rollup not in (of_prices, of_weights, of_cohorts)), (
            rollup.name
        )
        assert not rollups.differences(site.service, rollup)
    check(site)
    site.sql("TRUNCATE sales")
    check(site)
    assert site.sql("SELECT count, paid::text, max_day FROM of_all") == [(0, "0", None)]


def test_an_extreme_is_found_without_reading_its_group(site):
    site.load(__name__)
    site.sql("""
        INSERT INTO sales (user_id, item_id, shop, units, note)
        SELECT n::text, 'cat', 'a', 2 * n, CASE WHEN n = 1 THEN 'a' ELSE 'b' END FROM generate_series(1, 1000) n
    """)
    read = """
        SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE oid = 'sales'::regclass OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'sales'::regclass)
    """
    with site.service.database.transaction() as tx:
        before = tx.value(read)
        tx.run("DELETE FROM sales WHERE user_id IN ('1', '1000')")
        assert 0 < tx.value(read) - before < 50
    assert site.sql("SELECT min_units, max_units, min_note FROM of_shops") == [(2, 999, "b")]


def test_lanes_and_repairs_at_once_keep_them_exact(site):
    declare(
        site,
        "a = Rollup('a', ItemProgress, by=['item_id'], minima={'n': 'total_reviews'}, maxima={'m': 'last_reviewed'})\n"
        "b = Rollup('b', a, by=['n'], minima={'first': 'item_id'})",
    )
    assert "build the index a_" in site.cli("plan").output
    site.load(site.variables["PROJECTOR_MODULES"], BATCH_SIZE=7)
    site.append([recalled(f"u{number % 10}", f"i{number * 7 % 11}") for number in range(400)])
    service = site.service

    def work(lane):
        for _ in range(30):
            if lane < 2:
                lanes.step(service, service.registry.projector("progress"), lane)
            else:
                assert not any(rollups.mend(service, one) for one in service.registry.rollups.values())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    site.project()
    site.cli("erase", "u1", "--yes")
    check(site)
    declare(site, "a = Rollup('a', ItemProgress, by=['item_id'], minima={'n': 'successful_reviews'})")
    site.cli("migrate")
    assert site.value("SELECT count(*) FROM pg_indexes WHERE indexname ~ '^a_.*_idx'") == 1
    site.cli("verify")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"maxima": ["price"]}, "write maxima="),
        ({"minima": {"a": "None"}}, "only numbers, dates, times and text"),
        ({"minima": {"a": "price"}, "maxima": {"a": "price"}}, "one name"),
        ({"sums": {"a": "price * weight"}}, "a sum of floats depends on order"),
        ({"sums": {"a": "price // 2"}}, "// takes whole numbers"),
        ({"where": "price > weight"}, "cannot be compared"),
    ],
)
def test_a_bad_declaration_says_what_to_do(options, words):
    with pytest.raises(BadDeclaration, match=words):
        Rollup("bad", Sale, **options)
