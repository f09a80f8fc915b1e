"""A small BigQuery on loopback, for Google's real client: its limits and its errors, and faults on demand.

with BigQueryDouble() as bigquery:        # BQ_SYNC_API_ENDPOINT=bigquery.url, then `projections bq setup`
    bigquery.fail("unavailable", times=3)  # or "hang", "drop", ...: see FAULTS; `times=None` lasts until `heal()`
    bigquery.rows["events"], bigquery.view("events_latest"), bigquery.latest("item_progress", "user_id", "item_id")
"""

import re
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import inf
from time import monotonic

import msgspec

from tests.doubles.bigquery_rows import Schema
from tests.doubles.bigquery_sql import TABLE, numbers_selected

MAX_REQUEST_BYTES = 10 * 2**20
MAX_ROWS = 50_000
MAX_INSERT_ID = 128
ERRORS = {
    "unavailable": (503, "backendError", "The service is currently unavailable."),
    "internal": (500, "internalError", "An internal error occurred and the request could not be completed."),
    "rate_limit": (403, "rateLimitExceeded", "Exceeded rate limits: too many api requests per user per method."),
    "quota": (403, "quotaExceeded", "Quota exceeded: Your project exceeded quota for streaming insert bytes."),
    "denied": (403, "accessDenied", "Access Denied: Permission bigquery.tables.updateData denied."),
    "unauthorized": (401, "authError", "Request had invalid authentication credentials."),
    "not_found": (404, "notFound", "Not found: Table"),
    "too_large": (400, "badRequest", "Request payload size exceeds the limit: 10485760 bytes."),
    "too_large_413": (413, "badRequest", "Request Entity Too Large"),
}
# `drop` hangs up. `lost_reply` writes the rows and then hangs up. `hang` writes them only once it is healed.
# `row_errors` answers 200 with a backendError for every row. `stopped` ignores skipInvalidRows.
FAULTS = (*ERRORS, "drop", "lost_reply", "hang", "row_errors", "stopped")
_PATH = re.compile(r"/bigquery/v2/projects/([^/]+)/(\w+)(?:/([^/]+))?(?:/tables(?:/([^/]+))?)?(/insertAll)?")


class Refusal(Exception):
    """Its arguments are the status, the reason and the message; with none, the connection is dropped."""


@dataclass
class Fault:
    kind: str
    times: int | None
    table: str | None


@dataclass(frozen=True)
class Request:
    table: str
    insert_ids: list[str]
    size: int
    fault: str | None


