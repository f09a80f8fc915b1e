"""Putting things right: verify, rebuild, retry, replay and erase."""
