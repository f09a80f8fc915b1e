"""The server process."""

import uvicorn
from fastapi import FastAPI, Response

from tasks import metrics
from tasks.readings import Reader
from workers import bootstrap
from workers.logs import configure_logging


def run_server() -> None:
    service = bootstrap.service()
    configure_logging(service.settings)
    app, reader = FastAPI(openapi_url=None), Reader(service)
    app.get("/livez")(lambda: {"status": "alive"})
    app.get("/metrics")(lambda: Response(metrics.exposition(service.registry, reader.read(5)), media_type="text/plain"))
    uvicorn.run(app, host=service.settings.bind_host, port=service.settings.metrics_port, log_config=None)
