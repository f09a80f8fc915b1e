"""Tables and views with awkward contents, for the tests of reading and following them."""

from datetime import datetime

from models import Event, Id, Instant, Live, Projector, Rollup, Row

VIEWS = {
    "twice": 'SELECT user_id, size AS "odd ""name"" %s", size AS "limit" FROM books, generate_series(1, 2)',
    "ranks": "SELECT user_id, rank() OVER (ORDER BY sum(size) DESC NULLS LAST) FROM books GROUP BY user_id",
    "by_size": "SELECT user_id, size, title FROM books",
    "slow": "SELECT user_id, pg_sleep(1)::text AS nap FROM books",
    "endless": "SELECT user_id, 'NaN'::numeric AS ratio, ARRAY['Infinity'::numeric] AS most FROM books",
    "failing": "SELECT user_id, 1 / (size - size) AS never FROM books",
}
KEYS = {"by_size": ["size"], "endless": ["ratio"]}  # They are not unique.
shelf = Projector("shelf", views=VIEWS, view_keys=KEYS, shared=["ranks"])
sizes = Live("sizes", state=list, shared=True)


class Shelved(Event, frozen=True):
    user_id: Id
    title: str
    size: int | None = None
    at: Instant | None = None


class Book(Row):
    table = "books"
    user_id: str
    title: str
    size: int | None = None
    at: datetime | None = None
    tags: list[str] = []


@shelf.on
def shelved(event: Shelved, book: Book):
    book.size, book.at = event.size, event.at


@sizes.on
def seen(event: Shelved, state: list, now: datetime):
    return event.size


per_title = Rollup("per_title", Book, by=["title"], sums={"size": "size"}, shared=True)
