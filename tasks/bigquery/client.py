"""Google's client, with its errors classified by what to do about them. Import it late: the library is large."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import requests
from google.api_core import exceptions as api
from google.auth import exceptions as auth
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery
from google.oauth2 import service_account

from models.projection.exports import Export
from tasks.bigquery.encoding import Encoded
from tasks.bigquery.settings import SyncFields
from tasks.db import bisection
from tasks.db.errors import Outage, Problem
from tasks.outbox.policy import Throttled, TooLarge

MAX_PARAMETER_BYTES = 8_000_000  # A query's request holds 10 MB.
_TOO_LARGE = ("too large", "size exceeds", "too many rows")
_FIX_CREDENTIALS = "set BQ_SYNC_CREDENTIALS_PATH to a valid key file of a service account"
_DELETE_USERS = "DELETE FROM `{}` WHERE {} IN UNNEST(@users)"
# Positions are reused after a restore, so the id must match too. Deletes that an older release sent have no position;
# they belong to the event with their id whose copies have no origin. An event in a damaged segment has no known id, and
# is matched by its position alone.
_AT = "CAST(`position` AS STRING) || ' '"
_IS_NAMED = f"({_AT} || event_id IN UNNEST(@events) OR {_AT} IN UNNEST(@events))"
_DELETE_EVENTS = f"""DELETE FROM `{{0}}` WHERE {_IS_NAMED} OR (
    `position` IS NULL AND event_id IN (SELECT event_id FROM `{{0}}` WHERE origin IS NULL AND {_IS_NAMED})
)"""
# A reread can change an event's type, so its earlier copies are also found through the one that was sent again.
_OR_RESENT = f"OR {_AT} || event_id IN (SELECT {_AT} || event_id FROM `{{}}` WHERE change_stamp >= {{}} AND {{}})"


class BigQuery:
    """Every call has a timeout and no retries. The outbox records the backoff instead, so no worker sleeps."""

    def __init__(self, settings: SyncFields) -> None:
        self._settings = settings
        self.dataset = f"{settings.bq_sync_project_id}.{settings.bq_sync_dataset_id}"
        self.call_options: dict[str, Any] = {"retry": None, "timeout": settings.bq_sync_timeout_seconds}

    @property
    def client(self) -> Any:
        settings = self._settings
        return _client(settings.bq_sync_project_id, settings.bq_sync_credentials_path, settings.bq_sync_api_endpoint)

    def insert(self, table: str, rows: Sequence[Encoded]) -> dict[int, list[dict[str, str]]]:
        """The errors of each row that was not written, by its id."""
        values, ids = [row.values for row in rows], [row.insert_id for row in rows]
        with explained(path := f"{self.dataset}.{table}"):
            refused = self.client.insert_rows_json(path, values, ids, skip_invalid_rows=True, **self.call_options)
        return {rows[entry["index"]].id: entry["errors"] for entry in refused}

    def find(self, get: Callable[..., Any], path: str) -> Any:
        """None if it does not exist. `get` is the client's method for that kind of resource."""
        with suppress(api.NotFound):
            return get(path, **self.call_options)

    def exists(self, table: str) -> bool:
        with explained(path := f"{self.dataset}.{table}"):
            return self.find(self.client.get_table, path) is not None

    def delete_users(self, export: Export, users: Sequence[str]) -> None:
        """Only a column that is not text is cast, since a cast keeps BigQuery from using the clustering."""
        is_text = any((field.name, field.type) == ("user_id", "STRING") for field in export.fields)
        path = f"{self.dataset}.{export.table}"
        query = _DELETE_USERS.format(path, "user_id" if is_text else "CAST(user_id AS STRING)")
        self._query_in_parts(path, query, "users", users)

    def delete_events(self, table: str, events: Iterable[tuple[int, str]]) -> None:
        """Deletes every copy of the events with these positions and ids, under any user."""
        path, named = f"{self.dataset}.{table}", [f"{position} {event_id}" for position, event_id in events]
        self._query_in_parts(path, _DELETE_EVENTS.format(path), "events", named)

    def delete_older(self, export: Export, scopes: Sequence[tuple[int, str, Sequence[str]]]) -> None:
        """Deletes the changes before each scope's stamp whose field has one of its values. No field matches all."""
        path, conditions, parameters = f"{self.dataset}.{export.table}", [], dict[str, Sequence[str]]()
        for number, (stamp, field, values) in enumerate(scopes):
            among = f"`{field}` IN UNNEST(@ids{number})" if field else "true"
            resent = _OR_RESENT.format(path, stamp, among) if field == "event_type" else ""
            conditions.append(f"(change_stamp < {stamp:d} AND ({among} {resent}))")
            parameters |= {f"ids{number}": values} if field else {}
        self._query(path, f"DELETE FROM `{path}` WHERE {' OR '.join(conditions)}", parameters)

    def empty_columns(self, table: str, names: Collection[str]) -> None:
        """Empties the columns that exist. It skips rows without a value, which may be in the streaming buffer."""
        with explained(path := f"{self.dataset}.{table}"):
            found = self.find(self.client.get_table, path)
        columns = [one for one in (found.schema if found else ()) if one.name.lower() in map(str.lower, names)]
        if is_list := {f"`{one.name}`": one.mode == "REPEATED" for one in columns}:
            emptied = ", ".join(f"{name} = {'[]' if is_list[name] else 'NULL'}" for name in is_list)
            filled = (f"ARRAY_LENGTH({name}) > 0" if is_list[name] else f"{name} IS NOT NULL" for name in is_list)
            self._query(path, f"UPDATE `{path}` SET {emptied} WHERE {' OR '.join(filled)}", {})

    def _query(self, path: str, query: str, lists: dict[str, Sequence[str]]) -> None:
        parameters = [bigquery.ArrayQueryParameter(name, "STRING", values) for name, values in lists.items()]
        if len(json.dumps([one.to_api_repr() for one in parameters])) > MAX_PARAMETER_BYTES:
            raise TooLarge("the ids do not fit in a request")
        config = bigquery.QueryJobConfig(query_parameters=parameters)
        with explained(path, "roles/bigquery.dataEditor and roles/bigquery.jobUser"):
            job = self.client.query(query, config, api_method="QUERY", job_retry=None, **self.call_options)
            job.result(job_retry=None, **self.call_options)

    def _query_in_parts(self, path: str, query: str, name: str, values: Sequence[str]) -> None:
        def run(some: Sequence[str]) -> None:
            self._query(path, query, {name: some})

        for _, error in bisection.failing(values, run, lambda error: isinstance(error, TooLarge)):
            raise error


