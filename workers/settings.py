"""All settings, the engine's and the integrations', read from the environment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tasks.bigquery.settings import SyncSettings
from tasks.db.errors import Problem
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.settings import DEFAULT_DATA_DIR, EngineSettings


class Settings(EngineSettings, SyncSettings, PubSubSettings):  # type: ignore[misc]
    # The learning app
    learning_models: bool = True
    """Whether to load the learning app's event types and read models. With `false`, their names are free for your own
    use, a user's `/progress`, `/due` and `/stats` routes answer 404, and no cache keys are deleted. Existing tables
    stay and go stale, though an erasure still clears them. After you turn it on again, run `projections migrate`,
    and the tables catch up."""
    cache_invalidation: bool = True
    """Whether to delete the learning app's cached keys from `REDIS_URL` when a user's rows change."""


def load_settings(*, local_stack: bool = True) -> Settings:
    """Read the environment. A variable that is unset comes from the running local stack's `env` file, if it has one."""
    env_file = Path(os.environ.get("PROJECTIONS_DATA_DIR") or DEFAULT_DATA_DIR) / "env"
    try:
        return Settings(_env_file=env_file if local_stack else None)
    except ValidationError as invalid:  # Pydantic's own message quotes the value, which may be a secret.
        raise Problem("; ".join(map(_cause, invalid.errors()))) from None


def is_setting(variable: str) -> bool:
    return variable.lower().partition("__")[0] in Settings.model_fields


def _cause(error: Mapping[str, Any]) -> str:
    variable = "__".join(part for part in error["loc"] if isinstance(part, str)).upper()
    causes = {
        "unexpected_keyword_argument": "there is no such setting; docs/reference/settings.md lists them",
        "dataclass_type": f"this names a group of settings; set each as {variable}__NAME",
    }
    return f"{variable}: {causes.get(error['type'], error['msg'].removeprefix('Value error, '))}"
