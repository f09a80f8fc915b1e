"""`make chaos`: break the running service at random, and prove that it loses, doubles and holds up nothing."""


class Failed(Exception):
    """The service broke a promise."""
