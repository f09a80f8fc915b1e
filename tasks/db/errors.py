"""The service's error classes, and the translation of PostgreSQL's errors into them."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Self

from models.events.masking import MASK

if TYPE_CHECKING:
    import psycopg2


class Problem(Exception):
    """An error that the operator can put right, which is reported without a traceback.

    The message says what happened, to what, and what to do.
    """

    is_public = False

    def public(self) -> Self:
        """Mark the message as free of outside text, so that health may show it to a caller with no token."""
        self.is_public = True
        return self


class NotFound(Problem):
    """The thing that was named does not exist."""


class Gone(Problem):
    """The thing that was asked for once existed, but is no longer available."""


class BadRequest(Problem):
    """The request is invalid, whatever the state of the service."""


class StillFailing(Problem):
    """A task ran, but the failure that it retried remains. The arguments are the cause and the task's result."""

    def __str__(self) -> str:
        return str(self.args[0])


class Damaged(Problem):
    """Stored data that is needed cannot be read. Only the work that needs it fails."""


class Outage(Problem):
    """A service is unavailable or overloaded. Nothing is wrong with the work, so it is simply done again later."""


class Busy(Outage):
    """A lock did not come free in time."""


class TooSlow(Outage):
    """PostgreSQL cancelled a statement, usually at `statement_timeout`. A smaller batch may succeed."""


class DiskFull(Outage):
    """PostgreSQL has no room for a write."""


class Overrun(Outage):
    """A transaction has passed its `deadline`, and must be done again in smaller parts."""


class Unwritable(Exception):
    """These values cannot be stored, and trying again will not help."""


class UniqueViolation(Unwritable):
    """A unique index already holds the value."""


# SQLSTATEs that are no fault of the work: connections, read-only or timed-out sessions, logins, deadlocks, full disks,
# shutdowns and I/O.
_OUTAGES = ("08", "25006", "25P03", "25P04", "28", "3D", "40", "53", "57", "58", "XX")
DISK_FULL = "53100"
_SCHEMA_MISSING = ("3F000", "42P01", "42703")
_DEPLOYMENT_FAULTS = ("42", "0A", "55000")  # Such as a missing function, or a table that a publication cannot update.
# Errors from a trigger's RAISE, with any code, or from a row security policy.
_ABOUT_ONE_ROW = ("exec_stmt_raise", "ExecWithCheckOptions")
_VALUES = re.compile(r"(Failing row contains |Key \((.*?)\)=)\(.*\)", re.DOTALL)


def without_values(text: str, columns: Collection[str] | None = None) -> str:
    """Mask the row or key that PostgreSQL quotes in an error. Given `columns`, a key with none of them is kept."""

    def blanked(found: re.Match[str]) -> str:
        stays = found[2] and columns is not None and set(re.findall(r"\w+", found[2])).isdisjoint(columns)
        return found[0] if stays else found[1] + MASK

    return _VALUES.sub(blanked, text)


def ends_the_transaction(error: Exception) -> bool:
    """Whether no item of a batch is to blame for the error, so that a smaller batch would fail too."""
    return isinstance(error, Problem) and not isinstance(error, Damaged)


def translated(error: "psycopg2.Error") -> Exception:
    code, text = error.pgcode, error.diag.message_primary or " ".join(str(error).split())
    if code == "55P03":
        return Busy(f"another session holds a lock in PostgreSQL: {text}")
    if code == "57014":
        return TooSlow(f"PostgreSQL cancelled a statement: {text}")
    if code == "25006" and error.diag.constraint_name == "fence":
        return Outage(text)  # A newer process will do the work.
    if code is None or code.startswith(_OUTAGES):
        return (DiskFull if code == DISK_FULL else Outage)(f"PostgreSQL is not available: {text}")
    if error.diag.source_function in _ABOUT_ONE_ROW:
        code = code if code == "23505" else ""
    if code in _SCHEMA_MISSING:
        return Problem(f"the database is not up to date: {text}; run `projections migrate`")
    if code == "42501":
        return Problem(f"the role in DATABASE_URL lacks a privilege: {text}")
    if code.startswith(_DEPLOYMENT_FAULTS):
        return Problem(f"the database does not fit this deployment: {text}; check the table's triggers and columns")
    return (UniqueViolation if code == "23505" else Unwritable)(f"{text}. {error.diag.message_detail or ''}".strip())
