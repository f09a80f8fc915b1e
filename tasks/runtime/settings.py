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

    # Servers
    database_url: SecretStr | None = None
    """The PostgreSQL database, as a `postgresql://` or `postgres://` URL. Percent-encode `@ / ? # [ ]` in the password.
    It may point at PgBouncer in transaction mode. If it is unset, the running local stack's database is used."""
    database_max_connections: int = Field(20, ge=2)
    """The most connections to PostgreSQL that one process opens."""
    redis_url: SecretStr | None = None
    """The Redis server for the app's cache, and by default for Celery. `rediss://` verifies the certificate unless the
    URL sets `ssl_cert_reqs`, and `sentinel://` follows a failover. If it is unset, the running local stack's Redis is
    used."""
    redis_pool_size: int = Field(10, ge=2)
    """The most pooled connections to Redis in one process. An HTTP server opens up to three more for signals."""
    celery_broker_url: SecretStr | None = None
    """The Redis server for Celery's tasks and results, if that is not `REDIS_URL`."""
    projections_data_dir: Path = Path(DEFAULT_DATA_DIR)
    """The folder in which the local stack keeps its data, and in which other commands find that stack."""

    # Projection
    projector_modules: Names = ()
    """A comma-separated list of the `.py` files or importable modules that declare your own projectors, event types,
    readers, rollups, derived tables, reactions, groups and exports."""
    event_type_prefixes: Names = ()
    """A comma-separated list of prefixes to remove from the types of incoming events, such as `com.example.`."""
    batch_size: int = Field(20_000, ge=1, le=100_000)
    """The most events in one transaction. A batch also ends at 8 MB. The service waits for a batch to fill only while
    it works through a Pub/Sub backlog."""
    worker_count: int = Field(4, ge=1)
    """The number of pool processes in each worker."""
    history_after_days: float = Field(30, gt=0, le=36_500)
    """An event that occurred more than this many days before it arrived is history, and sends no messages."""
    study_timezone: str = "UTC"
    """The IANA time zone of events that name none. The database records it, and a process with another value refuses to
    start; `projections migrate --adopt-calendar` changes it."""
    day_starts_at: int = Field(0, ge=0, le=23)
    """The local hour at which a study day begins. The database records it, as it does `STUDY_TIMEZONE`."""

    # Failure and maintenance
    flush_interval_seconds: float = Field(5, gt=0, allow_inf_nan=False)
    """How often beat or the runner looks for pending work whose Celery task was lost."""
    frozen_after_seconds: float = Field(15, ge=1, le=3600)
    """How long a process may hang inside a transaction before PostgreSQL ends its session and frees its locks. While a
    fold may be running, the limit is raised to cover that projector's `time_limit`."""
    max_parked_keys: int = Field(1000, ge=1)
    """A projector pauses when this many of its keys are parked. It resumes by itself at half as many."""
    max_row_bytes: int = Field(16 * 2**20, ge=1024)
    """A fold that makes a row larger than this fails, and its key is parked."""
    gap_grace_seconds: float = Field(300, ge=0, le=10**9)
    """Metrics and alerts count a gap in an aggregate's versions as old after this many seconds."""
    retention_days: float = Field(30, gt=0, le=36_500)
    """How long rejected messages, notices, closed dead letters and finished rebuilds are kept. It does not apply to
    events, or to a message that waits for a damaged archive segment or for an erasure."""
    archive_after_days: float | None = Field(None, ge=0, le=36_500)
    """If it is set, beat archives the events that were received more than this many days ago."""
    erase_inactive_after_days: float | None = Field(None, ge=0, le=36_500)
    """If it is set, beat erases everyone who has had no event for this many days, without asking. Only the workers on
    the queue `maintenance` that have it do this work, and `status` reports when it is overdue. 0 turns it off.
    `projections erase --inactive-days N` shows the count before it erases anyone."""
    verify_interval_seconds: float = Field(60, ge=0, allow_inf_nan=False)
    """How often beat verifies the next small sample of each projector's keys. 0 turns that off."""

    # HTTP and logs
    bind_host: str = "127.0.0.1"
    """The address on which the HTTP server and Flower listen. Any address but loopback needs `API_TOKEN`; for the
    server, `TOKEN_SECRETS` is also enough."""
    metrics_port: int = Field(9092, ge=0, le=65535)
    """The port of the console, health, metrics and the API. Under `projections probed`, it is the port of `/livez`."""
    flower_port: int = Field(5555, ge=0, le=65535)
    """The port on which Flower listens."""
    api_token: SecretStr | None = None
    """The token that may do everything in `/api`. It is also the password of the console and of Flower."""
    token_secrets: Annotated[tuple[SecretStr, ...], NoDecode, BeforeValidator(_split)] = ()
    """A comma-separated list of secrets for scoped tokens, each of at least 32 bytes. The first secret signs new
    tokens, and all of them are accepted."""
    token_audience: str | None = None
    """If it is set, a scoped token must name it in the claim `aud`."""
    cors_origins: Names = ()
    """A comma-separated list of the origins whose pages may call the API, or `*`."""
    max_streams: int = Field(10_000, ge=0)
    """The most open streams on one server. With 0, only operators can open a stream, and others get 404."""
    max_waits: int = Field(1000, ge=1)
    """The most requests on one server that may wait for a write to be projected."""
    flower_url: str | None = None
    """The address of the console's link to Flower. The local stack sets it."""
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], BeforeValidator(str.lower)] = "info"
    """The lowest level that is logged: `debug`, `info`, `warning`, `error` or `critical`."""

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
    """The URL after its scheme.

    A badly encoded password is refused here, because a client would take part of it for the host and quote that in
    errors.
    """
    scheme, _, address = url.get_secret_value().partition("://")
    if scheme not in schemes:
        raise ValueError(f"must start with {advised}")
    login, at, _ = re.split(r"\?\w+=", address)[0].rpartition("@")
    if at and re.search(r"[@/?#\[\]]", login):
        raise ValueError("has one of @ / ? # [ ] in its user or password; percent-encode it, such as %40 for @")
    return address
