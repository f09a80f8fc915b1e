"""The examples and their page, on real PostgreSQL. `.ci/examples` runs them against the installed wheel."""

import dataclasses
import json
import re
import runpy
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import asdict

import models
import models.testing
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
LEARNING_EVENTS = [kind for kind in models.Event.__subclasses__() if kind.__module__ == "models.learning.events"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def claim(user, handle):
    return event("HandleClaimed", user_id=user, handle=handle)


def test_the_page_shows_each_example_as_it_is():
    shown = [block for block in blocks("python") if "import" in block]
    files = [MODULES[0], EXAMPLES / "test_leaderboard.py", MODULES[1], EXAMPLES / "inventory.py", *MODULES[2:]]
    files.insert(-1, EXAMPLES / "scheduling.py")
    assert shown == [file.read_text() for file in files]
    assert max(block.count("\n") for block in shown) < 40


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("readers", ["binary_protobuf", "test_binary_protobuf", "review_log"]),
        ("rollups", ["difficulty", "test_difficulty", "classes"]),
        ("derived-tables", ["badges", "test_badges", "categories", "retention"]),
        ("privacy", ["wallet"]),
        ("reactions", ["milestones", "test_milestones", "reminders", "search"]),
    ],
)
def test_the_other_pages_show_their_examples_as_they_are(page, names):
    shown = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/how-to/{page}.md").read_text(), re.DOTALL)
    assert shown == [(EXAMPLES / f"{name}.py").read_text() for name in names]
    assert max(block.count("\n") for block in shown) < 40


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
    example = (EXAMPLES / "school.py").read_text()
    assert example in (ROOT / "docs/how-to/groups.md").read_text() and example.count("\n") < 40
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


def test_the_events_page_has_every_field_and_true_reasons(site):
    page = (ROOT / "docs/reference/events.md").read_text()
    for kind in (models.Event, *LEARNING_EVENTS):
        [row] = re.findall(rf"^\| `{kind.__name__}` \| \*\*.*", page, re.MULTILINE) or [page]
        for field in msgspec.structs.fields(kind):
            if kind is models.Event or field.name not in models.Event.__struct_fields__:
                assert (f"**`{field.name}`**" if field.required else f" `{field.name}`") in row
    sample = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    changes, reasons = zip(*re.findall(r'^\| `(".*)` \| (.*) \|$', page, re.MULTILINE), strict=True)
    receipt = site.append([sample, *(sample | json.loads(f"{{{change}}}") for change in changes)])
    assert (receipt.accepted, tuple(rejection.reason for rejection in receipt.rejections)) == (1, reasons)
