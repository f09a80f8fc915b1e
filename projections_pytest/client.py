"""What a test can do with the service."""

import logging
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from projections_pytest.connection import Connection

if TYPE_CHECKING:
    from requests import Response

log = logging.getLogger(__name__)

Record = dict[str, Any]


class Sent(NamedTuple):
    """A message that a notify sent."""

    reaction: str
    ordering_key: str
    name: str
    body: Any
    id: str


class Projections:
    def __init__(self, connection: Connection) -> None:
        self._call = connection.call
        self.url = connection.addresses["url"]
        self.database_url = connection.addresses["database_url"]
        self.api_token = connection.addresses["api_token"]
        self.token_secret = connection.addresses["token_secret"]
        self.timeout = 30.0  # The seconds that a wait, a statement, a request or a command may take.

    def send(self, *events: Mapping[str, Any] | str | bytes, wait: bool = True) -> Record:
        """Returns the receipt. A dict gets an `event_id` and an `occurred_at` if it lacks them."""
        __tracebackhide__ = True
        import msgspec

        if wrong := [type(one).__name__ for one in events if not isinstance(one, Mapping | str | bytes)]:
            raise TypeError(f"each argument of send is one event, as a dict or as JSON text, not a {wrong[0]}")
        # As JSON, since the service may be unable to import the classes of the values.
        encoded = [
            (msgspec.json.encode(dict(one)), True) if isinstance(one, Mapping) else (one, False) for one in events
        ]
        receipt: Record = self._call("send", encoded, self.timeout)
        for notice in receipt["notices"]:  # Such as a mistyped event type, which is accepted.
            log.warning("%s", notice)
        if wait:
            self.wait()
        return receipt

    def wait(self) -> None:
        """Until every committed event is applied and every due message is sent. It fails at once if one cannot be."""
        __tracebackhide__ = True
        self._call("wait", self.timeout)

    def rows(self, table: str, /, **columns: Any) -> list[Record]:
        """After a wait: those rows of a table or view that have these values, in the order of their keys."""
        __tracebackhide__ = True
        self.wait()
        return cast(list[Record], self._call("rows", table, columns, self.timeout))

    def row(self, table: str, /, **columns: Any) -> Record:
        """The only such row."""
        __tracebackhide__ = True
        rows = self.rows(table, **columns)
        assert len(rows) == 1, f"{table} has {len(rows)} rows with {columns}, not one"
        return rows[0]

    def sql(self, statement: str, parameters: Any = None) -> list[Record]:
        """Run a statement now, with no wait. Its placeholders are `%s` or `%(name)s`."""
        __tracebackhide__ = True
        return cast(list[Record], self._call("sql", statement, parameters, self.timeout))

    def messages(self, notify: str | None = None) -> list[Sent]:
        """After a wait: what one notify, or all, have sent in this test."""
        __tracebackhide__ = True
        self.wait()
        return [Sent(**one) for one in self._call("messages", notify)]

    def mirrored(self, mirror: str) -> list[Record]:
        """After a wait: the rows that the mirror's copy would hold."""
        __tracebackhide__ = True
        self.wait()
        return cast(list[Record], self._call("mirrored", mirror))

    def now(self) -> datetime:
        """By the service's clock, in UTC."""
        return cast(datetime, self._call("now"))

    def advance(self, by: timedelta = timedelta(), /, **units: float) -> None:
        """Move the clock on, as in `advance(days=1)`. Each timer on the way fires at its time."""
        __tracebackhide__ = True
        self._call("move", by + timedelta(**units), self.timeout)

    def move_to(self, time: datetime | str) -> None:
        """The same, to a time with a UTC offset. It may be in the past until the first event is sent."""
        __tracebackhide__ = True
        time = datetime.fromisoformat(time) if isinstance(time, str) else time
        self._call("move", time.isoformat(), self.timeout)

    def token(
        self,
        *scopes: str,
        user_id: str | None = None,
        groups: list[str] | None = None,
        expires: timedelta = timedelta(hours=1),
    ) -> str:
        """A token for the HTTP API, by default to read and write. It expires by the real clock."""
        __tracebackhide__ = True
        seconds = round(expires.total_seconds())
        return cast(str, self._call("token", scopes or ("read", "write"), seconds, user_id, groups))

    def request(self, method: str, path: str, *, token: str | None = None, **options: Any) -> "Response":
        """Call the HTTP API with this token, or else as an operator. The options are those of `requests.request`."""
        __tracebackhide__ = True
        return cast("Response", self._call("request", method, path, token, {"timeout": self.timeout} | options))

    def run(self, *arguments: object, status: int = 0) -> str:
        """Run `projections` with these arguments, and return its output. It fails on another exit status."""
        __tracebackhide__ = True
        return cast(str, self._call("run", list(map(str, arguments)), str(Path.cwd()), status, self.timeout))