@lru_cache(maxsize=1)
def _client(project: str, key_file: Path | None, endpoint: str | None) -> Any:
    if endpoint:
        session = requests.Session()
        session.trust_env = False  # An emulator is not behind the proxy that leads to the internet.
        anonymous = AnonymousCredentials()
        return bigquery.Client(project, anonymous, session, client_options={"api_endpoint": endpoint.rstrip("/")})
    return bigquery.Client(project, _key_in(key_file) if key_file else None)


def _key_in(path: Path) -> Any:
    try:
        return service_account.Credentials.from_service_account_file(path)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise Problem(f"cannot read {path}: {error.strerror}; {_FIX_CREDENTIALS}") from None
    except (ValueError, TypeError, AttributeError):  # Their text can quote the key.
        raise Problem(f"{path} holds no usable key; {_FIX_CREDENTIALS}") from None


@contextmanager
def explained(path: str, roles: str = "roles/bigquery.dataEditor") -> Iterator[None]:
    try:
        yield
    except (api.GoogleAPIError, auth.GoogleAuthError, OSError) as error:
        problem = _classified(error, path, roles)
        if type(problem) is Problem:  # An operator must act.
            _client.cache_clear()  # So that a replaced key file is read.
        raise problem from None


def _classified(error: Exception, path: str, roles: str) -> Problem:
    if isinstance(error, api.GoogleAPICallError):
        return _from_response(error, path, roles)
    if isinstance(error, auth.DefaultCredentialsError):
        return Problem(f"there are no Google credentials; {_FIX_CREDENTIALS}")
    if isinstance(error, auth.RefreshError) and not error.retryable:
        return Problem(f"Google does not accept the credentials ({error.args[0]}); {_FIX_CREDENTIALS}")
    if isinstance(error, requests.Timeout | TimeoutError):
        return Outage("BigQuery did not answer within BQ_SYNC_TIMEOUT_SECONDS")
    cause: BaseException = error
    while cause.__context__:
        cause = cause.__context__
    return Outage(f"BigQuery cannot be reached: {str(cause) or type(cause).__name__}")


def _from_response(error: Any, path: str, roles: str) -> Problem:
    first = next((entry for entry in error.errors if isinstance(entry, dict)), {})
    reason, words = first.get("reason"), str(first.get("message") or error.message)[:500]
    if error.code == 413 or (error.code == 400 and any(sign in words.lower() for sign in _TOO_LARGE)):
        return TooLarge(f"the request was too large for BigQuery: {words}")
    if reason == "quotaExceeded":
        return Throttled(f"a BigQuery quota is used up: {words}")
    if error.code == 401:
        return Problem(f"Google does not accept the credentials ({words}); {_FIX_CREDENTIALS}")
    if error.code == 403 and reason != "rateLimitExceeded":
        return Problem(f"access to {path} is denied ({words}); the account needs {roles}")
    if error.code == 404:
        return Problem(f"{path} was not found ({words}); run `projections bq setup`")
    return Outage(f"BigQuery answered {int(error.code or 0)} {reason or 'with an error'}: {words}")


def reason_of(errors: Sequence[dict[str, str]]) -> str:
    parts = ((error.get("reason"), error.get("location"), error.get("message")) for error in errors)
    return "; ".join(": ".join(filter(None, part)) for part in parts) or "no reason was given"
