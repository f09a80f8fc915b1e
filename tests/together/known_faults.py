"""The combinations that the service is known to get wrong, which random sequences leave out.

Each has a sequence that shows it, and a function that recognises the operation that would lead to it, given the model
before and after. Once a fault is fixed, its sequence passes, which fails a test: then move the sequence to
`test_regressions.py` and delete the function.
"""

KNOWN_FAULTS = {}


def shown_by(*operations):
    return lambda function: KNOWN_FAULTS.setdefault(function, operations)
