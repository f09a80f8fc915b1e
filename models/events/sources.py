"""A CloudEvent's `source`, which tells apart two senders' events that have one key and one id."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from models.errors import Invalid
from models.events.attributes import values_of
from models.events.documents import exact_value_of, text_of, value_in_string
from models.events.message import Message
from models.events.unwrapping import MAX_WRAPPERS

SOURCE_ATTRIBUTE = "ce-source"


def source_of(message: Message) -> str | None:
    """It reads the message again, so it is for the rare event whose id is known."""
    with suppress(Invalid):
        if source := _in_document(exact_value_of(text_of(message.data))):
            return source
    return _in_attributes(values_of(message.attributes or {}))


def _in_document(document: Any) -> str | None:
    """That of the innermost CloudEvent, as for its id."""
    source = None
    for _ in range(2 * MAX_WRAPPERS):
        if isinstance(document, str) and document.lstrip().startswith(("{", '"')):
            with suppress(Invalid):
                document = value_in_string(document)
        elif isinstance(document, dict):
            if "specversion" in document and isinstance(document.get("source"), str):
                source = document["source"]
            document = document.get("data", document.get("payload"))
    return source


def _in_attributes(attributes: Mapping[str, Any]) -> str | None:
    found = (value for name, value in attributes.items() if name.lower().replace("_", "-") == SOURCE_ATTRIBUTE)
    return str(next(found, None) or "").strip('"') or None
