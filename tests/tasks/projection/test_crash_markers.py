from msgspec import json

from tasks.projection.crash_markers import Crash


def test_a_marker_is_stored_as_released_workers_store_it():
    stored = b'{"events":3,"tracing":true,"position":7,"digests":[]}'
    assert json.decode(stored, type=Crash) == Crash(3, isolating=True, position=7)
    assert json.encode(Crash(3, isolating=True, position=7)) == stored
