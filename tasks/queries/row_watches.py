"""Reads ordering keys' rows and compares them with what each client holds, for live rows and for sync."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from time import monotonic
from typing import cast

import msgspec

from models.events.keys import digest_of, prefix_of, user_key, user_of
from models.projection.columns import as_json, key_text
from models.projection.row import Key
from tasks.db import arrays, rows
from tasks.db.database import Statements
from tasks.db.errors import Outage, Problem, Unwritable
from tasks.journal import aliases
from tasks.queries.groups import Forbidden, People, Roll
from tasks.queries.relations import Relation, quoted
from tasks.queries.sights import Sight, Sql
from tasks.queries.sync_cursors import Digests, digest
from tasks.runtime.service import Service

MAX_ROWS = 50_000  # The most rows that one watch may hold.
MAX_BYTES = 32 * 2**20  # The most bytes of those rows, in PostgreSQL's text form.
_GROWTH = 16  # The factor by which a watch's allowance grows.
_REST = 4  # A group can be a whole school, so a full read is followed by a pause this many times as long.
_SETTLING_SECONDS = 0.02  # How often to check whether a change of membership has been applied.

_Rows = dict[str, bytes]  # Each row as JSON, by its id.


@dataclass(eq=False)
class Watch:
    """One client's view of one key in one relation, or of all the rows that its groups read there."""

    relation: Relation
    ordering_key: str  # Empty for all rows of the relation that the client may read.
    sight: Sight | None = None  # Set if the rows are read through groups. Each read then checks the membership.
    merged_into: str | None = None  # The key that `ordering_key` was merged into, as of the last read.
    known: Digests | None = None  # The rows that the client holds. None if that is not known.
    is_new: bool = True  # True until the first update, which is sent even if it is empty.
    changed: set[Key] | None = None  # The rows to read again, or None for all. See also `is_read_by_member`.
    allowance: int = MAX_BYTES // _GROWTH**2  # The bytes that a full read may take. It grows when the rows need more.
    # The other fields are for watches of groups, as of the last full read.
    members: set[str] = field(default_factory=set)  # The keys whose changes can affect the watch.
    withheld: set[str] = field(default_factory=set)
    settling_since: float | None = None
    rests_until: float = 0  # No full read starts before this time on the monotonic clock.

    @property
    def named(self) -> tuple[str, ...]:
        return (self.ordering_key,) if user_of(self.ordering_key) else ()

    @cached_property
    def is_read_by_member(self) -> bool:
        """Whether a change causes a read of one member's rows, not the whole group's. `changed` then holds user ids.

        This serves relations whose rows cannot be read singly. It cannot serve a ranking within the group.
        """
        relation, sight = self.relation, self.sight
        if not sight or self.ordering_key or (relation.kind == "table" and not sight.personal):
            return False
        is_users = all(relation.columns_for(one.group) == ("user_id",) for one in sight.claims)
        return is_users and relation.owner == "user_id" and relation.key[:1] == ["user_id"]

    @property
    def prefix(self) -> str:
        return prefix_of(str(self.relation.owner))

    @property
    def owner(self) -> str:
        return (self.merged_into or self.ordering_key).removeprefix(self.prefix)

    def take(self, update: "Update") -> None:
        """Record that the client has been given the update."""
        self.known, self.is_new = {} if self.known is None else self.known, False
        self.known.update(update.digests)
        for row_id in update.deleted:
            del self.known[row_id]


@dataclass
class Update:
    table: str
    reset: bool  # Whether `rows` replaces all that the client holds.
    rows: dict[str, msgspec.Raw]
    deleted: list[str]
    digests: Digests  # The digests of `rows`.


Asked = tuple[Watch, set[Key] | None]
Outcome = tuple[Watch, Update | Problem | None]
Rolls = Callable[[People, tuple[str, ...]], Roll]


def rolls_in(service: Service, tx: Statements) -> Rolls:
    return cache(lambda people, named: people.roll(service, tx, named))


