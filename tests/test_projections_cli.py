"""The installed commands, in the folder of a project whose modules have the same names as ours."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

APP = "from celery import Celery\napp = Celery('theirs', broker='memory://')\n"


@pytest.fixture
def run(tmp_path):
    def run(program, *arguments, status=0, **variables):
        command = [Path(sys.executable).with_name(program), *arguments]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("name", ["tasks", "workers"])
def test_another_celery_app_gets_its_own_modules(run, tmp_path, name):
    (tmp_path / "models.py").write_text("class User: ...")
    (tmp_path / "celeryconfig.py").write_text("task_default_queue = 'their_queue'")
    (tmp_path / f"{name}.py").write_text(f"from models import User\n{APP}app.config_from_object('celeryconfig')")
    assert "their_queue" in run("celery", "-A", name, "report")


def test_celery_without_an_app_does_not_load_our_settings(run):
    assert "transport:memory" in run("celery", "--broker", "memory://", "report")


@pytest.mark.slow
def test_our_app_does_not_load_another_projects_settings(run, tmp_path):
    (tmp_path / "celeryconfig.py").write_text("task_default_queue = 'their_queue'")
    unused = {"DATABASE_URL": "postgresql://127.0.0.1:1/none", "REDIS_URL": "redis://127.0.0.1:1"}
    assert "task_default_queue: 'maintenance'" in run("celery", "-A", "workers", "report", **unused)


def test_the_commands_are_also_celerys(run):
    assert "--repair" in run("celery", "-A", "workers", "projections", "verify", "--help")


@pytest.mark.parametrize(
    ("file", "command", "variables"),
    [
        ("models.py", "projections status", {"PYTHONPATH": "."}),
        ("workers/__init__.py", "projections status", {"PYTHONPATH": "."}),
        ("models/__init__.py", "python -m workers status", {}),
        ("tasks.py", "celery -A workers worker", {}),
        ("workers.py", "celery -A workers projections status", {}),
        ("celeryconfig.py", "python -m celery -A workers report", {}),
        ("models.py", "python -c __import__('tasks.bigquery')", {}),
    ],
)
def test_a_module_that_shadows_ours_is_named(run, tmp_path, file, command, variables):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(APP)
    said = run(*command.split(), status=1, **variables)
    assert f"{tmp_path / file} has the same name as" in said
    assert "Rename yours" in said


def test_a_folder_that_is_no_package_shadows_nothing(run, tmp_path):
    (tmp_path / "models").mkdir()
    assert "verify" in run("projections", "--help", PYTHONPATH=".")


@pytest.mark.parametrize("line", ["from models import User", "import models.user", "import models; models.User"])
def test_a_projector_that_imports_its_projects_models_is_told_of_the_clash(site, line):
    (site.folder / "models.py").write_text("class User: ...")
    (site.folder / "wants_their_models.py").write_text(line)
    site.variables["PROJECTOR_MODULES"] = str(site.folder / "wants_their_models.py")
    assert f"{site.folder / 'models.py'} has the same name as" in site.cli("status", status=1).output
