"""User-defined readers, and the built-in code that opens carriers such as a Pub/Sub push body."""

import binascii
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction, signature
from typing import Any, Generic, TypeVar

from models.errors import BadDeclaration, Invalid, storable
from models.events.attributes import as_attribute
from models.events.documents import encoded, value_in_string
from models.events.envelope import Event
from models.events.names import folded

Result = TypeVar("Result")
Carried = tuple[bytes, Mapping[str, str] | None]  # A message's data, and its attributes if it has its own.


@dataclass(frozen=True)
class Reader(Generic[Result]):
    function: Callable[[bytes, Mapping[str, str]], Result]

    def __call__(self, data: bytes, attributes: Mapping[str, str]) -> Result:
        return self.function(data, attributes)

    def events_in(self, data: bytes, attributes: Mapping[str, str] | None) -> list[bytes] | None:
        """The events that the reader finds, each as JSON. None if the reader passes."""
        name = f"the reader {getattr(self.function, '__name__', 'without a name')}"
        try:
            result: Any = self(data, dict(attributes or {}))
            if result is None:
                return None
            events = [result] if isinstance(result, Mapping | Event | str | bytes) else list(result)
            if all(isinstance(one, Mapping | Event) for one in events):
                return list(map(encoded, events))
        except Exception as error:
            raise Invalid(storable(f"{name} raised {error!r}"[:1000])) from None
        raise Invalid(f"{name} must return None, an event as a dict, or a list of them")


def reader(function: Callable[[bytes, Mapping[str, str]], Result]) -> Reader[Result]:
    """Decorate a pure `function(data, attributes)` that turns a message in your own format into events.

    The `function` returns an event as a dict, a list of events, or `None` to pass the message to the next reader.
    """
    try:
        signature(function).bind(b"", {})
    except TypeError:
        raise BadDeclaration("a reader takes two arguments: the message's data, and its attributes") from None
    if iscoroutinefunction(function):
        raise BadDeclaration("a reader cannot be async; it is a pure function, and does no I/O")
    return Reader(function)


def carried_by(document: Any) -> list[Carried] | None:
    """The messages inside a JSON value, if it is a carrier."""
    if isinstance(document, dict) and any(folded(name) == "eventtype" for name in document):
        return None
    return next((found for opened in _CARRIERS if (found := opened(document)) is not None), None)


def _json_in_a_string(document: Any) -> list[Carried] | None:
    return [(document.encode(errors="surrogatepass"), None)] if _is_json(document) else None


def _is_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("{", "[", '"'))


def _each_with(name: str, items: Any) -> list[Carried] | None:
    """Split a list whose items all have this field. Any other list would become a flood of rejected messages."""
    alike = isinstance(items, list) and all(isinstance(one, dict) and name in one for one in items)
    return [(encoded(one), {}) for one in items] if alike else None


def _cloudevent_of_bytes(document: Any) -> list[Carried] | None:
    match document:
        case {"specversion": _, "data_base64": str(data), **context}:
            names = {name: "content-type" if name == "datacontenttype" else f"ce-{name}" for name in context}
            attributes = {names[name]: as_attribute(str(value)) for name, value in context.items() if value is not None}
            return [(_from_base64("data_base64", data), attributes | {"ce-specversion": str(document["specversion"])})]
    return None


def _pubsub_delivery(document: Any) -> list[Carried] | None:
    """A push's body, or a pull's response or one of its messages."""
    match document:
        case {"receivedMessages": list(received)} | {"received_messages": list(received)}:
            return _each_with("message", received)
        case {"message": {"data": _} | {"attributes": _} as message} if "type" not in document:
            return [pubsub_message(message)]
    return None


def _pubsub_message(document: Any) -> list[Carried] | None:
    """A bare Pub/Sub message, or a BigQuery subscription's row. Pub/Sub omits `data` if it is empty."""
    if not isinstance(document, dict) or not ("data" in document or "attributes" in document) or "type" in document:
        return None
    names = set(map(folded, document))
    is_message = names == {"data", "attributes"} or {"messageid", "publishtime"} <= names
    return [pubsub_message(document)] if is_message else None


def pubsub_message(message: Mapping[str, Any]) -> Carried:
    data, attributes = message.get("data") or "", message.get("attributes") or {}
    attributes = value_in_string(attributes) if isinstance(attributes, str) else attributes
    if not isinstance(attributes, dict) or not all(isinstance(value, str) for value in attributes.values()):
        raise Invalid("attributes must be an object whose values are text")
    if not isinstance(data, str):
        return encoded(data), attributes
    return data.encode(errors="surrogatepass") if _is_json(data) else _from_base64("data", data), attributes


def _from_base64(name: str, text: str) -> bytes:
    """Decode standard or URL-safe base64, with or without padding."""
    try:
        return binascii.a2b_base64(text.replace("-", "+").replace("_", "/") + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise Invalid(f"{name} is neither JSON nor base64") from None


_cloudevents_batch = partial(_each_with, "specversion")
_CARRIERS = (_json_in_a_string, _cloudevents_batch, _cloudevent_of_bytes, _pubsub_delivery, _pubsub_message)
