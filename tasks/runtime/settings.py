"""The engine's settings. Each integration adds its own, and `workers.settings` reads them from the environment."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from models.events.calendar import IANA_ZONES, Calendar
from tasks.db.errors import Problem
from tasks.runtime.timing import Timing

DEFAULT_DATA_DIR = ".projections"


def _split(names: Any) -> Any:
    return tuple(filter(None, map(str.strip, names.split(",")))) if isinstance(names, str) else names


Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]  # A comma-separated list.


class TimingSettings(BaseModel):
    timing: Annotated[Timing, NoDecode] = Timing()


class EngineSettings(BaseSettings, TimingSettings):
    model_config = SettingsConfigDict(
        env_ignore_empty=True, env_nested_delimiter="__", extra="ignore", frozen=True, hide_input_in_errors=True
    )

    database_url: SecretStr | None = None
    database_max_connections: int = Field(20, ge=2)
    redis_url: SecretStr | None = None
    redis_pool_size: int = Field(10, ge=2)
    celery_broker_url: SecretStr | None = None

    projector_modules: Names = ()
    event_type_prefixes: Names = ()
    batch_size: int = Field(20_000, ge=1, le=100_000)
    worker_count: int = Field(4, ge=1)
    flush_interval_seconds: float = Field(5, gt=0, allow_inf_nan=False)
    frozen_after_seconds: float = Field(15, ge=1, le=3600)
    max_parked_keys: int = Field(1000, ge=1)
    max_row_bytes: int = Field(16 * 2**20, ge=1024)
    gap_grace_seconds: float = Field(300, ge=0, le=10**9)
    retention_days: float = Field(30, gt=0, le=36_500)
    archive_after_days: float | None = Field(None, ge=0, le=36_500)
    erase_inactive_after_days: float | None = Field(None, gt=0, le=36_500)
    history_after_days: float = Field(30, gt=0, le=36_500)
    verify_interval_seconds: float = Field(60, ge=0, allow_inf_nan=False)

    study_timezone: str = "UTC"
    day_starts_at: int = Field(0, ge=0, le=23)

    bind_host: str = "127.0.0.1"
    metrics_port: int = Field(9092, ge=0, le=65535)
    flower_port: int = Field(5555, ge=0, le=65535)
    api_token: SecretStr | None = None
    token_secrets: Annotated[tuple[SecretStr, ...], NoDecode, BeforeValidator(_split)] = ()
    token_audience: str | None = None
    cors_origins: Names = ()
    max_streams: int = Field(10_000, ge=0)
    max_waits: int = Field(1000, ge=1)
    flower_url: str | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], BeforeValidator(str.lower)] = "info"
    projections_data_dir: Path = Path(DEFAULT_DATA_DIR)

    @field_validator("token_secrets")
    @classmethod
    def _long_enough(cls, secrets: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if any(len(secret.get_secret_value().encode(errors="surrogateescape")) < 32 for secret in secrets):
            raise ValueError("each secret needs at least 32 bytes; `openssl rand -hex 32` makes one")
        return secrets

    @field_validator("cors_origins")
    @classmethod
    def _origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+/?", origin, re.IGNORECASE) for origin in origins):
            raise ValueError("each must be * or an origin with no path, such as https://app.example.com")
        return tuple(origin.lower().rstrip("/") for origin in origins)

    @field_validator("study_timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        if name not in IANA_ZONES:
            raise ValueError(f"{name!r} is not an IANA zone; use a name such as Asia/Tokyo")
        return name

    @field_validator("database_url")
    @classmethod
    def _postgresql(cls, url: SecretStr | None) -> SecretStr | None:
        schemes = ("postgres", "postgresql", "postgresql+psycopg2")
        return None if url is None else SecretStr(f"postgresql://{_address(url, schemes, 'postgresql://')}")

    @field_validator("redis_url", "celery_broker_url")
    @classmethod
    def _redis(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            _address(url, ("redis", "rediss", "sentinel"), "redis:// or rediss://, or with sentinel://")
        return url

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.study_timezone, self.day_starts_at)

    @property
    def database(self) -> str:
        return self._url("DATABASE_URL", self.database_url)

    @property
    def cache(self) -> str:
        return self._url("REDIS_URL", self.redis_url)

    @property
    def broker(self) -> str:
        return self._url("REDIS_URL", self.celery_broker_url or self.redis_url)

    def _url(self, variable: str, url: SecretStr | None) -> str:
        if url is None:
            raise Problem(
                f"{variable} is not set and no local stack runs in {self.projections_data_dir}; "
                "set it, or run `projections up` in another terminal"
            )
        return url.get_secret_value()


def _address(url: SecretStr, schemes: tuple[str, ...], advised: str) -> str:
    """What follows the scheme. A client would take part of a badly encoded password for the host, and quote it."""
    scheme, _, address = url.get_secret_value().partition("://")
    if scheme not in schemes:
        raise ValueError(f"must start with {advised}")
    login, at, _ = re.split(r"\?\w+=", address)[0].rpartition("@")
    if at and re.search(r"[@/?#\[\]]", login):
        raise ValueError("has one of @ / ? # [ ] in its user or password; percent-encode it, such as %40 for @")
    return address
