"""A quick look into the wheel. `.ci/packaging` installs it and runs it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.site import ROOT

MODULES = {"celeryconfig.py", "projections_cli.py", "projections_client.py"}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "build", "--quiet", "--wheel", "--python", sys.executable, "-o", folder, ROOT], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return {name for name in wheel.namelist() if ".dist-info/" not in name}


def files_in(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return {str(path.relative_to(ROOT)) for path in paths if path.is_file() and "__pycache__" not in path.parts}


def test_the_wheel_has_all_the_code_its_static_files_and_the_migrations(packed):
    wanted = files_in("models", "tasks", "workers", "projections_pytest") | {
        f"tasks/{name}" for name in files_in("alembic")
    }
    assert {name for name in wanted | MODULES if "/." not in name} - packed == set()


def test_the_wheel_installs_nothing_else(packed):
    assert {name.partition("/")[0] for name in packed} == {"models", "tasks", "workers", "projections_pytest", *MODULES}
    assert not [name for name in packed if name.endswith(".pyc")]
