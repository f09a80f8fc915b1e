"""Who is in a group, by its table of members."""

from collections.abc import Collection

from models.errors import Invalid
from models.events.keys import user_key
from models.projection.group import Claim, Group, read_claim
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.db.errors import BadRequest
from tasks.journal import aliases
from tasks.runtime.service import Service


def claim_of(service: Service, text: str) -> Claim:
    try:
        return read_claim(service.registry.groups, text)
    except Invalid as invalid:
        raise BadRequest(str(invalid)) from None


def members(service: Service, tx: Statements, claim: str) -> list[str]:
    """The ordering keys of the members of a group such as `school:s2`, after merges.

    It is as far behind as the table of members, so first wait for the projectors if the answer must be right.
    """
    group, value = claim_of(service, claim)
    return sorted({member for _, _, member in _rows(tx, group, [value])})


def _rows(tx: Statements, group: Group, values: Collection[str]) -> list[tuple[str, str, str]]:
    """Each membership's group, the ordering key of its row, and that of its member."""
    table, by = group.table, f'"{group.by}"'
    sql = f"""
        SELECT {by}::text, "{table.owner}", user_id FROM "{table.name}"
        WHERE {by} = ANY(%s::{group.sql_type}[]) AND user_id <> ''
    """
    found = tx.rows(sql, [arrays.array(values)])
    merged = aliases.of_keys(tx, {user_key(user) for _, _, user in found})
    return [(value, table.prefix + owner, merged.resolved(user_key(user))) for value, owner, user in found]
