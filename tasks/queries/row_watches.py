"""Following some ordering keys' rows: read them again, and compare them with what each follower was last given."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from models.events.keys import digest_of, prefix_of
from models.projection.columns import key_text
from models.projection.row import Key
from tasks.db import arrays, rows
from tasks.db.database import Statements
from tasks.db.errors import Outage, Problem, Unwritable
from tasks.journal import aliases
from tasks.queries.relations import Relation, quoted
from tasks.runtime.service import Service

MAX_ROWS = 50_000  # Of one key, in one table.
MAX_BYTES = 32 * 2**20  # The same, as PostgreSQL writes them in text.
_GROWTH = 16
_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode

_Rows = dict[str, bytes]  # Each row as JSON, by its id.


@dataclass(eq=False)
class Watch:
    """One follower's view of one key in one relation."""

    relation: Relation
    ordering_key: str
    merged_into: str | None = None  # The key whose rows it shows instead, as of the last read.
    known: dict[str, int] | None = None  # A hash of each row that it has, by the row's id.
    changed: set[Key] | None = None  # The rows to read again. None stands for all.
    allowance: int = MAX_BYTES // _GROWTH**2  # The bytes that a whole read may take. It grows when they do not fit.

    @property
    def prefix(self) -> str:
        return prefix_of(str(self.relation.owner))

    @property
    def owner(self) -> str:
        return (self.merged_into or self.ordering_key).removeprefix(self.prefix)


@dataclass
class Update:
    table: str
    reset: bool  # Whether `rows` is all of them.
    rows: dict[str, msgspec.Raw]
    deleted: list[str]


Asked = tuple[Watch, set[Key] | None]


def updates(service: Service, asked: Sequence[Asked]) -> Iterator[tuple[Watch, Update | Problem | None]]:
    """A watch whose rows are as they were is left out. A relation that cannot be read fails only its own watches.

    None means that its allowance has grown, and that it must be read whole again.
    """
    by_relation = defaultdict[str, list[Asked]](list)
    for one in asked:
        by_relation[one[0].relation.name].append(one)
    for name, own in by_relation.items():
        try:
            found = list(_read(service, own))
        except (Problem, Unwritable) as error:
            kind = Outage if isinstance(error, Outage) else Problem
            yield from ((watch, kind(f"{name} cannot be read: {error}")) for watch, _ in own)
        else:
            for watch, now, ids in found:
                if now is None:
                    yield watch, _outgrown(watch)
                elif update := _compared(watch, now, ids):
                    yield watch, update


def _outgrown(watch: Watch) -> Problem | None:
    if watch.allowance >= MAX_BYTES:
        return Problem(f"the key has over {MAX_BYTES >> 20} MB of rows in {watch.relation.name}; read them in pages")
    watch.allowance *= _GROWTH
    return None


def _read(service: Service, asked: list[Asked]) -> Iterator[tuple[Watch, _Rows | None, list[str] | None]]:
    """Each watch, its rows unless they exceed its allowance, and the ids that were looked for if not all of them."""
    relation = asked[0][0].relation
    with service.database.transaction(snapshot=True, by_key=relation.kind == "table") as tx:
        tx.run(f"SET LOCAL statement_timeout = {service.timing.row_read * 1000:.0f}")
        merged = aliases.of_keys(tx, {watch.ordering_key for watch, _ in asked})
        asked = [(watch, _follow(watch, merged.resolved(watch.ordering_key), keys)) for watch, keys in asked]
        if whole := [watch for watch, keys in asked if keys is None]:
            fitting = _fitting(tx, relation, {(watch.owner, watch.allowance) for watch in whole})
            owned = _owned(tx, relation, {owner for owner, _ in fitting})
            for watch in whole:
                yield watch, owned.get(watch.owner, {}) if (watch.owner, watch.allowance) in fitting else None, None
        if some := [(watch, keys) for watch, keys in asked if keys]:
            table = next(one for one in service.registry.tables if one.name == relation.name)
            found = rows.load_plain(tx, table, {key for _, keys in some for key in keys})
            encoded = {key_text(row[name] for name in table.key): _encode(row) for row in found}
            for watch, keys in some:
                ids = list(map(key_text, keys))
                yield watch, {one: encoded[one] for one in ids if one in encoded}, ids


def _follow(watch: Watch, owner: str, changed: set[Key] | None) -> set[Key] | None:
    """Returns the rows to read, which are all of them if a merge or its void has changed whose they are."""
    before, watch.merged_into = watch.merged_into, None if owner == watch.ordering_key else owner
    is_partial = changed is not None and before == watch.merged_into
    at = watch.relation.key.index(str(watch.relation.owner)) if changed else 0
    return {key for key in changed or () if key[at] == watch.owner} if is_partial else None


def _fitting(tx: Statements, relation: Relation, allowances: set[tuple[str, int]]) -> set[tuple[str, int]]:
    """The owners whose rows fit, each with its allowance. PostgreSQL stops at the first row that does not."""
    sql = f"""
        SELECT * FROM unnest(%s::text[], %s::bigint[]) wanted ("Owner", "Allowance") WHERE (
            SELECT true FROM (
                SELECT sum(octet_length(("Row".*)::text)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
                FROM "{relation.name}" "Row" WHERE "{relation.owner}" = "Owner" LIMIT {MAX_ROWS + 1}
            ) sums WHERE bytes > "Allowance" LIMIT 1
        ) IS NULL
    """
    return set(tx.rows(sql, arrays.columns(allowances)))


def _owned(tx: Statements, relation: Relation, owners: set[str]) -> dict[str, _Rows]:
    """Without a key, a row's id is a digest of the row, with a number in case the view has it twice."""
    columns = ", ".join(quoted(one.name) for one in relation.columns)
    own = f'SELECT {columns} FROM "{relation.name}" WHERE "{relation.owner}" = "Owner" LIMIT {MAX_ROWS + 1}'
    found, seen = defaultdict[str, _Rows](dict), Counter[bytes]()
    for row in tx.records(f'SELECT own.* FROM unnest(%s::text[]) "Owner", LATERAL ({own}) own', [arrays.array(owners)]):
        data = _encode(row)
        if relation.key:
            row_id = key_text(row[name] for name in relation.key)
        else:
            seen[data] += 1
            row_id = f"{digest_of(data.decode())[:8].hex()}-{seen[data]}"
        found[row[str(relation.owner)]][row_id] = data
    return found


def _compared(watch: Watch, found: _Rows, looked_for: list[str] | None) -> Update | Problem | None:
    reset, known = watch.known is None, watch.known or {}
    changed = {row_id: data for row_id, data in found.items() if known.get(row_id) != hash(data)}
    deleted = [one for one in (known if looked_for is None else looked_for) if one in known and one not in found]
    known.update((row_id, hash(data)) for row_id, data in changed.items())
    for row_id in deleted:
        del known[row_id]
    watch.known = known
    if len(known) > MAX_ROWS:
        return Problem(f"the key has over {MAX_ROWS:,} rows in {watch.relation.name}; read them in pages")
    if reset or changed or deleted:
        return Update(watch.relation.name, reset, {name: msgspec.Raw(data) for name, data in changed.items()}, deleted)
    return None
