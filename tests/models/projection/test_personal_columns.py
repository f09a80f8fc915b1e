from collections.abc import Iterator
from typing import Annotated

import pytest

from models import Event, Export, Id, Mirror, Notify, Personal, Projector, Rollup, Row, derived
from models.projection.row import table_of
from tasks.db.errors import Problem
from tasks.runtime.registry import Registry


class Paid(Event, frozen=True):
    user_id: Id
    email: Annotated[str | None, Personal] = None


class Wallet(Row):
    table = "wallets"
    user_id: str
    balance: int = 0
    email: str | None = None
    age: Annotated[int, Personal] = 0


class Contact(Row):
    table = "contacts"
    user_id: str
    email: str | None = None
    rich: bool = False


by_email = Rollup("by_email", Wallet, by=["email"], sums={"total": "balance"})
ages = Rollup("ages", Wallet, where="email != None", sums={"years": "age + 1"}, maxima={"last": "email"})
wallets = Projector("wallets")
above_the_fold = Export.of(Wallet, "wallets")


@derived
def contacts(wallet: Wallet) -> Iterator[Contact]:
    yield Contact(wallet.user_id, wallet.email)


@wallets.on
def paid(event: Paid, wallet: Wallet) -> None:
    wallet.email = event.email


def test_the_mark_passes_from_events_to_rows_and_on_to_rollups_and_derived_tables():
    assert table_of(Wallet).personal == {"email", "age"}
    assert (by_email.table.personal, ages.table.personal) == ({"email"}, {"years", "last"})
    assert contacts.table.personal == {"email"}


def test_an_export_of_a_row_class_leaves_its_personal_columns_out():
    exports = Registry([wallets, ages, above_the_fold, Export.of(ages, "ages")]).exports
    assert [field.name for field in exports["wallets"].fields] == ["user_id", "balance"]
    assert [field.name for field in exports["ages"].fields] == ["only_row", "count"]


def test_nothing_that_records_its_source_s_keys_can_be_built_on_a_personal_key():
    class Rank(Row):
        table = "ranks"
        email: str

    @derived
    def ranks(group: by_email.Row) -> Rank: ...

    for built in (ranks, Mirror("index", by_email, print), Notify("twice", by_email, lambda row: None, print)):
        with pytest.raises(Problem, match=f"{built.name} cannot be built on by_email, because email in its key"):
            Registry([wallets, by_email, built])
