"""Prepared statements for steady traffic, where planning a small statement takes longer than running it.

A plan that was made for a small table can be very slow on a large one. So a connection keeps its plans only
briefly, and a statement that carries many rows is always planned afresh. Behind a pooler, which changes the session
between transactions, nothing is prepared.
"""

import re
from collections import Counter
from functools import lru_cache
from time import monotonic
from typing import Any

PREPARED_AFTER = 1  # A statement is prepared once it has run more often than this within `plan_lifetime`.
_MOST_CHARACTERS = 20_000  # In a statement's parameters.
_PLACEHOLDER = re.compile(r"%%|%s|%\((\w+)\)s")


class Frequent(str):
    """Marks a single statement as worth preparing. PostgreSQL must be able to infer the types of its parameters."""


class Plans:
    """The prepared statements of one connection."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._is_direct: bool | None = None
        self._expire_at = 0.0
        self._runs = Counter[str]()
        self._names: dict[str, str] = {}

    def execute(self, cursor: Any, sql: Frequent, parameters: Any, before: str = "") -> None:
        """Run the statement, prepared if it is due. `before` is SQL to send ahead of anything that may take a lock."""
        text, keys = _numbered(sql)
        values = [parameters[key] for key in keys] if parameters else []
        if sum(len(one) for one in values if isinstance(one, str)) > _MOST_CHARACTERS or not self._is_due(cursor, sql):
            cursor.execute(before + sql, parameters)
            return
        if sql not in self._names:  # PREPARE outlasts a rollback.
            cursor.execute(f"{before}PREPARE frequent_{len(self._names)} AS {text}")
            self._names[sql] = f"frequent_{len(self._names)}"
        arguments = f"({', '.join(['%s'] * len(values))})" if values else ""
        before += "SET LOCAL plan_cache_mode = force_generic_plan;"
        cursor.execute(f"{before} EXECUTE {self._names[sql]}{arguments}", values)

    def _is_due(self, cursor: Any, sql: str) -> bool:
        if self._is_direct is None:  # A pooler makes up the pid that it gives its client.
            cursor.execute("SELECT pg_backend_pid()")
            self._is_direct = cursor.fetchone()[0] == cursor.connection.info.backend_pid
        if monotonic() >= self._expire_at:
            if self._names:
                cursor.execute("DEALLOCATE ALL; DISCARD PLANS")  # The second is for the plans of triggers.
            self._expire_at, self._runs, self._names = monotonic() + self._lifetime, Counter(), {}
        self._runs[sql] += 1
        return self._is_direct and self._runs[sql] > PREPARED_AFTER


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> tuple[str, list[Any]]:
    """The statement with `$1` for its placeholders, and the index or name of each one's parameter."""
    numbers: dict[int | str, int] = {}

    def replaced(match: re.Match[str]) -> str:
        return "%" if match[0] == "%%" else f"${numbers.setdefault(match[1] or len(numbers), len(numbers) + 1)}"

    return _PLACEHOLDER.sub(replaced, sql), list(numbers)
