"""Settings turned back into variables: for the stack's children, and for the `env` file that other commands read."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from pydantic import SecretStr

from tasks.db.errors import Problem
from workers.settings import Settings, is_setting

# The variables in the `env` file, on which every command must agree with the stack.
SHARED = re.compile(
    r"\w+_URL|API_TOKEN|TOKEN_\w+|STUDY_TIMEZONE|DAY_STARTS_AT|PROJECTOR_MODULES|LEARNING_MODELS"
    r"|EVENT_TYPE_PREFIXES|HISTORY_AFTER_DAYS|PUBSUB_\w+|BQ_SYNC_\w+|TIMING__\w+"
)
ALWAYS = {"study_timezone", "day_starts_at"}  # Written even when they have their defaults.
# A shell and a dotenv reader agree on quoted text only if it has none of these.
UNQUOTABLE = re.compile(r"['\\\r\n]|\$(?=\{)")
UNQUOTABLE_IN_DOUBLE = re.compile(r'["\\\r\n$`]')
# The children run in another folder, so these must not stay relative.
PATH_VARIABLES = (
    "PYTHONPATH",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "PGPASSFILE",
    "PGSSLROOTCERT",
    "PGSSLCERT",
    "PGSSLKEY",
)


def variables_of(settings: Settings) -> dict[str, str]:
    given = (settings.model_fields_set | ALWAYS) - {"timing"}
    modules = tuple(str(Path(name).absolute()) if name.endswith(".py") else name for name in settings.projector_modules)
    values = dict(settings) | {"projector_modules": modules}
    plain = {name.upper(): _text(value) for name, value in values.items() if name in given and value is not None}
    return plain | settings.timing.variables()


def child_environment(settings: Settings, inherited: Mapping[str, str]) -> dict[str, str]:
    environment = {name: value for name, value in inherited.items() if not is_setting(name)}
    for name in filter(environment.get, PATH_VARIABLES):
        environment[name] = os.pathsep.join(str(Path(path).absolute()) for path in environment[name].split(os.pathsep))
    if any(map(_in_working_directory, settings.projector_modules)):
        # After this package's own folder, so that the user's `models` or `tasks` does not hide it.
        folders = environment.get("PYTHONPATH"), str(Path(__file__).parents[3]), str(Path.cwd())
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return environment | variables_of(settings)


def _in_working_directory(module: str) -> bool:
    top = module.partition(".")[0]
    return not module.endswith(".py") and (Path(top).is_dir() or Path(f"{top}.py").is_file())


def env_file_text(settings: Settings, urls: Mapping[str, str] | None = None) -> str:
    variables = variables_of(settings) | {f"{name.upper()}_URL": url for name, url in (urls or {}).items()}
    shared = {name: value for name, value in variables.items() if SHARED.fullmatch(name)}
    return "".join(f"{name}={_quoted(name, value)}\n" for name, value in shared.items())


def _quoted(name: str, value: str) -> str:
    if name.endswith("_URL"):
        value = UNQUOTABLE.sub(lambda character: quote(character[0]), value)
    if "'" in value and not UNQUOTABLE_IN_DOUBLE.search(value):
        return f'"{value}"'
    if UNQUOTABLE.search(value):
        raise Problem(
            f"{name} holds a backslash, a line break, ${{, or ' beside \" $ `, which the `env` file cannot carry"
        )
    return shlex.quote(value)


def _text(value: object) -> str:
    match value:
        case SecretStr():
            return value.get_secret_value()
        case Path():
            return str(value.absolute())
        case tuple():
            return ",".join(map(_text, value))
    return str(value)
