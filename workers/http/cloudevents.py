"""Decoding the `ce-` headers of a binary CloudEvent, as its HTTP binding specifies."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from starlette.exceptions import HTTPException

from models.events.attributes import as_attribute

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"')


def attributes_in(headers: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, sent in headers.items():
        if name.startswith("ce-") and found.setdefault(name, value := _decoded(name, sent)) != value:
            raise _refusal(name, "is sent twice with different values")
    return found


def _decoded(name: str, sent: str) -> str:
    """Remove the quotes, and then percent-decode once. A quote that appears only after decoding is data."""
    if (quoted := _QUOTED.fullmatch(sent)) is None and sent.startswith('"'):
        raise _refusal(name, "starts with a quote, but is not a quoted string; send a quote as %22")
    try:
        text = unquote(re.sub(r"\\(.)", r"\1", quoted[1]) if quoted else sent, errors="strict")
    except UnicodeDecodeError:
        raise _refusal(name, "is not UTF-8 once it is percent-decoded; send a % as %25") from None
    return sent if text == sent else as_attribute(text)


def _refusal(name: str, cause: str) -> HTTPException:
    return HTTPException(400, f"the header {name} {cause}. Nothing was stored")
