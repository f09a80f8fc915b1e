"""One trace from the publisher to the webhook, through real processes and OpenTelemetry's own exporter."""

import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tasks.db.errors import Problem
from tasks.journal.writing import attributes_text
from tasks.runtime import tracing
from tests.doubles.receiver import SECRET
from tests.events import studied
from tests.site import PROJECTIONS, ROOT, until
from tests.workers.http.serving import client
from workers.local.stack.ports import free_port

TRACES, PARENT = ["a" * 32, "b" * 32, "c" * 32], "1234567890abcdef"


class Collector(BaseHTTPRequestHandler):
    """It takes both the spans and the webhooks."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/hook":
            self.server.hooks.append(self.headers["traceparent"])
        else:
            sent = ExportTraceServiceRequest.FromString(body).resource_spans
            self.server.spans += (span for resource in sent for scope in resource.scope_spans for span in scope.spans)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_traceparent_in_a_header_a_field_or_an_attribute_links_the_append_the_fold_and_the_webhook(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans, collector.hooks, url = [], [], f"http://127.0.0.1:{collector.server_port}"
        Thread(target=collector.serve_forever, daemon=True).start()
        site.configure(HISTORY_AFTER_DAYS=36_500)
        site.load(ROOT / "examples/milestones.py", MILESTONES_URL=f"{url}/hook", MILESTONES_SECRET=SECRET)
        otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": 50, "NO_PROXY": "127.0.0.1"}
        server = site.start("api", *PROJECTIONS, "serve", METRICS_PORT=(port := free_port()), **otel)
        site.worker(**otel)
        until(lambda: "serving on" in server.log.read_text())
        site.append(studied(user, at=f"2024-03-0{day}T09:00:00Z") for user in "abc" for day in (1, 2))
        (a, b, c), parents = (
            (studied(user, at="2024-03-03T09:00:00Z") for user in "abc"),
            [f"00-{one}-{PARENT}-01" for one in TRACES],
        )
        with client(f"http://127.0.0.1:{port}", None) as api:
            api.post("/api/events", json=a, headers={"traceparent": parents[0]})
            api.post(
                "/api/events",
                json=[
                    b | {"traceparent": parents[1]},
                    {"data": c, "attributes": {"googclient_traceparent": parents[2]}},
                ],
            )
        until(lambda: len(collector.spans) >= 4 * len(TRACES))
        collector.shutdown()
    for trace in TRACES:
        spans = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        assert spans["append"].parent_span_id.hex() == spans["fold stats"].parent_span_id.hex() == PARENT
        assert spans["send milestones"].parent_span_id == spans["fold stats"].span_id
        assert f"00-{trace}-{spans['send milestones'].span_id.hex()}-01" in collector.hooks


@pytest.mark.parametrize("form", ["{}", '"{}"', '{{"schema": {{"type": "string"}}, "payload": "{}"}}'])
def test_an_attribute_names_the_parent_also_as_the_json_that_debezium_writes(form):
    value = form.format(parent := f"00-{TRACES[0]}-{PARENT}-01")
    assert tracing.parent_in(attributes_text({"traceparent": value})) == parent
    assert tracing.parent_in(attributes_text({"traceparent": "", "other": value})) is None


def test_with_tracing_off_its_libraries_are_not_loaded(site):
    code = "import sys; import workers.bootstrap as b; b.service(); print('opentelemetry.sdk.trace' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=site.environment(), text=True) == "False\n"


@pytest.mark.parametrize(("protocol", "package"), [("http/protobuf", "otlp-proto-http"), ("grpc", "otlp-proto-grpc")])
def test_without_the_exporter_the_error_says_what_to_install(monkeypatch, protocol, package):
    monkeypatch.setattr(tracing, "entry_points", lambda **_: ())
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with pytest.raises(Problem, match=f"`pip install opentelemetry-exporter-{package}`"):
        tracing.tracer.__wrapped__()
