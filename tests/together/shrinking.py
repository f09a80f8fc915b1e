"""Making a failing sequence short: first with fewer operations, then with plainer ones."""

from dataclasses import MISSING, fields, is_dataclass, replace


def _plainer(operation):
    """With one field back at its default."""
    for one in fields(operation):
        value = getattr(operation, one.name)
        if is_dataclass(value):
            yield from (replace(operation, **{one.name: plainer}) for plainer in _plainer(value))
        elif one.default not in (MISSING, value):
            yield replace(operation, **{one.name: one.default})


def shrink(operations, fails):
    """The simplest sequence that it finds for which `fails` holds."""
    operations = _with_fewer(operations, fails, max(len(operations) // 2, 1))
    return _with_fewer(_with_plainer(operations, fails), fails, 1)


def _with_fewer(operations, fails, size):
    while size:
        before = len(operations)
        for end in range(before, 0, -size):
            if fails(fewer := operations[: max(end - size, 0)] + operations[end:]):
                operations = fewer
        size = size // 2 or int(len(operations) < before)
    return operations


def _with_plainer(operations, fails):
    for at in range(len(operations)):
        while True:
            candidates = ([*operations[:at], one, *operations[at + 1 :]] for one in _plainer(operations[at]))
            if not (plainer := next(filter(fails, candidates), None)):
                break
            operations = plainer
    return operations
