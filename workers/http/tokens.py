"""Tokens: API_TOKEN, which may do everything, and JWTs with scopes, an expiry, and optionally a user and groups."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from hashlib import sha256
from hmac import compare_digest
from math import inf
from time import time
from typing import Any

import jwt

from models.errors import Invalid, storable
from models.events.keys import user_key
from models.projection.group import Claim, Group, read_claim
from tasks.db.arguments import checked_id
from tasks.db.errors import Problem
from tasks.runtime.settings import EngineSettings

SCOPES = ("read", "write", "operate", "erase")
# `iat` is not checked, since the server's clock may be behind. `sub` may be a number, as in an event.
_CHECKS: Any = {"require": ["exp"], "verify_iat": False, "verify_sub": False, "verify_aud": False}
_LEEWAY_SECONDS = 60  # For `nbf`, which libraries set to the signer's present time.
MAX_GROUPS = 100
# An older server ignores the claim `groups`, and would treat a token without `sub` as unlimited.
# It also ignores unknown scopes, so there `groups:read` grants nothing.
_WITH_GROUPS = "groups:"
_LATEST_EXPIRY = 10**11  # The year 5138 in seconds, and 1973 in milliseconds.


class BadToken(Problem):
    """The token is missing, wrong or expired. The error's text never quotes the token."""


@dataclass(frozen=True)
class Access:
    """What a token allows, and `who` holds it for the record of actions."""

    who: str
    scopes: frozenset[str] = frozenset(SCOPES)
    user_id: str | None = None
    expires: float = inf  # Seconds since 1970.
    groups: tuple[Claim, ...] | None = None  # An empty tuple also limits the token.

    @property
    def own(self) -> str | None:
        """The ordering key of the token's user."""
        return None if self.user_id is None else user_key(self.user_id)

    @property
    def is_limited(self) -> bool:
        """Whether the token is limited to a user or to groups. A token without a user can still be limited."""
        return self.user_id is not None or self.groups is not None


def api_token(settings: EngineSettings) -> bytes:
    """API_TOKEN, or empty if it is not set. It is stripped, since a secret from a file often ends in a line break."""
    return settings.api_token.get_secret_value().strip().encode(errors="surrogateescape") if settings.api_token else b""


def are_required(settings: EngineSettings) -> bool:
    return bool(api_token(settings) or settings.token_secrets)


def _secrets(settings: EngineSettings) -> list[bytes]:
    return [secret.get_secret_value().encode(errors="surrogateescape") for secret in settings.token_secrets]


def mint(
    settings: EngineSettings,
    scopes: Collection[str],
    seconds: int,
    user_id: str | None,
    name: str | None,
    groups: Collection[Claim] | None = None,
) -> str:
    if not settings.token_secrets:
        raise Problem("TOKEN_SECRETS is not set; set it to a secret of at least 32 bytes, here and for the server")
    if unknown := set(scopes).difference(SCOPES):
        raise Problem(f"there is no scope {min(unknown)!r}; there are {', '.join(SCOPES)}")
    prefix = _WITH_GROUPS if groups is not None and user_id is None else ""
    claims: dict[str, Any] = {"exp": int(time()) + seconds}
    claims["scope"] = " ".join(prefix + one for one in dict.fromkeys(scopes))
    if claims["exp"] >= _LATEST_EXPIRY:
        raise Problem("the token would expire after the year 5000; give a shorter lifetime")
    _check_limit(scopes, user_id, groups)
    claims |= {"aud": settings.token_audience} if settings.token_audience else {}
    claims |= {} if user_id is None else {"sub": checked_id("the user's id", user_id)}
    claims |= {} if name is None else {"name": checked_id("the name", name)}
    claims |= {} if groups is None else {"groups": list(map(str, groups))}
    return jwt.encode(claims, _secrets(settings)[0], "HS256")


def access_of(settings: EngineSettings, token: bytes, declared: Mapping[str, Group]) -> Access:
    if not are_required(settings):
        return Access("anonymous")
    if token and compare_digest(token, api_token(settings)):
        return Access("API_TOKEN")
    for secret in _secrets(settings) if token.count(b".") == 2 else ():
        try:
            claims = jwt.decode(token, secret, ["HS256"], _CHECKS, leeway=_LEEWAY_SECONDS)
            _check_audience(claims.get("aud"), settings.token_audience)
            return _granted(claims, token, declared)
        except (jwt.InvalidSignatureError, RecursionError):
            continue
        except jwt.ExpiredSignatureError:
            raise BadToken("the token has expired") from None
        except (jwt.InvalidTokenError, Problem, TypeError, OverflowError) as error:
            raise BadToken(f"the token is not valid: {error}") from None
    raise BadToken("send `Authorization: Bearer` with the server's API_TOKEN, or a token signed with its TOKEN_SECRETS")


def _granted(claims: dict[str, Any], token: bytes, declared: Mapping[str, Group]) -> Access:
    """Refuse a malformed `sub` or `groups`, even null, so that a mistake cannot give an unlimited token."""
    if not isinstance(scope := claims.get("scope", ""), str):
        raise Problem("scope must be text, with spaces between the scopes")
    if (expires := float(claims["exp"])) <= time():  # PyJWT would apply the leeway to `exp` too.
        raise jwt.ExpiredSignatureError
    if expires >= _LATEST_EXPIRY:
        raise Problem("exp must be in seconds since 1970, not in milliseconds")
    user_id = checked_id("sub", claims["sub"]) if "sub" in claims else None
    groups = read_groups(declared, claims["groups"]) if "groups" in claims else None
    scopes = frozenset(one if groups is None else one.removeprefix(_WITH_GROUPS) for one in scope.split())
    _check_limit(scopes, user_id, groups)
    name = claims.get("name") if isinstance(claims.get("name"), str) else None
    who = f"user {user_id}" if user_id else f"token {name or sha256(token).hexdigest()[:8]}"
    return Access(storable(who[:300]), scopes.intersection(SCOPES), user_id, expires, groups)


def read_groups(declared: Mapping[str, Group], given: Any) -> tuple[Claim, ...]:
    if not isinstance(given, list | tuple) or len(given) > MAX_GROUPS:
        raise Problem(f'groups must be a list of up to {MAX_GROUPS}, such as ["class:c1"]')
    try:
        return tuple(sorted({read_claim(declared, one) for one in given}, key=str))
    except Invalid as invalid:
        raise Problem(str(invalid)) from None


def _check_audience(claimed: Any, own: str | None) -> None:
    if own is None and claimed:
        raise Problem("it has an aud, which needs TOKEN_AUDIENCE to be set on the server")
    if own is not None and own not in (claimed if isinstance(claimed, list) else [claimed]):
        raise Problem("its aud must be the server's TOKEN_AUDIENCE")


def _check_limit(scopes: Collection[str], user_id: str | None, groups: Collection[Claim] | None) -> None:
    if user_id is not None and "operate" in scopes:
        raise Problem("operate acts on everyone, so it cannot be for one user (sub); say who holds it with name")
    if groups is not None and "operate" in scopes:
        raise Problem("operate acts on everyone, so it cannot be limited to groups")
