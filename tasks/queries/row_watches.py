"""Reading some ordering keys' rows, and comparing them with what each client holds, for live rows and for sync."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from models.events.keys import digest_of, prefix_of
from models.projection.columns import as_json, key_text
from models.projection.row import Key
from tasks.db import arrays, rows
from tasks.db.database import Statements
from tasks.db.errors import Outage, Problem, Unwritable
from tasks.journal import aliases
from tasks.queries.relations import Relation, quoted
from tasks.queries.sync_cursors import Digests, digest
from tasks.runtime.service import Service

MAX_ROWS = 50_000  # Of one key, in one table.
MAX_BYTES = 32 * 2**20  # The same, as PostgreSQL writes them in text.
_GROWTH = 16

_Rows = dict[str, bytes]  # Each row as JSON, by its id.


@dataclass(eq=False)
class Watch:
    """One client's view of one key in one relation."""

    relation: Relation
    ordering_key: str  # Empty for all rows of the relation, which only a sync reads.
    merged_into: str | None = None  # The key whose rows it shows instead, as of the last read.
    known: Digests | None = None  # The rows that the client holds. None if that is not known.
    is_new: bool = True  # Its first update is given even if it is empty.
    changed: set[Key] | None = None  # The rows to read again. None stands for all.
    allowance: int = MAX_BYTES // _GROWTH**2  # The bytes that a whole read may take. It grows when they do not fit.

    @property
    def prefix(self) -> str:
        return prefix_of(str(self.relation.owner))

    @property
    def owner(self) -> str:
        return (self.merged_into or self.ordering_key).removeprefix(self.prefix)

    def take(self, update: "Update") -> None:
        """The client is given the update."""
        self.known, self.is_new = {} if self.known is None else self.known, False
        self.known.update(update.digests)
        for row_id in update.deleted:
            del self.known[row_id]


@dataclass
class Update:
    table: str
    reset: bool  # Whether `rows` is all of them.
    rows: dict[str, msgspec.Raw]
    deleted: list[str]
    digests: Digests  # Of `rows`.


Asked = tuple[Watch, set[Key] | None]


def updates(service: Service, asked: Sequence[Asked]) -> Iterator[tuple[Watch, Update | Problem | None]]:
    """A watch whose rows are as they were is left out. A relation that cannot be read fails only its own watches.

    None means that its allowance has grown, and that it must be read whole again.
    """
    by_relation = defaultdict[str, list[Asked]](list)
    for one in asked:
        by_relation[one[0].relation.name].append(one)
    for own in by_relation.values():
        relation = own[0][0].relation
        try:
            with _naming(relation), service.database.transaction(snapshot=True, by_key=relation.kind == "table") as tx:
                tx.run(f"SET LOCAL statement_timeout = {service.timing.row_read * 1000:.0f}")
                found = list(_read(service, tx, own))
        except Problem as problem:
            yield from ((watch, problem) for watch, _ in own)
        else:
            for watch, now, ids in found:
                if now is None:
                    yield watch, _outgrown(watch)
                elif update := _compared(watch, now, ids):
                    yield watch, update


def whole(service: Service, tx: Statements, watch: Watch) -> Update:
    """The first update of a watch, read in the caller's snapshot."""
    watch.allowance = MAX_BYTES
    with _naming(watch.relation):
        [(_, now, _)] = _read(service, tx, [(watch, None)])
    update = _outgrown(watch) if now is None else _compared(watch, now, None)
    if isinstance(update, Problem):
        raise update
    assert update
    return update


@contextmanager
def _naming(relation: Relation) -> Iterator[None]:
    try:
        yield
    except (Problem, Unwritable) as error:
        raise (Outage if isinstance(error, Outage) else Problem)(f"{relation.name} cannot be read: {error}") from None


def _outgrown(watch: Watch) -> Problem | None:
    if watch.allowance >= MAX_BYTES:
        return _too_large(watch, f"{MAX_BYTES >> 20} MB of")
    watch.allowance *= _GROWTH
    return None


def _too_large(watch: Watch, limit: str) -> Problem:
    who = "the key has" if watch.ordering_key else "there are"
    return Problem(f"{who} over {limit} rows in {watch.relation.name}; read them in pages")


