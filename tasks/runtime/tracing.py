"""OpenTelemetry spans, each in the trace that a `traceparent` names. With tracing off, no library is loaded."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from tasks.db.errors import Problem

_TRACEPARENT = r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}"
# A traceparent is an event's field or a message's attribute, which may have the prefix of CloudEvents or of Google's
# clients. Debezium's value is itself JSON, so there the traceparent stands between escaped quotes.
_NAMED = re.compile(rf'"(?:ce-|googclient_)?traceparent"\s*:\s*"(?:(?:[^"\\]|\\.){{0,500}}?\\")?({_TRACEPARENT})\\?"')

Parent = tuple[str, Mapping[str, str | int]]  # A traceparent, and the attributes of the span to put under it.


@cache
def tracer() -> Any:
    """The tracer, or None if tracing is off. It is on when the OTEL_ settings name an endpoint or an exporter."""
    has_endpoint = _setting("EXPORTER_OTLP_TRACES_ENDPOINT") or _setting("EXPORTER_OTLP_ENDPOINT")
    exporter = _setting("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporter == "none" or _setting("SDK_DISABLED") == "true":
        return None
    if exporter == "otlp":
        protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("EXPORTER_OTLP_PROTOCOL")
        exporter = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    if not (found := entry_points(group="opentelemetry_traces_exporter", name=exporter)):
        package = f"opentelemetry-exporter-{exporter.replace('_', '-')}"
        cure = f"run `pip install {package}`" if exporter.startswith("otlp_") else "install its package"
        raise Problem(f"the OTEL_ settings ask for the exporter {exporter}, which is not installed; {cure}")
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if "service.name=" not in _setting("RESOURCE_ATTRIBUTES"):
        os.environ.setdefault("OTEL_SERVICE_NAME", "progress-projection-service")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(found[exporter].load()()))
    return provider.get_tracer("progress-projection-service")


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def parent_in(*json_texts: str | None) -> str | None:
    found = (_NAMED.search(text) for text in json_texts if text and "traceparent" in text)
    return next((match[1] for match in found if match), None)


@contextmanager
def spans(name: str, parents: Sequence[Parent]) -> Iterator[list[str]]:
    """Open a span under each parent, for work that they share. Yields the new spans' traceparents."""
    if not parents or not tracer():
        yield [traceparent for traceparent, _ in parents]
        return
    from opentelemetry.trace import StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    extract = TraceContextTextMapPropagator().extract
    started = [tracer().start_span(name, extract({"traceparent": one}), attributes=about) for one, about in parents]
    try:
        contexts = (span.get_span_context() for span in started)
        yield [f"00-{one.trace_id:032x}-{one.span_id:016x}-{one.trace_flags:02x}" for one in contexts]
    except BaseException as error:
        for span in started:
            span.set_status(StatusCode.ERROR, type(error).__name__)  # The error's text may name a user.
        raise
    finally:
        for span in started:
            span.end()
