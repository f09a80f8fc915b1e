"""The outcome of an action, collected while it runs: its counts, and why it failed or is pending."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from tasks.db.errors import Problem

_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""")
_NOT_COUNTS = ("position", "id")


@dataclass
class Entry:
    """Redaction does not reach the record of actions, so `cause` must never quote a value or another error."""

    who: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    cause: str | None = None
    outcome: str = "done"

    def count(self, result: Any) -> None:
        """Record every integer field of the result as a count."""
        fields = vars(result) if is_dataclass(result) else result if isinstance(result, Mapping) else {}
        self.counts |= {name: one for name, one in fields.items() if type(one) is int and name not in _NOT_COUNTS}

    def fail(self, cause: str) -> None:
        self.outcome, self.cause = "failed", cause

    def leave_pending(self, *causes: str) -> None:
        if causes:
            self.outcome, self.cause = "pending", "; ".join(map(_without_quotations, causes))

    def note_error(self, error: BaseException) -> None:
        if not isinstance(error, Problem):
            return self.fail(f"it ended with {type(error).__name__}")
        return self.fail(str(error) if error.is_public else _without_quotations(str(error)))


def _without_quotations(text: str) -> str:
    """Drop what may be personal: ids and values, which are in quotes, and a quoted error, which follows a colon."""
    return _QUOTED.sub("\N{HORIZONTAL ELLIPSIS}", text).partition(": ")[0]
