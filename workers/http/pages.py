"""The response models of paged lists."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

Item = TypeVar("Item")
WITHHELD: Any = Field(0, description="The number of members omitted because they may have left the group.")


class Items(BaseModel, Generic[Item]):
    items: list[Item]

    @classmethod
    def model_parametrized_name(cls, params: tuple[Any, ...]) -> str:
        return f"{params[0].__name__}{cls.__name__}"


class Page(Items[Item], Generic[Item]):
    next_offset: int | None = Field(description="The `offset` of the next page, if there is one.")


class Listing(Page[Item], Generic[Item]):
    total: int
    more: bool = Field(description="Whether there is a next page.")


class PositionPage(Items[Item], Generic[Item]):
    next_position: int | None = Field(description="Where the next page starts. Even an empty page can have one.")
    unreadable: list[str] = Field([], description="Why events that may belong in this page are left out.")


def listing(items: list[Any], offset: int, total: int) -> dict[str, Any]:
    more = bool(items) and offset + len(items) < total
    return {"items": items, "total": total, "more": more, "next_offset": offset + len(items) if more else None}


def page(items: list[Any], limit: int, offset: int) -> dict[str, Any]:
    """Build a page from a query for `limit + 1` items. The extra item shows that there is a next page."""
    return {"items": items[:limit], "next_offset": offset + limit if len(items) > limit else None}
