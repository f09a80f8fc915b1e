"""What a request's token allows. `Guard` has read the token; each route declares its scope with `needs`."""

from typing import Annotated, Any, Literal

from fastapi import Depends, HTTPException, Request, Security
from fastapi.security import HTTPBearer

from models.projection.group import why_not_shared
from tasks.audit import actors
from tasks.journal import aliases
from tasks.queries import relations
from tasks.queries.groups import People
from tasks.queries.relations import Relation
from tasks.queries.sights import Sight
from tasks.runtime.service import Service
from workers.http.context import Context, ServerContext
from workers.http.inputs import only_declared_parameters, only_utf8
from workers.http.tokens import Access
from workers.http.visibility import Viewer

_BEARER = HTTPBearer(auto_error=False, description="API_TOKEN, or a token from `projections token`.")
_ONLY_ROWS = "the token is for groups and has no user (sub), so it can only read their rows"


async def _access(request: Request) -> Access:
    access: Access = request.scope["access"]
    return access


Caller = Annotated[Access, Depends(_access)]


async def _viewer(context: Context, access: Caller) -> Viewer:
    keys = await context.read(aliases.of_person, context.service.database, access.own) if access.own else ()
    return Viewer.of(access, keys)


Viewing = Annotated[Viewer, Depends(_viewer)]


def require(access: Access, scope: str) -> None:
    if scope not in access.scopes:
        raise HTTPException(403, f"this needs the scope {scope}, which the token lacks")


def require_any(access: Access, *scopes: str) -> None:
    if access.scopes.isdisjoint(scopes):
        raise HTTPException(403, f"this needs one of the scopes {', '.join(scopes)}, which the token lacks")


def needs(*scopes: str, limited: Literal["user", "groups"] | None = None, any_parameters: bool = False) -> list[Any]:
    """A route's checks. They are one dependency, since each costs more than its work. The scopes show in the schema.

    A limited token is refused, unless the route says that it limits one with a user, or also one with only groups.
    """

    async def check(request: Request, _: Annotated[Any, Depends(_BEARER)]) -> None:
        access: Access = request.scope["access"]
        for scope in scopes:
            require(access, scope)
        if access.is_limited and limited != "groups" and not (limited and access.user_id):
            raise HTTPException(403, "this needs a token for everyone" if access.user_id else _ONLY_ROWS)
        actors.current.set(actors.Actor(access.who, "route"))
        only_utf8(request)
        if request.scope["query_string"] and not any_parameters:
            only_declared_parameters(request)

    return [Security(check, scopes=scopes)]


async def own_key(context: ServerContext, access: Access, key: str | None) -> str | None:
    """The key whose events a request may read: the one it names, or by default the token's user's.

    Merged users are one. Groups give nothing here. None means all keys, and no limited token gets it.
    """
    if not access.is_limited:
        return key
    if access.user_id is None:
        raise HTTPException(403, _ONLY_ROWS)
    if key is not None and not await is_own(context, access, key):
        raise HTTPException(403, "the token is for another user")
    return key or access.own


async def is_own(context: ServerContext, access: Access, key: str) -> bool:
    if (own := access.own) is None or own == key:
        return own is not None
    merged = await context.read(aliases.of_keys, context.service.database, [own, key])
    return merged.resolved(own) == merged.resolved(key)


def sight_of(service: Service, access: Access, relation: Relation) -> Sight | None:
    """What the token reads of a table, view or rollup. Every route and stream that gives rows goes through this."""
    if not access.is_limited:
        return Sight(relation, is_whole=True)
    return Sight.limited(service, relation, access.own, access.groups or ())


def sights_of(service: Service, access: Access) -> list[Sight]:
    return [sight for one in relations.every(service) if (sight := sight_of(service, access, one))]


def named_sight(service: Service, access: Access, name: str) -> Sight:
    if sight := sight_of(service, access, relation := relations.named(service, name)):
        return sight
    personal = relations.personal_columns(service, relation)
    if not personal <= service.registry.shared.get(name, personal):
        raise HTTPException(403, why_not_shared(name, personal))
    if access.groups is None:
        raise HTTPException(403, f"the token is for one user, and {name} is not declared as shared")
    if any(relation.columns_for(one.group) for one in access.groups):
        raise HTTPException(403, f"{name} uses personal columns; a group needs personal={sorted(personal)} to read it")
    raise HTTPException(403, f"none of the token's groups reads {name}; see GET /api/tables")


def people_of(access: Access) -> People:
    """Those about whom a limited token may ask how far the read models are. A limit of tables rules that out."""
    return People(access.own, tuple(one for one in access.groups or () if one.group.tables is None))
