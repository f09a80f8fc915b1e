from collections.abc import Iterator
from typing import Annotated

from models import Event, Export, Id, Personal, Projector, Rollup, Row, derived
from models.projection.row import table_of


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
    assert [field.name for field in Export.of(Wallet, "wallets").fields] == ["user_id", "balance"]
    assert [field.name for field in Export.of(ages, "ages").fields] == ["only_row", "count"]
