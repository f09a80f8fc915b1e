"""Keeping personal values out of errors.

A caller that passed personal values to code that raised attaches them to the error with `conceal`. Code that turns an
error into text calls `masked_text` or `traceback_of`, which mask those values.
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
_LONGEST = 2000  # Characters. Masking is slow, so a longer text is cut first.


def conceal(error: BaseException, values: Iterable[Any]) -> None:
    """Attach values to mask. An `Invalid` is masked at once, because many callers quote its text."""
    if values := list(parts_in(values)):
        vars(error)[_NOTE] = [*values, *vars(error).get(_NOTE, ())[:_MOST_NOTED]]
        if isinstance(error, Invalid):
            error.args = (masked_text(error),)


def masked_text(error: BaseException, write: Callable[[BaseException], str] = str) -> str:
    """The error's text, with the attached personal values masked."""
    values = _noted(error)
    return masked(write(error)[:_LONGEST], values) if values else write(error)


def traceback_of(error: BaseException) -> str:
    """A traceback with personal values masked. Frames and exception names hold no data, so they stay."""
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
    """The error, with its causes, contexts and grouped errors."""
    chain = [error]
    for one in chain:
        inner = (one.__cause__, one.__context__, *(one.exceptions if isinstance(one, BaseExceptionGroup) else ()))
        chain += [other for other in inner if other is not None and all(other is not known for known in chain)]
    return chain


def masked_fields(fields: Mapping[str, Any], personal: Collection[str]) -> dict[str, Any]:
    return {name: MASK if name in personal and value is not None else value for name, value in fields.items()}


def mask_repr(declared: type[msgspec.Struct], personal: Callable[[], Collection[str]]) -> None:
    """Mask personal fields in the class's repr, so that user code can log it. A custom `__repr__` is kept."""

    def __repr__(self: msgspec.Struct) -> str:
        if type(self) is not declared or not (names := personal()):
            return msgspec.Struct.__repr__(self)
        fields = masked_fields(msgspec.structs.asdict(self), names).items()
        return f"{declared.__name__}({', '.join(f'{name}={value!r}' for name, value in fields)})"

    if declared.__repr__ is msgspec.Struct.__repr__ or declared.__repr__.__module__ == __name__:
        declared.__repr__ = __repr__  # type: ignore[assignment, method-assign]
