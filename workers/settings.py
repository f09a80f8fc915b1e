"""All settings, the engine's and the integrations', read from the environment."""

import os
from pathlib import Path

from pydantic import ValidationError

from tasks.bigquery.settings import SyncSettings
from tasks.db.errors import Problem
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.settings import DEFAULT_DATA_DIR, EngineSettings


class Settings(EngineSettings, SyncSettings, PubSubSettings):  # type: ignore[misc]
    learning_models: bool = True
    cache_invalidation: bool = True


def load_settings(*, local_stack: bool = True) -> Settings:
    """A variable that is unset comes from the running local stack's `env` file, if there is one."""
    env_file = Path(os.environ.get("PROJECTIONS_DATA_DIR") or DEFAULT_DATA_DIR) / "env"
    try:
        return Settings(_env_file=env_file if local_stack else None)
    except ValidationError as invalid:  # Its own text quotes the value, which may be a secret.
        causes = (f"{str(one['loc'][0]).upper()}: {one['msg']}" for one in invalid.errors())
        raise Problem("; ".join(causes).replace("Value error, ", "")) from None
