"""Which saves cause a reload, and the variables in `.env`."""

import os
import re
import sys
from collections.abc import Generator, Iterable
from pathlib import Path

from dotenv import dotenv_values
from watchfiles import Change, watch

from tasks.db.errors import Problem

SEARCH_PATH_FILE = "search-path.json"  # Each step writes its `sys.path` here, which the user's modules may extend.
_ENGINE = Path(__file__).parents[3]
_NOT_SOURCE = {"site-packages", "dist-packages", "node_modules", "__pycache__"}
_TICK_MILLISECONDS = 50
# The user's app often shares `.env`, so the file must not choose the stack's servers, addresses or secrets.
_NOT_FROM_THE_FILE = re.compile(
    r"(DATABASE|REDIS|FLOWER)_URL|(CELERY|OTEL|PUBSUB|BQ_SYNC)_\w+|PG[A-Z]+|BIND_HOST|(METRICS|FLOWER)_PORT|API_TOKEN"
    r"|TOKEN_SECRETS|PROJECTIONS_DATA_DIR",
    re.IGNORECASE,
)


def source_folders(search_path: Iterable[str]) -> set[Path]:
    """The working directory, and the other folders that modules are imported from without being installed."""
    here, installed = Path.cwd(), [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    return {here} | {
        folder
        for folder in (Path(one).resolve() for one in search_path)
        if folder.is_dir() and folder != _ENGINE and not _NOT_SOURCE.intersection(folder.parts)
        if not any(map(folder.is_relative_to, [here, *installed]))
    }


def saves(folders: set[Path], data_folder: Path) -> Generator[list[str]]:
    """Yield the names of the files that were saved or deleted, or an empty list, about twenty times a second."""

    def counts(change: Change, name: str) -> bool:
        path = Path(name)
        is_new_folder = change == Change.added and path.is_dir()  # The files in a new folder get no event.
        if path.suffix != ".py" and not is_new_folder:
            return path == Path(".env").absolute()
        inside = [one for one in (path, *path.parents) if not any(folder.is_relative_to(one) for folder in folders)]
        if any(
            one.name.startswith(".") or one.name in _NOT_SOURCE or one == data_folder or (one / "pyvenv.cfg").exists()
            for one in inside
        ):
            return False
        return not is_new_folder or any(file.endswith(".py") for _, _, files in os.walk(path) for file in files)

    for changes in watch(
        *folders,
        watch_filter=counts,
        debounce=500,
        rust_timeout=_TICK_MILLISECONDS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield sorted({Path(name).name for _, name in changes})


class DotEnv:
    """Keeps this process's environment in step with `.env`. A variable that the shell set differently wins."""

    def __init__(self) -> None:
        read = self._read()  # A shell that has read the file has the same values.
        self._given = {name for name, value in os.environ.items() if value != read.get(name)}
        self._loaded = read.keys() - self._given

    def load(self) -> None:
        read = {name: value for name, value in self._read().items() if name not in self._given}
        for name in self._loaded - read.keys():
            os.environ.pop(name, None)
        os.environ.update(read)
        self._loaded = set(read)

    def _read(self) -> dict[str, str]:
        try:
            read = dotenv_values(".env")
        except (OSError, UnicodeError) as error:
            raise Problem(f".env cannot be read: {type(error).__name__}") from None
        return {name: value for name, value in read.items() if value and not _NOT_FROM_THE_FILE.fullmatch(name)}
