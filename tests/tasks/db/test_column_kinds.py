"""Columns of decimals, UUIDs, enums, intervals and structs, through everything that writes or reads a row."""

import json
import sys
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from models import Rollup
from models.errors import BadDeclaration
from models.projection.row import table_of
from models.testing import given
from tasks.db import rows
from tasks.refold import rebuild_jobs
from tests import ledger
from tests.doubles.bigquery_fixtures import bigquery, flush, switch_on  # noqa: F401
from tests.events import amended, event, recalled, voided
from tests.ledger import ACCOUNT, Booking, Side, booked

SOURCE = Path(ledger.__file__).read_text()


def stored(site, row=Booking):
    return list(rows.load_after(site.service.database, table_of(row), None, 100).values())


def release(site, name, *changes):
    source = SOURCE
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    (module := site.folder / f"{name}.py").write_text(source)
    site.configure(PROJECTOR_MODULES=module)
    site.cli("plan")
    site.load(module)
    site.take_over()
    return next(one for key, one in sys.modules.items() if key.endswith(name))


def test_values_come_back_as_they_went_in_for_folds_reactions_and_commands(site):
    for setting in ("timezone = 'Asia/Tokyo'", "intervalstyle = sql_standard"):
        site.sql(f"ALTER DATABASE {site.value('SELECT current_database()')} SET {setting}")
    site.load("tests.ledger")
    events = [booked(), booked(price="0.20", rate="0.100000000000000000001"), debit := booked(side="debit")]
    for one in events:
        site.append([one])
        site.project()
    site.react()
    credit, other = stored(site)
    assert repr([other, credit]) == repr(sorted(given(ledger.ledger, events).rows(Booking), key=lambda row: row.total))
    assert (str(credit.total), credit.waited, credit.side) == (
        "123456789012345678.30",
        timedelta(-2, -2.5),
        Side.CREDIT,
    )
    assert credit.lines[0].notes == ["True"]
    assert {repr(credit), repr(other)} <= set(map(repr, ledger.notified))
    key = "ann", ACCOUNT, Side.DEBIT, Decimal("0.1000000000000000000010"), timedelta(-1, -0.5)
    assert (key, other) in [(change.key, change.row) for change in ledger.mirrored]
    [group] = stored(site, ledger.by_kind.Row)
    assert (group.account, group.side, group.term, group.total) == (ACCOUNT, Side.CREDIT, credit.term, credit.total)
    assert list(ledger.by_kind.rows_of([credit, other]).values()) == [group]
    with pytest.raises(BadDeclaration, match="'Debit' is not a value of \"side\""):
        Rollup("typo", Booking, where="side == 'Debit'")
    site.sql("UPDATE bookings_by_kind SET count = 5")
    site.cli("verify", "--repair", status=None)

    site.append([recalled()])  # For `show`, which then hands every table's past rows to PostgreSQL.
    site.project()
    site.cli("show", "ann", "--at", "2024-03-02")
    assert '"123456789012345678.30"' in site.cli("show", "--key", "user:ann", "--at", "2024-03-02", "--json").stdout
    assert "level 1; state used" in (history := site.cli("history", "ann").stdout)
    assert "totals {'count': 1}; prices {'debit': '123456789012345678.10'}" in history
    assert str(ACCOUNT) in site.cli("export", "ann").stdout
    site.cli("verify")
    site.sql("""UPDATE bookings SET totals = '{"count": 9}', level = 0 WHERE side = 'debit'""")
    columns = site.json("verify", status=1)["differences"][0]["columns"]
    assert columns["totals"] == {"stored": {"count": 9}, "expected": {"count": 1}}
    site.append([voided(debit)])
    site.project()
    site.react()
    assert (ledger.mirrored[-1].key, ledger.mirrored[-1].row, stored(site)) == (key, None, [credit])


