"""What a request's token allows. `Guard` has read the token, and each route declares its scopes with `needs`."""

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
_NOT_FOR_USERS = "this needs a token that is not limited to one user (sub)"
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
    """The dependency that checks a route's token and parameters, and puts the scopes in the OpenAPI document.

    The checks share one dependency, because FastAPI's overhead for a dependency exceeds their own cost.

    A limited token is refused unless the route opts in, and then the route must restrict what the token gets.
    `limited="user"` admits a token with a user, and `limited="groups"` also admits a token with only groups.
    """

    async def check(request: Request, _: Annotated[Any, Depends(_BEARER)]) -> None:
        access: Access = request.scope["access"]
        for scope in scopes:
            require(access, scope)
        if access.is_limited and limited != "groups" and not (limited and access.user_id):
            raise HTTPException(403, _NOT_FOR_USERS if access.user_id else _ONLY_ROWS)
        actors.current.set(actors.Actor(access.who, "route"))
        only_utf8(request)
        if request.scope["query_string"] and not any_parameters:
            only_declared_parameters(request)

    return [Security(check, scopes=scopes)]


async def own_key(context: ServerContext, access: Access, key: str | None) -> str | None:
    """The key whose events a request may read: the key that it names, or by default that of the token's user.

    Merged users count as one, and groups grant no events. None means all keys, and is never returned for a limited
    token.
    """
    if not access.is_limited:
        return key
    if access.user_id is None:
        raise HTTPException(403, _ONLY_ROWS)
    if key is not None and not await is_own(context, access, key):
        raise HTTPException(403, "the token is for another user")
    return key or access.own


async def is_own(context: ServerContext, access: Access, key: str) -> bool:
    """Whether the key is that of the token's user, or of a user who is merged with them."""
    if (own := access.own) is None or own == key:
        return own is not None
    merged = await context.read(aliases.of_keys, context.service.database, [own, key])
    return merged.resolved(own) == merged.resolved(key)


def sight_of(service: Service, access: Access, relation: Relation) -> Sight | None:
    """The rows and columns that the token may read, or None. Every route and stream that gives rows calls this."""
    if not access.is_limited:
        return Sight(relation, is_whole=True)
    return Sight.limited(service, relation, access.own, access.groups or ())


def sights_of(service: Service, access: Access) -> list[Sight]:
    return [sight for one in relations.every(service) if (sight := sight_of(service, access, one))]


def named_sight(service: Service, access: Access, name: str) -> Sight:
    """Like `sight_of`, but takes a name, and refuses with the cause if the token may read nothing."""
    if sight := sight_of(service, access, relation := relations.named(service, name)):
        return sight
    personal = relations.personal_columns(service, relation)
    opaque = _opaque_call(service, relation) if personal else ""
    if not personal <= service.registry.shared.get(name, personal):
        raise HTTPException(403, why_not_shared(name, personal) + opaque)
    if access.groups is None:
        raise HTTPException(403, f"the token is for one user, and {name} is not declared as shared")
    if any(relation.columns_for(one.group) for one in access.groups):
        advice = f"a group needs personal={sorted(personal)} to read it"
        raise HTTPException(403, f"{name} uses personal columns; {advice}{opaque}")
    raise HTTPException(403, f"none of the token's groups reads {name}; see GET /api/tables")


def _opaque_call(service: Service, relation: Relation) -> str:
    """Sentences to add to a refusal if the view counts as personal because of a function that it calls."""
    if not (functions := relations.opaque_functions(service, relation)):
        return ""
    advice = "PostgreSQL records what a function reads only if its body is `RETURN ...` or `BEGIN ATOMIC ... END`"
    return f". The view calls {functions[0]}(), which counts as reading every personal column. {advice}"


def people_of(access: Access) -> People:
    """The users whose freshness a limited token may ask about. Groups declared with `tables` do not count."""
    return People(access.own, tuple(one for one in access.groups or () if one.group.tables is None))
