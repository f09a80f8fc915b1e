"""Keeping personal values out of errors.

Whoever has handed personal values to code that raised notes them on the error, with `conceal`. Whoever turns an error
into text calls `told` or `traceback_of`, which mask them.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from traceback import format_exception
from typing import Any

import msgspec

from models.errors import Invalid
from models.events.masking import MASK, masked, parts_in

_NOTE = "_personal_values"
_MOST_NOTED = 10_000  # Code may raise one error object again and again.
_LONGEST = 2000  # Of a text that is masked.


def conceal(error: BaseException, values: Iterable[Any]) -> None:
    """A reason for rejection is masked at once, since many quote it."""
    if values := list(parts_in(values)):
        vars(error)[_NOTE] = [*values, *vars(error).get(_NOTE, ())[:_MOST_NOTED]]
        if isinstance(error, Invalid):
            error.args = (told(error),)


def told(error: BaseException, write: Callable[[BaseException], str] = str) -> str:
    values = _noted(error)
    return masked(write(error)[:_LONGEST], values) if values else write(error)


def traceback_of(error: BaseException) -> str:
    """Its frames quote only code, so they stay, as do the names of the errors' classes."""
    parts = format_exception(error)
    if values := _noted(error):
        classes = "|".join(re.escape(type(one).__name__) for one in _chain(error))
        code = re.compile(rf'[ |+]*(?:File ".*|(?:Exception Group )?Traceback \(.*|[\w.<>]*(?:{classes}): )', re.DOTALL)
        cuts = ((part, found.end() if (found := code.match(part)) else 0) for part in parts)
        parts = [part[:at] + masked(part[at:][:_LONGEST], values).removesuffix("\n") for part, at in cuts]
    return "".join(part.removesuffix("\n") + "\n" for part in parts)


def _noted(error: BaseException) -> list[Any]:
    return [value for one in _chain(error) for value in vars(one).get(_NOTE, ())]


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it."""
    chain = [error]
    for one in chain:
        inner = (one.__cause__, one.__context__, *(one.exceptions if isinstance(one, BaseExceptionGroup) else ()))
        chain += [other for other in inner if other is not None and all(other is not known for known in chain)]
    return chain


def masked_fields(fields: Mapping[str, Any], personal: Collection[str]) -> dict[str, Any]:
    return {name: MASK if name in personal and value is not None else value for name, value in fields.items()}


def mask_repr(declared: type[msgspec.Struct], personal: Callable[[], Collection[str]]) -> None:
    """So that the team's own code can log an event or a row. A class that has its own `__repr__` keeps it."""

    def __repr__(self: msgspec.Struct) -> str:
        if type(self) is not declared or not (names := personal()):
            return msgspec.Struct.__repr__(self)
        fields = masked_fields(msgspec.structs.asdict(self), names).items()
        return f"{declared.__name__}({', '.join(f'{name}={value!r}' for name, value in fields)})"

    if declared.__repr__ is msgspec.Struct.__repr__ or declared.__repr__.__module__ == __name__:
        declared.__repr__ = __repr__  # type: ignore[assignment, method-assign]