MISTAKES = {
    "row.total = Decimal('NaN')": "total is a column of numeric NOT NULL, so it cannot hold Decimal('NaN')",
    "row.total = 0.1": "total is a column of numeric NOT NULL, so it cannot hold 0.1",
    "row.state = 'lost'": "state is a column of typing.Literal['new', 'used'], so it cannot hold 'lost'",
    "row.level = 1": "level is a column of Level, so it cannot hold 1",
    "row.last = str(ACCOUNT)": "last is a column of uuid, so it cannot hold '0",
    "row.waited = 5": "waited is a column of interval NOT NULL, so it cannot hold 5",
    "row.weights = [float('inf')]": "cannot hold [inf]",
    "row.extra = {1: 'one'}": "extra is a column of jsonb NOT NULL, so it cannot hold {1: 'one'}",
    "row.extra = {'price': Decimal(1)}": "cannot hold {'price': Decimal('1')}",
    "row.totals.count = '1'": "cannot hold Totals(count='1'): Expected `int`, got `str` - at `$.count`",
    "row.lines[0].price = 0.1": "it would come back as [Line(price=Decimal('0.1')",
    "row.first.at = datetime(2024, 3, 1)": "it would come back as Line(",
}


def test_a_value_that_would_not_come_back_parks_its_key_and_fails_in_the_helpers(site):
    mistaken = f"    exec({list(MISTAKES)}[int(event.user_id)])\n    row.prices["
    plain_dict = "    weights:", "    extra: dict = {}\n    weights:"
    module = release(site, "mistaken_ledger", ("    row.prices[", mistaken), plain_dict)
    site.append(events := [booked(str(number)) for number in range(len(MISTAKES))])
    site.project()
    errors = dict(site.sql("SELECT ordering_key, error FROM projection_engine.dead_letters"))
    for one, cause in zip(events, MISTAKES.values(), strict=True):
        assert cause in errors[f"user:{one['user_id']}"]
        with pytest.raises(TypeError) as refusal:
            given(module.ledger, [one])
        assert cause in str(refusal.value)


def test_new_columns_get_their_defaults_and_a_rebuild_replaces_values_that_no_longer_fit(site):
    release(site, "first_ledger")
    site.append([booked(), booked("bo"), booked("cy", side="debit")])
    site.project()
    added = "    more: list[Line] = []\n    kind: Side = Side.CREDIT\n    id: UUID = ACCOUNT\n"
    added += "    cost: Decimal = Decimal('1.50')\n"
    added += "    pause: timedelta = timedelta(-1, 1)\n    ratios: list[float] = []\n    weights:"
    module = release(site, "second_ledger", ("    weights:", added))
    assert repr(stored(site, module.Booking)[0].cost) == "Decimal('1.50')"
    site.cli("verify")
    site.project()

    site.sql("UPDATE bookings SET level = 5 WHERE user_id = 'ann'")
    site.sql("""UPDATE bookings SET state = 'old', lines = '[{"price": 1}]' WHERE user_id = 'bo'""")
    site.sql("UPDATE bookings SET side = 'gone' WHERE user_id = 'cy'")
    assert "level is 5, should be 1" in site.cli("verify", status=1).stdout
    site.append([booked()])
    site.project()
    cause = (
        "bookings.level holds a value that Booking does not allow: 5 is not a valid Level; run `projections rebuild`"
    )
    assert cause in site.value("SELECT error FROM projection_engine.dead_letters")
    site.react()
    with site.service.database.transaction() as tx:
        rebuild_jobs.start(site.service, tx, module.ledger)
    site.project()
    site.react()
    assert not site.json("dlq", "list")
    site.cli("verify")
    assert [(row.totals.count, row.state, row.side.name) for row in stored(site, module.Booking)] == [
        (2, "used", "CREDIT"),
        (1, "used", "CREDIT"),
        (1, "used", "DEBIT"),
    ]


