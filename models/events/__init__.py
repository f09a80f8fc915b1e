"""Events: the envelope, the kinds of value, ordering keys, and reading them from JSON."""
