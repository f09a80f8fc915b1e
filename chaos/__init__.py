"""`make chaos`: inject random faults into the service, and check that no event is lost, applied twice or stuck.

`rig` starts the service, `feed` sends events, `faults` has the kinds of fault, and `run` drives and judges a run.
"""


class Failed(Exception):
    """The service violated one of its guarantees."""
