"""Every public Python name and option has a description, from which its reference page is generated."""

import pytest

import models.testing
import projections_pytest
from docs.generate.python_api import SECTIONS, entry


def names_in(section):
    return f"{section.names} {section.listed}".split()


@pytest.mark.parametrize("module", [models, models.testing, projections_pytest])
def test_every_public_name_is_on_the_page(module):
    shown = {name for section in SECTIONS if section.module == module.__name__ for name in names_in(section)}
    assert set(module.__all__) - shown == set()


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.title)
def test_every_name_has_a_docstring_of_its_own(section):
    texts = {name: entry(section.module, name).text for name in names_in(section)}
    # A dataclass without a docstring gets its signature as one, and an alias gets that of `Annotated`.
    automatic = ("Runtime representation", *(f"{name}(" for name in texts))
    assert [name for name, text in texts.items() if not text or text.startswith(automatic)] == []


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.title)
def test_every_option_is_described_and_every_described_option_exists(section):
    for found in (entry(section.module, name) for name in section.names.split()):
        if found.signature is not None:
            parameters = found.signature.parameters.keys()
            assert found.options.keys() <= parameters, found.name
            assert [one for one in parameters - found.options.keys() if f"`{one}`" not in found.text] == [], found.name
