"""`make chaos`: inject random faults into the service, and check that no event is lost, applied twice or stuck."""


class Failed(Exception):
    """The service violated one of its guarantees."""