def test_each_kind_reaches_bigquery(site, bigquery):  # noqa: F811
    switch_on(site, bigquery, PROJECTOR_MODULES="tests.ledger")
    site.append([booked(rate=f"0.{'6' * 40}"), booked("bo", rate="1e40")])
    site.project()
    flush(site)
    [row] = bigquery.rows["bookings"]
    assert (row["total"], row["rate"], row["term"]) == ("123456789012345678.10", f"0.{'6' * 37}7", "-86400.500000")
    assert (row["account"], row["side"], row["level"]) == (str(ACCOUNT), Side.CREDIT.value, 1)
    assert (row["weights"], json.loads(row["first"])["price"]) == ([123456789012345678.10 / 3], row["total"])
    cause = site.value("SELECT last_error FROM projection_engine.bq_sync_queue WHERE last_error IS NOT NULL")
    assert "rate cannot be sent: BigQuery's type holds only finite numbers with up to 38 digits" in cause


def test_money_keeps_its_digits_through_an_amendment_the_archive_and_an_export(site, new_site):
    def line(sent, digits):
        return json.dumps(sent).replace('"PRICE"', digits).encode()

    site.load("tests.ledger")
    first, second = booked(price="PRICE"), booked(price="PRICE")
    site.append([line(first, "1.5"), line(second, "100000000000000000.000000001")])
    site.append([line(amended(first), "200000000000000000.000000002")])
    site.project()
    assert site.json("archive", "--days", 0)["events"] == 2
    assert site.append([line(first, "1.50")]).duplicate == 1
    step = json.loads(site.cli("history", "ann", "--json").stdout.splitlines()[1])
    assert step["event"]["price"] == "100000000000000000.000000001"
    site.cli("verify")
    (other := new_site()).load("tests.ledger")
    (exported := site.folder / "events.jsonl").write_text(site.cli("events", "export").stdout)
    other.cli("ingest", exported)
    other.project()
    assert [str(stored(one)[0].total) for one in (site, other)] == ["300000000000000000.000000003"] * 2
    site.sql("UPDATE bookings SET side = 'gone'")  # A key that its class does not allow must not hold up an erasure.
    site.cli("erase", "ann", "--yes", status=1)
    site.react()
    site.cli("erase", "ann", "--yes")
    assert not stored(site)


PRICES = """
from decimal import Decimal
from models import Event, Id, Money, Projector, Row, derived

class Priced(Event, frozen=True):
    user_id: Id
    price: Money

class Price(Row):
    table = "prices"
    user_id: str
    price: Decimal = Decimal(0)

class Listed(Row):
    table = "listed_prices"
    user_id: str
    prices: list[Decimal] = []

pricing = Projector("pricing", inline=INLINE)

@pricing.on
def priced(event: Priced, row: Price):
    row.price = event.price

@derived
def listed(row: Price) -> Listed:
    return Listed(row.user_id, [row.price])
"""


@pytest.mark.parametrize("inline", [False, True])
def test_the_zeros_of_a_decimal_do_not_depend_on_batching(site, inline):
    def price_after(*events):
        site.append(events)
        site.project()
        site.derive()
        [(price, listed)] = site.sql("SELECT price::text, prices FROM prices JOIN listed_prices USING (user_id)")
        assert listed == [price]
        return price

    (module := site.folder / f"prices_{inline}.py").write_text(PRICES.replace("INLINE", str(inline)))
    site.load(module)
    events = [event("Priced", user_id="ann", price=f"1.5{'0' * zeros}") for zeros in range(6)]
    assert list(map(price_after, events)) == [one["price"] for one in events]
    assert price_after(*map(voided, events[:1:-1])) == "1.50"
    assert "price 1.5 -> 1.50" in site.cli("history", "ann").stdout
    site.sql("UPDATE prices SET price = 1.5")
    site.derive()
    site.cli("verify")  # It goes by value, since arithmetic on a row that was stored in between can give other zeros.
    with site.service.database.transaction() as tx:
        rebuild_jobs.start(site.service, tx, site.service.registry.projector("pricing"))
    assert price_after() == "1.50"
