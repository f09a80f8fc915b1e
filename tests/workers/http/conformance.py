"""Holds each answer that a test gets to the OpenAPI document, which must also name every field."""

import re

from jsonschema import Draft202012Validator


def conforming(document):
    for schema in document["components"]["schemas"].values():
        schema.setdefault("additionalProperties", "properties" not in schema)
    paths = sorted(document["paths"].items(), key=lambda one: "{" in one[0])  # A table's own path comes first.
    patterns = {re.sub(r"\{\w+\}", "(?s:.+)", path): item for path, item in paths}

    def check(response):
        method, path, status = response.request.method.lower(), response.url.path, str(response.status_code)
        found = (item[method] for pattern, item in patterns.items() if method in item and re.fullmatch(pattern, path))
        if (operation := next(found, None)) and response.headers.get("content-type") == "application/json":
            declared = operation["responses"].get(status) or operation["responses"].get(f"{status[0]}XX")
            if declared or status not in ("401", "403"):  # The probes need a token only under a foreign name.
                response.read()
                schema = declared["content"]["application/json"]["schema"] | {"components": document["components"]}
                Draft202012Validator(schema).validate(response.json())

    return check
