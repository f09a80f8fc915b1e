"""The examples, and the pages that show them. `.ci/examples` runs them against the installed wheel."""

import re
import runpy
import subprocess
import sys

import pytest
from msgspec.structs import asdict

from docs.generate import NOTICE
from models.testing import check_any_order, given
from tasks.queries.groups import members
from tests.events import event, recalled, simulated
from tests.site import ROOT

EXAMPLES = ROOT / "examples"
MODULES = [EXAMPLES / f"{name}.py" for name in ("leaderboard", "handles", "trouble", "pulse")]
# The tutorial has files of its own, which `.ci/examples` runs.
WRITTEN_PAGES = [
    page
    for page in sorted(ROOT.glob("docs/**/*.md"))
    if page.name != "tutorial.md" and not page.read_text().startswith(NOTICE)
]


def claim(user, handle):
    return event("HandleClaimed", user_id=user, handle=handle)


@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: page.name)
def test_a_python_block_with_an_import_is_a_file_in_examples(page):
    files = {file.read_text() for file in EXAMPLES.rglob("*.py")}
    shown = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    with_imports = [block for block in shown if re.search(r"^\s*(from \S+ )?import ", block, re.MULTILINE)]
    assert [block for block in with_imports if block not in files] == []


def test_the_time_ordered_example_fails_the_order_check_without_time_order():
    trouble = runpy.run_path(EXAMPLES / "trouble.py")["trouble"]
    trouble.time_order = False
    misses = [recalled(at=f"2025-01-0{day}T00:00:00Z", quality=0) for day in (1, 3)]
    with pytest.raises(
        AssertionError, match=r"(?s)these 2 events.*\.since: order 1-2 gives 2025-01-01.*time_order=True"
    ):
        check_any_order(trouble, misses)


@pytest.mark.slow
def test_the_examples_own_tests_pass(tmp_path):
    tests = sorted(set(EXAMPLES.glob("test_*.py")) - {EXAMPLES / "test_with_the_service.py"})  # tests/plugin runs that.
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-c", "/dev/null", "--rootdir", tmp_path]
    done = subprocess.run([*command, *tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_sample_events_give_a_ranked_leaderboard(site):
    site.load(*MODULES)
    site.cli("ingest", EXAMPLES / "events.jsonl")
    site.project()
    assert site.sql("SELECT week::text, rank, user_id, points, recalls FROM weekly_leaderboard ORDER BY 1, 2") == [
        ("2025-01-06", 1, "bo", 10, 2),
        ("2025-01-06", 2, "ann", 7, 3),
        ("2025-01-13", 1, "ann", 3, 1),
    ]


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
