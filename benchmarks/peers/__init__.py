"""Alternatives to this service, run on the same events and into the same tables."""
