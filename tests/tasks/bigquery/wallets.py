"""A module with an email address in an event, a row and a rollup, for each way of marking it."""

from itertools import count

from tests.doubles.bigquery_fixtures import one_pass, switch_on
from tests.events import event

EMAIL = "ann@example.com"
PERSONAL, PLAIN = "Annotated[str | None, Personal]", "str | None"
_MODULE = """
from collections.abc import Iterator
from typing import Annotated
from msgspec import Struct
from models import *

class Line(Struct):
    sku: str

class Paid(Event, frozen=True, tag="paid.v1"):
    user_id: Id
    amount: int = 0
    lines: list[Line] = []
    email: {kind} = None

class Wallet(Row):
    table = "wallets"
    user_id: str
    balance: int = 0
    email: str | None = None

wallets = Projector("wallets", views={{"contacts": "SELECT user_id, email FROM wallets"}})

@wallets.on
def paid(event: Paid, wallet: Wallet) -> None:
    wallet.balance, wallet.email = wallet.balance + event.amount, event.email or wallet.email

log = Export.of(Wallet, "wallets")
{more}
"""
_numbers = count()


def module(site, kind, more=""):
    (path := site.folder / f"wallets_{next(_numbers)}.py").write_text(_MODULE.format(kind=kind, more=more))
    return path


def deploy(site, bigquery, kind, more="", **variables):
    return switch_on(site, bigquery, PROJECTOR_MODULES=module(site, kind, more), LEARNING_MODELS="false", **variables)


def paid(user="ann", **fields):
    return event("Paid", user_id=user, amount=5, email=EMAIL) | fields


def send(site, *events):
    site.append(events)
    site.project()
    site.derive()
    passes(site.service)


def passes(service):
    while one_pass(service).more:
        pass


def when_due(site):
    """A pass that starts what can start, and one after the wait for inserts in flight."""
    passes(site.service)
    site.sql("UPDATE projection_engine.bq_redactions SET due_at = now()")
    passes(site.service)


def leaks(bigquery, value=EMAIL):
    return {table for table, rows in bigquery.rows.items() if value in str(rows)}
