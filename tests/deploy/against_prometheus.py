"""The Grafana dashboard's queries, against a real Prometheus that scrapes a real server. `.ci/deploy` runs this."""

import json
import os
from contextlib import suppress

import httpx

from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import switch_on
from tests.events import recalled
from tests.site import ROOT, until
from tests.workers.http.serving import client, serving
from workers.local.stack.ports import free_port

PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]


def test_every_panels_query_gives_numbers(site):
    with (
        BigQueryDouble() as bigquery,
        serving(switch_on(site, bigquery, PROJECTOR_MODULES=ROOT / "examples/milestones.py")) as api,
    ):
        job = {
            "job_name": "api",
            "scrape_interval": "500ms",
            "static_configs": [{"targets": [f"127.0.0.1:{api.base_url.port}"]}],
        }
        (config := site.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        address = f"127.0.0.1:{free_port()}"
        options = (
            f"--config.file={config}",
            f"--storage.tsdb.path={site.folder / 'data'}",
            f"--web.listen-address={address}",
        )
        site.start("prometheus", os.environ["PROMETHEUS"], *options)

        def has_numbers(query):
            site.append([recalled()])
            site.project()
            with suppress(httpx.TransportError):
                response = prometheus.get("/api/v1/query", params={"query": query.replace("$__rate_interval", "1m")})
                assert response.status_code in (200, 503), response.text
                return response.is_success and any(
                    one["value"][1] != "NaN" for one in response.json()["data"]["result"]
                )

        with client(f"http://{address}", None) as prometheus:
            for query in (target["expr"] for panel in PANELS for target in panel["targets"]):
                print(query)
                until(lambda query=query: has_numbers(query), 30)
