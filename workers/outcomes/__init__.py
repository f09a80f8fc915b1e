"""What an operator's action did, as a list of parts. The console and the commands both show these texts.

Each module of this package has one function per action, which turns the action's result into its `Outcome`.
"""

from dataclasses import dataclass
from typing import Literal

from models.quantities import counted

# done: it changed something. unchanged: there was nothing to do. pending: the workers go on with it, or it must be
# repeated. failed: it did not work. warning: it worked, but the operator should know something more.
Kind = Literal["done", "unchanged", "pending", "failed", "warning"]


@dataclass(frozen=True)
class Part:
    kind: Kind
    text: str
    count: int | None = None  # How many things `text` is about.
    cause: str | None = None  # This may quote an error.

    @classmethod
    def counting(cls, kind: Kind, count: int, noun: str, fate: str, cause: str | None = None) -> "Part | None":
        """A part such as "2 events voided", or None for a count of 0."""
        return cls(kind, f"{counted(count, noun)} {fate}", count, cause) if count else None

    def __str__(self) -> str:
        return f"{self.text}: {self.cause}" if self.cause else self.text


@dataclass(frozen=True)
class Outcome:
    ok: bool  # Whether all that was asked for now holds: no part is pending or failed.
    parts: list[Part]

    @classmethod
    def of(cls, *parts: Part | None, otherwise: str = "nothing was done") -> "Outcome":
        given = [part for part in parts if part] or [Part("unchanged", otherwise)]
        return cls(not any(part.kind in ("pending", "failed") for part in given), given)

    @classmethod
    def of_warnings(cls, *parts: Part | None) -> "Outcome":
        """The outcome of a dry run that would have an effect. It has only warnings, and may have none."""
        return cls(True, [part for part in parts if part])
