"""A deploy that adds a column or a table fills it from the journal, with no new version."""

import uuid

import pytest

from tasks.broker import heartbeats
from tasks.db.errors import Problem
from tasks.deploy import migrate, registration
from tasks.operations import sweep
from tasks.projection import lanes
from tasks.projection.checkpoints import Fenced
from tasks.refold import rebuild_jobs, rebuild_worker
from tests.events import recalled
from tests.readings import reasons

SOURCE = """
from models import ItemRecalled, Projector, Rollup, Row

class Wallet(Row):
    table = "wallets"
    user_id: str
    {fields}

wallet = Projector("wallet", lanes=1, **{options})

@wallet.on
def recalled(event: ItemRecalled, row: Wallet) -> None:
    for name in {names}:
        setattr(row, name, getattr(row, name) + event.recall_quality)
"""
SECOND_TABLE = """
class Seen(Row):
    table = "seen"
    user_id: str
    item_id: str

@wallet.on
def seen(event: ItemRecalled, row: Seen) -> None: ...
"""


def release(site, *names, more="", **options):
    fields = "\n    ".join(f"{name}: int = 0" for name in names)
    module = site.folder / f"wallet_{uuid.uuid4().hex}.py"
    module.write_text(SOURCE.format(fields=fields, names=names, options=options) + more)
    site.configure(PROJECTOR_MODULES=module)
    return site.service


def deploy(site, *names, **options):
    migrate.migrate(service := release(site, *names, **options))
    site.take_over()
    return service


def earn(site, *users):
    site.append([recalled(user, quality=5) for user in users])
    site.project()


def column(site, name):
    return dict(site.sql(f"SELECT user_id, {name} FROM wallets"))


def step(service):
    lanes.project(service, service.registry.projector("wallet"), 0)


@pytest.mark.parametrize("inline", [False, True])
def test_a_renamed_field_is_filled_and_health_says_so_until_then(site, inline):
    deploy(site, "amount", inline=inline)
    earn(site, "ann", "bo")
    release(site, "balance", inline=inline)
    assert "a rebuild starts, as it has the new column wallets.balance" in site.cli("plan").stdout
    site.cli("migrate")
    assert reasons(site.service, "wallets.balance")
    site.take_over()
    assert reasons(site.service, "wallets.balance") and "wallets.balance" in site.cli("status").stdout
    site.append([recalled("ann", quality=1)])
    step(site.service)
    assert column(site, "balance") == {"ann": 6, "bo": 0}
    site.project()
    assert column(site, "balance") == {"ann": 6, "bo": 5}
    assert not reasons(site.service, "wallets")


def test_the_previous_code_works_until_a_new_worker_starts_and_then_writes_nothing(site):
    old = deploy(site, "amount")
    site.load(release(site, "amount", "balance").settings.projector_modules[0])
    site.append([recalled("ann", quality=5)])
    step(old)
    assert site.value("SELECT count(*) FROM projection_engine.formats") == 0
    site.take_over()
    registration.take_over(old, ["wallet"])  # An old worker restarts during the deploy.
    site.append([recalled("bo", quality=5)])
    [rebuild] = rebuild_jobs.progress(old.database)
    with pytest.raises(Fenced, match=r"lacks wallets\.balance"):
        step(old)
    with pytest.raises(Fenced):
        for _ in range(2):
            rebuild_worker.run(old, old.registry.projector("wallet"), rebuild["id"], 0)
    old.heartbeats.announce_queues(
        ["wallet", *heartbeats.editions(old.registry.projector("wallet"), old.settings.calendar)]
    )
    assert reasons(site.service, "wallet is stopped")
    site.project()
    assert column(site, "balance") == {"ann": 5, "bo": 5}
    assert site.value("SELECT count(*) FROM projection_engine.formats") == 1  # Releases do not compare columns.


def test_a_worker_that_started_before_the_migration_takes_over_at_its_next_sweep(site):
    deploy(site, "amount")
    earn(site, "ann")
    new = release(site, "balance")
    site.take_over()
    assert reasons(new, "run `projections migrate`")
    site.cli("migrate")
    sweep.sweep(new, new.registry.projector("wallet"))
    site.project()
    assert column(site, "balance") == {"ann": 5}


@pytest.mark.parametrize("recorded", [True, False])
def test_a_migration_that_dies_after_adding_the_column_loses_no_rebuild(site, monkeypatch, recorded):
    deploy(site, "amount")
    earn(site, "ann")
    if not recorded:  # As a release left it.
        site.sql("UPDATE projection_engine.projectors SET columns = NULL, migrated_columns = NULL")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(migrate.calendar, "record", lambda _: 1 / 0)
        deploy(site, "balance")
    deploy(site, "balance")
    assert [one["projector"] for one in rebuild_jobs.progress(site.service.database)] == ["wallet"]
    site.project()
    assert column(site, "balance") == {"ann": 5}


def test_a_removed_column_needs_no_rebuild_until_it_comes_back(site):
    deploy(site, "amount", "balance")
    earn(site, "ann")
    deploy(site, "amount")
    assert not rebuild_jobs.progress(site.service.database)
    assert "left behind:\n  wallets.balance\n" in site.cli("plan").stdout
    earn(site, "ann")
    deploy(site, "amount", "balance")
    site.project()
    assert column(site, "balance") == {"ann": 10}


def test_a_column_that_was_dropped_by_hand_is_filled_again(site):
    deploy(site, "amount")
    earn(site, "ann")
    site.sql("ALTER TABLE wallets DROP COLUMN amount")
    assert "a rebuild starts" in site.cli("plan").stdout
    deploy(site, "amount")
    site.project()
    assert column(site, "amount") == {"ann": 5}


def test_a_new_table_and_a_rollups_new_column_are_filled(site):
    rollup = "\ntotal = Rollup('total', Wallet, sums={})"
    deploy(site, "amount", more=rollup)
    earn(site, "ann", "bo")
    deploy(site, "amount", "balance", more=SECOND_TABLE + rollup.replace("{}", "{'a': 'amount', 'b': 'balance'}"))
    site.project()
    assert len(site.rows("seen")) == 2 and site.sql("SELECT count, a, b FROM total") == [(2, 10, 10)]
    release(site, "amount", "balance", more=rollup)
    assert "left behind:\n  seen\n  total.a\n  total.b\n" in site.cli("plan").stdout


def test_a_rollback_to_an_older_version_adopts_its_columns_too(site):
    deploy(site, "amount")
    deploy(site, "balance", version=2)
    earn(site, "ann")
    deploy(site, "amount")
    with pytest.raises(Problem, match="--adopt"):
        earn(site, "ann")
    rebuild_jobs.request(site.service, ["wallet"], adopt=True)
    site.project()
    assert column(site, "amount") == {"ann": 10} and not reasons(site.service, "wallets")
