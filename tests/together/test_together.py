"""Random sequences of every operation, on a real service and on a plain model. See docs/contributing.md."""

import logging
import os
from collections import Counter
from itertools import count

import pytest

from tests.together.operations import OPERATIONS
from tests.together.running import run
from tests.together.sequences import sequence
from tests.together.shrinking import shrink

pytestmark = pytest.mark.slow

USUAL_SEEDS = 1, 2, 3, 11, 30, 36, 40, 41  # Few, but between them every operation has an effect.
ENOUGH_SEEDS = 100  # Of any others, for the same.
SHRINKING_RUNS = 200


def chosen_seeds():
    """MODEL_SEEDS is one seed, or a range such as 100-299."""
    first, _, last = os.environ.get("MODEL_SEEDS", "").partition("-")
    return range(int(first), int(last or first) + 1) if first else USUAL_SEEDS


def report(seed, outcome):
    operations = "".join(f"        {operation},\n" for operation in outcome.performed)
    differences = "".join(f"  {difference}\n" for difference in outcome.differences[:10])
    return (
        f"With MODEL_SEEDS={seed}, the service and the model differ:\n{differences}\n"
        f'For SEQUENCES in tests/together/test_regressions.py:\n    "seed {seed}": [\n{operations}    ],'
    )


def shortest(new_service, outcome):
    runs, failures = count(), [outcome]

    def fails(operations):
        if next(runs) < SHRINKING_RUNS and (tried := run(new_service, operations)).differences:
            failures.append(tried)
            return True
        return False

    shrink(outcome.performed, fails)
    return failures[-1]


@pytest.mark.timeout(1200 + 30 * len(chosen_seeds()))
def test_the_service_agrees_with_the_model(new_service, caplog):
    caplog.set_level(logging.ERROR)  # Otherwise the warnings of folds that fail on purpose would bury the report.
    seeds, effects = chosen_seeds(), Counter()
    for seed in seeds:
        outcome = run(new_service, sequence(seed))
        print(f"seed {seed}: {len(outcome.performed)} operations", flush=True)
        if outcome.differences:
            print(f"{outcome.differences[0]}\nShrinking the sequence", flush=True)
            pytest.fail(report(seed, shortest(new_service, outcome)), pytrace=False)
        effects += outcome.effects
    print(f"Times that each had an effect: {dict(effects)}")
    if seeds == USUAL_SEEDS or len(seeds) >= ENOUGH_SEEDS:
        assert not OPERATIONS.keys() - effects.keys(), "these operations never had an effect"
