"""A CloudEvent's `source`, which tells apart two senders' events that have one key and one id."""

from contextlib import suppress
from typing import Any

from models.errors import Invalid
from models.events.attributes import context_in, values_of
from models.events.documents import exact_value_of, text_of, value_in_string
from models.events.message import Message
from models.events.unwrapping import MAX_WRAPPERS

SOURCE_ATTRIBUTE = "ce-source"


def source_of(message: Message) -> str | None:
    """The message's CloudEvents source. This parses the message again, so call it only for a repeated id."""
    with suppress(Invalid):
        if source := _in_document(exact_value_of(text_of(message.data))):
            return source
    return str(context_in(values_of(message.attributes or {})).get("source") or "").strip('"') or None


def _in_document(document: Any) -> str | None:
    """The source of the innermost CloudEvent, which is also the one that supplies the id."""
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