class BigQueryDouble:
    """Repeated insert ids are kept, as they may be by BigQuery."""

    def __init__(self):
        self.datasets, self.tables = {}, {}
        self.rows = defaultdict(list)
        self.requests = []  # Of insertAll.
        self.max_request_bytes, self.oversize_fault = MAX_REQUEST_BYTES, "too_large"
        self.streaming_buffer_seconds = 0
        self.buffered_users = set()  # Their rows are in the streaming buffer, whatever the time.
        self.deletes = []  # The table of each DELETE or UPDATE statement, also of one that fails.
        self.refuses_deletes = {}  # The name of an error, by table.
        self.hanging = threading.Event()
        self.buffered_after = inf  # So are the rows with a later `change_stamp`.
        self._streamed_at = {}
        self._faults = []
        self._healed = threading.Event()
        self._lock = threading.Lock()

    def start(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.double = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        self.heal()
        self._server.shutdown()
        self._server.server_close()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    def fail(self, kind, times=None, table=None):
        if kind not in FAULTS:
            raise ValueError(f"{kind!r} is not one of {FAULTS}")
        with self._lock:
            self._faults.append(Fault(kind, times, table))

    def heal(self):
        with self._lock:
            self._faults.clear()
            self.hanging.clear()
            self._healed.set()
            self._healed = threading.Event()

    def latest(self, table, *key):
        """What a change log's `_latest` view holds, by key."""
        changes = sorted(self.rows[table], key=lambda row: int(row["change_stamp"]))
        last = {tuple(row[name] for name in key): row for row in changes}
        return {found: row for found, row in last.items() if row["change_operation"] != "DELETE"}

    def view(self, name):
        """The rows of a view, by its own query."""
        query = self.tables[name]["view"]["query"]
        rows = self.rows[table := TABLE.search(query)[1]]
        return [rows[number] for number in numbers_selected(query, self.tables[table], rows)]

    def answer(self, method, path, data):
        project, kind, dataset, table, insert = _PATH.fullmatch(path).groups()
        try:
            body = msgspec.json.decode(data or b"{}")
        except msgspec.DecodeError as error:
            raise Refusal(400, "parseError", f"Invalid JSON payload received. {error}") from None
        fault, healed = self._next_fault(table)
        if insert:
            fault = fault or (self.oversize_fault if len(data) > self.max_request_bytes else None)
            self.requests.append(Request(table, [row.get("insertId") for row in body["rows"]], len(data), fault))
        if fault in ERRORS or fault == "drop":
            raise Refusal(*ERRORS.get(fault, ()))
        if fault == "hang":
            self.hanging.set()
            healed.wait()
        with self._lock:
            if kind != "datasets":
                if len(data) > self.max_request_bytes:
                    raise Refusal(*ERRORS["too_large"])
                reply = self._job(project, body)
            elif insert:
                reply = self._insert(table, body, fault)
            else:
                reply = self._resource(method, dataset, table, body)
        if fault == "lost_reply":
            raise Refusal
        return reply

    def _next_fault(self, table):
        with self._lock:
            fault = next((one for one in self._faults if one.table in (None, table) and one.times != 0), None)
            if fault and fault.times:
                fault.times -= 1
            return fault and fault.kind, self._healed

    def _resource(self, method, dataset, table, body):
        if dataset is None:
            return self.datasets.setdefault(body["datasetReference"]["datasetId"], body)
        found = _found(self.datasets, dataset, "Dataset")
        if method == "POST":
            return self.tables.setdefault(body["tableReference"]["tableId"], body)
        if table:
            found = _found(self.tables, table, "Table")
            found.update(body)
        return found

    def _insert(self, table, body, fault):
        schema, rows = Schema(_found(self.tables, table, "Table")), body["rows"]
        if len(rows) > MAX_ROWS:
            raise Refusal(400, "invalid", f"too many rows present in the request, limit: {MAX_ROWS}")
        if any(len(row.get("insertId") or "") > MAX_INSERT_ID for row in rows):
            raise Refusal(400, "invalid", "Value for insertId is too long")
        errors = {index: error for index, row in enumerate(rows) if (error := schema.error_in(row["json"]))}
        if fault == "row_errors" or (errors and (fault == "stopped" or not body.get("skipInvalidRows"))):
            others = {"reason": "backendError" if fault == "row_errors" else "stopped", "message": ""}
            errors = dict.fromkeys(range(len(rows)), others) | errors
        self.rows[table] += [row["json"] for index, row in enumerate(rows) if index not in errors]
        self._streamed_at[table] = monotonic()
        return {"insertErrors": [{"index": index, "errors": [error]} for index, error in errors.items()]}

    def _job(self, project, body):
        """A query runs at once, so whoever asks after its job finds it done."""
        if "query" in body:
            self._delete(body)
        job = {"jobReference": {"projectId": project, "jobId": "job"}, "configuration": {"query": {}}}
        return job | {"jobComplete": True, "status": {"state": "DONE"}, "totalRows": "0"}

    def _delete(self, body):
        query = body["query"]
        rows = self.rows[table := TABLE.search(query)[1]]
        self.deletes.append(table)
        if table in self.refuses_deletes:
            raise Refusal(*ERRORS[self.refuses_deletes[table]])
        try:
            doomed = set(
                numbers_selected(query, _found(self.tables, table, "Table"), rows, body.get("queryParameters", ()))
            )
        except ValueError as error:
            raise Refusal(400, "invalidQuery", str(error)) from None
        kept = [row for number, row in enumerate(rows) if number not in doomed]
        recent = doomed and monotonic() < self._streamed_at[table] + self.streaming_buffer_seconds
        recent = recent or any(int(rows[number].get("change_stamp", 0)) > self.buffered_after for number in doomed)
        if recent or any(rows[number].get("user_id") in self.buffered_users for number in doomed):
            words = f"UPDATE or DELETE statement over table {table} would affect rows in the streaming buffer"
            raise Refusal(400, "invalidQuery", f"{words}, which is not supported")
        if query.startswith("UPDATE"):
            emptied = re.findall(r"`(\w+)` = (?:NULL|\[])", query)
            for number in doomed:
                rows[number] = {name: value for name, value in rows[number].items() if name not in emptied}
        else:
            self.rows[table] = kept


def _found(resources, name, kind):
    if name not in resources:
        raise Refusal(404, "notFound", f"Not found: {kind} {name}")
    return resources[name]


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients time out and are killed.
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            code, reply = 200, self.server.double.answer(self.command, self.path.partition("?")[0], data)
        except Refusal as refusal:
            if not refusal.args:
                self.close_connection = True
                return
            code, reason, message = refusal.args
            reply = {"error": {"code": code, "message": message, "errors": [{"reason": reason, "message": message}]}}
        body = msgspec.json.encode(reply)
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PATCH = _serve

    def log_message(self, *_):
        pass
