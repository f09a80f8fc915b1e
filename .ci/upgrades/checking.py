"""Comparing and waiting. A failure says what was checked, what was found and what was expected."""

import time

PATIENCE_SECONDS = 120


class Mismatch(Exception):
    pass


def expect(what, found, wanted):
    if found != wanted:
        if isinstance(found, set):
            found, wanted = sorted(found - wanted, key=str)[:5], sorted(wanted - found, key=str)[:5]
        raise Mismatch(f"{what}\n  found:    {found}\n  expected: {wanted}")


def eventually(what, read, wanted):
    """Wait until `read()` gives the wanted value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (found := read()) != wanted and time.monotonic() < deadline:
        time.sleep(0.25)
    expect(f"timed out waiting for {what}", found, wanted)
