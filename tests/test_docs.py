"""The manual names only what exists, and all that is public."""

import re

import click
import pytest

from docs import generate
from tasks.celery_tasks import bigquery, commands
from tasks.runtime.timing import Timing
from tests.site import ROOT
from workers.cli import main
from workers.settings import Settings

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


def test_every_setting_is_documented():
    spellings = {
        name: (name.upper(), name.removeprefix("bq_sync_")) for name in Settings.model_fields.keys() - {"timing"}
    }
    assert [name for name, ways in spellings.items() if not any(f"`{way}`" in MANUAL for way in ways)] == []


def test_the_timing_is_documented_with_its_defaults():
    rows = re.findall(
        r"^\| `([A-Z_]+)` \| ([\d.]+) \|", (ROOT / "docs/reference/settings.md").read_text().split("## Timing")[1], re.M
    )
    assert {f"TIMING__{name}": float(default) for name, default in rows} == Timing().by_variable()
    assert set(re.findall(r"TIMING__[A-Z_]*[A-Z]", MANUAL)) <= Timing().by_variable().keys()


def test_every_task_that_gives_a_result_is_documented():
    tasks = [one for module in (commands, bigquery) for one in vars(module).values() if hasattr(one, "apply_async")]
    names = [task.name.removeprefix("projections.") for task in tasks if not task.ignore_result]
    assert "replay" in names
    assert [name for name in names if f"`{name}`" not in (ROOT / "docs/reference/commands.md").read_text()] == []
