"""Where the server programs are: installed on this machine, or else fetched from conda-forge."""

import fcntl
import logging
import os
import pwd
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tasks.broker.errors import OLDEST_REDIS
from tasks.db.errors import Problem
from workers.local.stack.child import Child

logger = logging.getLogger(__name__)

OLDEST_POSTGRES = 14
FETCHED_POSTGRES = 17
FETCH_SECONDS = 1800
CACHE_NAME = "progress-projection-service"
# Debian, Red Hat, Alpine, Homebrew and Postgres.app keep the server off PATH.
POSTGRES_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/libexec/postgresql*",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
)


def postgres_account() -> dict[str, Any]:
    """The options that `subprocess` needs to run PostgreSQL, which refuses root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@cache
def postgres_programs(major: int | None = None) -> Path:
    """The folder of `postgres` and `initdb`. Existing data can only be read by the `major` version that made it."""
    installed = {_version(folder / "postgres", **postgres_account())[0]: folder for folder in _postgres_folders()}
    wanted = major or max(installed, default=0)
    if wanted >= OLDEST_POSTGRES and wanted in installed:
        return installed[wanted]
    return fetched("postgresql", major or FETCHED_POSTGRES)


@cache
def redis_program() -> Path:
    found = (shutil.which(name, path=one) for name in ("redis-server", "valkey-server") for one in os.get_exec_path())
    for program in dict.fromkeys(Path(one).absolute() for one in found if one):
        if (version := _version(program)) >= OLDEST_REDIS:
            return program
        cause = "is version {}.{}".format(*version) if any(version) else "does not tell its version"
        logger.warning("Passing over %s, which %s; Redis %d.%d or later is needed", program, cause, *OLDEST_REDIS)
    return fetched("redis-server") / "redis-server"


def _postgres_folders() -> Iterator[Path]:
    folders = [folder for pattern in POSTGRES_FOLDERS for folder in Path("/").glob(pattern)]
    if on_path := shutil.which("postgres"):
        folders.append(Path(on_path).resolve().parent)
    return (folder for folder in folders if (folder / "initdb").exists())


def _version(program: Path, **account: Any) -> tuple[int, int]:
    """The major and minor version, or zeros if the account cannot run the program, as in root's home."""
    try:
        banner = subprocess.run([program.absolute(), "--version"], capture_output=True, text=True, cwd="/", **account)
    except OSError:
        return 0, 0
    version = re.search(r"(\d+)(?:\.(\d+))?", banner.stdout)
    return (int(version[1]), int(version[2] or 0)) if version else (0, 0)


def fetched(package: str, major: int | None = None) -> Path:
    """The `bin` folder of a conda-forge package, which is fetched into a shared cache on first use."""
    prefix = cache_folder() / (f"{package}-{major}" if major else package)
    complete = prefix / ".complete"
    with (prefix.parent / "lock").open("a") as lock:
        if not complete.exists():
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            _fetch(f"{package} {major}.*" if major else package, prefix)
            complete.touch()
    return prefix / "bin"


def _fetch(spec: str, prefix: Path) -> None:
    """Fetch in a separate process, which Ctrl-C can end and whose threads and memory are freed afterwards."""
    logger.info("Fetching %s from conda-forge into %s; this happens once", spec, prefix)
    shutil.rmtree(prefix, ignore_errors=True)
    fetch, script = Child("fetch", prefix.parent), Path(__file__).with_name("fetch.py")
    fetch.kill_orphan()
    (prefix.parent / "fetch.log").unlink(missing_ok=True)
    try:
        fetch.run([sys.executable, "-P", str(script), spec, str(prefix)], FETCH_SECONDS, cwd=prefix.parent)
    except Problem as problem:
        raise Problem(
            f"{spec} is not installed and could not be fetched from conda-forge; install it, or set DATABASE_URL and "
            f"REDIS_URL to servers of your own. The {problem}"
        ) from None


def cache_folder() -> Path:
    """A folder that only this user can write, since programs are run from it."""
    candidates = cache_candidates()
    for folder in candidates:
        with suppress(OSError):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022:
                folder.chmod(0o755)
                return folder
    raise Problem(f"cannot keep server programs in {candidates[0]}: it must be a folder that only you can write")


def cache_candidates() -> list[Path]:
    """The usual cache folder, then a fallback for a user with no writable home. `nobody` must reach root's cache."""
    usual = (os.environ.get("XDG_CACHE_HOME") or "~/.cache") if os.geteuid() else "/var/cache"
    home = Path(os.path.expanduser(usual))  # noqa: PTH111 - Path.expanduser raises for a user who has no home
    spare = Path(tempfile.gettempdir(), f"{CACHE_NAME}-{os.geteuid()}")
    return [home / CACHE_NAME, spare] if home.is_absolute() else [spare]
