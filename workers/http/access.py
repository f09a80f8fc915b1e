"""What a request's token allows. `Guard` has read the token; each route declares its scope with `needs`."""

from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, Security
from fastapi.security import HTTPBearer

from models.events.keys import user_key
from tasks.audit import actors
from tasks.journal import aliases
from tasks.queries.relations import Relation
from workers.http.context import Context, ServerContext
from workers.http.inputs import only_declared_parameters, only_utf8
from workers.http.tokens import Access
from workers.http.visibility import Viewer

_BEARER = HTTPBearer(auto_error=False, description="API_TOKEN, or a token from `projections token`.")


async def _access(request: Request) -> Access:
    access: Access = request.scope["access"]
    return access


Caller = Annotated[Access, Depends(_access)]


async def _viewer(context: Context, access: Caller) -> Viewer:
    if access.user_id is None:
        return Viewer.of(access)
    return Viewer.of(access, await context.read(aliases.of_person, context.service.database, user_key(access.user_id)))


Viewing = Annotated[Viewer, Depends(_viewer)]


def require(access: Access, scope: str) -> None:
    if scope not in access.scopes:
        raise HTTPException(403, f"this needs the scope {scope}, which the token lacks")


def needs(*scopes: str, any_parameters: bool = False) -> list[Any]:
    """A route's checks. They are one dependency, since each costs more than its work. The scopes show in the schema."""

    async def check(request: Request, _: Annotated[Any, Depends(_BEARER)]) -> None:
        for scope in scopes:
            require(request.scope["access"], scope)
        actors.current.set(actors.Actor(request.scope["access"].who, "route"))
        only_utf8(request)
        if request.scope["query_string"] and not any_parameters:
            only_declared_parameters(request)

    return [Security(check, scopes=scopes)]


async def own_key(context: ServerContext, access: Access, key: str | None) -> str | None:
    """The key that a request may read: the one it names, or by default the token's user's. Merged users are one."""
    if access.user_id is None:
        return key
    own = user_key(access.user_id)
    if key not in (None, own):
        merged = await context.read(aliases.of_keys, context.service.database, [own, key])
        if merged.resolved(own) != merged.resolved(key):
            raise HTTPException(403, "the token is for another user")
    return key or own


def may_read(access: Access, relation: Relation) -> bool:
    """If so, and it is not shared, a token that is for one user reads only that user's rows."""
    return access.user_id is None or relation.shared or relation.owner == "user_id"


def check_may_read(access: Access, relation: Relation) -> None:
    if not may_read(access, relation):
        raise HTTPException(403, f"the token is for one user, and {relation.name} is not declared as shared")