def updates(service: Service, asked: Sequence[Asked]) -> Iterator[Outcome]:
    """Each watch's update. A watch with no change is left out, and an unreadable relation fails only its own watches.

    None asks for a full read of that watch, because its allowance has grown or its groups' members may have changed.
    """
    alike = defaultdict[object, list[Asked]](list)
    for watch, keys in asked:
        alike[watch.relation.name, watch.sight and watch.sight.claims].append((watch, keys))
    for own in alike.values():
        relation, has_groups = own[0][0].relation, bool(own[0][0].sight)
        try:
            with (
                _naming_errors(relation),
                service.database.transaction(snapshot=True, by_key=relation.kind == "table") as tx,
            ):
                tx.limit_statements(service.timing.row_read)
                read = _for_groups if has_groups else partial(_read, source=Sql(quoted(relation.name)))
                found = list(read(service, tx, own))
        except Problem as problem:
            found = [(watch, problem) for watch, _ in own]
        yield from found


def whole(service: Service, tx: Statements, watch: Watch, rolls: Rolls) -> Update:
    """The first update of a watch, read in the caller's snapshot."""
    watch.allowance, source = MAX_BYTES, Sql(quoted(watch.relation.name))
    if watch.sight:
        source = _source(watch, watch.sight, rolls(watch.sight.people, watch.named))
    with _naming_errors(watch.relation):
        [(_, update)] = _read(service, tx, [(watch, None)], source)
    if isinstance(update, Problem):
        raise update
    assert update
    return update


def _for_groups(service: Service, tx: Statements, asked: list[Asked]) -> Iterator[Outcome]:
    """Members and rows come from one snapshot, so a client never gets a change made after a user left the group."""
    rolls = rolls_in(service, tx)
    for watch, keys in asked:
        sight, started = cast(Sight, watch.sight), monotonic()
        # Single rows are read straight from the table, so only members' rows with no hidden column are read singly.
        people, is_plain = sight.people, watch.relation.owner == "user_id" and not sight.personal
        partly = keys if is_plain or watch.is_read_by_member else None
        owners = {user_key(key[watch.relation.key.index("user_id")]) for key in partly or ()}
        if not (owners and owners <= people.keys(roll := rolls(people, watch.named or tuple(owners)))):
            if keys and started < watch.rests_until:
                yield watch, None
                continue
            keys, roll = None, rolls(people, watch.named)
        watch.settling_since = watch.settling_since or started if roll.is_settling else None
        if watch.settling_since and started < watch.settling_since + service.timing.membership_wait:
            watch.rests_until = started + _SETTLING_SECONDS
            yield watch, None
            continue
        try:
            yield from _read(service, tx, [(watch, keys)], _source(watch, sight, roll, is_whole=keys is None))
        except Forbidden as refusal:
            yield watch, refusal
        if keys is None:
            watch.rests_until = monotonic() + _REST * (monotonic() - started)


def _source(watch: Watch, sight: Sight, roll: Roll, *, is_whole: bool = True) -> Sql:
    sight.people.check(roll, watch.named)
    if is_whole:
        watch.withheld = sight.people.withheld(roll)
        watch.members = {one.key for one in sight.claims} | roll.owners | sight.people.keys(roll)
    return sight.source(roll, is_named=bool(watch.named))


@contextmanager
def _naming_errors(relation: Relation) -> Iterator[None]:
    try:
        yield
    except (Problem, Unwritable) as error:
        raise (Outage if isinstance(error, Outage) else Problem)(f"{relation.name} cannot be read: {error}") from None


def _grow_allowance(watch: Watch) -> Problem | None:
    if watch.allowance >= MAX_BYTES:
        return _too_large(watch, f"{MAX_BYTES >> 20} MB of")
    watch.allowance *= _GROWTH
    return None


def _too_large(watch: Watch, limit: str) -> Problem:
    who = "the key has" if watch.ordering_key else "there are"
    return Problem(f"{who} over {limit} rows in {watch.relation.name}; read them in pages")


