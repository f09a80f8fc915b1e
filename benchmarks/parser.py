"""The learning events' parser, for the benchmarks that route or read messages themselves."""

from tasks.runtime.registry import load_registry

PARSER = load_registry(["models.learning"], []).parser
