from tests.together import operations
from tests.together.operations import Amend, Append, Archive, Void
from tests.together.sequences import sequence
from tests.together.shrinking import shrink


def test_only_the_operations_and_fields_that_cause_a_failure_remain():
    def fails(tried):
        amendments = [at for at, one in enumerate(tried) if isinstance(one, Amend) and one.by.value == 99]
        return amendments and Archive() in tried[amendments[0] :] and Void(900, "bobby", 1) in tried

    amendment = Amend(901, Append(1, "annika", "alarm", value=99, at=5), at=7, batched=True)
    noise = sequence(1)
    failing = [*noise[:20], Void(900, "bobby", 1), *noise[20:45], amendment, *noise[45:], Archive()]
    assert shrink(failing, fails) == [Void(900, "bobby", 1), Amend(901, Append(1, "annika", value=99)), Archive()]


def test_a_seed_gives_one_sequence_which_prints_as_python():
    assert eval(repr(sequence(2)), dict(operations.OPERATIONS)) == sequence(2) != sequence(3)
