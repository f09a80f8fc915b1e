"""The BQ_SYNC_* settings, which may also come from the `bq_sync:` block of a YAML file."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tasks.db.errors import Problem
from tasks.runtime.service import Service

BIGQUERY_QUEUE = "bigquery"
_PREFIX = "bq_sync_"
# Project and dataset are written into queries and paths.
_FORMS = {
    "bq_sync_project_id": (r"([a-z0-9.-]+:)?[a-z][a-z0-9-]*", "a project's id, such as my-project"),
    "bq_sync_dataset_id": (r"[A-Za-z0-9_]{1,1024}", "letters, digits and _, without the project"),
    "bq_sync_api_endpoint": (r"https?://[\w.:\[\]-]+(/[\w/-]*)?", "an address such as http://127.0.0.1:9050"),
}
_LONGEST_PATH = 1024
_UNSET = ("", "~", "null", "Null", "NULL")
_QUOTED_FROM_THE_FILE = re.compile(r" '\w\S+'")


def _path(given: Path) -> Path:
    """Refuses a key that was pasted in place of its path, since error messages quote the path."""
    text = str(given)
    if len(text) > _LONGEST_PATH or re.search(r'[{"\n\0]', text):
        raise ValueError("must be a file's path, not its content")
    try:
        return given.expanduser()
    except RuntimeError:
        raise ValueError("starts with the home folder of a user who does not exist") from None


class SyncFields(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    # BigQuery
    bq_sync_enabled: bool | None = None
    """Whether this process sends to BigQuery. The database records whether changes are queued: `bq setup`, `bq
    backfill` or a worker's start with `true` turns queueing on for every process, and the start of a worker on the
    queue `bigquery` with `false` turns it off. Unsetting it stops the sending but not the queueing."""
    bq_sync_project_id: str | None = None
    """The Google Cloud project of the dataset. It is required when the sync is enabled."""
    bq_sync_dataset_id: str = "learning_progress"
    """The dataset's name, without the project."""
    bq_sync_location: str | None = None
    """The location in which `projections bq setup` creates the dataset. If it is unset, BigQuery chooses."""
    bq_sync_batch_size: int = Field(100, ge=1, le=10_000)
    """The most rows in one request. A request also stays under 10 MB."""
    bq_sync_concurrency: int = Field(1, ge=1, le=10)
    """The most requests in flight for each table."""
    bq_sync_interval_seconds: float = Field(30, gt=0, le=86_400)
    """How often beat starts a flush."""
    bq_sync_credentials_path: Annotated[Path, AfterValidator(_path)] | None = None
    """A service account's key file. In the YAML file, the path is relative to that file. If it is unset, Google's
    application default credentials are used."""
    bq_sync_api_endpoint: str | None = None
    """The address of an emulator. If it is set, no credentials are used."""
    bq_sync_timeout_seconds: float = Field(20, gt=0, le=600)
    """The timeout of one request."""
    bq_sync_retry_seconds: float = Field(5, gt=0, le=600)
    """The first backoff after an error. The other backoffs scale with it."""
    bq_sync_retention_hours: float = Field(24, ge=0, le=1_000_000)
    """How long completed rows stay in the queue. The totals still count them afterwards."""
    bq_sync_declared_fields_only: bool | None = None
    """Whether an event's `data` has only the fields that its class declares. The database records `true`, so it
    holds for every process until one has `false`. It does not change the copies that were already sent."""

    @property
    def longest_wait(self) -> float:
        return 60 * self.bq_sync_retry_seconds

    @field_validator(*_FORMS)
    @classmethod
    def _in_form(cls, value: str | None, info: ValidationInfo) -> str | None:
        pattern, form = _FORMS[info.field_name or ""]
        if value is not None and not re.fullmatch(pattern, value := value.strip()):
            raise ValueError(f"must be {form}")
        return value


class SyncSettings(SyncFields):
    bq_sync_config: Annotated[Path, AfterValidator(_path)] | None = None
    """A YAML file whose `bq_sync:` block has any of the other BigQuery settings, in lower case and without the prefix,
    such as `batch_size: 500`. Environment variables override the file."""

    @model_validator(mode="before")
    @classmethod
    def _over_the_file(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not given.get("bq_sync_config"):
            return given
        try:
            path = _path(Path(given["bq_sync_config"]))
        except ValueError as error:
            raise Problem(f"BQ_SYNC_CONFIG: {error}") from None
        return _read(path) | given

    @model_validator(mode="after")
    def _has_project(self) -> Self:
        if self.bq_sync_enabled and not self.bq_sync_project_id:
            raise Problem("BigQuery sync is enabled but has no project; set BQ_SYNC_PROJECT_ID, or project_id")
        return self


def settings_of(service: Service) -> SyncSettings:
    return service.settings_as(SyncSettings)


def _read(path: Path) -> dict[str, Any]:
    block = _block(path)
    known = [name.removeprefix(_PREFIX) for name in SyncFields.model_fields]
    if unknown := [name for name in block if name not in known]:
        raise Problem(f"BQ_SYNC_CONFIG: {path}: bq_sync has no setting {unknown[0]!r}; there are {', '.join(known)}")
    values = {_PREFIX + name: value for name, value in block.items() if value not in _UNSET}
    try:
        read = SyncFields(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name, cause = str(error["loc"][0]).removeprefix(_PREFIX), error["msg"].removeprefix("Value error, ")
        raise Problem(f"BQ_SYNC_CONFIG: {path}: {name}: {cause}") from None
    if read.bq_sync_credentials_path:
        read.bq_sync_credentials_path = path.absolute().parent / read.bq_sync_credentials_path
    return read.model_dump(exclude_unset=True)


def _block(path: Path) -> dict[Any, Any]:
    """Reads every value as text. Otherwise YAML would take the dataset 2024_01 for a number, and refuse custom tags."""
    import yaml

    try:
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise Problem(f"BQ_SYNC_CONFIG: cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # Its text quotes the file, which may hold other programs' secrets.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = _QUOTED_FROM_THE_FILE.sub("", error.problem or "")
        raise Problem(f"BQ_SYNC_CONFIG: {path}: line {line} is not valid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError):
        raise Problem(f"BQ_SYNC_CONFIG: {path} is not YAML in UTF-8") from None
    block = document.get("bq_sync") if isinstance(document, dict) else None
    if not isinstance(block, dict):
        raise Problem(f"BQ_SYNC_CONFIG: {path} has no `bq_sync:` block with its settings indented below it")
    return block
