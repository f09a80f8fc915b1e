"""The reference of HTTP routes, from the OpenAPI document."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from workers.http.app import generic_schema

PAGE = "routes.md"
Schema = dict[str, Any]

_INTRODUCTION = """# HTTP routes

[HTTP API](api.md) explains errors, paging, filters and waiting for a write, and [Tokens](../how-to/tokens.md) explains
the scopes. `/openapi.json` has the full type of each answer. [Streams](../how-to/streams.md) covers the WebSocket, and
[Pub/Sub](../how-to/pubsub.md) covers `POST /pubsub/push`."""


def render() -> str:
    document, sections = generic_schema(), defaultdict[str, list[str]](list)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            sections[operation["tags"][0]] += [f"### `{method.upper()} {path}`", *_paragraphs(document, operation)]
    return "\n\n".join([_INTRODUCTION, *("\n\n".join([f"## {tag}", *texts]) for tag, texts in sections.items())]) + "\n"


def _paragraphs(document: Schema, operation: Schema) -> Iterator[str]:
    yield operation["description"]
    yield _scope(operation)
    if rows := [_row(document, one) for one in parameters(document, operation)]:
        yield "\n".join(["| Parameter | In | Type | Default | Description |", "|---|---|---|---|---|", *rows])
    answer = next(one for status, one in operation["responses"].items() if status.startswith("2"))
    if fields := _json_schema(document, answer).get("properties"):
        yield f"The answer has {', '.join(f'`{name}`' for name in fields)}."


def _scope(operation: Schema) -> str:
    if "security" not in operation:
        return "It needs no token."
    scopes = operation["security"][0]["HTTPBearer"]
    return f"Scope: `{' '.join(scopes)}`." if scopes else "It needs a token."


def parameters(document: Schema, operation: Schema) -> Iterator[Schema]:
    """The operation's parameters, followed by the fields of its body in the same form."""
    yield from ({"description": one["schema"].get("description")} | one for one in operation.get("parameters", ()))
    body = _json_schema(document, operation.get("requestBody", {}))
    for name, field in body.get("properties", {}).items():
        about = {"required": name in body.get("required", ()), "description": field.get("description")}
        yield {"name": name, "in": "body", "schema": field} | about


def _row(document: Schema, parameter: Schema) -> str:
    default = parameter["schema"].get("default")
    shown = "required" if parameter.get("required") else "" if default in (None, "", []) else f"`{json.dumps(default)}`"
    cells = f"`{parameter['name']}`", parameter["in"], _type(document, parameter["schema"]), shown
    return f"| {' | '.join(cells)} | {parameter['description']} |"


def _type(document: Schema, schema: Schema) -> str:
    members = _members(document, schema)
    if choices := [f"`{value}`" for one in members for value in one.get("enum", ())]:
        return ", ".join(choices)
    return f"list of {_type(document, members[0]['items'])}" if "items" in members[0] else members[0]["type"]


def _json_schema(document: Schema, body: Schema) -> Schema:
    """The schema of a request's or answer's JSON body. It is empty if there is none, or if there are several."""
    members = _members(document, body.get("content", {}).get("application/json", {}).get("schema", {}))
    return members[0] if len(members) == 1 else {}


def _members(document: Schema, schema: Schema) -> list[Schema]:
    """The alternatives that a schema allows, with references resolved and without null."""
    named = document["components"]["schemas"]
    members = (one for one in schema.get("anyOf", [schema]) if one.get("type") != "null")
    return [named[one["$ref"].rpartition("/")[2]] if "$ref" in one else one for one in members]
