import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.site import until
from tests.workers.local.stack.foreground import Foreground
from workers.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def new(name, status=0):
    result = CliRunner().invoke(main, ["new", name], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def printed_commands(name):
    return re.findall(r"^    (.*)", new(name), re.MULTILINE)


def shell(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_tests_that_need_no_server_pass(tmp_path):
    """`tests/plugin` runs the other."""
    name = "coin_purse".ljust(40, "s")
    test, *_ = printed_commands(name)
    assert {path.name for path in tmp_path.iterdir()} == {f"{name}.py", f"test_{name}.py"}
    assert "2 passed, 1 deselected" in shell(f"{test} --disable-plugin-autoload -p projections -m 'not projections'")


@pytest.mark.slow
def test_the_commands_that_it_prints_work(tmp_path):
    _, up, send, show = printed_commands("coins")
    assert up == "PROJECTOR_MODULES=coins.py projections up --reload"
    with Foreground(tmp_path, "up", "--reload", PROJECTOR_MODULES="coins.py") as stack:
        until(stack.env_file.exists)
        assert "1 accepted" in shell(send)
        assert re.search(r"ann +1 +3", shell(show))
        assert stack.end(signal.SIGINT)[0] == 0


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("coins.py", "coins.py already exists"),
        ("test_coins.py", "test_coins.py already exists"),
        ("coins/__init__.py", "existing module or folder coins"),
    ],
)
def test_a_file_in_the_way_is_kept_and_nothing_is_written(tmp_path, file, words):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("mine")
    assert words in new("coins", status=1)
    assert {path: path.read_text() for path in Path().rglob("*.py")} == {Path(file): "mine"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, "lower-case letters") for name in ("", "Coins", "my-coins", "../coins", "coins.py", "1st", "a" * 41)),
        ("class", "keyword"),
        *((name, "existing module") for name in ("json", "models", "celery", "celeryconfig", "conftest")),
        *((name, "projector or queue named") for name in ("stats", "maintenance", "analytics")),
        ("user_item", "named user_item_totals"),
    ],
)
def test_a_bad_name_is_refused(tmp_path, name, words):
    assert words in new(name, status=1)
    assert not list(tmp_path.iterdir())
