"""The values of a message's attributes. Debezium writes each as JSON, alone or beside a `schema`."""

import json
from collections.abc import Mapping
from typing import Any

from models.errors import Invalid
from models.events.documents import value_in_string
from models.events.values import shown

JSON_STARTS = ('"', "{")


class _Broken(str):
    """An attribute that starts with a quote but is not a JSON string. It is an error only if it is used."""


def values_of(attributes: Mapping[str, str]) -> dict[str, Any]:
    """Decode the attributes. A bare `null` counts as JSON only if another attribute is JSON too."""
    decoded = {name: _value_of(text) for name, text in attributes.items() if text.startswith(JSON_STARTS)}
    if any(value != attributes[name] for name, value in decoded.items()):
        decoded |= {name: None for name, text in attributes.items() if text == "null"}
    return {**attributes, **decoded}


def _value_of(text: str) -> Any:
    try:
        value = value_in_string(text)
    except Invalid:
        return _Broken(text) if text.startswith('"') else text
    if isinstance(value, dict):
        return value["payload"] if value.keys() == {"schema", "payload"} else text
    return value


def checked(field: str, value: Any) -> Any:
    if isinstance(value, _Broken):
        raise Invalid(f"the attribute for {field} starts with a quote, but is not a JSON string: {shown(str(value))}")
    return value


def as_attribute(text: str) -> str:
    """Encode text so that `values_of` gives it back unchanged."""
    return json.dumps(text) if text.startswith(JSON_STARTS) else text


def context_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """A binary CloudEvent's attributes, under the names that a structured one gives them."""
    return {name[3:].lower(): value for name, value in values.items() if name.lower()[:3] in ("ce-", "ce_")}
