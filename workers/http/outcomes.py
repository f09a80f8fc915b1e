"""The answer to an operator's action: the fields of its result, plus `outcome`, which describes it in words."""

from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import TypeAdapter, create_model

from workers.http.responses import Json
from workers.outcomes import Outcome


def with_outcome(result: Any, name: str | None = None) -> Any:
    """Build the response model for a result type, which is a dataclass, a TypedDict or a pydantic model."""
    required = TypeAdapter(result).json_schema().get("required", ())
    fields: dict[str, Any] = {one: (kind, ... if one in required else None) for one, kind in _types(result).items()}
    return create_model(name or result.__name__, **fields, outcome=(Outcome, ...))


def _types(result: Any) -> dict[str, Any]:
    if hasattr(result, "model_fields"):
        return {name: field.annotation for name, field in result.model_fields.items()}
    return get_type_hints(result)


def reported(result: Any, outcome: Outcome, status: int = 200) -> Json:
    return Json({**(result if isinstance(result, Mapping) else vars(result)), "outcome": outcome}, status)
