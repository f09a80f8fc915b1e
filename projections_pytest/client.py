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
    """A message that a `Notify` sent. `reaction` is the notify's name.

    `ordering_key`, `name`, `body` and `id` are as in a `Delivery`.
    """

    reaction: str
    ordering_key: str
    name: str
    body: Any
    id: str


class Projections:
    """The value of the fixture `projections`.

    Attributes:
        url: The address of the HTTP server, for a client of your own or a stream.
        database_url: The URL of the database.
        api_token: The operator's token.
        token_secret: The secret with which your app can sign tokens.
        timeout: The seconds that a wait, a statement, a request or a command may take. A test can change it from 30.
    """

    def __init__(self, connection: Connection) -> None:
        self._call = connection.call
        self.url = connection.addresses["url"]
        self.database_url = connection.addresses["database_url"]
        self.api_token = connection.addresses["api_token"]
        self.token_secret = connection.addresses["token_secret"]
        self.timeout = 30.0

    def send(self, *events: Mapping[str, Any] | str | bytes, wait: bool = True) -> Record:
        """Append `events`, wait for them unless `wait` is false, and return the receipt.

        A dict gets an `event_id` and an `occurred_at` if it lacks them. JSON text is sent as it is.
        """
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
        """Wait until every committed event is applied, through derived tables too, and every due message is sent."""
        __tracebackhide__ = True
        self._call("wait", self.timeout)

    def rows(self, table: str, /, **columns: Any) -> list[Record]:
        """Wait, and return the rows of `table` whose `columns` have these values, as dicts sorted by key.

        It reads any table or view. The values have Python types, such as `date`, `Decimal` and `UUID`.
        """
        __tracebackhide__ = True
        self.wait()
        return cast(list[Record], self._call("rows", table, columns, self.timeout))

    def row(self, table: str, /, **columns: Any) -> Record:
        """Wait, and return the one row of `table` whose `columns` have these values. Fail unless there is one."""
        __tracebackhide__ = True
        rows = self.rows(table, **columns)
        assert len(rows) == 1, f"{table} has {len(rows)} rows with {columns}, not one"
        return rows[0]

    def sql(self, statement: str, parameters: Any = None) -> list[Record]:
        """Run `statement` without waiting, and return its rows. `parameters` fill its `%s` or `%(name)s`."""
        __tracebackhide__ = True
        return cast(list[Record], self._call("sql", statement, parameters, self.timeout))

    def messages(self, notify: str | None = None) -> list[Sent]:
        """Wait, and return a `Sent` for each message of this test, or only for those of the reaction `notify`.

        Messages that were sent during the same wait are sorted by reaction and ordering key.
        """
        __tracebackhide__ = True
        self.wait()
        return [Sent(**one) for one in self._call("messages", notify)]

    def mirrored(self, mirror: str) -> list[Record]:
        """Wait, and return the rows that the copy kept by `mirror` would hold."""
        __tracebackhide__ = True
        self.wait()
        return cast(list[Record], self._call("mirrored", mirror))

    def now(self) -> datetime:
        """Return the time on the service's clock, in UTC. It starts at the real time and keeps running."""
        return cast(datetime, self._call("now"))

    def advance(self, by: timedelta = timedelta(), /, **units: float) -> None:
        """Move the clock forward `by` a `timedelta`, or by its `units`, as in `advance(days=1)`.

        Each timer on the way fires at its own time. In the database, `now()` and `clock_timestamp()` follow this clock,
        and so does `current_date` in a declared view.
        """
        __tracebackhide__ = True
        self._call("move", by + timedelta(**units), self.timeout)

    def move_to(self, time: datetime | str) -> None:
        """Move the clock to `time`, which needs a UTC offset. It can go back only until the first event is sent."""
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
        """Return a token for the HTTP API.

        Args:
            scopes: The token's scopes. The default is `read` and `write`.
            user_id: Limits the token to this user.
            groups: The groups whose rows it reads, such as `["class:c1"]`.
            expires: Its lifetime, by the real clock.
        """
        __tracebackhide__ = True
        seconds = round(expires.total_seconds())
        return cast(str, self._call("token", scopes or ("read", "write"), seconds, user_id, groups))

    def request(self, method: str, path: str, *, token: str | None = None, **options: Any) -> "Response":
        """Call the HTTP API, with the `method`, `path` and `options` of `requests.request`. It refuses a stream.

        Without a `token` it acts as an operator, and `token=""` sends no token.
        """
        __tracebackhide__ = True
        return cast("Response", self._call("request", method, path, token, {"timeout": self.timeout} | options))

    def run(self, *arguments: object, status: int = 0) -> str:
        """Run the command `projections` with `arguments`, and return its output. Fail unless it exits with `status`."""
        __tracebackhide__ = True
        return cast(str, self._call("run", list(map(str, arguments)), str(Path.cwd()), status, self.timeout))
