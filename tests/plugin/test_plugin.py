"""The pytest plugin as a team uses it, in a pytest of its own."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.site import ROOT, until
from workers.local.stack.processes import is_alive

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-p", "projections"]
ALL_PASSED = "." * 9 + "waiting"
LAST_TEST = """
def test_pytest_is_killed(projections):
    input("waiting")
"""


@pytest.fixture
def scratch():
    """For the service's temporary folder. A socket's path would be too long under `tmp_path`."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_a_teams_tests_pass_beside_its_own_models_and_leave_nothing_when_pytest_is_killed(tmp_path, scratch):
    for name in ("models.py", "tasks/__init__.py", "workers.py", "celeryconfig.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("THEIRS = True")
    subprocess.run([BIN / "projections", "new", "coins"], cwd=tmp_path, check=True, capture_output=True)
    for name in ("categories", "pulse", "reminders", "search"):
        shutil.copy(ROOT / f"examples/{name}.py", tmp_path)
    shutil.copy(ROOT / "tests/plugin/shop.py", tmp_path)
    shutil.copy(ROOT / "tests/plugin/a_teams_tests.py", tmp_path / "test_a_team.py")
    shutil.copy(ROOT / "examples/test_with_the_service.py", tmp_path / "test_page.py")
    (tmp_path / "test_zz.py").write_text(LAST_TEST)
    (tmp_path / "pytest.ini").write_text("[pytest]\nprojections_modules = categories.py pulse")

    with socket.create_server(("127.0.0.1", 0)) as theirs:
        address = f"127.0.0.1:{theirs.getsockname()[1]}"
        variables = {
            **dict.fromkeys(("REDIS_URL", "CELERY_BROKER_URL"), f"redis://{address}"),
            **dict.fromkeys(("REMINDERS_URL", "BQ_SYNC_API_ENDPOINT"), f"http://{address}"),
            **dict.fromkeys(("REAL_RECEIVER", "SEARCH_DB"), str(tmp_path / "reached")),
            "PUBSUB_EMULATOR_HOST": address,
            "PUBSUB_PROJECT_ID": "theirs",
            "BQ_SYNC_ENABLED": "true",
            "DATABASE_URL": f"postgresql://{address}/theirs",
            "DJANGO_SETTINGS_MODULE": "theirs.settings",
            "PROJECTOR_MODULES": "search.py",
            "PYTHONPATH": ".",
            "TMPDIR": str(scratch),
        }
        options = {"cwd": tmp_path, "env": os.environ | variables, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*PYTEST, "-x", "-s"], stdin=subprocess.PIPE, process_group=0, **options) as run:
            if (said := run.stdout.read(len(ALL_PASSED))) != ALL_PASSED:
                run.stdin.close()
                pytest.fail(said + run.stdout.read())
            started = psutil.Process(run.pid).children(recursive=True)
            os.killpg(run.pid, signal.SIGKILL)
        theirs.setblocking(False)
        with pytest.raises(BlockingIOError):
            theirs.accept()
    assert not (tmp_path / "reached").exists()
    assert len(started) > 10
    until(lambda: not any(map(is_alive, started)))
    assert list(scratch.iterdir()) == []


def test_a_mistake_in_a_module_fails_only_the_tests_that_use_the_fixture(tmp_path):
    (tmp_path / "wrong.py").write_text("import models\nmodels.Projectr('wrong')")
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_without(): assert not {'models', 'tasks', 'workers', 'requests', 'msgspec'} & set(sys.modules)\n"
        "def test_with(projections): pass"
    )
    command = [*PYTEST, "-o", "projections_modules=wrong.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.search(r"cannot be loaded: AttributeError: .*'Projectr' \(wrong.py, line 2\)", said), said
    assert "1 passed, 1 error" in said
