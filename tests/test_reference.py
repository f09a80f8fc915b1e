"""Every setting, command, option and operator's task has a description, and is in the generated reference."""

import re
from dataclasses import dataclass

import pytest

from docs.generate import settings
from tasks.runtime.timing import Timing
from tests.test_docs import MANUAL
from workers.settings import Settings


def test_every_setting_has_a_row():
    variables = {name.upper() for name in Settings.model_fields.keys() - {"timing"}} | Timing().by_variable().keys()
    assert sorted(re.findall(r"^\| `(\w+)` \|", settings.render(), re.MULTILINE)) == sorted(variables)


def test_a_setting_without_a_description_is_refused():
    @dataclass
    class Undescribed:
        size: int = 1

    with pytest.raises(ValueError, match=r"Undescribed\.size needs a docstring"):
        list(settings.declared(Undescribed))


def test_the_manual_names_only_timing_that_exists():
    assert set(re.findall(r"TIMING__[A-Z_]*[A-Z]", MANUAL)) <= Timing().by_variable().keys()
