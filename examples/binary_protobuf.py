"""A reader for binary protobuf. The publisher sets the attribute `content-type`."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict
from review_schema import ItemRecalled

from models import reader


@reader
def protobuf(data: bytes, attributes: Mapping[str, str]) -> dict[str, Any] | None:
    if attributes.get("content-type") != "application/protobuf":
        return None
    fields = MessageToDict(ItemRecalled.FromString(data), always_print_fields_with_no_presence=True)
    return fields | {"event_type": "ItemRecalled"}