def _read(service: Service, tx: Statements, asked: list[Asked], source: Sql) -> Iterator[Outcome]:
    for watch, now, ids in _found(service, tx, asked, source):
        if now is None:
            yield watch, _grow_allowance(watch)
        elif update := _compared(watch, now, ids):
            yield watch, update


def _found(
    service: Service, tx: Statements, asked: list[Asked], source: Sql
) -> Iterator[tuple[Watch, _Rows | None, list[str] | None]]:
    """Yield each watch, its rows (None if they exceed its allowance), and the ids looked for (None if all were)."""
    relation = asked[0][0].relation
    where = f' WHERE "{relation.owner}" = "Owner"' if asked[0][0].ordering_key else ""
    source = Sql(f'{source.text} "Row"{where}', source.values)
    merged = aliases.of_keys(tx, {watch.ordering_key for watch, _ in asked})
    asked = [(watch, _follow_merge(watch, merged.resolved(watch.ordering_key), keys)) for watch, keys in asked]
    if entire := {watch: keys for watch, keys in asked if keys is None or watch.is_read_by_member}:
        fitting = _fitting(tx, source, {(watch.owner, watch.allowance) for watch in entire})
        owned = _owned(tx, relation, source, {owner for owner, _ in fitting})
        for watch, users in entire.items():
            now = owned.get(watch.owner, {}) if (watch.owner, watch.allowance) in fitting else None
            yield watch, now, None if users is None else _ids_of(watch, users)
    if some := [(watch, keys) for watch, keys in asked if keys and watch not in entire]:
        table = next(one for one in service.registry.tables if one.name == relation.name)
        found = rows.load_plain(tx, table, {key for _, keys in some for key in keys})
        encoded = {key_text(row[name] for name in table.key): as_json(row) for row in found}
        for watch, keys in some:
            ids = list(map(key_text, keys))
            yield watch, {one: encoded[one] for one in ids if one in encoded}, ids


def _ids_of(watch: Watch, users: set[Key]) -> list[str]:
    """The ids of the client's rows whose key starts with one of these users."""
    starts = tuple(key_text(one).removesuffix("]") for one in users)
    return [row_id for row_id in watch.known or () if row_id.startswith(starts)]


def _follow_merge(watch: Watch, owner: str, changed: set[Key] | None) -> set[Key] | None:
    """Return the rows to read. That is None, for all rows, if a merge or an unmerge has changed the watch's owner."""
    if not watch.ordering_key:
        return changed
    before, watch.merged_into = watch.merged_into, None if owner == watch.ordering_key else owner
    is_partial = changed is not None and before == watch.merged_into
    at = watch.relation.key.index(str(watch.relation.owner)) if changed else 0
    return {key for key in changed or () if key[at] == watch.owner} if is_partial else None


def _fitting(tx: Statements, source: Sql, allowances: set[tuple[str, int]]) -> set[tuple[str, int]]:
    """The owners whose rows fit within their allowance. PostgreSQL stops reading at the first row that exceeds it."""
    sql = f"""
        SELECT * FROM unnest(%s::text[], %s::bigint[]) wanted ("Owner", "Allowance") WHERE (
            SELECT true FROM (
                SELECT sum(octet_length(("Row".*)::text)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
                FROM {source.text} LIMIT {MAX_ROWS + 1}
            ) sums WHERE bytes > "Allowance" LIMIT 1
        ) IS NULL
    """
    return set(tx.rows(sql, [*arrays.columns(allowances), *source.values]))


def _owned(tx: Statements, relation: Relation, source: Sql, owners: set[str]) -> dict[str, _Rows]:
    """Each owner's rows by id. Without a key, the id is the row's digest. Repeated ids, as in a view, are numbered."""
    names = [one.name for one in relation.columns]
    own = f"SELECT {', '.join(map(quoted, names))} FROM {source.text} LIMIT {MAX_ROWS + 1}"
    sql = f'SELECT "Owner", own.* FROM unnest(%s::text[]) "Owner", LATERAL ({own}) own'
    found, seen = defaultdict[str, _Rows](dict), Counter[tuple[str, str]]()
    for owner, *values in tx.rows(sql, [arrays.array(owners), *source.values]):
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
