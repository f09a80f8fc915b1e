"""Errors that are reported in words, without a traceback."""


class Problem(Exception):
    """Something the operator can mend. The message says what happened, to what, and what to do."""


class NotFound(Problem):
    """The thing that was named does not exist."""


class Outage(Problem):
    """A service is away or overloaded. Nothing is wrong with the work, so it is simply done again later."""
