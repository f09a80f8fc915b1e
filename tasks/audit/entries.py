"""What an action says of itself while it runs, for the record: its counts, and why it failed or is not complete."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from tasks.db.errors import Problem

_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""")
_NOT_COUNTS = ("position", "id")


@dataclass
class Entry:
    """`cause` must be in the service's own words: no redaction reaches the record, so it quotes no error."""

    who: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    cause: str | None = None
    outcome: str = "done"

    def count(self, result: Any) -> None:
        """Every whole number among the result's fields."""
        fields = vars(result) if is_dataclass(result) else result if isinstance(result, Mapping) else {}
        self.counts |= {name: one for name, one in fields.items() if type(one) is int and name not in _NOT_COUNTS}

    def fail(self, cause: str) -> None:
        self.outcome, self.cause = "failed", cause

    def leave_pending(self, *causes: str) -> None:
        if causes:
            self.outcome, self.cause = "pending", "; ".join(map(_own_words, causes))

    def note_error(self, error: BaseException) -> None:
        if not isinstance(error, Problem):
            return self.fail(f"it ended with {type(error).__name__}")
        return self.fail(str(error) if error.is_public else _own_words(str(error)))


def _own_words(text: str) -> str:
    """An error that is quoted follows a colon, and ids and values stand in quotes. The details name the subject."""
    return _QUOTED.sub("\N{HORIZONTAL ELLIPSIS}", text).partition(": ")[0]