def _read(
    service: Service, tx: Statements, asked: list[Asked]
) -> Iterator[tuple[Watch, _Rows | None, list[str] | None]]:
    """Each watch, its rows unless they exceed its allowance, and the ids that were looked for if not all of them."""
    relation = asked[0][0].relation
    source = f'"{relation.name}" "Row"' + (f' WHERE "{relation.owner}" = "Owner"' if asked[0][0].ordering_key else "")
    merged = aliases.of_keys(tx, {watch.ordering_key for watch, _ in asked})
    asked = [(watch, _follow(watch, merged.resolved(watch.ordering_key), keys)) for watch, keys in asked]
    if entire := [watch for watch, keys in asked if keys is None]:
        fitting = _fitting(tx, source, {(watch.owner, watch.allowance) for watch in entire})
        owned = _owned(tx, relation, source, {owner for owner, _ in fitting})
        for watch in entire:
            yield watch, owned.get(watch.owner, {}) if (watch.owner, watch.allowance) in fitting else None, None
    if some := [(watch, keys) for watch, keys in asked if keys]:
        table = next(one for one in service.registry.tables if one.name == relation.name)
        found = rows.load_plain(tx, table, {key for _, keys in some for key in keys})
        encoded = {key_text(row[name] for name in table.key): as_json(row) for row in found}
        for watch, keys in some:
            ids = list(map(key_text, keys))
            yield watch, {one: encoded[one] for one in ids if one in encoded}, ids


def _follow(watch: Watch, owner: str, changed: set[Key] | None) -> set[Key] | None:
    """Returns the rows to read, which are all of them if a merge or its void has changed whose they are."""
    before, watch.merged_into = watch.merged_into, None if owner == watch.ordering_key else owner
    is_partial = changed is not None and before == watch.merged_into
    at = watch.relation.key.index(str(watch.relation.owner)) if changed else 0
    return {key for key in changed or () if key[at] == watch.owner} if is_partial else None


def _fitting(tx: Statements, source: str, allowances: set[tuple[str, int]]) -> set[tuple[str, int]]:
    """The owners whose rows fit, each with its allowance. PostgreSQL stops at the first row that does not."""
    sql = f"""
        SELECT * FROM unnest(%s::text[], %s::bigint[]) wanted ("Owner", "Allowance") WHERE (
            SELECT true FROM (
                SELECT sum(octet_length(("Row".*)::text)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
                FROM {source} LIMIT {MAX_ROWS + 1}
            ) sums WHERE bytes > "Allowance" LIMIT 1
        ) IS NULL
    """
    return set(tx.rows(sql, arrays.columns(allowances)))


def _owned(tx: Statements, relation: Relation, source: str, owners: set[str]) -> dict[str, _Rows]:
    """Without a key, a row's id is a digest of the row. Ids that repeat are numbered, as a view's key can do too."""
    names = [one.name for one in relation.columns]
    own = f"SELECT {', '.join(map(quoted, names))} FROM {source} LIMIT {MAX_ROWS + 1}"
    sql = f'SELECT "Owner", own.* FROM unnest(%s::text[]) "Owner", LATERAL ({own}) own'
    found, seen = defaultdict[str, _Rows](dict), Counter[tuple[str, str]]()
    for owner, *values in tx.rows(sql, [arrays.array(owners)]):
        data = as_json(row := dict(zip(names, values, strict=True)))
        row_id = key_text(row[name] for name in relation.key) if relation.key else digest_of(data.decode())[:8].hex()
        if row_id in found[owner] or not relation.key:
            seen[owner, row_id] += 1
            row_id += f"-{seen[owner, row_id]}"
        found[owner][row_id] = data
    return found


def _compared(watch: Watch, found: _Rows, looked_for: list[str] | None) -> Update | Problem | None:
    known = watch.known or {}
    changed = {row_id: now for row_id, data in found.items() if known.get(row_id) != (now := digest(data))}
    deleted = [one for one in (known if looked_for is None else looked_for) if one in known and one not in found]
    if len(known) + sum(one not in known for one in changed) - len(deleted) > MAX_ROWS:
        return _too_large(watch, f"{MAX_ROWS:,}")
    if watch.is_new or changed or deleted:
        rows = {row_id: msgspec.Raw(found[row_id]) for row_id in changed}
        return Update(watch.relation.name, watch.known is None, rows, deleted, changed)
    return None
