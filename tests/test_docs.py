"""The manual names only what exists, and all that is public."""

import re

import click
import pytest

from docs import generate
from tests.site import ROOT
from workers.cli import main

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return "".join(page.read_text().split("```")[::2])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_every_command_and_option_that_is_shown_exists(page):
    for shown in re.findall(r"(?:^|[`|] ?|bin/)projections ([a-z][^`|#<>;&\n\\]*)", page.read_text(), re.MULTILINE):
        command, words = main, shown.replace("'", "").split()
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, shown
        known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
        assert {word for word in words if word.startswith("--")} <= known, shown


@each_page
def test_every_source_file_that_is_named_exists(page):
    for path in re.findall(r"`((?:models|tasks|workers|deploy|benchmarks|tests)/[\w./-]*)`", page.read_text()):
        assert (ROOT / path).exists(), path


def test_the_generated_pages_are_current():
    expected = generate.pages()
    assert {page for page in PAGES if page.read_text().startswith(generate.NOTICE)} == expected.keys()
    for page, text in expected.items():
        assert page.read_text() == text, f"{page.name} is out of date; run `make docs`"
