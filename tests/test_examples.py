"""The examples and their page, on real PostgreSQL. `.ci/examples` runs them against the installed wheel."""

import dataclasses
import re
import runpy
import subprocess
import sys

import pytest
from msgspec.structs import asdict

import models
import models.testing
from docs.generate import NOTICE
from models import Projector
from models.testing import check_any_order, given
from tasks.queries.groups import members
from tests.events import event, recalled, simulated
from tests.site import ROOT

EXAMPLES = ROOT / "examples"
MODULES = [EXAMPLES / f"{name}.py" for name in ("leaderboard", "handles", "trouble", "pulse")]
PAGE = "".join(
    (ROOT / f"docs/{name}.md").read_text() for name in ("tutorial", "how-to/projector-kinds", "reference/python-api")
)
# The tutorial has files of its own, which `.ci/examples` runs.
WRITTEN_PAGES = [
    page
    for page in sorted(ROOT.glob("docs/**/*.md"))
    if page.name != "tutorial.md" and not page.read_text().startswith(NOTICE)
]
LEARNING_EVENTS = [kind for kind in models.Event.__subclasses__() if kind.__module__ == "models.learning.events"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def claim(user, handle):
    return event("HandleClaimed", user_id=user, handle=handle)


@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: page.name)
def test_a_python_block_with_an_import_is_a_file_in_examples(page):
    files = {file.read_text() for file in EXAMPLES.rglob("*.py")}
    shown = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    with_imports = [block for block in shown if re.search(r"^\s*(from \S+ )?import ", block, re.MULTILINE)]
    assert [block for block in with_imports if block not in files] == []


def test_the_page_names_every_option_and_public_name():
    options = [field.name for field in dataclasses.fields(Projector) if field.kw_only and field.init]
    assert re.findall(r"^\| `(\w+)` \|", PAGE.partition("| Option |")[2].partition("##")[0], re.MULTILINE) == options
    public = set(re.findall(r"`(\w+)`", PAGE.partition("## What is public")[2]))
    event_types = {kind.__name__ for kind in LEARNING_EVENTS}
    assert {*models.__all__, *models.testing.__all__} - event_types <= public


def test_the_page_shows_what_the_order_check_says_without_time_order():
    trouble = runpy.run_path(EXAMPLES / "trouble.py")["trouble"]
    trouble.time_order = False
    [shown] = [block for block in blocks("text") if "depend on the order" in block]
    with pytest.raises(AssertionError) as failed:
        check_any_order(trouble, re.findall(r"\d\. (\{.*)", shown))
    assert f"{failed.value}\n" == shown


@pytest.mark.slow
def test_the_examples_own_tests_pass(tmp_path):
    tests = sorted(EXAMPLES.glob("test_*.py"))
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-c", "/dev/null", "--rootdir", tmp_path]
    done = subprocess.run([*command, *tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_sample_events_give_the_pages_leaderboard(site):
    site.load(*MODULES)
    site.cli("ingest", EXAMPLES / "events.jsonl")
    site.project()
    [query] = re.findall(r'psql .* -c "(.*)"', PAGE)
    shown = [line.replace("|", " ").split() for line in blocks("text")[0].splitlines()[2:]]
    assert [list(map(str, row)) for row in site.sql(query)] == shown


def test_a_class_and_a_school_of_the_example_read_their_students(site):
    site.load(EXAMPLES / "school.py")
    seats = [("ann", "c1", 2), ("ann", "c2", 1), ("bo", "c2", 1)]
    fields = ({"at": f"2024-03-0{day}T09:00:00Z", "user_id": user, "class_id": to} for user, to, day in seats)
    site.append(event("StudentEnrolled", school_id="s1", **one) for one in fields)
    site.project()
    found = [members(site.service, site.service.database, one) for one in ("class:c1", "class:c2", "school:s1")]
    assert found == [["user:ann"], ["user:bo"], ["user:ann", "user:bo"]]


def test_a_taken_or_reserved_handle_is_rejected_by_the_append(site):
    site.load(*MODULES)
    receipt = site.append([claim("ann", "Neko"), claim("bo", "neko"), claim("cy", "admin"), claim("di", "")])
    taken, reserved, empty = (rejection.reason for rejection in receipt.rejections)
    assert taken.startswith("handles refused it: ") and "Key (handle)=(neko) already exists" in taken
    assert (reserved, empty) == ("handles refused it: the handle admin is reserved", "handle is empty")
    assert site.sql("SELECT user_id, handle FROM user_handles") == [("ann", "neko")]


def test_projectors_added_later_catch_up_to_the_rows_that_the_test_helpers_give(site):
    events = [*simulated(users=4, days=10), claim("ann", "neko"), claim(7, 7)]
    events += [recalled(at=f"2024-03-0{day}T09:00:00Z", quality=5 * (day == 2)) for day in (1, 3, 4, 2)]
    site.append(events[: len(events) // 2] + events[-6:-1])
    site.load(*MODULES)
    site.project()
    site.append(events)
    site.project()
    for projector in site.service.registry.writers(["leaderboard", "handles", "trouble", "progress"]):
        for table in projector.tables:
            assert site.rows(table.name) == list(map(asdict, given(projector, events).rows(table.row))) != []
