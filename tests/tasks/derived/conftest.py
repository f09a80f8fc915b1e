import pytest

from tests import levels


@pytest.fixture(autouse=True)
def reset_the_function():
    levels.reset()
