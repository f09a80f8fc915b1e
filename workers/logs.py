"""Logging: readable lines on a terminal, and one JSON object per line elsewhere."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from models.events.concealing import traceback_of
from tasks.db.errors import without_values
from tasks.runtime.settings import EngineSettings
from workers.cli.output import printable

# These loggers log every task or request, which Flower and the metrics show better.
_CHATTY = (
    "celery.app.trace",
    "celery.worker.strategy",
    "celery.beat",
    "celery.worker.request",
    "alembic",
    "uvicorn.access",
)


# At the level debug these loggers would log personal data: queries, frames, messages, and tasks' arguments and results.
_LOGGING_PAYLOADS = ("uvicorn", "websockets", "celery", "kombu", "amqp", "google", "urllib3", "flower", "tornado")


class _Concealing(logging.Formatter):
    """Removes personal values from tracebacks."""

    def formatException(self, ei: Any) -> str:
        return without_values(traceback_of(ei[1])).rstrip() if ei[1] else ""


class JsonLines(_Concealing):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "severity": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        return json.dumps(line | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))


class Readable(_Concealing):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {printable(record.message)}"


def configure_logging(settings: EngineSettings) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Readable() if sys.stderr.isatty() else JsonLines())
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _LOGGING_PAYLOADS if settings.log_level == "debug" else ():
        logging.getLogger(name).setLevel(logging.INFO)
    if settings.log_level == "info":
        for name in _CHATTY:
            logging.getLogger(name).setLevel(logging.WARNING)
